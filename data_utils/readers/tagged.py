"""Sentences with a tag for each word: CoNLL columns, or records with lists of tokens and tags."""

import csv
import logging
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, NamedTuple

from data_utils.readers import labelled
from data_utils.readers.formats import format_of
from data_utils.readers.reading import MAX_RECORD_CHARS, InputFile
from data_utils.readers.tables import records
from data_utils.support.errors import UserError

log = logging.getLogger(__name__)

WORD_KEYS = [(key,) for key in ("tokens", "words", "token", "word", "form", "text", "sentence")]
TAG_KEYS = [
    (key,)
    for key in (
        "ner_tags",
        "tags",
        "ner",
        "bio_tags",
        "iob_tags",
        "labels",
        "ner_tag",
        "tag",
        "label",
    )
]
SENTENCE_KEYS = [(key,) for key in ("sentence #", "sentence_id", "sentence_idx", "sent_id")]
# In order of preference. A space stands for any run of spaces and tabs.
SEPARATORS = "\t ,;|"
TAG = re.compile(r"(?P<place>[BIESLU])(?:[-_](?P<type>\S[^\t\r\n]*))?|O", re.IGNORECASE)
DOCUMENT_START = "-DOCSTART-"
SAMPLE_LINES = 1000
MAX_SENTENCE_WORDS = 1_000_000


class Keys(NamedTuple):
    """What the user says of a file. A CoNLL column goes by its header, or by its number from 1."""

    words: str | None = None
    tags: str | None = None
    tag_names: Sequence[str] = ()  # What numbered tags mean.


UNAIDED = Keys()


@dataclass(frozen=True)
class Sentence:
    words: list[str]
    tags: list[str]  # As the file has them, but with names for numbers where those are known.
    lines: list[int]  # Of each word.
    starts_document: bool = False  # It follows a -DOCSTART- line.
    record: Mapping[str, Any] | None = None


@dataclass(frozen=True)
class Fields:
    """Where a file of records has its words and tags."""

    words: str
    tags: str
    names: Mapping[str, str]  # Of numbered tags.


@dataclass(frozen=True)
class Columns:
    """How a CoNLL file is laid out."""

    separator: str
    quoted: bool = False  # By CSV's rules. Otherwise a quotation mark is a word.
    width: int = 2
    words: int = 0
    tags: int = 1
    sentence: int | None = None  # A column of sentence numbers, in place of blank lines.
    header_line: int = 0
    has_other_tags: bool = False  # The user has not said which of several columns to read.
    names: Mapping[str, str] | None = None

    def cells(self, line: str) -> list[str]:
        if self.quoted and '"' in line and _follows_csv(line, self.separator):
            cells = next(csv.reader([line], delimiter=self.separator, skipinitialspace=True))
        elif self.separator == " ":
            cells = re.split("[ \t]+", line.strip(" \t"))
        else:
            cells = line.split(self.separator)
        cells = [cell.strip(" \t") for cell in cells]
        while cells and not cells[-1]:
            cells.pop()
        # A word such as 1,000 may hold the separator.
        is_too_wide = self.separator in ",;|" and self.width == 2 < len(cells)
        if is_too_wide and not any(map(TAG.fullmatch, cells[1:-1])):
            return [self.separator.join(cells[:-1]), cells[-1]]
        return cells


def layout_of(file: InputFile, keys: Keys = UNAIDED) -> Fields | Columns | None:
    """Where the file has its words and tags; None if it is no file of tagged sentences."""
    kind = format_of(file)
    if kind in ("jsonl", "json", "parquet", "arrow"):
        found = records(file.anew(), kind)
        return next((_fields(file, record, keys) for _, record in found), None)
    if kind not in ("text", "csv"):
        return None
    lines = file.head.split("\n", SAMPLE_LINES)[:SAMPLE_LINES]
    names = {str(number): name for number, name in enumerate(keys.tag_names)}
    fits = [_fit(lines, separator, names) for separator in file.reading.delim or SEPARATORS]
    _, columns, tag_columns = max(fits, key=lambda fit: fit[0])
    return _name_columns(file, lines, columns, tag_columns, keys) if tag_columns else None


def sentences(file: InputFile, layout: Fields | Columns) -> Iterator[Sentence]:
    """The file's sentences, one at a time. One that holds a bad line is a bad record."""
    return (
        _from_records(file, layout) if isinstance(layout, Fields) else _from_columns(file, layout)
    )


