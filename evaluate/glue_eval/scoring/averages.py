"""GLUE's averages over tasks, by two conventions."""

from collections.abc import Mapping
from typing import Any

from glue_eval.kinds.base import Metrics
from glue_eval.scoring.stats import mean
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
