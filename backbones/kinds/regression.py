"""A number for each text or pair. Labels and answers are both numbers, on one scale."""

from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from backbones.kinds.base import Answers, Kind, Reference, where_finite, worst_errors
from backbones.kinds.references import tuned_tfidf
from data_utils.labelled.splits import Split, TaskData, Texts
from data_utils.support.errors import UserError

if TYPE_CHECKING:
    import torch


class Regression(Kind):
    name = "regression"
    reported = ("pearson", "spearman")
    problem_type = "regression"
    pipeline_options = 'truncation=True, function_to_apply="none"'

    def target_scale(self, labels: Sequence[Any]) -> tuple[float, float] | None:
        """Return the labels' mean and deviation, or None for a small range such as 0 to 5."""
        mean, deviation = float(np.mean(labels)), float(np.std(labels))
        is_within_reach = abs(mean) <= 4 and 0.2 <= deviation <= 3
        return None if is_within_reach or not deviation else (mean, deviation)

    def strata(self, label: Any) -> list[Hashable]:
        """Its first digit and its power of ten. Unlike quantiles, these stay as rows are added."""
        return [f"{label:.0e}"]

    def for_finished_model(self, outputs: Sequence[str]) -> Self:
        if len(outputs) != 1:
            raise UserError(
                f"the model has {len(outputs)} outputs, but {self.task.title} needs a single "
                "score. Check --tasks."
            )
        return self

    def targets(self, labels: Sequence[Any]) -> np.ndarray:
        mean, deviation = self.task.scale or (0, 1)
        return ((np.array(labels) - mean) / deviation).astype(np.float32)

    def loss(self, logits: "torch.Tensor", targets: "torch.Tensor") -> "torch.Tensor":
        from torch.nn.functional import mse_loss

        return mse_loss(logits[:, 0], targets, reduction="sum")

    def decode(self, outputs: np.ndarray, texts: Texts) -> Answers:
        mean, deviation = self.task.scale or (0, 1)
        return where_finite(outputs, (outputs[:, 0].astype(float) * deviation + mean).tolist())

    def before_saving(self, output_layer: "torch.nn.Linear") -> None:
        """Fold the scale into the weights, so that any program gets the labels' own scale."""
        if self.task.scale:
            mean, deviation = self.task.scale
            output_layer.weight.detach().mul_(deviation)
            output_layer.bias.detach().mul_(deviation).add_(mean)

    def row_stats(self, gold: Sequence[Any], answers: Answers) -> np.ndarray:
        """The moments of the values, and those of their ranks in the whole set."""
        from scipy.stats import rankdata

        return np.hstack([_moments(gold, answers), _moments(rankdata(gold), rankdata(answers))])

    def metrics(self, sums: np.ndarray) -> dict[str, np.ndarray]:
        of_values, of_ranks = np.split(sums, 2, axis=-1)
        return {"pearson": _correlation(of_values), "spearman": _correlation(of_ranks)}

    def references(self, data: TaskData, refit_on: Split | None = None) -> dict[str, Reference]:
        from sklearn.linear_model import Ridge

        if not data.train:
            return {}
        values = np.array((refit_on or data.train).labels)
        ridges = (Ridge(alpha) for alpha in (0.3, 1, 3, 10))
        tfidf = tuned_tfidf(
            data, np.array, ridges, lambda dev, found: self.rate(dev, list(found)), refit_on
        )
        return {
            "majority": lambda split, _: [values.mean()] * len(split.texts),
            "tfidf": lambda split, _: tfidf(split.texts).tolist(),
        }

    def details(
        self, split: Split, seeds: Sequence[Answers], confidence: Sequence[float] | None
    ) -> dict[str, Any]:
        distances = abs(np.array(seeds[0], float) - split.labels).tolist()
        return {"worst_errors": worst_errors(split, split.labels, seeds[0], distances, False)}


def _moments(first: Sequence[float], second: Sequence[float]) -> np.ndarray:
    """Shape (rows, 6). Taking the median off keeps the sums precise, and a constant's at 0."""
    x = np.array(first, float) - np.median(first)
    y = np.array(second, float) - np.median(second)
    return np.column_stack([np.ones_like(x), x, y, x * x, y * y, x * y])


def _correlation(sums: np.ndarray) -> np.ndarray:
    rows, x, y, xx, yy, xy = np.moveaxis(sums, -1, 0)
    variances = (rows * xx - x**2) * (rows * yy - y**2)
    return (rows * xy - x * y) / np.sqrt(np.where(variances > 0, variances, np.nan))
