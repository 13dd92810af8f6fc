"""Tagged sentences in a table's records: tokens with a tag for each, or a text with its spans."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from data_utils.readers import labelled
from data_utils.readers.labelled import Table, match_keys, spelt
from data_utils.readers.options import ExtraTask
from data_utils.readers.reading import Record
from data_utils.readers.tagged import DOCUMENT_START, TAG, TAG_KEYS, WORD_KEYS, Sentence
from data_utils.support.errors import UserError
from glue_eval.formats.spans import spans_in, tag_words


class Fields(NamedTuple):
    """Where a table has its words and tags, or its texts and spans."""

    words: str
    tags: str
    has_spans: bool
    names: Mapping[str, str]  # Of numbered tags.


def fields_of(table: Table, options: ExtraTask) -> Fields | None:
    """None if the table tags no words, or if it also has a class for each text."""
    fields = _with_spans(table, options) or _with_tokens(table, options)
    if not fields or options.label_key or options.kind:
        return fields
    others = [key for key in table.keys if not _has_lists(table, key) and key != fields.tags]
    classifies = match_keys(others, labelled.TEXT_KEYS) and match_keys(others, labelled.LABEL_KEYS)
    return None if classifies else fields


def sentences_of(
    table: Table, fields: Fields, notes: list[str]
) -> Iterator[tuple[Sentence, Record]]:
    """Each sentence with its record, in which numbered tags are named. Adds to `notes`."""
    widened = []
    for line, record in table.records:
        given = record.get(fields.words), record.get(fields.tags)
        try:
            if fields.has_spans:
                words, tags, is_widened = _from_spans(*given)
                widened += [line] if is_widened else []
            else:
                words, tags = _from_tokens(*given, fields)
        except ValueError as problem:
            table.file.bad_record(line, str(problem))
            continue
        if words and words != [DOCUMENT_START]:
            named = record if fields.has_spans else record | {fields.tags: tags}
            yield Sentence(words, tags, [line] * len(words)), named
    if widened:
        notes.append(
            f"in {len(widened):,} row(s) of {table.path.name}, the first at line {widened[0]}, a "
            "span that cuts a word is read as taking all of it."
        )


def _with_spans(table: Table, options: ExtraTask) -> Fields | None:
    def has_spans(key: str) -> bool:
        filled = next((cell for cell in table.column(key) if cell and isinstance(cell, list)), None)
        return bool(spans_in(filled))

    named = match_keys(table.keys, [(options.label_key,)]) if options.label_key else table.keys
    keys = list(filter(has_spans, named or []))
    if len(keys) > 1:
        raise UserError(f"{table.path} has spans in {' and in '.join(keys)}. Set label_key to one.")
    if not keys:
        return None
    text, *others = labelled.text_keys_of(table, options)
    if others:
        raise UserError(f"{table.path}: spans point into one text. Set text_keys to that one.")
    return Fields(text, keys[0], True, {})


def _with_tokens(table: Table, options: ExtraTask) -> Fields | None:
    lists = [key for key in table.keys if _has_lists(table, key)]
    word_keys = [options.text_keys[:1]] if options.text_keys else WORD_KEYS
    tag_keys = [(options.label_key,)] if options.label_key else TAG_KEYS
    words = match_keys(lists, word_keys) or match_keys(table.keys, word_keys)
    tags = match_keys(lists, tag_keys) or match_keys(table.keys, tag_keys)
    if not words or not tags:
        return None
    numbered = {str(number): name for number, name in enumerate(options.tag_names)}
    fields = Fields(
        words[0], tags[0], False, numbered or labelled.stored_names(table.path, tags[0])
    )
    if {fields.words, fields.tags} <= set(lists):
        return fields
    # Where spaces separate the words or the tags, only the tags tell this from classification.
    sample = [_tags(cell, fields) for cell in table.column(fields.tags)[: labelled.SAMPLE_ROWS]]
    sequences = [one for one in sample if len(one) > 1 and all(map(TAG.fullmatch, one))]
    return (
        fields
        if 2 * len(sequences) > len(sample) and any("O" in one for one in sequences)
        else None
    )


def _has_lists(table: Table, key: str) -> bool:
    return any(isinstance(cell, list) for cell in table.column(key))


def _tags(cell: Any, fields: Fields) -> list[str]:
    tags = map(spelt, cell) if isinstance(cell, list) else re.findall(r"[^\s,]+", spelt(cell))
    return [fields.names.get(tag, tag) for tag in tags]


def _from_tokens(tokens: Any, cell: Any, fields: Fields) -> tuple[list[str], list[str]]:
    if isinstance(tokens, str) and tokens.startswith(("['", '["')):
        raise ValueError(f"the list in '{fields.words}' is cut off or broken")
    words = tokens if isinstance(tokens, list) else spelt(tokens).split()
    tags = _tags(cell, fields)
    if len(words) != len(tags):
        raise ValueError(
            f"{len(words)} token(s) in '{fields.words}', but {len(tags)} in '{fields.tags}'"
        )
    if not all(isinstance(word, str | int | float) for word in words):
        raise ValueError(f"'{fields.words}' holds something that is not text")
    return [str(word).strip(" ") for word in words], tags


def _from_spans(text: Any, cell: Any) -> tuple[list[str], list[str], bool]:
    """A row whose cell is blank has no entities."""
    spans = spans_in(cell if isinstance(cell, list | dict) or spelt(cell) else [])
    if spans is None:
        raise ValueError(f"{cell!r:.40} is no list of spans, each with a start, an end and a label")
    if not isinstance(text, str):
        raise ValueError(f"{text!r:.40} is not text")
    return tag_words(text, spans)