def spell(tag: str, types: dict[str, str]) -> str | None:
    """A tag in the form B-PER, or None if it is no tag. `types` keeps the first spellings."""
    parts = TAG.fullmatch(tag)
    if not parts or not parts["type"]:
        return tag.upper() if parts else None
    spelling = types.setdefault(labelled.plain(parts["type"]), parts["type"])
    return f"{parts['place'].upper()}-{spelling}"


def _fields(file: InputFile, record: Mapping[str, Any], keys: Keys) -> Fields | None:
    lists = [key for key, value in record.items() if isinstance(value, list)]
    others = [key for key in record if key not in lists]
    has_text = labelled.match_keys(others, labelled.TEXT_KEYS)
    classifies = has_text and labelled.match_keys(others, labelled.LABEL_KEYS)
    words = labelled.match_keys(lists, [(keys.words,)] if keys.words else WORD_KEYS)
    tags = labelled.match_keys(lists, [(keys.tags,)] if keys.tags else TAG_KEYS)
    if not words or not tags or (classifies and not keys.tags):
        return None
    names = {str(number): name for number, name in enumerate(keys.tag_names)}
    return Fields(words[0], tags[0], names or labelled.stored_names(file.path, tags[0]))


def _from_records(file: InputFile, fields: Fields) -> Iterator[Sentence]:
    for line, record in records(file, format_of(file)):
        words, tags = record.get(fields.words), record.get(fields.tags)
        if not isinstance(words, list) or not isinstance(tags, list):
            file.bad_record(line, f"'{fields.words}' and '{fields.tags}' should both be lists")
        elif len(words) != len(tags):
            file.bad_record(
                line,
                f"{len(words)} token(s) in '{fields.words}', but {len(tags)} in '{fields.tags}'",
            )
        elif not all(isinstance(word, str | int | float) for word in words):
            file.bad_record(line, f"'{fields.words}' holds something that is not text")
        elif words and words != [DOCUMENT_START]:
            named = [fields.names.get(str(tag), str(tag)).strip() for tag in tags]
            yield Sentence(
                [str(word).strip(" ") for word in words], named, [line] * len(words), record=record
            )


def _follows_csv(line: str, separator: str) -> bool:
    cell = rf' *+"(?:[^"]|"")*+"|[^"{separator}]*+'
    return bool(re.fullmatch(rf"(?:{cell})(?:[{separator}](?:{cell}))*+", line))


def _fit(
    lines: Sequence[str], separator: str, names: Mapping[str, str]
) -> tuple[int, Columns, list[int]]:
    """How many lines a separator explains, the layout that it gives, and the columns of tags."""
    quoted = separator != " " and all(
        _follows_csv(line, separator) for line in lines if '"' in line
    )
    rows = [cells for cells in map(Columns(separator, quoted, width=0).cells, lines) if cells]
    rows = [
        row for row in rows if not (row[0].startswith("#") and not any(map(TAG.fullmatch, row)))
    ]
    width = max(Counter(map(len, rows)).items(), key=lambda pair: pair[1], default=(0, 0))[0]
    full = [row for row in rows if len(row) == width]
    found = {}
    for column in range(width if width > 1 else 0):
        tags = list(filter(TAG.fullmatch, (names.get(row[column], row[column]) for row in full)))
        # Classes may be called O, B or E-mail too, so one sign is not enough. Texts of several
        # words tell against tags.
        signs = [
            "O" in map(str.upper, tags),
            any(len(tag) > 1 for tag in tags),
            "" in map(str.strip, lines[:-1]),
        ]
        has_words = any(
            2 * sum(" " in row[at] for row in full) < len(full)
            for at in range(width)
            if at != column
        )
        is_prose = any(
            2 * sum(row[at].count(" ") > 1 for row in full) > len(full) for at in range(width)
        )
        if 2 * len(tags) > len(rows) and sum(signs) > 1 and has_words and not is_prose:
            found[column] = len(tags)
    return (
        max(found.values(), default=0),
        Columns(separator, quoted, width, names=names),
        list(found),
    )


