"""A file of any format as a stream of paragraphs, each of which says whether it opens a document."""

import io
import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice, pairwise
from typing import Any

from data_utils.readers.delimited import TEXT_NAMES
from data_utils.readers.formats import DOC_OPENING, WIKITEXT_TITLE, format_of
from data_utils.readers.reading import HEAD_SIZE, MAX_RECORD_CHARS, DataFormat, InputFile, TextLayout, first_surrogate
from data_utils.readers.sentences import MAX_PARAGRAPH_CHARS, cut_paragraph, split_sentences
from data_utils.readers.tables import Record, records
from data_utils.support.errors import UserError

Paragraph = tuple[bool, str]  # whether it opens a document, and its text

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
SAMPLE_RECORDS = 32
BLANK_LINE_SEARCH_CHARS = 1 << 26
_BLANK_LINE_BEFORE_TEXT = re.compile(r"\n[^\S\n]*\n[^\S\n]*[^\s\x1a]")
_SENTENCE_END = re.compile(r"""[.!?。！？।؟]["'”’)\]]*$""")


def read_paragraphs(file: InputFile) -> Iterator[Paragraph]:
    """An empty document or file gives one empty paragraph, so that it can be counted."""
    kind = format_of(file)
    file.notes.append(FORMAT_NAMES[kind])
    if kind == "text":
        layout = _guess_layout(file) if file.reading.text_layout == "auto" else file.reading.text_layout
        file.notes.append(f"{LAYOUT_NAMES[layout]} (text_layout: {layout})")
        yield from _plain(file.fragments(), layout)
    elif kind == "wikitext":
        yield from _wikitext(file)
    else:
        yield from _documents(file, _doc_elements(file) if kind == "doc" else _record_texts(file, kind))
    if kind not in ("parquet", "arrow") and not file.encoding.startswith("utf-8"):
        file.notes.append(f"in {file.encoding}")


def _plain(fragments: Iterable[str], layout: TextLayout) -> Iterator[Paragraph]:
    joins_lines = layout in ("wrapped", "book")
    blank_line_ends_document = layout not in ("file", "book")
    opens, empty, mid_line, held = True, True, False, ""
    for fragment in chain(fragments, ["\n", "\n"]):  # these end the last line and the last paragraph
        blank = not mid_line and fragment.isspace()
        mid_line = not fragment.endswith("\n")
        held += fragment
        ends = not mid_line and (blank or not joins_lines)
        if ends or len(held) > MAX_PARAGRAPH_CHARS:
            parts = cut_paragraph(held)
            held = "" if ends else parts.pop()
            for part in filter(None, map(str.strip, parts)):
                yield opens, part
                opens = empty = False
        if ends and (layout == "lines" or (blank and blank_line_ends_document)):
            opens = True
    if empty:
        yield True, ""


def _guess_layout(file: InputFile) -> TextLayout:
    if file.reading.presplit_sentences:
        return "blocks"
    if _is_wrapped(file.head):
        return "wrapped"
    lines = list(islice(filter(str.strip, file.head.split("\n")), 100))
    several_sentences = sum(len(split_sentences(line[:2000].strip())) > 1 for line in lines)
    return "lines" if 2 * several_sentences > len(lines) and not _has_blank_line(file) else "blocks"


