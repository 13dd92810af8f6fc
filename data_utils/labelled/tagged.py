"""Tasks whose files hold words with tags: CoNLL's columns, or records with lists or spans."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from data_utils.labelled.entities import JOINER, Scheme, entities, in_scheme, scheme_of, spell_tag
from data_utils.labelled.spans import locate
from data_utils.labelled.splits import Split, TaskFiles
from data_utils.labelled.tagged_records import Fields, fields_of, read_sentences
from data_utils.labelled.writing import column_types, write_rows
from data_utils.readers import tagged
from data_utils.readers.annotations import read_table
from data_utils.readers.messages import list_names
from data_utils.readers.options import ExtraTask
from data_utils.readers.reading import InputFile
from data_utils.readers.table import Table
from data_utils.readers.tagged import DOCUMENT_START, Columns
from data_utils.support import ownership
from data_utils.support.errors import UserError

LONGEST_LIKELY_SENTENCE = 2000  # words


@dataclass(frozen=True)
class TaggedFile:
    """What is needed to write a file again, with predictions."""

    layout: Fields | Columns
    scheme: Scheme
    word_lines: list[list[int]]  # The line of each word of each sentence.
    lines: list[tuple[int, str]]  # Those of a CoNLL file, with their numbers.
    suffix: str

    def take(self, rows: Sequence[int]) -> "TaggedFile":
        """Return the file as it would be with only these sentences."""
        word_lines = [self.word_lines[row] for row in rows]
        if isinstance(self.layout, Fields):
            return replace(self, word_lines=word_lines)
        text = dict(self.lines)
        header = [self.layout.header_line] if self.layout.header_line else []
        numbers = header + [number for own in word_lines for number in [*own, -1]]
        lines = [(number, text.get(number, "")) for number in numbers]
        return replace(self, word_lines=word_lines, lines=lines)


def conll_columns(path: Path, options: ExtraTask) -> Columns | None:
    """Return where a CoNLL file has its words and tags, or None for any other file."""
    words = options.text_keys[0] if options.text_keys else None
    keys = tagged.Keys(words, options.label_key, options.tag_names)
    return tagged.layout_of(InputFile(path, options.reading), keys)


def read_tagged(paths: Mapping[str, Path], options: ExtraTask) -> TaskFiles:
    """Read the sentences of a task's files, by role. A label is a sentence's IOB2 tags, joined."""
    spellings: dict[str, str] = {}
    affixes: list[str] | None = None
    tables, splits = [], {}
    for role, path in paths.items():
        layout: Fields | Columns | None = conll_columns(path, options)
        if isinstance(layout, Columns):
            table, word_lines = _read_conll(InputFile(path, options.reading), layout)
        else:
            # Offsets count every character, so the cells are read exactly as they are.
            table = read_table(path, options, options.label_key, verbatim=True)
            layout = fields_of(table, options.model_copy(update={"kind": "tagging"}))
            if not layout:
                raise UserError(
                    f"{path} holds no words with tags, nor texts with spans, as a tagging task's "
                    f"files must. Set text_keys and label_key to two of: {list_names(table.keys)}."
                )
            affixes = read_sentences(table, layout, affixes)
            word_lines = [[row.line] * len(row.texts) for row in table.rows]
        splits[role] = _split(table, layout, word_lines, spellings)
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
    layout = next(iter(splits.values())).source.layout
    text_keys = [layout.words] if isinstance(layout, Fields) else []
    label_key = layout.tags if isinstance(layout, Fields) else f"column {layout.tags + 1}"
    files = TaskFiles.of_tables("tagging", text_keys, [label_key], classes, splits, tables)
    return files._replace(affixes=tuple(affixes or ()))


def _read_conll(file: InputFile, layout: Columns) -> tuple[Table, list[list[int]]]:
    """Return a table with a row for each sentence, and the line of each of their words."""
    if layout.rival_tags:
        rows = [row for row in map(layout.cells, file.head.split("\n")) if len(row) == layout.width]
        tags = [dict.fromkeys(filter(layout.is_tag, cells)) for cells in zip(*rows, strict=True)]
        shown = [
            f"{at + 1} ({list_names(tags[at], 5)})" for at in [*layout.rival_tags, layout.tags]
        ]
        raise UserError(
            f"{file.path} has tags in the columns {' and '.join(shown)}. Set label_key to the "
            "number of the one to learn."
        )
    sentences = list(tagged.sentences(file, layout))
    table = Table(file, (sentence.as_row() for sentence in sentences))
    for row in table.rows:
        row.texts, row.label = tuple(row.cells["tokens"]), row.cells["tags"]
    longest = max(table.rows, key=lambda row: len(row.texts))
    if len(longest.texts) == 1 < len(sentences):
        raise UserError(
            f"{file.path}, line {longest.line + 1}: a blank line follows every word. "
            "Leave blank lines only between sentences."
        )
    if len(longest.texts) > LONGEST_LIKELY_SENTENCE:
        file.notes.append(f"the sentence at line {longest.line} has {len(longest.texts):,} words")
    return table, [sentence.lines for sentence in sentences]


def _split(
    table: Table, layout: Fields | Columns, word_lines: list[list[int]], spellings: dict[str, str]
) -> Split:
    """Spell all tags alike and convert them to IOB2. `spellings` has the types of earlier files."""
    spell = cache(partial(spell_tag, types=spellings))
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
    scheme = scheme_of(row.label for row in table.rows)
    if ill_formed := [row for row in table.rows if in_scheme(row.label, scheme) != row.label]:
        table.file.notes.append(
            f"{len(ill_formed):,} sentence(s) break the rules of {scheme}, the first at line "
            f"{ill_formed[0].line}; a tag that continues no entity is read as beginning one"
        )
    for row in table.rows:
        row.label = JOINER.join(in_scheme(row.label, "IOB2"))
    file = table.file
    text = file.anew().lines() if isinstance(layout, Columns) else ()
    numbered = [(number, line.removesuffix("\n")) for number, line in text]
    source = TaggedFile(layout, scheme, word_lines, numbered, file.suffix)
    return replace(Split.of_table(table), source=source)


def write_tagged(stem: Path, split: Split, answers: Sequence[str | None], as_given: bool) -> Path:
    """Write the user's file again, with one more column or field. Return the new file.

    The tags are put into the file's scheme, unless they are to stay `as_given`.
    """
    source: TaggedFile = split.source
    layout = source.layout
    predicted: list[Any] = [
        answer.split(JOINER) if answer else ["O"] * len(words)
        for words, answer in zip(split.texts, answers, strict=True)
    ]
    if source.scheme != "IOB2" and not as_given:
        predicted = [in_scheme(tags, source.scheme) for tags in predicted]
    if isinstance(layout, Columns):
        path = stem.with_name(stem.name + (source.suffix or ".conll"))
        ownership.write_text(path, "".join(_with_column(source, layout, predicted)))
        return path

    if layout.has_spans:
        texts = [record[layout.words] for record in split.records]
        predicted = list(map(as_spans, texts, map(locate, texts, split.texts), predicted))
    records = [
        {**record, "prediction": answer}
        for record, answer in zip(split.records, predicted, strict=True)
    ]
    if source.suffix != ".parquet":
        return write_rows(stem.with_name(f"{stem.name}.jsonl"), records)
    return write_rows(
        stem.with_name(f"{stem.name}.parquet"), records, types=column_types(records, {})
    )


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
