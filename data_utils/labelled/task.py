"""Read the labelled files of a user's task, and detect which kind of task they hold."""

from collections.abc import Mapping
from pathlib import Path

from data_utils.labelled.splits import Split, TaskFiles
from data_utils.labelled.tagged import conll_columns, read_tagged
from data_utils.labelled.tagged_records import fields_of
from data_utils.readers.annotations import read_table
from data_utils.readers.labelled import read_labelled
from data_utils.readers.options import ExtraTask
from data_utils.readers.table import NoSuchColumn
from data_utils.support.errors import UserError


def read_task(paths: Mapping[str, Path], options: ExtraTask) -> TaskFiles:
    """Read a task's files, by role, as `options.kind` or else as the kind that they show."""
    kind = options.kind
    if kind == "tagging" or (
        not kind and any(conll_columns(path, options) for path in paths.values())
    ):
        return read_tagged(paths, options)
    tables = [read_table(path, options, options.label_key) for path in paths.values()]
    if not kind and fields_of(tables[0], options):
        return read_tagged(paths, options)
    try:
        reading = read_labelled(
            tables, options, trains="train" in paths, ends_in_test="test" in paths
        )
    except NoSuchColumn as error:
        hint = "\nFor tagging, tags must be like O and B-PER, or numbers with tag_names."
        raise UserError(f"{error}{hint if len(tables[0].keys) < 2 and not kind else ''}") from None
    splits = {role: Split.of_table(table) for role, table in zip(paths, tables, strict=True)}
    return TaskFiles.of_tables(*reading, splits, tables)
