"""A task model's score on rows that it did not train on, beside other methods' scores."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from operator import itemgetter
from statistics import mode

import numpy as np
from more_itertools import map_reduce

from backbones.kinds import kind_of
from backbones.kinds.base import Answers
from data_utils.labelled.splits import Split, TaskData
from glue_eval.scoring.gain import Gain, compare, margin_of_error, score_answers
from glue_eval.scoring.results import JsonRecord
from pretrain.verdict.findings import listed

Z = 1.96  # The normal quantile of a 95% interval.
LABELS_ALONE = "labels_alone"
WEAK_CLASSES = 3  # The most that a verdict names.


class WeakClass(JsonRecord):
    name: str
    rows: int
    wrong: int
    taken_for: str  # The commonest wrong answer.


def wilson_interval(accuracy: float, rows: int) -> tuple[float, float]:
    """Return the 95% interval of an accuracy."""
    centre = (accuracy * rows + Z**2 / 2) / (rows + Z**2)
    half = Z * (rows * accuracy * (1 - accuracy) + Z**2 / 4) ** 0.5 / (rows + Z**2)
    return max(centre - half, 0), min(centre + half, 1)


def _weak_classes(gold: Answers, answers: Answers) -> list[WeakClass]:
    """Return the classes with the most certainly high error rates. A single error is ignored."""
    rows = Counter(gold)
    errors = (pair for pair in zip(gold, answers, strict=True) if pair[0] != pair[1])
    mistakes = map_reduce(errors, itemgetter(0), itemgetter(1))
    found = [
        WeakClass(name=name, rows=rows[name], wrong=len(wrong), taken_for=str(mode(wrong)))
        for name, wrong in mistakes.items()
        if len(wrong) > 1
        and len(wrong) / rows[name] >= sum(map(len, mistakes.values())) / len(gold)
    ]
    found.sort(key=lambda weak: -wilson_interval(weak.wrong / weak.rows, weak.rows)[0])
    return found[:WEAK_CLASSES]


class Measurement(JsonRecord):
    """A model's score on rows that it did not train on, and other methods' on the same rows."""

    metric: str
    score: float
    low: float
    high: float
    rows: int
    references: dict[str, float]
    gains: dict[str, Gain]  # The model's, over each reference.
    weak_classes: list[WeakClass] = []

    @classmethod
    def of(
        cls, data: TaskData, split: Split, answers: Answers, references: Mapping[str, Answers]
    ) -> "Measurement":
        """Score the answers to `split`, one of the sets of `data`. Classes count by accuracy."""
        kind = kind_of(data.task)
        weak = []
        if kind.name == "classification":
            weak = _weak_classes([kind.spell(label) for label in split.labels], answers)
            kind = replace(kind, task=replace(data.task, metrics=("accuracy",)))
        metrics = [name for name in kind.task.metrics if name not in kind.uncounted]
        scores = score_answers(kind, data, split, [answers])
        score, rows = kind.rate(split, answers), len(answers)
        margin = margin_of_error(np.nan_to_num(scores.values))
        low, high = score - margin, min(score + margin, 1)
        if metrics == ["accuracy"]:
            # Wilson's interval holds with few rows or few errors. The other allows for groups.
            ends = [*wilson_interval(score, rows), *([low, high] if split.groups else [])]
            low, high = max(min(ends), 0), max(ends)
        return cls(
            metric=f"mean of {listed(metrics)}" if metrics[1:] else metrics[0],
            score=score,
            low=low,
            high=high,
            rows=rows,
            weak_classes=weak,
            references={name: kind.rate(split, theirs) for name, theirs in references.items()},
            gains={
                name: compare(scores, score_answers(kind, data, split, [theirs]))
                for name, theirs in references.items()
            },
        )

    def for_successor(self, labels: int, held_out: int) -> "Measurement":
        """Widen the interval for a model that went on to train on the `held_out` labels too.

        On average its errors fall in proportion to the labels. That varies between runs, so the
        upper end allows for the same fall twice.
        """
        errors = (1 - self.high) * (1 - held_out / labels) ** 2
        return self.model_copy(update={"high": 1 - errors})

    @property
    def winner(self) -> str | None:
        """The best of the references that beat the model beyond the noise, if any does."""
        ahead = [name for name, gain in self.gains.items() if gain.verdict == "worse"]
        return max(ahead, key=self.references.__getitem__, default=None)
