"""GLUE's original tab-separated files, in which a quotation mark is an ordinary character.

The corpus reader will not do for them: CoLA has no header, and some editions have short rows, which
must be counted.
"""

import logging
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from data_utils.readers.delimited import MAX_TITLE_ROWS, Dialect
from data_utils.readers.labelled import match_keys
from data_utils.readers.reading import ReadSettings, read_lines
from data_utils.readers.tables import read_records
from data_utils.support.errors import UserError

log = logging.getLogger(__name__)

Rows = list[tuple[int, list[str]]]
FOLLOWS_CSV_RULES = re.compile(r'(?:(?:"(?:[^"]|"")*+"|[^"\t\n]*+)[\t\n])*+')


def read_tsv(
    path: Path, reading: ReadSettings, text_keys: Sequence[Sequence[str]], headerless: Sequence[str]
) -> tuple[list[tuple[int, dict[str, Any]]], list[int]]:
    """The records with their line numbers, and the lines that have too few or too many columns.

    The header is the row that holds one of the choices of `text_keys`, or else `headerless`.
    """
    rows = _rows(list(read_lines(path, reading)))
    start = next(
        (at for at, (_, cells) in enumerate(rows[:MAX_TITLE_ROWS]) if match_keys(cells, text_keys)),
        None,
    )
    if start is not None:
        header, rows = _trimmed(rows[start][1], 0), rows[start + 1 :]
    elif any(len(_trimmed(cells, len(headerless))) == len(headerless) > 0 for _, cells in rows):
        header = list(headerless)
    else:  # It may have been saved again with another separator.
        return list(read_records(path, reading)), []

    records, ragged = [], []
    for number, cells in rows:
        trimmed = _trimmed(cells, len(header))
        if len(trimmed) == len(header):
            records.append((number, dict(zip(header, trimmed, strict=True))))
        else:
            ragged.append(number)
    if ragged:
        count = f"{len(ragged):,} row(s) from here on"
        problem = f"{path}, line {ragged[0]}: {count} do not have {len(header)} columns."
        if len(ragged) > len(records):
            raise UserError(
                f"{problem} Check that the header is whole and that tabs separate the columns."
            )
        log.warning("%s", problem)
    return records, ragged


def _rows(lines: Sequence[tuple[int, str]]) -> Rows:
    """The cells of each row. A spreadsheet adds CSV's quoting, which the originals do not obey."""
    plain = [(number, line.split("\t")) for number, line in lines if line.strip()]
    ended = [line + "\n" for _, line in lines]
    if not any('"' in line for line in ended) or not FOLLOWS_CSV_RULES.fullmatch("".join(ended)):
        return plain
    quoted = [
        (lines[at - 1][0], cells)
        for at, cells in Dialect("\t").rows(ended)
        if isinstance(cells, list)
    ]
    # Two stray marks can still look like one long quoted cell, which would swallow sound rows.
    return max(quoted, plain, key=_full_rows)


def _full_rows(rows: Rows) -> int:
    return max(Counter(len(cells) for _, cells in rows).values(), default=0)


def _trimmed(cells: list[str], keep: int) -> list[str]:
    while len(cells) > keep and not cells[-1].strip():
        cells = cells[:-1]
    return cells
