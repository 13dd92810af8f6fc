"""A table of labelled rows, and which of its columns hold the texts and the label."""

import json
import math
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from data_utils.readers.formats import format_of
from data_utils.readers.options import LabelledColumns
from data_utils.readers.reading import InputFile, Record
from data_utils.readers.tables import records
from data_utils.support.errors import UserError

Choices = Sequence[Sequence[str]]  # Groups of columns, in order of preference.


def each_of(names: str) -> list[tuple[str, ...]]:
    return [(name,) for name in names.split()]


# Pairs come first, since QNLI's pair holds a `sentence`.
TEXT_KEYS = [
    ("premise", "hypothesis"),
    ("sentence1", "sentence2"),
    ("question1", "question2"),
    ("question", "sentence"),
    ("query", "title"),
    ("text_a", "text_b"),
    ("text1", "text2"),
    ("text", "text_pair"),
    ("#1 String", "#2 String"),
    *each_of("text sentence text_a"),
]
PLAIN_LABEL_KEYS = each_of("gold_label label labels is_duplicate")
LABEL_KEYS = PLAIN_LABEL_KEYS + each_of("Quality class category target score")
# Ids, pandas' index, and what annotation tools add to a row.
BOOKKEEPING = re.compile(
    r"(.*[ _.-])?(id|idx|index)|unnamed.*|_.*|comments|annotator|lead_time|.*ated_at", re.IGNORECASE
)
# Four words in a row, or a run of a script that has no spaces.
PROSE = re.compile(r"([^\W\d]\S*\s+){3}[^\W\d]|[\u0e00-\u0eff\u3040-\u9fff]{8}")
TOTAL = re.compile(r"(grand )?totals?:?", re.IGNORECASE)
SAMPLE_ROWS = 1000


class NoSuchColumn(UserError):
    """The file lacks the texts or the labels, and may be of another kind."""


class Row(NamedTuple):
    line: int
    texts: tuple[str, ...]
    label: str  # As it is spelt. It is empty if there is none.
    record: Record
    has_text: bool  # A blank has none, nor has the "Total" below a spreadsheet's rows.


class Table:
    """A file's records, each with its line. It keeps account of those that are left out."""

    def __init__(self, file: InputFile, found: Iterable[tuple[int, Record]]) -> None:
        self.file = file
        self.path = file.path
        self.records = list(found)
        self.dropped: dict[str, list[int]] = {}  # The lines that are left out, by the reason.
        if not self.records:
            raise UserError(f"{self.path} holds no rows.")

    @property
    def keys(self) -> list[str]:
        return list(dict.fromkeys(key for _, record in self.records for key in record))

    def column(self, key: str) -> list[Any]:
        return [record.get(key) for _, record in self.records]

    def keep(self, is_wanted: Callable[[Record], object], why_not: str) -> None:
        lines = [line for line, record in self.records if not is_wanted(record)]
        if len(lines) == len(self.records):
            raise UserError(f"{self.path} has only rows {why_not}. Give a labelled file.")
        if lines:
            self.dropped[why_not] = lines
            self.records = [(line, record) for line, record in self.records if is_wanted(record)]

    @property
    def skipped(self) -> int:
        return self.file.skipped + sum(map(len, self.dropped.values()))

    @property
    def notes(self) -> list[str]:
        """What was left out, and why."""
        reasons = [
            (len(lines), f"{why}, the first at line {lines[0]}.")
            for why, lines in self.dropped.items()
        ]
        reasons.append((self.file.skipped, f"as bad, the first at {self.file.first_skipped}"))
        return [
            f"skipped {rows:,} row(s) of {self.path.name} {why}" for rows, why in reasons if rows
        ]

    def find(self, choices: Choices, what: str, mend: str) -> list[str]:
        """As `match_keys`. The error names `what` is lacking, and the `mend`."""
        keys = match_keys(self.keys, choices)
        if keys:
            return keys
        wanted = " with ".join(map(repr, choices[0])) if len(choices) == 1 else f"of {what}"
        listed = ", ".join(self.keys)
        raise NoSuchColumn(
            f"{self.path} has no column {wanted}. Its keys are: {listed:.300}. {mend}."
        )

    def rows(self, text_keys: Sequence[str], label_key: str | None) -> list[Row]:
        """Each record's texts and label. Numbers become names where the file says their meaning."""
        names = stored_names(self.path, label_key)
        rows = []
        for line, record in self.records:
            cell = record.get(label_key) if label_key else None
            label, *others = cell if cell and isinstance(cell, list) else [cell or spelt(cell)]
            gaps = [key for key in text_keys if not _is_text(record.get(key))]
            if others or isinstance(label, list | dict):
                raise UserError(
                    f"{self.path}, line {line}: the label is {cell!r:.40}. Give each row one class "
                    "or number or, in fine-tuning, set kind: multilabel."
                )
            if gaps:
                self.file.bad_record(line, f"'{gaps[0]}' is {record.get(gaps[0])!r:.40}, not text")
                continue
            texts = tuple(str(record[key]) for key in text_keys)
            is_total = record is self.records[-1][1] and TOTAL.fullmatch("".join(texts).strip())
            has_text = any(map(str.strip, texts)) and not is_total
            rows.append(Row(line, texts, names.get(spelt(label), spelt(label)), record, has_text))
        for column, key in enumerate(text_keys):
            if not any(row.texts[column].strip() for row in rows):
                raise UserError(f"{self.path}: '{key}' is empty in every row. Set text_keys.")
        return rows


