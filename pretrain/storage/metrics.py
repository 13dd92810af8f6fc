"""Reads what a run has measured: its log, metrics.jsonl, and its fine-tuning results."""

import json
from pathlib import Path
from typing import Any

from data_utils.support.files import Damaged, read_versioned

RESULTS = "results.json"
RESULTS_VERSION = 2
START = "start"  # as a baseline or a folder: the model that a run began from

Line = dict[str, Any]  # of metrics.jsonl, as users get it
Results = dict[str, Any]  # the harness's results.json


def read_metrics(path: Path) -> list[Line]:
    """The complete lines. A run that is going may be in the middle of the last."""
    if not path.exists():
        return []
    try:
        return [json.loads(line) for line in path.read_bytes().split(b"\n")[:-1]]
    except ValueError as error:
        raise Damaged(f"{path} has a line that is no JSON ({error}).") from None


def read_results(folder: Path) -> Results:
    """Empty, if the folder has none."""
    path = folder / RESULTS
    return read_versioned(path, RESULTS_VERSION) if path.is_file() else {}


def entries(results: Results) -> dict[str, dict[str, Any]]:
    """The results of GLUE's tasks and of the user's own, by name."""
    return results.get("tasks", {}) | results.get("extra_tasks", {})
