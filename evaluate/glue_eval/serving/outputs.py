"""The file that `predict` writes, a chunk of rows at a time: CSV, TSV, JSON Lines or Parquet."""

import csv
import json
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa

from data_utils.readers.reading import Record
from data_utils.support.errors import UserError
from glue_eval.formats.tables import as_text

Chunks = Iterable[Sequence[Record]]
Types = Mapping[str, Any]  # Each column's Arrow type; None if its values have no one type.
Writer = Callable[[Path, Types, Chunks], None]


def writer_for(path: Path, encoding: str = "utf-8") -> Writer:
    """The function that writes a file of this name. `encoding` is that of a CSV or TSV file."""
    writers: dict[str, Writer] = {
        ".csv": partial(_write_delimited, separator=",", encoding=encoding),
        ".tsv": partial(_write_delimited, separator="\t", encoding=encoding),
        ".jsonl": _write_json_lines,
        ".parquet": _write_parquet,
    }
    if path.suffix.lower() not in writers:
        raise UserError(f"the name of {path} should end in one of {', '.join(writers)}.")
    return writers[path.suffix.lower()]


def _write_delimited(
    path: Path, types: Types, chunks: Chunks, separator: str, encoding: str
) -> None:
    with path.open("w", encoding=encoding, errors="backslashreplace", newline="") as file:
        writer = csv.writer(file, delimiter=separator, lineterminator="\n")
        writer.writerow(map(as_text, types))
        for rows in chunks:
            writer.writerows([as_text(_flat(row.get(name))) for name in types] for row in rows)


def _write_json_lines(path: Path, types: Types, chunks: Chunks) -> None:
    # Half of a surrogate pair is written as the JSON escape that it came from.
    with path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
        for rows in chunks:
            file.writelines(f"{_json({key: _known(row[key]) for key in row})}\n" for row in rows)


def _write_parquet(path: Path, types: Types, chunks: Chunks) -> None:
    from pyarrow import parquet

    schema = pa.schema(
        {name: pa.string() if kind is None else kind for name, kind in types.items()}
    )
    with parquet.ParquetWriter(path, schema) as writer:
        for rows in chunks:
            columns = [_array([row.get(name) for row in rows], types[name]) for name in types]
            writer.write_table(pa.table(columns, schema=schema))


def _array(values: list[Any], kind: Any) -> Any:
    if kind is None:
        return pa.array(map(_string, values), pa.string())
    if pa.types.is_timestamp(kind):
        return pa.array(values, pa.string()).cast(kind)
    return pa.array(values, kind)


def _flat(value: Any) -> Any:
    """A cell of a CSV file. A list or a mapping is written as JSON."""
    return _json(value) if isinstance(value, list | dict) else value


def _string(value: Any) -> str | None:
    if value is None:
        return None
    text = value if isinstance(value, str) else _json(value)
    return text.encode(errors="backslashreplace").decode()


def _known(value: Any) -> Any:
    """pandas leaves NaN in a gap, and JSON has no such number."""
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)