def _is_wrapped(text: str) -> bool:
    """Hard-wrapped lines stop where the next word would not fit, and seldom where a sentence ends."""
    lines = [line.rstrip() for line in text.split("\n", 2000)[:2000]]
    breaks = [(line, after.split(None, 1)[0]) for line, after in pairwise(lines) if line and after]
    if not breaks:
        return False
    width = sorted(len(line) for line, _ in breaks)[len(breaks) * 9 // 10]
    forced = sum(
        len(line) + 1 + len(word) > 0.9 * width and not _SENTENCE_END.search(line[-8:]) for line, word in breaks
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


def _wikitext(file: InputFile) -> Iterator[Paragraph]:
    first = after_blank = True
    for _, line in file.lines():
        if text := line.strip():
            # A formula can look like a title, but has no blank line above it.
            opens = first or (after_blank and bool(WIKITEXT_TITLE.match(line)))
            for part in cut_paragraph(text):
                yield opens, part
                first = opens = False
        after_blank = not text


def _documents(file: InputFile, texts: Iterator[str]) -> Iterator[Paragraph]:
    """One document for each text."""
    sample = list(islice(texts, SAMPLE_RECORDS))
    wrapped = file.reading.text_layout in ("wrapped", "book")
    if file.reading.text_layout == "auto" and not file.reading.presplit_sentences:
        wrapped = _is_wrapped("\n\n".join(text[:HEAD_SIZE] for text in sample))
    if wrapped:
        file.notes.append("hard-wrapped")
    for text in chain(sample, texts):
        yield from _plain(io.StringIO(text, newline=None), "book" if wrapped else "file")


def _doc_elements(file: InputFile) -> Iterator[str]:
    """WikiExtractor's output looks like XML but is not well formed, so only its two tags are read as markup."""
    opened, size = 0, 0  # `opened` is the line of the open element's tag
    body: list[str] = []
    for number, line in file.lines(checked=False):
        if "<" in line[:20] and (tag := DOC_OPENING.match(line)):
            if opened:
                file.bad_record(opened, f"this <doc> has no </doc> before the next one, on line {number}")
            opened, size, body, line = number, 0, [], line[tag.end() :]
        if not opened:
            if line.strip():
                file.bad_record(number, "text outside <doc> and </doc>", "Remove it, or set data_format: text")
            continue
        if (size := size + len(line)) > MAX_RECORD_CHARS:
            raise file.too_long(opened)
        if line[-80:].rstrip().lower().endswith("</doc>"):
            text = "".join([*body, line.rstrip().rpartition("<")[0]])
            if file.decodable(text, opened):
                yield text
            opened = 0
        else:
            body.append(line)
    if opened:
        file.bad_record(opened, "the file is cut off: this <doc> has no </doc>")


def _record_texts(file: InputFile, kind: DataFormat) -> Iterator[str]:
    numbered = records(file, kind)
    if not (sample := list(islice(numbered, SAMPLE_RECORDS))):
        return
    unit = "row" if kind in ("parquet", "arrow") else "line"
    key = _text_key(file, [record for _, record in sample], f"{unit} {sample[0][0]}")
    file.notes.append(f"text from '{key}'")
    for number, record in chain(sample, numbered):
        if key not in record:
            file.bad_record(number, f"there is no '{key}', only {_listed(record)}", unit=unit)
        elif (text := _as_text(record[key])) is None:
            found = "null" if record[key] is None else f"{record[key]!r:.40}"
            file.bad_record(number, f"'{key}' is {found}, not text", unit=unit)
        elif first_surrogate(text) is not None:
            file.bad_record(number, f"'{key}' holds half of a surrogate pair, which is no character", unit=unit)
        else:
            yield text


def _text_key(file: InputFile, sample: list[Record], where: str) -> str:
    """The field that the user named, or `text`, or the one field that is plainly the prose."""
    keys = list(dict.fromkeys(key for record in sample for key in record))
    wanted = file.reading.text_key or "text"
    if named := [key for key in keys if key == wanted] or [
        k for k in keys if k.strip().casefold() == wanted.casefold()
    ]:
        return named[0]
    if file.reading.text_key:
        problem = f"there is no field '{wanted}'"
    else:
        sizes = {key: sum(_prose_size(record.get(key)) for record in sample) for key in keys}
        prose = sorted(filter(sizes.__getitem__, keys), key=sizes.__getitem__, reverse=True)
        if prose:
            lead = 1.5 if prose[0].casefold() in TEXT_NAMES else 4
            if all(sizes[prose[0]] > lead * sizes[other] for other in prose[1:]):
                return prose[0]
        problem = "it is not plain which field holds the text"
    raise UserError(f"{file.path}, {where}: {problem}. Set text_key to one of: {_listed(keys)}.")


def _as_text(value: Any) -> str | None:
    """A list of strings is a document's lines."""
    if isinstance(value, list) and all(isinstance(line, str) for line in value):
        return "\n".join(value)
    return value if isinstance(value, str) else None


def _prose_size(value: Any) -> int:
    """Ids, hashes and addresses are strings too, but are ASCII with no spaces."""
    text = _as_text(value) or ""
    return len(text) if " " in text or not text.isascii() else 0


def _listed(keys: Iterable[str]) -> str:
    return ", ".join(f"{key!r:.40}" for key in islice(keys, 20)) or "nothing"
