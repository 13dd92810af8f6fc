"""A task's file as flat records, whichever program exported it."""

import ast
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from data_utils.readers import labelled
from data_utils.readers.formats import format_of
from data_utils.readers.labelled import LabelledColumns, Table
from data_utils.readers.reading import InputFile, Record
from data_utils.support import ownership

# NumPy, and so `datasets`, writes a list with no commas, which Python would read as one string.
ITEM = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|-?\d++\.?\d*+"""
NUMPY_LIST = re.compile(rf"\[(?:\s*+(?:{ITEM}))*+\s*\]")
FASTTEXT_LABEL = re.compile(r"(?<!\S)__label__(\S+)")


def read_table(path: Path, options: LabelledColumns) -> Table:
    """A file's records, with the lists that its cells spell, and its annotations as columns."""
    file = InputFile(path, options.reading)
    if format_of(file) == "text" and FASTTEXT_LABEL.search(file.head.lstrip().split("\n")[0]):
        return Table(file, _fasttext_records(file))
    table = labelled.read_table(path, options)
    if {"data", "annotations"} <= set(table.keys):
        _flatten_label_studio(table)
    for key in table.keys:
        _parse_column(table, key)
    if {"options", "accept"} <= set(table.keys):  # Prodigy's choices.
        for _, record in table.records:
            record["label"] = record.get("accept")
    return table


def parse_cell(cell: Any) -> Any:
    """The list or mapping that a cell spells in JSON or Python, or else the cell itself."""
    if not isinstance(cell, str) or not cell.lstrip().startswith(("[", "{")):
        return cell
    text = cell.strip()
    if NUMPY_LIST.fullmatch(text):
        text = f"[{','.join(re.findall(ITEM, text))}]"
    for parse in (json.loads, ast.literal_eval):
        try:
            value = parse(text)
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
        return value if isinstance(value, list | dict) else cell
    return cell


def _fasttext_records(file: InputFile) -> Iterator[tuple[int, Record]]:
    for number, line in file.lines():
        if line.strip():
            text = FASTTEXT_LABEL.sub("", line).strip()
            yield number, {"text": text, "label": FASTTEXT_LABEL.findall(line) or None}


def _parse_column(table: Table, key: str) -> None:
    """Put lists in place of the cells that spell them, unless those are a few among texts."""
    cells = table.column(key)
    values = list(map(parse_cell, cells))
    parsed = sum(value is not cell for value, cell in zip(values, cells, strict=True))
    # Label Studio writes one choice as it is, and several as {"choices": [...]}.
    are_choices = [isinstance(value, dict) and "choices" in value for value in values]
    is_label = labelled.match_keys([key], labelled.LABEL_KEYS) or any(are_choices)
    if is_label or 2 * parsed > sum(map(bool, cells)):
        for (_, record), value, is_choice in zip(table.records, values, are_choices, strict=True):
            record[key] = value["choices"] if is_choice else value


def _flatten_label_studio(table: Table) -> None:
    """Give each task its data, and a column for each control in its last annotation."""

    def finished(record: Record) -> list[Record]:
        annotations = [one for one in record.get("annotations") or [] if isinstance(one, dict)]
        done = [one for one in annotations if "result" in one and not one.get("was_cancelled")]
        return [one for one in done if one.get("ground_truth")] or done

    if not all(isinstance(data, dict) for data in table.column("data")):
        return
    table.keep(finished, "with no annotation")
    results = [
        [one for one in finished(record)[-1]["result"] if "value" in one]
        for _, record in table.records
    ]
    controls = {one.get("from_name") for some in results for one in some}
    for (_, record), some in zip(table.records, results, strict=True):
        labels: dict[str, list[Any]] = {"label": []} if len(controls) == 1 else {}
        for one in some:
            value = one["value"]
            found = value.get("choices") or [value.get("rating", value.get("number", value))]
            labels.setdefault("label" if len(controls) == 1 else one["from_name"], []).extend(found)
        flat = {"id": record.get("id"), **record["data"], **labels}
        record.clear()
        record.update(flat)


def write_records(path: Path, records: Iterable[Mapping[str, Any]]) -> None:
    """Write JSON Lines."""
    lines = [json.dumps(record, ensure_ascii=False, default=str) + "\n" for record in records]
    with ownership.writing_file(path) as draft:
        # Half of a surrogate pair has no UTF-8, and its escape is JSON's own.
        draft.write_bytes("".join(lines).encode(errors="backslashreplace"))
