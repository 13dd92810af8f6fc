"""Turn tables into a classification, multi-label or regression task."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from data_utils.readers import columns
from data_utils.readers.cells import TOTAL, match_keys
from data_utils.readers.columnar import class_names
from data_utils.readers.columns import NO, YES, flag_text
from data_utils.readers.labels import (
    Classes,
    are_amounts,
    label_text,
    to_number,
    unlabelled_marks,
    whole_number,
)
from data_utils.readers.options import TaskReading
from data_utils.readers.table import NO_LABEL, NO_TEXT, Table
from data_utils.readers.tagged import TAG
from data_utils.support.errors import UserError

SEPARATORS = ("\n", "#", "|", ";", ",", "\n#|;,")  # The last is for a file that mixes them.
DOUBTFUL_SEPARATORS = ("/", "+", "&", " ")  # Class names often hold these.
FEW = 0.05  # Up to this share, blank labels or texts with two labels are taken as accidents.


class Reading(NamedTuple):
    """How a task's tables were read."""

    kind: str
    text_keys: list[str]
    label_keys: list[str]
    classes: list[str] | None  # Sorted. Regression has None.


def read_labelled(
    tables: Sequence[Table],
    options: TaskReading,
    *,
    trains: bool = True,
    ends_in_test: bool = False,
    single_label: bool = False,
) -> Reading:
    """Leave only the usable rows in each table, and set their `texts` and their `label`.

    A label becomes a class number, a sorted list of class numbers, or an amount. The first table
    decides the kind of task and the classes, but unless it `trains`, the others may add classes.
    With `ends_in_test`, the last table may have no labels: it keeps its rows, labelled None.
    With `single_label`, the task is never multi-label.
    """
    first = tables[0]
    text_keys = columns.find_text_keys(first, options)
    label_keys = columns.find_label_keys(first, options, text_keys)
    keys = {
        table: _read_rows(
            table, options, text_keys, label_keys, ends_in_test and table is tables[-1]
        )
        for table in tables
    }
    kind = options.kind
    if not kind and options.regression is not None:
        kind = "regression" if options.regression else "classification"
    if not kind and not single_label and _has_label_sets(first, label_keys, options):
        kind = "multilabel"
    if kind != "multilabel":
        for table in tables:
            _unwrap_labels(table)
    spellings = [
        [row.label for row in table.rows if row.has_text and isinstance(row.label, str)]
        for table in tables
    ]
    marks = unlabelled_marks(first, spellings, options)
    if kind == "multilabel":
        _split_labels(tables, label_keys[0], marks, options)

    labelled = list(tables)
    if ends_in_test and all(_is_placeholder(row.label, marks) for row in tables[-1].rows):
        for row in labelled.pop().rows:
            row.label = None
    for table in labelled:
        if TOTAL.fullmatch("".join(table.rows[-1].texts).strip()):
            table.rows[-1].texts = ()
        table.drop(lambda row: not row.has_text, NO_TEXT)
        table.drop(lambda row: isinstance(row.label, str) and row.label in marks, NO_LABEL)
        if kind == "multilabel":
            _merge_rows_by_text(table)
    labels = [row.label for table in (labelled[:1] if trains else labelled) for row in table.rows]
    if not kind:
        kind = "regression" if are_amounts(first, label_keys[0], labels) else "classification"
        if kind == "classification" and not single_label:
            _refuse_other_layouts(first)

    if kind == "multilabel":
        flags = label_keys if _are_flags(first, label_keys) else []
        labels = [name for names in labels for name in names] + flags
    classes = None if kind == "regression" else Classes(first, labels, options.case_sensitive)
    if classes and kind == "multilabel" and len(classes.names) < 2:
        raise UserError(f"{first.path} has fewer than two labels. Check label_key and kind.")
    for table in labelled:
        _set_targets(table, keys[table], classes)
    return Reading(kind, text_keys, label_keys, classes.names if classes else None)


