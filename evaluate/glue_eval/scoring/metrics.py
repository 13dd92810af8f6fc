"""The official metrics, their summary over seeds, and the averages over tasks. None stands for an undefined value."""

import math
import statistics
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from glue_eval.tasks import CORRELATIONS, DIAGNOSTIC, TASKS

Metrics = dict[str, float | None]

# Each convention is a mean over columns, and each column a mean over (dev set, metric) pairs.
CONVENTIONS = {
    "leaderboard": {
        task.name: [(part.name, metric) for part in task.dev if part != DIAGNOSTIC for metric in task.metrics]
        for task in TASKS.values()
    },
    "bert_paper": {
        part.name: [(part.name, task.metrics[-1])]  # F1 for MRPC and QQP, Spearman for STS-B
        for task in TASKS.values()
        for part in task.dev
        if part != DIAGNOSTIC and task.name != "wnli"
    },
}


def measure(names: Sequence[str], gold: Sequence[float], predicted: Sequence[float | None]) -> Metrics:
    """Score predictions: class numbers or, for correlations, values. A diverged model predicts None."""
    from scipy import stats
    from sklearn import metrics

    functions = {
        "accuracy": metrics.accuracy_score,
        "f1": lambda *pair: metrics.f1_score(*pair, zero_division=0),
        "macro_f1": lambda *pair: metrics.f1_score(*pair, average="macro", zero_division=0),
        "mcc": metrics.matthews_corrcoef,
        "pearson": lambda *pair: stats.pearsonr(*pair).statistic,
        "spearman": lambda *pair: stats.spearmanr(*pair).statistic,
    }
    constant = len(set(gold)) < 2 or len(set(predicted)) < 2
    with warnings.catch_warnings(action="ignore"):  # they concern constant predictions, which the results flag
        return {
            name: None
            if None in predicted or (constant and name in CORRELATIONS)
            else float(functions[name](gold, predicted))
            for name in names
        }


def mean(values: Iterable[float | None]) -> float | None:
    values = list(values)
    defined = [value for value in values if value is not None]
    return statistics.fmean(defined) if defined and len(defined) == len(values) else None


def task_score(by_part: Mapping[str, Metrics]) -> float | None:
    """One number for a task: the mean over its metrics and dev sets. The diagnostic set never counts."""
    return mean(value for part, metrics in by_part.items() if part != DIAGNOSTIC.name for value in metrics.values())


def sort_key(value: float | None) -> float:
    """A sort key that puts an undefined score below all others."""
    return -math.inf if value is None else value


def median(values: Iterable[float | None]) -> float | None:
    """An undefined score counts as the lowest, since leaving a failed seed out would flatter the rest."""
    middle = statistics.median(map(sort_key, values))
    return middle if math.isfinite(middle) else None


def spread(values: Iterable[float | None]) -> Metrics:
    """The range and the sample standard deviation of the defined values."""
    defined = [value for value in values if value is not None]
    deviation = statistics.stdev(defined) if len(defined) > 1 else None
    return {"min": min(defined, default=None), "max": max(defined, default=None), "std": deviation}


def average(convention: str, scores: Mapping[str, Metrics]) -> dict[str, Any]:
    """The mean of those of a convention's columns that `scores`, by dev set, covers in full."""
    columns = {
        name: mean(scores[part][metric] for part, metric in pairs)
        for name, pairs in CONVENTIONS[convention].items()
        if all(part in scores for part, _ in pairs)
    }
    missing = [name for name in CONVENTIONS[convention] if name not in columns]
    return {"score": mean(columns.values()), "over": list(columns), "missing": missing}
