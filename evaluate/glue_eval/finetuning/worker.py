"""Run a trial on this process's device: load the model, fine-tune it, predict and score."""

import logging
import platform
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cache, cached_property, partial
from importlib import metadata
from pathlib import Path
from time import monotonic as clock
from typing import Any

import numpy as np
import torch

import backbones
from backbones.device import (
    choose_device,
    choose_precision,
    device_name,
    forked_rng,
    is_out_of_memory,
    trains_in_cpu_bf16,
)
from backbones.encoding import excerpts
from backbones.encoding.rows import Encoded, Windowed
from backbones.kinds import Kind, kind_of
from backbones.kinds.base import Answers
from backbones.model_folder import ModelFolder
from backbones.pooled_head import returning_features, start_from_class_means
from data_utils.labelled.splits import Split, TaskData
from data_utils.support.errors import UserError
from data_utils.support.files import digest, file_sha256
from data_utils.support.ranks import local_rank
from glue_eval.config import GlueSettings
from glue_eval.finetuning.embeddings import only_used_rows
from glue_eval.finetuning.loop import finetune, predict, predict_with_loss
from glue_eval.finetuning.models import ModelUnderTest
from glue_eval.reading.training_rows import leave_out_training_rows, record_training_rows
from glue_eval.scoring.stats import task_score
from glue_eval.scoring.tables import percent
from glue_eval.scoring.trials import BASE_WIDTH, Trial, TrialProgress, TrialRecord

log = logging.getLogger(__name__)

LIBRARIES = ("continual-pretrain", "transformers", "tokenizers", "numpy", "scipy", "scikit-learn")
MOST_UNKNOWN = 0.5  # The largest allowed fraction of unknown tokens in a task.
CLASS_MEAN_ROWS, MIN_ROWS_PER_CLASS = 1000, 10  # The sample from which class means are taken.
RETRY_SEED = 2**30  # XORed with the seed when a trial is retried.


