"""Tasks whose files are tables, with one or two texts and a label in each row."""

import csv
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from data_utils.readers import labelled
from data_utils.readers.tables import read_records
from data_utils.support import ownership
from glue_eval.config import ExtraTask
from glue_eval.splits import Split, TaskFiles, skipped_note

# What a spreadsheet would run. A plain number, such as -1, is no formula.
FORMULA = re.compile(r"\s*(?:=|[+@-](?![\d.]*(?:e[+-]?\d+)?\Z))")


def read_tables(
    paths: Mapping[str, Path], options: ExtraTask, regression: bool | None = None
) -> TaskFiles:
    """The rows of a task's files, by role. Labels are class numbers or, in `regression`, values."""
    sets = labelled.read_labelled_sets(
        list(paths.values()),
        options.model_copy(update={"regression": regression}),
        trains="train" in paths,
        ends_in_test="test" in paths,
    )
    splits, notes = {}, []
    for (role, path), rows in zip(paths.items(), sets, strict=True):
        splits[role] = Split([path], rows.texts, rows.targets, len(rows.dropped))
        if rows.dropped:
            notes.append(skipped_note(path, rows.dropped, "with no label"))
    _, first_row = next(iter(read_records(paths["dev"], options.reading)))
    choices = [options.text_keys] if options.text_keys else labelled.TEXT_KEYS
    text_keys = labelled.match_keys(list(first_row), choices) or []
    return TaskFiles(splits, sets[0].classes, text_keys, notes)


def write_table(stem: Path, columns: Mapping[str, Sequence[Any]]) -> Path:
    """Write the columns, after one that numbers the rows, to `stem`.tsv. Returns that file."""
    path = stem.with_name(f"{stem.name}.tsv")
    with (
        ownership.writing_file(path) as draft,
        draft.open("w", encoding="utf-8", newline="") as file,
    ):
        writer = csv.writer(file, delimiter="\t", lineterminator="\n")
        writer.writerow(["index", *columns])
        for index, row in enumerate(zip(*columns.values(), strict=True)):
            writer.writerow([index, *map(as_text, row)])
    return path


def as_text(cell: object) -> object:
    """A cell that a spreadsheet shows as it is, and does not run."""
    if not isinstance(cell, str):
        return cell
    # `csv` quotes a line feed, but not a lone carriage return.
    text = re.sub(r"\r\n?", "\n", cell)
    return f"'{text}" if FORMULA.match(text) else text
