"""`Kind`: what differs between classification, regression, tagging and other kinds of task.

The harness fine-tunes with `read`, `encode`, `targets` and `loss`. It predicts with `encode`, the
model, `decode` and `write`. It scores with `row_stats` and `metrics`.

A *label* is a row's true value, in whatever form `read` gives it. An *answer* is what a model says
of a row. It is stored as JSON, and is None where the model's output was not finite.

These modules are imported before the data is checked, so they import torch only inside methods.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np

from backbones.encoding.rows import Encoded, Tokenization, encode_texts
from backbones.folders import TASK_FILE
from data_utils.labelled.scored_task import ScoredTask
from data_utils.labelled.splits import Split, TaskData, TaskFiles, Texts
from data_utils.labelled.task import read_task
from data_utils.labelled.writing import write_table
from data_utils.readers.messages import list_names
from data_utils.readers.options import ExtraTask
from data_utils.support.errors import UserError, suggest
from data_utils.support.files import read_versioned

if TYPE_CHECKING:
    import torch

FORMAT_VERSION = 1
SHOWN = 20  # How many confusions, and how many errors, the results list for a set.
SHOWN_CHARACTERS = 500
KINDS: dict[str, type["Kind"]] = {}

Answers = list[Any]
Metrics = dict[str, float | None]  # None stands for an undefined value.
# A simple method to compare with. It answers a split, and may use the model's answers to it.
Reference = Callable[[Split, Answers], Answers]


@dataclass(frozen=True)
class Kind:
    """How to train and score one task. A subclass that has a `name` can be a task's `kind`."""

    name: ClassVar[str]
    reported: ClassVar[tuple[str, ...]]  # The metrics of a user's task.
    uncounted: ClassVar[tuple[str, ...]] = ()  # The score is the mean of the other metrics.
    fine_tunes: ClassVar[bool] = True  # If not, it implements `load_answerer` and has no head.
    auto_class: ClassVar[str] = "AutoModelForSequenceClassification"
    problem_type: ClassVar[str | None] = None  # As transformers' configs name it.
    takes_words: ClassVar[bool] = False  # Whether a row's text may be given as a list of words.
    # How a kept model's card calls it with transformers' `pipeline`.
    pipeline: ClassVar[str] = "text-classification"
    pipeline_options: ClassVar[str] = "truncation=True"

    task: ScoredTask
    # What `calibrate` chose on the dev set, such as thresholds. It is kept in task.json.
    fitted: Mapping[str, Any] = field(default_factory=dict)
    # What each output of a finished model stands for. A new head has the task's own classes.
    head_labels: tuple[str, ...] | None = None

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            KINDS[cls.name] = cls

    # Reading and writing

    @classmethod
    def read(
        cls, name: str, paths: Mapping[str, Path], options: ExtraTask, trains: bool
    ) -> TaskData:
        """Read a user's task from its files, by role: train (if it `trains`), dev and test.

        Only the first is sure to be there. With no dev file, the training rows are split later.
        """
        return cls.from_files(name, read_task(paths, options.model_copy(update={"kind": cls.name})))

    @classmethod
    def from_files(cls, name: str, files: TaskFiles) -> TaskData:
        """Build a user's task from what a reader found in its files."""
        task = replace(cls.new_task(name, files.classes, files.text_keys), affixes=files.affixes)
        if "train" in files.splits:
            task = replace(task, scale=cls(task).target_scale(files.splits["train"].labels))
        data = TaskData.of_user(task, files.splits, files.notes)
        data.summary, data.unlabelled = files.summary, files.unlabelled if data.train else None
        return data

    @classmethod
    def new_task(
        cls, name: str, classes: Sequence[str] | None, text_keys: Sequence[str] = ()
    ) -> ScoredTask:
        """Describe a user's task of this kind, for `read` to return."""
        names = tuple(classes) if classes else None
        return ScoredTask(name, name, cls.name, cls.reported, names, tuple(text_keys))

    def target_scale(self, labels: Sequence[Any]) -> tuple[float, float] | None:
        """Return the offset and the factor that bring a new head's outputs near these labels."""
        return None

    def spell(self, label: Any) -> Any:
        """Return a label in the form of an answer."""
        return label

    def strata(self, label: Any) -> list[Hashable]:
        """Return the strata of a row with this label, for a stratified split."""
        return [str(label)]

    def part(self, split: Split, rows: Sequence[int]) -> Split:
        """Return some rows of a split, in a form that `write` accepts."""
        return split.take(rows)

    def write(self, stem: Path, split: Split, answers: Answers) -> Path:
        """Write a split's answers, to `stem` with a suffix. Return the file."""
        columns = {"prediction": answers}
        if split.labels:
            columns["label"] = [self.spell(label) for label in split.labels]
        return write_table(stem, columns)

    # The model

    @property
    def classes(self) -> tuple[str, ...]:
        return self.task.classes or ()

    @property
    def labels(self) -> tuple[str, ...]:
        """The name of each of the model's outputs."""
        return self.head_labels or self.task.classes or ("score",)

    def head(self) -> dict[str, Any]:
        """Return the changes to an encoder's config that give it a head for this task."""
        return {
            "id2label": dict(enumerate(self.labels)),
            "label2id": {label: number for number, label in enumerate(self.labels)},
            "problem_type": self.problem_type,
        }

    def for_finished_model(self, outputs: Sequence[str]) -> Self:
        """Return this task as answered by an already trained head with these output names.

        The head may have classes that a user's task lacks, and may lack some of the task's. Rows
        of those count as wrong, and `missing_classes` lists them.
        """
        task, classes = self.task, self.classes
        names = [name.removeprefix("LABEL_") for name in outputs]
        if task.numbered and sorted(names) == ["0", "1"]:
            names = [classes[int(name)] for name in names]
        matches = [task.class_of(name) for name in names]
        shared = len(set(matches) - {None})
        lacks_classes, has_others = shared < len(classes), None in matches
        if task.is_glue:
            fits = not lacks_classes and not has_others
        else:
            # With few names in common, the two probably spell the same classes differently.
            fits = not (lacks_classes and has_others) or 2 * shared > len(classes)
        if not fits:
            raise UserError(
                f"the model calls its outputs {list_names(outputs)}, but {task.title}'s classes "
                f"are {list_names(classes)}. Check the task, or give --model-labels with the class "
                "of each output, in order."
            )
        pairs = zip(names, matches, strict=True)
        labels = tuple(name if match is None else classes[match] for name, match in pairs)
        return replace(self, head_labels=labels)

    @property
    def missing_classes(self) -> list[str]:
        """The task's classes that the model has no output for."""
        return [name for name in self.classes if name not in self.labels]

    def before_saving(self, output_layer: "torch.nn.Linear") -> None:
        """Change the last layer of a model that is about to be kept."""

    def load_answerer(
        self,
        folder: Path,
        device: "torch.device",
        precision: str,
        max_length: int | str = "auto",
        cache_dir: str | None = None,
    ) -> Callable[[Split], Answers]:
        """For a kind that does not fine-tune, load the model in `folder` to answer splits.

        `max_length` is the most tokens to read at once, or "auto" for the model's own limit.
        """
        raise NotImplementedError

    # Training and predicting

    def encode(self, texts: Texts, tokenization: Tokenization) -> Encoded:
        return encode_texts(texts, tokenization, takes_mean=self.problem_type == "regression")

    def targets(self, labels: Sequence[Any]) -> np.ndarray:
        """Return the labels as an array, from which `Encoded.targets` takes a batch's."""
        return np.array(labels)

    def loss(self, logits: "torch.Tensor", targets: "torch.Tensor") -> "torch.Tensor":
        """Return the loss of a batch, summed over its targets."""
        raise NotImplementedError

    def calibrate(self, outputs: np.ndarray, labels: Sequence[Any]) -> Self:
        """Return a copy with `fitted` set from a model's finite outputs on the dev set."""
        return self

    def decode(self, outputs: np.ndarray, texts: Texts) -> Answers:
        """Return an answer for each text, from outputs of shape (answers, labels).

        After a trial that diverged, they may not be finite and `fitted` is empty: `where_finite`
        gives such rows the answer None.
        """
        raise NotImplementedError

    def confidence(self, outputs: np.ndarray, texts: Texts) -> list[float] | None:
        """Return the probability that each text's answer is right, if the kind can tell."""
        return None

    # Labelling a user's rows

    def texts_of(self, cells: Sequence[Any]) -> tuple[str, ...]:
        """Return a row's text cells as `encode` takes them."""
        return tuple(map(str, cells))

    def columns(
        self, outputs: np.ndarray, texts: Texts, cells: Sequence[Sequence[Any]]
    ) -> dict[str, list[Any]]:
        """Return the columns that `predict` adds to the rows with these `cells` of text."""
        confidence = self.confidence(outputs, texts)
        answers = {"prediction": self.decode(outputs, texts)}
        return answers | {"confidence": confidence} if confidence else answers

    # Scoring

    def row_stats(self, gold: Sequence[Any], answers: Answers) -> np.ndarray:
        """Shape (rows, k): numbers whose sums over any set of rows give that set's metrics."""
        raise NotImplementedError

    def metrics(self, sums: np.ndarray) -> dict[str, np.ndarray]:
        """From sums of shape (..., k), each metric with shape (...). NaN means undefined.

        A metric is a fraction, which tables print x 100, and higher is better.
        """
        raise NotImplementedError

    def measure(self, gold: Sequence[Any], answers: Answers, part: str = "") -> Metrics:
        """Compute the metrics of the answers to the dev or test set called `part`."""
        names = self.task.metrics_of(part)
        if None in answers:
            return dict.fromkeys(names)
        values = self.metrics(self.row_stats(gold, answers).sum(0, dtype=float))
        return {name: None if np.isnan(values[name]) else float(values[name]) for name in names}

    def score(self, metrics: Mapping[str, Any]) -> Any:
        """Return the mean of the metrics that count, or None if any of them is None."""
        counted = [value for name, value in metrics.items() if name not in self.uncounted]
        if any(value is None for value in counted):
            return None
        return sum(counted) / len(counted)

    def rate(self, split: Split, answers: Answers) -> float:
        """Score the answers to a split. An undefined score is 0."""
        return self.score(self.measure(split.labels, answers)) or 0.0

    def is_constant(self, values: Sequence[Any]) -> bool:
        """Return whether these labels, or these answers, are all the same."""
        return all(value == values[0] for value in values)

    def references(self, data: TaskData, refit_on: Split | None = None) -> dict[str, Reference]:
        """Return the simple baselines that are scored beside the model, by name.

        They are fitted to the training set and tuned on dev, and then to `refit_on` if it is given.
        """
        return {}

    def details(
        self, split: Split, seeds: Sequence[Answers], confidence: Sequence[float] | None
    ) -> dict[str, Any]:
        """Return more fields for a set's entry in results.json.

        `seeds` holds each seed's answers. The best seed's come first, and `confidence` is its own.
        """
        return {}

    def describe(self, max_length: int) -> dict[str, Any]:
        """Return the content of a kept model's task.json, which `read_kind` reads back."""
        return {
            "format_version": FORMAT_VERSION,
            "name": self.task.name,
            "kind": self.name,
            "columns": list(self.task.text_keys),
            "labels": self.task.classes and list(self.task.classes),
            "max_length": max_length,
            "fitted": dict(self.fitted),
        } | ({"affixes": list(self.task.affixes)} if self.task.affixes else {})


