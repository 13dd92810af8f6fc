"""Tagging tasks, whose files hold CoNLL's columns, tokens with tags, or texts with spans."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

from data_utils.labelled.entities import JOINER, Scheme, entities, in_scheme, scheme_of, spell_tag
from data_utils.labelled.spans import find_affixes, in_characters, locate, spans_in, tag_words
from data_utils.labelled.splits import Split, TaskFiles
from data_utils.labelled.writing import column_types, write_rows
from data_utils.readers.annotations import read_table
from data_utils.readers.cells import cell_text, match_keys
from data_utils.readers.columnar import class_names
from data_utils.readers.columns import LABEL_KEYS, SAMPLE_ROWS, TEXT_KEYS, find_text_keys
from data_utils.readers.messages import list_names
from data_utils.readers.options import ExtraTask
from data_utils.readers.reading import InputFile
from data_utils.readers.table import NO_LABEL, NO_TEXT, Row, Table
from data_utils.readers.tagged import (
    DOCUMENT_START,
    TAG,
    TAG_KEYS,
    WORD_KEYS,
    Columns,
    layout_of,
    sentences,
)
from data_utils.support import ownership
from data_utils.support.errors import UserError

LONGEST_LIKELY_SENTENCE = 2000  # words


class Fields(NamedTuple):
    """Where a table has its words and tags, or its texts and spans."""

    words: str  # It is empty for a CoNLL file.
    tags: str
    has_spans: bool = False


@dataclass(frozen=True)
class TaggedFile:
    """What is needed to write a file again, with predictions."""

    suffix: str
    fields: Fields
    conll: Columns | None = None
    lines: Sequence[tuple[int, str]] = ()  # Those of a CoNLL file, with their numbers.
    word_lines: Sequence[list[int]] = ()  # The line of each word of each of its sentences.
    scheme: Scheme = "IOB2"

    def take(self, rows: Sequence[int]) -> "TaggedFile":
        """Return the file as it would be with only these sentences."""
        if not self.conll:
            return self
        text, word_lines = dict(self.lines), [self.word_lines[row] for row in rows]
        header = [self.conll.header_line] if self.conll.header_line else []
        numbers = header + [number for own in word_lines for number in [*own, -1]]
        lines = [(number, text.get(number, "")) for number in numbers]
        return replace(self, word_lines=word_lines, lines=lines)


def conll_columns(path: Path, options: ExtraTask) -> Columns | None:
    """Return where a CoNLL file has its words and tags, or None for any other file."""
    file = InputFile(path, options.reading)
    return layout_of(file, file.reading.text_key, options.label_key, options.tag_names)


def is_tagged(table: Table, options: ExtraTask) -> bool:
    """Return whether a table tags words, and has no class for each text that could be meant."""
    fields = _find_fields(table, options)
    if not fields or options.label_key:
        return bool(fields)
    others = [key for key in table.keys if key not in [*table.list_keys, fields.tags]]
    return not (match_keys(others, TEXT_KEYS) and match_keys(others, LABEL_KEYS))


def read_tagged(paths: Mapping[str, Path], options: ExtraTask) -> TaskFiles:
    """Read the sentences of a task's files, by role. A label is a sentence's IOB2 tags, joined."""
    spellings: dict[str, str] = {}
    affixes: Sequence[str] | None = None
    tables, splits = [], {}
    for role, path in paths.items():
        if columns := conll_columns(path, options):
            table, source = _read_conll(InputFile(path, options.reading), columns)
        else:
            # Offsets count every character, so the cells are read exactly as they are.
            table = read_table(path, options, options.label_key, verbatim=True)
            source, affixes = _read_records(table, options, affixes)
        splits[role] = _split(table, source, spellings)
        tables.append(table)

    first, *others = (
        set(JOINER.join(split.labels).split(JOINER)) - {"O"} for split in splits.values()
    )
    if "train" in paths and not first:
        raise UserError(
            f"every word of {paths['train']} has the tag O. "
            "Check that label_key is the column of tags."
        )
    for table, tags in zip(tables[1:], others, strict=True):
        unseen = {tag[2:] for tag in tags} - {tag[2:] for tag in first}
        if unseen and "train" in paths:
            table.file.notes.append(
                f"it has types that training lacks: {list_names(sorted(unseen))}"
            )
    classes = ["O", *sorted(first, key=lambda tag: (tag[2:], tag))]
    words, label_key, _ = next(iter(splits.values())).source.fields
    files = TaskFiles.of_tables(
        "tagging", [words] if words else [], [label_key], classes, splits, tables
    )
    return files._replace(affixes=tuple(affixes or ()))


def _read_conll(file: InputFile, columns: Columns) -> tuple[Table, TaggedFile]:
    """Return a table with a row for each sentence, whose `texts` are words and `label` tags."""
    if columns.rivals:
        raise UserError(
            f"{file.path} has tags in the columns {' and '.join(columns.rivals)}. Set label_key to "
            "the number of the one to learn."
        )
    found = list(sentences(file, columns))
    table = Table(file, (sentence.as_row() for sentence in found))
    for row in table.rows:
        row.texts, row.label = tuple(row.cells["tokens"]), row.cells["tags"]
    longest = max(table.rows, key=lambda row: len(row.texts))
    if len(longest.texts) == 1 < len(found):
        raise UserError(
            f"{file.path}, line {longest.line + 1}: a blank line follows every word. "
            "Leave blank lines only between sentences."
        )
    if len(longest.texts) > LONGEST_LIKELY_SENTENCE:
        file.notes.append(f"the sentence at line {longest.line} has {len(longest.texts):,} words")
    lines = [(number, line.removesuffix("\n")) for number, line in file.anew().lines()]
    fields, word_lines = (
        Fields("", f"column {columns.tags + 1}"),
        [sentence.lines for sentence in found],
    )
    return table, TaggedFile(file.suffix, fields, columns, lines, word_lines)


def _read_records(
    table: Table, options: ExtraTask, affixes: Sequence[str] | None
) -> tuple[TaggedFile, Sequence[str]]:
    """Set each row's `texts` to its words and its `label` to their tags.

    Also return the affixes at which words are cut. If none are given, the spans decide them.
    """
    fields = _find_fields(table, options)
    if not fields:
        raise UserError(
            f"{table.path} holds no words with tags, nor texts with spans, as a tagging task's "
            f"files must. Set text_keys and label_key to two of: {list_names(table.keys)}."
        )
    table.use_columns([fields.words, fields.tags])
    if fields.tags in table.answer_keys and fields.tags.endswith(".responses"):
        table.drop(lambda row: row.cells[fields.tags] is None, NO_LABEL)
    if fields.has_spans:
        affixes = _read_spans(table, fields, affixes)
    else:
        table.parse(
            partial(_read_tokens, fields, class_names(table.file, fields.tags, options.tag_names))
        )
        table.drop(lambda row: row.texts and not row.label, NO_LABEL)
    table.drop(lambda row: row.texts in ((), (DOCUMENT_START,)), NO_TEXT)
    return TaggedFile(table.file.suffix, fields), affixes or ()


def _find_fields(table: Table, options: ExtraTask) -> Fields | None:
    """Return the columns of texts with spans, or else those of tokens with tags, or else None."""
    lists = table.list_keys
    named = match_keys(lists, [(options.label_key,)]) if options.label_key else lists
    filled = {
        key: (cell for cell in table.column(key) if cell and isinstance(cell, list))
        for key in named
    }
    keys = [key for key in named if spans_in(next(filled[key], None))]
    if len(keys) > 1:
        raise UserError(f"{table.path} has spans in {' and in '.join(keys)}. Set label_key to one.")
    if keys:
        text, *others = find_text_keys(table, options)
        if others:
            raise UserError(f"{table.path}: spans point into one text. Set text_keys to that one.")
        return Fields(text, keys[0], has_spans=True)

    word_keys = [options.text_keys[:1]] if options.text_keys else WORD_KEYS
    tag_keys = [(options.label_key,)] if options.label_key else TAG_KEYS
    words = match_keys(lists, word_keys) or match_keys(table.keys, word_keys)
    tags = match_keys(lists, tag_keys) or match_keys(table.keys, tag_keys)
    if not words or not tags:
        return None
    # Where spaces separate the words or the tags, only the tags tell this from classification.
    names = class_names(table.file, tags[0], options.tag_names)
    sample = [_tags(cell, names) for cell in table.column(tags[0])[:SAMPLE_ROWS]]
    tagged = [row for row in sample if len(row) > 1 and all(map(TAG.fullmatch, row))]
    has_tags = 2 * len(tagged) > len(sample) and any("O" in row for row in tagged)
    return Fields(words[0], tags[0]) if has_tags or {*words, *tags} <= set(lists) else None


def _tags(cell: Any, names: Mapping[str, str]) -> list[str]:
    tags = (
        map(cell_text, cell) if isinstance(cell, list) else re.findall(r"[^\s,]+", cell_text(cell))
    )
    return [names.get(tag, tag) for tag in tags]


def _read_tokens(fields: Fields, names: Mapping[str, str], row: Row) -> None:
    tokens = row.cells.get(fields.words)
    if isinstance(tokens, str) and tokens.startswith(("['", '["')):
        raise ValueError(f"the list in '{fields.words}' is cut off or broken")
    words = tokens if isinstance(tokens, list) else cell_text(tokens).split()
    row.label = row.cells[fields.tags] = _tags(row.cells.get(fields.tags), names)
    if row.label and len(words) != len(row.label):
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


def _split(table: Table, source: TaggedFile, spellings: dict[str, str]) -> Split:
    """Spell all tags alike and convert them to IOB2. `spellings` has the types of earlier files."""
    spell = cache(partial(spell_tag, types=spellings))
    word_lines = source.word_lines or [[row.line] * len(row.texts) for row in table.rows]
    for row, lines in zip(table.rows, word_lines, strict=True):
        for line, tag in zip(lines, row.label, strict=True):
            if not spell(tag):
                fix = (
                    "If tags are numbered, set tag_names to their names in order: O,B-PER,I-PER"
                    if tag.isdecimal()
                    else "Write O, or B-, I-, E- or S- and a type"
                )
                raise UserError(f"{table.path}, line {line}: {tag!r:.40} is not a tag. {fix}.")
        row.label = list(map(spell, row.label))
    scheme = scheme_of([row.label for row in table.rows])
    if ill_formed := [row for row in table.rows if in_scheme(row.label, scheme) != row.label]:
        table.file.notes.append(
            f"{len(ill_formed):,} sentence(s) break the rules of {scheme}, the first at line "
            f"{ill_formed[0].line}; a tag that continues no entity is read as beginning one"
        )
    for row in table.rows:
        row.label = JOINER.join(in_scheme(row.label, "IOB2"))
    return replace(Split.of_table(table), source=replace(source, scheme=scheme))


def write_tagged(stem: Path, split: Split, answers: Sequence[str | None], as_given: bool) -> Path:
    """Write the user's file again, with one more column or field. Return the new file.

    The tags are put into the file's scheme, unless they are to stay `as_given`.
    """
    source: TaggedFile = split.source
    predicted: list[Any] = [
        answer.split(JOINER) if answer else ["O"] * len(words)
        for words, answer in zip(split.texts, answers, strict=True)
    ]
    if source.scheme != "IOB2" and not as_given:
        predicted = [in_scheme(tags, source.scheme) for tags in predicted]
    if source.conll:
        path = stem.with_name(stem.name + (source.suffix or ".conll"))
        ownership.write_text(path, "".join(_with_column(source, source.conll, predicted)))
        return path

    if source.fields.has_spans:
        texts = [record[source.fields.words] for record in split.records]
        predicted = list(map(as_spans, texts, map(locate, texts, split.texts), predicted))
    records = [
        {**record, "prediction": answer}
        for record, answer in zip(split.records, predicted, strict=True)
    ]
    if source.suffix != ".parquet":
        return write_rows(stem.with_name(f"{stem.name}.jsonl"), records)
    types = column_types(records, {})
    return write_rows(stem.with_name(f"{stem.name}.parquet"), records, types=types)


def as_spans(
    text: str, places: Sequence[tuple[int, int]], tags: Sequence[str]
) -> list[dict[str, Any]]:
    """Return the entities that tags mark in a text. `places` has each word's start and end."""
    bounds = [(name, places[first][0], places[stop - 1][1]) for name, first, stop in entities(tags)]
    return [
        {"text": text[start:end], "type": name, "start": start, "end": end}
        for name, start, end in bounds
    ]


def _with_column(
    source: TaggedFile, columns: Columns, predicted: Sequence[Sequence[str]]
) -> Iterator[str]:
    added = {columns.header_line: "prediction"}
    for numbers, tags in zip(source.word_lines, predicted, strict=True):
        added |= zip(numbers, tags, strict=True)
    for number, line in source.lines:
        if number in added or (line.startswith(DOCUMENT_START) and len(columns.cells(line)) > 1):
            cell = added.get(number, "O")
            if columns.separator != "\t" and columns.separator in cell:
                cell = '"' + cell.replace('"', '""') + '"'
            line = line.rstrip(columns.separator + " \t") + columns.separator + cell
        yield line + "\n"
