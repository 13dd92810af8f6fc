"""What a `--labels` run has chosen and measured, and the verdict that follows from that."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from backbones.kinds import kind_of
from backbones.kinds.base import Answers
from data_utils.labelled.splits import Split, TaskData
from data_utils.support import ownership
from data_utils.support.files import read_versioned
from glue_eval.scoring.gain import Gain, compare, margin_of_error, score_answers
from glue_eval.scoring.results import JsonRecord
from glue_eval.scoring.tables import interval, percent
from pretrain.verdict.findings import METHODS, from_gain, listed
from pretrain.verdict.verdict import NextStep, Verdict

RECORD = "classifier.json"
FORMAT_VERSION = 1
Z = 1.96  # The normal quantile of a 95% interval.
LABELS_ALONE = "labels_alone"
NAMES = METHODS | {
    "frozen": "a linear model on frozen vectors",
    LABELS_ALONE: "fine-tuning on the labels alone",
}
PREDICT = NextStep(text="Label new rows.", arguments="predict RUN NEW.csv --to labelled.csv")


class Measurement(JsonRecord):
    """A model's score on rows that it did not train on, and other methods' on the same rows."""

    metric: str
    score: float
    low: float
    high: float
    rows: int
    references: dict[str, float]
    gains: dict[str, Gain]  # The model's, over each reference.

    @classmethod
    def of(
        cls, data: TaskData, split: Split, answers: Answers, references: Mapping[str, Answers]
    ) -> "Measurement":
        """Score the answers to `split`, one of the sets of `data`. Classes count by accuracy."""
        kind = kind_of(data.task)
        if kind.name == "classification":
            kind = replace(kind, task=replace(data.task, metrics=("accuracy",)))
        metrics = [name for name in kind.task.metrics if name not in kind.uncounted]
        scores = score_answers(kind, data, split, [answers])
        score, rows = kind.rate(split, answers), len(answers)
        margin = margin_of_error(np.nan_to_num(scores.values))
        low, high = score - margin, min(score + margin, 1)
        if metrics == ["accuracy"]:
            # Wilson's interval holds with few rows or few errors. The other allows for groups.
            centre = (score * rows + Z**2 / 2) / (rows + Z**2)
            half = Z * (rows * score * (1 - score) + Z**2 / 4) ** 0.5 / (rows + Z**2)
            if not split.groups:
                low = high = score
            low, high = max(min(low, centre - half), 0), min(max(high, centre + half), 1)
        return cls(
            metric=f"mean of {listed(metrics)}" if metrics[1:] else metrics[0],
            score=score,
            low=low,
            high=high,
            rows=rows,
            references={name: kind.rate(split, theirs) for name, theirs in references.items()},
            gains={
                name: compare(scores, score_answers(kind, data, split, [theirs]))
                for name, theirs in references.items()
            },
        )

    @property
    def winner(self) -> str | None:
        """The best of the references that beat the model beyond the noise, if any does."""
        ahead = [name for name, gain in self.gains.items() if gain.verdict == "worse"]
        return max(ahead, key=self.references.__getitem__, default=None)

    def verdict(self, step: int, measured_on: str, rows: str, notes: list[str]) -> Verdict:
        """Return a verdict that states this score. `rows` says which rows were scored."""
        answer = (
            f"Its {self.metric} is about {self.score:.1%} (95% interval {self.low:.1%} to "
            f"{self.high:.1%}), on {self.rows:,} {rows}."
        )
        if self.winner:
            answer += f" It scores below {NAMES[self.winner]}."
        findings = []
        for name, gain in self.gains.items():
            text = (
                f"{percent(self.score)} against {percent(self.references[name])} for {NAMES[name]}"
            )
            noise = gain.reason or f"95% interval of the gain: {interval(gain)}"
            findings.append(from_gain(name, f"{text} ({noise})", gain))
        return Verdict(
            step=step,
            answer=answer,
            notes=notes,
            findings=findings,
            next_steps=[PREDICT],
            measured_on=measured_on,
            **self.model_dump(include={"metric", "score", "low", "high", "rows", "references"}),
        )


class ClassifierRecord(JsonRecord):
    """The content of classifier.json. A resumed run keeps these choices."""

    format_version: int = FORMAT_VERSION
    inputs: str  # A digest of the texts and the labels.
    automatic: dict[str, Any]  # The settings that were left to the run.
    labels: int
    held_out_labels: int
    unlabelled: int
    on_topic: list[int] | None = None  # If many unlabelled texts fit no class: the others' numbers.
    uses_names: bool
    cross_validation: dict[str, float]  # Each teacher's accuracy, on the starting model's vectors.
    teacher: str
    # The next three are set once the stages that hold labels out have ended.
    measured_stage: str | None = None
    held_out: Measurement | None = None
    temperature: float | None = None
    # The next three are set once the model is exported.
    step: int | None = None
    test: Measurement | None = None
    test_digest: str | None = None
    notes: list[str] = []

    @classmethod
    def read(cls, run: Path) -> "ClassifierRecord | None":
        file = run / RECORD
        return cls.model_validate(read_versioned(file, FORMAT_VERSION)) if file.is_file() else None

    def write(self, run: Path) -> None:
        ownership.write_json(run / RECORD, self.model_dump(mode="json"))

    def verdict(self, step: int) -> Verdict:
        """Return the verdict on the run's weights at `step`."""
        if step != self.step or not self.held_out:
            return Verdict(step=step, answer="Only the finished run's model has a verdict.")
        notes = [f"It trained on all {self.labels:,} labels."]
        if self.unlabelled:
            notes[0] += f" {self.unlabelled:,} unlabelled texts were available to self-training."
            if self.held_out.winner:
                notes[0] += f" The last round learnt from {NAMES[self.held_out.winner]}."
        if self.test:
            return self.test.verdict(step, "model", "test rows", [*notes, *self.notes])
        notes.append(
            f"The score is that of the stage '{self.measured_stage}', which had not yet seen "
            f"{self.held_out_labels:,} of the labels. The final model trained on those too, so it "
            "has no score of its own."
        )
        stage = str(self.measured_stage)
        return self.held_out.verdict(step, stage, "held-out rows", [*notes, *self.notes])
