"""Read the records of a table in any format. Corpora, tasks and `predict` all start here."""

import json
import re
from collections import Counter
from collections.abc import Collection, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

from data_utils.readers import reading
from data_utils.readers.columnar import read_columnar
from data_utils.readers.delimited import delimited_rows
from data_utils.readers.excel import excel_rows
from data_utils.readers.formats import FASTTEXT_LABEL, format_of
from data_utils.readers.header import TEXT_NAMES, table_records
from data_utils.readers.reading import DataFormat, InputFile, ReadSettings, Record
from data_utils.support.errors import UserError

MOST_VALUES_MEASURED = 20_000  # In one record.
DECODER = json.JSONDecoder(strict=False)  # A raw tab in a string is common, and unambiguous.
BETWEEN_VALUES = re.compile(r"[\s,\ufeff\x1a]*(\][\s\ufeff\x1a]*(\[\s*)?)?")

Values = Iterator[tuple[int, Any]]


def read_records(path: Path, reading: ReadSettings) -> Iterator[tuple[int, Record]]:
    """Yield each record of a file, with the number of its line or row, counted from 1."""
    file = InputFile(path, reading)
    yield from records(file)
    file.warn_of_skipped()


def records(
    file: InputFile,
    kind: DataFormat | None = None,
    columns: Collection[str] = (),
    row_groups: range | None = None,
) -> Iterator[tuple[int, Record]]:
    """Yield the numbered records of a file in the format `kind`, by default the detected one.

    Any other text is read as CSV. Parquet and Arrow can read only some `columns`, and Parquet only
    some `row_groups`.
    """
    kind = kind or format_of(file)
    if kind in ("parquet", "arrow"):
        return read_columnar(file, kind, columns, row_groups)
    if kind in ("jsonl", "json"):
        return _as_records(file, _json_lines(file) if kind == "jsonl" else _json_values(file))
    if kind == "fasttext":
        return (
            (number, _fasttext_record(line))
            for number, line in file.lines()
            if file.verbatim or line.strip()
        )
    return table_records(file, excel_rows(file) if kind == "xlsx" else delimited_rows(file))


def is_empty(record: Record) -> bool:
    return all(
        cell is None or (isinstance(cell, str) and not cell.strip()) for cell in record.values()
    )


def repeats_header(record: Record) -> bool:
    """Return whether a row is a copy of the header, as in files that were concatenated."""
    cells = [(name, cell) for name, cell in record.items() if cell != ""]
    return len(cells) > 1 and all(
        isinstance(cell, str) and cell.strip() == name for name, cell in cells
    )


def _fasttext_record(line: str) -> Record:
    text = FASTTEXT_LABEL.sub("", line).strip()
    return {"text": text, "label": FASTTEXT_LABEL.findall(line) or None}


def prose_in(record: object) -> Counter[str]:
    """Count the characters of prose under each dotted path. Ids and hashes do not count."""
    sizes: Counter[str] = Counter()
    values = [("", record)]
    for path, value in values:  # The list grows meanwhile.
        room = max(MOST_VALUES_MEASURED - len(values), 0)
        if isinstance(value, str) and (" " in value or not value.isascii()):
            sizes[path[1:]] += len(value)
        elif isinstance(value, dict):
            values += [(f"{path:.200}.{key:.200}", value[key]) for key in islice(value, room)]
        elif isinstance(value, list):
            values += [(path, item) for item in value[:room] if not isinstance(item, int | float)]
    return sizes


def _as_records(file: InputFile, values: Values) -> Iterator[tuple[int, Record]]:
    first = [] if file.piece else list(islice(values, 2))
    if len(first) == 1 and isinstance(first[0][1], dict):
        first = [(first[0][0], value) for value in _unwrapped(file, first[0][1])]
    for line, value in chain(first, values):
        if isinstance(value, dict | str):
            yield line, value if isinstance(value, dict) else {"text": value}
        else:
            file.bad_record(line, f"expected a JSON object or string, and found {value!r:.40}")


def _unwrapped(file: InputFile, document: Record) -> list[Any]:
    """Return the records in a file's only object: {"data": [{...}]}, {"0": {...}}, or itself."""
    columns = [value for value in document.values() if isinstance(value, dict)]
    is_by_row = len(columns) == len(document) and all(
        all(map(str.isdecimal, cells)) for cells in columns
    )
    if columns and is_by_row:
        # This is how pandas writes a table by default: {"text": {"0": "..."}, "label": {"0": 1}}.
        return [{name: cells.get(row) for name, cells in document.items()} for row in columns[0]]
    if document.keys() - {"index"} == {"columns", "data"}:
        raise UserError(
            f'{file.path} is in pandas\' "split" layout. Save it with orient="records".'
        )
    wanted = (file.reading.text_key or "").split(",")
    names = {*TEXT_NAMES, *(key.strip().partition(".")[0].casefold() for key in wanted)}
    if names & set(map(str.casefold, document)):
        return [document]
    if all(isinstance(value, dict) for value in document.values()):
        return list(document.values())
    lists = [
        value
        for value in document.values()
        if value and isinstance(value, list) and isinstance(value[0], dict)
    ]
    if len(lists) != 1:
        return [document]
    # An article with its links is one record. A data set with its description is many.
    names_text = names & set(map(str.casefold, lists[0][0]))
    beside = sum(len(value) for value in document.values() if isinstance(value, str))
    is_larger = prose_in(lists[0]).total() >= beside and file.suffix != ".jsonl"
    return lists[0] if names_text or is_larger else [document]


def _json_lines(file: InputFile) -> Values:
    for number, line in file.lines():
        try:
            if line.strip():
                yield number, DECODER.decode(line.strip().removesuffix(","))
        except (ValueError, RecursionError) as error:
            file.bad_record(number, f"{line[:30]!r} is cut off or is not JSON ({_cause(error)})")


def _json_values(file: InputFile) -> Values:
    """Yield the items of an array, or values that follow each other, each with its line."""
    limit = reading.MAX_RECORD_CHARS
    is_array = file.head.lstrip().startswith("[")
    with file.open_text() as stream:
        text = stream.read(limit + 1)
        line, start, end = 1, 0, text.index("[") + 1 if is_array else 0
        while True:
            # The longest record that is allowed always fits in what lies ahead.
            if len(text) - end <= limit and (more := stream.read(limit + 1)):
                line += text.count("\n", start, end)
                text, start, end = text[end:] + more, 0, 0
            previous = start
            start = BETWEEN_VALUES.match(text, end).end()  # type: ignore[union-attr]
            line += text.count("\n", previous, start)
            if start == len(text):
                break
            try:
                value, end = DECODER.raw_decode(text, start)
            except (ValueError, RecursionError) as error:
                problem = f"the JSON is cut off or broken ({_cause(error)})"
                position = getattr(error, "pos", start)
                if "Unterminated" not in problem and position < len(text) - 16:
                    # Nothing after this place could be read, so it cannot be skipped.
                    line += text.count("\n", start, position)
                    raise UserError(f"{file.path}, line {line}: {problem}. Fix it.") from None
                file.check_length(len(text) - end, line)
                file.bad_record(line, problem)
                return
            file.check_length(end - start, line)
            if file.decodable(text[start:end], line):
                yield line, value
    if is_array and "]" not in text[end:]:
        file.bad_record(line, "the JSON array is cut off before its ']'")


def _cause(error: Exception) -> str:
    return (
        "it is nested too deeply"
        if isinstance(error, RecursionError)
        else getattr(error, "msg", str(error))
    )
