"""A large file as pieces that can be tokenised apart, and known again by their content.

Finding the pieces must cost little, since every process that helps with a file passes over all of them. So lines are
cut as bytes, where the layout says that a document ends, and Parquet between its row groups. Whatever else is parsed,
and cut between paragraphs.
"""

import hashlib
import io
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from typing import IO, Any

from data_utils.readers.columnar import row_group_sizes
from data_utils.readers.documents import read_paragraphs
from data_utils.readers.doubts import Report
from data_utils.readers.layout import Layout, guess_layout
from data_utils.readers.reading import InputFile, Paragraph

PIECE_BYTES = 1 << 22

_LINE = re.compile(rb"\n")
_BLANK_LINE = re.compile(rb"\n[ \t]*\r?\n")
_TITLE = rb"(?= ?= [^=\r\n][^\r\n]{0,1000} = *\r?\n)"
_ELEMENT = re.compile(rb"</doc>\r?\n")

Read = Callable[
    [list[Report]], Iterable[Paragraph]
]  # by their end, it has added its reports to the list


@dataclass(frozen=True)
class Piece:
    content: str  # a hash of all that decides its text, apart from the settings
    read: Read
    position: int  # about how far into the file on disk it ends


def read_whole(
    file: InputFile,
    reports: list[Report],
    layout: Layout | None = None,
    row_groups: range | None = None,
) -> Iterator[Paragraph]:
    layout = layout or guess_layout(file)
    yield from read_paragraphs(file, layout, row_groups)
    reports.append(
        Report(
            read_as=layout.read_as,
            skipped=file.skipped,
            first_skipped=file.first_skipped,
            doubts=file.doubts,
        )
    )


def pieces_of(file: InputFile, content: str) -> Iterator[Piece]:
    """The same pieces in every process. Text that is appended to a file changes only the last ones."""
    layout = guess_layout(file)
    if layout.kind == "parquet" and (groups := _row_groups(file)):
        for first_row, some in groups:
            read = partial(
                read_whole, file.anew(first_line=first_row), layout=layout, row_groups=some
            )
            yield Piece(_hash(content, some), read, file.position * some.stop // groups[-1][1].stop)
    elif boundary := _boundary(file, layout):
        with file.open_bytes() as stream:
            blocks = _blocks(stream, boundary)
            for line, block, is_whole in blocks:
                if is_whole:
                    read = partial(read_whole, file.anew(io.BytesIO(block), line), layout=layout)
                    yield Piece(_hash(layout, line, block), read, file.position)
                else:
                    yield from _parsed(
                        file.anew(io.BufferedReader(_Stretch(block, blocks)), line), layout, file
                    )
    else:
        yield from _parsed(file, layout, file)


def _row_groups(file: InputFile) -> list[tuple[int, range]]:
    """Runs of row groups, each with its first row's number; none if one group is too much for one process."""
    sizes = row_group_sizes(file)
    total = sum(size for _, size in sizes)
    if not sizes or max(size for _, size in sizes) > max(2 * PIECE_BYTES, total // 8):
        return []
    runs, first, first_row, rows, held = [], 0, 1, 0, 0
    for number, (count, size) in enumerate(sizes, 1):
        rows, held = rows + count, held + size
        if held >= PIECE_BYTES or number == len(sizes):
            runs.append((first_row, range(first, number)))
            first, first_row, held = number, rows + 1, 0
    return runs


def _boundary(file: InputFile, layout: Layout) -> re.Pattern[bytes] | None:
    """What ends a document in the file's bytes, whatever came before."""
    if layout.unit == "row" or not file.encoding.startswith("utf-8"):
        return None
    if layout.kind == "text":
        return {"lines": _LINE, "blocks": _BLANK_LINE, "wrapped": _BLANK_LINE}.get(
            layout.text_layout
        )
    if layout.kind == "wikitext":
        return re.compile((_BLANK_LINE if layout.has_markers else _LINE).pattern + _TITLE)
    if layout.kind == "jsonl":
        lines = (line for _, line in file.anew().lines(checked=False) if not line.isspace())
        return (
            _LINE if next(islice(lines, 1, None), None) else None
        )  # a lone line may hold all the records
    return _ELEMENT if layout.kind == "doc" else None


def _blocks(stream: IO[bytes], boundary: re.Pattern[bytes]) -> Iterator[tuple[int, bytes, bool]]:
    """Each block with its first line's number, and whether it ends where a document does."""
    line, held = 1, b""
    while held := held + stream.read(2 * PIECE_BYTES - len(held)):
        found = boundary.search(held, PIECE_BYTES)
        ends = bool(found) or len(held) < 2 * PIECE_BYTES
        cut = found.end() if found else len(held) - (not ends and held.endswith(b"\r"))
        block, held = held[:cut], held[cut:]
        yield line, block, ends
        line += block.count(b"\n") + (
            block.count(b"\r") - block.count(b"\r\n") if b"\r" in block else 0
        )


class _Stretch(io.RawIOBase):
    """A block and those after it, up to the first that ends a document."""

    def __init__(self, first: bytes, blocks: Iterator[tuple[int, bytes, bool]]) -> None:
        self._block, self._blocks, self._is_last = io.BytesIO(first), blocks, False

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not (count := self._block.readinto(buffer)) and not self._is_last:
            _, block, self._is_last = next(self._blocks, (0, b"", True))
            self._block = io.BytesIO(block)
        return count


def _parsed(file: InputFile, layout: Layout, whole: InputFile) -> Iterator[Piece]:
    """Cut where a document opens or, in a very long one, between any two paragraphs. The last piece has the report."""
    reports: list[Report] = []
    held: list[Paragraph] = []
    size = 0
    for paragraph in chain(read_whole(file, reports, layout), [None]):
        if paragraph is None or size > (PIECE_BYTES if paragraph[0] else PIECE_BYTES * 5 // 4):
            text = "".join(f"{opens:d}{len(text)} {text}" for opens, text in held)
            yield Piece(
                _hash(reports, text.encode()), partial(_replay, held, list(reports)), whole.position
            )
            held, size = [], 0
        if paragraph:
            held.append(paragraph)
            size += len(paragraph[1]) + 64  # about what a paragraph costs to hold, however short


def _replay(
    paragraphs: list[Paragraph], own: list[Report], reports: list[Report]
) -> list[Paragraph]:
    reports += own
    return paragraphs


def _hash(*values: object) -> str:
    digest = hashlib.sha256()
    for value in values:
        digest.update(
            value if isinstance(value, bytes) else f"{value!r}\0".encode(errors="backslashreplace")
        )
    return digest.hexdigest()
