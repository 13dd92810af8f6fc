"""Read a corpus file as paragraphs, each with a flag for whether it opens a document.

The layout is detected once, from the file's beginning, so that all its pieces read alike.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice

from data_utils.readers import plain, tagged
from data_utils.readers.delimited import ONE_COLUMN, dialect_of
from data_utils.readers.extraction import (
    EXTRACTORS,
    document_format,
    document_format_by_content,
    extracted_texts,
)
from data_utils.readers.fields import TextFields, find_text
from data_utils.readers.formats import format_of
from data_utils.readers.reading import HEAD_SIZE, DataFormat, InputFile, Paragraph, TextLayout
from data_utils.readers.records import is_empty, prose_in, records
from data_utils.readers.sentences import MAX_PARAGRAPH_CHARS, cut_paragraph
from data_utils.support.errors import UserError

FORMAT_NAMES = {
    "text": "plain text",
    "doc": "WikiExtractor <doc> elements",
    "wikitext": "WikiText, an article per ' = Title = '",
    "jsonl": "JSON Lines",
    "json": "JSON",
    "csv": "a table",
    "xlsx": "an Excel table",
    "parquet": "Parquet",
    "arrow": "Arrow",
    "fasttext": "fastText, a document per line, without its labels",
    "pdf": "PDF",
    "docx": "Word",
    "html": "HTML",
    "markdown": "Markdown",
    "email": "e-mail",
}
LAYOUT_NAMES = {
    "blocks": "a blank line ends a document",
    "wrapped": "hard-wrapped, a blank line ends a document",
    "lines": "a document per line",
    "file": "a document per file",
    "book": "hard-wrapped, a document per file",
}
SEPARATOR_NAMES = {"\t": "tabs", ONE_COLUMN: "lines"}
SAMPLE_RECORDS = 128
SAMPLE_CHARS = 1 << 24
SPLIT_AT_ONCE_CHARS = 1 << 20
EMPTY = (True, "")  # An empty document or file gives this paragraph, so that it can be counted.
BLANK_LINE_BEFORE_HEADING = re.compile(r"\n[^\S\n]*\n ?= [^\n]* = *\n")
MAY_HOLD_TAG = re.compile(r'[\t ,;|"][BIESLUO](?![^\W_])', re.IGNORECASE)


@dataclass(frozen=True)
class Layout:
    kind: DataFormat
    read_as: str  # What the user is told.
    text_layout: TextLayout = "file"  # Of the file if it is plain text, and else of each document.
    fields: TextFields | None = None
    columns: tagged.Columns | None = None
    # Whether -DOCSTART- opens CoNLL's documents, or WikiText's titles follow a blank line.
    has_markers: bool = False


def unit_of(kind: DataFormat) -> str:
    """Return what the records of a format are numbered by."""
    return "row" if kind in ("parquet", "arrow", "xlsx") else "line"


def guess_layout(file: InputFile) -> Layout:
    kind = document_format(file.path, file.reading) or document_format_by_content(file)
    if kind:
        document = "message" if kind == "email" else "file"
        return Layout(kind, f"{FORMAT_NAMES[kind]}, a document per {document}")
    kind = format_of(file)
    if kind == "fasttext":
        return Layout(kind, FORMAT_NAMES[kind], fields=TextFields(("text",)))
    if columns := _conll_columns(file, kind):
        has_markers = tagged.DOCUMENT_START in file.head
        document = tagged.DOCUMENT_START if has_markers else "sentence"
        read_as = f"CoNLL, only the words of column {columns.words + 1}, a document per {document}"
        return Layout("conll", read_as, columns=columns, has_markers=has_markers)
    if kind == "conll":
        raise UserError(
            f"{file.path} has no column of tags such as O and B-LOC. Set another data_format."
        )
    name = FORMAT_NAMES[kind]
    if unit_of(kind) == "line" and not file.encoding.startswith("utf-8"):
        name += f" in {file.encoding}"
    if kind == "text":
        chosen = file.reading.text_layout
        layout = plain.guess_text_layout(file) if chosen == "auto" else chosen
        return Layout(kind, f"{name}, {LAYOUT_NAMES[layout]} (text_layout: {layout})", layout)
    if kind == "wikitext":
        has_markers = bool(BLANK_LINE_BEFORE_HEADING.search(file.head.lstrip()))
        return Layout(kind, name, has_markers=has_markers)
    if kind == "doc":
        return Layout(kind, name, _inner_layout(file, plain.doc_elements(file.anew())))
    if kind == "csv":
        separator = dialect_of(file).separator
        name += f", separated by {SEPARATOR_NAMES.get(separator, repr(separator))}"
    return _records(file.anew(), kind, name)


def _conll_columns(file: InputFile, kind: DataFormat) -> tagged.Columns | None:
    """A corpus may have many files, so only those with many tags are searched for columns."""
    may_be_conll = file.reading.data_format == "auto" and kind in ("text", "csv")
    lines = list(filter(str.strip, file.head.split("\n", 200)[:200])) if may_be_conll else []
    tagged_lines = sum(bool(MAY_HOLD_TAG.search(line[:300])) for line in lines)
    return tagged.layout_of(file) if kind == "conll" or 3 * tagged_lines > len(lines) else None


def _records(file: InputFile, kind: DataFormat, name: str) -> Layout:
    named, unit = file.reading.text_key, unit_of(kind)
    columns = TextFields((named, *named.split(","))).columns if named else ()
    sample, size = [], 0
    filled = (row for row in records(file, kind, columns) if not is_empty(row[1]))
    for number, record in islice(filled, SAMPLE_RECORDS):
        sample.append((number, record))
        size += prose_in(record).total()
        if size > SAMPLE_CHARS:
            break
    if not sample:
        return Layout(kind, name, fields=TextFields((named or "text",)))
    fields = find_text(file, [record for _, record in sample], f"{unit} {sample[0][0]}")
    layout = _inner_layout(file, fields.texts(file, sample, unit))
    read_as = "; ".join([f"{name}, text from '{','.join(fields.keys)}'", *file.notes])
    return Layout(kind, read_as, layout, fields)


def _inner_layout(file: InputFile, texts: Iterable[str]) -> TextLayout:
    """Decide how the text inside a record is cut into paragraphs."""
    wrapped = file.reading.text_layout in ("wrapped", "book")
    if file.reading.text_layout == "auto" and not file.reading.presplit_sentences:
        wrapped = plain.is_wrapped("\n\n".join(text[:HEAD_SIZE] for text in islice(texts, 32)))
    return "book" if wrapped else "file"


def read_paragraphs(
    file: InputFile, layout: Layout | None = None, row_groups: range | None = None
) -> Iterator[Paragraph]:
    layout = layout or guess_layout(file)
    if layout.kind == "text":
        fragments = (text for _, text in file.lines(part_chars=MAX_PARAGRAPH_CHARS))
        paragraphs = plain.paragraphs_of(fragments, layout.text_layout)
        yield from paragraphs if file.first_line > 1 else _at_least_one(paragraphs)
    elif layout.kind == "wikitext":
        yield from plain.wikitext_paragraphs(file, layout.has_markers)
    elif layout.columns:
        for number, sentence in enumerate(tagged.sentences(file, layout.columns)):
            opens = not number or sentence.starts_document or not layout.has_markers
            parts = cut_paragraph(" ".join(sentence.words))
            yield from ((opens and not at, part) for at, part in enumerate(parts))
    else:
        for text in _texts(file, layout, row_groups):
            yield from _document(text, layout.text_layout)


def _texts(file: InputFile, layout: Layout, row_groups: range | None) -> Iterable[str]:
    """Return the text of each document, in a format that marks where documents end."""
    if layout.kind in EXTRACTORS:
        return extracted_texts(file, layout.kind)
    if not layout.fields:
        return plain.doc_elements(file)
    found = records(file, layout.kind, layout.fields.columns, row_groups)
    return layout.fields.texts(file, found, unit_of(layout.kind))


def _document(text: str, layout: TextLayout) -> Iterable[Paragraph]:
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    lines = text.split("\n") if len(text) < SPLIT_AT_ONCE_CHARS else [text]
    if layout == "file" and max(map(len, lines)) < MAX_PARAGRAPH_CHARS:
        # This is nearly always so, and much quicker.
        filled = filter(None, map(str.strip, lines))
        return [(not at, line) for at, line in enumerate(filled)] or [EMPTY]
    fragments = (line[0] for line in re.finditer(r".+\n?|\n", text))
    return _at_least_one(plain.paragraphs_of(fragments, layout))


def _at_least_one(paragraphs: Iterator[Paragraph]) -> Iterator[Paragraph]:
    return chain([next(paragraphs, EMPTY)], paragraphs)
