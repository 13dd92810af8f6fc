"""Choose a task's text and label columns. If two choices fit, refuse and name the setting.

A column could hold labels if it is named `class`, `category`, `target` or `score`, or if its values
repeat. Failing those, any column could, except ids, dates and constants. Case, spaces and
underscores in a name are ignored.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from data_utils.readers.cells import cell_text, each_of, is_prose, match_keys, normalize_name
from data_utils.readers.labels import NUMBER, whole_number
from data_utils.readers.messages import list_names
from data_utils.readers.options import LabelledColumns, TaskReading
from data_utils.readers.table import Table
from data_utils.support.errors import UserError

# Pairs come first, since QNLI's pair includes a `sentence`.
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
LABEL_KEYS = each_of("gold_label label labels is_duplicate Quality class category target score")
LABEL_NAME = re.compile(r"labels?(\.?\d+)?|isduplicate")  # These outrank any other column.
TOOL_FIELD = re.compile(r"(?i)_.*|comments|annotator|lead_time|.*ated_at")  # Annotation tools' own.
BOOKKEEPING = re.compile(rf"{TOOL_FIELD.pattern}|(.*[ _.-])?(id|idx|index)|unnamed.*")
CLASS_ID = re.compile(r"(label|class|category|intent|topic|target|tag|queue)id")
DATE = re.compile(r"\d{1,4}[-/]\d\d?[-/]\d|\d\d?\.\d\d?\.\d{4}|\d\d? \w+ \d{4}")
ADDRESS = re.compile(r"[^\s@]+@\S+")
YES, NO = {"1", "true", "yes", "y", "x"}, {"0", "false", "no", "n", ""}
SAMPLE_ROWS = 1000
# The columns that `review` adds to a sheet, and the two values of the first.
REVIEW_KEYS = ("reason", "suggestion", "confidence")
CHECK, LABEL = "check", "label"


def review_columns(cells: Mapping[str, Any]) -> dict[str, str]:
    """Return the columns that `review` added to a row, by their usual names, or else {}.

    Where the user has a column of the same name, ours is numbered and comes later.
    """
    found = {re.sub(r"_\d+$", "", key): key for key in cells if key.startswith(REVIEW_KEYS)}
    is_ours = "suggestion" in found and cells.get(found.get("reason", "")) in (CHECK, LABEL)
    return {name: found[name] for name in REVIEW_KEYS if name in found} if is_ours else {}


def _users_keys(table: Table) -> list[str]:
    """Return the columns that may hold the texts or the labels."""
    ours = {key for row in table.rows[:SAMPLE_ROWS] for key in review_columns(row.cells).values()}
    return [key for key in table.keys if key not in ours]


def find_text_keys(table: Table, options: LabelledColumns) -> list[str]:
    """Return the columns that the user named, a usual pair, or the only column of prose."""
    fix = "Set text_keys to the right one or two"
    if options.text_keys:
        return table.find([options.text_keys], "text", fix)
    keys = _users_keys(table)
    named = match_keys(keys, TEXT_KEYS)
    if len(named) == 2:
        return named
    labels = match_keys(keys, [(options.label_key,)] if options.label_key else LABEL_KEYS)
    others = [key for key in keys if key not in named + labels]
    texts = named + [key for key in others if holds_prose(key, table.column(key))]
    if len(texts) > 1:
        raise UserError(f"{table.path} has text in several columns: {list_names(texts)}. {fix}.")
    return texts or table.find(TEXT_KEYS, "text", fix)


def find_label_keys(table: Table, options: TaskReading, text_keys: Sequence[str]) -> list[str]:
    """Return the label column, the columns that repeat its name, or a 0/1 column for each label."""
    if options.label_keys:
        return table.find([options.label_keys], "labels", "Set label_keys to the right ones")
    fix = "Set label_key to the right one"
    if options.label_key:
        return same_named(table, table.find([(options.label_key,)], "labels", fix)[0])
    taken = [*text_keys, *match_keys(table.keys, [(options.group_key or "",)])]
    keys = [key for key in table.answer_keys or _users_keys(table) if key not in taken]
    keys = [key for key in keys if same_named(table, key)[0] == key]
    named = [key for key in keys if LABEL_NAME.fullmatch(normalize_name(key))]
    found = [] if table.answer_keys else match_keys(keys, [("gold_label",)]) or named
    if found and "answer" in keys and "reject" in table.column("answer"):
        found.append("answer")
    found = found or _possible_labels(table, keys)
    are_flags = all(holds_flags(table.column(key)) for key in found)
    if len(found) > 1 and are_flags and not match_keys(found, LABEL_KEYS):
        return found
    if len(found) > 1:
        raise UserError(
            f"{table.path} may have its labels in any of these columns: {list_names(found)}. Set "
            "label_key to one of them, or label_keys to several that each hold a label of a row."
        )
    return same_named(table, (found or table.find(LABEL_KEYS, "labels", fix))[0])


def same_named(table: Table, key: str) -> list[str]:
    """Return the columns whose header is the same as this one's, as Jira writes several labels."""
    header = {name: cell.strip() for name, cell in table.file.header.items() if cell.strip()}
    return [name for name in header if header[name] == header.get(key)] or [key]


