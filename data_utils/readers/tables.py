"""Records from JSON Lines, JSON, CSV and TSV, Parquet and Arrow, one at a time."""

import io
import json
import re
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

from data_utils.readers.delimited import TEXT_NAMES, read_delimited
from data_utils.readers.formats import format_of
from data_utils.readers.reading import HEAD_SIZE, MAX_RECORD_CHARS, DataFormat, InputFile, ReadSettings
from data_utils.support.errors import UserError

Record = dict[str, Any]

ROWS_AT_ONCE = 128
TOO_DEEP = "the JSON is nested too deeply (the limit is some hundreds of levels)"
_DECODER = json.JSONDecoder(strict=False)  # a raw tab inside a string is common, and means only one thing
_BETWEEN_VALUES = re.compile(r"[\s,\ufeff\x1a]*")


def read_records(path: Path, reading: ReadSettings) -> Iterator[tuple[int, Record]]:
    """Each record of a file, with the number of its line (of its row, in Parquet and Arrow), counted from 1."""
    file = InputFile(path, reading)
    yield from records(file, format_of(file))
    file.warn_of_skipped()


def records(file: InputFile, kind: DataFormat) -> Iterator[tuple[int, Record]]:
    """As `read_records`, for a file of a known kind. Any other text is read as CSV."""
    if kind in ("parquet", "arrow"):
        return _columnar(file, kind)
    if kind in ("jsonl", "json"):
        return _as_records(file, _json_lines(file) if kind == "jsonl" else _json_values(file))
    return read_delimited(file)


def _as_records(file: InputFile, values: Iterator[tuple[int, Any]]) -> Iterator[tuple[int, Record]]:
    first = list(islice(values, 2))
    if len(first) == 1 and (inner := _unwrapped(first[0][1], file.reading.text_key)):
        first = [(first[0][0], value) for value in inner]
    for line, value in chain(first, values):
        if isinstance(value, dict):
            yield line, value
        elif isinstance(value, str):
            yield line, {"text": value}
        else:
            file.bad_record(line, f"expected a JSON object or string, and found {json.dumps(value):.40}")


def _unwrapped(value: Any, text_key: str | None) -> list[Record] | None:
    """The records of a file that is one object: {"data": [{...}, ...]} or {"0": {...}, "1": {...}}."""
    if not isinstance(value, dict) or any(key == text_key or key.casefold() in TEXT_NAMES for key in value):
        return None
    lists = [inner for inner in value.values() if inner and isinstance(inner, list) and isinstance(inner[0], dict)]
    if len(lists) == 1:
        return lists[0]
    return list(value.values()) if all(isinstance(inner, dict) for inner in value.values()) else None


def _json_lines(file: InputFile) -> Iterator[tuple[int, Any]]:
    for number, line in file.lines():
        if not (line := line.strip()):
            continue
        try:
            yield number, _DECODER.decode(line.removesuffix(","))
        except ValueError as error:
            cause = f"{error.msg}: column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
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
            more = stream.read(max(HEAD_SIZE, len(buffer) - at))  # doubling keeps a long record's retries linear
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
                    near_the_end = error.pos > len(buffer) - 16 or error.msg.startswith("Unterminated")
                    if near_the_end and read_on():
                        continue
                    line += buffer.count("\n", at, error.pos)
                    problem = f"the JSON is cut off or broken ({error.msg}: {buffer[error.pos : error.pos + 30]!r})"
                    if near_the_end:
                        return file.bad_record(line, problem)
                    raise UserError(f"{file.path}, line {line}: {problem}. Mend it, or set data_format.") from None
                except (RecursionError, ValueError) as error:
                    cause = TOO_DEEP if isinstance(error, RecursionError) else error
                    raise UserError(f"{file.path}, line {line}: {cause}. Mend the record.") from None
                if file.decodable(buffer[at:end], line):
                    yield line, value
            line += buffer.count("\n", at, end)
            at = end
    if in_array:
        file.bad_record(line, "the JSON array is cut off before its ']'")
    return None


def _columnar(file: InputFile, kind: DataFormat) -> Iterator[tuple[int, Record]]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    number = 0
    with file.open_bytes() as stream:
        has_footer = kind == "parquet" or file.head_bytes.startswith(b"ARROW1")
        if has_footer and not isinstance(getattr(stream, "raw", None), io.FileIO):
            stream = io.BytesIO(stream.read())  # a decompressor cannot jump about
        try:
            if kind == "parquet":
                table = pq.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
                batches = table.iter_batches(ROWS_AT_ONCE, use_threads=False)
            elif has_footer:
                reader = pa.ipc.open_file(stream)
                batches = map(reader.get_batch, range(reader.num_record_batches))
            else:
                batches = pa.ipc.open_stream(stream)
            for batch in batches:
                for start in range(0, len(batch), ROWS_AT_ONCE):
                    for record in batch.slice(start, ROWS_AT_ONCE).to_pylist():
                        number += 1
                        yield number, record
        except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
            cause = str(error).strip().split("\n")[0]
            raise UserError(
                f"{file.path} cannot be read as {kind.title()} after row {number} ({cause}). Fetch or save it again."
            ) from None
