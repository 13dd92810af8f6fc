"""Read the table in an Excel workbook, with each cell as the text that Excel shows.

Dates are written like 2024-03-01. Hidden columns, hidden sheets and short sheets of notes are
omitted and named, but hidden rows are read. A text that is a formula with no saved result is a bad
record.
"""

import math
import re
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import closing
from datetime import datetime, time
from itertools import islice
from typing import Any

from data_utils.readers.cells import ExcelCell, Uncalculated, is_prose
from data_utils.readers.header import Cells, names_text
from data_utils.readers.messages import list_names
from data_utils.readers.reading import InputFile
from data_utils.support.errors import UserError

MAX_UNPACKED_BYTES = 1_000_000_000
MAX_NOTE_ROWS = 10
ESCAPE = re.compile("_x(00[01][0-9A-F]|005F)_")  # A carriage return in a cell is _x000D_.
# In a number format: digits, quoted text, a currency, a colour or padding, or another character.
FORMAT_PART = re.compile(
    r'([#0?][#0?,]*(?:\.[#0?]+)?)|"([^"]*)"|\[\$([^]-]*)[^]]*]|\[\w+]|[_*].|\\?(.)'
)
# Exponents, fractions, conditions and scaling by thousands are shown as plain numbers.
UNSUPPORTED_FORMAT = re.compile(r"[eE][+-][0#]|\?/|\[[<>=]|[0#],+(?![#0?,])")


def excel_rows(file: InputFile) -> Iterator[tuple[int, Cells]]:
    """Yield the rows of the sheet that holds the data, each with its row number."""
    import openpyxl

    with file.open_seekable() as stream:
        try:
            size = sum(member.file_size for member in zipfile.ZipFile(stream).infolist())
            if size > MAX_UNPACKED_BYTES:
                raise UserError(
                    f"{file.path} unpacks to {size:,} bytes, and the limit is "
                    f"{MAX_UNPACKED_BYTES:,}. Split it, or save it as CSV."
                )
            with closing(openpyxl.load_workbook(stream, read_only=True, data_only=True)) as book:
                yield from _rows(file, _choose_sheet(file, book))
        except UserError:
            raise
        except Exception as error:  # openpyxl passes on whatever its parsers raise.
            raise UserError(
                f"{file.path} cannot be read as a workbook ({error!s:.100}). Save it again as "
                ".xlsx or CSV, with no password."
            ) from None


def _choose_sheet(file: InputFile, book: Any) -> Any:
    """Return the sheet that the user named, or the only visible one that has more than notes."""
    tops = {}
    for sheet in book.worksheets:
        sheet.reset_dimensions()  # Many programs state a wrong size.
        rows = ([str(cell) for cell in row if cell is not None] for row in sheet.values)
        tops[sheet.title] = list(islice(filter(None, rows), MAX_NOTE_ROWS + 1))
    visible = [name for name in tops if tops[name] and book[name].sheet_state == "visible"]
    # Notes have a few rows, and any sentences in them stand alone beside a wider table.
    width = min(max((len(row) for name in visible for row in tops[name]), default=0), 2)
    tables = [
        name
        for name in visible
        if len(tops[name]) > MAX_NOTE_ROWS
        or any(names_text(row, file.reading.text_key) for row in tops[name])
        or any(len(row) >= width and any(map(is_prose, row)) for row in tops[name])
    ]
    wanted = file.reading.sheet
    chosen = [wanted] if wanted else tables or visible or book.sheetnames[:1]
    if len(chosen) > 1 or chosen[0] not in tops:
        problem = f"no sheet '{wanted}'" if wanted else "data on several sheets"
        names = list_names(map(repr, tops if wanted else chosen))
        raise UserError(f"{file.path} has {problem}. Set sheet to one of: {names}.")
    if others := [name for name in tops if tops[name] and name != chosen[0]]:
        file.notes.append(f"the sheet {chosen[0]} is read, and not {list_names(others)}")
    return book[chosen[0]]