def read_labels(table: Table, keys: Sequence[str], names: Sequence[str] = ()) -> None:
    """Set each row's `label` to a text or a list of texts, from the columns `keys`.

    Numbers are replaced by `names`, or by the names that the file stores.
    """
    table.use_columns(keys)
    if _are_flags(table, keys):
        _read_flags(table, keys)
        return
    named = class_names(table.file, keys[0], names)
    lists = [list(map(flag_text, cell)) for cell in table.column(keys[0]) if isinstance(cell, list)]
    is_multi_hot = set().union(*lists) == {"0", "1"} and len(set(map(len, lists))) == 1 < len(
        lists[0]
    )
    for row in table.rows:
        cell: Any = row.cells.get(keys[0])
        if keys[1:]:
            cell = [row.cells[key] for key in keys if label_text(row.cells.get(key))] or ""
        elif is_multi_hot and isinstance(cell, list):
            cell = [place for place, flag in enumerate(cell) if flag_text(flag) == "1"]
        items = cell if isinstance(cell, list) else [cell]
        if any(isinstance(item, list | dict) for item in items):
            raise UserError(
                f"{table.path}, line {row.line}: {cell!r:.40} is not a label or a list of labels. "
                "Set label_key to another column."
            )
        labels = [named.get(text, text) for text in map(label_text, items)]
        row.label = list(filter(None, labels)) if isinstance(cell, list) else labels[0]


def _read_rows(
    table: Table,
    options: TaskReading,
    text_keys: list[str],
    label_keys: list[str],
    is_test: bool,
) -> list[str]:
    """Read the first file's columns, where this one has them too. Return its label columns."""
    texts = match_keys(table.keys, [text_keys]) or columns.find_text_keys(table, options)
    if len(texts) != len(text_keys):
        raise UserError(
            f"of {table.path} and the task's first file, only one holds pairs. Set text_keys to "
            "columns that both have."
        )
    table.read_texts(texts)
    # Files may repeat a label column a different number of times.
    repeated = [label_keys[:1]] if label_keys[-1].startswith(f"{label_keys[0]} (") else []
    keys = match_keys(table.keys, [*repeated, label_keys, ("label",)])
    if len(keys) == 1:
        keys = columns.same_named(table, keys[0])
    elif not keys and not is_test:
        keys = columns.find_label_keys(table, options, texts)
    if keys:
        read_labels(table, keys, options.tag_names)
    return keys


def _are_flags(table: Table, keys: Sequence[str]) -> bool:
    """Return whether each of several columns says if one label applies."""
    if len(keys) < 2 or keys == columns.same_named(table, keys[0]):
        return False
    marks = [flag_text(cell) for key in keys for cell in table.column(key) if flag_text(cell)]
    return 2 * sum(mark in YES | NO | {"-1"} for mark in marks) > len(marks)


def _read_flags(table: Table, keys: Sequence[str]) -> None:
    """A row of blanks is unlabelled if other rows write their zeros, and so is a row of -1."""
    marks = {row: [flag_text(row.cells.get(key)) for key in keys] for row in table.rows}
    writes_no = not (NO - {""}).isdisjoint(set().union(*marks.values()))
    for row, own in marks.items():
        if set(own) == {"-1"} or not row.has_text or (writes_no and not any(own)):
            continue
        for key, mark in zip(keys, own, strict=True):
            if mark not in YES | NO:
                raise UserError(
                    f"{table.path}, line {row.line}: '{key}' is '{mark:.40}', not 0 or 1."
                )
        row.label = [key for key, mark in zip(keys, own, strict=True) if mark in YES]


def _has_label_sets(table: Table, keys: Sequence[str], options: TaskReading) -> bool:
    """Return whether rows may have several labels."""
    sizes = [len(row.label) for row in table.rows if isinstance(row.label, list)]
    if max(sizes, default=0) > 1 or (0 in sizes and _are_flags(table, keys)):
        return True
    if sizes.count(0) > FEW * len(table.rows):
        raise UserError(
            f"{table.path}: {sizes.count(0):,} row(s) have an empty list in '{keys[0]}', and none "
            "has two labels. Set kind to classification to leave them out, or to multilabel to "
            "learn that no label applies."
        )
    return bool(options.label_separator or _find_separator([table], is_multilabel=False))