def read_table(path: Path, columns: LabelledColumns) -> Table:
    """A file's records, without those whose label an annotator turned down, as Prodigy marks it."""
    if not path.is_file():
        raise UserError(f"there is no file '{path}'.")
    file = InputFile(path, columns.reading)
    table = Table(file, records(file, format_of(file)))
    for key in match_keys(table.keys, [("answer",)]) or []:
        answers = {plain(spelt(answer)) for answer in table.column(key)} - {""}
        if answers and answers <= {"accept", "reject", "ignore"}:
            _keep_accepted(table, key, is_label=plain(columns.label_key or "") == "answer")
    return table


def _keep_accepted(table: Table, key: str, is_label: bool) -> None:
    asks_yes_or_no = "label" in table.keys and len(set(map(str, table.column("label")))) == 1
    if asks_yes_or_no and not is_label and "reject" in table.column(key):
        raise UserError(
            f"every row of {table.path} has one label, which '{key}' accepts or rejects. "
            f"Set label_key: {key} to learn that."
        )
    kept = ("accept", "reject") if is_label else ("accept",)
    table.keep(lambda record: plain(spelt(record.get(key))) in kept, f"whose '{key}' is not accept")


def text_keys_of(table: Table, columns: LabelledColumns) -> list[str]:
    """The columns that the user named, or a usual pair, or the only column of text."""
    mend = "Set text_keys to the right one or two"
    if columns.text_keys:
        return table.find([columns.text_keys], "text", mend)
    named = match_keys(table.keys, TEXT_KEYS) or []
    if len(named) == 2:
        return named
    labels = match_keys(table.keys, [(columns.label_key,)] if columns.label_key else LABEL_KEYS)
    others = [key for key in table.keys if key not in named + (labels or [])]
    texts = named + [key for key in others if _holds_prose(table, key)]
    if len(texts) > 1:
        raise UserError(f"{table.path} has text in several columns: {', '.join(texts)}. {mend}.")
    return texts or table.find(TEXT_KEYS, "text", mend)


def label_key_of(table: Table, columns: LabelledColumns, text_keys: Sequence[str]) -> str:
    """The column that the user named, or the one with a usual name, or the only one left."""
    mend = "Set label_key to the right one"
    if columns.label_key:
        return table.find([(columns.label_key,)], "labels", mend)[0]
    others = [key for key in table.keys if key not in text_keys and not BOOKKEEPING.fullmatch(key)]
    usual = [key for key in others if match_keys([key], LABEL_KEYS)]
    found = match_keys(others, PLAIN_LABEL_KEYS) or usual or (others if len(others) == 1 else [])
    if len(found) > 1:
        raise UserError(f"{table.path} may have its labels in {' or in '.join(found)}. {mend}.")
    return (found or table.find(LABEL_KEYS, "labels", mend))[0]


def _holds_prose(table: Table, key: str) -> bool:
    """Whether most of a column's cells are sentences or titles, and differ, as classes do not."""
    cells = [cell for cell in table.column(key) if isinstance(cell, str)]
    sample = cells[:SAMPLE_ROWS]
    is_prose = 2 * sum(bool(PROSE.search(cell[:500])) for cell in sample) > len(sample)
    is_title = plain(key) in ("title", "subject", "headline")
    return (is_prose or is_title) and 2 * len(set(cells)) > len(table.records)


def match_keys(present: Sequence[str], choices: Choices) -> list[str] | None:
    """The first choice of keys that is present, in the spelling in which it is present."""
    spellings = {plain(str(key).lstrip("_-")): key for key in present}
    for keys in choices:
        if all(key in present or plain(key) in spellings for key in keys):
            return [key if key in present else spellings[plain(key)] for key in keys]
    return None


def plain(name: str) -> str:
    """A name without its case, spaces and separators. A leading minus counts: -1 is not 1."""
    return re.sub(r"(?<=.)[\s_-]", "", name.strip().casefold())


def spelt(cell: object) -> str:
    """A cell as text, which is empty for a gap."""
    if not _is_text(cell):
        return ""
    return str(cell).lower() if isinstance(cell, bool) else str(cell).strip()


def _is_text(cell: object) -> bool:
    is_gap = isinstance(cell, float) and math.isnan(cell)  # This is how pandas writes one.
    return not (cell is None or is_gap or isinstance(cell, list | dict))


def stored_names(path: Path, label_key: str | None) -> dict[str, str]:
    """The class names that Hugging Face's `datasets` records in a Parquet file, by number."""
    if path.suffix.lower() != ".parquet":
        return {}
    from pyarrow import parquet

    try:
        about = json.loads(parquet.read_schema(path).metadata[b"huggingface"])
        feature = about["info"]["features"][label_key]
        labels = feature.get("feature", feature)  # A list of labels has them one level down.
        return {str(number): str(name) for number, name in enumerate(labels["names"])}
    except (AttributeError, KeyError, TypeError, ValueError):
        return {}
