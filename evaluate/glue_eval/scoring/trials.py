"""Trials: what defines one, where a finished one is kept, and how ranks share them out.

A run's folder is named by a hash of all that its outcome depends on, and appears whole. Ranks meet only in those
folders. Each does its own share and then whatever nobody has begun, and rank 0 finally waits on the locks of the rest.
A lock dies with its holder, so rank 0 takes over the run of a rank that failed, and never waits for ever.
"""

import hashlib
import json
import logging
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from data_utils.support.errors import UserError
from data_utils.support.files import (
    Damaged,
    build_once,
    locked,
    read_versioned,
    remove_whole,
    write_json,
    written_aside,
)
from data_utils.support.ranks import rank, world_size
from glue_eval.config import GlueSettings, Training
from glue_eval.reading.data import TaskData

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
RECORD, WEIGHTS = "result.json", "model"


@dataclass(frozen=True)
class Trial:
    """One task with one setting and seed. A run that only scores has no setting or seed."""

    data: TaskData
    lr: float | None = None
    batch_size: int | None = None
    seed: int | None = None
    after: "Trial | None" = None  # the run whose weights this one starts from
    keeps_weights: bool = False
    for_tests: bool = False  # repeats a kept run that lacks predictions for the test sets

    @property
    def title(self) -> str:
        setting = "" if self.seed is None else f", lr {self.lr:g}, batch {self.batch_size}, seed {self.seed}"
        return self.data.task.title + setting

    @property
    def earlier_tasks(self) -> list[str]:
        return [*self.after.earlier_tasks, self.after.data.task.name] if self.after else []


# Does a run and returns its record, given where to keep the weights and where to find those that it starts from.
Work = Callable[[Trial, Path | None, Path | None], dict[str, Any]]


class Trials:
    """The finished runs of one model, under `save`."""

    def __init__(self, settings: GlueSettings, model_hash: str, work: Work) -> None:
        self.root = Path(str(settings.save)).expanduser() / "runs"
        self.work = work
        relevant = set(Training.model_fields) if settings.trains else {"max_seq_length", "precision", "model_labels"}
        self.shared = {"model": model_hash, "settings": settings.model_dump(include=relevant)}

    def folder(self, run: Trial) -> Path:
        digest = hashlib.sha256(json.dumps(self._inputs(run), sort_keys=True).encode()).hexdigest()
        setting = "" if run.seed is None else f"-lr{run.lr:g}-batch{run.batch_size}-seed{run.seed}"
        return self.root / f"{run.data.task.name}{setting}-{digest[:16]}"

    def record(self, run: Trial) -> dict[str, Any]:
        """A run's record. If it is not finished, wait for the rank that is doing it, or else do it."""
        if not self.is_kept(run):
            build_once(self.folder(run), lambda draft: self._do(run, draft))
        return read_versioned(self.folder(run) / RECORD, FORMAT_VERSION)

    def is_kept(self, run: Trial) -> bool:
        folder = self.folder(run)
        if not folder.exists():
            return False
        try:
            read_versioned(folder / RECORD, FORMAT_VERSION)
            if run.keeps_weights and not any((folder / WEIGHTS).glob("*.safetensors")):
                raise Damaged(f"{folder} has lost its weights.")
        except Damaged as damage:
            log.warning("%s The run will be done again.", damage)
            with suppress(FileNotFoundError):  # another rank saw it first
                remove_whole(folder)
            return False
        return True

    def take_part(self, runs: Sequence[Trial]) -> None:
        """Do this rank's share of the runs, then those that no rank has begun."""
        pending = [run for run in runs if not self.is_kept(run)]
        if len(pending) < len(runs):
            log.info("%d of %d runs are already finished in %s", len(runs) - len(pending), len(runs), self.root)
        # Long runs go first, so that the ranks end together. Shares are cut from all runs, which every rank sees alike.
        ordered = sorted(runs, key=lambda run: (len(run.earlier_tasks), not run.keeps_weights, -run.data.train_rows))
        share = ordered[rank() :: world_size()]
        for run in [*share, *reversed(ordered)]:
            self._do_if_free(run)

    def _do_if_free(self, run: Trial) -> None:
        folder = self.folder(run)
        if folder.exists():
            return
        with ExitStack() as stack:
            try:
                stack.enter_context(locked(folder, busy="another rank has this run"))
            except UserError:
                return
            if not folder.exists():
                with written_aside(folder, replace=False) as draft:
                    draft.mkdir()
                    self._do(run, draft)

    def _do(self, run: Trial, draft: Path) -> None:
        start = None
        if run.after:
            self.record(run.after)
            start = self.folder(run.after) / WEIGHTS
        record = self.work(run, draft / WEIGHTS if run.keeps_weights else None, start)
        write_json(draft / RECORD, {"format_version": FORMAT_VERSION, **self._inputs(run), **record})

    def _inputs(self, run: Trial) -> dict[str, Any]:
        data = run.data
        splits = {"train": data.train} | data.dev | (data.test if run.for_tests else {})
        return self.shared | {
            "task": data.task.name,
            "classes": data.task.classes,
            "data": {name: split.digest for name, split in splits.items() if split},
            "lr": run.lr,
            "batch_size": run.batch_size,
            "seed": run.seed,
            "after": run.after and self.folder(run.after).name,
            "keeps_weights": run.keeps_weights,
        }
