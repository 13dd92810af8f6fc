"""Turn the exports of annotation tools into plain rows.

Each tool is recognised by fields that only it writes. Where several people answered, the majority
counts. A row that has no majority is marked as disputed.

Label Studio gives choices, taxonomies (as "Parent > Child"), ratings and spans. Its ground truth
outranks other annotations, and cancelled ones do not count. Prodigy's rows count if their `answer`
is "accept", and Argilla's responses if they are submitted. Qualtrics has two further header rows,
which are omitted.
"""

import json
from collections import Counter
from pathlib import Path
from typing import Any

from data_utils.readers.cells import cell_text, match_keys, normalize_name, parse_cell
from data_utils.readers.columns import BOOKKEEPING, LABEL_KEYS
from data_utils.readers.options import Decoding
from data_utils.readers.reading import InputFile, Record
from data_utils.readers.records import records
from data_utils.readers.table import NO_LABEL, Row, Table
from data_utils.support.errors import UserError

PRODIGY_FIELDS = {"_input_hash", "_task_hash", "_view_id", "_session_id", "accept", "spans"}


def read_table(
    path: Path, options: Decoding, label_key: str | None = None, *, verbatim: bool = False
) -> Table:
    """Read a task's file. Cells that spell lists become lists, and annotations become columns."""
    if not path.is_file():
        raise UserError(f"there is no file '{path}'.")
    file = InputFile(path, options.reading, verbatim=verbatim)
    table = Table(file, records(file))
    _adapt_qualtrics(table)
    keys = set(table.keys)
    for key in keys:
        _parse_column(table, key)
    if "annotations" in keys and all(isinstance(data, dict) for data in table.column("data")):
        _adapt_label_studio(table)
    elif {"annotation_id", "annotator", "id"} <= keys:
        _adapt_label_studio_rows(table)
    elif "answer" in keys and keys & PRODIGY_FIELDS:
        _adapt_prodigy(table, learns_answer=normalize_name(label_key or "") == "answer")
    else:
        _adapt_argilla(table)
    return table


def _parse_column(table: Table, key: str) -> None:
    """Replace cells by the lists that they spell, unless those are a few among texts."""
    cells = table.column(key)
    parsed = list(map(parse_cell, cells))
    values = list(map(_label_studio_value, parsed))
    count = sum(value is not cell for value, cell in zip(parsed, cells, strict=True))
    if values != parsed or match_keys([key], LABEL_KEYS) or 2 * count > sum(map(bool, cells)):
        for row, value in zip(table.rows, values, strict=True):
            if key in row.cells:
                row.cells[key] = value


def _adapt_qualtrics(table: Table) -> None:
    """Qualtrics writes the questions and their ids in two more rows below the header."""
    for at, row in enumerate(table.rows[:2]):
        if all(cell_text(cell).startswith('{"ImportId"') for cell in row.cells.values()):
            table.drop(table.rows[: at + 1].__contains__, "that belong to Qualtrics' header")


def _adapt_label_studio(table: Table) -> None:
    """Give each task its data and a column for each control. A ground truth outranks the rest."""

    def finished(row: Row) -> list[list[Record]]:
        every = [item for item in row.cells.get("annotations") or [] if isinstance(item, dict)]
        done = [item for item in every if "result" in item and not item.get("was_cancelled")]
        counted = [item for item in done if item.get("ground_truth")] or done
        return [[part for part in item["result"] if "value" in part] for item in counted]

    results = {row: finished(row) for row in table.rows}
    parts = (part for annotations in results.values() for result in annotations for part in result)
    controls = list(dict.fromkeys(part.get("from_name") for part in parts))
    table.answer_keys = ["label"] if len(controls) == 1 else list(map(str, controls))
    for row, annotations in results.items():
        row.cells = {"id": row.cells.get("id"), **row.cells["data"]}
        for control, key in zip(controls, table.answer_keys, strict=True):
            answers = [
                [part["value"] for part in result if part.get("from_name") == control]
                for result in annotations
            ]
            _vote(row, key, list(map(_label_studio_value, answers)))
    table.drop(lambda row: not results[row], NO_LABEL)


