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
from data_utils.support.files import Damaged, read_versioned, remove_whole, write_json, written_aside
from pretrain.storage.history import StoredPlan

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
MANIFEST, ENCODER, TASKS, OPTIMIZER = "checkpoint.json", "encoder", "tasks.safetensors", "optimizer.safetensors"


class RunRecord(TypedDict):
    """The content of run.json, which each checkpoint repeats."""

    format_version: int
    id: str
    init: str | None
    init_commit: NotRequired[str | None]  # of a model from the hub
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
    skipped_in_a_row: int = 0
    metrics_bytes: int = 0  # the length of metrics.jsonl
    unlogged: dict[str, float] = field(default_factory=dict)  # sums since the last log line
    scaler: dict[str, Any] = field(default_factory=dict)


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
            if not file.is_file() or file.stat().st_size != size or (thorough and _crc(file) != crc):
                raise Damaged(f"{file} is missing, cut short or altered.")

    @classmethod
    def write(cls, folder: Path, progress: Progress, run: RunRecord, fill: Callable[[Path], None]) -> None:
        """Have `fill` write the tensors of a new checkpoint in `folder`."""
        with written_aside(folder / f"step-{progress.step:08d}") as draft:
            draft.mkdir()
            fill(draft)
            found = sorted(file for file in draft.rglob("*") if file.is_file())
            files = {file.relative_to(draft).as_posix(): [file.stat().st_size, _crc(file)] for file in found}
            manifest = {"format_version": FORMAT_VERSION, "progress": asdict(progress), "run": run, "files": files}
            write_json(draft / MANIFEST, manifest)

    def amend(self, progress: Progress) -> None:
        """Record a validation that came after the save."""
        write_json(self.path / MANIFEST, self._manifest | {"progress": asdict(progress)})


def is_ours(path: Path) -> bool:
    """Whether a folder is a run or a checkpoint."""
    return any((path / name).exists() for name in (MANIFEST, OPTIMIZER, "run.json"))


def find(run_or_checkpoint: str | Path) -> Checkpoint:
    """The checkpoint at that path or, of a run, the newest whole one."""
    path = Path(run_or_checkpoint).expanduser().absolute()
    if not is_ours(path):
        raise UserError(f"{run_or_checkpoint} is neither a run's folder nor a checkpoint.")
    found = newest(path / "checkpoints") if (path / "run.json").exists() else Checkpoint(path, thorough=True)
    if not found:
        raise UserError(f"the run {run_or_checkpoint} has no checkpoint yet.")
    return found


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
    scored = [one for one in earlier if one.progress.valid_loss is not None]
    best = min(scored, key=lambda one: one.progress.valid_loss or 0, default=None)
    for one in earlier[:-keep]:
        if not one.progress.ends_stage and one is not best:
            remove_whole(one.path)


def _paths(folder: Path) -> list[Path]:
    paths = (path for path in folder.glob("step-*") if path.name[5:].isdigit())
    return sorted(paths, key=lambda path: int(path.name[5:]))


def _crc(file: Path) -> int:
    crc = 0
    with file.open("rb") as stream:
        while chunk := stream.read(1 << 22):
            crc = zlib.crc32(chunk, crc)
    return crc
