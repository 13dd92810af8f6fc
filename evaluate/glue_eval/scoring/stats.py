"""Summaries over seeds and dev sets. None stands for an undefined score."""

import math
import statistics
from collections.abc import Iterable, Mapping
from typing import Any

from glue_eval.kinds.base import Kind, Metrics
from glue_eval.tasks import DIAGNOSTIC


def task_score(kind: Kind, by_set: Mapping[str, Metrics]) -> float | None:
    """Return the mean score over a task's dev sets, without the diagnostic set."""
    return mean(kind.score(by_set[name]) for name in by_set if name != DIAGNOSTIC.name)


def sort_key(value: float | None) -> float:
    """Sort an undefined score below all others."""
    return -math.inf if value is None else value


def mean(values: Iterable[Any]) -> float | None:
    values = list(values)
    return statistics.fmean(values) if values and None not in values else None


def median(values: Iterable[float | None]) -> float | None:
    """An undefined score counts as the lowest, since dropping a failed seed inflates the median."""
    middle = statistics.median(map(sort_key, values))
    return middle if math.isfinite(middle) else None


def spread(values: Iterable[float | None]) -> Metrics:
    """Return the range and the sample standard deviation of the defined values."""
    defined = [value for value in values if value is not None]
    deviation = statistics.stdev(defined) if len(defined) > 1 else None
    return {"min": min(defined, default=None), "max": max(defined, default=None), "std": deviation}
