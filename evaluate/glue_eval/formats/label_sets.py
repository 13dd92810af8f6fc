"""Tables in which a row may have several labels: a list, separated names, or 0/1 columns."""

import re
from collections.abc import Callable, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

from data_utils.readers import labelled, labels
from data_utils.readers.labelled import NoSuchColumn, Row, Table, spelt
from data_utils.readers.options import ExtraTask
from data_utils.readers.reading import Record
from data_utils.support.errors import UserError
from glue_eval.formats.records import read_table
from glue_eval.splits import Split, TaskFiles

SEPARATORS = "#|;,"
DOUBTFUL_SEPARATORS = "/+& "  # The names of classes often hold these.
YES, NO = {"1", "true", "yes", "y", "x"}, {"0", "false", "no", "n", ""}
FEW_BLANKS = 0.05  # Up to this share, rows with no label are taken as not yet labelled.

Names = list[str] | None  # A row's labels. None stands for a row that nobody has labelled.


def read_label_sets(paths: Mapping[str, Path], options: ExtraTask) -> TaskFiles:
    """The rows of a task's files, by role. A label is a sorted list of class numbers."""
    tables = [read_table(path, options) for path in paths.values()]
    flags = flag_columns(tables[0], options)
    if flags:
        text_keys = labelled.text_keys_of(tables[0], options)
        keys: list[Any] = [
            (table.find([text_keys], "text", "Set text_keys"), None) for table in tables
        ]
    else:
        keys = labels.columns_of(tables, options, ends_in_test="test" in paths)
    rows = [table.rows(texts, None) for table, (texts, _) in zip(tables, keys, strict=True)]
    if flags:
        names = [_flagged(table, own, flags) for table, own in zip(tables, rows, strict=True)]
    else:
        names = _named(tables, rows, [key for _, key in keys], options)

    settling = names[:1] if "train" in paths else names
    known = [name for some in chain(*settling) for name in some or []]
    classes = labels.Classes(tables[0], known + flags)
    if len(classes.names) < 2:
        raise UserError(f"{tables[0].path} has fewer than two labels. Check label_key and kind.")
    splits = {}
    for at, role in enumerate(paths):
        splits[role] = _split(role, tables[at], rows[at], names[at], classes, keys[at][1])
    notes = [note for table in tables for note in table.notes]
    return TaskFiles(splits, classes.names, keys[0][0], notes)


def has_label_sets(table: Table, options: ExtraTask) -> bool:
    """Whether a table's rows may each have several labels."""
    flags = flag_columns(table, options)
    if flags:
        return not is_one_hot(table, flags)
    key = labelled.label_key_of(table, options, labelled.text_keys_of(table, options))
    cells = table.column(key)
    if any(isinstance(cell, list) and len(cell) > 1 for cell in cells):
        return True
    if cells.count([]) > FEW_BLANKS * len(cells):
        raise UserError(
            f"{table.path}: {cells.count([]):,} row(s) have an empty list in '{key}', and none has "
            "two labels. Set kind to classification to leave them out, or to multilabel to learn "
            "that no label applies."
        )
    return bool(options.label_separator or _separator(table, cells, is_told=False))


def flag_columns(table: Table, options: ExtraTask) -> list[str]:
    """The columns that each say whether one label applies, if the table has no other labels."""
    if options.label_keys:
        return table.find([options.label_keys], "labels", "Set label_keys to the right ones")
    if options.label_key or labelled.match_keys(table.keys, labelled.PLAIN_LABEL_KEYS):
        return []
    texts = labelled.text_keys_of(table, options)
    others = [key for key in table.keys if key not in [*texts, options.group_key]]
    flags = [key for key in others if _holds_flags(table.column(key))]
    rivals = [key for key in others if key not in flags and _may_hold_classes(table, key)]
    if len(flags) > 1 and rivals and not labelled.match_keys(rivals, labelled.LABEL_KEYS):
        raise NoSuchColumn(
            f"{table.path} may have its labels in '{rivals[0]}', or in the 0/1 columns "
            f"{', '.join(flags):.200}. Set label_key to one column, or label_keys to several."
        )
    return flags if len(flags) > 1 and not rivals else []


def is_one_hot(table: Table, flags: Sequence[str]) -> bool:
    return all(len(flags_of(record, flags)) == 1 for _, record in table.records)


def flags_of(record: Record, flags: Sequence[str]) -> list[str]:
    return [key for key in flags if _mark(record.get(key)) in YES]


def _mark(cell: object) -> str:
    return labels.whole(spelt(cell)).casefold()


def _holds_flags(cells: Sequence[Any]) -> bool:
    """A few cells that are neither yes nor no are refused later, each by its line."""
    marks = list(map(_mark, cells))
    others = sum(mark not in YES and mark not in NO for mark in marks)
    return others <= FEW_BLANKS * len(marks) and not set(marks).isdisjoint({"0", *YES})


def _may_hold_classes(table: Table, key: str) -> bool:
    values = set(map(str, table.column(key)))
    return not labelled.BOOKKEEPING.fullmatch(key) and 1 < len(values) <= len(table.records) / 2


def _flagged(table: Table, rows: Sequence[Row], flags: Sequence[str]) -> list[Names]:
    """Each row's labels, from a column for each. A row of blanks is unlabelled if others have 0."""
    if not any(labelled.match_keys(table.keys, [(flag,)]) for flag in flags):
        return [None] * len(rows)
    keys = table.find([flags], "labels", "Give every file the same columns")
    marks = [[_mark(row.record.get(key)) for key in keys] for row in rows]
    writes_no = not (NO - {""}).isdisjoint(chain(*marks))
    names: list[Names] = []
    for row, own in zip(rows, marks, strict=True):
        if set(own) == {"-1"} or not row.has_text or (writes_no and not any(own)):
            names.append(None)
            continue
        for key, mark in zip(keys, own, strict=True):
            if mark not in YES and mark not in NO:
                raise UserError(
                    f"{table.path}, line {row.line}: '{key}' is '{mark:.40}', not 0 or 1."
                )
        names.append([flag for flag, mark in zip(flags, own, strict=True) if mark in YES])
    return names


