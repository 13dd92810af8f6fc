"""Detect a corpus file's layout once, from its beginning, so that all its pieces read alike."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice

from data_utils.readers import plain, tagged
from data_utils.readers.delimited import ONE_COLUMN, dialect_of
from data_utils.readers.extraction import document_format, document_format_by_content
from data_utils.readers.fields import TextFields, find_text
from data_utils.readers.formats import format_of
from data_utils.readers.reading import HEAD_SIZE, DataFormat, InputFile, TextLayout
from data_utils.readers.records import is_empty, prose_in, records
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
    conll = _conll(file) if kind in ("text", "csv", "conll") else None
    if conll:
        return conll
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
        has_markers = BLANK_LINE_BEFORE_HEADING.search(file.head.lstrip())
        return Layout(kind, name, has_markers=bool(has_markers))
    if kind == "doc":
        return Layout(kind, name, _inner_layout(file, plain.doc_elements(file.anew())))
    if kind == "csv":
        separator = dialect_of(file).separator
        name += f", separated by {SEPARATOR_NAMES.get(separator, repr(separator))}"
    return _records(file.anew(), kind, name)


def _conll(file: InputFile) -> Layout | None:
    chosen = file.reading.data_format
    lines = list(filter(str.strip, file.head.split("\n", 200)[:200]))
    tagged_lines = sum(bool(MAY_HOLD_TAG.search(line[:300])) for line in lines)
    if chosen != "conll" and (chosen != "auto" or 3 * tagged_lines <= len(lines)):
        return None
    as_text = InputFile(file.path, file.reading.model_copy(update={"data_format": "text"}))
    columns = tagged.layout_of(as_text)
    if not columns:
        return None
    has_markers = tagged.DOCUMENT_START in file.head
    document = tagged.DOCUMENT_START if has_markers else "sentence"
    read_as = f"CoNLL, only the words of column {columns.words + 1}, a document per {document}"
    return Layout("conll", read_as, columns=columns, has_markers=has_markers)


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
