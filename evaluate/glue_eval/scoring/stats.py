"""Summaries over seeds, and the gain of one model over another. None stands for an undefined value.

The gain has a 95% interval for new seeds and a new sample of rows. Seeds are paired, and so are
rows. The spread of the seeds' gains gives one part of the variance, with Student's t. It already
holds the luck of each seed on each row. What all seeds share, that these rows happen to suit one
model, is the other part, and comes from a jackknife over rows. Each part is scaled by its own
quantile before they are added (Banerjee's rule), which keeps the coverage with only two seeds.
"""

import math
import statistics
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from glue_eval.kinds.base import Answers, Kind, Metrics
from glue_eval.tasks import DIAGNOSTIC

MAX_GROUPS = 2000  # In a larger set, the jackknife leaves rows out in groups.
QUANTILE = 0.975


class Gain(NamedTuple):
    """One model's score less another's. A figure that cannot be had is None."""

    seeds: int
    mean: float | None = None
    low: float | None = None
    high: float | None = None
    model: float | None = None  # The mean of its seeds' scores.
    baseline: float | None = None
    verdict: str | None = None  # better, worse, unclear or unsound
    reason: str | None = None  # Why it is unsound.


def scores_without_rows(
    kind: Kind,
    gold: Sequence[Any],
    answers: Answers,
    part: str = "",
    groups: Sequence[Hashable] = (),
) -> np.ndarray:
    """Shape (1 + groups,): a set's score, and then its score without each group of rows.

    Rows with one value in `groups` are left out together. By default each row is a group.
    """
    stats = kind.row_stats(gold, answers)
    groups = groups or range(len(stats))
    numbers = {group: number % MAX_GROUPS for number, group in enumerate(dict.fromkeys(groups))}
    by_group = np.zeros((min(len(numbers), MAX_GROUPS), stats.shape[1]))
    for group, of_row in zip(groups, stats, strict=True):
        by_group[numbers[group]] += of_row
    total = by_group.sum(0)
    metrics = kind.metrics(np.vstack([total, total - by_group]))
    return np.nan_to_num(kind.score({name: metrics[name] for name in kind.task.metrics_of(part)}))


def gain(ours: np.ndarray, theirs: np.ndarray, seeds: int) -> Gain:
    """From each model's `scores_without_rows`, stacked with a row for each seed."""
    from scipy.stats import t

    whole = (ours - theirs)[:, 0]
    left_out = (ours - theirs)[:, 1:]
    count, groups = left_out.shape
    row_variance = (groups - 1) * left_out.mean(0).var()
    row_factor = t.ppf(QUANTILE, max(groups - 1, 1)) ** 2
    squared_width = row_factor * row_variance
    if count > 1:
        luck = (groups - 1) * (left_out - left_out.mean(0)).var(1).sum() / (count * (count - 1))
        of_seeds = t.ppf(QUANTILE, count - 1) ** 2 * whole.var(ddof=1) / count
        # Seeds that agree by chance never make the interval narrower than the rows alone allow.
        squared_width = max(squared_width, of_seeds + row_factor * max(row_variance - luck, 0))
    middle = float(whole.mean())
    low, high = middle - math.sqrt(squared_width), middle + math.sqrt(squared_width)
    verdict = "better" if low > 0 else "worse" if high < 0 else "unclear"
    means = float(ours[:, 0].mean()), float(theirs[:, 0].mean())
    return Gain(seeds, middle, low, high, *means, verdict)


def task_score(kind: Kind, by_set: Mapping[str, Metrics]) -> float | None:
    """One figure for a task: the mean over its dev sets. The diagnostic set never counts."""
    return mean(kind.score(by_set[name]) for name in by_set if name != DIAGNOSTIC.name)


def sort_key(value: float | None) -> float:
    """A sort key that puts an undefined score below all others."""
    return -math.inf if value is None else value


def mean(values: Iterable[Any]) -> float | None:
    values = list(values)
    return statistics.fmean(values) if values and None not in values else None


def median(values: Iterable[float | None]) -> float | None:
    """An undefined score counts as the lowest: to leave a failed seed out flatters the rest."""
    middle = statistics.median(map(sort_key, values))
    return middle if math.isfinite(middle) else None


def spread(values: Iterable[float | None]) -> Metrics:
    """The range and the sample standard deviation of the defined values."""
    defined = [value for value in values if value is not None]
    deviation = statistics.stdev(defined) if len(defined) > 1 else None
    return {"min": min(defined, default=None), "max": max(defined, default=None), "std": deviation}
