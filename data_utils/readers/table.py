"""A task's file in memory, with an account of every row that is left out."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import product
from typing import Any

from more_itertools import map_reduce

from data_utils.readers.cells import Choices, Uncalculated, has_text, is_scalar, match_keys
from data_utils.readers.messages import NOT_CALCULATED, list_names
from data_utils.readers.reading import InputFile, Record
from data_utils.readers.records import is_empty, repeats_header
from data_utils.support.errors import UserError

MAX_TEXT_CHARS = 1_000_000  # A model's tokenizer needs hundreds of bytes for each character.
NO_LABEL, NO_TEXT = "with no label", "with no text"


@dataclass(eq=False)
class Row:
    line: int
    cells: Record
    texts: tuple[str, ...] = ()
    label: Any = ""  # A label's text or a list of them, and at last the target to learn.
    disputed: set[str] = field(default_factory=set)  # Columns on which its annotators disagree.

    @property
    def has_text(self) -> bool:
        return any(map(has_text, self.texts))


class Table:
    """The rows of a file. Each row is in `rows`, in `left_out`, or counted as a bad record."""

    def __init__(self, file: InputFile, records: Iterable[tuple[int, Record]]) -> None:
        self.file, self.path = file, file.path
        self.rows = [Row(line, cells) for line, cells in records]
        self.left_out: dict[str, list[Row]] = {}  # By the reason.
        self.answer_keys: list[str] = []  # The columns that an annotation tool may have filled.
        if all(is_empty(row.cells) for row in self.rows):
            raise UserError(f"{self.path} holds no rows.")
        self.drop(lambda row: is_empty(row.cells), "that are empty")
        self.drop(lambda row: file.header and repeats_header(row.cells), "that repeat the header")

    @property
    def keys(self) -> list[str]:
        return list(dict.fromkeys(key for row in self.rows for key in row.cells))

    @property
    def list_keys(self) -> list[str]:
        return [key for key in self.keys if any(isinstance(c, list) for c in self.column(key))]

    def grouped(self, key_of: Callable[[Row], Hashable]) -> dict[Row, list[Row]]:
        """Return the rows that have the same key, by the first of them."""
        return {rows[0]: rows for rows in map_reduce(self.rows, key_of).values()}

    def column(self, key: str) -> list[Any]:
        return [row.cells.get(key) for row in self.rows]

    def drop(self, is_unwanted: Callable[[Row], object], reason: str) -> None:
        """Move rows to `left_out`. The `reason` completes the words "skipped 3 rows"."""
        unwanted = dict.fromkeys(filter(is_unwanted, self.rows))
        if len(unwanted) == len(self.rows):
            raise UserError(f"{self.path} has only rows {reason}. Give a labelled file.")
        if unwanted:
            self.left_out.setdefault(reason, []).extend(unwanted)
            self.rows = [row for row in self.rows if row not in unwanted]

    def parse(self, parse_row: Callable[[Row], None]) -> None:
        """Apply a function to each row. A row for which it raises ValueError is a bad record."""
        parsed = []
        for row in self.rows:
            try:
                parse_row(row)
                parsed.append(row)
            except ValueError as problem:
                self.file.bad_record(row.line, str(problem))
        self.rows = parsed

    def find(self, choices: Choices, what: str, fix: str) -> list[str]:
        """Return the first choice of columns that is present, or raise an error with the `fix`."""
        if keys := match_keys(self.keys, choices):
            return keys
        wanted = " with ".join(map(repr, choices[0])) if len(choices) == 1 else f"of {what}"
        notes = "".join(f"; {note}" for note in self.file.notes)
        raise UserError(
            f"{self.path} has no column {wanted}. Its keys are: {list_names(self.keys)}{notes}. "
            f"{fix}."
        )

    def use_columns(self, keys: Sequence[str]) -> None:
        """Check the columns that are to be read, and leave out the rows disputed in them."""
        self.drop(lambda row: row.disputed.intersection(keys), "on which the annotators disagree")
        for row, key in product(self.rows, keys):
            check_text(self.file, row.line, key, row.cells.get(key))

    def read_texts(self, keys: Sequence[str]) -> None:
        """Set each row's `texts` from these columns."""

        def read(row: Row) -> None:
            for key in keys:
                if not is_scalar(cell := row.cells.get(key)):
                    raise ValueError(f"'{key}' is {cell!r:.40}, not text")
            row.texts = tuple(str(row.cells[key]) for key in keys)

        self.use_columns(keys)
        self.parse(read)
        for column, key in enumerate(keys):
            if not any(has_text(row.texts[column]) for row in self.rows):
                raise UserError(f"{self.path}: '{key}' is empty in every row. Set text_keys.")

    @property
    def skipped(self) -> int:
        return self.file.skipped + sum(map(len, self.left_out.values()))

    @property
    def notes(self) -> list[str]:
        """A sentence for each thing that was left out, with the reason."""
        name = self.path.name
        notes = [f"{name}: {note}." for note in self.file.notes] + [
            f"skipped {len(rows):,} row(s) of {name} {reason}, the first at line {rows[0].line}."
            for reason, rows in self.left_out.items()
        ]
        if count := self.file.skipped:
            first = self.file.first_skipped
            notes.append(f"skipped {count:,} row(s) of {name} as bad, the first at {first}")
        return notes

    def describe(self) -> str:
        """Say how many rows are used, and how many are left out for each reason."""
        counts = {reason: len(rows) for reason, rows in self.left_out.items()}
        counts["that cannot be read"] = self.file.skipped
        reasons = "".join(f", {count:,} {reason}" for reason, count in counts.items() if count)
        total = len(self.rows) + self.skipped
        return f"{self.path.name} has {total:,} rows: {len(self.rows):,} used{reasons}"


def check_text(file: InputFile, line: int, key: str, cell: object) -> None:
    """Refuse a cell that a model must read if it is too long, or a formula with no result."""
    if isinstance(cell, Uncalculated):
        raise UserError(f"{file.path}, row {line}: '{key}' {NOT_CALCULATED}.")
    length = len(str(cell))
    if length > MAX_TEXT_CHARS:
        raise UserError(
            f"{file.path}, line {line}: '{key}' has {length:,} characters, and the limit is "
            f"{MAX_TEXT_CHARS:,}. Split the text into several rows."
        )


def describe_reading(
    kind: str,
    text_keys: Sequence[str],
    label_keys: Sequence[str],
    classes: Sequence[str] | None,
    tables: Sequence[Table],
) -> str:
    """Say in one line how a task's files were read, so that a misreading is seen at once."""
    parts = [f"text: {list_names(text_keys) or 'words'}", f"label: {list_names(label_keys)}", kind]
    parts += [f"{len(classes):,} classes ({list_names(classes, 10)})"] if classes else []
    return " ".join("; ".join(parts + [table.describe() for table in tables]).split())
