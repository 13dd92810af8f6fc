"""Trials (one fine-tuning each), and the folders in which finished ones are stored.

A trial's folder is written atomically, and its record holds every input that its result depends on.

A baseline's records are also kept in the cache's `trials` folder, so that all runs from one
starting model share them. They hold answers but no text or weights, and serve only the same code,
libraries and device.
"""

import hashlib
import json
import logging
import shutil
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass, field, fields, replace
from functools import cached_property
from itertools import count
from pathlib import Path
from typing import Any

from backbones.kinds import kind_of
from backbones.kinds.base import Answers, Metrics
from data_utils.labelled.splits import TaskData
from data_utils.support import files, ownership
from data_utils.support.errors import UserError
from glue_eval import upgrade
from glue_eval.config import GlueSettings, Training
from glue_eval.scoring.stats import sort_key, task_score

log = logging.getLogger(__name__)

FORMAT_VERSION = 2
RECORD = "result.json"
WEIGHTS = "model"
BASE_WIDTH = 768  # Assumed of a model whose config does not say.
Inputs = dict[str, Any]  # Everything that a trial's result depends on, as JSON.


@dataclass(frozen=True)
class Trial:
    """One task with one setting and seed. A trial that only scores has no setting or seed."""

    data: TaskData
    lr: float | None = None
    batch_size: int | None = None
    seed: int | None = None
    after: "Trial | None" = None  # The trial whose weights this one starts from.
    keeps_weights: bool = False
    for_tests: bool = False  # It repeats a stored trial that lacks answers to the test sets.
    steps: int | None = None  # The length of a short trial in the search for a rate.
    is_retry: bool = False  # It replaces a trial that collapsed or diverged.

    @property
    def title(self) -> str:
        if self.seed is None:
            return self.data.task.title
        setting = f"{self.data.task.title}, lr {self.lr:g}, batch {self.batch_size}"
        if self.steps:
            return f"{setting}, {self.steps} steps"
        return f"{setting}, seed {self.seed}" + (" again" if self.is_retry else "")

    @property
    def earlier(self) -> list[TaskData]:
        """The tasks on which its model was fine-tuned first, in order."""
        return [*self.after.earlier, self.after.data] if self.after else []

    @property
    def can_pool(self) -> bool:
        """Whether an embedder's head would read its sentence vector. GLUE keeps the usual head."""
        task, train = self.data.task, self.data.train
        if not train or task.is_glue or self.after:
            return False
        return not kind_of(task).takes_words and len(train.texts[0]) == 1

    def dev_score(self, record: "TrialRecord") -> float | None:
        """Return the score by which trials are selected.

        It is computed from the answers, since stored metrics may follow an earlier definition.
        """
        kind = kind_of(self.data.task)
        metrics = {
            name: kind.measure(split.scored.labels, split.of_scored(record.dev[name]), name)
            for name, split in self.data.dev.items()
        }
        return task_score(kind, metrics)


@dataclass
class TrialProgress:
    """The length and the validations of a fine-tuning."""

    steps: int = 0
    kept_step: int = 0
    stopped_by: str | None = None  # "patience", "min_lr" or "divergence", if it ended early.
    validations: list[dict[str, float | None]] = field(default_factory=list)


@dataclass(frozen=True)
class TrialRecord:
    """The stored result of a finished trial."""

    metrics: dict[str, Metrics]  # By the name of a dev set.
    progress: TrialProgress
    seconds: float
    device: str
    precision: str
    versions: dict[str, str]
    dev: dict[str, Answers]  # By the name of a dev set.
    test: dict[str, Answers]  # By the digest of a set, as are the next two.
    confidence: dict[str, list[float] | None] = field(default_factory=dict)
    cut: dict[str, float] = field(default_factory=dict)
    loss: float | None = None  # On the dev set.


# Runs a trial, given the folder to save its weights in and the folder of its initial weights.
Work = Callable[[Trial, Path | None, Path | None], TrialRecord]