def _named(
    tables: Sequence[Table],
    rows: Sequence[Sequence[Row]],
    keys: Sequence[str | None],
    options: ExtraTask,
) -> list[list[Names]]:
    """For each file, each row's labels, from one column of lists or of separated names."""
    first, key = tables[0], str(keys[0])
    cells = [
        [row.record.get(one or "") for row in some] for some, one in zip(rows, keys, strict=True)
    ]
    marks = labels.unlabelled_marks(first, [list(map(spelt, some)) for some in cells], options)
    blanks = sum(not isinstance(cell, list) and not spelt(cell) for cell in cells[0])
    if options.blank_labels is None and blanks > FEW_BLANKS * len(cells[0]):
        raise UserError(
            f"{first.path}: '{key}' is blank in {blanks:,} row(s). Set blank_labels to none if no "
            "label applies to them, or to unlabelled to leave them out."
        )
    separator = options.label_separator or _separator(first, list(chain(*cells)), is_told=True)
    names_in = _list_reader(first, key, options)

    def read(table: Table, row: Row, cell: Any) -> Names:
        items = cell if isinstance(cell, list) else [cell]
        if any(isinstance(item, list | dict) for item in items):
            raise UserError(f"{table.path}, line {row.line}: {cell!r:.40} is no list of labels.")
        if isinstance(cell, list):
            return names_in(cell)
        text = spelt(cell)
        if text in marks:
            return [] if not text and options.blank_labels == "none" else None
        return [
            part.strip()
            for part in (text.split(separator) if separator else [text])
            if part.strip()
        ]

    return [
        [read(table, row, cell) if one else None for row, cell in zip(some, own, strict=True)]
        for table, some, own, one in zip(tables, rows, cells, keys, strict=True)
    ]


def _list_reader(table: Table, key: str, options: ExtraTask) -> Callable[[list[Any]], list[str]]:
    """How a list names labels: by their names, by their numbers, or by a 0 or 1 in each's place."""
    numbered = {str(number): name for number, name in enumerate(options.tag_names)}
    names = numbered or labelled.stored_names(table.path, key)
    lists = [list(map(_mark, cell)) for cell in table.column(key) if isinstance(cell, list)]
    by_place = len(set(map(len, lists))) == 1 and set(chain(*lists)) == {"0", "1"}

    def names_in(cell: list[Any]) -> list[str]:
        if by_place:
            cell = [place for place, flag in enumerate(cell) if _mark(flag) == "1"]
        return [names.get(item, item) for item in map(spelt, cell) if item]

    return names_in


def _separator(table: Table, cells: Sequence[Any], is_told: bool) -> str | None:
    """The character between the labels in a cell, if the parts are labels in their own right.

    Where the user `is_told` that rows have several labels, a usual separator needs no such proof.
    """
    spellings = set(map(spelt, cells))
    alone = {spelling.casefold() for spelling in spellings}
    for separator in SEPARATORS + DOUBTFUL_SEPARATORS:
        split = {one: re.split(rf"\s*[{separator}]\s*", one.casefold()) for one in spellings}
        joined = {one: parts for one, parts in split.items() if len(parts) > 1 and all(parts)}
        proven = [one for one, parts in joined.items() if alone.issuperset(parts)]
        are_decimals = all(re.fullmatch(r"-?\d+,\d+", one) for one in joined)
        is_usual = separator in SEPARATORS
        if (
            joined
            and is_usual
            and (is_told or (2 * len(proven) >= len(joined) and not are_decimals))
        ):
            return separator
        if proven and is_told:
            return separator
        # The parts of a path, as in "billing|refund", keep their places. Those of a set do not.
        firsts = {parts[0] for parts in joined.values()} | alone
        moved = [one for one, parts in joined.items() if not firsts.isdisjoint(parts[1:])]
        doubtful = moved if is_usual and not are_decimals else proven
        if doubtful:
            raise UserError(
                f"{table.path}: '{min(doubtful):.60}' may be one label or several. Set "
                f"label_separator: '{separator}' if it is several, or else kind: classification."
                + (" Write a decimal number like 3.5." if are_decimals else "")
            )
    return None


def _split(
    role: str,
    table: Table,
    rows: Sequence[Row],
    names: Sequence[Names],
    classes: labels.Classes,
    key: str | None,
) -> Split:
    """The labelled rows, or all the rows of a test file that has no labels."""
    if role == "test" and not any(names):
        return Split([table.path], [row.texts for row in rows], [], table.skipped)
    by_record = {
        id(row.record): own for row, own in zip(rows, names, strict=True) if own is not None
    }
    rows = labels.keep_rows(table, rows, lambda row: id(row.record) in by_record, "with no label")
    rows = labels.keep_rows(table, rows, lambda row: row.has_text, "with no text")
    kept = [(row, by_record[id(row.record)]) for row in rows]
    numbers = [sorted({classes.number(name, table, row.line) for name in own}) for row, own in kept]
    texts = [row.texts for row in rows]
    # A column of labels is written out as lists of names, which need no setting to be read again.
    records = [row.record | {key: own} if key else row.record for row, own in kept]
    return Split([table.path], texts, numbers, table.skipped, records=records)
