"""A task model's score on rows that it did not train on, beside other methods' scores."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from backbones.kinds import kind_of
from backbones.kinds.base import Answers
from data_utils.labelled.splits import Split, TaskData
from glue_eval.scoring.gain import Gain, compare, margin_of_error, score_answers
from glue_eval.scoring.results import JsonRecord
from pretrain.verdict.findings import listed

Z = 1.96  # The normal quantile of a 95% interval.
LABELS_ALONE = "labels_alone"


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
