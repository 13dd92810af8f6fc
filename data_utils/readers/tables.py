"""Records from JSON Lines, JSON, CSV and TSV, Parquet and Arrow, one at a time."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

from data_utils.readers.columnar import read_columnar
from data_utils.readers.delimited import TEXT_NAMES, read_delimited
from data_utils.readers.formats import format_of
from data_utils.readers.reading import (
    HEAD_SIZE,
    MAX_RECORD_CHARS,
    DataFormat,
    InputFile,
    ReadSettings,
    Record,
)
from data_utils.support.errors import UserError

MOST_VALUES_MEASURED = 20_000  # in one record
SHORTEST_ARTICLE = 60  # characters; less beside a list of records is its title
TOO_DEEP = "the JSON is nested too deeply (the limit is some hundreds of levels)"
_DECODER = json.JSONDecoder(
    strict=False
)  # a raw tab inside a string is common, and means only one thing
_BETWEEN_VALUES = re.compile(r"[\s,\ufeff\x1a]*")


def read_records(path: Path, reading: ReadSettings) -> Iterator[tuple[int, Record]]:
    """Each record of a file, with the number of its line (of its row, in Parquet and Arrow), counted from 1."""
    file = InputFile(path, reading)
    yield from records(file, format_of(file))
    for kind in ("header", "beside"):  # the caller asks for columns by name, and so finds out
        file.doubts.pop(kind, None)
    file.warn_of_skipped()


def records(file: InputFile, kind: DataFormat) -> Iterator[tuple[int, Record]]:
    """As `read_records`, for a file of a known kind. Any other text is read as CSV."""
    if kind in ("parquet", "arrow"):
        return read_columnar(file, kind)
    if kind in ("jsonl", "json"):
        return _as_records(file, _json_lines(file) if kind == "jsonl" else _json_values(file))
    return read_delimited(file)


def prose_in(record: object, *, anything: bool = False) -> Counter[str]:
    """The characters of prose under each dotted path. Ids, hashes and addresses are ASCII with no spaces."""
    sizes: Counter[str] = Counter()
    values = [("", record)]
    for path, value in values:  # which grows meanwhile
        room = max(MOST_VALUES_MEASURED - len(values), 0)
        if isinstance(value, str):
            if anything or " " in value or not value.isascii():
                sizes[path[1:]] += len(value)
        elif isinstance(value, dict):
            values += [
                (f"{path:.200}.{key:.200}", inner) for key, inner in islice(value.items(), room)
            ]
        elif isinstance(value, list):
            if anything:
                sizes[path[1:]] += 8 * len(value)
            if value and not isinstance(value[0], int | float):
                values += [(path, inner) for inner in value[:room]]
    return sizes


def _as_records(file: InputFile, values: Iterator[tuple[int, Any]]) -> Iterator[tuple[int, Record]]:
    first = [] if file.is_piece else list(islice(values, 2))
    if len(first) == 1 and (inner := _unwrapped(file, first[0][1])):
        first = [(first[0][0], value) for value in inner]
    first.reverse()  # and popped, so that none is held on to
    for line, value in chain((first.pop() for _ in range(len(first))), values):
        if isinstance(value, dict):
            yield line, value
        elif isinstance(value, str):
            yield line, {"text": value}
        else:
            file.bad_record(
                line, f"expected a JSON object or string, and found {json.dumps(value):.40}"
            )


def _unwrapped(file: InputFile, value: Any) -> list[Record] | None:
    """The records of a file that is one object: {"data": [{...}, ...]} or {"0": {...}, "1": {...}}."""
    wanted = file.reading.text_key or ""
    named = {wanted, *(key.strip().partition(".")[0] for key in wanted.split(","))} - {""}
    if not isinstance(value, dict) or any(
        key in named or key.casefold() in TEXT_NAMES for key in value
    ):
        return None
    lists = [
        key
        for key, inner in value.items()
        if inner and isinstance(inner, list) and isinstance(inner[0], dict)
    ]
    if len(lists) != 1:
        return (
            list(value.values())
            if all(isinstance(inner, dict) for inner in value.values())
            else None
        )
    # An article with its links is one record. A data set with its description is many.
    inner = value[lists[0]]
    beside = prose_in({key: other for key, other in value.items() if key != lists[0]})
    sizes = [
        prose_in(record, anything=bool(wanted)).total() for record in inner[:MOST_VALUES_MEASURED]
    ]
    is_named = any(key.casefold() in TEXT_NAMES or key in named for key in inner[0])
    if not beside or named & inner[0].keys():
        return inner
    [(key, longest)] = beside.most_common(1)
    if beside.total() > max(sum(sizes), SHORTEST_ARTICLE * (is_named or not any(sizes))):
        return None
    if longest > max(2 * max(sizes), SHORTEST_ARTICLE):
        if file.suffix in (".jsonl", ".ndjson") and not is_named:
            return None
        file.doubts["beside"] = (
            f"was read as the records in '{lists[0]}', without '{key}'. Set text_key to the field that is meant."
        )
    return inner


def _json_lines(file: InputFile) -> Iterator[tuple[int, Any]]:
    for number, line in file.lines():
        if not (line := line.strip()):
            continue
        try:
            yield number, _DECODER.decode(line.removesuffix(","))
        except ValueError as error:
            cause = (
                f"{error.msg}: column {error.colno}"
                if isinstance(error, json.JSONDecodeError)
                else error
            )
            file.bad_record(number, f"{line[:30]!r} is cut off or is not JSON ({cause})")
        except RecursionError:
            file.bad_record(number, TOO_DEEP)


def _json_values(file: InputFile) -> Iterator[tuple[int, Any]]:
    """The items of an array, or values that follow each other, holding little more than one in memory."""
    buffer, at, line = "", 0, 1
    in_array = False
    with file.open_text() as stream:

        def read_on() -> bool:
            nonlocal buffer, at
            if len(buffer) - at > MAX_RECORD_CHARS:
                raise file.too_long(line)
            more = stream.read(
                max(HEAD_SIZE, len(buffer) - at)
            )  # doubling keeps a long record's retries linear
            if more:
                buffer, at = buffer[at:] + more, 0
            return bool(more)

        while at < len(buffer) or read_on():
            end = _BETWEEN_VALUES.match(buffer, at).end()  # type: ignore[union-attr]
            if end == at and buffer[at] == "[]"[in_array]:
                in_array, end = not in_array, at + 1
            elif end == at:
                try:
                    value, end = _DECODER.raw_decode(buffer, at)
                except json.JSONDecodeError as error:
                    near_the_end = error.pos > len(buffer) - 16 or error.msg.startswith(
                        "Unterminated"
                    )
                    if near_the_end and read_on():
                        continue
                    line += buffer.count("\n", at, error.pos)
                    problem = f"the JSON is cut off or broken ({error.msg}: {buffer[error.pos : error.pos + 30]!r})"
                    if near_the_end:
                        return file.bad_record(line, problem)
                    raise UserError(
                        f"{file.path}, line {line}: {problem}. Mend it, or set data_format."
                    ) from None
                except (RecursionError, ValueError) as error:
                    cause = TOO_DEEP if isinstance(error, RecursionError) else error
                    raise UserError(
                        f"{file.path}, line {line}: {cause}. Mend the record."
                    ) from None
                if end - at > MAX_RECORD_CHARS:
                    raise file.too_long(line)
                if file.decodable(buffer[at:end], line):
                    yield line, value
            line += buffer.count("\n", at, end)
            at = end
    if in_array:
        file.bad_record(line, "the JSON array is cut off before its ']'")
    return None
