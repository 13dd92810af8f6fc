"""GLUE's original tab-separated files, in which a quotation mark is an ordinary character."""

import logging
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from data_utils.reading import ReadSettings, read_lines
from data_utils.tables import read_records

log = logging.getLogger(__name__)

QUOTED = re.compile(r'"(?:[^"]|"")*"')


def read_tsv(
    path: Path, reading: ReadSettings, headerless: Sequence[str] = ()
) -> tuple[list[tuple[int, dict[str, Any]]], list[int]]:
    """The records with their line numbers, and the lines skipped for having too few or too many columns.

    `headerless` names the columns if the file may come with no header.
    """
    rows = [(number, line.split("\t")) for number, line in read_lines(path, reading) if line.strip()]
    start = next((index for index, (_, cells) in enumerate(rows) if sum(map(bool, cells)) > 1), None)
    if start is None:  # saved again with another separator
        return list(read_records(path, reading)), []
    if _quoted_by_a_spreadsheet([cell for _, cells in rows[start:] for cell in cells if '"' in cell]):
        rows = [
            (number, [cell[1:-1].replace('""', '"') if '"' in cell else cell for cell in cells])
            for number, cells in rows
        ]

    header = _trimmed(rows[start][1], 0)
    if len(header) == len(headerless) and header[headerless.index("label")].strip().isdecimal():
        header = list(headerless)
    else:
        rows = rows[start + 1 :]  # anything above the header is a title
    records, ragged = [], []
    for number, cells in rows:
        if len(cells := _trimmed(cells, len(header))) == len(header):
            records.append((number, dict(zip(header, cells, strict=True))))
        else:
            ragged.append(number)
    if ragged:
        log.warning(
            "%s: %d row(s) lack its %d columns, the first at line %d", path, len(ragged), len(header), ragged[0]
        )
    return records, ragged


def _quoted_by_a_spreadsheet(cells: Sequence[str]) -> bool:
    """Whether every cell with a quotation mark follows CSV's rules. In the originals, most do not."""
    return all(map(QUOTED.fullmatch, cells))


def _trimmed(cells: list[str], keep: int) -> list[str]:
    while len(cells) > keep and not cells[-1].strip():
        cells = cells[:-1]
    return cells
