"""The rows of each version of a classifier. They are kept in its run, for `extend` and `review`."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple

from data_utils.labelled.writing import write_rows
from data_utils.support.files import Damaged

Role = Literal["name", "train", "held_out", "test", "unlabelled"]


class StoredRow(NamedTuple):
    text: str
    label: str | None
    role: Role
    cells: Mapping[str, Any]  # All of the user's columns. A text from `train_data` has none.
    # If a correction changed the label: the one that the user's main file may still have.
    outdated_label: str | None = None


def read_rows(run: Path, version: str) -> list[StoredRow]:
    file = _file(run, version)
    try:
        return [StoredRow(**json.loads(line)) for line in file.read_bytes().splitlines()]
    except (OSError, ValueError, TypeError) as error:
        raise Damaged(f"{file} is missing or damaged ({error}).") from None


def store_rows(run: Path, version: str, rows: list[StoredRow]) -> None:
    write_rows(_file(run, version), (row._asdict() for row in rows))


def _file(run: Path, version: str) -> Path:
    return run / "rows" / f"{version}.jsonl"
