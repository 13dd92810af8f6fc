"""A task's examples, once they are read."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from data_utils.readers.tagged import Columns, Fields, Sentence
from glue_eval.reading.entities import Scheme
from glue_eval.tasks import ScoredTask


@dataclass(frozen=True)
class TaggedFile:
    """What is needed to write a file again, with predictions."""

    layout: Fields | Columns
    scheme: Scheme
    sentences: list[Sentence]
    lines: list[tuple[int, str]]  # of a CoNLL file
    suffix: str


@dataclass(frozen=True)
class Split:
    files: list[Path]
    texts: list[tuple[str, ...]]  # one or two texts, or a sentence's words
    labels: list[
        Any
    ]  # class numbers, values, or a sentence's IOB2 tags in one string; none in GLUE's test sets
    skipped: int = 0
    tagged: TaggedFile | None = None

    @cached_property
    def digest(self) -> str:
        """A hash of the examples, whatever file or layout they came from."""
        return hashlib.sha256(json.dumps([self.texts, self.labels]).encode()).hexdigest()

    def describe(self) -> dict[str, Any]:
        files = list(map(str, self.files))
        return {
            "files": files,
            "rows": len(self.texts),
            "skipped": self.skipped,
            "sha256": self.digest,
        }


@dataclass(eq=False)
class TaskData:
    task: ScoredTask
    train: Split | None = None
    dev: dict[str, Split] = field(default_factory=dict)
    test: dict[str, Split] = field(default_factory=dict)
    notes: list[str] = field(
        default_factory=list
    )  # what sets these files apart from the official ones

    @property
    def train_rows(self) -> int:
        return len(self.train.texts) if self.train else 0

    @property
    def scored_test(self) -> Split | None:
        """The user's test set. It is scored, so everything else is chosen on the dev set, the epoch too."""
        return next((split for split in self.test.values() if split.labels), None)

    def note(self, text: str) -> None:
        self.notes.append(f"{self.task.title}: {text}")

    def note_skipped(self, path: Path, lines: Sequence[int], why: str) -> None:
        if lines:
            self.note(
                f"skipped {len(lines):,} row(s) of {path.name} {why}, the first at line {lines[0]}."
            )
