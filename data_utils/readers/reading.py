"""Open a user's file as bytes or as lines of text, and report its bad records."""

import codecs
import copy
import io
import json
import logging
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import IO, Any, Literal

from pydantic import field_validator
from xopen import xopen

from data_utils.support.errors import UserError
from data_utils.support.options import Section, setting

log = logging.getLogger(__name__)

MAX_RECORD_CHARS = 64_000_000
HEAD_SIZE = 1 << 18  # Guesses about a file are made from this much of it.
COMPRESSED_SUFFIXES = (".gz", ".bz2", ".xz", ".zst", ".zstd")
SET_ENCODING = (
    "Set encoding if the file is in another, such as cp1252 (Western European), cp1250 (Central "
    "European), cp1251 (Cyrillic), gb18030 (Chinese), cp932 (Japanese) or cp949 (Korean)"
)

DataFormat = Literal[
    "auto",
    "text",
    "doc",
    "wikitext",
    "jsonl",
    "json",
    "csv",
    "conll",
    "parquet",
    "arrow",
    "xlsx",
    "fasttext",
    "pdf",
    "docx",
    "html",
    "markdown",
    "email",
]
TextLayout = Literal["auto", "blocks", "wrapped", "lines", "file", "book"]
Paragraph = tuple[bool, str]  # Whether it opens a document, and its text.
Record = dict[str, Any]

DOCUMENT_SUFFIXES: dict[str, DataFormat] = {
    ".pdf": "pdf",
    ".docx": "docx",
    ".html": "html",
    ".htm": "html",
    ".xhtml": "html",
    ".md": "markdown",
    ".markdown": "markdown",
    ".eml": "email",
    ".mbox": "email",
    ".mbx": "email",
}

# An undecodable byte becomes a lone surrogate. No real text holds one, so its line can be named.
codecs.register_error("mark", lambda error: ("\udcff", error.end))


class ReadSettings(Section):
    """How files are read. By default each is detected from the file, and `prepare` prints it."""

    data_format: DataFormat = setting(
        "auto",
        "what the files are: text, doc (WikiExtractor), wikitext, jsonl, json, csv (or TSV), "
        "xlsx, conll, fasttext, parquet, arrow, pdf, docx, html, markdown or email",
    )
    text_layout: TextLayout = setting(
        "auto",
        "how plain text is cut. blocks: a blank line ends a document; wrapped: the same, with "
        "hard-wrapped lines; lines: a document per line; file: a document per file; book: the "
        "same, with hard-wrapped lines",
    )
    text_key: str | None = setting(
        None,
        "the field or column that holds the text, as in body, sections.text or title,body; "
        "detected if unambiguous",
    )
    delim: str | None = setting(
        None, "the separator of a CSV or TSV file, such as ';' or tab; detected by default"
    )
    sheet: str | None = setting(None, "the sheet to read, if a workbook has data on several")
    presplit_sentences: bool = setting(
        False, "take each line as one sentence, and look for no others"
    )
    encoding: str | None = setting(
        None, "the encoding, such as cp1252, of files that are not UTF-8 and have no BOM"
    )
    skip_bad_records: bool = setting(
        False, "skip and count the lines, records or documents that cannot be read, and do not stop"
    )

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, name: str | None) -> str | None:
        try:
            "".encode(name or "utf-8")  # This refuses codecs that are not for text, too.
        except (LookupError, ValueError):
            raise ValueError("should name a text encoding, such as cp1252 or gb18030") from None
        return name and codecs.lookup(name).name

    @field_validator("delim")
    @classmethod
    def _one_character(cls, delim: str | None) -> str | None:
        delim = "\t" if delim in ("tab", "\\t") else delim
        if delim is not None and (len(delim) != 1 or delim in '"\r\n'):
            raise ValueError("should be one character, such as ';', or the word tab")
        return delim


