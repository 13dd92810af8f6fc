"""Split one labelled file into training, dev and test sets.

Rows that belong together form a group: copies, near copies, and rows with one `group_key`. Groups
are dealt out in the file's order, each to a set that is short of its class. No choice looks at a
later group, so rows that are added at the end move none. The split is also stored, and a stored row
stays where it is, however the file is sorted or changed.
"""

import hashlib
import json
import random
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from data_utils.labelled.splits import Split, TaskData
from data_utils.labelled.writing import write_rows
from data_utils.near_copies import copy_groups
from data_utils.readers.cells import cell_text, match_keys
from data_utils.readers.labels import whole_number
from data_utils.readers.messages import list_names
from data_utils.readers.options import ExtraTask
from data_utils.support import files, ownership
from data_utils.support.errors import UserError

SPLITS = "splits"  # The folder in `save`, with one inside for each task.
RECORD = "split.json"
FORMAT_VERSION = 1
ROLES = ("train", "dev", "test")


class Stratifier(Protocol):
    """What splitting needs to know of a kind of task."""

    def strata(self, label: Any) -> list[Hashable]: ...

    def part(self, split: Split, rows: Sequence[int]) -> Split: ...


def split_task(data: TaskData, kind: Stratifier, options: ExtraTask, save: str | None) -> None:
    """Take a dev set out of a task's training rows, and a test set if it has none."""
    name, everything = data.task.name, data.train
    assert everything
    shares = dict(zip(ROLES, options.split, strict=True))
    if data.test or not shares["test"]:
        shares["train"] += shares.pop("test")
    recipe = {"shares": shares, "seed": options.split_seed, "group_key": options.group_key}
    digests = [row_digest(texts) for texts in everything.texts]
    stored = _stored_roles(name, options, save, recipe)
    strata = [kind.strata(label) for label in everything.labels]
    groups = row_groups(everything, options.group_key)
    roles = deal(groups, strata, digests, stored, shares, options.split_seed)

    rows = {role: [row for row, own in enumerate(roles) if own == role] for role in shares}
    if not all(rows.values()):
        raise UserError(
            f"{everything.files[0]} has too few different rows to split: {len(roles):,} row(s) in "
            f"{len(groups):,} group(s), with {len(set().union(*strata)):,} label(s). Give more "
            "rows, or check label_key and group_key."
        )
    sets = {role: kind.part(everything, own) for role, own in rows.items()}
    data.train, data.dev = sets["train"], {name: sets["dev"]}
    if "test" in sets:
        data.test = {name: sets["test"]}
    by_role = {role: [digests[row] for row in own] for role, own in rows.items()}
    data.split_record = {"format_version": FORMAT_VERSION, "recipe": recipe, "rows": by_role}
    sizes = ", ".join(f"{len(own):,} {role}" for role, own in rows.items())
    where = f", as in {SPLITS}/{name}" if save else ""
    data.note(f"{everything.files[0].name} is split into {sizes} rows{where}.")


def write_split(save: Path, data: TaskData) -> list[Path]:
    """If a task was split, write its sets as the folder of a task. Return that folder."""
    if not data.split_record:
        return []
    name = data.task.name
    folder = save / SPLITS / name
    sets = {"train": data.train, "dev": data.dev[name], "test": data.test.get(name)}
    for role, split in sets.items():
        if split and role in data.split_record["rows"]:
            write_rows(folder / f"{role}.jsonl", split.records)
        else:
            ownership.remove(folder / f"{role}.jsonl")
    ownership.write_json(folder / RECORD, data.split_record)
    return [folder]


def row_digest(texts: Sequence[str]) -> str:
    return hashlib.sha256(json.dumps(texts).encode()).hexdigest()[:16]


