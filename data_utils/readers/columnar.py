"""Read Parquet and Arrow files, a few megabytes at a time."""

import json
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from typing import Any

from data_utils.readers.cells import match_keys
from data_utils.readers.reading import DataFormat, InputFile, Record
from data_utils.support.errors import UserError

ROWS_AT_ONCE = 128
BYTES_AT_ONCE = 1 << 22
# Arrow's types for times and images, which hold no text and may be large.
NOT_TEXT = re.compile(r"^(time|date|duration)|\b(large_|fixed_size_)?binary\b(?!:)")


def read_columnar(
    file: InputFile, kind: DataFormat, columns: Collection[str], row_groups: range | None
) -> Iterator[tuple[int, Record]]:
    """Yield numbered rows, and set `file.schema`. Only a `verbatim` file keeps times and images."""
    import pyarrow as pa
    from pyarrow import ipc, parquet

    number = file.first_line
    try:
        with file.open_seekable() as stream:
            if kind == "parquet":
                reader = parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
                file.schema = reader.schema_arrow
                batches = _parquet_batches(reader, _wanted(file, columns), row_groups)
            elif file.head_bytes.startswith(b"ARROW1"):
                reader = ipc.open_file(stream)
                file.schema = reader.schema
                batches = map(reader.get_batch, range(reader.num_record_batches))
            else:
                batches = reader = ipc.open_stream(stream)
                file.schema = reader.schema
            names = _wanted(file, columns)
            for batch in batches:
                step = _rows_at_once(len(batch), batch.nbytes)
                for start in range(0, len(batch), step):
                    rows = batch.slice(start, step).select(names)
                    file.check_length(rows.nbytes // len(rows), number, "row")
                    schema = pa.schema(map(_without_nanoseconds, rows.schema))
                    yield from enumerate(rows.cast(schema).to_pylist(), number)
                    number += len(rows)
    except (pa.ArrowException, OSError, ValueError, KeyError) as error:
        raise UserError(
            f"{file.path} cannot be read as {kind.title()} at row {number} "
            f"({str(error).strip():.200}). Fetch or save it again."
        ) from None


def class_names(file: InputFile, key: str, given: Sequence[str]) -> dict[str, str]:
    """Map a column's numbers to the `given` names, or to those that `datasets` stored with it."""
    with suppress(AttributeError, KeyError, TypeError, ValueError):
        feature = json.loads(file.schema.metadata[b"huggingface"])["info"]["features"][key]
        # A list of labels has them one level down.
        given = given or list(feature.get("feature", feature)["names"])
    return {str(number): str(name) for number, name in enumerate(given)}


def row_group_sizes(file: InputFile) -> list[tuple[int, int]]:
    """Return the rows, and the uncompressed bytes, of each row group of a Parquet file."""
    from pyarrow import parquet

    with file.open_seekable() as stream:
        metadata = parquet.read_metadata(stream)
    groups = map(metadata.row_group, range(metadata.num_row_groups))
    return [(group.num_rows, group.total_byte_size) for group in groups]


def _without_nanoseconds(field: Any, is_nested: bool = False) -> Any:
    """Python has no nanoseconds. A timestamp column becomes text, and other such times numbers."""
    import pyarrow as pa

    kind = field.type
    if pa.types.is_struct(kind):
        kind = pa.struct(_without_nanoseconds(inner, True) for inner in kind)
    elif pa.types.is_list(kind) or pa.types.is_large_list(kind):
        kind = pa.large_list(_without_nanoseconds(kind.value_field, True))
    elif pa.types.is_timestamp(kind) and not is_nested:
        kind = pa.string()
    elif getattr(kind, "unit", None) == "ns":
        kind = pa.int64()
    return field.with_type(kind)


def _parquet_batches(reader: Any, names: list[str], row_groups: range | None) -> Iterator[Any]:
    for number in row_groups or range(reader.num_row_groups):
        group = reader.metadata.row_group(number)
        rows = _rows_at_once(group.num_rows, group.total_byte_size)
        yield from reader.iter_batches(rows, [number], names, use_threads=False)


def _rows_at_once(rows: int, size: int) -> int:
    return min(max(BYTES_AT_ONCE * rows // (size + 1), 1), ROWS_AT_ONCE)


def _wanted(file: InputFile, columns: Collection[str]) -> list[str]:
    """Return the file's names for `columns`. If it has none of them, return all, to list them."""
    fields = [
        field for field in file.schema if file.verbatim or not NOT_TEXT.search(str(field.type))
    ]
    names = [field.name for field in fields]
    return [name for name in names if match_keys([name], [(key,) for key in columns])] or names