class Trials:
    """The finished trials of one model, in `root`. `settings` name the precision that is used.

    `width` is the size of the model's hidden states. `cache` is a folder through which commands
    with different roots share the records of their trials, though not the weights.
    """

    def __init__(
        self,
        settings: GlueSettings,
        model_hash: str,
        work: Work,
        root: Path,
        width: int = BASE_WIDTH,
        cache: Path | None = None,
        is_embedder: bool = False,
    ) -> None:
        self.settings = settings
        self.model_hash = model_hash
        self.work = work
        self.root = root
        self.width = width
        self.cache = cache
        self.is_embedder = is_embedder
        self._folders: dict[Trial, Path] = {}

    def record(self, trial: Trial) -> TrialRecord:
        """Return a trial's record, after running it or waiting for the rank that is running it."""
        folder = self.folder(trial)
        files.build_once(folder, lambda draft: self._run(trial, draft))
        stored = _read(folder)
        stored["progress"] = TrialProgress(**stored["progress"])
        names = {item.name for item in fields(TrialRecord)} & stored.keys()
        return TrialRecord(**{name: stored[name] for name in names})

    def with_tests(self, trial: Trial) -> TrialRecord:
        """Return a trial's record with answers to the test sets. Repeats a trial that has none."""
        record = self.record(trial)
        if self._answers_tests(trial):
            return record
        again = self.record(replace(trial, for_tests=True, keeps_weights=False))
        return replace(record, test=again.test, confidence=again.confidence, cut=again.cut)

    def with_weights(self, trial: Trial) -> Trial:
        """Return the trial, or a repeat of it, that has both weights and test answers.

        A repeat on other threads or on a GPU ends with other weights, so both must share a trial.
        """
        if not _has_weights(self.folder(trial)):
            trial = replace(trial, keeps_weights=True)
        if self._answers_tests(trial):
            return trial
        return replace(trial, keeps_weights=True, for_tests=True)

    def weights(self, trial: Trial) -> Path:
        """Return the model folder of a trial that kept its weights."""
        self.record(trial)
        return self.folder(trial) / WEIGHTS

    def drop_weights(self, trials: Iterable[Trial]) -> None:
        """Delete the weights that were saved only in case they turned out to be the best."""
        for trial in trials:
            if _has_weights(self.folder(trial)) and not trial.keeps_weights:
                with files.locked(self.folder(trial)):
                    ownership.remove(self.folder(trial) / WEIGHTS)

    def drop_weights_of_worse_seeds(self, trial: Trial, among: Sequence[Trial]) -> None:
        """Delete the weights of all but the best finished seed of this trial's setting."""
        if not self.settings.keep_models:
            return
        seeds = [other for other in among if replace(other, seed=trial.seed) == trial]
        held = [seed for seed in seeds if _has_weights(self.folder(seed))]
        if len(held) > 1:
            held.remove(max(held, key=lambda seed: sort_key(seed.dev_score(self.record(seed)))))
            self.drop_weights(held)

    def is_finished(self, trial: Trial) -> bool:
        """Return whether a trial is finished, here or in the cache."""
        return self.folder(trial).exists() or self._cached(trial) is not None

    def folder(self, trial: Trial) -> Path:
        """Return the folder in which a trial with these inputs is or will be stored."""
        if trial not in self._folders:
            self._folders[trial] = self._find(trial)
        return self._folders[trial]

    def _answers_tests(self, trial: Trial) -> bool:
        answered = self.record(trial).test
        return all(split.digest in answered for split in trial.data.test.values())

    def _find(self, trial: Trial) -> Path:
        key = _key(self._inputs(trial))

        def is_usable(folder: Path) -> bool:
            return _key_in(folder) == key and (_has_weights(folder) or not trial.keeps_weights)

        for folder, stored_key in self._stored.items():
            if stored_key == key and is_usable(folder):
                return folder
        # Every rank arrives at the same name. A damaged folder is skipped, and never deleted.
        name = trial.data.task.name
        if trial.seed is not None:
            name += f"-lr{trial.lr:g}-batch{trial.batch_size}-seed{trial.seed}"
        folders = (self.root / f"{name}-{key[:16]}-{number}" for number in count(1))
        return next(folder for folder in folders if not folder.exists() or is_usable(folder))

    @cached_property
    def _stored(self) -> dict[Path, str | None]:
        """The key of each trial that was finished when this command began."""
        return {file.parent: _key_in(file.parent) for file in sorted(self.root.glob(f"*/{RECORD}"))}

    def run_if_unclaimed(self, trial: Trial) -> None:
        """Run a trial, unless it is finished or another process has started it."""
        folder = self.folder(trial)
        if folder.exists():
            return
        with ExitStack() as stack:
            try:
                stack.enter_context(files.locked(folder, busy="another process has this trial"))
            except UserError:
                return
            if not folder.exists():
                with files.atomic_write(folder, replace=False) as draft:
                    draft.mkdir()
                    self._run(trial, draft)

    def _run(self, trial: Trial, draft: Path) -> None:
        cached = self._cached(trial)
        if cached:
            log.info("%s: taken from an earlier command", trial.title)
            shutil.copyfile(cached / RECORD, draft / RECORD)
            return
        start = self.weights(trial.after) if trial.after else None
        may_be_kept = self.settings.keep_models and not (trial.for_tests or trial.steps)
        keeps = trial.keeps_weights or may_be_kept
        record = self.work(trial, draft / WEIGHTS if keeps else None, start)
        stored = {"format_version": FORMAT_VERSION, "inputs": self._inputs(trial), **asdict(record)}
        files.write_json(draft / RECORD, stored)
        ownership.adopt(draft, [f"{WEIGHTS}/{file.name}" for file in draft.glob(f"{WEIGHTS}/*")])
        if self.cache:
            with suppress(OSError):  # A cache that cannot be written only costs time.
                files.write_json(self.cache / _key(stored["inputs"]) / RECORD, stored)

    def _cached(self, trial: Trial) -> Path | None:
        """Return the folder in the cache that holds a trial's record, if one does."""
        if not self.cache or trial.keeps_weights:
            return None
        key = _key(self._inputs(trial))
        return self.cache / key if _key_in(self.cache / key) == key else None

    def _inputs(self, trial: Trial) -> Inputs:
        data = trial.data
        settings = self.settings.of_task(data.task.name)
        if trial.steps:
            settings = settings.lasting(trial.steps)
        scoring = {"max_seq_length", "model_labels", "precision"}
        relevant = settings.model_dump(
            include=set(Training.model_fields) if data.train else scoring
        )
        if data.train and data.scored_test and settings.patience is None:
            relevant["keeps_best"] = True
        splits = {"train": data.train} | data.dev
        left_out = sorted(data.dev[data.task.name].left_out)
        if trial.for_tests:
            splits |= {"test": data.scored_test} if data.scored_test else data.test
        return {
            "model": self.model_hash,
            "settings": relevant,
            "task": data.task.name,
            "classes": data.task.classes,
            "data": {name: split.digest for name, split in splits.items() if split},
            "lr": trial.lr,
            "batch_size": trial.batch_size,
            "seed": trial.seed,
            "after": trial.after and self.folder(trial.after).name,
            "keeps_weights": trial.keeps_weights,
            "is_retry": trial.is_retry or None,
            "left_out": left_out or None,
            "scale": data.task.scale,
            "pooled_head": (self.is_embedder and trial.can_pool) or None,
        }


