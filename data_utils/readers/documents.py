"""Read a file of any format as paragraphs, each with a flag for whether it opens a document."""

import re
from collections.abc import Iterable, Iterator
from itertools import chain

from data_utils.readers import plain, tagged
from data_utils.readers.extraction import EXTRACTORS, extracted_texts
from data_utils.readers.layout import Layout, guess_layout, unit_of
from data_utils.readers.reading import InputFile, Paragraph, TextLayout
from data_utils.readers.records import records
from data_utils.readers.sentences import MAX_PARAGRAPH_CHARS, cut_paragraph

SPLIT_AT_ONCE_CHARS = 1 << 20
EMPTY = (True, "")  # An empty document or file gives this paragraph, so that it can be counted.


def read_paragraphs(
    file: InputFile, layout: Layout | None = None, row_groups: range | None = None
) -> Iterator[Paragraph]:
    layout = layout or guess_layout(file)
    if layout.kind == "text":
        paragraphs = plain.paragraphs_of(plain.fragments_of(file), layout.text_layout)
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
