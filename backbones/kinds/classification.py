"""One class for each text or pair. A label is the number of a class, and an answer is its name."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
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
from backbones.kinds.calibration import best_temperature, top_probability
from backbones.kinds.references import tuned_tfidf
from data_utils.labelled.splits import Split, TaskData, Texts

if TYPE_CHECKING:
    import torch


class Classification(Kind):
    name = "classification"
    reported = ("accuracy", "macro_f1")
    problem_type = "single_label_classification"

    def spell(self, label: Any) -> str:
        return self.classes[int(label)]

    def targets(self, labels: Sequence[Any]) -> np.ndarray:
        return np.array(labels, np.int64)

    def loss(self, logits: "torch.Tensor", targets: "torch.Tensor") -> "torch.Tensor":
        from torch.nn.functional import cross_entropy

        return cross_entropy(logits, targets, reduction="sum")

    def calibrate(self, outputs: np.ndarray, labels: Sequence[Any]) -> Self:
        """Choose the temperature at which the probabilities fit the dev set best."""
        temperature = best_temperature(outputs, self.targets(labels))
        return replace(self, fitted={"temperature": temperature})

    def confidence(self, outputs: np.ndarray, texts: Texts) -> list[float]:
        return top_probability(outputs, self.fitted.get("temperature", 1.0)).round(6).tolist()

    def decode(self, outputs: np.ndarray, texts: Texts) -> Answers:
        return where_finite(outputs, [self.labels[best] for best in outputs.argmax(axis=1)])

    def row_stats(self, gold: Sequence[Any], answers: Answers) -> np.ndarray:
        """For each class in turn, whether it is the true one; then the answer; then both.

        One more class stands for the answers that are not a class of the task.
        """
        numbers = {name: number for number, name in enumerate(self.classes)}
        classes = np.arange(len(self.classes) + 1)
        true = np.array(gold)[:, None] == classes
        found = np.array([numbers.get(name, classes[-1]) for name in answers])[:, None] == classes
        return np.hstack([true, found, true & found])

    def metrics(self, sums: np.ndarray) -> dict[str, np.ndarray]:
        true, found, right = np.split(sums, 3, axis=-1)
        rows = true.sum(-1)
        f1 = ratio(2 * right, true + found)
        covariance = rows * right.sum(-1) - (true * found).sum(-1)
        variances = (rows**2 - (true**2).sum(-1)) * (rows**2 - (found**2).sum(-1))
        return {
            "accuracy": ratio(right.sum(-1), rows),
            "f1": f1[..., 1],
            "macro_f1": macro_f1(true, found, right),
            "mcc": ratio(covariance, np.sqrt(variances)),
        }

    def references(self, data: TaskData) -> dict[str, Reference]:
        from sklearn.svm import LinearSVC

        if not data.train:
            return {}

        def spelt(numbers: Sequence[int]) -> Answers:
            return [self.spell(number) for number in numbers]

        [(commonest, _)] = Counter(data.train.labels).most_common(1)
        machines = (
            LinearSVC(C=cost, class_weight=weights, tol=0.01, random_state=0)
            for cost in (0.1, 0.5, 3)
            for weights in (None, "balanced")
        )
        targets = self.targets(data.train.labels)
        tfidf = tuned_tfidf(
            data, targets, machines, lambda dev, found: self.rate(dev, spelt(found))
        )
        return {
            "majority": lambda split, _: spelt([commonest] * len(split.texts)),
            "tfidf": lambda split, _: spelt(tfidf(split.texts).tolist()),
        }

    def details(
        self, split: Split, seeds: Sequence[Answers], confidence: Sequence[float] | None
    ) -> dict[str, Any]:
        """`by_class` has medians over the seeds. The confusions and errors are the best seed's."""
        sums = np.array([self.row_stats(split.labels, answers).sum(0) for answers in seeds])
        gold = [self.spell(label) for label in split.labels]
        badness = confidence or [0.0] * len(gold)
        return {
            "by_class": scores_by_class(self.classes, sums),
            "confusions": confusions(zip(gold, seeds[0], strict=True)),
            "worst_errors": worst_errors(split, gold, seeds[0], badness, bool(confidence)),
        }
