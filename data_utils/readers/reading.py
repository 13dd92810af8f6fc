"""Finding a corpus's files and opening them as text: compression, encodings, line numbers and bad records."""

import codecs
import copy
import glob
import io
import logging
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import IO, Any, Literal, TextIO

from pydantic import field_validator

from data_utils.support.errors import UserError
from data_utils.support.options import Section, setting

log = logging.getLogger(__name__)

MAX_RECORD_CHARS = 64_000_000
HEAD_SIZE = 1 << 18  # guesses about a file are made from this much of it
FRAGMENT_CHARS = 1 << 14

DataFormat = Literal[
    "auto", "text", "doc", "wikitext", "jsonl", "json", "csv", "conll", "parquet", "arrow"
]
TextLayout = Literal["auto", "blocks", "wrapped", "lines", "file", "book"]
Paragraph = tuple[bool, str]  # whether it opens a document, and its text
Record = dict[str, Any]

COMPRESSED_SUFFIXES = (".gz", ".bz2", ".xz", ".zst", ".zstd")
# Unaided, xopen trusts a name over the content, takes prose that begins "BZh" for bzip2, and misses pzstd's files.
COMPRESSED = re.compile(
    rb"(?P<gz>\x1f\x8b)|(?P<bz2>BZh[1-9](1AY&SY|\x17rE8P))|(?P<xz>\xfd7zXZ\0)|(?P<zst>\x28\xb5\x2f\xfd|[P-_]\*M\x18)"
)
BYTE_ORDER_MARKS = {  # UTF-32's first, since one of them begins like UTF-16's
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
NOT_CORPUS = re.compile(
    r"\..*|__MACOSX|_SUCCESS|Thumbs\.db|desktop\.ini|(README|LICEN[CS]E)(\.md|\.txt|\.rst)?"
)

# Undecodable bytes become a lone surrogate, which no real text holds, so that the reader can name their line.
codecs.register_error("mark", lambda error: ("\udcff", error.end))


class ReadSettings(Section):
    """How files are read. Every default is a guess from the file, which `prepare` prints."""

    data_format: DataFormat = setting(
        "auto",
        "what the files are: text, doc (WikiExtractor), wikitext, jsonl, json, csv (or TSV), conll, parquet or arrow",
    )
    text_layout: TextLayout = setting(
        "auto",
        "how plain text is cut. blocks: a blank line ends a document; wrapped: the same, with hard-wrapped lines; "
        "lines: a document per line; file: a document per file; book: the same, with hard-wrapped lines",
    )
    text_key: str | None = setting(
        None,
        "the field or column that holds the text, as in body, sections.text or title,body; found when plain",
    )
    delim: str | None = setting(
        None, "the separator of a CSV or TSV file, such as ';' or tab; found by itself"
    )
    presplit_sentences: bool = setting(
        False, "take each line as one sentence, and look for no others"
    )
    encoding: str | None = setting(
        None, "the encoding, such as cp1252, of files that are not UTF-8 and have no BOM"
    )
    skip_bad_records: bool = setting(
        False, "skip and count the lines or records that cannot be read, and do not stop"
    )

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, name: str | None) -> str | None:
        try:
            return name and "".encode(name).decode(name) + codecs.lookup(name).name
        except (LookupError, ValueError):
            raise ValueError(
                "should name a text encoding, such as latin-1, cp1252, gb18030 or utf-16-le"
            ) from None

    @field_validator("delim")
    @classmethod
    def _one_character(cls, delim: str | None) -> str | None:
        delim = "\t" if delim in ("tab", "\\t") else delim
        if delim is not None and (len(delim) != 1 or delim in '"\r\n'):
            raise ValueError("should be one character, such as ';', or the word tab")
        return delim


