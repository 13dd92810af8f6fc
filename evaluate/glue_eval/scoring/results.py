"""The types of results.json. docs/formats.md describes its fields.

Only the fields that the code reads are declared, and the others pass through unchanged. A field
has a default if it is optional, or if an earlier release did not write it.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ConfigDict

from backbones.kinds.base import Metrics
from data_utils.support.files import read_versioned
from glue_eval.scoring.gain import Gain

FORMAT_VERSION = 1
RESULTS = "results.json"


class JsonRecord(BaseModel):
    """A part of a JSON file that we write."""

    model_config = ConfigDict(extra="allow", defer_build=True)


class SeedResult(JsonRecord):
    seed: int | None  # None if the model was scored without fine-tuning.
    metrics: Metrics
    score: float | None
    collapsed: bool
    diverged: bool


class SetResult(JsonRecord):
    """One model's results on one dev or test set."""

    kind: str = ""
    rows: int
    left_out: int = 0
    cut: float | None = None
    official_rows: int | None
    data: dict[str, Any]  # The files' names and digests.
    metrics: Metrics
    score: float | None
    spread: dict[str, Metrics]
    seeds: list[SeedResult]
    lr: float | None
    batch_size: int | None
    references: dict[str, float] = {}
    beaten_by: list[str] = []
    learnt: bool | None = None
    converged: bool | None = None
    curve: list[dict[str, Any]] = []
    by_class: dict[str, dict[str, Any]] = {}
    by_type: dict[str, dict[str, Any]] = {}
    confusions: list[dict[str, Any]] = []
    worst_errors: list[dict[str, Any]] = []
    new_classes: list[str] = []  # One of the models lacks these, so `gain` leaves their rows out.
    baseline: "SetResult | None" = None
    gain: Gain | None = None
    test: "SetResult | None" = None

    @property
    def judged(self) -> "tuple[str, SetResult]":
        """The role and results of the set to quote: test if there is one, as it chose nothing."""
        return ("test", self.test) if self.test else ("dev", self)


class Results(JsonRecord):
    tasks: dict[str, SetResult] = {}
    extra_tasks: dict[str, SetResult] = {}
    averages: dict[str, dict[str, Any]] = {}
    notes: list[str] = []
    baseline: dict[str, str] = {}
    files: list[str] = []

    @classmethod
    def read(cls, folder: Path) -> Self:
        """Read the results in `folder`. They are empty if it has none."""
        file = folder / RESULTS
        return cls.model_validate(read_versioned(file, FORMAT_VERSION) if file.is_file() else {})

    @property
    def entries(self) -> dict[str, SetResult]:
        """The results on each dev set, of GLUE's tasks and of the user's."""
        return self.tasks | self.extra_tasks

    def sets(self) -> Iterator[tuple[str, str, SetResult]]:
        """Yield the name, the role and the results of each dev and test set."""
        for name, entry in self.entries.items():
            yield name, "dev", entry
            if entry.test:
                yield name, "test", entry.test