def kind_named(name: str) -> type[Kind]:
    if name not in KINDS:
        raise UserError(f"kind: there is no kind of task called '{name}'.{suggest(name, KINDS)}")
    return KINDS[name]


def kind_of(task: ScoredTask) -> Kind:
    return kind_named(task.kind)(task)


def read_kind(folder: Path) -> tuple[Kind, int]:
    """Return the task of the kept model in `folder`, and its maximum input length."""
    stored = read_versioned(folder / TASK_FILE, FORMAT_VERSION)
    return kind_from(stored), stored["max_length"]


def kind_from(description: Mapping[str, Any]) -> Kind:
    """Rebuild a task from what `Kind.describe` returned."""
    kind = kind_named(description["kind"])
    task = kind.new_task(description["name"], description["labels"], description["columns"])
    return kind(replace(task, affixes=tuple(description.get("affixes", ()))), description["fitted"])


def worst_errors(
    split: Split, gold: Answers, answers: Answers, badness: Sequence[float], is_confidence: bool
) -> list[dict[str, Any]]:
    """Return the wrong answers whose `badness` is highest. `gold` holds the labels as answers."""
    wrong = [row for row, answer in enumerate(answers) if answer not in (gold[row], None)]
    return [
        {
            "text": " ".join(split.texts[row])[:SHOWN_CHARACTERS],
            "label": gold[row],
            "prediction": answers[row],
            "confidence": badness[row] if is_confidence else None,
        }
        for row in sorted(wrong, key=lambda row: -badness[row])[:SHOWN]
    ]


