"""Write rows as CSV, TSV, Excel, JSON Lines or Parquet. A user's text stays text in each."""

import csv
import json
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

from more_itertools import chunked, spy

from data_utils.readers.cells import ExcelCell
from data_utils.readers.reading import Record
from data_utils.support import ownership
from data_utils.support.errors import UserError

SUFFIXES = (".csv", ".tsv", ".xlsx", ".jsonl", ".parquet")
# What a spreadsheet would compute. After +, - or @ that takes a function, a link to a program, an
# operation or a cell's address, so a phone number, an amount or a bullet point is not a formula.
FORMULA = re.compile(
    r"\s*(=|[+@-](.*?\w\(|[^|]*+\|[^!]*+!|[\d.]+[+*^&]|\$?[A-Za-z]{1,3}\$?\d+([-+*/^&]|\Z)))",
    re.DOTALL,
)
# Excel's escape for control characters, which XML cannot hold, and for text that looks like it.
NEEDS_ESCAPE = re.compile(r"[\x00-\x08\x0b-\x1f\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")
MAX_EXCEL_ROWS, MAX_EXCEL_CHARS = 1_048_575, 32_767
MEASURED_ROWS, MAX_COLUMN_WIDTH = 100, 80  # The first rows of a workbook set its column widths.
PARQUET_ROWS_AT_ONCE = 4096


def write_rows(
    path: Path,
    rows: Iterable[Mapping[str, Any]],
    header: Mapping[str, str] | None = None,
    types: Mapping[str, Any] | None = None,
    encoding: str = "utf-8",
) -> Path:
    """Write rows in the format of `path`'s suffix, and return `path`.

    `header` maps each column's name to its header cell, for CSV, TSV and Excel. `types` maps it
    to its Arrow type, or to None if its values have no common type, for Parquet. `encoding` is
    that of a CSV or TSV file.
    """
    suffix = path.suffix.lower()
    header = header or {}
    table: Iterable[list[Any]] = chain(
        [list(header.values())], ([row.get(name) for name in header] for row in rows)
    )
    with ownership.writing_file(path) as draft:
        if suffix == ".parquet":
            _write_parquet(draft, rows, types or {})
        elif suffix == ".xlsx":
            _write_excel(draft, table)
        else:
            # Half of a surrogate pair is written as the JSON escape that it came from.
            encoding = "utf-8" if suffix == ".jsonl" else encoding
            with draft.open("w", encoding=encoding, errors="backslashreplace", newline="") as file:
                if suffix == ".jsonl":
                    file.writelines(
                        _json(dict(zip(row, map(_finite, row.values()), strict=True))) + "\n"
                        for row in rows
                    )
                else:
                    _write_delimited(file, table, "," if suffix == ".csv" else "\t")
    return path


def write_table(stem: Path, columns: Mapping[str, Sequence[Any]]) -> Path:
    """Write the columns, after one that numbers the rows, to `stem`.tsv. Return that file."""
    names = ["index", *columns]
    cells = ((index, *row) for index, row in enumerate(zip(*columns.values(), strict=True)))
    rows = (dict(zip(names, row, strict=True)) for row in cells)
    return write_rows(stem.with_name(f"{stem.name}.tsv"), rows, {name: name for name in names})


def is_formula(cell: object) -> bool:
    """Return whether a cell gets a leading apostrophe in CSV and TSV."""
    return isinstance(cell, str) and bool(FORMULA.match(cell))


def check_fits_excel(number: int, cells: Iterable[Any]) -> None:
    """Refuse the row of this number if Excel would cut it short or leave it out."""
    texts = (cell for cell in map(_flat, cells) if isinstance(cell, str))
    longest = max((len(NEEDS_ESCAPE.sub("_x0000_", text)) for text in texts), default=0)
    if number > MAX_EXCEL_ROWS or longest > MAX_EXCEL_CHARS:
        raise UserError(
            f"row {number:,} does not fit in a workbook, which holds {MAX_EXCEL_ROWS:,} rows and "
            f"{MAX_EXCEL_CHARS:,} characters in a cell. Write a .csv or .parquet file."
        )


