"""Tasks whose files are tables, with one or two texts and a label in each row."""

import csv
import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from data_utils.readers.labels import read_labelled_sets
from data_utils.readers.options import ExtraTask
from data_utils.support import ownership
from glue_eval.formats.label_sets import flag_columns, flags_of
from glue_eval.formats.records import read_table
from glue_eval.splits import Split, TaskFiles

# What a spreadsheet would run. A plain number, such as -1, is no formula.
FORMULA = re.compile(r"\s*(?:=|[+@-](?![\d.]*(?:e[+-]?\d+)?\Z))")


def read_tables(paths: Mapping[str, Path], options: ExtraTask, regression: bool) -> TaskFiles:
    """The rows of a task's files, by role. Labels are class numbers or, in `regression`, values."""
    tables = [read_table(path, options) for path in paths.values()]
    flags = flag_columns(tables[0], options)
    for table in tables if flags else []:
        for _, record in table.records:
            record["label"] = flags_of(record, flags)
    sets = read_labelled_sets(
        tables,
        options.model_copy(update={"regression": regression}),
        trains="train" in paths,
        ends_in_test="test" in paths,
    )
    splits = {}
    for role, table, found in zip(paths, tables, sets, strict=True):
        texts = [row.texts for row in found.rows]
        records = [row.record | {found.label_key or "label": row.label} for row in found.rows]
        splits[role] = Split([table.path], texts, found.targets, table.skipped, records=records)
    notes = [note for table in tables for note in table.notes]
    return TaskFiles(splits, sets[0].classes, sets[0].text_keys, notes)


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
    if isinstance(cell, list):
        return json.dumps(cell, ensure_ascii=False)
    if not isinstance(cell, str):
        return cell
    # `csv` quotes a line feed, but not a lone carriage return.
    text = re.sub(r"\r\n?", "\n", cell)
    return f"'{text}" if FORMULA.match(text) else text