def began_in_fp32(root: Path, model_hash: str) -> bool:
    """Return whether `root` holds a trial in which this model was fine-tuned in fp32."""
    for file in root.glob(f"*/{RECORD}"):
        with suppress(files.Damaged, KeyError):
            stored = _read(file.parent)
            inputs = stored["inputs"]
            if inputs["model"] == model_hash and inputs["lr"] and stored["precision"] == "fp32":
                return True
    return False


def _read(folder: Path) -> dict[str, Any]:
    return upgrade.trial_record(files.read_versioned(folder / RECORD, FORMAT_VERSION))


def _key(inputs: Inputs) -> str:
    """Hash the inputs. Unset ones are skipped, so that a new setting invalidates no trial."""

    def only_set(values: Inputs) -> Inputs:
        return {name: value for name, value in values.items() if value is not None}

    compared = only_set(inputs) | {"settings": only_set(inputs["settings"])}
    return hashlib.sha256(json.dumps(compared, sort_keys=True).encode()).hexdigest()


def _key_in(folder: Path) -> str | None:
    """Return the key of the trial in a folder, or None if it has no valid record."""
    try:
        return _key(_read(folder)["inputs"])
    except (files.Damaged, KeyError):
        return None


def _has_weights(folder: Path) -> bool:
    return any((folder / WEIGHTS).glob("*.safetensors"))