def _rows(file: InputFile, sheet: Any) -> Iterator[tuple[int, Cells]]:
    """Yield each row's visible columns. A merged cell's value applies to all of its rows."""
    # A sheet that is streamed hides its merged cells, hidden columns and formulas from openpyxl's
    # users, and one that is loaded takes gigabytes. Its parser finds them in a first pass.
    from openpyxl.utils import get_column_letter
    from openpyxl.worksheet._reader import WorkSheetParser

    formulas, used, last_row = {}, set(), 0
    with sheet._get_source() as source, warnings.catch_warnings(action="ignore"):
        parser = WorkSheetParser(source, sheet._shared_strings)
        for number, cells in parser.parse():
            for cell in (cell for cell in cells if cell["value"] not in (None, "")):
                used.add(cell["column"])
                last_row = number
                if cell["data_type"] == "f":
                    formulas[number, cell["column"]] = getattr(cell["value"], "text", cell["value"])
    hidden = {
        column
        for size in parser.column_dimensions.values()
        if size.get("hidden") in ("1", "true")
        for column in range(int(size["min"]), int(size["max"]) + 1)
    }
    if used & hidden:
        letters = list_names(map(get_column_letter, sorted(used & hidden)))
        file.notes.append(f"the hidden column(s) {letters} are left out")
    merged = parser.merged_cells.mergeCell if parser.merged_cells else []
    merged_until = {(area.min_row, area.min_col): area.max_row for area in merged}
    columns = [
        at for at in range(min(used, default=1), max(used, default=0) + 1) if at not in hidden
    ]

    above: dict[int, tuple[int, str]] = {}  # By column: a merged cell's last row, and its text.
    rows = sheet.iter_rows(max_row=last_row, max_col=max(used)) if used else []
    for number, row in enumerate(rows, 1):
        for column in columns:
            cell = row[column - 1]
            if above.get(column, (0, ""))[0] < number:
                is_unsaved = cell.value is None and cell.data_type != "str"
                formula = formulas.get((number, column)) if is_unsaved else None
                text = Uncalculated(formula) if formula else _shown(cell)
                above[column] = merged_until.get((number, column), number), text
        shown = [above[column][1] for column in columns]
        file.check_length(sum(map(len, shown)), number, "row")
        yield number, shown


def _shown(cell: Any) -> str:
    value = cell.value
    if value is None or isinstance(value, str):
        return ESCAPE.sub(lambda code: chr(int(code[1], 16)), value or "")
    if isinstance(value, bool):
        text = str(value).upper()
    elif isinstance(value, int | float):
        text = _format_number(value, cell.number_format)
    else:
        is_date = isinstance(value, datetime) and value.time() == time()
        text = str(value.date() if is_date else value)
    shown = ExcelCell(text)
    shown.value, shown.number_format = value, cell.number_format
    return shown


def _format_number(value: float, number_format: str) -> str:
    """Apply a number format such as 00000, #,##0.00, 0% or 000-00-0000."""
    positive, *others = number_format.split(";")
    section, sign = (others[0], "") if value < 0 and others else (positive, "-" * (value < 0))
    parts = FORMAT_PART.findall(section)
    whole, _, fraction = "".join(part[0] for part in parts).partition(".")
    if not whole or UNSUPPORTED_FORMAT.search(section):
        return str(value) if isinstance(value, int) else f"{value:.15g}"
    size = abs(value) * (100 if any(part[3] == "%" for part in parts) else 1)
    size = math.nextafter(size, math.inf) if size % 1 else size  # Excel rounds halves up.
    digits = f"{size:{',' * (',' in whole)}.{len(fraction)}f}"
    digits = digits.zfill(whole.count("0") + len(fraction) + bool(fraction))
    digits = re.sub(f"0{{0,{fraction.count('#')}}}$", "", digits).removesuffix(".")
    # The digits fill the placeholders from the right, and the first ones take what is left.
    first = next(at for at, part in enumerate(parts) if part[0])
    text = ""
    for at, (placeholders, *literal) in reversed(list(enumerate(parts))):
        cut = 0 if at == first else max(len(digits) - len(placeholders), 0)
        text, digits = digits[cut:] + "".join(literal) + text, digits[:cut]
    return sign + text.strip()
