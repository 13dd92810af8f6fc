"""Records from Parquet and Arrow, a few megabytes at a time, without unneeded columns."""

import io
import re
import shutil
import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import IO, Any

from data_utils.readers.reading import DataFormat, InputFile, Record
from data_utils.support.errors import UserError

ROWS_AT_ONCE = 128
BYTES_AT_ONCE = 1 << 22
# Arrow's types for times and images. They are large, or Python cannot hold them.
NOT_TEXT = re.compile(r"^(time|date|duration)|\b(large_|fixed_size_)?binary\b(?!:)")


def read_columnar(
    file: InputFile,
    kind: DataFormat,
    columns: Collection[str] = (),
    row_groups: range | None = None,
) -> Iterator[tuple[int, Record]]:
    """Numbered rows, without the columns of times, images and the like."""
    import pyarrow as pa

    for number, rows in read_batches(file, kind, columns, row_groups):
        try:
            schema = pa.schema(map(_with_times_as_numbers, rows.schema))
            yield from enumerate(rows.cast(schema).to_pylist(), number)
        except (pa.ArrowException, ValueError) as error:
            raise _unreadable(file, kind, number, error) from None


def read_batches(
    file: InputFile,
    kind: DataFormat,
    columns: Collection[str] | None = None,
    row_groups: range | None = None,
) -> Iterator[tuple[int, Any]]:
    """Arrow's batches, each with the number of its first row. None stands for every column."""
    import pyarrow as pa

    number = file.first_line
    try:
        with seekable(file) as stream:
            batches = _parquet(stream, columns, row_groups) if kind == "parquet" else _arrow(stream)
            for batch in batches:
                step = _rows_at_once(len(batch), batch.nbytes)
                for start in range(0, len(batch), step):
                    rows = batch.slice(start, step).select(_wanted(batch.schema, columns))
                    file.check_length(rows.nbytes // len(rows), number, "row")
                    yield number, rows
                    number += len(rows)
    except (pa.ArrowException, OSError, ValueError, KeyError) as error:
        raise _unreadable(file, kind, number, error) from None


def _with_times_as_numbers(field: Any) -> Any:
    """Python cannot hold nanoseconds, which a list or a record may have beside its text."""
    import pyarrow as pa

    kind = field.type
    if pa.types.is_struct(kind):
        kind = pa.struct(map(_with_times_as_numbers, kind))
    elif pa.types.is_list(kind) or pa.types.is_large_list(kind):
        kind = pa.large_list(_with_times_as_numbers(kind.value_field))
    elif getattr(kind, "unit", None) == "ns":
        kind = pa.int64()
    return field.with_type(kind)


def _unreadable(file: InputFile, kind: DataFormat, number: int, error: Exception) -> UserError:
    return UserError(
        f"{file.path} cannot be read as {kind.title()} at row {number} "
        f"({str(error).strip():.200}). Fetch or save it again."
    )


def row_group_sizes(file: InputFile) -> list[tuple[int, int]]:
    """The rows, and the bytes when unpacked, of each row group of a Parquet file."""
    from pyarrow import parquet

    with seekable(file) as stream:
        facts = parquet.read_metadata(stream)
    groups = map(facts.row_group, range(facts.num_row_groups))
    return [(group.num_rows, group.total_byte_size) for group in groups]


@contextmanager
def seekable(file: InputFile) -> Iterator[IO[bytes]]:
    """The file's content, which is unpacked to a temporary file if it is compressed."""
    with file.open_bytes() as stream:
        if isinstance(getattr(stream, "raw", None), io.FileIO):
            yield stream
        else:
            with tempfile.TemporaryFile() as unpacked:
                shutil.copyfileobj(stream, unpacked)
                unpacked.seek(0)
                yield unpacked


def _parquet(
    stream: IO[bytes], columns: Collection[str] | None, row_groups: range | None
) -> Iterator[Any]:
    from pyarrow import parquet

    table = parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
    names = _wanted(table.schema_arrow, columns)
    for number in row_groups or range(table.num_row_groups):
        group = table.metadata.row_group(number)
        rows = _rows_at_once(group.num_rows, group.total_byte_size)
        yield from table.iter_batches(rows, [number], names, use_threads=False)


def _arrow(stream: Any) -> Iterator[Any]:
    from pyarrow import ipc

    if not stream.peek(6).startswith(b"ARROW1"):
        return iter(ipc.open_stream(stream))
    reader = ipc.open_file(stream)
    return map(reader.get_batch, range(reader.num_record_batches))


def _rows_at_once(rows: int, size: int) -> int:
    return min(max(BYTES_AT_ONCE * rows // (size + 1), 1), ROWS_AT_ONCE)


def _wanted(schema: Any, columns: Collection[str] | None) -> list[str]:
    """The names in `columns` or, if there is none, all, to show the user what there is."""
    if columns is None:
        return list(schema.names)
    names = [field.name for field in schema if not NOT_TEXT.search(str(field.type))]
    wanted = {name.strip().casefold() for name in columns}
    return [name for name in names if name.strip().casefold() in wanted] or names
