"""Tasks whose files hold words with tags: CoNLL's columns, or records with lists."""

import json
import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from data_utils.readers import tagged
from data_utils.readers.reading import InputFile, read_lines
from data_utils.readers.tagged import DOCUMENT_START, Columns, Fields, Sentence
from data_utils.support import ownership
from data_utils.support.errors import UserError
from glue_eval.config import ExtraTask
from glue_eval.formats.entities import JOINER, Scheme, in_scheme, scheme_of
from glue_eval.splits import Split, TaskFiles

log = logging.getLogger(__name__)

LONGEST_LIKELY_SENTENCE = 2000  # words


@dataclass(frozen=True)
class TaggedFile:
    """What is needed to write a file again, with predictions."""

    layout: Fields | Columns
    scheme: Scheme
    sentences: list[Sentence]
    lines: list[tuple[int, str]]  # Those of a CoNLL file, with their numbers.
    suffix: str


def layout_of(path: Path, options: ExtraTask) -> Fields | Columns | None:
    """Where a file has its words and tags; None if it has none."""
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
    return TaskFiles(splits, classes, [], notes)


def _tags_in(split: Split) -> set[str]:
    return set(JOINER.join(split.labels).split(JOINER)) - {"O"}


def _read_file(
    path: Path, options: ExtraTask, spellings: dict[str, str], notes: list[str]
) -> Split:
    layout = layout_of(path, options)
    if not layout:
        raise UserError(
            f"{path} holds no words with tags, as a tagging task's files must. Check its columns."
        )
    file = InputFile(path, options.reading)
    sentences = list(tagged.sentences(file, layout))
    file.warn_of_skipped()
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
        # This is said before the long work, since a stray blank line may be the cause.
        log.warning("%s", notes[-1])
    if file.skipped:
        notes.append(f"skipped {file.skipped:,} sentence(s) of {path.name} that could not be read.")
    lines = []
    if isinstance(layout, Columns):
        notes += _check_columns(path, layout, sentences)
        lines = list(read_lines(path, file.reading))
    source = TaggedFile(layout, scheme, sentences, lines, file.suffix)
    labels = [JOINER.join(in_scheme(own, "IOB2")) for own in tags]
    return Split([path], [tuple(one.words) for one in sentences], labels, file.skipped, source)


def _check_columns(path: Path, layout: Columns, sentences: Sequence[Sentence]) -> Iterator[str]:
    """Notes on what is doubtful in a CoNLL file."""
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
    if layout.has_other_tags:
        yield (
            f"the tags of {path.name} are read from column {layout.tags + 1}; "
            "label_key changes that."
        )


def _spell_tags(
    path: Path, sentences: Sequence[Sentence], spellings: dict[str, str]
) -> list[list[str]]:
    """Each sentence's tags in one spelling. `spellings` holds the types met before, in any file."""
    spelt: dict[str, str] = {}
    for sentence in sentences:
        for line, tag in zip(sentence.lines, sentence.tags, strict=True):
            usual = spelt.get(tag) or tagged.spell(tag, spellings)
            if not usual:
                mend = (
                    "If tags are numbered, set tag_names to their names in order: O,B-PER,I-PER"
                    if tag.isdecimal()
                    else "Write O, or B-, I-, E- or S- and a type"
                )
                raise UserError(f"{path}, line {line}: {tag!r:.40} is no tag. {mend}.")
            spelt[tag] = usual
    return [[spelt[tag] for tag in sentence.tags] for sentence in sentences]


def write_tagged(
    stem: Path, source: TaggedFile, answers: Sequence[str | None], as_given: bool
) -> Path:
    """Write the user's file again, with one more column or field. Returns the new file.

    The tags are put into the file's scheme, unless they are to stay `as_given`.
    """
    predicted = [
        answer.split(JOINER) if answer else ["O"] * len(sentence.words)
        for sentence, answer in zip(source.sentences, answers, strict=True)
    ]
    if source.scheme != "IOB2" and not as_given:
        predicted = [in_scheme(tags, source.scheme) for tags in predicted]
    if isinstance(source.layout, Columns):
        path = stem.with_name(stem.name + (source.suffix or ".conll"))
        ownership.write_text(path, "".join(_with_column(source, source.layout, predicted)))
        return path

    records = [
        {**(sentence.record or {}), source.layout.tags: sentence.tags, "prediction": tags}
        for sentence, tags in zip(source.sentences, predicted, strict=True)
    ]
    if source.suffix == ".parquet":
        from pyarrow import Table, parquet

        path = stem.with_name(f"{stem.name}.parquet")
        with ownership.writing_file(path) as draft:
            parquet.write_table(Table.from_pylist(records), draft)
        return path
    path = stem.with_name(f"{stem.name}.jsonl")
    lines = [json.dumps(record, ensure_ascii=False, default=str) + "\n" for record in records]
    ownership.write_text(path, "".join(lines))
    return path


def _with_column(
    source: TaggedFile, columns: Columns, predicted: Sequence[Sequence[str]]
) -> Iterator[str]:
    added = {columns.header_line: "prediction"}
    for sentence, tags in zip(source.sentences, predicted, strict=True):
        added |= zip(sentence.lines, tags, strict=True)
    for number, line in source.lines:
        if number in added or (line.startswith(DOCUMENT_START) and len(columns.cells(line)) > 1):
            cell = added.get(number, "O")
            if columns.separator != "\t" and columns.separator in cell:
                cell = '"' + cell.replace('"', '""') + '"'
            line = line.rstrip(columns.separator + " \t") + columns.separator + cell
        yield line + "\n"
