"""Checkpoints: one format for any number of ranks, written whole or not at all, and checked when read.

checkpoint.json        format version, progress, what the run was, and each file's size and CRC
encoder/               a transformers folder, tokenizer included
tasks.safetensors      the tasks' heads and vectors
optimizer.safetensors  the optimiser's state, by parameter name
"""

import logging
import zlib
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NotRequired, TypedDict

from data_utils.support.errors import UserError
from data_utils.support.files import (
    Damaged,
    read_versioned,
    remove_whole,
    write_json,
    written_aside,
)
from pretrain.planning.sharing import Piece
from pretrain.storage.history import StoredPlan

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
MANIFEST, ENCODER, TASKS, OPTIMIZER = (
    "checkpoint.json",
    "encoder",
    "tasks.safetensors",
    "optimizer.safetensors",
)


class StartRecord(TypedDict, total=False):
    """What `init` meant when the run began."""

    init_commit: str | None  # of a model from the hub
    init_content: str | None  # of a folder
    init_checkpoint: str | None  # of a run, which may have gone on since
    new_vocabulary: bool | None  # the run's tokenizer is not its start's


class Parent(TypedDict):
    id: str
    name: str
    step: int
    tokens: int
    changes: list[str]


class RunRecord(StartRecord):
    """The content of run.json, which each checkpoint repeats."""

    format_version: int
    id: str
    init: str | None
    recipes: NotRequired[int]  # the edition of the packaged recipes that the run began with
    parent: NotRequired[Parent]  # of a branch
    pieces: NotRequired[list[Piece]]  # the plan's steps
    done: NotRequired[
        list[Piece]
    ]  # those of them that earlier runs took in another way than these settings would
    plan: StoredPlan
    split: list[float] | None
    appended_at: list[int]  # the stages that were added to a run already begun
    settings: dict[str, Any]  # this and `data` are what a resume is checked against
    data: dict[str, Any]


@dataclass
class Progress:
    """All of a run's state that is no tensor. Data order and dropout follow from `step`."""

    step: int = 0  # steps done
    tokens: int = 0
    stage: str = ""
    ends_stage: bool = False
    unscored: bool = True  # a validation is due at this step
    valid_loss: float | None = None  # at this step
    best_loss: float | None = None
    stale_validations: int = 0  # since the best
    ended_early: bool = False  # by `patience`
    skipped_in_a_row: int = 0
    metrics_bytes: int = 0  # the length of metrics.jsonl
    unlogged: dict[str, float] = field(default_factory=dict)  # sums since the last log line
    scaler: dict[str, Any] = field(default_factory=dict)

    def out_of_patience(self, patience: int | None, planned_steps: int) -> bool:
        return (
            patience is not None
            and self.stale_validations >= patience
            and self.step < planned_steps
        )


class Checkpoint:
    def __init__(self, path: Path, *, thorough: bool = False) -> None:
        """Open a checkpoint, checking its files' sizes and, if `thorough`, their content."""
        self.path, self._manifest = path, read_versioned(path / MANIFEST, FORMAT_VERSION)
        try:
            self.progress = Progress(**self._manifest["progress"])
            self.run: RunRecord = self._manifest["run"]
            files = self._manifest["files"]
        except (KeyError, TypeError) as error:
            raise Damaged(f"{path / MANIFEST} is damaged ({error}).") from None
        for name, (size, crc) in files.items():
            file = path / name
            if (
                not file.is_file()
                or file.stat().st_size != size
                or (thorough and _crc(file) != crc)
            ):
                raise Damaged(f"{file} is missing, cut short or altered.")

    @classmethod
    def write(
        cls, folder: Path, progress: Progress, run: RunRecord, fill: Callable[[Path], None]
    ) -> None:
        """Have `fill` write the tensors of a new checkpoint in `folder`."""
        with written_aside(folder / f"step-{progress.step:08d}") as draft:
            draft.mkdir()
            fill(draft)
            found = sorted(file for file in draft.rglob("*") if file.is_file())
            files = {
                file.relative_to(draft).as_posix(): [file.stat().st_size, _crc(file)]
                for file in found
            }
            manifest = {
                "format_version": FORMAT_VERSION,
                "progress": asdict(progress),
                "run": run,
                "files": files,
            }
            write_json(draft / MANIFEST, manifest)

    def amend(self, progress: Progress) -> None:
        """Record a validation that came after the save."""
        write_json(self.path / MANIFEST, self._manifest | {"progress": asdict(progress)})


def is_ours(path: Path) -> bool:
    """Whether a folder is a run or a checkpoint."""
    return any((path / name).exists() for name in (MANIFEST, OPTIMIZER, "run.json"))


def find(run_or_checkpoint: str | Path, *, best: bool = False) -> Checkpoint:
    """The checkpoint at that path or, of a run, the newest whole one or that with the lowest validation loss."""
    path = Path(run_or_checkpoint).expanduser().absolute()
    if not is_ours(path):
        raise UserError(f"{run_or_checkpoint} is neither a run's folder nor a checkpoint.")
    if best:
        if not (lowest := _best(whole(path / "checkpoints"))):
            raise UserError(
                f"{run_or_checkpoint} is no run with a validated checkpoint, so it has no best one."
            )
        return Checkpoint(lowest.path, thorough=True)
    found = (
        newest(path / "checkpoints")
        if (path / "run.json").exists()
        else Checkpoint(path, thorough=True)
    )
    if not found:
        raise UserError(f"the run {run_or_checkpoint} has no checkpoint yet.")
    return found


def final(run: Path) -> Checkpoint:
    """The one that a run hands over: its last or, if `patience` ended it, its best."""
    last = find(run)
    return find(run, best=True) if last.progress.ended_early else last


def newest(folder: Path) -> Checkpoint | None:
    paths = _paths(folder)
    for path in reversed(paths):
        try:
            return Checkpoint(path, thorough=True)
        except Damaged as damage:
            log.warning("%s Looking for an earlier checkpoint.", damage)
    if paths:
        raise UserError(
            f"every checkpoint in {folder} is damaged. Restore one, or move the folder away to start again."
        )
    return None


def whole(folder: Path) -> list[Checkpoint]:
    """The checkpoints whose files have the right sizes, oldest first."""
    found = []
    for path in _paths(folder):
        try:
            found.append(Checkpoint(path))
        except Damaged:
            continue
    return found


def prune(folder: Path, step: int, keep: int) -> None:
    """Once the checkpoint of `step` is whole, delete all but the `keep` newest, the stage ends and the best."""
    earlier = [one for one in whole(folder) if one.progress.step <= step]
    best = _best(earlier)
    for one in earlier[:-keep]:
        if not one.progress.ends_stage and one is not best:
            remove_whole(one.path)


def _best(checkpoints: list[Checkpoint]) -> Checkpoint | None:
    scored = [one for one in checkpoints if one.progress.valid_loss is not None]
    return min(scored, key=lambda one: one.progress.valid_loss or 0, default=None)


def _paths(folder: Path) -> list[Path]:
    paths = (path for path in folder.glob("step-*") if path.name[5:].isdigit())
    return sorted(paths, key=lambda path: int(path.name[5:]))


def _crc(file: Path) -> int:
    crc = 0
    with file.open("rb") as stream:
        while chunk := stream.read(1 << 22):
            crc = zlib.crc32(chunk, crc)
    return crc
