"""The file of rows that `predict` labels. It is read twice: to check it, and to answer it."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from data_utils.readers import tagged
from data_utils.readers.cells import Choices, match_keys
from data_utils.readers.columns import holds_prose
from data_utils.readers.formats import format_of
from data_utils.readers.messages import list_names
from data_utils.readers.reading import DOCUMENT_SUFFIXES, InputFile, ReadSettings, Record
from data_utils.readers.records import is_empty, records
from data_utils.support.errors import UserError

ROWS_AT_ONCE = 4096  # Rows are sorted by length within a chunk, which saves their padding.
CHARACTERS_AT_ONCE = 500_000

Chunk = list[tuple[int, Record]]


class InputTable:
    """Every row and cell of a file, as the user sees them."""

    def __init__(self, path: Path, reading: ReadSettings, takes_words: bool = False) -> None:
        if not path.is_file():
            raise UserError(f"there is no file '{path}'.")
        self.file = InputFile(path, reading)
        self.file.verbatim = True
        self.format = format_of(self.file)
        if self.format in ("doc", "wikitext", *DOCUMENT_SUFFIXES.values()):
            raise UserError(
                f"{path} is a document ({self.format}), and has no rows. Give a table, or a text "
                "file with a row on each line."
            )
        self.conll = tagged.layout_of(self.file) if takes_words else None
        self.file.verbatim = not self.conll

    def chunks(self) -> Iterator[Chunk]:
        """Yield the numbered rows in order, in chunks of bounded size."""
        self.file = self.file.anew()
        chunk: Chunk = []
        characters = 0
        for line, record in self._records():
            chunk.append((line, record))
            characters += sum(len(cell) for cell in record.values() if isinstance(cell, str | list))
            if len(chunk) == ROWS_AT_ONCE or characters > CHARACTERS_AT_ONCE:
                yield chunk
                chunk, characters = [], 0
        if chunk:
            yield chunk

    def find_text(self, choices: Choices, numbers: Sequence[str], may_detect: bool) -> list[str]:
        """Return the first choice of columns that is present, or else `numbers` if they hold prose.

        Failing that, and if it `may_detect`, return the only column, or the only one with prose.
        """
        filled = ([row for _, row in chunk if not is_empty(row)] for chunk in self.chunks())
        sample = next(filter(None, filled), [])
        if not sample:
            raise UserError(f"{self.file.path} holds no rows.")
        names = list(dict.fromkeys(key for row in sample for key in row))
        prose = [key for key in names if holds_prose(key, [row.get(key) for row in sample])]
        detected = prose if names[1:] else names
        keys = match_keys(names, choices) or match_keys(prose, [numbers])
        if not keys and not (may_detect and len(detected) == 1):
            wanted = " with ".join(map(repr, choices[0]))
            notes = "".join(f"; {note}" for note in self.file.notes)
            raise UserError(
                f"{self.file.path} has no column {wanted}. Its columns are: {list_names(names)}"
                f"{notes}. Name the text's with --text-keys."
            )
        return keys or detected

    def _records(self) -> Iterator[tuple[int, Record]]:
        if self.conll:
            sentences = tagged.sentences(self.file, self.conll)
            return ((row.lines[0], {"tokens": row.words, "tags": row.tags}) for row in sentences)
        if self.format == "text":
            return ((at, {"text": line.rstrip("\r\n")}) for at, line in self.file.lines())
        return records(self.file, self.format)
