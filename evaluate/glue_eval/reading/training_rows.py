"""Digests of the rows that trained or selected a model, which keep them out of its later scores.

They are stored in the model's folder, so they travel with every copy. The digests are salted and
short, and hold no text.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from backbones.folders import TRAINING_ROWS
from data_utils.labelled.seen import leave_out_rows
from data_utils.labelled.splits import TaskData
from data_utils.support import files

FORMAT_VERSION = 1
DIGITS = 12  # A row is mistaken for one of a million others about once in 300 million times.


def record_training_rows(folder: Path, data: TaskData, start: Path) -> None:
    """Write the digests of a task's train and dev rows in a fine-tuned model's folder.

    `start` is the model that was fine-tuned. Any digests that it has are carried over.
    """
    assert data.train
    record = _read(start / TRAINING_ROWS)
    # No one can derive this salt without the whole training set, and every rank gets the same.
    salt = record.get("salt") or files.digest(data.train.digest)
    rows = {}
    for role, splits in (("train", [data.train]), ("dev", data.dev.values())):
        digests = {_digest(texts, salt) for split in splits for texts in split.texts}
        rows[role] = sorted(digests.union(record.get("rows", {}).get(role, ())))
    record = {"format_version": FORMAT_VERSION, "salt": salt, "rows": rows}
    files.write_json(folder / TRAINING_ROWS, record)


def leave_out_training_rows(data: TaskData, model: Path) -> None:
    """Mark the rows of a task's dev and test sets that trained or selected the model in a folder.

    The rows that selected it still count as a dev set: in a task that trains, or on their own.
    """
    # A model with no digests of its own may still lie beside the split that it was trained on.
    kept = model.resolve()
    split_file = kept.parent.parent / "splits" / kept.name / "split.json"
    record = _read(model / TRAINING_ROWS) or _read(split_file)
    if not record or data.scores_training_rows:
        return
    trained, selected = set(record["rows"]["train"]), set(record["rows"]["dev"])
    dev_digests = {split.digest for split in data.dev.values()}
    for sets in (data.dev, data.test):
        for name, split in sets.items():
            digests = [_digest(texts, record.get("salt")) for texts in split.texts]
            is_dev = split.digest in dev_digests
            may_select = is_dev and (data.train or (trained | selected).issuperset(digests))
            used = trained if may_select else trained | selected
            rows = {row for row, digest in enumerate(digests) if digest in used} - split.left_out
            if rows and split.labels:
                sets[name] = leave_out_rows(data, split, rows, "trained or chose this model")


def _read(file: Path) -> dict[str, Any]:
    return files.read_versioned(file, FORMAT_VERSION) if file.is_file() else {}


def _digest(texts: Sequence[str], salt: str | None) -> str:
    """Hash a row, ignoring case and spacing. With no salt, hash it as split.json does."""
    if salt is None:
        return files.digest(texts)[:16]
    words = " ".join(texts).casefold().split()
    return files.digest([salt, *words])[:DIGITS]