def scores_by_class(classes: Sequence[str], sums: np.ndarray) -> dict[str, dict[str, Any]]:
    """Return each class's median scores over the seeds.

    `sums` has a row for each seed: each class's support, predictions and true positives.
    """
    true, found, right = np.split(sums, 3, axis=1)
    scores = {
        "f1": np.median(ratio(2 * right, true + found), axis=0),
        "precision": np.median(ratio(right, found), axis=0),
        "recall": np.median(ratio(right, true), axis=0),
        "rows": true[0],
    }
    return {
        name: {key: values[number].item() for key, values in scores.items()}
        for number, name in enumerate(classes)
    }


def confusions(pairs: Iterable[tuple[str, str | None]]) -> list[dict[str, Any]]:
    """Count the commonest pairs of a label and a different answer."""
    counts = Counter((label, answer) for label, answer in pairs if answer not in (label, None))
    return [
        {"label": label, "prediction": answer, "rows": rows}
        for (label, answer), rows in counts.most_common(SHOWN)
    ]


def ratio(above: np.ndarray, below: np.ndarray) -> np.ndarray:
    """Divide, with 0 where the denominator is 0."""
    return above / np.where(below > 0, below, np.inf)


def macro_f1(true: np.ndarray, found: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Average F1 over the classes that occur among the true labels. Counts are (..., classes).

    These classes do not depend on the answers, so any two models are averaged over the same ones.
    """
    return ratio(ratio(2 * right, true + found).sum(-1), (true > 0).sum(-1))


def where_finite(outputs: np.ndarray, answers: Sequence[Any]) -> Answers:
    """Return the answers, with None for each whose row of outputs is not finite."""
    is_finite = np.isfinite(outputs).all(axis=1)
    return [answer if finite else None for answer, finite in zip(answers, is_finite, strict=True)]