def _stored_roles(
    name: str, options: ExtraTask, save: str | None, recipe: dict[str, Any]
) -> dict[str, str]:
    """Return each row's role in an earlier split with the same settings, by its digest."""
    for folder in filter(None, (save, options.split_from)):
        file = Path(folder).expanduser() / SPLITS / name / RECORD
        stored = files.read_versioned(file, FORMAT_VERSION) if file.is_file() else {}
        if stored.get("recipe") == recipe:
            return {
                digest: role for role in reversed(ROLES) for digest in stored["rows"].get(role, [])
            }
    if options.split_from:
        raise UserError(
            f"split_from: {options.split_from} has no {SPLITS}/{name}/{RECORD} that was made with "
            "this split, split_seed and group_key. Give the folder of that task's results.json."
        )
    return {}


def row_groups(split: Split, group_key: str | None) -> list[list[int]]:
    """Return the rows of each group, in the order of their first rows."""
    if len(set(map(len, split.texts))) == 1 and len(split.texts[0]) == 2:
        # Both halves of a pair must match: two questions on one passage are different rows.
        copies: list[Any] = list(
            zip(*map(copy_groups, zip(*split.texts, strict=True)), strict=True)
        )
    else:
        copies = copy_groups(list(map(" ".join, split.texts)))
    if not group_key:
        return _joined([copies])
    values = group_values(split, group_key)
    groups = _joined([copies, values])
    # Boilerplate can chain most groups into one. Its copies are then left out of the scores.
    return groups if 2 * max(map(len, groups)) <= len(values) else _joined([values])


def group_values(split: Split, group_key: str) -> list[Hashable]:
    """Return each row's value in the column `group_key`."""
    present = list(dict.fromkeys(key for record in split.records for key in record))
    keys = match_keys(present, [(group_key,)])
    if not keys:
        raise UserError(
            f"{split.files[0]} has no column '{group_key}'. Set group_key to one of: "
            f"{list_names(present)}."
        )
    # A row with no value is a group of its own.
    return [
        whole_number(cell_text(cells.get(keys[0]))) or row
        for row, cells in enumerate(split.records)
    ]


def _joined(columns: Sequence[Sequence[Hashable]]) -> list[list[int]]:
    """Return the connected sets of rows that share a value in any of the columns."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    count = len(columns[0])
    firsts: dict[Hashable, int] = {}
    links = [
        (row, firsts.setdefault((at, value), row))
        for at, column in enumerate(columns)
        for row, value in enumerate(column)
    ]
    graph = coo_array((np.ones(len(links)), np.array(links).T), shape=(count, count))
    groups = defaultdict(list)
    for row, group in enumerate(connected_components(graph, directed=False)[1].tolist()):
        groups[group].append(row)
    return list(groups.values())


def deal(
    groups: Sequence[Sequence[int]],
    strata: Sequence[Sequence[Hashable]],
    digests: Sequence[str],
    stored: dict[str, str],
    shares: dict[str, float],
    seed: int,
) -> list[str]:
    """Assign each row a role. A group counts once, under the strata of its first row."""
    dealt: defaultdict[Hashable, Counter[str]] = defaultdict(Counter)
    roles = [""] * len(digests)
    known = [[stored[digests[row]] for row in group if digests[row] in stored] for group in groups]
    for group, earlier in sorted(zip(groups, known, strict=True), key=lambda pair: not pair[1]):
        counts = [dealt[stratum] for stratum in strata[group[0]]]
        if earlier:
            # A new row may join old groups of two sets. Those stay, and it goes to training.
            role = min(earlier, key=list(shares).index)
        else:
            dice = random.Random(f"{seed} {digests[group[0]]}")
            role = _next_role(min(counts, key=Counter.total), shares, dice)
        for count in counts:
            count[role] += 1
        for row in group:
            roles[row] = stored.get(digests[row], role)
    return roles


def _next_role(dealt: Counter[str], shares: dict[str, float], dice: random.Random) -> str:
    """Pick a set that has less than its share of a stratum. Training gets the first of each."""
    if not dealt["train"]:
        return "train"
    total = (dealt.total() + 1) / sum(shares.values())
    owed = {role: max(share * total - dealt[role], 0) for role, share in shares.items()}
    most = max(owed, key=owed.__getitem__)
    return most if owed[most] >= 1 else dice.choices(list(owed), list(owed.values()))[0]
