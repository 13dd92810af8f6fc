"""All that is guessed about a file. It is guessed once, from the beginning, so that every piece is read alike."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import islice, pairwise
from typing import TypeVar

from data_utils.readers import tagged
from data_utils.readers.columnar import read_columnar
from data_utils.readers.fields import TextFields, find_text
from data_utils.readers.formats import WIKITEXT_TITLE, doc_elements, format_of
from data_utils.readers.reading import HEAD_SIZE, DataFormat, InputFile, TextLayout
from data_utils.readers.sentences import split_sentences
from data_utils.readers.tables import prose_in, records
from data_utils.support.errors import UserError

T = TypeVar("T")

FORMAT_NAMES = {
    "text": "plain text",
    "doc": "WikiExtractor <doc> elements",
    "wikitext": "WikiText, an article per ' = Title = '",
    "jsonl": "JSON Lines",
    "json": "JSON",
    "csv": "a table",
    "parquet": "Parquet",
    "arrow": "Arrow",
}
LAYOUT_NAMES = {
    "blocks": "a blank line ends a document",
    "wrapped": "hard-wrapped, a blank line ends a document",
    "lines": "a document per line",
    "file": "a document per file",
    "book": "hard-wrapped, a document per file",
}
SAMPLE_RECORDS, SAMPLE_CHARS, SAMPLE_LINES = 32, 1 << 24, 2000
BLANK_LINE_SEARCH_CHARS = 1 << 26
_BLANK_LINE_BEFORE_TEXT = re.compile(r"\n[^\S\n]*\n[^\S\n]*[^\s\x1a]")
_BLANK_LINE_BEFORE_HEADING = re.compile(r"\n[^\S\n]*\n ?= [^\n]* = *\n")
_SENTENCE_END = re.compile(r"""[.!?。！？।؟]["'”’)\]]*$""")
_MAY_HOLD_TAG = re.compile(r'[\t ,;|"][BIESLUO](?![^\W_])', re.IGNORECASE)
_CHECKSUM = re.compile(
    r"\\?[0-9a-f]{32,128}( [ *]?\S.{0,250})?|(SHA|MD|BLAKE)[\w-]+ ?\(.+\) ?= [0-9a-f]+",
    re.IGNORECASE,
)
_CHECKSUM_FILE = re.compile(r"sha\d|md5|sums?\b|hash|digest|manifest", re.IGNORECASE)


@dataclass(frozen=True)
class Layout:
    kind: DataFormat | None  # None for a file that holds no text
    text_layout: TextLayout = "file"  # of the file if it is plain text, and else of each document
    fields: TextFields | None = None
    columns: tagged.Columns | None = None
    has_markers: bool = (
        False  # documents are told by -DOCSTART- in CoNLL, and by a blank line above in WikiText
    )
    read_as: str = ""
    doubts: dict[str, str] = field(default_factory=dict)

    @property
    def unit(self) -> str:
        return "row" if self.kind in ("parquet", "arrow") else "line"


def guess_layout(file: InputFile) -> Layout:
    kind, probe = format_of(file), file.anew()
    layout = _other_than_text(probe, kind) if kind in ("text", "csv", "conll") else None
    if not layout:
        probe.notes.append(FORMAT_NAMES[kind])
        layout = {"text": _plain, "wikitext": _wikitext, "doc": _elements}.get(kind, _records)(
            probe, kind
        )
    if (
        layout.unit == "line"
        and file.suffix in (".parquet", ".arrow")
        and file.reading.data_format == "auto"
    ):
        probe.doubts["name"] = (
            f"is text in spite of its name, and begins {file.head!r:.50}. Was it fetched whole?"
        )
    if layout.unit == "line" and not file.encoding.startswith("utf-8"):
        probe.notes.append(f"in {file.encoding}")
    return replace(layout, read_as=", ".join(probe.notes), doubts=probe.doubts)


def _other_than_text(file: InputFile, kind: DataFormat) -> Layout | None:
    if file.reading.data_format not in ("auto", "conll"):
        return None
    lines = [line for line in map(str.strip, file.head.split("\n", 200)[:200]) if line]
    # Text can have a hash for its id, so a list of checksums must be named as one or list single words.
    is_list = _CHECKSUM_FILE.search(file.path.name) or all(len(line.split()) < 3 for line in lines)
    if lines and is_list and all(map(_CHECKSUM.fullmatch, lines)):
        file.notes.append("checksums, left out")
        file.doubts["checksums"] = "is a list of checksums, and is left out."
        return Layout(None)
    if kind == "conll" or 3 * sum(bool(_MAY_HOLD_TAG.search(line[:300])) for line in lines) > len(
        lines
    ):
        as_text = InputFile(file.path, file.reading.model_copy(update={"data_format": "text"}))
        if isinstance(columns := tagged.layout_of(as_text), tagged.Columns):
            has_markers = tagged.DOCUMENT_START in file.head
            document = tagged.DOCUMENT_START if has_markers else "sentence"
            file.notes.append(
                f"CoNLL, words from column {columns.words + 1}, a document per {document}"
            )
            if kind != "conll":
                file.doubts["tags"] = (
                    "holds tagged words. Only the words are read (data_format: conll says so too)."
                )
            return Layout("conll", columns=columns, has_markers=has_markers)
    if kind == "conll":
        raise UserError(
            f"{file.path} has no column of tags such as O and B-LOC. Set another data_format."
        )
    return None


