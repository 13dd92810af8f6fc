"""Any number of labels for each text or pair.

A label is a sorted list of class numbers, and an answer is a list of names. Each class has an
output of its own, and is in the answer if its probability reaches a threshold chosen on dev.
"""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import replace
from itertools import product
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from backbones.kinds.base import (
    Answers,
    Kind,
    Reference,
    confusions,
    macro_f1,
    ratio,
    scores_by_class,
    where_finite,
    worst_errors,
)
from backbones.kinds.calibration import best_threshold, platt_scaling
from backbones.kinds.references import tuned_tfidf
from data_utils.labelled.splits import Split, TaskData, Texts

if TYPE_CHECKING:
    import torch

LEAST_POSITIVES = 20  # A class with fewer rows in dev shares the threshold that suits all classes.
NO_LABEL = "(none)"


class Multilabel(Kind):
    name = "multilabel"
    reported = ("micro_f1", "macro_f1")
    problem_type = "multi_label_classification"
    pipeline_options = "truncation=True, top_k=None"

    def target_scale(self, labels: Sequence[Any]) -> tuple[float, float]:
        table = self.targets(labels)
        positives = float(table.sum())
        return float(np.log((positives + 1) / (table.size - positives + 1))), 1

    @property
    def offset(self) -> float:
        """The log odds of a label. It is added to a new head's outputs, which so start out right.

        Otherwise the first epochs would bend the whole encoder to say that most labels are absent.
        """
        return self.task.scale[0] if self.task.scale else 0.0

    def spell(self, label: Any) -> list[str]:
        return [self.classes[number] for number in label]

    def strata(self, label: Any) -> list[Hashable]:
        return list(label) or [NO_LABEL]

    def before_saving(self, output_layer: "torch.nn.Linear") -> None:
        output_layer.bias.detach().add_(self.offset)

    def targets(self, labels: Sequence[Any]) -> np.ndarray:
        """Shape (rows, classes): 1 where a row has a class."""
        table = np.zeros((len(labels), len(self.classes)), np.float32)
        for row, numbers in enumerate(labels):
            table[row, numbers] = 1
        return table

    def loss(self, logits: "torch.Tensor", targets: "torch.Tensor") -> "torch.Tensor":
        from torch.nn.functional import binary_cross_entropy_with_logits

        return binary_cross_entropy_with_logits(logits + self.offset, targets, reduction="sum")

    def calibrate(self, outputs: np.ndarray, labels: Sequence[Any]) -> Self:
        """Choose the thresholds with the best F1, and the scaling that fits the probabilities."""
        chosen = self._with_thresholds(outputs, labels)
        scaling = platt_scaling(self._logits(outputs), self.targets(labels))
        return replace(self, fitted={**chosen.fitted, "scaling": scaling})

    def decode(self, outputs: np.ndarray, texts: Texts) -> Answers:
        names = np.array(self.labels, object)
        return where_finite(outputs, [names[row].tolist() for row in self._chosen(outputs)])

    def confidence(self, outputs: np.ndarray, texts: Texts) -> list[float]:
        """The probability that the whole answer is right, were the classes independent."""
        slope, intercept = self.fitted.get("scaling", (1, 0))
        logits = slope * self._logits(outputs) + intercept
        surprise = np.logaddexp(0, np.where(self._chosen(outputs), -logits, logits))
        return np.exp(-surprise.sum(1)).round(6).tolist()

    def row_stats(self, gold: Sequence[Any], answers: Answers) -> np.ndarray:
        """For each class in turn, whether the row has it; then the answer; then both.

        A last number counts the answer's labels that are not a class of the task.
        """
        numbers = {name: number for number, name in enumerate(self.classes)}
        known = [[numbers[name] for name in answer or [] if name in numbers] for answer in answers]
        true, found = self.targets(gold), self.targets(known)
        others = np.array([len(answer or []) for answer in answers]) - found.sum(1)
        return np.column_stack([true, found, true * found, others.astype(np.float32)])

    def metrics(self, sums: np.ndarray) -> dict[str, np.ndarray]:
        true, found, right = np.split(sums[..., :-1], 3, axis=-1)
        return {
            "micro_f1": ratio(2 * right.sum(-1), (true + found).sum(-1) + sums[..., -1]),
            "macro_f1": macro_f1(true, found, right),
        }

    def references(self, data: TaskData, refit_on: Split | None = None) -> dict[str, Reference]:
        """Return the best constant answer, and TF-IDF with thresholds tuned like a model's."""
        if not data.train:
            return {}
        linear = replace(self, task=replace(self.task, scale=None))

        def rate(dev: Split, margins: np.ndarray) -> float:
            return self.rate(dev, linear._with_thresholds(margins, dev.labels).decode(margins, []))

        machines = [_Margins(cost) for cost in (0.03, 0.1, 0.5, 3)]
        margins_of = tuned_tfidf(data, self.targets, machines, rate)
        dev = data.dev[self.task.name].scored
        tuned = linear._with_thresholds(margins_of(dev.texts), dev.labels)
        if refit_on:  # The thresholds stay those that were chosen on unseen rows.
            margins_of = tuned_tfidf(data, self.targets, machines, rate, refit_on)
        commonest = self._best_constant((refit_on or data.train).labels)
        return {
            "majority": lambda split, _: [commonest] * len(split.texts),
            "tfidf": lambda split, _: tuned.decode(margins_of(split.texts), split.texts),
        }

    def details(
        self, split: Split, seeds: Sequence[Answers], confidence: Sequence[float] | None
    ) -> dict[str, Any]:
        """`by_class` has medians over the seeds. The confusions and errors are the best seed's."""
        sums = np.array([self.row_stats(split.labels, seed).sum(0, dtype=int) for seed in seeds])
        gold = list(map(self.spell, split.labels))
        answers = [answer or [] for answer in seeds[0]]
        # A label that was missed is paired with each that was given in error, or else with none.
        pairs = [
            pair
            for ours, theirs in zip(map(set, gold), map(set, answers), strict=True)
            for pair in product(
                sorted(ours - theirs) or [NO_LABEL], sorted(theirs - ours) or [NO_LABEL]
            )
        ]
        listed = [[", ".join(sorted(row)) or NO_LABEL for row in side] for side in (gold, answers)]
        badness = confidence or [0.0] * len(gold)
        return {
            "by_class": scores_by_class(self.classes, sums[:, :-1]),
            "confusions": confusions(pairs),
            "worst_errors": worst_errors(split, listed[0], listed[1], badness, bool(confidence)),
        }

    def _logits(self, outputs: np.ndarray) -> np.ndarray:
        return outputs.astype(float) + self.offset

    def _chosen(self, outputs: np.ndarray) -> np.ndarray:
        """Shape (rows, outputs): whether each label is in each row's answer."""
        from scipy.special import expit

        logits = self._logits(outputs)
        chosen = expit(logits) >= np.array(self.fitted.get("thresholds", 0.5))
        if self.fitted.get("at_least_one"):
            empty = np.flatnonzero(~chosen.any(1))
            chosen[empty, logits[empty].argmax(1)] = True
        return chosen

    def _with_thresholds(self, outputs: np.ndarray, labels: Sequence[Any]) -> Self:
        from scipy.special import expit

        probabilities, true = expit(self._logits(outputs)), self.targets(labels)
        shared = best_threshold(probabilities.ravel(), true.ravel())
        thresholds = [
            best_threshold(own, gold) if gold.sum() >= LEAST_POSITIVES else shared
            for own, gold in zip(probabilities.T, true.T, strict=True)
        ]
        return replace(self, fitted={"thresholds": thresholds, "at_least_one": all(labels)})

    def _best_constant(self, labels: Sequence[Any]) -> list[str]:
        """Return the commonest labels, as many as score best when every row is given them."""
        counts = Counter(number for numbers in labels for number in numbers).most_common()
        true = np.array([count for _, count in counts])
        micro = 2 * true.cumsum() / (true.sum() + len(labels) * np.arange(1, len(true) + 1))
        macro = (2 * true / (true + len(labels))).cumsum() / len(true)
        best = counts[: (micro + macro).argmax() + 1]
        return self.spell(sorted(number for number, _ in best))


class _Margins:
    """A linear SVM for each class, whose `predict` gives the margins, of shape (rows, classes)."""

    def __init__(self, cost: float) -> None:
        from sklearn.multiclass import OneVsRestClassifier
        from sklearn.svm import LinearSVC

        self.machines = OneVsRestClassifier(LinearSVC(C=cost, tol=0.01, random_state=0))

    def fit(self, features: Any, targets: np.ndarray) -> Self:
        self.machines.fit(features, targets)
        # scikit-learn gives a class that never varies the margin 0 or 1, which means nothing.
        self.bounds = (
            np.where(targets.all(0), np.inf, -np.inf),
            np.where(targets.any(0), np.inf, -np.inf),
        )
        return self

    def predict(self, features: Any) -> np.ndarray:
        return self.machines.decision_function(features).clip(*self.bounds).clip(-30, 30)
