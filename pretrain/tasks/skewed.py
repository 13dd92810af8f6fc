"""Tasks with imbalanced classes, for which accuracy would hide what the model has learnt."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from pretrain.tasks.base import Outcome, Score, Task

if TYPE_CHECKING:
    from pretrain.tasks.heads import Backbone, Head


class SkewedTask(Task):
    """A task whose head is initialised to the class priors, `shares`, and is scored by ROC AUC."""

    shares: Sequence[float]

    def head(self, encoder: "Backbone") -> "Head":
        from pretrain.tasks import heads

        return heads.SkewedClassifier(encoder, self.shares)

    def score(self, outcome: Outcome) -> Score:
        return Score("auc", area_under_curve(outcome.predictions, outcome.labels), 0.5)


def area_under_curve(scores: np.ndarray, labels: np.ndarray) -> float:
    """Return the ROC AUC of each class against the rest, weighted by the classes' sizes.

    `scores` is (targets, classes). Any answer that ignores the input gets 0.5.
    """
    from sklearn.metrics import roc_auc_score  # Slow, and not needed for planning.

    classes, sizes = np.unique(labels.astype(int), return_counts=True)
    if len(classes) < 2:
        return 0.5
    areas = [roc_auc_score(labels == label, scores[:, label]) for label in classes]
    return float(np.average(areas, weights=sizes))
