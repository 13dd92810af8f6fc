"""Read tagged sentences from a table: tokens with a tag for each, or a text with its spans."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from data_utils.labelled.spans import find_affixes, in_characters, spans_in, tag_words
from data_utils.readers.cells import cell_text, match_keys
from data_utils.readers.columns import LABEL_KEYS, SAMPLE_ROWS, TEXT_KEYS, find_text_keys
from data_utils.readers.labelled import numbered_names
from data_utils.readers.options import ExtraTask
from data_utils.readers.table import NO_LABEL, NO_TEXT, Row, Table
from data_utils.readers.tagged import DOCUMENT_START, TAG, TAG_KEYS, WORD_KEYS
from data_utils.support.errors import UserError


class Fields(NamedTuple):
    """Where a table has its words and tags, or its texts and spans."""

    words: str
    tags: str
    has_spans: bool
    names: Mapping[str, str]  # Of numbered tags.


def fields_of(table: Table, options: ExtraTask) -> Fields | None:
    """Return None if the table tags no words, or if it also has a class for each text."""
    keys = table.keys
    lists = [key for key in keys if any(isinstance(cell, list) for cell in table.column(key))]
    fields = _with_spans(table, lists, options) or _with_tokens(table, lists, options)
    if not fields or options.label_key or options.kind:
        return fields
    others = [key for key in keys if key not in [*lists, fields.tags]]
    return None if match_keys(others, TEXT_KEYS) and match_keys(others, LABEL_KEYS) else fields


def read_sentences(table: Table, fields: Fields, affixes: Sequence[str] | None) -> list[str]:
    """Set each row's `texts` to its words and its `label` to their tags.

    Return the affixes at which words are cut. If none are given, the table's spans decide them.
    """
    table.use_columns([fields.words, fields.tags])
    if fields.tags in table.answer_keys and fields.tags.endswith(".responses"):
        table.drop(lambda row: row.cells[fields.tags] is None, NO_LABEL)
    if fields.has_spans:
        affixes = _read_spans(table, fields, affixes)
    else:
        table.parse(lambda row: _read_tokens(row, fields))
    table.drop(lambda row: row.texts in ((), (DOCUMENT_START,)), NO_TEXT)
    return list(affixes or ())


def _with_spans(table: Table, lists: Sequence[str], options: ExtraTask) -> Fields | None:
    def has_spans(key: str) -> bool:
        filled = (cell for cell in table.column(key) if cell and isinstance(cell, list))
        return bool(spans_in(next(filled, None)))

    named = match_keys(lists, [(options.label_key,)]) if options.label_key else lists
    keys = list(filter(has_spans, named))
    if len(keys) > 1:
        raise UserError(f"{table.path} has spans in {' and in '.join(keys)}. Set label_key to one.")
    if not keys:
        return None
    text, *others = find_text_keys(table, options)
    if others:
        raise UserError(f"{table.path}: spans point into one text. Set text_keys to that one.")
    return Fields(text, keys[0], True, {})


def _with_tokens(table: Table, lists: Sequence[str], options: ExtraTask) -> Fields | None:
    word_keys = [options.text_keys[:1]] if options.text_keys else WORD_KEYS
    tag_keys = [(options.label_key,)] if options.label_key else TAG_KEYS
    words = match_keys(lists, word_keys) or match_keys(table.keys, word_keys)
    tags = match_keys(lists, tag_keys) or match_keys(table.keys, tag_keys)
    if not words or not tags:
        return None
    fields = Fields(words[0], tags[0], False, numbered_names(table, tags[0], options.tag_names))
    if {fields.words, fields.tags} <= set(lists):
        return fields
    # Where spaces separate the words or the tags, only the tags tell this from classification.
    sample = [_tags(cell, fields) for cell in table.column(fields.tags)[:SAMPLE_ROWS]]
    tagged = [row for row in sample if len(row) > 1 and all(map(TAG.fullmatch, row))]
    return fields if 2 * len(tagged) > len(sample) and any("O" in row for row in tagged) else None


def _tags(cell: Any, fields: Fields) -> list[str]:
    tags = (
        map(cell_text, cell) if isinstance(cell, list) else re.findall(r"[^\s,]+", cell_text(cell))
    )
    return [fields.names.get(tag, tag) for tag in tags]


def _read_tokens(row: Row, fields: Fields) -> None:
    tokens = row.cells.get(fields.words)
    if isinstance(tokens, str) and tokens.startswith(("['", '["')):
        raise ValueError(f"the list in '{fields.words}' is cut off or broken")
    words = tokens if isinstance(tokens, list) else cell_text(tokens).split()
    row.label = row.cells[fields.tags] = _tags(row.cells.get(fields.tags), fields)
    if len(words) != len(row.label):
        raise ValueError(
            f"{len(words)} token(s) in '{fields.words}', but {len(row.label)} in '{fields.tags}'"
        )
    if not all(isinstance(word, str | int | float) for word in words):
        raise ValueError(f"'{fields.words}' holds something that is not text")
    row.texts = tuple(str(word).strip(" ") for word in words)


def _read_spans(table: Table, fields: Fields, affixes: Sequence[str] | None) -> Sequence[str]:
    """A row whose cell is blank has no entities."""

    def parse(row: Row) -> None:
        text, cell = row.cells.get(fields.words), row.cells.get(fields.tags)
        spans = spans_in(cell if isinstance(cell, list | dict) or cell_text(cell) else [])
        if spans is None:
            raise ValueError(
                f"{cell!r:.40} is not a list of spans with a start, an end and a label"
            )
        if not isinstance(text, str):
            raise ValueError(f"{text!r:.40} is not text")
        row.label = text, spans

    def tag(row: Row) -> None:
        text, spans = marked[row]
        words, row.label = tag_words(text, spans, chosen)
        row.texts = tuple(words)

    table.parse(parse)
    given = [row.label for row in table.rows]
    converted = in_characters(given, from_browser="Comments" in table.keys)  # As doccano writes.
    if converted != given:
        table.file.notes.append("the offsets count UTF-16 units, in which an emoji is two")
    marked = dict(zip(table.rows, converted, strict=True))
    chosen = find_affixes(converted) if affixes is None else affixes
    table.parse(tag)
    return chosen
