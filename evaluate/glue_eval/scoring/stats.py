"""Summaries over seeds, dev sets and GLUE's tasks. None stands for an undefined score."""

import math
import statistics
from collections.abc import Iterable, Mapping
from typing import Any

from backbones.kinds.base import Kind, Metrics
from glue_eval.tasks import DIAGNOSTIC, TASKS

# Each convention is a mean over columns, and each column a mean over (dev set, metric) pairs.
CONVENTIONS = {
    "leaderboard": {
        task.name: [
            (part.name, metric)
            for part in task.dev
            if part != DIAGNOSTIC
            for metric in task.metrics
        ]
        for task in TASKS.values()
    },
    "bert_paper": {
        part.name: [(part.name, task.metrics[-1])]  # F1 for MRPC and QQP, Spearman for STS-B
        for task in TASKS.values()
        for part in task.dev
        if part != DIAGNOSTIC and task.name != "wnli"
    },
}


def average(convention: str, scores: Mapping[str, Metrics]) -> dict[str, Any]:
    """Average the convention's columns for which `scores`, keyed by dev set, has every set."""
    columns = {
        name: mean(scores[part][metric] for part, metric in pairs)
        for name, pairs in CONVENTIONS[convention].items()
        if all(part in scores for part, _ in pairs)
    }
    missing = [name for name in CONVENTIONS[convention] if name not in columns]
    return {"score": mean(columns.values()), "over": list(columns), "missing": missing}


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
