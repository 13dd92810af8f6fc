"""Tasks with one class far commoner than the rest, where a model can learn much and still never overturn that one."""

from collections.abc import Sequence

import numpy as np

from pretrain.tasks.base import Backbone, Head, Outcome, Score, Task


class SkewedTask(Task):
    """Its head starts from the classes' shares, and it is scored by how it ranks, not by accuracy."""

    shares: Sequence[float]

    def head(self, encoder: Backbone) -> Head:
        from pretrain.tasks import heads

        return heads.Odds(encoder, self.shares)

    def score(self, outcome: Outcome) -> Score:
        return Score("auc", area_under_curve(outcome.predictions, outcome.labels), 0.5)


def area_under_curve(probabilities: np.ndarray, labels: np.ndarray) -> float:
    """How often a member of a class is given more of it than a non-member is, with the classes weighted by size.

    This is the area under the ROC curve. Any answer that ignores the input gets 0.5.
    """
    areas, sizes = [], []
    for label in np.unique(labels).astype(int):
        members, others = (
            probabilities[labels == label, label],
            np.sort(probabilities[labels != label, label]),
        )
        if not len(others):
            return 0.5
        areas.append(
            (others.searchsorted(members) + others.searchsorted(members, "right")).mean()
            / 2
            / len(others)
        )
        sizes.append(len(members))
    return float(np.average(areas, weights=sizes))