class InputFile:
    """One of the user's files. It can be opened again and again, and it counts what was skipped in it."""

    def __init__(self, path: Path, reading: ReadSettings) -> None:
        self.path = path
        self.reading = reading
        self.notes: list[str] = []  # what readers took it to be
        self.doubts: dict[str, str] = {}  # as in a `Report`
        self.skipped = 0
        self.first_skipped = ""
        self.first_line = 1  # or row
        self.chars = 0  # of the lines that were read
        self._raw: IO[bytes] | None = None
        self._piece: IO[bytes] | None = None

    def anew(self, piece: IO[bytes] | None = None, first_line: int = 1) -> "InputFile":
        """The same file with nothing noted or counted. Given a `piece` of its content, it reads only that, once."""
        twin = copy.copy(self)  # which keeps the head and the encoding
        InputFile.__init__(twin, self.path, self.reading)
        twin._piece, twin.first_line = piece, first_line
        return twin

    @property
    def is_piece(self) -> bool:
        return self._piece is not None

    @property
    def suffix(self) -> str:
        """The ending of the name, in lower case and without a compressor's."""
        name = Path(self.path.name.lower())
        return Path(name.stem).suffix if name.suffix in COMPRESSED_SUFFIXES else name.suffix

    @property
    def position(self) -> int:
        """How many bytes of the file on disk the latest reader has passed."""
        return self._raw.tell() if self._raw and not self._raw.closed else self.path.stat().st_size

    def open_raw(self) -> io.BufferedReader:
        try:
            return self.path.open("rb")
        except OSError as error:
            raise UserError(f"cannot read {self.path}: {error.strerror}.") from None

    @contextmanager
    def open_bytes(self) -> Iterator[IO[bytes]]:
        """The content, decompressed if its first bytes say so."""
        if self._piece:
            yield self._piece
            return
        with self.open_raw() as raw:
            self._raw = raw
            packing = COMPRESSED.match(raw.peek(10))
            yield io.BufferedReader(_Unpacked(raw, packing.lastgroup), 1 << 16) if packing else raw

    @contextmanager
    def open_text(self) -> Iterator[TextIO]:
        """The text, with every line ending as \\n. Pass what is read through `decodable`."""
        encoding = self.encoding
        with self.open_bytes() as stream:
            yield io.TextIOWrapper(stream, encoding=encoding, errors="mark")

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
        head, chosen = self.head_bytes, self.reading.encoding
        for mark, encoding in BYTE_ORDER_MARKS.items():
            if head.startswith(mark):
                return encoding
        if chosen and chosen.startswith(("utf-16", "utf-32")):
            return (
                (chosen if chosen.endswith("e") else f"{chosen}-le") if b"\0" in head else "utf-8"
            )
        if head.count(0) > len(head) // 100:
            raise UserError(
                f"{self.path} is not text: it holds NUL bytes. Leave it out or, if it is UTF-16 with no byte-order "
                "mark, set encoding: utf-16-le (or utf-16-be)."
            )
        # Other encodings seldom spell valid UTF-8, so the setting need not garble UTF-8 files in the same folder.
        return chosen if chosen and not _mostly_utf8(head) else "utf-8"

    def lines(self, *, checked: bool = True) -> Iterator[tuple[int, str]]:
        """Numbered lines, with their endings. Unless `checked`, the caller must pass them through `decodable`."""
        with self.open_text() as text:
            for number, line in enumerate(
                iter(partial(text.readline, MAX_RECORD_CHARS + 1), ""), self.first_line
            ):
                if len(line) > MAX_RECORD_CHARS:
                    raise self.too_long(number)
                self.chars += len(line)
                if not checked or self.decodable(line, number):
                    yield (
                        number,
                        line.lstrip("\ufeff").rstrip("\x1a"),
                    )  # left by joining files, and by DOS

    def fragments(self) -> Iterator[str]:
        """Lines of any length, in parts of bounded size: a line's last part alone ends with \\n."""
        number = self.first_line
        with self.open_text() as text:
            while fragment := text.readline(FRAGMENT_CHARS):
                self.chars += len(fragment)
                if self.decodable(fragment, number):
                    yield fragment.lstrip("\ufeff").rstrip("\x1a")
                number += fragment.endswith("\n")

    def decodable(self, text: str, line: int) -> bool:
        """Whether `text`, which begins on `line`, was decoded whole. If not, it is a bad record."""
        if (at := first_surrogate(text)) is None:
            return True
        line += text.count("\n", 0, at)
        before = text[max(at - 30, 0) : at].rpartition("\n")[2]
        cause = f"a byte {f'after {before!r}' if before else 'at its start'} is not valid {self.encoding.upper()}"
        mend = "Set encoding (such as latin-1 or cp1252) if the whole file is in another one"
        if self.reading.encoding not in (None, self.encoding):
            mend = f"The file begins as {self.encoding.upper()}, so the encoding setting does not apply. Mend the line"
        self.bad_record(line, cause, mend)
        return False

    def bad_record(
        self, line: int, cause: str, mend: str = "Mend it", *, unit: str = "line"
    ) -> None:
        """Stop at a record that cannot be read or, if the user chose so, count it."""
        problem = f"{unit} {line}: {cause}."
        if not self.reading.skip_bad_records:
            raise UserError(
                f"{self.path}, {problem} {mend}, or set skip_bad_records to leave out what cannot be read."
            )
        self.skipped += 1
        self.first_skipped = self.first_skipped or problem

    def warn_of_skipped(self) -> None:
        if self.skipped:
            log.warning(
                "Skipped %d bad record(s). The first: %s, %s",
                self.skipped,
                self.path,
                self.first_skipped,
            )
        for doubt in self.doubts.values():
            log.warning("%s %s", self.path, doubt)

    def too_long(self, line: int, unit: str = "line") -> UserError:
        return UserError(
            f"{self.path}, {unit} {line}: the record is longer than the limit of {MAX_RECORD_CHARS:,} characters. "
            "Split it, or give it as plain text, which has no limit."
        )


