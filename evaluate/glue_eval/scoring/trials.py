"""Trials: what defines one, where a finished one is kept, and how ranks share them out.

A trial's folder is named by a hash of all that its outcome depends on, and appears whole. Ranks meet only in those
folders. Each does its own share and then whatever nobody has begun, and rank 0 finally waits on the locks of the rest.
A lock dies with its holder, so rank 0 takes over the trial of a rank that failed, and never waits for ever.
"""

import hashlib
import json
import logging
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from data_utils.support import files
from data_utils.support.errors import UserError
from data_utils.support.ranks import rank, world_size
from glue_eval.config import GlueSettings, Training
from glue_eval.reading.splits import TaskData
from glue_eval.scoring.metrics import Metrics, sort_key, task_score

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
RECORD, WEIGHTS = "result.json", "model"
Predictions = list[
    Any
]  # class names, values or sentences' joined tags; None where an output is not finite


@dataclass(frozen=True)
class Trial:
    """One task with one setting and seed. A trial that only scores has no setting or seed."""

    data: TaskData
    lr: float | None = None
    batch_size: int | None = None
    seed: int | None = None
    after: "Trial | None" = None  # the trial whose weights this one starts from
    keeps_weights: bool = False
    for_tests: bool = False  # repeats a kept trial that lacks predictions for the test sets

    @property
    def title(self) -> str:
        setting = (
            ""
            if self.seed is None
            else f", lr {self.lr:g}, batch {self.batch_size}, seed {self.seed}"
        )
        return self.data.task.title + setting

    @property
    def earlier_tasks(self) -> list[str]:
        return [*self.after.earlier_tasks, self.after.data.task.name] if self.after else []


@dataclass
class TrialProgress:
    """How a fine-tuning went."""

    steps: int = 0
    kept_step: int = 0
    stopped_by: str | None = None  # "patience", "min_lr" or "divergence", if it ended early
    validations: list[dict[str, float | None]] = field(default_factory=list)


@dataclass(frozen=True)
class Record:
    """What a finished trial keeps."""

    metrics: dict[str, Metrics]  # by dev set
    progress: TrialProgress
    seconds: float
    device: str
    precision: str
    versions: dict[str, str]
    dev: dict[str, Predictions]  # by dev set
    test: dict[str, Predictions]  # by the digest of a test set

    @property
    def score(self) -> float | None:
        return task_score(self.metrics)

    @classmethod
    def read(cls, folder: Path) -> "Record":
        stored = files.read_versioned(folder / RECORD, FORMAT_VERSION)
        stored["progress"] = TrialProgress(**stored["progress"])
        return cls(**{one.name: stored[one.name] for one in fields(cls)})


# Does a trial and returns its record, given where to keep the weights and where to find those that it starts from.
Work = Callable[[Trial, Path | None, Path | None], Record]


