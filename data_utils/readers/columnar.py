"""Records from Parquet and Arrow, a few megabytes at a time, without the columns that are not needed."""

import shutil
import tempfile
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from typing import IO, Any

from data_utils.readers import reading
from data_utils.readers.reading import DataFormat, InputFile, Record
from data_utils.support.errors import UserError

ROWS_AT_ONCE = 128
BYTES_AT_ONCE = 1 << 22


def read_columnar(
    file: InputFile,
    kind: DataFormat,
    columns: Collection[str] | None = None,
    row_groups: range | None = None,
) -> Iterator[tuple[int, Record]]:
    """Numbered rows of text, numbers and truth values, nested or not. Times, images and the like are left out."""
    import pyarrow as pa

    number = file.first_line - 1
    try:
        with _opened(
            file, seeks=kind == "parquet" or file.head_bytes.startswith(b"ARROW1")
        ) as stream:
            for batch in (
                _parquet(stream, columns, row_groups) if kind == "parquet" else _arrow(file, stream)
            ):
                wanted = _wanted(batch.schema, columns)
                for rows in _slices(batch.select([field.name for field in wanted])):
                    rows = pa.Table.from_batches([rows]).cast(pa.schema(wanted))
                    is_long = len(rows) == 1 and rows.nbytes > reading.MAX_RECORD_CHARS
                    if (
                        is_long and rows.nbytes > 4 * reading.MAX_RECORD_CHARS
                    ):  # a character has at most four bytes
                        raise file.too_long(number + 1, "row")
                    for record in rows.to_pylist():
                        number += 1
                        if is_long and _characters(record) > reading.MAX_RECORD_CHARS:
                            raise file.too_long(number, "row")
                        yield number, record
    except (pa.ArrowException, OSError, UnicodeDecodeError, KeyError) as error:
        cause = str(error).strip().split("\n")[0]
        raise UserError(
            f"{file.path} cannot be read as {kind.title()} after row {number} ({cause}). Fetch or save it again."
        ) from None


def row_group_sizes(file: InputFile) -> list[tuple[int, int]]:
    """The rows, and the bytes when unpacked, of each row group of a Parquet file."""
    from pyarrow import parquet

    with _opened(file, seeks=True) as stream:
        facts = parquet.read_metadata(stream)
    return [
        (group.num_rows, group.total_byte_size)
        for group in map(facts.row_group, range(facts.num_row_groups))
    ]


@contextmanager
def _opened(file: InputFile, seeks: bool) -> Iterator[IO[bytes]]:
    with file.open_bytes() as stream, ExitStack() as stack:
        if seeks and not stream.seekable():
            shutil.copyfileobj(stream, stream := stack.enter_context(tempfile.TemporaryFile()))
        yield stream


def _parquet(
    stream: IO[bytes], columns: Collection[str] | None, row_groups: range | None
) -> Iterator[Any]:
    from pyarrow import parquet

    table = parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
    names = [field.name for field in _wanted(table.schema_arrow, columns)]
    for number in row_groups or range(table.num_row_groups):
        group = table.metadata.row_group(number)
        rows = min(
            max(BYTES_AT_ONCE * group.num_rows // (group.total_byte_size + 1), 1), ROWS_AT_ONCE
        )
        yield from table.iter_batches(rows, [number], names, use_threads=False)


def _arrow(file: InputFile, stream: IO[bytes]) -> Iterator[Any]:
    from pyarrow import ipc

    if not file.head_bytes.startswith(b"ARROW1"):
        return iter(ipc.open_stream(stream))
    reader = ipc.open_file(stream)
    return map(reader.get_batch, range(reader.num_record_batches))


def _slices(batch: Any) -> Iterator[Any]:
    """Runs of rows that are small in all, or are one row."""
    for start in range(0, len(batch), ROWS_AT_ONCE):
        rows = batch.slice(start, ROWS_AT_ONCE)
        if rows.nbytes > min(BYTES_AT_ONCE, reading.MAX_RECORD_CHARS):
            yield from (rows.slice(at, 1) for at in range(len(rows)))
        else:
            yield rows


def _wanted(schema: Any, columns: Collection[str] | None) -> list[Any]:
    """All, if there is none of `columns`, so that the user can be shown what there is."""
    fields, names = _plain_fields(schema), {name.strip().casefold() for name in columns or ()}
    return [field for field in fields if field.name.strip().casefold() in names] or fields


def _plain_fields(fields: Any) -> list[Any]:
    return [
        field.with_type(plain) for field in fields if (plain := _plain_type(field.type)) is not None
    ]


def _plain_type(kind: Any) -> Any:
    """The part of an Arrow type that JSON could hold too, or None."""
    import pyarrow as pa

    if isinstance(kind, pa.BaseExtensionType):
        return _plain_type(kind.storage_type)
    if pa.types.is_dictionary(kind):
        return _plain_type(kind.value_type)
    if pa.types.is_struct(kind):
        return pa.struct(fields) if (fields := _plain_fields(kind)) else None
    if pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind):
        return None if (item := _plain_type(kind.value_type)) is None else pa.large_list(item)
    return (
        None
        if pa.types.is_temporal(kind) or pa.types.is_nested(kind) or "binary" in str(kind)
        else kind
    )


def _characters(value: Any) -> int:
    if isinstance(value, list | dict):
        return sum(map(_characters, value.values() if isinstance(value, dict) else value))
    return len(value) if isinstance(value, str) else 1
