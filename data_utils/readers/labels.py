"""Decide what labels mean: classes, amounts, or a mark for "no label".

If two readings fit, the error names the setting that chooses between them.

Unless `unlabelled` is set, these marks are read as follows:

-                 a class beside labels such as + or ++, and otherwise no label
N/A, null, ?      no label among numbers, and refused among words
-1                a value beside other negative numbers, beside 1 alone, or beside 0 and 1 if it has
                  5% of the rows; no label among words or throughout a test file; otherwise refused
None              among numbers, no label if it has under 5% of the rows, and otherwise refused
another word      among numbers, a class if it has 5% of the rows, and otherwise refused

Unless `kind` is set, the first rule that fits decides what numbers are:

1. Classes, if they have leading zeros or the column is named `class` or `category`.
2. Classes, if there are at most ten distinct integers.
3. Amounts, if the column's name has the word `score`, `rating`, `price` or `amount`.
4. Classes, if they are integers that count from 0 or 1 with few gaps.
5. Amounts, if they are fractions on a scale up to 10, mostly distinct, or of over 200 values.

Any others, such as the codes 401.9 and 250.01, are refused.
"""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from more_itertools import map_reduce

from data_utils.readers.cells import ExcelCell, cell_text, normalize_name
from data_utils.readers.options import LabelledColumns
from data_utils.readers.table import Table
from data_utils.support.errors import UserError, suggest

# How R, pandas, databases and spreadsheets write a missing value. Each could also be a class.
MISSING = re.compile(r"#?n/?a|<na>|nan|null|\\n|[?.]|#[a-z/0]+[!?]", re.IGNORECASE)
# 1 200,5 and $3 match too, so that they are refused as amounts, and never learnt as classes.
NUMBER = re.compile(r"[+-]?[$€£]?[\d.,\s]*\d\.?(e[+-]?\d+)?\s?[%€]?", re.IGNORECASE)
AMOUNT_WORD = re.compile(r"(score|rating|price|amount)s?")
CODE_WORDS = {"class", "category", "code", "id", "band", "group", "type", "version"}
RARE = 0.05  # A label with a smaller share of the rows may be a stray mark.
FEW_CLASSES = 10  # So few whole numbers, such as stars, are classes under any name.
MANY_VALUES = 200  # So many different fractions are amounts, however often each occurs.


class Classes:
    """A task's classes. Labels that differ only in case, width or a last full stop are merged."""

    def __init__(self, first: Table, labels: Sequence[str], case_sensitive: bool | None) -> None:
        self.path, self.case_sensitive = first.path, case_sensitive
        # A column with gaps turns 1 into 1.0, but among codes such as 401.9, 250.00 is not 250.
        has_fractions = any(re.fullmatch(r".*\d\.\d*[1-9]\d*", label) for label in set(labels))
        self.spell = str if has_fractions else whole_number
        by_count = [label for label, _ in Counter(map(self.spell, labels)).most_common()]
        spellings = map_reduce(by_count, self._fold)
        merged = [names for names in spellings.values() if names[1:]]
        for names in merged:
            # If most classes vary, the file was typed carelessly. Otherwise IT may not be it.
            capitals = [name for name in names if name.isupper() and len(name) < 5]
            is_doubtful = 0 < len(capitals) < len(names) and 2 * len(merged) <= len(spellings)
            if is_doubtful and case_sensitive is None:
                raise UserError(
                    f"{self.path}: the labels '{names[0]}' and '{names[1]}' may be one class or "
                    "two. Set case_sensitive to false to merge them, or to true to keep them apart."
                )
            first.file.notes += [
                f"the label '{name}' is read as '{names[0]}'" for name in names[1:]
            ]
        self.names = sorted(names[0] for names in spellings.values())
        numbers = {self._fold(name): number for number, name in enumerate(self.names)}
        self.numbers = {normalize_name(name): number for name, number in numbers.items()} | numbers

    def number(self, label: str, table: Table, line: int) -> int:
        name = self._fold(self.spell(label))
        number = self.numbers.get(name, self.numbers.get(normalize_name(name)))
        if number is None:
            raise UserError(
                f"{table.path}, line {line}: '{label}' is not a label in {self.path}."
                f"{suggest(label, self.names)} If it means no label, list it in `unlabelled`."
            )
        return number

    def _fold(self, label: str) -> str:
        return label if self.case_sensitive else fold_label(label)


