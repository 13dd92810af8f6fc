"""Read the labelled files of a user's task, and detect which kind of task they hold."""

from collections.abc import Mapping
from pathlib import Path

from data_utils.labelled.splits import Split, TaskFiles
from data_utils.labelled.tagged import conll_columns, is_tagged, read_tagged
from data_utils.readers.annotations import read_table
from data_utils.readers.labelled import read_labelled
from data_utils.readers.options import ExtraTask


def read_task(
    paths: Mapping[str, Path], options: ExtraTask, *, allows_unseen_classes: bool = False
) -> TaskFiles:
    """Read a task's files, by role, as `options.kind` or else as the kind that they show.

    With `allows_unseen_classes`, the dev and test files may have classes that training lacks.
    """
    kind = options.kind
    if kind == "tagging" or (
        not kind and any(conll_columns(path, options) for path in paths.values())
    ):
        return read_tagged(paths, options)
    tables = [read_table(path, options, options.label_key) for path in paths.values()]
    if not kind and is_tagged(tables[0], options):
        return read_tagged(paths, options)
    if not kind and len(tables[0].keys) < 2:
        tagging = "For tagging, tags must be like O and B-PER, or numbers with tag_names"
        tables[0].find([], "labels beside its texts", f"Add that column, or set delim. {tagging}")
    trains = "train" in paths and not allows_unseen_classes
    reading = read_labelled(tables, options, trains=trains, ends_in_test="test" in paths)
    splits = {role: Split.of_table(table) for role, table in zip(paths, tables, strict=True)}
    return TaskFiles.of_tables(*reading, splits, tables)
