"""The gain of one model over another, with a 95% interval for new seeds and a new sample of rows.

Seeds are paired, and so are rows. The spread of the seeds' gains gives one part of the variance, with Student's t. It
already holds the luck of each seed on each row. What all seeds share, that these rows happen to suit one model, is the
other part, and comes from a jackknife over rows. Each part is scaled by its own quantile before they are added
(Banerjee's rule), which keeps the coverage with as few as two seeds.
"""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from glue_eval.reading.entities import JOINER, entities
from glue_eval.scoring.metrics import counted, numbered
from glue_eval.tasks import ScoredTask

MAX_GROUPS = 2000  # of rows that are left out together
QUANTILE = 0.975


class Gain(NamedTuple):
    """All but `seeds` are None if a seed has no score."""

    seeds: int
    mean: float | None = None
    low: float | None = None
    high: float | None = None
    model: float | None = None  # the mean of its seeds' scores
    baseline: float | None = None
    verdict: Literal["better", "worse", "unclear"] | None = None


def gain(ours: np.ndarray, theirs: np.ndarray, seeds: int) -> Gain:
    """From each model's `scores_without_rows`, a row for each seed."""
    from scipy import stats

    whole, left_out = (ours - theirs)[:, 0], (ours - theirs)[:, 1:]
    count, groups = left_out.shape
    of_rows = (groups - 1) * left_out.mean(0).var()
    for_rows = stats.t.ppf(QUANTILE, max(groups - 1, 1)) ** 2
    squared = for_rows * of_rows
    if count > 1:
        luck = (groups - 1) * (left_out - left_out.mean(0)).var(1).sum() / (count * (count - 1))
        for_seeds = stats.t.ppf(QUANTILE, count - 1) ** 2
        # Seeds that agree by chance never make it narrower than the rows alone allow.
        squared = max(
            squared, for_seeds * whole.var(ddof=1) / count + for_rows * max(of_rows - luck, 0)
        )
    mean, half = float(whole.mean()), float(np.sqrt(squared))
    verdict: Any = "better" if mean > half else "worse" if mean < -half else "unclear"
    return Gain(
        seeds,
        mean,
        mean - half,
        mean + half,
        float(ours[:, 0].mean()),
        float(theirs[:, 0].mean()),
        verdict,
    )


def scores_without_rows(
    task: ScoredTask, name: str, labels: Sequence[Any], predicted: Sequence[Any]
) -> np.ndarray:
    """A set's score, and then its score without each group of rows. Every metric is a function of sums over rows."""
    groups = min(len(labels), MAX_GROUPS)

    def sums(values: Any, bins: Any = 0, width: int = 1) -> np.ndarray:
        """By bin, over all rows and then over all but each group."""
        by_group = np.zeros((1 + groups, width))
        np.add.at(by_group, (1 + np.arange(len(labels)) % groups, bins), values)
        return by_group.sum(0) - by_group

    if task.is_tagging:
        true, found = (
            [set(entities(tags.split(JOINER))) for tags in side] for side in (labels, predicted)
        )
        right = sums([len(one & other) for one, other in zip(true, found, strict=True)])
        return _ratio(2 * right, sums(list(map(len, true))) + sums(list(map(len, found))))[:, 0]

    gold, answers = np.array(labels), np.array(numbered(task, predicted))
    if not task.classes:
        from scipy.stats import rankdata

        def correlation(x: np.ndarray, y: np.ndarray) -> np.ndarray:
            x, y, n = x - x.mean(), y - y.mean(), sums(1)
            spreads = [np.maximum(n * sums(one * one) - sums(one) ** 2, 0) for one in (x, y)]
            return _ratio(n * sums(x * y) - sums(x) * sums(y), np.sqrt(spreads[0] * spreads[1]))[
                :, 0
            ]

        return (correlation(gold, answers) + correlation(rankdata(gold), rankdata(answers))) / 2

    width = len(task.classes) + 1  # the last is for answers that are no class of the task
    by_class = [sums(1, gold, width), sums(1, answers, width), sums(gold == answers, gold, width)]
    metrics = _classification(*by_class)
    return np.mean([metrics[metric] for metric in counted(task.metrics_of(name))], axis=0)


def _classification(
    true: np.ndarray, found: np.ndarray, right: np.ndarray
) -> dict[str, np.ndarray]:
    """From counts by class."""
    rows, f1 = true.sum(1), _ratio(2 * right, true + found)
    spreads = [rows**2 - (one**2).sum(1) for one in (true, found)]
    return {
        "accuracy": _ratio(right.sum(1), rows),
        "f1": f1[:, 1],
        "macro_f1": _ratio(f1.sum(1), (true + found > 0).sum(1)),
        "mcc": _ratio(
            rows * right.sum(1) - (true * found).sum(1), np.sqrt(spreads[0] * spreads[1])
        ),
    }


def _ratio(above: np.ndarray, below: np.ndarray) -> np.ndarray:
    return above / np.where(below > 0, below, np.inf)
