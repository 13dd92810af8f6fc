"""Does a trial on this process's device: loads the model, fine-tunes it, predicts and scores."""

import logging
import platform
import time
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
import torch

from backbones.device import choose_device, choose_precision
from data_utils.support.errors import UserError
from data_utils.support.ranks import local_rank
from glue_eval.config import GlueSettings
from glue_eval.finetuning.batches import Encoded
from glue_eval.finetuning.loop import finetune, predict
from glue_eval.finetuning.models import Candidate
from glue_eval.reading.data import Split, TaskData
from glue_eval.scoring.metrics import Metrics, measure, task_score
from glue_eval.scoring.results import percent
from glue_eval.scoring.trials import Predictions, Record, Trial, TrialProgress

log = logging.getLogger(__name__)

LIBRARIES = ("continual-pretrain", "torch", "transformers", "tokenizers", "numpy", "scipy", "scikit-learn")


class Worker:
    def __init__(self, settings: GlueSettings, candidate: Candidate) -> None:
        self.candidate = candidate
        self.device = choose_device(settings.device, local_rank())
        precision = choose_precision(settings.precision, self.device, scales_loss=False)
        self.settings = settings.model_copy(update={"precision": precision})
        self.encoded: dict[str, Encoded] = {}

    def do(self, trial: Trial, keep_in: Path | None, start: Path | None) -> Record:
        """The record of a trial, which starts from the weights in `start` if that is given."""
        began, data = time.monotonic(), trial.data
        try:
            # The caller's random numbers are left as they were.
            with torch.random.fork_rng([self.device] if self.device.type == "cuda" else []):
                model, progress = self._prepare(trial, start)
            dev = {name: self._predict(model, data, split) for name, split in data.dev.items()}
            test = {split.digest: self._predict(model, data, split) for split in data.test.values()}
        except torch.OutOfMemoryError:
            raise UserError(f"{trial.title} ran out of memory. Set a small --micro-batch-size, such as 8.") from None
        if keep_in:
            self.candidate.save(model, keep_in)
        metrics, seconds = _score(data, dev), time.monotonic() - began
        log.info("%s: %s in %.0f s", trial.title, percent(task_score(metrics)), seconds)
        device = torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else self.device.type
        return Record(metrics, progress, round(seconds, 1), device, self.settings.precision, versions(), dev, test)

    def _prepare(self, trial: Trial, start: Path | None) -> tuple[Any, TrialProgress]:
        data = trial.data
        if data.train is None:
            return self.candidate.as_trained().to(self.device), TrialProgress()
        assert trial.lr and trial.batch_size and trial.seed is not None
        torch.manual_seed(trial.seed)
        model = self.candidate.for_task(data.task, self.settings.dropout, start).to(self.device)

        def validate() -> float | None:
            dev = {name: self._predict(model, data, split) for name, split in data.dev.items()}
            return task_score(_score(data, dev))

        return model, finetune(
            model,
            self._encode(data.train),
            data.train.labels,
            self.settings,
            lr=trial.lr,
            batch_size=trial.batch_size,
            seed=trial.seed,
            validate=validate,
            title=trial.title,
        )

    def _predict(self, model: Any, data: TaskData, split: Split) -> Predictions:
        outputs = predict(model, self._encode(split), self.settings)
        classes = (
            data.task.classes if data.train else self.candidate.output_classes(data.task, self.settings.model_labels)
        )
        values = [classes[best] for best in outputs.argmax(axis=1)] if classes else outputs[:, 0].tolist()
        return [value if finite else None for value, finite in zip(values, np.isfinite(outputs).all(1), strict=True)]

    def _encode(self, split: Split) -> Encoded:
        if split.digest not in self.encoded:
            self.encoded[split.digest] = self.candidate.encode(split.texts)
        return self.encoded[split.digest]


def _score(data: TaskData, dev: dict[str, Predictions]) -> dict[str, Metrics]:
    scores = {}
    for name, predicted in dev.items():
        if data.task.classes:
            numbers = {None: None} | {label: number for number, label in enumerate(data.task.classes)}
            predicted = [numbers.get(label, -1) for label in predicted]
        scores[name] = measure(data.task.metrics_of(name), data.dev[name].labels, predicted)
    return scores


def versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for library in LIBRARIES:
        try:
            found[library] = metadata.version(library)
        except metadata.PackageNotFoundError:  # as when run from a checkout that was never installed
            found[library] = "unknown"
    return found
