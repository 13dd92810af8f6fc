"""A file of any format as a stream of paragraphs, each of which says whether it opens a document."""

import re
from collections.abc import Iterable, Iterator
from itertools import chain

from data_utils.readers import tagged
from data_utils.readers.columnar import read_columnar
from data_utils.readers.doubts import watched
from data_utils.readers.formats import WIKITEXT_TITLE, doc_elements
from data_utils.readers.layout import Layout, guess_layout
from data_utils.readers.reading import InputFile, Paragraph, TextLayout
from data_utils.readers.sentences import MAX_PARAGRAPH_CHARS, cut_paragraph
from data_utils.readers.tables import records

SPLIT_AT_ONCE_CHARS = 1 << 20


def read_paragraphs(
    file: InputFile, layout: Layout | None = None, row_groups: range | None = None
) -> Iterator[Paragraph]:
    """An empty document or file gives one empty paragraph, so that it can be counted."""
    layout = layout or guess_layout(file)
    file.doubts |= layout.doubts
    return watched(file, _paragraphs(file, layout, row_groups))


def _paragraphs(file: InputFile, layout: Layout, row_groups: range | None) -> Iterator[Paragraph]:
    if layout.kind == "text":
        paragraphs = _plain(file.fragments(), layout.text_layout)
        yield from paragraphs if file.first_line > 1 else _at_least_one(paragraphs)
    elif layout.kind == "wikitext":
        yield from _wikitext(file, layout.has_markers)
    elif layout.columns:
        for number, sentence in enumerate(tagged.sentences(file, layout.columns)):
            opens = not number or sentence.starts_document or not layout.has_markers
            for at, part in enumerate(cut_paragraph(" ".join(sentence.words))):
                yield opens and not at, part
    elif layout.kind:
        if not layout.fields:
            texts = doc_elements(file)
        elif layout.unit == "row":
            texts = layout.fields.texts(
                file, read_columnar(file, layout.kind, layout.fields.columns, row_groups), "row"
            )
        else:
            texts = layout.fields.texts(file, records(file, layout.kind), "line")
        for text in texts:
            yield from _document(text, layout.text_layout)


def _document(text: str, layout: TextLayout) -> Iterable[Paragraph]:
    if "\r" in text:
        text = text.replace("\r\n", "\n").replace("\r", "\n")
    if layout == "file" and len(text) < SPLIT_AT_ONCE_CHARS:
        lines = text.split("\n")
        if (
            max(map(len, lines)) < MAX_PARAGRAPH_CHARS
        ):  # as nearly always, and then this is much quicker
            return [
                (not at, line) for at, line in enumerate(filter(None, map(str.strip, lines)))
            ] or [(True, "")]
    return _at_least_one(_plain((line[0] for line in re.finditer(r".+\n?|\n", text)), layout))


def _at_least_one(paragraphs: Iterator[Paragraph]) -> Iterator[Paragraph]:
    return chain([next(paragraphs, (True, ""))], paragraphs)


def _plain(fragments: Iterable[str], layout: TextLayout) -> Iterator[Paragraph]:
    joins_lines = layout in ("wrapped", "book")
    blank_line_ends_document = layout not in ("file", "book")
    opens, mid_line, held = True, False, ""
    for fragment in chain(
        fragments, ["\n", "\n"]
    ):  # these end the last line and the last paragraph
        blank = not mid_line and fragment.isspace()
        mid_line = not fragment.endswith("\n")
        held += fragment
        ends = not mid_line and (blank or not joins_lines)
        if ends or len(held) > MAX_PARAGRAPH_CHARS:
            parts = cut_paragraph(held)
            held = "" if ends else parts.pop()
            for part in filter(None, map(str.strip, parts)):
                yield opens, part
                opens = False
        if ends and (layout == "lines" or (blank and blank_line_ends_document)):
            opens = True


def _wikitext(file: InputFile, needs_blank_line: bool) -> Iterator[Paragraph]:
    first = after_blank = True
    for _, line in file.lines():
        if text := line.strip():
            opens = first or (
                (after_blank or not needs_blank_line) and bool(WIKITEXT_TITLE.match(line))
            )
            for part in cut_paragraph(text):
                yield opens, part
                first = opens = False
        after_blank = not text
