"""Labelled examples from a table: one or two texts in each row, and a class or a number."""

import json
import logging
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from data_utils.readers.reading import ReadSettings
from data_utils.readers.tables import read_records
from data_utils.support.errors import UserError, suggest
from data_utils.support.options import CommaList, Section, setting, validate

log = logging.getLogger(__name__)

# In order of preference. Pairs come first, since QNLI's pair holds a `sentence`.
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
    ("text",),
    ("sentence",),
    ("text_a",),
]
LABEL_KEYS = [
    (key,)
    for key in (
        "gold_label",
        "label",
        "labels",
        "is_duplicate",
        "Quality",
        "class",
        "category",
        "target",
        "score",
    )
]
UNLABELLED = ["-1", "-"]
# How R, pandas, databases and spreadsheets write a gap. Among words, each could also be a class.
GAP = re.compile(r"#?n/?a|<na>|nan|null|none|nil|\\n|[?.]", re.IGNORECASE)


class NoSuchColumn(UserError):
    """The file lacks the texts or the labels, and may be of another kind."""


class Decoding(Section):
    """The settings that the readers' messages offer as mends."""

    encoding: str | None = setting(
        None, "The encoding, such as cp1252, of files that are not UTF-8 and have no BOM"
    )
    skip_bad_records: bool = setting(
        False, "Leave out, with a warning, labelled rows that cannot be decoded or parsed"
    )

    @property
    def reading(self) -> ReadSettings:
        return validate(
            ReadSettings, {"encoding": self.encoding, "skip_bad_records": self.skip_bad_records}
        )


class LabelledColumns(Decoding):
    text_keys: Annotated[list[str], CommaList] | None = setting(
        None,
        "The one or two columns of text; found unaided if plainly named",
        min_length=1,
        max_length=2,
    )
    label_key: str | None = setting(None, "The column of labels; found unaided if plainly named")
    regression: bool | None = setting(
        None, "Whether labels are numbers to predict; by default, if they have fractions"
    )
    unlabelled: Annotated[list[str], CommaList] | None = setting(
        None,
        "Labels that mean no label: by default -, NA among numbers, and -1 unless a score or the "
        "opposite of 1",
    )


@dataclass(frozen=True)
class Labelled:
    texts: list[tuple[str, ...]]
    labels: list[str] | list[float]
    classes: list[str] | None  # Sorted. Regression has None.
    dropped: list[int]  # The lines of the unlabelled rows.

    @property
    def targets(self) -> list[float]:
        """Each row's class number, or its value."""
        numbers: dict[object, int] = {
            name: number for number, name in enumerate(self.classes or [])
        }
        return [numbers[label] if self.classes else float(label) for label in self.labels]


class Row(NamedTuple):
    line: int
    texts: tuple[str, ...]
    label: str  # Empty if there is none.


def read_labelled_sets(
    paths: Sequence[Path],
    columns: LabelledColumns,
    *,
    trains: bool = True,
    ends_in_test: bool = False,
) -> list[Labelled]:
    """The labelled rows of each of a task's files. Unlabelled rows are reported.

    The first file settles the kind of task, the classes, and the labels that mean "unlabelled".
    Unless it `trains`, the others may add classes. With `ends_in_test`, the last file may have no
    labels at all, and then gives only its texts.
    """
    test = len(paths) - 1 if ends_in_test else None
    files = [_read_rows(path, columns, at == test) for at, path in enumerate(paths)]
    regression = _has_fractions(files[0]) if columns.regression is None else columns.regression
    marks = columns.unlabelled
    if marks is None:
        marks = ["-"] if regression else _usual_marks(paths[0], files)
    settling = [row for rows in (files[:1] if trains else files) for row in rows]
    spellings = [row.label for row in settling if row.label not in ("", *marks)]
    classes = None if regression else _classes(paths[0], spellings)

    sets = []
    for at, (path, rows) in enumerate(zip(paths, files, strict=True)):
        if len(rows[0].texts) != len(files[0][0].texts):
            raise UserError(
                f"of {paths[0]} and {path}, only one holds pairs. Set text_keys to columns that "
                "both have."
            )
        if at == test and {row.label for row in rows} <= {"", *marks}:
            sets.append(Labelled([row.texts for row in rows], [], classes, []))
            continue
        rows, dropped = drop_unlabelled(path, rows, marks)
        labels = (
            [to_number(path, row) for row in rows]
            if classes is None
            else _spell_as(classes, paths[0], path, rows)
        )
        sets.append(Labelled([row.texts for row in rows], labels, classes, dropped))
    return sets