def read_lines(path: Path, reading: ReadSettings) -> Iterator[tuple[int, str]]:
    """The numbered lines of a file in any compression and encoding, without their endings."""
    file = InputFile(path, reading)
    for number, line in file.lines():
        yield number, line.removesuffix("\n")
    file.warn_of_skipped()


def first_surrogate(text: str) -> int | None:
    try:
        if not text.isascii():
            text.encode()  # many times faster than a search
    except UnicodeEncodeError as error:
        return error.start
    return None


def find_files(name: str) -> list[Path]:
    """The files that a path or a glob stands for, in an order that is the same on every machine."""
    if (
        sys.getfilesystemencoding() == "ascii"
    ):  # under LC_ALL=C, a name from a config still means its UTF-8 bytes
        name = os.fsdecode(name.encode(errors="surrogateescape"))
    path = Path(name).expanduser()
    matches = [path] if path.exists() else map(Path, sorted(glob.glob(str(path), recursive=True)))  # noqa: PTH207
    files = [file for match in matches for file in _files_in(match)]
    if not files:
        raise UserError(
            f"the folder '{name}' holds no files."
            if path.exists()
            else f"no file matches '{name}'."
        )
    return list(dict.fromkeys(files))


def _files_in(path: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    if path.is_file():
        yield path
    elif not path.is_dir():
        raise UserError(
            f"{path} is a pipe, a device or a broken link. A corpus is read twice, so save it as a file."
        )
    elif (path / "dataset_dict.json").is_file():
        splits = sorted(split for split in path.iterdir() if split.is_dir())
        if len(splits) != 1:
            raise UserError(
                f"{path} holds several splits. Give one of them: {', '.join(map(str, splits))}."
            )
        yield from _files_in(splits[0])
    elif (path / "state.json").is_file() and (
        path / "dataset_info.json"
    ).is_file():  # saved by `datasets`
        yield from sorted(
            file for file in path.glob("*.arrow") if not file.name.startswith("cache-")
        )
    elif (real := path.resolve()) not in above:  # a link may lead back up
        for name in sorted(os.listdir(path), key=os.fsencode):  # noqa: PTH208
            if not NOT_CORPUS.fullmatch(name):
                yield from _files_in(path / name, (*above, real))


def _mostly_utf8(head: bytes) -> bool:
    text = codecs.getincrementaldecoder("utf-8")("mark").decode(head)
    invalid = text.count("\udcff")
    valid = len(text) - len(text.encode("ascii", "ignore")) - invalid
    return valid > 2 * invalid


class _Unpacked(io.RawIOBase):
    def __init__(self, raw: IO[bytes], packing: str | None) -> None:
        from xopen import xopen

        self._name, self._stream = raw.name, xopen(raw, "rb", threads=0, format=packing)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            return self._stream.readinto(buffer)  # type: ignore[attr-defined]
        except Exception as error:  # each library that xopen may choose has classes of its own
            if getattr(error, "errno", None):
                raise
            raise UserError(
                f"{self._name} is cut off or damaged ({error}). Fetch or compress it again."
            ) from None