class InputFile:
    """One of the user's files. It can be opened again and again, and it counts what was skipped.

    Args:
        piece: A part of the content, which begins on `first_line`. Only that is read, and once.
        verbatim: Keep the cells' leading spaces and carriage returns, and all of a table's columns.
        extracted: Where the cache keeps the paragraphs of a PDF or the like.
    """

    def __init__(
        self,
        path: Path,
        reading: ReadSettings,
        piece: IO[bytes] | None = None,
        first_line: int = 1,
        verbatim: bool = False,
        extracted: Path | None = None,
    ) -> None:
        self.path = path
        self.suffix = suffix_of(path)
        self.reading = reading
        self.piece = piece
        self.first_line = first_line
        self.verbatim = verbatim
        self.extracted = extracted
        self.skipped = 0
        self.first_skipped = ""
        self.header: dict[str, str] = {}  # A table's header cells, by column name.
        self.schema: Any = None  # Of a Parquet or Arrow file, once its reading has begun.
        self.notes: list[str] = []  # What was left out besides rows, such as a title or a sheet.
        self._raw: IO[bytes] | None = None

    def anew(self, piece: IO[bytes] | None = None, first_line: int = 1) -> "InputFile":
        """Return the same file, or a piece of it, with its counts reset and its encoding kept."""
        twin = copy.copy(self)
        InputFile.__init__(twin, self.path, self.reading, piece, first_line, self.verbatim)
        return twin

    @property
    def position(self) -> int:
        """How many bytes of the file on disk the latest reader has passed."""
        return self._raw.tell() if self._raw and not self._raw.closed else self.path.stat().st_size

    @contextmanager
    def open_bytes(self) -> Iterator[IO[bytes]]:
        """Open the content, and decompress it if its first bytes say that it is compressed."""
        if self.piece:
            yield self.piece
            return
        # Opened by its number, it has no name, which xopen would trust over its content.
        with self.path.open("rb") as named, os.fdopen(named.fileno(), "rb", closefd=False) as raw:
            self._raw = raw
            # pzstd begins with a frame that xopen does not know.
            packing = "zst" if raw.peek(4).startswith(b"P*M\x18") else None
            stream = xopen(raw, "rb", threads=0, format=packing)
            try:
                yield stream
            except Exception as error:  # Each library that xopen may choose has its own classes.
                if stream is raw or isinstance(error, UserError) or getattr(error, "errno", None):
                    raise
                raise UserError(
                    f"{self.path} is cut off or damaged ({error}). Fetch or compress it again."
                ) from None

    @contextmanager
    def open_seekable(self) -> Iterator[IO[bytes]]:
        """Open the content for random access. If compressed, it is unpacked to a temporary file."""
        with self.open_bytes() as stream:
            if stream is self._raw:
                yield stream
            else:
                with tempfile.TemporaryFile() as unpacked:
                    shutil.copyfileobj(stream, unpacked)
                    unpacked.seek(0)
                    yield unpacked

    @contextmanager
    def open_text(self, newline: str | None = None) -> Iterator[IO[str]]:
        """Open the file as text. `newline` is `open`'s. Check what is read with `decodable`."""
        encoding = self.encoding
        with self.open_bytes() as stream:
            yield io.TextIOWrapper(stream, encoding=encoding, errors="mark", newline=newline)

    @cached_property
    def head_bytes(self) -> bytes:
        with self.open_bytes() as stream:
            return stream.read(HEAD_SIZE)

    @cached_property
    def head(self) -> str:
        """The beginning of the text, to make guesses from."""
        with self.open_text() as text:
            return text.read(HEAD_SIZE).lstrip("\ufeff").replace("\udcff", "\ufffd")

    @cached_property
    def encoding(self) -> str:
        """The encoding of the byte-order mark, or else UTF-8, or else the `encoding` setting.

        No other is guessed: Czech, Turkish and Mac Roman text all pass for cp1252.
        """
        head = self.head_bytes
        marked = json.detect_encoding(head)
        if marked in ("utf-8-sig", "utf-16", "utf-32"):
            return marked
        chosen = self.reading.encoding or "utf-8"
        if chosen.startswith(("utf-16", "utf-32")):
            ordered = chosen if chosen.endswith(("le", "be")) else f"{chosen}-le"
            return ordered if b"\0" in head else "utf-8"
        if head.count(0) > len(head) // 100:
            raise UserError(
                f"{self.path} is not text: it holds NUL bytes. Leave it out or, if it is UTF-16 "
                "with no byte-order mark, set encoding: utf-16-le (or utf-16-be)."
            )
        # Other encodings seldom spell valid UTF-8, so one folder can hold files of both kinds.
        text = head.decode(errors="replace")
        beyond_ascii = len(text) - len(text.encode("ascii", "ignore"))
        return "utf-8" if beyond_ascii > 3 * text.count("\ufffd") else chosen

    def lines(self, *, checked: bool = True, part_chars: int = 0) -> Iterator[tuple[int, str]]:
        """Yield numbered lines with their endings. Unless `checked`, call `decodable` on them.

        With `part_chars`, a line of any length is read, in parts of that size.
        """
        number = self.first_line
        with self.open_text("" if self.verbatim else None) as text:
            while line := text.readline(part_chars or MAX_RECORD_CHARS + 1):
                self.check_length(len(line), number)
                if not checked or self.decodable(line, number):
                    # Joining files leaves byte-order marks inside, and DOS ends a file with ^Z.
                    yield number, line.lstrip("\ufeff").rstrip("\x1a")
                number += line[-1] in "\r\n"

    def decodable(self, text: str, line: int) -> bool:
        """Return whether all of `text`, which starts on `line`, was decoded. Else report it."""
        if "\udcff" not in text:
            return True
        before = text.partition("\udcff")[0]
        shown = before[-30:].rpartition("\n")[2]
        cause = f"a byte after {shown!r} is not valid {self.encoding.upper()}"
        self.bad_record(line + before.count("\n"), cause, self.encoding_advice)
        return False

    @property
    def encoding_advice(self) -> str:
        if self.reading.encoding in (None, self.encoding):
            return SET_ENCODING
        return f"The file begins as {self.encoding.upper()}, whatever is set. Fix the line"

    def bad_record(self, line: int, cause: str, fix: str = "Fix it", *, unit: str = "line") -> None:
        """Stop at a record that cannot be read or, if the user chose so, count it."""
        problem = f"{unit} {line}: {cause}."
        if not self.reading.skip_bad_records:
            raise UserError(
                f"{self.path}, {problem} {fix}, or set skip_bad_records to leave out what cannot "
                "be read."
            )
        self.skipped += 1
        self.first_skipped = self.first_skipped or problem

    def ragged_row(self, line: int, cause: str) -> None:
        """Report a row that has too few or too many fields."""
        self.bad_record(line, cause, "Quote fields that hold the separator, or set delim")

    def bad_document(self, problem: str) -> None:
        """Like `bad_record`, for a document or a part of one. `problem` follows the file's path."""
        if not self.reading.skip_bad_records:
            raise UserError(f"{self.path}{problem} Or set skip_bad_records to leave it out.")
        self.skipped += 1
        self.first_skipped = self.first_skipped or f"which {problem.lstrip(', ')}"

    def warn_of_skipped(self) -> None:
        if self.skipped:
            message = "Skipped %d bad record(s). The first: %s, %s"
            log.warning(message, self.skipped, self.path, self.first_skipped)

    def check_length(self, length: int, line: int, unit: str = "line") -> None:
        if length > MAX_RECORD_CHARS:
            raise UserError(
                f"{self.path}, {unit} {line}: the record is longer than the limit of "
                f"{MAX_RECORD_CHARS:,} characters. Split it, or give it as plain text."
            )


def suffix_of(path: Path) -> str:
    """Return a file's suffix in lower case, ignoring that of a compressor."""
    name = Path(path.name.lower())
    return Path(name.stem).suffix if name.suffix in COMPRESSED_SUFFIXES else name.suffix
