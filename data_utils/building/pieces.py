"""Cut a large file into pieces that are tokenised separately, and cached by their content.

Finding the pieces must cost little, since every process that helps with a file passes over all of
them. So lines are cut as bytes, where the layout says that a document ends, and Parquet between its
row groups. Anything else is parsed, and cut between paragraphs.
"""

import hashlib
import io
import re
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import islice
from typing import IO, Any

from data_utils.readers.columnar import row_group_sizes
from data_utils.readers.documents import Layout, guess_layout
from data_utils.readers.reading import InputFile, Paragraph
from data_utils.readers.reports import Report, read_reported

PIECE_BYTES = 1 << 22
PARAGRAPH_BYTES = 64  # About what a paragraph costs to hold, however short it is.

LINE = rb"\n"
BLANK_LINE = rb"\n[ \t]*\r?\n"
TITLE = rb"(?= ?= [^=\r\n][^\r\n]{0,1000} = *\r?\n)"
TEXT_BOUNDARIES = {"lines": LINE, "blocks": BLANK_LINE, "wrapped": BLANK_LINE}

# It gives the paragraphs, and by their end it has added its reports to the list.
Read = Callable[[list[Report]], Iterable[Paragraph]]
# A hash of all that decides the text apart from the settings, and the way to read it.
Piece = tuple[str, Read]
Blocks = Iterator[tuple[int, bytes, bool]]


def pieces_of(file: InputFile, content: str) -> Iterator[Piece]:
    """Yield the same pieces in every process. Appending text changes only the last ones."""
    layout = guess_layout(file)
    groups = _row_groups(file) if layout.kind == "parquet" else []
    boundary = _boundary(file, layout)
    for first_row, some in groups:
        piece = file.anew(first_line=first_row)
        yield _hash(content, some), partial(read_reported, piece, layout=layout, row_groups=some)
    if boundary:
        with file.open_bytes() as stream:
            blocks = _blocks(stream, re.compile(boundary))
            for line, block, ends_document in blocks:
                if ends_document:
                    piece = file.anew(io.BytesIO(block), line)
                    yield _hash(layout, line, block), partial(read_reported, piece, layout=layout)
                else:
                    rest = io.BufferedReader(_UpToBoundary(block, blocks))
                    yield from _parsed(file.anew(rest, line), layout)
    elif not groups:
        yield from _parsed(file, layout)


def _row_groups(file: InputFile) -> list[tuple[int, range]]:
    """Return runs of row groups with their first row numbers, or [] if a group is too large."""
    sizes = row_group_sizes(file)
    total = sum(size for _, size in sizes)
    if any(size > max(2 * PIECE_BYTES, total // 8) for _, size in sizes):
        return []
    runs: list[tuple[int, range]] = []
    first, first_row, rows, held = 0, 1, 0, 0
    for number, (count, size) in enumerate(sizes, 1):
        rows += count
        held += size
        if held >= PIECE_BYTES or number == len(sizes):
            runs.append((first_row, range(first, number)))
            first, first_row, held = number, rows + 1, 0
    return runs


def _boundary(file: InputFile, layout: Layout) -> bytes | None:
    """Return a pattern that marks the end of a document anywhere in the file's bytes."""
    boundary = {
        "text": TEXT_BOUNDARIES.get(layout.text_layout),
        "wikitext": (BLANK_LINE if layout.has_markers else LINE) + TITLE,
        "doc": rb"</doc>\r?\n",
        "jsonl": LINE,
        "fasttext": LINE,
    }.get(layout.kind)
    if layout.kind == "jsonl":
        lines = (line for _, line in file.lines(checked=False) if not line.isspace())
        if len(list(islice(lines, 2))) < 2:
            return None  # A lone line may hold all the records.
    return boundary if boundary and file.encoding.startswith("utf-8") else None


def _blocks(stream: IO[bytes], boundary: re.Pattern[bytes]) -> Blocks:
    """Yield each block with its first line's number, and whether it ends a document."""
    line = 1
    held = stream.read(2 * PIECE_BYTES)
    while held:
        found = boundary.search(held, PIECE_BYTES)
        ends = bool(found) or len(held) < 2 * PIECE_BYTES
        # A cut between \r and \n would count that line twice.
        cut = found.end() if found else len(held if ends else held.removesuffix(b"\r"))
        block = held[:cut]
        yield line, block, ends
        lone_returns = block.count(b"\r") - block.count(b"\r\n") if b"\r" in block else 0
        line += block.count(b"\n") + lone_returns
        held = held[cut:] + stream.read(2 * PIECE_BYTES - len(held) + cut)


class _UpToBoundary(io.RawIOBase):
    """A block and those after it, up to the first that ends a document, as one stream."""

    def __init__(self, first: bytes, blocks: Blocks) -> None:
        self._block, self._blocks, self._is_last = io.BytesIO(first), blocks, False

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        count = self._block.readinto(buffer)
        if count or self._is_last:
            return count
        _, block, self._is_last = next(self._blocks, (0, b"", True))
        self._block = io.BytesIO(block)
        return self.readinto(buffer)


def _parsed(file: InputFile, layout: Layout) -> Iterator[Piece]:
    """Cut pieces between documents, or anywhere in a long one. The last has the report."""
    reports: list[Report] = []
    held: list[Paragraph] = []
    size = 0
    for opens, text in read_reported(file, reports, layout):
        if size > (PIECE_BYTES if opens else PIECE_BYTES * 5 // 4):
            yield _held_piece(held, [])
            held, size = [], 0
        held.append((opens, text))
        size += len(text) + PARAGRAPH_BYTES
    yield _held_piece(held, reports)


def _held_piece(paragraphs: list[Paragraph], own_reports: list[Report]) -> Piece:
    def read(reports: list[Report]) -> list[Paragraph]:
        reports += own_reports
        return paragraphs

    text = "".join(f"{opens:d}{len(text)} {text}" for opens, text in paragraphs)
    return _hash(own_reports, text.encode()), read


def _hash(*values: object) -> str:
    encoded = (value if isinstance(value, bytes) else ascii(value).encode() for value in values)
    return hashlib.sha256(b"\0".join(encoded)).hexdigest()