def _name_columns(
    file: InputFile, lines: Sequence[str], columns: Columns, tags: list[int], keys: Keys
) -> Columns:
    rows = [
        (line, row)
        for line, row in enumerate(map(columns.cells, lines), 1)
        if len(row) == columns.width
    ]
    tag_keys = [*TAG_KEYS, *([(keys.tags,)] if keys.tags and not keys.tags.isdecimal() else [])]
    headers = (one for one in islice(rows, 3) if not TAG.fullmatch(one[1][tags[-1]]))
    header_line, header = next(
        (one for one in headers if labelled.match_keys(one[1], tag_keys)), (0, [])
    )

    def column(given: str | None, usual: Sequence[Sequence[str]], default: Any) -> Any:
        found = labelled.match_keys(header, [(given,)] if given else usual)
        if found:
            return header.index(found[0])
        if given and given not in [str(number + 1) for number in range(columns.width)]:
            raise UserError(
                f"{file.path} has no column '{given}'. Give its number, from 1 to {columns.width}."
            )
        return int(given) - 1 if given else default

    others = [at for at in range(columns.width) if at not in tags]
    uncounted = [
        at for at in others if sum(row[at].isdecimal() for _, row in rows) <= 0.9 * (len(rows) - 1)
    ]
    words = column(keys.words, WORD_KEYS, [*uncounted, *others, 0][0])
    chosen = column(keys.tags, TAG_KEYS, tags[-1])
    columns = replace(columns, has_other_tags=len(tags) > 1 and not keys.tags)
    sentence = column(None, SENTENCE_KEYS, None)
    return replace(columns, words=words, tags=chosen, sentence=sentence, header_line=header_line)


def _from_columns(file: InputFile, columns: Columns) -> Iterator[Sentence]:
    names = columns.names or {}
    for starts_document, rows in _blocks(file, columns):
        for line, row in rows:
            if len(row) != columns.width or not row[columns.words]:
                shown = columns.separator.join(row)
                file.bad_record(
                    line, f"{shown!r:.60} is not a word with its tag, in {columns.width} columns"
                )
                break
            if not file.decodable("".join(row), line):
                break
        else:
            words, tags = ([row[at] for _, row in rows] for at in (columns.words, columns.tags))
            yield Sentence(
                words,
                [names.get(tag, tag) for tag in tags],
                [line for line, _ in rows],
                starts_document,
            )


def _blocks(
    file: InputFile, columns: Columns
) -> Iterator[tuple[bool, list[tuple[int, list[str]]]]]:
    """Whether each sentence begins a document, and its numbered rows."""
    rows: list[tuple[int, list[str]]] = []
    header, number, size = None, None, 0
    has_begun = starts_document = False
    for line, text in file.lines(checked=False):
        row = columns.cells(text.rstrip("\n"))
        if line <= columns.header_line or row == header:  # Joined files repeat their header.
            header, row = row if line <= columns.header_line else header, []
        fits = len(row) == columns.width
        is_marker = DOCUMENT_START in row[: columns.words + 1]
        is_renumbered = (
            fits and columns.sentence is not None and row[columns.sentence] not in ("", number)
        )
        if rows and (is_marker or is_renumbered or (not row and columns.sentence is None)):
            yield starts_document, rows
            rows, starts_document = [], False
        if is_renumbered:
            number = row[columns.sentence or 0]
        if is_marker:
            starts_document = True
        elif not row or (
            not rows and row[0].startswith("#") and not (fits and _is_tag(row, columns))
        ):
            continue  # It is a blank line or a comment.
        elif not has_begun and not fits and not any(map(TAG.fullmatch, [row[0], row[-1]])):
            log.warning(
                "%s, line %d: %.60r is taken as a title, and left out",
                file.path,
                line,
                text.strip(),
            )
        else:
            has_begun, size = True, len(text) + (size if rows else 0)
            rows.append((line, row))
            if size > MAX_RECORD_CHARS or len(rows) > MAX_SENTENCE_WORDS:
                raise UserError(
                    f"{file.path}, line {rows[0][0]}: the sentence is longer than the limit of "
                    f"{MAX_SENTENCE_WORDS:,} words or {MAX_RECORD_CHARS:,} characters. End each "
                    "sentence with a blank line."
                )
    if rows:
        yield starts_document, rows


def _is_tag(row: Sequence[str], columns: Columns) -> bool:
    return row[columns.tags] in (columns.names or {}) or bool(TAG.fullmatch(row[columns.tags]))