class Trials:
    """The finished trials of one model, in `root`."""

    def __init__(
        self, settings: GlueSettings, model_hash: str, work: Work, root: Path | None = None
    ) -> None:
        """`settings` hold the precision that `auto` stands for here."""
        self.settings, self.model_hash, self.work = settings, model_hash, work
        self.root = root or Path(str(settings.save)).expanduser() / "runs"
        self._folders: dict[Trial, Path] = {}

    def folder(self, trial: Trial) -> Path:
        if trial not in self._folders:
            # Older folders are named for `auto`, and only their records tell what it stood for.
            folder, older = (
                self._named(trial, precision) for precision in (self.settings.precision, "auto")
            )
            with suppress(files.Damaged):
                if not folder.exists() and Record.read(older).precision == self.settings.precision:
                    folder = older
            self._folders[trial] = folder
        return self._folders[trial]

    def _named(self, trial: Trial, precision: str) -> Path:
        digest = hashlib.sha256(
            json.dumps(self._inputs(trial, precision), sort_keys=True).encode()
        ).hexdigest()
        setting = (
            ""
            if trial.seed is None
            else f"-lr{trial.lr:g}-batch{trial.batch_size}-seed{trial.seed}"
        )
        return self.root / f"{trial.data.task.name}{setting}-{digest[:16]}"

    def with_tests(self, trial: Trial) -> Record:
        """A trial's record, with its answers to the test sets. One from before they were asked for is repeated."""
        record = self.record(trial)
        if any(split.digest not in record.test for split in trial.data.test.values()):
            return replace(
                record, test=self.record(replace(trial, for_tests=True, keeps_weights=False)).test
            )
        return record

    def weights(self, trial: Trial) -> Path:
        """The folder of a trial's model. One that kept no weights is repeated."""
        if not self._has_weights(trial):
            log.info("%s kept no weights, so it is done again", trial.title)
            first, trial = trial, replace(trial, keeps_weights=True)
            if self.record(trial).dev != self.record(first).dev:
                log.warning(
                    "%s: the kept model's answers differ a little from those that were scored.",
                    trial.title,
                )
        return self.folder(trial) / WEIGHTS

    def drop_weights(self, trials: Iterable[Trial]) -> None:
        """Free the disk of weights that were kept only in case they proved the best."""
        for trial in trials:
            if self._has_weights(trial) and not trial.keeps_weights:
                with suppress(FileNotFoundError):  # another rank was first
                    files.remove_whole(self.folder(trial) / WEIGHTS)

    def _has_weights(self, trial: Trial) -> bool:
        return any((self.folder(trial) / WEIGHTS).glob("*.safetensors"))

    def record(self, trial: Trial) -> Record:
        """A trial's record. If it is not finished, wait for the rank that is doing it, or else do it."""
        if not self.is_kept(trial):
            files.build_once(self.folder(trial), lambda draft: self._do(trial, draft))
        return Record.read(self.folder(trial))

    def is_kept(self, trial: Trial) -> bool:
        folder = self.folder(trial)
        if not folder.exists():
            return False
        try:
            files.read_versioned(folder / RECORD, FORMAT_VERSION)
            if trial.keeps_weights and not self._has_weights(trial):
                raise files.Damaged(f"{folder} has lost its weights.")
        except files.Damaged as damage:
            log.warning("%s The run will be done again.", damage)
            with suppress(FileNotFoundError):  # another rank saw it first
                files.remove_whole(folder)
            return False
        return True

    def take_part(self, trials: Sequence[Trial]) -> None:
        """Do this rank's share of the trials, then those that no rank has begun."""
        pending = [trial for trial in trials if not self.is_kept(trial)]
        if len(pending) < len(trials):
            log.info(
                "%d of %d runs are already finished in %s",
                len(trials) - len(pending),
                len(trials),
                self.root,
            )
        # Long ones go first, so that the ranks end together. Shares are cut from all, which every rank sees alike.
        ordered = sorted(
            trials,
            key=lambda one: (len(one.earlier_tasks), not one.keeps_weights, -one.data.train_rows),
        )
        share = ordered[rank() :: world_size()]
        for trial in [*share, *reversed(ordered)]:
            self._do_if_free(trial)
            if self.settings.keep_models:
                self._drop_lesser_seeds(
                    [one for one in trials if replace(one, seed=trial.seed) == trial]
                )

    def _drop_lesser_seeds(self, seeds: Sequence[Trial]) -> None:
        if len(held := list(filter(self._has_weights, seeds))) > 1:
            held.remove(max(held, key=lambda trial: sort_key(self.record(trial).score)))
            self.drop_weights(held)

    def _do_if_free(self, trial: Trial) -> None:
        folder = self.folder(trial)
        if folder.exists():
            return
        with ExitStack() as stack:
            try:
                stack.enter_context(files.locked(folder, busy="another rank has this run"))
            except UserError:
                return
            if not folder.exists():
                with files.written_aside(folder, replace=False) as draft:
                    draft.mkdir()
                    self._do(trial, draft)

    def _do(self, trial: Trial, draft: Path) -> None:
        start = None
        if trial.after:
            self.record(trial.after)
            start = self.folder(trial.after) / WEIGHTS
        keeps = trial.keeps_weights or (self.settings.keep_models and not trial.for_tests)
        record = self.work(trial, draft / WEIGHTS if keeps else None, start)
        inputs = self._inputs(trial, self.settings.precision)
        files.write_json(
            draft / RECORD, {"format_version": FORMAT_VERSION, **inputs, **asdict(record)}
        )

    def _inputs(self, trial: Trial, precision: str) -> dict[str, Any]:
        data, settings = trial.data, self.settings.of_task(trial.data.task.name)
        relevant = (
            set(Training.model_fields) if settings.trains else {"max_seq_length", "model_labels"}
        )
        training = settings.model_dump(include=relevant) | {"precision": precision}
        if settings.trains and data.scored_test and settings.patience is None:
            training["keeps_best"] = True
        splits = {"train": data.train} | data.dev
        if trial.for_tests:
            splits |= {"test": data.scored_test} if data.scored_test else data.test
        return {
            "model": self.model_hash,
            "settings": training,
            "task": data.task.name,
            "classes": data.task.classes,
            "data": {name: split.digest for name, split in splits.items() if split},
            "lr": trial.lr,
            "batch_size": trial.batch_size,
            "seed": trial.seed,
            "after": trial.after and self.folder(trial.after).name,
            "keeps_weights": trial.keeps_weights,
        }