class Worker:
    """Runs the trials of the model in `folder`."""

    def __init__(self, settings: GlueSettings, folder: Path, is_baseline: bool = False) -> None:
        self.folder = folder
        self.is_baseline = is_baseline
        self.device = choose_device(settings.device, local_rank())
        self.width = getattr(ModelFolder(folder).read_config(), "hidden_size", BASE_WIDTH)
        self.trains_in_cpu_bf16 = settings.trains and trains_in_cpu_bf16(
            settings.precision, self.device, self.width
        )
        self.scoring_precision = choose_precision(settings.precision, self.device)
        precision = "bf16" if self.trains_in_cpu_bf16 else self.scoring_precision
        self.settings = settings.model_copy(update={"precision": precision})
        self._encoded: dict[tuple[str, str], Encoded] = {}

    @cached_property
    def candidate(self) -> ModelUnderTest:
        return ModelUnderTest(self.folder, self.settings.max_seq_length)

    def keep_to_fp32(self) -> None:
        """Undo the choice of bf16 on a CPU, to go on with work that began in fp32."""
        self.settings = self.settings.model_copy(update={"precision": self.scoring_precision})

    def identity(self) -> str:
        """Hash what a trial depends on besides its inputs: our code, the libraries, the device."""
        packages = (Path(__file__).parents[1], Path(backbones.__file__).parent)
        code = [file_sha256(file) for path in packages for file in sorted(path.rglob("*.py"))]
        return digest([versions(), device_name(self.device), code])

    def check(self, data: TaskData) -> Kind:
        """Prepare a task for this model, and return its `Kind` as the model will answer it.

        Raises an error if the model cannot do the task. Rows that an earlier fine-tuning of the
        model has seen are left out of `data`'s scores, except in GLUE, which is scored in full.
        """
        kind = kind_of(data.task)
        if not kind.fine_tunes:
            return kind
        if data.task.name in self.settings.extra_tasks and not self.settings.score_seen_rows:
            leave_out_training_rows(data, self.folder)
        if not data.train:
            _, kind = self.candidate.as_trained(kind, self.settings.model_labels)
        split = data.train or data.dev[data.task.name]
        tokenizer = self.candidate.tokenization.tokenizer
        tokens = self.encode(kind, split).fields["input_ids"]
        unknown = np.count_nonzero(tokens == tokenizer.unk_token_id)
        known = np.count_nonzero(~np.isin(tokens, tokenizer.all_special_ids))
        # A baseline may not cover the script that the model was adapted to. It then learns nothing,
        # and the verdict reports that.
        if unknown > MOST_UNKNOWN * (unknown + known) and not self.is_baseline:
            raise UserError(
                f"{unknown / (unknown + known):.0%} of the tokens of {split.files[0]} are unknown "
                "to this model, so it cannot read them. Check the file's encoding, or give a model "
                "for its language, such as FacebookAI/xlm-roberta-base."
            )
        return kind

    def do(self, trial: Trial, keep_in: Path | None, start: Path | None) -> TrialRecord:
        """Run a trial from the weights in `start`, if given, and save its model in `keep_in`."""
        began = clock()
        with self._running(trial):
            record = self._do(trial, keep_in, start)
        seconds = clock() - began
        figure = percent(task_score(kind_of(trial.data.task), record.metrics))
        if trial.steps:
            figure = "diverged" if record.loss is None else f"dev loss {record.loss:.3f}"
        log.info("%s: %s in %.0f s", self._title(trial), figure, seconds)
        return replace(record, seconds=round(seconds, 1))

    def train(self, trial: Trial, keep_in: Path, resume_from: Path | None = None) -> TrialProgress:
        """Train for `trial.steps` with no validation, and save the model in `keep_in`.

        `resume_from` is a folder that an earlier call wrote, whose head is trained on too.
        """
        with self._running(trial):
            model, progress = self._finetune(trial, resume_from, keeps_head=bool(resume_from))
        self.candidate.save(model, kind_of(trial.data.task), keep_in)
        return progress

    @contextmanager
    def _running(self, trial: Trial) -> Iterator[None]:
        """Restore the random state afterwards, and explain a lack of memory."""
        try:
            with forked_rng(self.device):
                yield
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            raise UserError(
                f"{trial.title} ran out of memory. Set a small --micro-batch-size, such as 8."
            ) from None

    def _scoring_settings(self, data: TaskData) -> GlueSettings:
        settings = self.settings.of_task(data.task.name)
        return settings.model_copy(update={"precision": self.scoring_precision})

    def _title(self, trial: Trial) -> str:
        return f"Baseline, {trial.title}" if self.is_baseline else trial.title

    def _do(self, trial: Trial, keep_in: Path | None, start: Path | None) -> TrialRecord:
        data = trial.data
        kind = kind_of(data.task)
        splits = {split.digest: split for split in [*data.dev.values(), *data.test.values()]}
        if not kind.fine_tunes:
            precision, max_length = self.scoring_precision, self.settings.max_seq_length
            answer = kind.load_answerer(
                self.folder, self.device, precision, max_length, self.settings.cache_dir
            )
            return self._record(data, {key: answer(split) for key, split in splits.items()})

        settings = self._scoring_settings(data)
        outputs: dict[str, Any] = {}
        loss, progress = None, TrialProgress()
        if data.train:
            model, progress = self._finetune(trial, start)
            kind, outputs, loss = self._validate(model, data)
        else:
            model, kind = self.candidate.as_trained(kind, self.settings.model_labels)
            model.to(self.device)
        for key in splits.keys() - outputs.keys():
            outputs[key] = predict(model, self.encode(kind, splits[key]), settings)
        if keep_in:
            self.candidate.save(model, kind, keep_in)
        if keep_in and data.train:
            record_training_rows(keep_in, data, start or self.folder)
        answers = {key: kind.decode(outputs[key], split.texts) for key, split in splits.items()}
        confidence = {
            key: kind.confidence(outputs[key], split.texts)
            for key, split in splits.items()
            if split.labels and None not in answers[key]
        }
        cut = {key: self.encode(kind, split).cut_share for key, split in splits.items()}
        record = self._record(data, answers)
        return replace(record, progress=progress, confidence=confidence, cut=cut, loss=loss)

    def _finetune(
        self, trial: Trial, start: Path | None, keeps_head: bool = False
    ) -> tuple[Any, TrialProgress]:
        data = trial.data
        assert data.train and trial.lr and trial.batch_size and trial.seed is not None
        kind = kind_of(data.task)
        settings = self.settings.of_task(data.task.name)
        if trial.steps:
            settings = settings.lasting(trial.steps)
        seed = trial.seed ^ RETRY_SEED if trial.is_retry else trial.seed
        torch.manual_seed(seed)
        pooled = trial.can_pool and not start and self.candidate.folder.kind == "embedder"
        model = self.candidate.for_task(
            kind, settings.dropout, start, pooled=pooled, keeps_head=keeps_head
        ).to(self.device)
        if pooled and kind.classes:
            self._start_from_class_means(model, data)

        def validate() -> tuple[float | None, float | None]:
            fitted, outputs, loss = self._validate(model, data)
            metrics = {}
            for name, split in data.dev.items():
                answers = fitted.decode(outputs[split.scored.digest], split.scored.texts)
                metrics[name] = kind.measure(split.scored.labels, answers, name)
            return task_score(kind, metrics), loss

        train = partial(
            finetune,
            model,
            kind,
            lr=trial.lr,
            batch_size=trial.batch_size,
            seed=seed,
            validate=validate,
            title=self._title(trial),
        )
        examples = self.encode(kind, data.train)
        labels = data.train.labels
        may_warm_up = len(data.train.texts[0]) != 2 and not keeps_head
        with only_used_rows(model, examples.fields["input_ids"]):
            if isinstance(examples, Windowed) and may_warm_up and excerpts.are_needed(examples):
                short, sources = excerpts.cut(examples, kind.targets(labels), seed)
                train(short, [labels[row] for row in sources], settings.lasting(excerpts.STEPS))
            progress = train(examples, labels, settings, keeps_best=bool(data.scored_test))
        return model, progress

    def _start_from_class_means(self, model: Any, data: TaskData) -> None:
        assert data.train
        kind = kind_of(data.task)
        members = kind.targets(data.train.labels)
        if members.ndim == 1:
            members = members[:, None] == np.arange(len(kind.classes))
        order = np.random.default_rng(0).permutation(len(members))
        quota = max(CLASS_MEAN_ROWS // len(kind.classes), MIN_ROWS_PER_CLASS)
        rows = np.unique(np.concatenate([order[own > 0][:quota] for own in members[order].T]))
        examples = self.encode(kind, data.train.take(rows.tolist()))
        with returning_features(model):
            features = predict(model, examples, self._scoring_settings(data))
        start_from_class_means(model, features, members[rows])

    def _validate(
        self, model: Any, data: TaskData
    ) -> tuple[Kind, dict[str, np.ndarray], float | None]:
        """Return the `Kind` calibrated on dev, each dev set's outputs by digest, and the loss."""
        kind = kind_of(data.task)
        settings = self._scoring_settings(data)
        dev, *others = (split.scored for split in data.dev.values())
        found, loss = predict_with_loss(model, kind, self.encode(kind, dev), dev.labels, settings)
        outputs = {
            split.digest: predict(model, self.encode(kind, split), settings) for split in others
        }
        if np.isfinite(found).all():
            kind = kind.calibrate(found, dev.labels)
        return kind, outputs | {dev.digest: found}, loss

    def encode(self, kind: Kind, split: Split) -> Encoded:
        key = (kind.name, split.digest)
        if key not in self._encoded:
            self._encoded[key] = kind.encode(split.texts, self.candidate.tokenization)
        return self._encoded[key]

    def _record(self, data: TaskData, answers: dict[str, Answers]) -> TrialRecord:
        """Score the predictions, which are keyed by the digest of their set, and build a record."""
        kind = kind_of(data.task)
        metrics = {
            name: kind.measure(split.scored.labels, split.of_scored(answers[split.digest]), name)
            for name, split in data.dev.items()
        }
        return TrialRecord(
            metrics=metrics,
            progress=TrialProgress(),
            seconds=0.0,
            device=device_name(self.device),
            precision=self.settings.precision if data.train else self.scoring_precision,
            versions=versions(),
            dev={name: answers[split.digest] for name, split in data.dev.items()},
            test={split.digest: answers[split.digest] for split in data.test.values()},
        )


@cache
def versions() -> dict[str, str]:
    # torch's own string names the CUDA build, where its metadata may not.
    found = {"python": platform.python_version(), "torch": str(torch.__version__)}
    for library in LIBRARIES:
        with suppress(metadata.PackageNotFoundError):  # A checkout may never have been installed.
            found[library] = metadata.version(library)
    return found
