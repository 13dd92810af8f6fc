"""Read a table of queries, each with a passage that answers it, and a grade or a wrong passage."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from data_utils.readers.annotations import read_table
from data_utils.readers.cells import cell_text, each_of, match_keys
from data_utils.readers.labels import label_text, to_number
from data_utils.readers.options import Decoding, Names
from data_utils.readers.table import Table
from data_utils.support.errors import UserError
from data_utils.support.options import setting

log = logging.getLogger(__name__)

QUERY_KEYS = each_of("query question anchor title")
PASSAGE_KEYS = each_of(
    "positive pos document documents doc passage relevant relevant_document relevant_documents "
    "document_id doc_id answer context text body abstract"
)
NEGATIVE_KEYS = each_of("negative neg hard_negative")
GRADE_KEYS = each_of("grade relevance score label")


class PairColumns(Decoding):
    keys: Names | None = setting(
        None,
        "the columns of the query, its passage and any wrong passage; detected if unambiguous",
        min_length=2,
        max_length=3,
    )


class Judgement(NamedTuple):
    query: str
    passage: str
    grade: float  # 0 or less for a passage that does not answer the query
    negative: str  # It is empty if the row has none.


def read_pairs(path: Path, options: PairColumns) -> list[tuple[str, ...]]:
    """Return each query with its passage and, if the table has any, a wrong passage."""
    table = read_table(path, options)
    keys, judgements = read_judgements(table, options.keys, "pairs_keys")
    log.info("; ".join([f"pairs: columns {', '.join(keys)}", table.describe(), *table.file.notes]))
    rows = [row for row in judgements if row.grade > 0]
    if not any(row.negative for row in rows):
        return [(row.query, row.passage) for row in rows]
    # A row with no wrong passage repeats the right one, which is never used as a negative.
    return [(row.query, row.passage, row.negative or row.passage) for row in rows]


def read_judgements(
    table: Table, keys: Sequence[str] | None, keys_setting: str
) -> tuple[list[str], list[Judgement]]:
    """Return the columns that are read, and the judgements. A cell may list several passages."""
    found = match_keys(table.keys, [keys]) if keys else pair_keys(table.keys)
    if len(found) < 2:
        table.find([], "queries, with one of passages", f"Name the two with {keys_setting}")
    query, passage, negative, *_ = [*found, ""]
    grade_keys = match_keys([key for key in table.keys if key not in found], GRADE_KEYS)
    table.drop(
        lambda row: not (_texts(row.cells.get(query)) and _texts(row.cells.get(passage))),
        "that lack a query or a passage",
    )
    table.use_columns(found)
    judgements = []
    for row in table.rows:
        grade = read_grade(row.cells.get(grade_keys[0]), table.path, row.line) if grade_keys else 1
        wrong, *_ = [*_texts(row.cells.get(negative)), ""]
        judgements += [
            Judgement(question, answer, grade, wrong)
            for question in _texts(row.cells[query])
            for answer in _texts(row.cells[passage])
        ]
    if not any(judgement.grade > 0 for judgement in judgements):
        raise UserError(f"{table.path} has no row with a query and a passage that answers it.")
    return found + grade_keys, judgements


def pair_keys(present: Sequence[str]) -> list[str]:
    """Return the columns of the query, the passage and any negative, by their usual names."""
    query, passage = match_keys(present, QUERY_KEYS), match_keys(present, PASSAGE_KEYS)
    return query + passage + match_keys(present, NEGATIVE_KEYS) if query and passage else []


def read_grade(cell: Any, path: Path, line: int) -> float:
    text = str(int(cell)) if isinstance(cell, bool) else label_text(cell)
    return to_number(text.replace(",", "."), path, line, "grade")


def _texts(cell: Any) -> list[str]:
    return list(filter(None, map(cell_text, cell if isinstance(cell, list) else [cell])))
