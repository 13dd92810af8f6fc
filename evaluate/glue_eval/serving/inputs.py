"""The user's file of rows to label. It is checked whole, and then read a chunk at a time."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa

from data_utils.readers import tagged
from data_utils.readers.columnar import read_batches
from data_utils.readers.formats import format_of
from data_utils.readers.reading import InputFile, ReadSettings, Record
from data_utils.readers.tables import records
from data_utils.support.errors import UserError

ROWS_AT_ONCE = 4096  # Rows are sorted by length within a chunk, which saves their padding.
CHARACTERS_AT_ONCE = 500_000
FORMATS = ("csv", "xlsx", "jsonl", "json", "parquet", "arrow", "text", "conll")


class InputTable:
    """`types` has each column's Arrow type, or None if its values have no one type."""

    def __init__(self, path: Path, reading: ReadSettings, takes_words: bool = False) -> None:
        if not path.is_file():
            raise UserError(f"there is no file '{path}'.")
        self.file = InputFile(path, reading)
        self.format = format_of(self.file)
        if self.format not in FORMATS:
            raise UserError(
                f"{path} is a document ({self.format}), and has no rows. Give a table, or a text "
                "file with a row on each line."
            )
        layout = tagged.layout_of(self.file) if takes_words else None
        self.conll = layout if isinstance(layout, tagged.Columns) else None
        self.takes_words = takes_words
        self.rows = 0
        self.types: dict[str, Any] = {}
        self._survey()

    def chunks(self) -> Iterator[list[Record]]:
        """The rows in their order. A chunk's size is bounded, whatever that of the file."""
        self.file = self.file.anew()
        chunk: list[Record] = []
        characters = 0
        for _, record in self._records():
            chunk.append(record)
            characters += sum(len(cell) for cell in record.values() if isinstance(cell, str | list))
            if len(chunk) == ROWS_AT_ONCE or characters > CHARACTERS_AT_ONCE:
                yield chunk
                chunk, characters = [], 0
        if chunk:
            yield chunk

    def require_text(self, keys: Sequence[str]) -> None:
        for key in keys:
            kind = self.types[key]
            is_words = str(getattr(kind, "value_type", "")).endswith("string")
            if (
                kind is not None
                and pa.types.is_nested(kind)
                and not (is_words and self.takes_words)
            ):
                raise UserError(
                    f"{self.file.path}: '{key}' holds {kind!s:.60}, not text. Name the text's "
                    "column with --text-keys."
                )

    def _records(self) -> Iterator[tuple[int, Record]]:
        if self.conll:
            sentences = tagged.sentences(self.file, self.conll)
            return ((one.lines[0], {"tokens": one.words, "tags": one.tags}) for one in sentences)
        if self.format in ("parquet", "arrow"):
            return self._typed_records()
        if self.format == "text":
            lines = self.file.lines()
            return ((at, {"text": line.rstrip("\n")}) for at, line in lines if line.strip())
        return records(self.file, self.format)

    def _typed_records(self) -> Iterator[tuple[int, Record]]:
        """Times come as text, since Python's own have no nanoseconds."""
        for number, batch in read_batches(self.file, self.format):
            self.types = {field.name: field.type for field in batch.schema}
            columns = {
                name: column.cast(pa.string()) if pa.types.is_timestamp(column.type) else column
                for name, column in zip(batch.schema.names, batch.columns, strict=True)
            }
            yield from enumerate(pa.table(columns).to_pylist(), number)

    def _survey(self) -> None:
        """Count the rows and find all columns, so that a bad row stops us before the long work."""
        has_schema = self.format in ("parquet", "arrow")
        for rows in self.chunks():
            self.rows += len(rows)
            for name in () if has_schema else dict.fromkeys(key for row in rows for key in row):
                earlier = self.types.get(name, pa.null())
                self.types[name] = common_type(earlier, [row.get(name) for row in rows])
        self.file.warn_of_skipped()
        if not self.rows:
            raise UserError(f"{self.file.path} holds no rows.")


def common_type(earlier: Any, values: list[Any]) -> Any:
    """The Arrow type that holds these values and those of the `earlier` type, or None."""
    if earlier is None:
        return None
    try:
        schemas = [pa.schema({"": kind}) for kind in (earlier, pa.array(values).type)]
        kind = pa.unify_schemas(schemas, promote_options="permissive").field(0).type
    except (pa.ArrowException, OverflowError, UnicodeError):
        return None
    return None if "struct<>" in str(kind) else kind  # Parquet has no empty mapping.
