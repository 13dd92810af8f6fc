"""One class for each text or pair. A label is the number of a class, and an answer is its name."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from backbones.kinds.acceptance import Acceptance, min_familiar_logit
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
from backbones.kinds.calibration import best_temperature, match_quantiles
from backbones.kinds.references import tuned_tfidf
from data_utils.labelled.splits import Split, TaskData, Texts
from data_utils.support.errors import UserError

if TYPE_CHECKING:
    import torch

# The chance that a bound on the accuracy is too high for the model that was measured. A successor
# has trained on more labels than that model, which gives it a margin of its own.
DEV_RISK, SUCCESSOR_RISK = 0.05, 0.2
UNKNOWN_MARGIN = 2.0  # How far the logit of "no class" lies below that of the least familiar text.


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
        """Fit the temperature, and the thresholds of `predict --min-accuracy`, to the dev set."""
        temperature = best_temperature(outputs, self.targets(labels))
        kind = replace(self, fitted={"temperature": temperature})
        return kind.with_acceptance(outputs, list(map(self.spell, labels)))

    def calibrate_successor(
        self, held_out: np.ndarray, labels: Sequence[Any], before: np.ndarray, after: np.ndarray
    ) -> Self:
        """Calibrate a cosine classifier that has gone on to train on its held-out labels.

        Each threshold is moved so that it passes the same share of the unlabelled texts as before.
        The softmax gains a constant logit, which takes the confidence from text unlike any class.

        Args:
            held_out: The logits of the held-out rows, from the model before it trained on them.
            labels: The class numbers of those rows.
            before: That model's logits for some unlabelled texts. There may be none.
            after: The final model's logits for the same texts.
        """
        unknown = min_familiar_logit(held_out.max(1)) - UNKNOWN_MARGIN
        with_unknown = np.column_stack([held_out, np.full(len(held_out), unknown)])
        temperature = best_temperature(with_unknown, self.targets(labels))
        old = replace(self, fitted={"temperature": temperature, "unknown_logit": unknown})
        old = old.with_acceptance(held_out, list(map(self.spell, labels)), SUCCESSOR_RISK)
        if not len(before):
            return old
        curve = old.fitted["acceptance"]
        [floor] = match_quantiles([curve["min_logit"]], before.max(1), after.max(1))
        unknown = floor - UNKNOWN_MARGIN
        new = replace(self, fitted={"temperature": temperature, "unknown_logit": unknown})
        confidences = old.probabilities(before).max(1), new.probabilities(after).max(1)
        moved = {
            "min_logit": floor,
            "thresholds": match_quantiles(curve["thresholds"], *confidences),
        }
        # Each class's mean probability, over the texts in proportion to that probability.
        shares = new.probabilities(after)
        sureness = ratio((shares**2).sum(0), shares.sum(0)).round(4).tolist()
        by_class = dict(zip(self.labels, sureness, strict=True))
        more = {"acceptance": curve | moved, "class_confidence": by_class}
        return replace(new, fitted={**new.fitted, **more})

    def with_acceptance(self, outputs: np.ndarray, gold: Answers, risk: float = DEV_RISK) -> Self:
        """Return a copy whose `acceptance` is fitted to held-out rows and their class names."""
        right = np.array(self.labels)[outputs.argmax(1)] == np.array(gold)
        curve = Acceptance.fit(outputs, self.probabilities(outputs).max(1), right, risk)
        return replace(self, fitted={**self.fitted, "acceptance": asdict(curve)})

    def probabilities(self, outputs: np.ndarray) -> np.ndarray:
        """Return (rows, classes). With an `unknown_logit`, a row sums to less than 1."""
        unknown = np.full(len(outputs), self.fitted.get("unknown_logit", -np.inf))
        logits = np.column_stack([outputs, unknown]) / self.fitted.get("temperature", 1.0)
        weights = np.exp(logits - logits.max(1, keepdims=True))
        return (weights[:, :-1] / weights.sum(1, keepdims=True)).round(6)

    def confidence(self, outputs: np.ndarray, texts: Texts) -> list[float]:
        return self.probabilities(outputs).max(1).tolist()

    @property
    def acceptance(self) -> Acceptance:
        """The model's curve of accuracy against the share accepted. A `UserError` without one."""
        if "acceptance" not in self.fitted:
            raise UserError(
                "this model holds no measurement of its own accuracy, so it can promise none. "
                "Leave --min-accuracy out, or train it again: with --labels or, for a student, "
                "with --score-on and labelled rows that its teacher has not seen."
            )
        return Acceptance(**self.fitted["acceptance"])

    def accepted(self, outputs: np.ndarray, accuracy: float) -> list[bool]:
        """Return whether each answer is among those that, together, are at least this accurate."""
        is_confident = self.probabilities(outputs).max(1) >= self.acceptance.threshold(accuracy)
        return (is_confident & (outputs.max(1) >= self.acceptance.min_logit)).tolist()

    def alternatives(self, outputs: np.ndarray, count: int) -> list[list[dict[str, Any]]]:
        """Return the `count` likeliest classes of each row after its answer."""
        ranks = np.argsort(-outputs, kind="stable")[:, 1 : count + 1]
        return [
            [{"label": self.labels[number], "confidence": float(row[number])} for number in numbers]
            for numbers, row in zip(ranks, self.probabilities(outputs), strict=True)
        ]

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

    def references(self, data: TaskData, refit_on: Split | None = None) -> dict[str, Reference]:
        from sklearn.svm import LinearSVC

        if not data.train:
            return {}

        def spelt(numbers: Sequence[int]) -> Answers:
            return [self.spell(number) for number in numbers]

        [(commonest, _)] = Counter((refit_on or data.train).labels).most_common(1)
        machines = (
            LinearSVC(C=cost, class_weight=weights, tol=0.01, random_state=0)
            for cost in (0.1, 0.5, 3)
            for weights in (None, "balanced")
        )
        tfidf = tuned_tfidf(
            data, self.targets, machines, lambda dev, found: self.rate(dev, spelt(found)), refit_on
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