def _usual_marks(path: Path, files: Sequence[Sequence[Row]]) -> list[str]:
    """The labels that mean "unlabelled". One that might, but stays a class, gets a warning."""
    labels = {row.label for row in files[0]} - {"", "-"}
    gaps = set(filter(GAP.fullmatch, labels))
    words = {
        label for label in labels if not re.fullmatch(r"-?\d+|true|false", label, re.IGNORECASE)
    }
    is_numbered = len(labels - words) > 1
    marks = ["-"] if labels - gaps == {"-1", "1"} else UNLABELLED
    if is_numbered and words <= gaps:
        return [*marks, *filter(GAP.fullmatch, {row.label for rows in files for row in rows})]
    doubtful = words if is_numbered and len(words) < len(labels - words) else gaps
    lines = [row.line for row in files[0] if row.label in doubtful]
    if lines:
        log.warning(
            "%s, line %d: %s is read as a class. If it marks a row with no label, list it in "
            "`unlabelled`.",
            path,
            lines[0],
            ", ".join(map(repr, sorted(doubtful))),
        )
    return marks


def _read_rows(path: Path, columns: LabelledColumns, may_lack_labels: bool) -> list[Row]:
    if not path.is_file():
        raise UserError(f"there is no file '{path}'.")
    records = list(read_records(path, columns.reading))
    text_choices = [tuple(columns.text_keys)] if columns.text_keys else TEXT_KEYS
    label_choices = [(columns.label_key,)] if columns.label_key else LABEL_KEYS
    text_keys = find_keys(
        path, records, text_choices, "text", "Set text_keys to the right one or two"
    )
    if may_lack_labels and not match_keys(_keys_of(records), label_choices):
        return to_rows(path, records, text_keys, None)
    [label_key] = find_keys(
        path, records, label_choices, "labels", "Set label_key to the right one"
    )
    return to_rows(path, records, text_keys, label_key)


Records = Sequence[tuple[int, Mapping[str, Any]]]


def find_keys(
    path: Path, records: Records, choices: Sequence[Sequence[str]], what: str, mend: str
) -> list[str]:
    """As `match_keys`, on the records' keys. The error names `what` is lacking, and the `mend`."""
    if not records:
        raise UserError(f"{path} holds no rows.")
    present = _keys_of(records)
    keys = match_keys(present, choices)
    if keys:
        return keys
    wanted = " with ".join(f"'{key}'" for key in choices[0]) if len(choices) == 1 else f"of {what}"
    listed = ", ".join(map(str, present))
    raise NoSuchColumn(f"{path} has no column {wanted}. Its keys are: {listed:.300}. {mend}.")


def _keys_of(records: Records) -> list[str]:
    return list(dict.fromkeys(key for _, record in records[:1000] for key in record))


def match_keys(present: Sequence[str], choices: Sequence[Sequence[str]]) -> list[str] | None:
    """The first choice of keys that is present, in the spelling in which it is present."""
    spellings = {plain(str(key).lstrip("_-")): key for key in present}
    for keys in choices:
        if all(key in present or plain(key) in spellings for key in keys):
            return [key if key in present else spellings[plain(key)] for key in keys]
    return None


def plain(name: str) -> str:
    """A name without its case, spaces and separators. A leading minus counts: -1 is not 1."""
    return re.sub(r"(?<=.)[\s_-]", "", name.strip().casefold())


