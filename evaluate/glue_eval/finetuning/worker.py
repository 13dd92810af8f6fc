"""Does a trial on this process's device: loads the model, fine-tunes it, predicts and scores."""

import logging
import platform
import time
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
import torch

from backbones.device import choose_device, choose_precision, device_name, is_out_of_memory
from data_utils.support.errors import UserError
from data_utils.support.ranks import local_rank
from glue_eval.config import GlueSettings
from glue_eval.encoding.rows import Encoded
from glue_eval.finetuning.loop import finetune, predict
from glue_eval.finetuning.models import Candidate
from glue_eval.kinds import Kind, kind_of
from glue_eval.kinds.base import Answers, Metrics
from glue_eval.scoring.stats import task_score
from glue_eval.scoring.tables import percent
from glue_eval.scoring.trials import Record, Trial, TrialProgress
from glue_eval.splits import Split, TaskData

log = logging.getLogger(__name__)

LIBRARIES = ("continual-pretrain", "transformers", "tokenizers", "numpy", "scipy", "scikit-learn")


class Worker:
    """Does the trials of the model in `folder`. `prefix` begins each line that it logs."""

    def __init__(self, settings: GlueSettings, folder: Path, prefix: str = "") -> None:
        self.folder = folder
        self.prefix = prefix
        self.device = choose_device(settings.device, local_rank())
        precision = choose_precision(settings.precision, self.device)
        self.settings = settings.model_copy(update={"precision": precision})
        self._encoded: dict[tuple[str, str], Encoded] = {}

    @cached_property
    def candidate(self) -> Candidate:
        return Candidate(self.folder, self.settings.max_seq_length)

    def check(self, data: TaskData) -> None:
        """Refuse a model that cannot do this task, before any trial begins."""
        kind = kind_of(data.task)
        if kind.fine_tunes and not data.train:
            with torch.random.fork_rng([]):
                _, kind = self.candidate.as_trained(kind, self.settings.model_labels)
        if kind.fine_tunes:
            self.encode(kind, data.dev[data.task.name])

    def do(self, trial: Trial, keep_in: Path | None, start: Path | None) -> Record:
        """The record of a trial, which starts from the weights in `start` if that is given."""
        began = time.monotonic()
        try:
            # The caller's random numbers are left as they were.
            with torch.random.fork_rng([self.device] if self.device.type == "cuda" else []):
                record = self._do(trial, keep_in, start)
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            raise UserError(
                f"{trial.title} ran out of memory. Set a small --micro-batch-size, such as 8."
            ) from None
        seconds = time.monotonic() - began
        score = task_score(kind_of(trial.data.task), record.metrics)
        log.info("%s%s: %s in %.0f s", self.prefix, trial.title, percent(score), seconds)
        return replace(record, seconds=round(seconds, 1))

    def _do(self, trial: Trial, keep_in: Path | None, start: Path | None) -> Record:
        data = trial.data
        kind = kind_of(data.task)
        progress = TrialProgress()
        splits = {split.digest: split for split in [*data.dev.values(), *data.test.values()]}
        if not kind.fine_tunes:
            answer = kind.answerer(self.folder, self.settings, self.device)
            return self._record(data, progress, {key: answer(splits[key]) for key in splits})

        if data.train:
            model, progress = self._finetune(trial, start)
        else:
            model, kind = self.candidate.as_trained(kind, self.settings.model_labels)
        outputs = self._predict(model.to(self.device), kind, list(splits.values()))
        if data.train:
            kind = _calibrated(kind, data, outputs)
        if keep_in:
            self.candidate.save(model, kind, keep_in)
        answers = {key: kind.decode(outputs[key], splits[key].texts) for key in splits}
        confidence = {
            key: kind.confidence(outputs[key], split.texts)
            for key, split in splits.items()
            if split.labels and None not in answers[key]
        }
        cut = {key: self.encode(kind, split).cut_share for key, split in splits.items()}
        return replace(self._record(data, progress, answers), confidence=confidence, cut=cut)

    def _finetune(self, trial: Trial, start: Path | None) -> tuple[Any, TrialProgress]:
        data = trial.data
        assert data.train and trial.lr and trial.batch_size and trial.seed is not None
        kind = kind_of(data.task)
        settings = self.settings.of_task(data.task.name)
        torch.manual_seed(trial.seed)
        model = self.candidate.for_task(kind, settings.dropout, start).to(self.device)

        def validate() -> float | None:
            outputs = self._predict(model, kind, list(data.dev.values()))
            fitted = _calibrated(kind, data, outputs)
            answers = {
                split.digest: fitted.decode(outputs[split.digest], split.texts)
                for split in data.dev.values()
            }
            return task_score(kind, _dev_metrics(data, answers))

        progress = finetune(
            model,
            kind,
            self.encode(kind, data.train),
            data.train.labels,
            settings,
            lr=trial.lr,
            batch_size=trial.batch_size,
            seed=trial.seed,
            validate=validate,
            keeps_best=bool(data.scored_test),
            title=trial.title,
        )
        return model, progress

    def encode(self, kind: Kind, split: Split) -> Encoded:
        key = (kind.name, split.digest)
        if key not in self._encoded:
            self._encoded[key] = kind.encode(split.texts, self.candidate.tokenization)
        return self._encoded[key]

    def _predict(self, model: Any, kind: Kind, splits: list[Split]) -> dict[str, np.ndarray]:
        """The model's outputs for each split, by its digest."""
        settings = self.settings.of_task(kind.task.name)
        return {one.digest: predict(model, self.encode(kind, one), settings) for one in splits}

    def _record(
        self, data: TaskData, progress: TrialProgress, answers: dict[str, Answers]
    ) -> Record:
        return Record(
            metrics=_dev_metrics(data, answers),
            progress=progress,
            seconds=0.0,
            device=device_name(self.device),
            precision=self.settings.precision,
            versions=versions(),
            dev={name: answers[split.digest] for name, split in data.dev.items()},
            test={split.digest: answers[split.digest] for split in data.test.values()},
        )


def _calibrated(kind: Kind, data: TaskData, outputs: dict[str, np.ndarray]) -> Kind:
    dev = data.dev[data.task.name]
    is_finite = np.isfinite(outputs[dev.digest]).all()
    return kind.calibrate(outputs[dev.digest], dev.labels) if is_finite else kind


def _dev_metrics(data: TaskData, answers: dict[str, Answers]) -> dict[str, Metrics]:
    kind = kind_of(data.task)
    return {
        name: kind.measure(split.labels, answers[split.digest], name)
        for name, split in data.dev.items()
    }


def versions() -> dict[str, str]:
    # torch's own string names the CUDA build, where its metadata may not.
    found = {"python": platform.python_version(), "torch": str(torch.__version__)}
    for library in LIBRARIES:
        with suppress(metadata.PackageNotFoundError):  # A checkout may never have been installed.
            found[library] = metadata.version(library)
    return found
