"""A task's examples, once they are read."""

import hashlib
import json
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self

from data_utils.labelled.scored_task import ScoredTask
from data_utils.readers.cells import cell_text
from data_utils.readers.table import NO_LABEL, Table, describe_reading

Texts = Sequence[tuple[str, ...]]  # For each row, one or two texts, or a sentence's words.


@dataclass(frozen=True)
class Split:
    """The rows of a training, dev or test set."""

    files: list[Path]
    texts: list[tuple[str, ...]]
    labels: list[Any]  # In the form that the task's kind chose. A set to predict has none.
    skipped: int = 0  # The rows of the files that are not among these.
    source: Any = None  # Whatever else the kind needs, such as the lines to write back.
    left_out: frozenset[int] = frozenset()  # The rows that are not scored, since training saw them.
    records: Sequence[Mapping[str, Any]] = ()  # Each row of a user's file, with all its columns.
    groups: Sequence[Hashable] = ()  # For each row, what it shares with those that it is tied to.

    @classmethod
    def of_table(cls, table: Table) -> "Split":
        """Collect the rows of a table whose `texts` and `label` have been read."""
        texts, records = [row.texts for row in table.rows], [row.cells for row in table.rows]
        labels = [row.label for row in table.rows if row.label is not None]
        return cls([table.path], texts, labels, table.skipped, records=records)

    @cached_property
    def digest(self) -> str:
        """A hash of the examples, whatever file or layout they came from."""
        return hashlib.sha256(json.dumps([self.texts, self.labels]).encode()).hexdigest()

    @cached_property
    def scored(self) -> "Split":
        """The rows that count in a score."""
        return self.take(self.of_scored(range(len(self.texts)))) if self.left_out else self

    def of_scored(self, values: Sequence[Any]) -> list[Any]:
        """Given a value for each row, return those of the rows that count in a score."""
        return [value for row, value in enumerate(values) if row not in self.left_out]

    def take(self, rows: Sequence[int]) -> "Split":
        texts = [self.texts[row] for row in rows]
        labels = [self.labels[row] for row in rows]
        records = [self.records[row] for row in rows] if self.records else ()
        groups = [self.groups[row] for row in rows] if self.groups else ()
        return Split(self.files, texts, labels, self.skipped, records=records, groups=groups)

    def describe(self) -> dict[str, Any]:
        return {
            "files": [file.name for file in self.files],
            "rows": len(self.texts),
            "skipped": self.skipped,
            "sha256": self.digest,
        }


class TaskFiles(NamedTuple):
    """What a reader found in the files of a user's task."""

    kind: str
    splits: dict[str, Split]  # By role: train, dev and test.
    classes: Sequence[str] | None
    text_keys: Sequence[str]
    label_keys: Sequence[str]
    notes: list[str]
    summary: str  # One line: the columns, the kind, the classes, and the rows that are left out.
    unlabelled: Split | None = None
    affixes: tuple[str, ...] = ()

    @classmethod
    def of_tables(
        cls,
        kind: str,
        text_keys: Sequence[str],
        label_keys: Sequence[str],
        classes: Sequence[str] | None,
        splits: dict[str, Split],
        tables: Sequence[Table],
    ) -> "TaskFiles":
        """Describe the `splits` that were read from `tables`, in the same order."""
        rows = tables[0].left_out.get(NO_LABEL, [])
        texts = {
            row: row.texts or tuple(cell_text(row.cells.get(key)) for key in text_keys)
            for row in rows
        }
        rows = [row for row in rows if any(texts[row])]
        records = [row.cells for row in rows]
        unlabelled = Split([tables[0].path], [texts[row] for row in rows], [], records=records)
        notes = [note for table in tables for note in table.notes]
        summary = describe_reading(kind, text_keys, label_keys, classes, tables)
        return cls(
            kind,
            splits,
            classes,
            text_keys,
            label_keys,
            notes,
            summary,
            unlabelled if rows else None,
        )


@dataclass(eq=False)
class TaskData:
    """A task with its sets. MNLI has several dev and test sets, so they are held by name."""

    task: ScoredTask
    train: Split | None = None
    dev: dict[str, Split] = field(default_factory=dict)
    test: dict[str, Split] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)  # What a reader of the scores should know.
    scores_training_rows: bool = False  # Whether its training file is also a file to score.
    split_record: dict[str, Any] | None = None  # Which rows went where, if one file was split.
    summary: str = ""  # One line that says how a user's files were read.
    # The rows of the training file that have a text and no label. None is cut into words.
    unlabelled: Split | None = None

    @classmethod
    def of_user(
        cls, task: ScoredTask, splits: Mapping[str, Split], notes: Sequence[str] = ()
    ) -> Self:
        """Build a task with a set for each role that it has a file for: train, dev and test."""
        dev = {task.name: splits["dev"]} if "dev" in splits else {}
        test = {task.name: splits["test"]} if "test" in splits else {}
        titled = [f"{task.title}: {note}" for note in notes]
        return cls(task, splits.get("train"), dev, test, titled)

    @property
    def train_rows(self) -> int:
        return len(self.train.texts) if self.train else 0

    @property
    def scored_test(self) -> Split | None:
        """The user's labelled test set. With one, the epoch too is chosen on the dev set."""
        return next((split for split in self.test.values() if split.labels), None)

    def note(self, text: str) -> None:
        self.notes.append(f"{self.task.title}: {text}")