def to_rows(
    path: Path, records: Records, text_keys: Sequence[str], label_key: str | None
) -> list[Row]:
    """Each record's texts and label. Numbers become names where the file says what they mean."""
    names = stored_names(path, label_key)
    rows = []
    for line, record in records:
        for key in text_keys:
            if not isinstance(record.get(key), str | int | float) or _is_nan(record[key]):
                raise UserError(
                    f"{path}, line {line}: '{key}' is {record.get(key)!r:.40}, not text. Mend "
                    "that row."
                )
        label = _label(path, line, record.get(label_key)) if label_key else ""
        rows.append(
            Row(line, tuple(str(record[key]) for key in text_keys), names.get(label, label))
        )
    for column, key in enumerate(text_keys):
        if not any(row.texts[column].strip() for row in rows):
            raise UserError(
                f"{path}: the column '{key}' is empty in every row. Check that it is the text's."
            )
    return rows


def _label(path: Path, line: int, value: object) -> str:
    if isinstance(value, list | dict):
        raise UserError(
            f"{path}, line {line}: the label is {value!r:.40}. Give each row one class or number."
        )
    if value is None or _is_nan(value):
        return ""
    text = str(value).lower() if isinstance(value, bool) else str(value).strip()
    return re.sub(r"^\+?(-?\d+)(\.0*)?$", r"\1", text)  # A column with gaps turns 1 into 1.0.


def _is_nan(value: object) -> bool:
    return isinstance(value, float) and math.isnan(value)  # This is how pandas writes a gap.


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


def drop_unlabelled(
    path: Path, rows: Sequence[Row], marks: Collection[str]
) -> tuple[list[Row], list[int]]:
    """The rows that have a label, and the lines of the others."""
    marks = {"", *marks}
    kept = [row for row in rows if row.label not in marks]
    dropped = [row for row in rows if row.label in marks]
    if not kept:
        raise UserError(f"no row of {path} has a label. Is it a test set? Give a labelled file.")
    if dropped:
        message = "%s: dropped %d unlabelled row(s), the first at line %d with the label '%s'"
        log.warning(message, path, len(dropped), dropped[0].line, dropped[0].label)
    return kept, [row.line for row in dropped]


def to_number(path: Path, row: Row) -> float:
    with suppress(ValueError):
        if math.isfinite(float(row.label)):
            return float(row.label)
    raise UserError(
        f"{path}, line {row.line}: the label {row.label!r:.40} is no number. Write it like 3.5, "
        "or leave it empty."
    )


def _has_fractions(rows: Sequence[Row]) -> bool:
    """Decimal commas or a stray word still mean regression, and are refused there."""
    labels = [row.label for row in rows if row.label]
    numbers = [label for label in labels if re.fullmatch(r"[+-]?[\d.,]*\d([eE][+-]?\d+)?", label)]
    return 2 * len(numbers) > len(labels) and not all(
        label.lstrip("-").isdigit() for label in numbers
    )


def _classes(path: Path, labels: list[str]) -> list[str]:
    """Labels that differ only in case, width or a full stop are one class, as most often spelt."""
    commonest: dict[str, str] = {}
    for label, _ in Counter(labels).most_common():
        usual = commonest.setdefault(_folded(label), label)
        if usual != label:
            log.warning("%s: the label '%s' is read as '%s'", path, label, usual)
    return sorted(commonest.values())


def _spell_as(classes: Sequence[str], first: Path, path: Path, rows: Sequence[Row]) -> list[str]:
    """The rows' labels as the first file spells them."""
    folded = {_folded(name): name for name in classes}
    loose = {plain(_folded(name)): name for name in reversed(classes)}
    spelt = (_folded(row.label) for row in rows)
    labels = [folded.get(label) or loose.get(plain(label), "") for label in spelt]
    if "" in labels:
        line, _, label = rows[labels.index("")]
        raise UserError(
            f"{path}, line {line}: '{label}' is no label in {first}.{suggest(label, classes)}"
        )
    return labels


def _folded(label: str) -> str:
    return unicodedata.normalize("NFKC", label).casefold().rstrip(".")
