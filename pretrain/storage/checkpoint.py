"""Checkpoints: one format for any number of ranks, written atomically and verified when read.

checkpoint.json        the format's version, the progress, the run's spec, each file's size and CRC
encoder/               a transformers folder, with the tokenizer
tasks.safetensors      the tasks' heads and vectors
optimizer.safetensors  the optimiser's state, by parameter name. `extend` drops it from old ones.
"""

import logging
import secrets
import zlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from data_utils.support.errors import UserError
from data_utils.support.files import (
    Damaged,
    atomic_write,
    read_versioned,
    remove_atomically,
    write_json,
)
from pretrain.planning.spec import RunSpec
from pretrain.storage import upgrade

log = logging.getLogger(__name__)

FORMAT_VERSION = 3
MANIFEST = "checkpoint.json"
ENCODER = "encoder"
TASKS = "tasks.safetensors"
OPTIMIZER = "optimizer.safetensors"


@dataclass
class Progress:
    """The state of a run other than its tensors. Data order and dropout follow from `step`."""

    step: int = 0  # The number of completed steps.
    tokens: int = 0
    stage: str = ""
    ends_stage: bool = False
    needs_validation: bool = True
    early_stopping_set: str = ""  # "" means the first validation set.
    valid_loss: float | None = None  # On that set, if it was validated at this step.
    best_loss: float | None = None
    stale_validations: int = 0  # The validations since the best loss.
    ended_early: bool = False  # Whether `patience` stopped the run.
    blend: float | None = None  # Set only by release 0.2.0, which stored blended weights.
    new_heads: list[str] = field(default_factory=list)  # The tasks with untrained heads at step 0.
    skipped_in_a_row: int = 0
    metrics_bytes: int = 0  # The length of metrics.jsonl.
    unlogged: dict[str, float] = field(default_factory=dict)  # Sums since the last log line.
    scaler: dict[str, Any] = field(default_factory=dict)

    def exceeds_patience(self, patience: int | None, planned_steps: int) -> bool:
        """Return whether early stopping should end the run now."""
        if patience is None:
            return False
        return self.stale_validations >= patience and self.step < planned_steps


class Checkpoint:
    def __init__(self, path: Path, *, verify: bool = False) -> None:
        """Open a checkpoint, checking its files' sizes and, if `verify`, their content."""
        self.path = path
        self.encoder = path / ENCODER
        self.manifest = read_versioned(path / MANIFEST, FORMAT_VERSION)
        try:
            self.progress = Progress(**upgrade.progress(self.manifest["progress"]))
            files = self.manifest["files"]
        except (KeyError, TypeError) as error:
            raise Damaged(f"{path / MANIFEST} is damaged ({error}).") from None
        if not any(name.startswith(f"{ENCODER}/model") for name in files):
            raise Damaged(f"{path} holds no weights.")
        for name, (size, crc) in files.items():
            file = path / name
            has_size = file.is_file() and file.stat().st_size == size
            if not has_size or (verify and _crc(file) != crc):
                raise Damaged(f"{file} is missing, cut short or altered.")

    @cached_property
    def spec(self) -> RunSpec:
        return read_spec(self.manifest.get("run", {}), self.path.parent.parent)

    @property
    def has_optimizer(self) -> bool:
        return OPTIMIZER in self.manifest["files"]

    def drop_optimizer(self) -> None:
        """Delete the optimiser's state. The manifest is updated first, in case of a kill."""
        files = {name: entry for name, entry in self.manifest["files"].items() if name != OPTIMIZER}
        self.manifest |= {"files": files}
        write_json(self.path / MANIFEST, self.manifest)
        (self.path / OPTIMIZER).unlink(missing_ok=True)

    def tensors(self, file: str) -> dict[str, Any]:
        """Load the tensors of `TASKS` or `OPTIMIZER`."""
        from safetensors.torch import load_file

        return upgrade.tensors(load_file(self.path / file))

    @classmethod
    def write(
        cls, folder: Path, progress: Progress, spec: RunSpec, fill: Callable[[Path], None]
    ) -> None:
        """Create a checkpoint in `folder`. `fill` writes its tensors to the path that it gets."""
        path = folder / _folder_name(progress.step)
        with atomic_write(path) as draft:
            draft.mkdir()
            fill(draft)
            manifest = {
                "format_version": FORMAT_VERSION,
                "progress": asdict(progress),
                "run": spec.model_dump(mode="json"),
                "files": {
                    name: [(draft / name).stat().st_size, _crc(draft / name)]
                    for name in _file_names(draft)
                },
            }
            write_json(draft / MANIFEST, manifest)
            if path.exists() and not _has_only_our_files(path):
                path.rename(path.with_name(f"replaced-{path.name}-{secrets.token_hex(4)}"))

    def amend(self, progress: Progress) -> None:
        """Update the stored progress, as after a validation that followed the save."""
        record = {"format_version": FORMAT_VERSION, "progress": asdict(progress)}
        write_json(self.path / MANIFEST, self.manifest | record)


def read_spec(stored: dict[str, Any], run: Path) -> RunSpec:
    """Parse the stored spec of the run in that folder, whichever release wrote it."""
    try:
        return RunSpec.model_validate(upgrade.run_record(stored, run))
    except (KeyError, TypeError, ValidationError) as error:
        cause = str(error).partition("\n")[0]
        raise Damaged(f"the record of the run {run} is damaged ({cause}).") from None