def _adapt_label_studio_rows(table: Table) -> None:
    """Its CSV and JSON-MIN have a row for each annotation, with imported columns beside them."""
    table.answer_keys = table.keys
    table.drop(lambda row: not cell_text(row.cells.get("annotation_id")), NO_LABEL)
    _merge_annotators(table, "id")


def _label_studio_value(value: Any) -> Any:
    """Return the labels in one or several values of a control. Return anything else unchanged."""
    labels: list[Any] = []
    for item in value if isinstance(value, list) else [value]:
        if not isinstance(item, dict) or not item.keys() & {
            "choices",
            "taxonomy",
            "rating",
            "number",
        }:
            return value
        labels += item.get("choices") or [item[key] for key in ("rating", "number") if key in item]
        labels += [" > ".join(map(str, path)) for path in item.get("taxonomy") or []]
    return labels


def _adapt_prodigy(table: Table, learns_answer: bool) -> None:
    """Keep the accepted rows or, if the answer itself is the label, the rejected ones too."""
    for row in table.rows:
        row.cells["answer"] = cell_text(row.cells.get("answer")).lower()
    if not {"accept", "reject", "ignore"} & set(table.column("answer")):
        return
    table.drop(lambda row: row.cells["answer"] not in ("accept", "reject"), "that were ignored")
    _merge_annotators(table, "_task_hash")
    if learns_answer:
        return
    if len(set(map(cell_text, table.column("label"))) - {""}) == 1 and "reject" in table.column(
        "answer"
    ):
        raise UserError(
            f"every row of {table.path} has the same label, which 'answer' accepts or rejects. "
            "Set label_key: answer to learn that."
        )
    table.drop(lambda row: row.cells["answer"] != "accept", "whose 'answer' is not accept")
    table.answer_keys = match_keys(table.keys, [("accept",), ("label",), ("spans",)])
    if "accept" in table.answer_keys:
        table.answer_keys = ["label"]
        for row in table.rows:
            row.cells["label"] = row.cells.pop("accept", None)
            row.disputed |= {"label"} if "accept" in row.disputed else set()


def _adapt_argilla(table: Table) -> None:
    """Each question has a list of responses and of their states. Only submitted ones count."""
    keys = table.keys
    table.answer_keys = [
        key for key in keys if key.endswith(".responses") and f"{key}.status" in keys
    ]
    for key in table.answer_keys:
        for row in table.rows:
            row.cells.pop(f"{key}.users", None)
            states = row.cells.pop(f"{key}.status", None) or []
            responses = zip(row.cells.get(key) or [], states, strict=False)
            _vote(row, key, [value for value, state in responses if state == "submitted"])


def _merge_annotators(table: Table, id_key: str) -> None:
    """Merge the rows that have the same task id into the first of them."""
    tasks = table.grouped(
        lambda row: (cell_text(row.cells.get(id_key)) or row, str(row.cells.get("text")))
    )
    for first, *others in tasks.values():
        for key in {key for row in others for key in row.cells if not BOOKKEEPING.fullmatch(key)}:
            _vote(first, key, [row.cells.get(key, "") for row in [first, *others]])
    table.drop(lambda row: row not in tasks, "that are merged with another annotator's row")


def _vote(row: Row, key: str, answers: list[Any]) -> None:
    """Set a cell to the labels or spans that more than half of the answers have."""
    if all(answer == answers[0] for answer in answers):
        row.cells[key] = answers[0] if answers else None
        return
    lists = [
        answer if isinstance(answer, list) else [answer] * (answer != "") for answer in answers
    ]
    spelt = [dict.fromkeys(json.dumps(item, sort_keys=True) for item in items) for items in lists]
    votes = Counter(item for items in spelt for item in items or [""])  # "" stands for no label.
    winners = [item for item, count in votes.items() if 2 * count > len(answers)]
    if not winners or any(2 * count == len(answers) for count in votes.values()):
        row.disputed.add(key)
    chosen = [json.loads(item) for item in winners if item]
    is_list = any(isinstance(answer, list) for answer in answers)
    row.cells[key] = chosen if is_list else next(iter(chosen), "")
