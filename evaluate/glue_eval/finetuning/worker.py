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
from glue_eval.finetuning.words import piece_labels
from glue_eval.reading.entities import JOINER
from glue_eval.reading.splits import Split, TaskData
from glue_eval.scoring.metrics import Metrics, score_set, task_score
from glue_eval.scoring.tables import percent
from glue_eval.scoring.trials import Predictions, Record, Trial, TrialProgress

log = logging.getLogger(__name__)

LIBRARIES = (
    "continual-pretrain",
    "torch",
    "transformers",
    "tokenizers",
    "numpy",
    "scipy",
    "scikit-learn",
)


class Worker:
    def __init__(self, settings: GlueSettings, candidate: Candidate, prefix: str = "") -> None:
        self.candidate, self.prefix = candidate, prefix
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
                model, progress, dev = self._prepare(trial, start)
            dev = dev or self._predict_dev(model, data)
            test = {split.digest: self._predict(model, data, split) for split in data.test.values()}
        except torch.OutOfMemoryError:
            raise UserError(
                f"{trial.title} ran out of memory. Set a small --micro-batch-size, such as 8."
            ) from None
        if keep_in:
            self.candidate.save(model, keep_in)
        metrics, seconds = _score(data, dev), time.monotonic() - began
        log.info(
            "%s%s: %s in %.0f s", self.prefix, trial.title, percent(task_score(metrics)), seconds
        )
        device = (
            torch.cuda.get_device_name(self.device)
            if self.device.type == "cuda"
            else self.device.type
        )
        return Record(
            metrics,
            progress,
            round(seconds, 1),
            device,
            self.settings.precision,
            versions(),
            dev,
            test,
        )

    def _prepare(
        self, trial: Trial, start: Path | None
    ) -> tuple[Any, TrialProgress, dict[str, Predictions] | None]:
        """The model, how it came about, and its answers to the dev sets if a validation has given them."""
        data, task = trial.data, trial.data.task
        if data.train is None:
            return self.candidate.as_trained(task).to(self.device), TrialProgress(), None
        assert trial.lr and trial.batch_size and trial.seed is not None
        settings = self.settings.of_task(task.name)
        torch.manual_seed(trial.seed)
        model = self.candidate.for_task(task, settings.dropout, start).to(self.device)
        answers = []

        def validate() -> float | None:
            answers.append(self._predict_dev(model, data))
            return task_score(_score(data, answers[-1]))

        progress = finetune(
            model,
            self._encode(data, data.train),
            piece_labels(data.train.labels, task.classes or [])
            if task.is_tagging
            else data.train.labels,
            settings,
            lr=trial.lr,
            batch_size=trial.batch_size,
            seed=trial.seed,
            validate=validate,
            keeps_best=bool(data.scored_test),
            title=trial.title,
        )
        by_step = dict(zip([one["step"] for one in progress.validations], answers, strict=True))
        return model, progress, by_step.get(progress.kept_step)

    def _predict_dev(self, model: Any, data: TaskData) -> dict[str, Predictions]:
        return {name: self._predict(model, data, split) for name, split in data.dev.items()}

    def _predict(self, model: Any, data: TaskData, split: Split) -> Predictions:
        task = data.task
        outputs = predict(model, self._encode(data, split), self.settings.of_task(task.name))
        classes = (
            task.classes
            if data.train
            else self.candidate.output_classes(task, self.settings.model_labels)
        )
        values = (
            np.array(classes, object)[outputs.argmax(axis=1)]
            if classes
            else outputs[:, 0].astype(object)
        )
        values[~np.isfinite(outputs).all(1)] = None
        if not task.is_tagging:
            return values.tolist()
        sentences = map(list, np.split(values, np.cumsum(list(map(len, split.texts)))[:-1]))
        return [None if None in tags else JOINER.join(tags) for tags in sentences]

    def _encode(self, data: TaskData, split: Split) -> Encoded:
        if split.digest not in self.encoded:
            self.encoded[split.digest] = (
                self.candidate.encode_words(split.texts, as_trained=not data.train)
                if data.task.is_tagging
                else self.candidate.encode(split.texts)
            )
        return self.encoded[split.digest]


def _score(data: TaskData, dev: dict[str, Predictions]) -> dict[str, Metrics]:
    return {
        name: score_set(data.task, name, data.dev[name].labels, predicted)
        for name, predicted in dev.items()
    }


def versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for library in LIBRARIES:
        try:
            found[library] = metadata.version(library)
        except (
            metadata.PackageNotFoundError
        ):  # as when run from a checkout that was never installed
            found[library] = "unknown"
    return found | {
        "torch": str(torch.__version__)
    }  # which names the CUDA build, where the metadata may not
