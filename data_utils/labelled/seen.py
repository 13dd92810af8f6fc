"""Find dev and test rows that occur in the training data. They are predicted, but not scored."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from data_utils.labelled.splits import Split, TaskData, Texts
from data_utils.near_copies import copies_among, copy_groups
from data_utils.support.errors import UserError

Seen = Callable[[Texts], set[int]]  # From a set's texts, the rows that pretraining saw.


def leave_out_seen(data: TaskData, training: Sequence[Split]) -> None:
    """Mark the rows of a task's dev and test sets that copy a row of the `training` sets."""
    seen = [texts for split in training for texts in split.texts]
    for sets in (data.dev, data.test):
        for name, split in sets.items():
            if not split.labels:
                continue
            # To name one file for both roles is to ask how well the model fits its training rows.
            if data.train and _is_same_file(split, data.train):
                data.scores_training_rows = True
                data.note(f"{split.files[0].name} is the training file, so no row is unseen.")
                continue
            rows = {row for row, copies in enumerate(are_copies(split.texts, seen)) if copies}
            sets[name] = leave_out_rows(data, split, rows, "copy training rows")


def leave_out_pretrained(data: TaskData, seen: Seen) -> None:
    """Mark the rows of a fine-tuned task's dev and test sets that pretraining saw."""
    if not data.train or data.scores_training_rows:
        return
    for sets in (data.dev, data.test):
        for name, split in sets.items():
            if split.labels:
                rows = seen(split.texts) - split.left_out
                sets[name] = leave_out_rows(data, split, rows, "were in the pretraining text")


def leave_out_rows(data: TaskData, split: Split, rows: set[int], why: str) -> Split:
    """Return the split with these rows left out of its score. `why` says what they do."""
    if not rows:
        return split
    if len(rows | split.left_out) == len(split.texts):
        raise UserError(
            f"the rows of {split.files[0]} {why}, so none is left to score. Give rows that "
            "training lacks. In the fine-tuning harness, score_seen_rows scores these."
        )
    data.note(
        f"{len(rows):,} row(s) of {split.files[0].name} {why}, and are left out of the score."
    )
    return replace(split, left_out=split.left_out | rows)


def _is_same_file(first: Split, second: Split) -> bool:
    return first.digest == second.digest and first.files[0].samefile(second.files[0])


def are_copies(rows: Texts, among: Texts) -> list[bool]:
    """Return, for each row, whether it is a copy or a near copy of one of `among`."""
    both = [*rows, *among]
    if any(len(texts) != 2 for texts in both):
        return copies_among(list(map(" ".join, rows)), list(map(" ".join, among)))
    # Each half of a pair must match: two questions on one long passage are different rows.
    groups = list(zip(*(copy_groups(column) for column in zip(*both, strict=True)), strict=True))
    known = set(groups[len(rows) :])
    return [pair in known for pair in groups[: len(rows)]]
