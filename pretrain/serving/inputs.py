"""The file of rows that `predict` labels. It is read twice: to check it, and to answer it."""

from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

from more_itertools import constrained_batches

from data_utils.readers import tagged
from data_utils.readers.cells import Choices, match_keys
from data_utils.readers.columns import holds_prose
from data_utils.readers.formats import format_of
from data_utils.readers.reading import DOCUMENT_SUFFIXES, InputFile, ReadSettings, Record
from data_utils.readers.records import is_empty, records
from data_utils.readers.table import Table
from data_utils.support.errors import UserError

ROWS_AT_ONCE = 4096  # Rows are sorted by length within a chunk, which saves their padding.
CHARACTERS_AT_ONCE = 500_000
SAMPLE_ROWS = 200  # The text column is detected in so many rows.


class InputTable:
    """Every row and cell of a file, as the user sees them."""

    def __init__(self, path: Path, reading: ReadSettings, takes_words: bool = False) -> None:
        if not path.is_file():
            raise UserError(f"there is no file '{path}'.")
        self.file = InputFile(path, reading, verbatim=True)
        self.format = format_of(self.file)
        if self.format in ("doc", "wikitext", *DOCUMENT_SUFFIXES.values()):
            raise UserError(
                f"{path} is a document ({self.format}), and has no rows. Give a table, or a text "
                "file with a row on each line."
            )
        self.conll = tagged.layout_of(self.file) if takes_words else None

    def chunks(self) -> Iterator[Sequence[tuple[int, Record]]]:
        """Return the numbered rows in order, in chunks of bounded size."""
        self.file = self.file.anew()
        return constrained_batches(
            self._records(), CHARACTERS_AT_ONCE, ROWS_AT_ONCE, _size, strict=False
        )

    def find_text(self, choices: Choices, numbers: Sequence[str], may_detect: bool) -> list[str]:
        """Return the first choice of columns that is present, or else `numbers` if they hold prose.

        Failing that, and if it `may_detect`, return the only column, or the only one with prose.
        """
        # The empty rows at the top would otherwise fill the sample.
        rows = (row for row in self._records() if not is_empty(row[1]))
        table = Table(self.file, islice(rows, SAMPLE_ROWS))
        names = table.keys
        prose = [key for key in names if holds_prose(key, table.column(key))]
        only = prose if names[1:] else names
        detected = match_keys(prose, [numbers]) or (only if may_detect and len(only) == 1 else [])
        choices = [*choices, detected] if detected else choices
        return table.find(choices, "text", "Name the text's column with --text-keys")

    def _records(self) -> Iterator[tuple[int, Record]]:
        if self.conll:
            return (sentence.as_row() for sentence in tagged.sentences(self.file, self.conll))
        if self.format == "text":
            return ((at, {"text": line.rstrip("\r\n")}) for at, line in self.file.lines())
        return records(self.file, self.format)


def _size(row: tuple[int, Record]) -> int:
    return sum(len(cell) for cell in row[1].values() if isinstance(cell, str | list))
