"""The official metrics, their summary over seeds, and the averages over tasks. None stands for an undefined value."""

import math
import statistics
import warnings
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from glue_eval.reading.entities import JOINER, entities
from glue_eval.tasks import CORRELATIONS, DIAGNOSTIC, ENTITY_METRICS, TASKS, ScoredTask

Metrics = dict[str, float | None]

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


def score_set(
    task: ScoredTask, name: str, labels: Sequence[Any], predicted: Sequence[Any]
) -> Metrics:
    """The metrics of the dev or test set of that name."""
    if task.is_tagging:
        return (
            dict.fromkeys(ENTITY_METRICS)
            if None in predicted
            else _f1(*_count_entities(labels, predicted))
        )
    return measure(task.metrics_of(name), labels, numbered(task, predicted))


def numbered(task: ScoredTask, predicted: Sequence[Any]) -> Sequence[Any]:
    """Predicted classes by number, with -1 for one that the task lacks."""
    numbers = {None: None} | {label: number for number, label in enumerate(task.classes or [])}
    return [numbers.get(label, -1) for label in predicted] if task.classes else predicted


def score_types(labels: Sequence[str], predicted: Sequence[str | None]) -> dict[str, Metrics]:
    """The metrics of each type of entity, and its number of mentions."""
    counts = _count_entities(labels, [tags or "O" for tags in predicted])
    return {
        kind: _f1(*(Counter({kind: one[kind]}) for one in counts)) | {"mentions": counts[0][kind]}
        for kind in sorted({*counts[0], *counts[1]})
    }


def _count_entities(labels: Sequence[str], predicted: Sequence[str]) -> list[Counter[str]]:
    """By type: the true entities, the predicted ones, and those that are both."""
    counts: list[Counter[str]] = [Counter(), Counter(), Counter()]
    for pair in zip(labels, predicted, strict=True):
        true, found = (set(entities(tags.split(JOINER))) for tags in pair)
        for count, some in zip(counts, (true, found, true & found), strict=True):
            count.update(entity.type or "entity" for entity in some)
    return counts


def _f1(*counts: Counter[str]) -> Metrics:
    true, found, right = (count.total() for count in counts)
    return {
        "f1": 2 * right / (true + found or 1),
        "precision": right / (found or 1),
        "recall": right / (true or 1),
    }


def measure(
    names: Sequence[str], gold: Sequence[float], predicted: Sequence[float | None]
) -> Metrics:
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
    with warnings.catch_warnings(
        action="ignore"
    ):  # they concern constant predictions, which the results flag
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


def counted(names: Iterable[str]) -> list[str]:
    """The metrics whose mean is a score. F1 already holds precision and recall."""
    return [name for name in names if name not in ("precision", "recall")]


def set_score(metrics: Metrics) -> float | None:
    return mean(metrics[name] for name in counted(metrics))


def task_score(by_part: Mapping[str, Metrics]) -> float | None:
    """One number for a task: the mean over its metrics and dev sets. The diagnostic set never counts."""
    return mean(
        one[name]
        for part, one in by_part.items()
        if part != DIAGNOSTIC.name
        for name in counted(one)
    )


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
