"""What a table's labels mean: classes or amounts, and which of them stand for no label.

What is plain is read. Where two readings are sound, the error names the setting that settles it.
"""

import logging
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from data_utils.readers.labelled import (
    LabelledColumns,
    Row,
    Table,
    label_key_of,
    match_keys,
    plain,
    text_keys_of,
)
from data_utils.support.errors import UserError, suggest

log = logging.getLogger(__name__)

# How R, pandas, databases and spreadsheets write a gap. Among words, each could also be a class.
GAP = re.compile(r"#?n/?a|<na>|nan|null|\\n|[?.]|#[a-z/0]+[!?]", re.IGNORECASE)
# 1 200,5 and $3 match too, so that they are refused as amounts, and never learnt as classes.
NUMBER = re.compile(r"[+-]?[$€£]?[\d.,\s]*\d\.?(e[+-]?\d+)?\s?[%€]?", re.IGNORECASE)
RARE = 0.05  # A label with a smaller share of the rows may be a stray mark.
FEW_CLASSES = 10  # So few whole numbers, such as stars, are classes under any name.
MANY_VALUES = 200  # So many different fractions are amounts, however often each occurs.


class Labelled(NamedTuple):
    """The labelled rows of a file. Those of a test file that has no labels have no targets."""

    rows: list[Row]
    targets: list[float]  # Each row's class number, or its amount.
    classes: list[str] | None  # Sorted. Regression has None.
    text_keys: list[str]
    label_key: str | None


class Classes:
    """Labels that differ only in case, width or a full stop are one class, as most often spelt."""

    def __init__(self, first: Table, labels: Sequence[str]) -> None:
        self.path = first.path
        # A column with gaps turns 1 into 1.0, but among codes such as 401.9, 250.00 is not 250.
        has_fractions = any(re.fullmatch(r".*\d\.\d*[1-9]\d*", label) for label in set(labels))
        self.spell = str if has_fractions else whole
        commonest: dict[str, str] = {}
        for label, _ in Counter(map(self.spell, labels)).most_common():
            usual = commonest.setdefault(folded(label), label)
            if usual != label:
                log.warning("%s: the label '%s' is read as '%s'", self.path, label, usual)
        self.names = sorted(commonest.values())
        numbers = {folded(name): number for number, name in enumerate(self.names)}
        self.numbers = {plain(name): number for name, number in numbers.items()} | numbers

    def number(self, label: str, table: Table, line: int) -> int:
        name = folded(self.spell(label))
        number = self.numbers.get(name, self.numbers.get(plain(name)))
        if number is None:
            raise UserError(
                f"{table.path}, line {line}: '{label}' is no label in {self.path}."
                f"{suggest(label, self.names)} If it means no label, list it in `unlabelled`."
            )
        return number


def read_labelled_sets(
    tables: Sequence[Table],
    columns: LabelledColumns,
    *,
    trains: bool = True,
    ends_in_test: bool = False,
) -> list[Labelled]:
    """The labelled rows of each of a task's files. Each table notes the rows that it leaves out.

    The first file settles the kind of task, the classes, and the labels that mean "unlabelled".
    Unless it `trains`, the others may add classes. With `ends_in_test`, the last file may have no
    labels at all, and then gives only its texts.
    """
    keys = columns_of(tables, columns, ends_in_test)
    files = [table.rows(*own) for table, own in zip(tables, keys, strict=True)]
    marks = unlabelled_marks(tables[0], [[row.label for row in rows] for rows in files], columns)
    settling = [row for rows in (files[:1] if trains else files) for row in rows]
    labels = [row.label for row in settling if row.label not in marks and row.has_text]
    is_regression = are_amounts(tables[0], keys[0][1] or "", labels, columns)
    classes = None if is_regression else Classes(tables[0], labels)

    sets = []
    for table, every, own in zip(tables, files, keys, strict=True):
        rows = every
        targets: list[float] = []
        is_test = ends_in_test and table is tables[-1]
        if not is_test or any(row.label not in marks and whole(row.label) != "-1" for row in rows):
            rows = keep_rows(table, rows, lambda row: row.label not in marks, "with no label")
            rows = keep_rows(table, rows, lambda row: row.has_text, "with no text")
            targets = [
                classes.number(row.label, table, row.line) if classes else to_number(table, row)
                for row in rows
            ]
        sets.append(Labelled(rows, targets, classes.names if classes else None, *own))
    return sets


def columns_of(
    tables: Sequence[Table], columns: LabelledColumns, ends_in_test: bool
) -> list[tuple[list[str], str | None]]:
    """Each file's columns of texts and of labels: the first file's, where it has them too."""
    first_texts = text_keys_of(tables[0], columns)
    first_label = label_key_of(tables[0], columns, first_texts)
    found = []
    for table in tables:
        texts = match_keys(table.keys, [first_texts]) or text_keys_of(table, columns)
        if len(texts) != len(first_texts):
            raise UserError(
                f"of {tables[0].path} and {table.path}, only one holds pairs. Set text_keys to "
                "columns that both have."
            )
        label = match_keys(table.keys, [(first_label,), ("label",)])
        if not label and not (ends_in_test and table is tables[-1]):
            label = [label_key_of(table, columns, texts)]
        found.append((texts, label[0] if label else None))
    return found


