"""A table of queries, each with a passage that answers it, and perhaps a grade or a wrong one."""

import logging
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from data_utils.readers.labelled import match_keys
from data_utils.readers.options import Decoding
from data_utils.readers.reading import ReadSettings
from data_utils.readers.tables import read_records
from data_utils.support.errors import UserError
from data_utils.support.options import CommaList, setting

log = logging.getLogger(__name__)

QUERY_KEYS = ("query", "question", "anchor", "title")
PASSAGE_KEYS = (
    *("positive", "pos", "document", "documents", "doc", "passage", "relevant"),
    *("relevant_document", "relevant_documents", "document_id", "doc_id", "answer", "context"),
    *("text", "body", "abstract"),
)
NEGATIVE_KEYS = ("negative", "neg", "hard_negative")
GRADE_KEYS = ("grade", "relevance", "score", "label")


class PairColumns(Decoding):
    keys: Annotated[list[str], CommaList] | None = setting(
        None,
        "the columns of the query, its passage and any wrong passage; found unaided where plain",
        min_length=2,
        max_length=3,
    )


class Judgement(NamedTuple):
    query: str
    passage: str
    grade: float  # 0 or less for a passage that does not answer the query
    negative: str  # It is empty if the row has none.


def read_pairs(path: Path, options: PairColumns) -> list[tuple[str, ...]]:
    """Returns each query with its passage and, if the table has any, a wrong one."""
    rows = read_judgements(path, options.reading, options.keys, "pairs_keys")
    rows = [row for row in rows if row.grade > 0]
    if not any(row.negative for row in rows):
        return [(row.query, row.passage) for row in rows]
    # A row with no wrong passage repeats the right one, which is never taken for a negative.
    return [(row.query, row.passage, row.negative or row.passage) for row in rows]


def read_judgements(
    path: Path, reading: ReadSettings, keys: Sequence[str] | None, keys_setting: str
) -> list[Judgement]:
    """A cell may list several passages. A row that lacks a text is left out, with a warning."""
    records = list(read_records(path, reading))
    present = list(dict.fromkeys(key for _, record in records for key in record))
    found = match_keys(present, [keys]) if keys else pair_keys(present)
    if not found or len(found) < 2:
        raise UserError(
            f"{path} should have a column of queries and one of passages. Its keys are: "
            f"{', '.join(present):.300}. Name the two with {keys_setting}."
        )
    query_key, passage_key, negative_key, *_ = [*found, ""]
    grade_key = first_key([key for key in present if key not in found], GRADE_KEYS)
    judgements = []
    incomplete = []
    for line, record in records:
        queries, passages = _texts(record.get(query_key)), _texts(record.get(passage_key))
        if not queries or not passages:
            incomplete.append(line)
            continue
        grade = read_grade(record.get(grade_key), path, line) if grade_key else 1
        negative, *_ = [*_texts(record.get(negative_key)), ""]
        judgements += [
            Judgement(one, other, grade, negative) for one in queries for other in passages
        ]
    if not any(judgement.grade > 0 for judgement in judgements):
        raise UserError(f"{path} has no row with a query and a passage that answers it.")
    if incomplete:
        log.warning(
            f"{len(incomplete):,} row(s) of {path.name} lack a query or a passage, and are left "
            f"out; the first is at line {incomplete[0]}."
        )
    return judgements


def pair_keys(present: Sequence[str]) -> list[str] | None:
    """Returns the columns of the query, the passage and any negative, by their usual names."""
    keys = [first_key(present, names) for names in (QUERY_KEYS, PASSAGE_KEYS, NEGATIVE_KEYS)]
    return list(filter(None, keys)) if all(keys[:2]) else None


def first_key(present: Sequence[str], names: Sequence[str]) -> str | None:
    found = match_keys(present, [(name,) for name in names])
    return found[0] if found else None


def read_grade(cell: Any, path: Path, line: int) -> float:
    try:
        grade = float(cell.replace(",", ".") if isinstance(cell, str) else cell)
    except (TypeError, ValueError):
        grade = math.nan
    if not math.isfinite(grade):
        raise UserError(
            f"{path}, line {line}: the grade is {cell!r:.40}. Give a number: 0 for a passage that "
            "is not relevant, and 1 or more for one that is."
        )
    return grade


def _texts(cell: Any) -> list[str]:
    items = cell if isinstance(cell, list) else [cell]
    texts = [str(item).strip() for item in items if isinstance(item, str | int | float)]
    return list(filter(None, texts))