def is_ours(path: Path) -> bool:
    """Return whether a folder is a run or a checkpoint."""
    return any((path / name).exists() for name in (MANIFEST, OPTIMIZER, "run.json"))


def find(run_or_checkpoint: str | Path, *, best: bool = False) -> Checkpoint:
    """Open the checkpoint at a path or, for a run, its newest valid or its `best` checkpoint."""
    path = Path(run_or_checkpoint).expanduser().absolute()
    if not is_ours(path):
        raise UserError(f"{run_or_checkpoint} is neither a run's folder nor a checkpoint.")
    if best:
        lowest = best_of(list_valid_checkpoints(path / "checkpoints"))
        if not lowest:
            raise UserError(
                f"{run_or_checkpoint} has no validated checkpoint, so it has no best one."
            )
        return Checkpoint(lowest.path, verify=True)
    if not (path / "run.json").exists():
        return Checkpoint(path, verify=True)
    found = newest(path / "checkpoints")
    if not found:
        raise UserError(f"the run {run_or_checkpoint} has no checkpoint yet.")
    return found


def of_stage(run: str | Path, name: str) -> Checkpoint:
    """Open the checkpoint at a stage's end or, if `patience` ended the stage, its best."""
    saved = list_valid_checkpoints(Path(run).expanduser().absolute() / "checkpoints")
    own = [checkpoint for checkpoint in saved if checkpoint.progress.stage == name]
    ends = [checkpoint for checkpoint in own if checkpoint.progress.ends_stage]
    found = ends[-1] if ends else best_of(own)
    if not found:
        names = (
            ", ".join(dict.fromkeys(checkpoint.progress.stage for checkpoint in saved)) or "none"
        )
        raise UserError(f"{run} has no model of a stage '{name}'. The stages saved: {names}.")
    return Checkpoint(found.path, verify=True)


def at_step(run: Path, step: int) -> Checkpoint:
    """Open a run's checkpoint of that step."""
    return Checkpoint(run / "checkpoints" / _folder_name(step), verify=True)


def final(run: Path) -> Checkpoint:
    """Open a run's final checkpoint: its last or, if `patience` ended the run, its best."""
    last = find(run)
    return find(run, best=True) if last.progress.ended_early else last


def newest(folder: Path) -> Checkpoint | None:
    paths = _paths(folder)
    for path in reversed(paths):
        try:
            return Checkpoint(path, verify=True)
        except Damaged as damage:
            log.warning("%s Looking for an earlier checkpoint.", damage)
    if paths:
        raise UserError(
            f"every checkpoint in {folder} is damaged. "
            "Restore one, or move the folder away to start again."
        )
    return None


def list_valid_checkpoints(folder: Path) -> list[Checkpoint]:
    """Return the checkpoints whose files have the right sizes, oldest first."""
    found = []
    for path in _paths(folder):
        with suppress(Damaged):
            found.append(Checkpoint(path))
    return found


def prune(folder: Path, step: int, keep: int) -> None:
    """Delete the checkpoints up to `step`, except the `keep` newest, stage ends and best ones."""
    earlier = [
        checkpoint
        for checkpoint in list_valid_checkpoints(folder)
        if checkpoint.progress.step <= step
    ]
    bests = _best_by_set(earlier).values()
    for checkpoint in earlier[:-keep]:
        if (
            not checkpoint.progress.ends_stage
            and checkpoint not in bests
            and _has_only_our_files(checkpoint.path)
        ):
            remove_atomically(checkpoint.path)


def drop_old_optimizers(folder: Path, keep: int) -> None:
    """Delete the optimiser's state from all but the `keep` newest checkpoints."""
    for old in list_valid_checkpoints(folder)[:-keep]:
        old.drop_optimizer()


def _has_only_our_files(path: Path) -> bool:
    """Return whether every file is in the manifest. Any other file belongs to the user."""
    try:
        ours = {MANIFEST, *read_versioned(path / MANIFEST, FORMAT_VERSION)["files"]}
    except Damaged:
        return False
    return not path.is_symlink() and ours >= set(_file_names(path))


def _file_names(folder: Path) -> list[str]:
    files = [path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir()]
    return sorted(file.relative_to(folder).as_posix() for file in files)


def best_of(checkpoints: list[Checkpoint]) -> Checkpoint | None:
    """Return the checkpoint with the lowest loss on the latest early-stopping set."""
    scored = [
        checkpoint for checkpoint in checkpoints if checkpoint.progress.valid_loss is not None
    ]
    return _best_by_set(scored)[scored[-1].progress.early_stopping_set] if scored else None


def _best_by_set(checkpoints: list[Checkpoint]) -> dict[str, Checkpoint]:
    scored = [
        checkpoint for checkpoint in checkpoints if checkpoint.progress.valid_loss is not None
    ]
    best: dict[str, Checkpoint] = {}
    for checkpoint in sorted(scored, key=lambda checkpoint: checkpoint.progress.valid_loss or 0):
        best.setdefault(checkpoint.progress.early_stopping_set, checkpoint)
    return best


def _folder_name(step: int) -> str:
    return f"step-{step:08d}"


def _paths(folder: Path) -> list[Path]:
    numbered = {path: path.name.removeprefix("step-") for path in folder.glob("step-*")}
    steps = {path: int(number) for path, number in numbered.items() if number.isdigit()}
    return sorted(steps, key=steps.__getitem__)


def _crc(file: Path) -> int:
    crc = 0
    with file.open("rb") as stream:
        while chunk := stream.read(1 << 22):
            crc = zlib.crc32(chunk, crc)
    return crc
