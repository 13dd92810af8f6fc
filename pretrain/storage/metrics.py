"""Reads a run's log, metrics.jsonl."""

import json
from pathlib import Path
from typing import Any

from data_utils.support.files import Damaged

START = "start"  # The name of a run's starting model, as a baseline or a folder.

Line = dict[str, Any]  # One line of metrics.jsonl, as `pretrain.metrics` returns it.


def read_metrics(path: Path) -> list[Line]:
    """Return the complete lines. A run that is training may still be writing the last one."""
    if not path.exists():
        return []
    try:
        return [json.loads(line) for line in path.read_bytes().split(b"\n")[:-1]]
    except ValueError as error:
        raise Damaged(f"{path} has a line that is not JSON ({error}).") from None