def unlabelled_marks(
    first: Table, files: Sequence[Iterable[str]], columns: LabelledColumns
) -> set[str]:
    """The labels that mean "no label", as they are spelt among the labels of any of the files."""
    counts = Counter(map(whole, files[0]))
    spellings = {"", *(label for labels in files for label in labels)}
    if columns.unlabelled is not None:
        marks = {"", *(whole(mark).casefold() for mark in columns.unlabelled)}
        return {label for label in spellings if whole(label).casefold() in marks}

    gaps = set(filter(GAP.fullmatch, spellings))
    values = counts.keys() - gaps - {"", "-", "-1", "None"}
    numbers = {one for one in values if NUMBER.fullmatch(one) or one.lower() in ("true", "false")}
    rare = {label for label, rows in counts.items() if rows < RARE * counts.total()}
    is_numbered = 2 * len(numbers) > len(values) or not values
    doubtful = (values - numbers) & rare if is_numbered else gaps & counts.keys()
    marks = {"", *gaps, *(["None"] if is_numbered else []), *([] if "+" in values else ["-"])}
    # -1 is a value beside other negative numbers, and as the opposite of 1 if it is not rare.
    is_common = "-1" in counts.keys() - rare
    is_opposite = numbers == {"1"} or (numbers == {"0", "1"} and is_common)
    if not is_opposite and not any(number.startswith("-") for number in numbers):
        marks.add("-1")
        doubtful |= {"-1"} if numbers and counts["-1"] else set()
    if doubtful:
        label = min(doubtful)
        raise UserError(
            f"{first.path}: {counts[label]:,} row(s) have the label '{label}', which may or may "
            f"not mean no label. Set unlabelled: ['{label}'] to leave them out, or unlabelled: [] "
            "to learn it."
        )
    return {label for label in spellings if whole(label) in marks}


def are_amounts(table: Table, key: str, labels: Sequence[str], columns: LabelledColumns) -> bool:
    """Whether the labels of the column `key` are amounts, rather than names or codes of classes."""
    if columns.regression is not None:
        return columns.regression
    numbers = [whole(label) for label in labels if NUMBER.fullmatch(_plain_digits(label))]
    values = set(numbers)
    is_padded = any(re.match(r"0\d", value) for value in values)  # As only a code, such as 038.9.
    if 2 * len(numbers) <= len(labels) or is_padded or plain(key) in ("class", "category"):
        return False
    is_named_amount = bool(re.search("score|rating|price|amount", key, re.IGNORECASE))
    if all(re.fullmatch(r"-?\d+", value) for value in values):
        if len(values) <= FEW_CLASSES or is_named_amount:
            return len(values) > FEW_CLASSES
        # Classes are numbered from 0 or 1, with few gaps.
        if 0 <= min(map(int, values)) <= 1 and len(values) > 0.8 * max(map(int, values)):
            return False
    else:
        # A scale up to 10 starts below 1, or has many steps or even ones. 1.1 and 2.3 may be codes.
        is_short = all(re.fullmatch(r"-?(\d?|10)([.,]\d+)?", value) for value in values)
        is_even = all(re.fullmatch(r"\d+([.,](25|5|75)0*)?", value) for value in values)
        starts_low = any(value[0] in "-.0" for value in values)
        is_scale = is_short and (starts_low or is_even or len(values) > 2 * FEW_CLASSES)
        if is_named_amount or is_scale or len(values) > min(len(numbers) // 2, MANY_VALUES):
            return True
    raise UserError(
        f"{table.path}: the labels in '{key}', such as {' and '.join(sorted(values)[:2])}, may be "
        "amounts or codes of classes. Set regression to true or false or, in fine-tuning, kind to "
        "regression or classification."
    )


def keep_rows(
    table: Table, rows: Sequence[Row], is_wanted: Callable[[Row], object], why_not: str
) -> list[Row]:
    """The wanted rows. The table notes the others."""
    unwanted = {id(row.record) for row in rows if not is_wanted(row)}
    table.keep(lambda record: id(record) not in unwanted, why_not)
    return [row for row in rows if id(row.record) not in unwanted]


def to_number(table: Table, row: Row) -> float:
    try:
        number = float(_plain_digits(row.label))
    except ValueError:
        number = math.nan
    if math.isfinite(number):
        return number
    raise UserError(
        f"{table.path}, line {row.line}: the label {row.label!r:.40} is no number. Write it like "
        "3.5, or leave it empty."
    )


def whole(label: str) -> str:
    """A whole number without its plus sign or zero decimals. Any other label is left as it is."""
    number = re.fullmatch(r"\+?(-?\d+)(\.0*)?", _plain_digits(label))
    return number[1] if number else label


def _plain_digits(label: str) -> str:
    """Full-width digits and the typographic minus sign, as ASCII has them."""
    return unicodedata.normalize("NFKC", label).replace("\u2212", "-")


def folded(label: str) -> str:
    """A label without its case, width and last full stop."""
    return unicodedata.normalize("NFKC", label).casefold().rstrip(".")