def label_text(cell: object) -> str:
    """Return a label's text. An Excel number counts as stored, unless it is shown as a code."""
    is_number = isinstance(cell, ExcelCell) and isinstance(cell.value, int | float)
    if isinstance(cell, ExcelCell) and is_number and not re.match(r"0\d", cell):
        return str(cell.value).removesuffix(".0")
    return cell_text(cell)


def unlabelled_marks(
    first: Table, files: Sequence[Iterable[str]], options: LabelledColumns
) -> set[str]:
    """Return the labels that mean "no label". `files` has each file's labels; the first decides."""
    counts = Counter(map(whole_number, files[0]))
    spellings = {"", *(label for labels in files for label in labels)}
    if options.unlabelled is not None:
        marks = {"", *(whole_number(mark).casefold() for mark in options.unlabelled)}
        return {label for label in spellings if whole_number(label).casefold() in marks}

    missing = set(filter(MISSING.fullmatch, spellings))
    values = counts.keys() - missing - {"", "-", "-1", "None"}
    numbers = {
        text for text in values if NUMBER.fullmatch(text) or text.lower() in ("true", "false")
    }
    rare = {label for label, rows in counts.items() if rows < RARE * counts.total()}
    marks = {"", *missing}
    doubtful = missing & counts.keys()
    if 2 * len(numbers) > len(values) or not values:
        marks.add("None")
        doubtful = ((values - numbers) & rare) | ({"None"} & (counts.keys() - rare))
    if not any(re.fullmatch(r"[-+/±]+", value) for value in values):
        marks.add("-")
    # -1 is a value beside other negative numbers, and as the opposite of 1 if it is not rare.
    is_opposite = numbers == {"1"} or (numbers == {"0", "1"} and "-1" in counts.keys() - rare)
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
    return {label for label in spellings if whole_number(label) in marks}


def are_amounts(table: Table, key: str, labels: Sequence[str]) -> bool:
    """Return whether the labels in the column `key` are amounts, and not names or codes."""
    numbers = [whole_number(label) for label in labels if NUMBER.fullmatch(_ascii_digits(label))]
    values = set(numbers)
    words = {word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+", key)}
    is_padded = any(re.match(r"0\d", value) for value in values)  # Only a code, such as 038.9, is.
    if 2 * len(numbers) <= len(labels) or is_padded or normalize_name(key) in ("class", "category"):
        return False
    is_named_amount = any(map(AMOUNT_WORD.fullmatch, words)) and not words & CODE_WORDS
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
        is_varied = len(values) > min(len(numbers) // 2, MANY_VALUES)
        has_versions = any("." in value and f"{value}0" in values for value in values)
        if (
            is_named_amount
            or is_varied
            or (is_scale and not has_versions and not words & CODE_WORDS)
        ):
            return True
    raise UserError(
        f"{table.path}: the labels in '{key}', such as {' and '.join(sorted(values)[:2])}, may be "
        "amounts or codes of classes. Set regression to true or false or, in fine-tuning, kind to "
        "regression or classification."
    )


def to_number(text: str, path: Path, line: int, what: str = "label") -> float:
    """Parse a finite number, or refuse the line. `what` names the value in the message."""
    with suppress(ValueError):
        if math.isfinite(number := float(_ascii_digits(text))):
            return number
    raise UserError(
        f"{path}, line {line}: the {what} {text!r:.40} is not a number. Write it like 3.5."
    )


def whole_number(label: str) -> str:
    """Drop the plus sign and zero decimals of a whole number. Return other labels unchanged."""
    number = re.fullmatch(r"\+?(-?\d+)(\.0*)?", _ascii_digits(label))
    return number[1] if number else label


def fold_label(label: str) -> str:
    """Drop a label's case, width and last full stop."""
    return unicodedata.normalize("NFKC", label).casefold().rstrip(".")


def _ascii_digits(label: str) -> str:
    """Replace full-width digits and the typographic minus sign."""
    return unicodedata.normalize("NFKC", label).replace("\u2212", "-")
