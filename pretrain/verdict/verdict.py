"""The `Verdict` on a model, which is stored as verdict.json, and its Markdown.

The terminal, the model card and the report all show that Markdown. `judging.py` makes a verdict.
"""

from enum import StrEnum
from pathlib import Path
from typing import NamedTuple, Self

from data_utils.support import markdown
from data_utils.support.files import read_versioned
from glue_eval.scoring.gain import Gain
from glue_eval.scoring.results import JsonRecord
from pretrain.serving.forms import FormComparison

FORMAT_VERSION = 1
PRETRAIN = "python -m pretrain"


class Heading(StrEnum):
    BETTER = "Better"
    WORSE = "Worse"
    FORGOTTEN = "Forgotten"
    KEPT = "Kept"
    NOISE = "Within the noise"
    UNSOUND = "Unsound"
    LEARNT = "Learnt"
    NOT_LEARNT = "Not learnt"
    NOT_COMPARED = "Not compared"


class Finding(JsonRecord):
    """One piece of evidence: a comparison on a fine-tuned task, or on a held-out set."""

    heading: Heading
    subject: str  # The name of the task or the set.
    text: str
    gain: Gain | None = None


class NextStep(JsonRecord):
    text: str
    arguments: str  # Those of `python -m pretrain`. RUN stands for the run's folder.


class AcceptedShare(NamedTuple):
    """The accuracy of the most confident `share` of the rows, and its lower bound."""

    share: float
    accuracy: float
    low: float


class Series(JsonRecord):
    """The score on a held-out set or a task, at the start and after each new text."""

    name: str
    metric: str
    values: list[float | None]
    lower_is_better: bool = False
    has_earlier_gain: bool = True

    @property
    def gains(self) -> list[float | None]:
        """Each value's gain over the first."""
        start, sign = self.values[0], -1 if self.lower_is_better else 1
        return [
            None if start is None or value is None else sign * (value - start)
            for value in self.values
        ]

    @property
    def kept(self) -> float | None:
        """The last gain as a fraction of the largest earlier one."""
        *earlier, last = self.gains
        best = max(filter(None, earlier), default=0)
        return last / best if self.has_earlier_gain and last is not None and best > 0 else None

    def cells(self, digits: int) -> list[str]:
        """Return this series as a row of `Retention`'s table."""
        start, *_, previous, now = self.values
        changes = [None if now is None or old is None else now - old for old in (previous, start)]
        figures = [(value, f".{digits}f") for value in self.values]
        figures += [*((change, f"+.{digits}f") for change in changes), (self.kept, ".0%")]
        texts = ("-" if figure is None else format(figure, form) for figure, form in figures)
        return [self.name, self.metric, *texts]


class Retention(JsonRecord):
    """What a run gained on each new text, and how much of that it has kept."""

    columns: list[str]  # "start", and then each stage that brought new text.
    sets: list[Series]
    tasks: list[Series]  # Mean fine-tuned scores, x 100.

    def to_markdown(self) -> str:
        header = ["set or task", "metric", *self.columns, "on previous", "on start", "gain kept"]
        rows = [series.cells(3) for series in self.sets]
        rows += [series.cells(1) for series in self.tasks]
        return markdown.join(
            'The scores at the start and after each new text. "Gain kept" is the present gain over '
            "the start, as a share of the largest earlier one:",
            markdown.table(header, rows, left=2),
        )


class Verdict(JsonRecord):
    """How good the model is, and whether the run helped. It holds no local path."""

    format_version: int = FORMAT_VERSION
    step: int  # The step of the weights that are judged.
    answer: str
    use: str = ""  # Without `labels`: how good the models are that were fine-tuned from it.
    notes: list[str] = []
    details: list[str] = []  # Notes that the terminal shows only with --verbose.
    findings: list[Finding] = []
    next_steps: list[NextStep] = []
    students: list[FormComparison] = []  # After a distillation, one for each task.
    retention: Retention | None = None
    # With `labels`: the score as a fraction, its 95% interval, and other methods' on the same rows.
    metric: str | None = None
    score: float | None = None
    low: float | None = None
    high: float | None = None
    rows: int | None = None
    references: dict[str, float] = {}
    measured_on: str | None = None  # "model", or the stage whose model was scored.
    accepted_share: float | None = None  # Of new rows, at 95% accuracy.
    accuracy_by_share: list[AcceptedShare] = []
    weak_classes: list[str] = []
    # After `extend --labels`: whether it replaced the run's model, and that model's score.
    promoted: bool | None = None
    previous: float | None = None

    @classmethod
    def read(cls, file: Path) -> Self:
        return cls.model_validate(read_versioned(file, FORMAT_VERSION))

    def to_markdown(self, run: str = "RUN") -> str:
        """`run` is the run's folder as it is typed in a shell, for the suggested commands."""
        return markdown.join(self.summary(run), self.appendix())

    def summary(self, run: str = "RUN") -> str:
        """Return the Markdown that a user needs in order to act."""
        if self.score is None:
            answers = {"How good is it?": self.use, "Did it help?": self.answer}
        else:
            answers = {"How good is it?": self.answer}
        blocks = [f"**{ask} {markdown.escape(text)}**" for ask, text in answers.items() if text]
        blocks += map(markdown.escape, self.notes)
        blocks += self._evidence() if self.score is None else []
        if self.next_steps:
            lines = [
                f"# {step.text}\n{PRETRAIN} {step.arguments.replace('RUN', run)}"
                for step in self.next_steps
            ]
            blocks += ["To try next:", markdown.code("\n".join(lines), "sh")]
        return markdown.join(*blocks)

    def appendix(self) -> str:
        """Return the Markdown on how a task model was trained and compared."""
        evidence = [] if self.score is None else self._evidence()
        return markdown.join(*evidence, *map(markdown.escape, self.details))

    def _evidence(self) -> list[str]:
        blocks = []
        for heading in Heading:
            texts = [finding.text for finding in self.findings if finding.heading == heading]
            blocks += [f"{heading}:", markdown.bullets(texts)] if texts else []
        blocks += [comparison.to_markdown() for comparison in self.students]
        return [*blocks, self.retention.to_markdown()] if self.retention else blocks
