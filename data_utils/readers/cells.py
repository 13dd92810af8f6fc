"""The text of cells, and the matching of column names."""

import ast
import json
import math
import re
import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

Choices = Sequence[Sequence[str]]  # Groups of column names, in order of preference.

# Thai, Lao, Chinese and Japanese have no spaces, so each of their characters counts as a word.
UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff"
# Four words in a row, or a run of a script that has no spaces.
PROSE = re.compile(rf"([^\W\d]\S*\s+){{3}}[^\W\d]|[{UNSPACED}]{{8}}")
TOTAL = re.compile(r"(grand )?totals?:?", re.IGNORECASE)  # It stands below a spreadsheet's rows.
# NumPy, and so `datasets`, writes a list with no commas, which Python would read as one string.
ITEM = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|-?\d++\.?\d*+"""
NUMPY_LIST = re.compile(rf"\[(?:\s*+(?:{ITEM}))*+\s*\]")


class ExcelCell(str):
    """The text that Excel shows for a number, a date or a truth value, with the stored value."""

    value: Any
    number_format: str


class Uncalculated(str):
    """A formula that was saved without its result."""


def has_text(text: str) -> bool:
    """Return whether a text has anything but white space and invisible characters."""
    return any(not c.isspace() and unicodedata.category(c) not in ("Cf", "Cc") for c in text)


def is_prose(cell: object) -> bool:
    return isinstance(cell, str) and bool(PROSE.search(cell[:500]))


def is_scalar(cell: object) -> bool:
    """Return whether a cell is a single value. pandas writes NaN for a missing one."""
    is_nan = isinstance(cell, float) and math.isnan(cell)
    return not (cell is None or is_nan or isinstance(cell, list | dict))


def cell_text(cell: object) -> str:
    """Return a cell as stripped text, which is empty for a missing value, a list or a mapping."""
    text = str(cell).strip() if is_scalar(cell) else ""
    return text.lower() if isinstance(cell, bool) else text


def parse_cell(cell: Any) -> Any:
    """Return the list or mapping that a cell spells in JSON or Python, or else the cell itself."""
    if not isinstance(cell, str) or not (text := cell.strip()).startswith(("[", "{")):
        return cell
    if NUMPY_LIST.fullmatch(text):
        text = f"[{','.join(re.findall(ITEM, text))}]"
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return value if isinstance(value := parse(text), list | dict) else cell
    return cell


def normalize_name(name: str) -> str:
    """Drop a name's case and the separators between its words. -1 and A- keep their minus."""
    return re.sub(r"(?<=[^\s_-])[\s_-]+(?=[^\s_-])", "", name.strip().casefold())


def each_of(names: str) -> list[tuple[str, ...]]:
    return [(name,) for name in names.split()]


def match_keys(present: Sequence[str], choices: Choices) -> list[str]:
    """Return the first choice whose names are all present, as they are spelt there, or []."""
    spellings = {normalize_name(key.strip("_-")): key for key in reversed(present)}
    for keys in choices:
        if all(key in present or normalize_name(key) in spellings for key in keys):
            return [key if key in present else spellings[normalize_name(key)] for key in keys]
    return []
