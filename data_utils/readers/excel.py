"""The table of an Excel workbook, with every cell as the text that a CSV file would hold."""

import re
import zipfile
from collections.abc import Iterator
from contextlib import closing
from datetime import datetime, time
from itertools import chain, islice
from typing import IO, Any

from data_utils.readers.columnar import seekable
from data_utils.readers.delimited import MAX_TITLE_ROWS, names_text, table_records
from data_utils.readers.reading import InputFile
from data_utils.support.errors import UserError

MAX_UNPACKED_BYTES = 1_000_000_000
ESCAPE = re.compile("_x(00[01][0-9A-F])_")


def read_excel(file: InputFile) -> Iterator[tuple[int, dict[str, str]]]:
    """The records of the one sheet that holds a table, each with its row's number."""
    import openpyxl

    with seekable(file) as stream:
        try:
            check_unpacked_size(file, stream, MAX_UNPACKED_BYTES)
            book = openpyxl.load_workbook(stream, read_only=True, data_only=True)
            with closing(book):
                yield from table_records(file, _padded(_rows(_sheet(file, book))))
        except UserError:
            raise
        except Exception as error:  # openpyxl passes on whatever its parsers raise.
            raise UserError(
                f"{file.path} cannot be read as a workbook ({error!s:.100}). Save it again as "
                ".xlsx or CSV, with no password."
            ) from None


def check_unpacked_size(file: InputFile, stream: IO[bytes], limit: int) -> None:
    """Office files are zip archives, and a small one can unpack to more than any memory."""
    with zipfile.ZipFile(stream) as archive:
        size = sum(member.file_size for member in archive.infolist())
    if size > limit:
        raise UserError(
            f"{file.path} unpacks to {size:,} bytes, and the limit is {limit:,}. Split it, or "
            "save it as text or CSV."
        )


def _sheet(file: InputFile, book: Any) -> Any:
    """The only visible sheet whose header names a text column, or the only one with a table."""
    tops = {}
    for sheet in book.worksheets:
        if sheet.sheet_state == "visible":
            sheet.reset_dimensions()  # Many programs state a wrong size.
            tops[sheet] = [row for _, row in islice(_rows(sheet), MAX_TITLE_ROWS)]
    named = [sheet for sheet, top in tops.items() if any(names_text(file, row) for row in top)]
    tables = [sheet for sheet, top in tops.items() if sum(len(row) > 1 for row in top) > 1]
    sheets = named or tables or [sheet for sheet, top in tops.items() if top] or book.worksheets[:1]
    if len(sheets) > 1:
        titles = ", ".join(repr(sheet.title) for sheet in sheets)
        raise UserError(
            f"{file.path} has tables on several sheets: {titles}. Hide all but one of them, or "
            "save each as a file."
        )
    return sheets[0]


def _rows(sheet: Any) -> Iterator[tuple[int, list[str]]]:
    """The rows that are not empty, each up to its last filled cell."""
    for number, values in enumerate(sheet.iter_rows(values_only=True), 1):
        cells = list(map(_as_text, values))
        while cells and not cells[-1].strip():
            cells.pop()
        if cells:
            yield number, cells


def _padded(rows: Iterator[tuple[int, list[str]]]) -> Iterator[tuple[int, list[str]]]:
    """Rows as wide as the table, without the empty columns to its left."""
    top = list(islice(rows, 10 * MAX_TITLE_ROWS))
    width = max((len(row) for _, row in top), default=0)
    filled = (at for _, row in top for at, cell in enumerate(row) if cell.strip())
    left = min(filled, default=0)
    for number, row in chain(top, rows):
        yield number, (row + [""] * width)[left:width]


def _as_text(value: object) -> str:
    if isinstance(value, datetime) and value.time() == time():
        return str(value.date())
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    # Excel writes a carriage return or another control character in a cell as _x000D_.
    return "" if value is None else ESCAPE.sub(lambda code: chr(int(code[1], 16)), str(value))
