"""Tasks whose files hold words with tags: CoNLL's columns, or records with lists or spans."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from data_utils.readers import tagged
from data_utils.readers.options import ExtraTask
from data_utils.readers.reading import InputFile, read_lines
from data_utils.readers.tagged import DOCUMENT_START, Columns, Sentence
from data_utils.support import ownership
from data_utils.support.errors import UserError
from glue_eval.formats.entities import JOINER, Scheme, entities, in_scheme, scheme_of, spell_tag
from glue_eval.formats.records import read_table, write_records
from glue_eval.formats.spans import word_spans
from glue_eval.formats.tagged_records import Fields, fields_of, sentences_of
from glue_eval.splits import Split, TaskFiles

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
        """The file as it would be with only these sentences."""
        word_lines = [self.word_lines[row] for row in rows]
        if isinstance(self.layout, Fields):
            return replace(self, word_lines=word_lines)
        text = dict(self.lines)
        header = [self.layout.header_line] if self.layout.header_line else []
        numbers = header + [number for own in word_lines for number in [*own, -1]]
        lines = [(number, text.get(number, "")) for number in numbers]
        return replace(self, word_lines=word_lines, lines=lines)


def conll_columns(path: Path, options: ExtraTask) -> Columns | None:
    """Where a file with a word in each line has its words and tags; None for any other file."""
    words = options.text_keys[0] if options.text_keys else None
    keys = tagged.Keys(words, options.label_key, options.tag_names)
    return tagged.layout_of(InputFile(path, options.reading), keys)


def read_tagged(paths: Mapping[str, Path], options: ExtraTask) -> TaskFiles:
    """The sentences of a task's files, by role. A label is a sentence's IOB2 tags, joined."""
    spellings: dict[str, str] = {}
    notes: list[str] = []
    splits = {role: _read_file(path, options, spellings, notes) for role, path in paths.items()}
    first, *others = splits.values()
    tags = _tags_in(first)
    if "train" in paths and not tags:
        raise UserError(
            f"every word of {paths['train']} has the tag O. "
            "Check that label_key is the column of tags."
        )
    for split in others:
        unseen = {tag[2:] for tag in _tags_in(split)} - {tag[2:] for tag in tags}
        if unseen and "train" in paths:
            types = ", ".join(sorted(unseen))
            notes.append(f"{split.files[0].name} has types that training lacks: {types:.200}.")
    classes = ["O", *sorted(tags, key=lambda tag: (tag[2:], tag))]
    layout = first.source.layout
    return TaskFiles(splits, classes, [layout.words] if isinstance(layout, Fields) else [], notes)


def _tags_in(split: Split) -> set[str]:
    return set(JOINER.join(split.labels).split(JOINER)) - {"O"}


def _read_file(
    path: Path, options: ExtraTask, spellings: dict[str, str], notes: list[str]
) -> Split:
    layout: Fields | Columns | None = conll_columns(path, options)
    if isinstance(layout, Columns):
        file = InputFile(path, options.reading)
        sentences = list(tagged.sentences(file, layout))
        notes += _check_columns(file, layout, sentences)
        records = [{"tokens": one.words, "tags": one.tags} for one in sentences]
        lines, skipped = list(read_lines(path, file.reading)), file.skipped
    else:
        table = read_table(path, options)
        layout = fields_of(table, options.model_copy(update={"kind": "tagging"}))
        if not layout:
            raise UserError(
                f"{path} holds no words with tags, nor texts with spans, as a tagging task's files "
                f"must. Set text_keys and label_key to two of: {', '.join(table.keys):.300}."
            )
        found = list(sentences_of(table, layout, notes))
        sentences, records = [one for one, _ in found], [record for _, record in found]
        file, lines, skipped = table.file, [], table.skipped
        notes += table.notes
    if not sentences:
        raise UserError(f"{path} holds no sentences.")
    tags = _spell_tags(path, sentences, spellings)
    scheme = scheme_of(tags)
    ill_formed = [
        sentence
        for sentence, own in zip(sentences, tags, strict=True)
        if in_scheme(own, scheme) != own
    ]
    if ill_formed:
        notes.append(
            f"{len(ill_formed):,} sentence(s) of {path.name} break the rules of {scheme}, the "
            f"first at line {ill_formed[0].lines[0]}; a tag that continues no entity is read as "
            "beginning one."
        )
    source = TaggedFile(layout, scheme, [one.lines for one in sentences], lines, file.suffix)
    labels = [JOINER.join(in_scheme(own, "IOB2")) for own in tags]
    texts = [tuple(one.words) for one in sentences]
    return Split([path], texts, labels, skipped, source, records=records)


def _check_columns(
    file: InputFile, layout: Columns, sentences: Sequence[Sentence]
) -> Iterator[str]:
    """Refuses what is ambiguous in a CoNLL file, and gives notes on what is doubtful."""
    path = file.path
    if layout.rival_tags:
        rows = [row for row in map(layout.cells, file.head.split("\n")) if len(row) == layout.width]
        shown = []
        for at in [*layout.rival_tags, layout.tags]:
            tags = dict.fromkeys(row[at] for row in rows if layout.is_tag(row[at]))
            shown.append(f"{at + 1} ({', '.join(tags):.60})")
        raise UserError(
            f"{path} has tags in the columns {' and '.join(shown)}. Set label_key to the number "
            "of the one to learn."
        )
    if file.skipped:
        first = file.first_skipped
        yield f"skipped {file.skipped:,} sentence(s) of {path.name} as bad, the first at {first}"
    if not sentences:
        return
    longest = max(sentences, key=lambda sentence: len(sentence.words))
    if len(longest.words) == 1 < len(sentences):
        raise UserError(
            f"{path}, line {sentences[0].lines[0] + 1}: a blank line follows every word. "
            "Leave blank lines only between sentences."
        )
    if len(longest.words) > LONGEST_LIKELY_SENTENCE:
        yield (
            f"{path.name}, line {longest.lines[0]}: no blank line ends a sentence for "
            f"{len(longest.words):,} words."
        )


def _spell_tags(
    path: Path, sentences: Sequence[Sentence], spellings: dict[str, str]
) -> list[list[str]]:
    """Each sentence's tags in one spelling. `spellings` holds the types met before, in any file."""
    spelt: dict[str, str] = {}
    for sentence in sentences:
        for line, tag in zip(sentence.lines, sentence.tags, strict=True):
            usual = spelt.get(tag) or spell_tag(tag, spellings)
            if not usual:
                mend = (
                    "If tags are numbered, set tag_names to their names in order: O,B-PER,I-PER"
                    if tag.isdecimal()
                    else "Write O, or B-, I-, E- or S- and a type"
                )
                raise UserError(f"{path}, line {line}: {tag!r:.40} is no tag. {mend}.")
            spelt[tag] = usual
    return [[spelt[tag] for tag in sentence.tags] for sentence in sentences]


def write_tagged(stem: Path, split: Split, answers: Sequence[str | None], as_given: bool) -> Path:
    """Write the user's file again, with one more column or field. Returns the new file.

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
        predicted = list(map(as_spans, texts, map(word_spans, texts), predicted))
    records = [
        {**record, "prediction": answer}
        for record, answer in zip(split.records, predicted, strict=True)
    ]
    if source.suffix == ".parquet":
        from pyarrow import Table, parquet

        path = stem.with_name(f"{stem.name}.parquet")
        with ownership.writing_file(path) as draft:
            parquet.write_table(Table.from_pylist(records), draft)
        return path
    path = stem.with_name(f"{stem.name}.jsonl")
    write_records(path, records)
    return path


def as_spans(
    text: str, places: Sequence[tuple[int, int]], tags: Sequence[str]
) -> list[dict[str, Any]]:
    """The entities that these tags mark in a text. `places` has each word's start and end."""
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
