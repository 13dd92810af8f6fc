"""Records from JSON Lines, JSON, CSV and TSV, Excel, Parquet and Arrow, one at a time."""

import json
import re
from collections import Counter
from collections.abc import Collection, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

from data_utils.readers import reading
from data_utils.readers.columnar import read_columnar
from data_utils.readers.delimited import TEXT_NAMES, read_delimited
from data_utils.readers.excel import read_excel
from data_utils.readers.formats import format_of
from data_utils.readers.reading import DataFormat, InputFile, ReadSettings, Record
from data_utils.support.errors import UserError

MOST_VALUES_MEASURED = 20_000  # In one record.
DECODER = json.JSONDecoder(strict=False)  # A raw tab in a string is common, and means one thing.
BETWEEN_VALUES = re.compile(r"[\s,\ufeff\x1a]*(\][\s\ufeff\x1a]*(\[\s*)?)?")

Values = Iterator[tuple[int, Any]]


def read_records(path: Path, reading: ReadSettings) -> Iterator[tuple[int, Record]]:
    """Each record of a file, with the number of its line (or row), counted from 1."""
    file = InputFile(path, reading)
    yield from records(file, format_of(file))
    file.warn_of_skipped()


def records(
    file: InputFile,
    kind: DataFormat,
    columns: Collection[str] = (),
    row_groups: range | None = None,
) -> Iterator[tuple[int, Record]]:
    """As `read_records`, for a file of a known kind. Any other text is read as CSV.

    Parquet and Arrow can leave out all but some `columns`, and Parquet all but some `row_groups`.
    """
    if kind in ("parquet", "arrow"):
        return read_columnar(file, kind, columns, row_groups)
    if kind == "xlsx":
        return read_excel(file)
    if kind in ("jsonl", "json"):
        return _as_records(file, _json_lines(file) if kind == "jsonl" else _json_values(file))
    return read_delimited(file)


def prose_in(record: object) -> Counter[str]:
    """The characters of prose under each dotted path. Ids and hashes are ASCII with no spaces."""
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


def _unwrapped(file: InputFile, whole: Record) -> list[Any]:
    """The records of a file that is one object: {"data": [{...}]}, {"0": {...}}, or itself."""
    columns = [value for value in whole.values() if isinstance(value, dict)]
    is_by_row = len(columns) == len(whole) and all(all(map(str.isdecimal, one)) for one in columns)
    if columns and is_by_row:
        # This is how pandas writes a table by default: {"text": {"0": "..."}, "label": {"0": 1}}.
        return [{name: cells.get(row) for name, cells in whole.items()} for row in columns[0]]
    if whole.keys() - {"index"} == {"columns", "data"}:
        raise UserError(f'{file.path} is a table in parts. Save it with orient="records".')
    wanted = (file.reading.text_key or "").split(",")
    names = {*TEXT_NAMES, *(key.strip().partition(".")[0].casefold() for key in wanted)}
    if names & set(map(str.casefold, whole)):
        return [whole]
    if all(isinstance(value, dict) for value in whole.values()):
        return list(whole.values())
    lists = [
        value
        for value in whole.values()
        if value and isinstance(value, list) and isinstance(value[0], dict)
    ]
    if len(lists) != 1:
        return [whole]
    # An article with its links is one record. A data set with its description is many.
    names_text = names & set(map(str.casefold, lists[0][0]))
    beside = sum(len(value) for value in whole.values() if isinstance(value, str))
    is_larger = prose_in(lists[0]).total() >= beside and file.suffix != ".jsonl"
    return lists[0] if names_text or is_larger else [whole]


def _json_lines(file: InputFile) -> Values:
    for number, line in file.lines():
        try:
            if line.strip():
                yield number, DECODER.decode(line.strip().removesuffix(","))
        except (ValueError, RecursionError) as error:
            file.bad_record(number, f"{line[:30]!r} is cut off or is not JSON ({_cause(error)})")


def _json_values(file: InputFile) -> Values:
    """The items of an array, or values that follow each other, each with its line."""
    with file.open_text() as stream:
        text = stream.read(reading.MAX_RECORD_CHARS + 1)
    is_array = file.head.lstrip().startswith("[")
    if is_array and len(text) > reading.MAX_RECORD_CHARS:
        del text
        yield from _streamed_items(file)
        return
    file.check_length(len(text), 1)
    line, start = 1, 0
    end = text.index("[") + 1 if is_array else 0
    while True:
        previous = start
        start = BETWEEN_VALUES.match(text, end).end()  # type: ignore[union-attr]
        line += text.count("\n", previous, start)
        if start == len(text):
            break
        try:
            value, end = DECODER.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            line = getattr(error, "lineno", line)
            problem = f"the JSON is cut off or broken ({_cause(error)})"
            if "Unterminated" not in problem and getattr(error, "pos", 0) < len(text) - 16:
                # Nothing after this place could be read, so it cannot be skipped.
                raise UserError(f"{file.path}, line {line}: {problem}. Mend it.") from None
            file.bad_record(line, problem)
            return
        if file.decodable(text[start:end], line):
            yield line, value
    if is_array and "]" not in text[end:]:
        file.bad_record(line, "the JSON array is cut off before its ']'")


def _streamed_items(file: InputFile) -> Values:
    """The items of an array that is too large to hold, numbered from 1."""
    import ijson

    with file.open_bytes() as stream:
        stream.read(3 if file.encoding == "utf-8-sig" else 0)
        try:
            yield from enumerate(ijson.items(stream, "item", use_float=True), 1)
        except ijson.JSONError as error:
            raise UserError(
                f"{file.path} is cut off, or is not strict JSON in UTF-8 ({error!s:.60}). Mend "
                "it, or save it as JSON Lines."
            ) from None


def _cause(error: Exception) -> str:
    return "it is nested too deeply" if isinstance(error, RecursionError) else str(error)
