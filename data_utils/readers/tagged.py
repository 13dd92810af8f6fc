"""Sentences with a tag for each word, in CoNLL's columns.

A sentence ends at a blank line, at a new id in a column of sentence ids, or where a word counter
restarts. Tabs, spaces, commas, semicolons or bars separate the columns. If two columns hold
entities, `label_key` chooses one by its number from 1, and `text_keys` chooses the words.
"""

import csv
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby, islice
from typing import Any

from data_utils.readers.cells import Choices, each_of, match_keys
from data_utils.readers.formats import format_of
from data_utils.readers.messages import list_names
from data_utils.readers.reading import MAX_RECORD_CHARS, InputFile, Record
from data_utils.support.errors import UserError

WORD_KEYS = each_of("tokens words token word form text sentence")
TAG_KEYS = each_of("ner_tags tags ner bio_tags iob_tags labels ner_tag tag label")
SENTENCE_KEYS = [("sentence #",), *each_of("sentence_id sentence_idx sent_id")]
# In order of preference. A space stands for any run of spaces and tabs.
SEPARATORS = "\t ,;|"
TAG = re.compile(r"(?P<place>[BIMESLU])(?:[-_](?P<type>\S[^\t\r\n]*))?|O", re.IGNORECASE)
DOCUMENT_START = "-DOCSTART-"
SAMPLE_LINES = 1000
MAX_SENTENCE_WORDS = 1_000_000


@dataclass(frozen=True)
class Sentence:
    words: list[str]
    tags: list[str]  # As the file has them, but with names for numbers where those are known.
    lines: list[int]  # Of each word.
    starts_document: bool = False  # It follows a -DOCSTART- line.

    def as_row(self) -> tuple[int, Record]:
        return self.lines[0], {"tokens": self.words, "tags": self.tags}


@dataclass(frozen=True)
class Columns:
    """How a CoNLL file is laid out."""

    separator: str
    quoted: bool = False  # By CSV's rules. Otherwise a quotation mark is a word.
    width: int = 2
    words: int = 0
    tags: int = 1
    sentence: int | None = None  # A column of sentence numbers, in place of blank lines.
    first_count: tuple[int, str] | None = None  # Or one that counts words, and its first number.
    header_line: int = 0
    rivals: Sequence[str] = ()  # The columns of tags, if nothing says which of them is meant.
    names: Mapping[str, str] = field(default_factory=dict)  # Of numbered tags.

    def is_tag(self, cell: str) -> bool:
        return cell in self.names or bool(TAG.fullmatch(cell))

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
        # A type such as "Company name" may hold a space.
        last, beyond = cells[self.width - 1 : self.width], cells[self.width :]
        is_typed = self.separator == " " and last and re.match(r"[A-Z][-_]\S", last[0])
        if is_typed and not any(map(TAG.fullmatch, beyond)):
            return [*cells[: self.width - 1], " ".join(last + beyond)]
        return cells


def layout_of(
    file: InputFile,
    word_key: str | None = None,
    tag_key: str | None = None,
    tag_names: Sequence[str] = (),
) -> Columns | None:
    """Return where the file has its words and tags, or None if it is not a CoNLL file.

    A key is a column's header, or its number from 1. `tag_names` says what numbered tags mean.
    """
    if format_of(file) not in ("text", "csv", "conll"):
        return None
    lines = file.head.split("\n", SAMPLE_LINES)[:SAMPLE_LINES]
    names = {str(number): name for number, name in enumerate(tag_names)}
    fits = [_fit(lines, separator, names) for separator in file.reading.delim or SEPARATORS]
    _, columns, tags = max(fits, key=lambda fit: fit[0])
    return _name_columns(file, lines, columns, tags, word_key, tag_key) if tags else None


def _follows_csv(line: str, separator: str) -> bool:
    cell = rf' *+"(?:[^"]|"")*+"|[^"{separator}]*+'
    return bool(re.fullmatch(rf"(?:{cell})(?:[{separator}](?:{cell}))*+", line))