def _possible_labels(table: Table, keys: Sequence[str]) -> list[str]:
    """Return the columns that could hold the labels, if none is called `label`."""
    cells = {key: ["" if cell is None else str(cell) for cell in table.column(key)] for key in keys}
    usual = [key for key in keys if match_keys([key], LABEL_KEYS)]
    flags = [key for key in keys if holds_flags(cells[key]) and not BOOKKEEPING.fullmatch(key)]
    # Ids and addresses with few values are never chosen, but they make another choice doubtful.
    repeating, rivals, others = list[str](), list[str](), list[str]()
    for key in keys:
        filled = list(filter(None, cells[key]))
        values = set(filled)
        is_counter = len(filled) > 2 and filled == list(map(str, range(len(filled))))
        is_unique = len(values) == len(filled) > 10 and not all(map(NUMBER.fullmatch, values))
        if len(values) < 2 or is_counter or is_unique or all(map(DATE.match, values)):
            continue
        if BOOKKEEPING.fullmatch(key) or all(map(ADDRESS.fullmatch, values)):
            is_few = CLASS_ID.fullmatch(normalize_name(key)) or 5 * len(values) <= len(filled)
            rivals += [key] if is_few and not TOOL_FIELD.fullmatch(key) else []
        else:
            (repeating if 2 * len(values) <= len(filled) else others).append(key)
    found = usual + repeating + flags * (len(flags) > 1 or not (usual or repeating))
    found += [] if usual or len(flags) > 1 else others
    found = found or [key for key in rivals if CLASS_ID.fullmatch(normalize_name(key))]

    def is_same(first: str, second: str) -> bool:
        """A class's id says the same as its name."""
        pairs = set(zip(cells[first], cells[second], strict=True))
        return len(pairs) == len(set(cells[first])) == len(set(cells[second]))

    found += [key for key in rivals if found and not is_same(key, found[0])]
    return [key for key in keys if key in found]


def holds_prose(key: str, cells: Sequence[Any]) -> bool:
    """Return whether most cells are sentences or titles, and differ, as class names do not."""
    texts = [cell for cell in cells if isinstance(cell, str) and cell.strip()]
    sample = texts[:SAMPLE_ROWS]
    is_title = normalize_name(key) in ("title", "subject", "headline")
    has_prose = is_title or 2 * sum(map(is_prose, sample)) > len(sample)
    return has_prose and 2 * len(set(texts)) > len(cells)


def flag_text(cell: object) -> str:
    return whole_number(cell_text(cell)).casefold()


def holds_flags(cells: Sequence[Any]) -> bool:
    """Return whether cells say yes or no. The few that do not are refused later, by their line."""
    marks = list(map(flag_text, cells))
    others = sum(mark not in YES and mark not in NO for mark in marks)
    return others <= 0.05 * len(marks) and not set(marks).isdisjoint({"0", *YES})
