"""Tasks with one class so common that a model can learn much and still never predict another."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from pretrain.tasks.base import Outcome, Score, Task

if TYPE_CHECKING:
    from pretrain.tasks.heads import Backbone, Head


class SkewedTask(Task):
    """Its head starts from the classes' shares, and it is scored by how it ranks."""

    shares: Sequence[float]

    def head(self, encoder: "Backbone") -> "Head":
        from pretrain.tasks import heads

        return heads.SkewedClassifier(encoder, self.shares)

    def score(self, outcome: Outcome) -> Score:
        return Score("auc", area_under_curve(outcome.predictions, outcome.labels), 0.5)


def area_under_curve(scores: np.ndarray, labels: np.ndarray) -> float:
    """Returns the ROC AUC of each class against the rest, weighted by the classes' sizes.

    `scores` is (targets, classes). Any answer that ignores the input gets 0.5.
    """
    from sklearn.metrics import roc_auc_score  # a second's import, which planning does not need

    classes, sizes = np.unique(labels.astype(int), return_counts=True)
    if len(classes) < 2:
        return 0.5
    areas = [roc_auc_score(labels == each, scores[:, each]) for each in classes]
    return float(np.average(areas, weights=sizes))