def _fit(
    lines: Sequence[str], separator: str, names: Mapping[str, str]
) -> tuple[int, Columns, list[int]]:
    """Return how many lines a separator fits, the layout that it gives, and the tag columns."""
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
    file: InputFile,
    lines: Sequence[str],
    columns: Columns,
    tags: list[int],
    word_key: str | None,
    tag_key: str | None,
) -> Columns:
    rows = [
        (line, row)
        for line, row in enumerate(map(columns.cells, lines), 1)
        if len(row) == columns.width
    ]
    tag_keys = [*TAG_KEYS, *([(tag_key,)] if tag_key and not tag_key.isdecimal() else [])]
    headers = (row for row in islice(rows, 3) if not columns.is_tag(row[1][tags[-1]]))
    header_line, header = next((row for row in headers if match_keys(row[1], tag_keys)), (0, []))

    def column(given: str | None, usual: Choices, default: Any) -> Any:
        found = match_keys(header, [(given,)] if given else usual)
        if found:
            return header.index(found[0])
        if given and given not in [str(number + 1) for number in range(columns.width)]:
            raise UserError(
                f"{file.path} has no column '{given}'. Give its number, from 1 to {columns.width}."
            )
        return int(given) - 1 if given else default

    cells = list(zip(*(row for line, row in rows if line > header_line), strict=True))
    others = [at for at in range(columns.width) if at not in tags]
    counted = [at for at in others if sum(map(str.isdecimal, cells[at])) > 0.9 * len(cells[at]) - 1]
    # Where blank lines do not end the sentences, a column of ids or of word numbers may.
    are_filled = (bool(columns.cells(line)) for line in lines[header_line:])
    blocks = sum(is_filled for is_filled, _ in groupby(are_filled))
    can_mark = others if len(others) > 1 else []
    ids = [at for at in can_mark if _runs(cells[at]) > blocks]
    counters = [
        at
        for at in can_mark
        if at in counted and blocks == 1 and cells[at][:2] in (("0", "1"), ("1", "2"))
    ]
    wordy = [at for at in others if at not in counted + ids]
    # CoNLL-2003 has a column of noun and verb phrases beside its entities.
    entities = [at for at in tags if not {"B-NP", "I-NP"} & set(cells[at])] or tags
    chosen = column(tag_key, TAG_KEYS, None)
    seen = [dict.fromkeys(tag for tag in cells[at] if columns.is_tag(tag)) for at in entities]
    shown = [f"{at + 1} ({list_names(own, 5)})" for at, own in zip(entities, seen, strict=True)]
    return replace(
        columns,
        words=column(word_key, WORD_KEYS, [*wordy, *others, 0][0]),
        tags=entities[-1] if chosen is None else chosen,
        rivals=shown if chosen is None and shown[1:] else [],
        sentence=column(None, SENTENCE_KEYS, ids[-1] if ids and not counters else None),
        first_count=(counters[0], cells[counters[0]][0]) if counters else None,
        header_line=header_line,
    )


def _runs(cells: Sequence[str]) -> int:
    """Count the values if each fills one run of several rows, as ids do. Otherwise return 0."""
    runs = [value for value, _ in groupby(filter(None, cells))]
    return len(runs) if len(runs) == len(set(runs)) <= len(cells) / 2 else 0


def sentences(file: InputFile, columns: Columns) -> Iterator[Sentence]:
    """Yield the file's sentences. A sentence with a bad line is a bad record."""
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
            words = [row[columns.words] for _, row in rows]
            tags = [columns.names.get(row[columns.tags], row[columns.tags]) for _, row in rows]
            yield Sentence(words, tags, [line for line, _ in rows], starts_document)


def _blocks(
    file: InputFile, columns: Columns
) -> Iterator[tuple[bool, list[tuple[int, list[str]]]]]:
    """Yield whether each sentence begins a document, with its numbered rows."""
    rows: list[tuple[int, list[str]]] = []
    header, number, size = None, None, 0
    starts_document = False
    for line, text in file.lines(checked=False):
        row = columns.cells(text.rstrip("\r\n"))
        if line <= columns.header_line or row == header:  # Joined files repeat their header.
            header, row = row if line <= columns.header_line else header, []
        fits = len(row) == columns.width
        is_marker = DOCUMENT_START in row[: columns.words + 1]
        is_renumbered = (
            fits and columns.sentence is not None and row[columns.sentence] not in ("", number)
        )
        counts_anew = columns.first_count in list(enumerate(row))
        is_blank = not row and columns.sentence is None
        if rows and (is_marker or is_renumbered or counts_anew or is_blank):
            yield starts_document, rows
            rows, starts_document = [], False
        if is_renumbered:
            number = row[columns.sentence or 0]
        has_tag = fits and columns.is_tag(row[columns.tags])
        if is_marker:
            starts_document = True
        elif row and (rows or has_tag or not row[0].startswith("#")):  # It is not a comment.
            size = len(text) + (size if rows else 0)
            rows.append((line, row))
            if size > MAX_RECORD_CHARS or len(rows) > MAX_SENTENCE_WORDS:
                raise UserError(
                    f"{file.path}, line {rows[0][0]}: the sentence is longer than the limit of "
                    f"{MAX_SENTENCE_WORDS:,} words or {MAX_RECORD_CHARS:,} characters. End each "
                    "sentence with a blank line."
                )
    if rows:
        yield starts_document, rows
