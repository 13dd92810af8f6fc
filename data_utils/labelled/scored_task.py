"""The description of a labelled task: its kind, classes, metrics and columns."""

from dataclasses import dataclass

from data_utils.readers.cells import normalize_name

DIAGNOSTIC_NAME = "ax"  # GLUE's diagnostic set, which has a metric of its own.


@dataclass(frozen=True)
class Part:
    """A dev or test set of a task."""

    name: str  # in results.json for a dev set, in the submission for a test set
    split: str  # the stem of its file in the original layout
    rows: int | None = None  # in the official file


@dataclass(frozen=True)
class ScoredTask:
    """A task, without its rows. The fields from `train_rows` to `numbered` are only GLUE's."""

    name: str
    title: str  # This is also its folder in GLUE's original layout.
    kind: str
    metrics: tuple[str, ...]
    classes: tuple[str, ...] | None  # GLUE's are in the hub's order. Regression has none.
    text_keys: tuple[str, ...] = ()
    train_rows: int | None = None
    dev: tuple[Part, ...] = ()
    test: tuple[Part, ...] = ()
    numbered: bool = False  # The original files have 0 and 1, so everyone numbers them alike.
    # The mean and the deviation of a regression's labels, if the model learns them standardised.
    scale: tuple[float, float] | None = None
    # Where a tagger cuts words, because entities leave these parts out: "pre-" or "-fix".
    affixes: tuple[str, ...] = ()

    @property
    def is_glue(self) -> bool:
        return self.train_rows is not None

    def metrics_of(self, part: str) -> tuple[str, ...]:
        return ("mcc",) if part == DIAGNOSTIC_NAME else self.metrics

    def class_of(self, label: str) -> int | None:
        """Return the number of the class that a label names, in any spelling, or None."""
        classes = self.classes or ()
        if label in classes:
            return classes.index(label)
        synonyms = SYNONYMS if self.is_glue else {}
        for number, name in enumerate(classes):
            if normalize_name(label) in (normalize_name(name), *synonyms.get(name, ())):
                return number
        return None


SYNONYMS = {
    "unacceptable": ("ungrammatical", "notacceptable"),
    "acceptable": ("grammatical",),
    "negative": ("neg",),
    "positive": ("pos",),
    "not_equivalent": ("notparaphrase", "nonequivalent"),
    "equivalent": ("paraphrase",),
    "not_duplicate": ("nonduplicate", "notduplicates"),
    "duplicate": ("duplicates",),
    "entailment": ("entails", "entailed"),
    # With the last two, an MNLI model can answer RTE.
    "not_entailment": ("nonentailment", "noentailment", "neutral", "contradiction"),
}