def column_types(rows: Sequence[Record], earlier: Mapping[str, Any]) -> dict[str, Any]:
    """Return each column's Arrow type, given the `earlier` rows' types. None means mixed."""
    import pyarrow as pa

    types = dict(earlier)
    for name in dict.fromkeys(key for row in rows for key in row):
        try:
            kinds = types.get(name, pa.null()), pa.array([row.get(name) for row in rows]).type
            schemas = [pa.schema({name: kind}) for kind in kinds]
            kind = pa.unify_schemas(schemas, promote_options="permissive").field(0).type
        except (pa.ArrowException, OverflowError, UnicodeError, TypeError):
            kind = None
        types[name] = None if "struct<>" in str(kind) else kind  # Parquet has no empty mapping.
    return types


def _write_delimited(file: Any, table: Iterable[list[Any]], separator: str) -> None:
    for row in table:
        cells = [f"'{cell}" if is_formula(cell) else _flat(cell) for cell in row]
        # `csv` quotes a line feed, but not a lone carriage return.
        has_return = any(isinstance(cell, str) and "\r" in cell for cell in cells)
        quoting: Any = csv.QUOTE_ALL if has_return else csv.QUOTE_MINIMAL
        csv.writer(file, delimiter=separator, lineterminator="\n", quoting=quoting).writerow(cells)


def _write_excel(path: Path, table: Iterable[list[Any]]) -> None:
    from openpyxl import Workbook
    from openpyxl.cell import WriteOnlyCell
    from openpyxl.utils import get_column_letter

    def as_cell(value: Any) -> Any:
        if isinstance(value, ExcelCell):
            cell = WriteOnlyCell(sheet, value.value)
            cell.number_format = value.number_format
            return cell
        # Excel keeps 15 digits of a number, so a long id stays text.
        if (
            value in (None, "")
            or isinstance(value, float)
            or (isinstance(value, int) and abs(value) < 1e15)
        ):
            return None if value == "" else _finite(value)
        text = _encodable(str(_flat(value)))
        cell = WriteOnlyCell(sheet, NEEDS_ESCAPE.sub(lambda char: f"_x{ord(char[0]):04X}_", text))
        cell.data_type = "s"  # openpyxl would take a leading = for a formula.
        return cell

    book = Workbook(write_only=True)
    sheet = book.create_sheet("Rows")
    first_rows, table = spy(table, MEASURED_ROWS)
    for number, column in enumerate(zip(*first_rows, strict=True), 1):
        width = min(max(len(str(cell)) for cell in column) + 2, MAX_COLUMN_WIDTH)
        sheet.column_dimensions[get_column_letter(number)].width = width
    try:
        for number, row in enumerate(table):
            check_fits_excel(number, row)
            sheet.append(list(map(as_cell, row)))
    finally:
        book.save(path)  # This also removes openpyxl's temporary file.


def _write_parquet(path: Path, rows: Iterable[Mapping[str, Any]], types: Mapping[str, Any]) -> None:
    import pyarrow as pa
    from pyarrow import parquet

    def as_array(values: list[Any], kind: Any) -> Any:
        if kind is None:
            texts = (cell if isinstance(cell, str | None) else _json(cell) for cell in values)
            return pa.array([text and _encodable(text) for text in texts], pa.string())
        # The reader gives timestamps as text.
        return pa.array(values, pa.string() if pa.types.is_timestamp(kind) else kind).cast(kind)

    schema = pa.schema(
        {name: pa.string() if kind is None else kind for name, kind in types.items()}
    )
    with parquet.ParquetWriter(path, schema) as writer:
        for chunk in chunked(rows, PARQUET_ROWS_AT_ONCE):
            columns = [as_array([row.get(name) for row in chunk], types[name]) for name in types]
            writer.write_table(pa.table(columns, schema=schema))


def _flat(value: Any) -> Any:
    return _json(value) if isinstance(value, list | dict) else value


def _encodable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()


def _finite(value: Any) -> Any:
    """pandas writes NaN for a missing value, and JSON and Excel have no such number."""
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)