def _plain(file: InputFile, kind: DataFormat) -> Layout:
    layout = (
        _guess_text_layout(file) if file.reading.text_layout == "auto" else file.reading.text_layout
    )
    file.notes.append(f"{LAYOUT_NAMES[layout]} (text_layout: {layout})")
    return Layout(kind, layout)


def _wikitext(file: InputFile, kind: DataFormat) -> Layout:
    """A formula can look like a title. Where headings have a blank line above them, that tells the two apart."""
    text = file.head.lstrip()
    has_markers = bool(_BLANK_LINE_BEFORE_HEADING.search(text))
    if not has_markers and any(map(WIKITEXT_TITLE.match, text.splitlines(keepends=True)[1:])):
        file.notes.append("no blank lines above titles")
    return Layout(kind, has_markers=has_markers)


def _elements(file: InputFile, kind: DataFormat) -> Layout:
    return Layout(kind, _inner_layout(file, islice(doc_elements(file), SAMPLE_RECORDS)))


def _records(file: InputFile, kind: DataFormat) -> Layout:
    named, unit = file.reading.text_key, Layout(kind).unit
    columns = TextFields((named, *named.split(","))).columns if named else None
    sample = list(
        _first_records(read_columnar(file, kind, columns) if unit == "row" else records(file, kind))
    )
    if not sample:
        return Layout(kind, fields=TextFields((named or "text",)))
    fields = find_text(file, [record for _, record in sample], f"{unit} {sample[0][0]}")
    file.notes.append(
        f"text from '{','.join(fields.keys)}'" + ", a list of words" * fields.holds_words
    )
    return Layout(kind, _inner_layout(file, fields.texts(file.anew(), sample, unit)), fields)


def _first_records(numbered: Iterable[tuple[int, T]]) -> Iterator[tuple[int, T]]:
    size = 0
    for number, record in islice(numbered, SAMPLE_RECORDS):
        yield number, record
        if (size := size + prose_in(record, anything=True).total()) > SAMPLE_CHARS:
            return


def _inner_layout(file: InputFile, texts: Iterable[str]) -> TextLayout:
    wrapped = file.reading.text_layout in ("wrapped", "book")
    if file.reading.text_layout == "auto" and not file.reading.presplit_sentences:
        sample, lines, size = [], 0, 0
        for text in texts:
            sample.append(text[:HEAD_SIZE])
            lines, size = lines + sample[-1].count("\n") + 2, size + len(text)
            if lines > SAMPLE_LINES or size > SAMPLE_CHARS:
                break
        wrapped = _is_wrapped("\n\n".join(sample))
    if wrapped:
        file.notes.append("hard-wrapped")
    return "book" if wrapped else "file"


def _guess_text_layout(file: InputFile) -> TextLayout:
    if file.reading.presplit_sentences:
        return "blocks"
    if _is_wrapped(file.head):
        return "wrapped"
    lines = list(islice(filter(str.strip, file.head.split("\n")), 100))
    several_sentences = sum(len(split_sentences(line[:2000].strip())) > 1 for line in lines)
    return "lines" if 2 * several_sentences > len(lines) and not _has_blank_line(file) else "blocks"


def _is_wrapped(text: str) -> bool:
    """Hard-wrapped lines stop where the next word would not fit, and seldom where a sentence ends."""
    lines = [line.rstrip() for line in text.split("\n", SAMPLE_LINES)[:SAMPLE_LINES]]
    breaks = [(line, after.split(None, 1)[0]) for line, after in pairwise(lines) if line and after]
    if not breaks:
        return False
    width = sorted(len(line) for line, _ in breaks)[len(breaks) * 9 // 10]
    forced = sum(
        len(line) + 1 + len(word) > 0.9 * width and not _SENTENCE_END.search(line[-8:])
        for line, word in breaks
    )
    overlong = sum(len(line) > 1.3 * width for line in lines)
    return 30 <= width <= 200 and forced > 0.6 * len(breaks) and overlong < 0.1 * len(breaks)


def _has_blank_line(file: InputFile) -> bool:
    """Looks far beyond the head, since the first document may be a whole book."""
    with file.open_text() as stream:
        text = stream.read(HEAD_SIZE).lstrip("\ufeff").lstrip()
        for _ in range(BLANK_LINE_SEARCH_CHARS // HEAD_SIZE):
            if _BLANK_LINE_BEFORE_TEXT.search(text):
                return True
            if not (more := stream.read(HEAD_SIZE)):
                break
            text = text[-1000:] + more
    return False