def _find_separator(tables: Sequence[Table], is_multilabel: bool) -> str | None:
    """Return a pattern for what separates the labels in a cell, if its parts also occur alone.

    In a task that `is_multilabel`, a usual separator needs no such evidence.
    """
    cells = {
        row.label.casefold() for table in tables for row in table.rows if isinstance(row.label, str)
    }

    def evidence(separator: str) -> tuple[list[str], dict[str, list[str]]]:
        split = {cell: re.split(rf"\s*[{separator}]\s*", cell) for cell in cells}
        joined = {cell: parts for cell, parts in split.items() if parts[1:] and all(parts)}
        return [cell for cell, parts in joined.items() if cells.issuperset(parts)], joined

    best = max(SEPARATORS, key=lambda separator: tuple(map(len, evidence(separator))))
    for separator in (best, *DOUBTFUL_SEPARATORS):
        proven, joined = evidence(separator)
        are_decimals = all(re.fullmatch(r"-?[\d.,]+,[\d.]+", cell) for cell in joined)
        is_usual = separator == best and bool(joined)
        is_proven = is_usual and 2 * len(proven) >= len(joined) and not are_decimals
        if is_proven or (is_multilabel and (is_usual or proven)):
            return f"[{separator}]"
        # The parts of a path, as in "billing|refund", keep their places. Those of a set do not.
        firsts = {parts[0] for parts in joined.values()} | cells
        moved = [cell for cell, parts in joined.items() if not firsts.isdisjoint(parts[1:])]
        if doubtful := moved if is_usual and not are_decimals else proven:
            fix = (
                "kind: multilabel"
                if separator in ("\n", SEPARATORS[-1])
                else f"label_separator: '{separator}'"
            )
            raise UserError(
                f"{tables[0].path}: {min(doubtful)!r} may be one label or several. Set {fix} if it "
                "is several, or else kind: classification."
                + (" Write a decimal number like 3.5." if are_decimals else "")
            )
    return None


def _unwrap_labels(table: Table) -> None:
    for row in (row for row in table.rows if isinstance(row.label, list)):
        if row.label[1:]:
            raise UserError(
                f"{table.path}, line {row.line}: the label is {row.label!r:.40}. Give each row one "
                "class or number or, in fine-tuning, set kind: multilabel."
            )
        row.label = "".join(row.label)


def _split_labels(tables: Sequence[Table], key: str, marks: set[str], options: TaskReading) -> None:
    """Turn each cell of separated labels into a list."""
    first = tables[0]
    blanks = sum(row.label == "" and row.has_text for row in first.rows)
    is_flag = columns.holds_flags(first.column(key))
    if options.blank_labels is None and not is_flag and blanks > FEW * len(first.rows):
        raise UserError(
            f"{first.path}: '{key}' is blank in {blanks:,} row(s). Set blank_labels to none if no "
            "label applies to them, or to unlabelled to leave them out."
        )
    given = options.label_separator
    separator = re.escape(given) if given else _find_separator(tables, is_multilabel=True)
    marks = marks - {""} if options.blank_labels == "none" else marks
    for row in (row for table in tables for row in table.rows):
        if isinstance(row.label, str) and row.label not in marks:
            parts = re.split(separator, row.label) if separator else [row.label]
            row.label = [part.strip() for part in parts if part.strip()]


def _is_placeholder(label: str | list[str], marks: set[str]) -> bool:
    return not label or (isinstance(label, str) and (label in marks or whole_number(label) == "-1"))


def _merge_rows_by_text(table: Table) -> None:
    """If a file has a row for each label of a text, give the first row all of them."""
    if all(len(row.label) < 2 for row in table.rows):
        texts = table.grouped(lambda row: row.texts)
        table.drop(lambda row: row not in texts, "that add a label to an earlier row's text")
        for first, rows in texts.items():
            first.label = list(dict.fromkeys(name for row in rows for name in row.label))


def _refuse_other_layouts(table: Table) -> None:
    """Refuse what looks like classification, but has a row for each word or for each label."""
    labels = {row.label for row in table.rows}
    are_tags = len(labels) > 1 and "O" in labels and all(map(TAG.fullmatch, labels))
    if are_tags and not any(" " in row.texts[0] for row in table.rows):
        raise UserError(
            f"{table.path} has a word and its tag in each row. For tagging, save it as CSV, with a "
            "blank row between sentences or a sentence_id column. Else set kind: classification."
        )
    texts = table.grouped(lambda row: row.texts).values()
    several = [rows for rows in texts if len({row.label.casefold() for row in rows}) > 1]
    if len(several) > max(FEW * len(texts), 2):
        raise UserError(
            f"{table.path}: {len(several):,} texts have different labels in different rows, as in "
            f"lines {several[0][0].line} and {several[0][1].line}. Set kind to multilabel if all "
            "of a text's labels apply, or to classification to keep the rows as they are."
        )


def _set_targets(table: Table, keys: Sequence[str], classes: Classes | None) -> None:
    """Replace each label by its target. Its cell gets a form that needs no setting to be read."""
    is_flags = _are_flags(table, keys)
    for row in table.rows:
        if not is_flags:
            row.cells = {key: cell for key, cell in row.cells.items() if key not in keys[1:]}
            row.cells[keys[0]] = row.label
        if not classes:
            row.label = to_number(row.label, table.path, row.line)
        elif isinstance(row.label, list):
            row.label = sorted({classes.number(name, table, row.line) for name in row.label})
        else:
            row.label = classes.number(row.label, table, row.line)
