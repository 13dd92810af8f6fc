"""A number for each text or pair. Labels and answers are both numbers, on one scale."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from data_utils.support.errors import UserError
from glue_eval.config import ExtraTask
from glue_eval.formats.tables import read_tables
from glue_eval.kinds.base import Answers, Kind, where_finite
from glue_eval.splits import TaskData, Texts

if TYPE_CHECKING:
    import torch


class Regression(Kind):
    name = "regression"
    reported = ("pearson", "spearman")
    problem_type = "regression"

    @classmethod
    def read(
        cls, name: str, paths: Mapping[str, Path], options: ExtraTask, trains: bool
    ) -> TaskData:
        tables = read_tables(paths, options, regression=True)
        task = cls.new_task(name, None, tables.text_keys)
        return TaskData.of_user(task, tables.splits, tables.notes)

    def for_finished_model(self, outputs: Sequence[str]) -> Self:
        if len(outputs) != 1:
            raise UserError(
                f"the model has {len(outputs)} outputs, but {self.task.title} needs a single "
                "score. Check --tasks."
            )
        return self

    def targets(self, labels: Sequence[Any]) -> np.ndarray:
        return np.array(labels, np.float32)

    def loss(self, logits: "torch.Tensor", targets: "torch.Tensor") -> "torch.Tensor":
        from torch.nn.functional import mse_loss

        return mse_loss(logits[:, 0], targets, reduction="sum")

    def decode(self, outputs: np.ndarray, texts: Texts) -> Answers:
        return where_finite(outputs, outputs[:, 0].tolist())

    def row_stats(self, gold: Sequence[Any], answers: Answers) -> np.ndarray:
        """The moments of the values, and those of their ranks in the whole set."""
        from scipy.stats import rankdata

        return np.hstack([_moments(gold, answers), _moments(rankdata(gold), rankdata(answers))])

    def metrics(self, sums: np.ndarray) -> dict[str, np.ndarray]:
        of_values, of_ranks = np.split(sums, 2, axis=-1)
        return {"pearson": _correlation(of_values), "spearman": _correlation(of_ranks)}


def _moments(first: Sequence[float], second: Sequence[float]) -> np.ndarray:
    """Shape (rows, 6). Taking the median off keeps the sums precise, and a constant's at 0."""
    x = np.array(first, float) - np.median(first)
    y = np.array(second, float) - np.median(second)
    return np.column_stack([np.ones_like(x), x, y, x * x, y * y, x * y])


def _correlation(sums: np.ndarray) -> np.ndarray:
    rows, x, y, xx, yy, xy = np.moveaxis(sums, -1, 0)
    variances = (rows * xx - x**2) * (rows * yy - y**2)
    return (rows * xy - x * y) / np.sqrt(np.where(variances > 0, variances, np.nan))
