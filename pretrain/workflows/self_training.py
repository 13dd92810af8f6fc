"""Gives each stage of a classifier's version its rows and targets.

They depend only on checkpoints and on the version's record, so a resumed run rebuilds them.
"""

import json
import logging
import math
import tempfile
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from sklearn.preprocessing import normalize

from backbones import sentence
from backbones.embedder import Embedder
from backbones.folders import TRAINING_ROWS
from backbones.model_folder import ModelFolder
from data_utils.labelled.splits import TaskData
from data_utils.support.console import PROGRESS
from glue_eval.reading.training_rows import record_training_rows
from pretrain.planning.settings import Settings
from pretrain.planning.spec import StageSpec
from pretrain.storage import checkpoint
from pretrain.tasks.classify import LABELS, Classify, head_matrix
from pretrain.tasks.distil import student_file
from pretrain.training.distributed import World
from pretrain.training.model import Model
from pretrain.verdict.classifier_record import ClassifierRecord, StagePlan
from pretrain.workflows.classifier_inputs import as_split
from pretrain.workflows.classifier_plan import LABEL_REPEATS, token_dropout
from pretrain.workflows.classifier_scores import VersionScoring, kind_for
from pretrain.workflows.pseudo_labels import most_confident_first

log = logging.getLogger(PROGRESS)

OFF_TOPIC_SMOOTHING = 0.5


class SelfTraining:
    """The stage hook of one version's training. Every rank has one.

    Args:
        previous: The version that this one continues, if it is not the first.
        is_untrained: Whether the version has yet to take its first step.
    """

    def __init__(
        self,
        task: Any,
        scoring: VersionScoring,
        previous: ClassifierRecord | None,
        settings: Settings,
        world: World,
        *,
        is_untrained: bool,
    ) -> None:
        self.task: Classify = task
        self.scoring, self.previous, self.settings, self.world = scoring, previous, settings, world
        self.run, self.record, self.texts = scoring.run, scoring.record, scoring.texts
        self.is_untrained = is_untrained
        start = ModelFolder(scoring.start)
        self.shape = (len(self.texts.classes), start.read_config().hidden_size)
        task.tokens, task.shape, task.files = self.texts.tokens, self.shape, self._files(start)

    def before_stage(self, spec: StageSpec, model: Model) -> None:
        """Give the task a stage's rows and targets. This is also called on a resume within it."""
        record = self.record
        number = [stage.name for stage in record.stages].index(spec.name)
        stage = record.stages[number]
        if not number and self.is_untrained:
            self._initialise(model)
        self.task.lower_layers = self.scoring.lower if stage.unlabelled_share else None

        rng = np.random.default_rng([self.settings.seed, number])
        guessed, targets = self.world.on_rank_zero(lambda: self._targets(number))
        order = rng.permutation(self._labelled(stage))
        if stage.unlabelled_share:
            order = np.append(np.tile(order, LABEL_REPEATS), guessed)
        order = np.tile(order, math.ceil(2 * spec.tokens / self.texts.lengths[order].sum()))
        shape = (spec.step_count * spec.batch_size, spec.seq_length)
        self.task.fill_rows(order, targets, shape, token_dropout(self.settings), rng)

    @torch.no_grad()
    def _initialise(self, model: Model) -> None:
        """Start each new class's vector from its mean, and the rest from the previous version.

        That is its last model which held labels out, so those rows can score this version too.
        """
        texts, folder, kept = self.texts, self.scoring.start, {}
        if self.previous:
            saved = checkpoint.of_stage(self.run, self.previous.measured_stage)
            folder = saved.encoder
            model.encoder.model.load_state_dict(ModelFolder(folder).load().state_dict())
            matrix: Any = head_matrix(saved.tensors(checkpoint.TASKS))
            kept = dict(zip(self.previous.classes, matrix, strict=True))
        known = texts.labelled(names=True, holds_out=True)
        vectors = texts.encode(folder, known)[0]
        # A class with no training label starts from its name, even if names are not used.
        vectors[texts.names] *= 1 if self.record.uses_names else 1e-3
        sums = np.zeros(self.shape, np.float32)
        np.add.at(sums, texts.labels[known], vectors)
        initial = [kept.get(name, mean) for name, mean in zip(texts.classes, sums, strict=True)]
        head: Any = model.parts[LABELS].head
        head.class_vectors.copy_(torch.from_numpy(normalize(np.array(initial))))

    def _labelled(self, stage: StagePlan) -> np.ndarray:
        return self.texts.labelled(names=self.record.uses_names, holds_out=stage.holds_out)

    def _targets(self, number: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the unlabelled texts that a stage reads, surest first, and all texts' targets."""
        record, texts, stage = self.record, self.texts, self.record.stages[number]
        if not stage.holds_out and not record.held_out:
            record.held_out = self.scoring.held_out()
            record.write(self.run)
        targets = (texts.labels[:, None] == texts.names).astype(np.float32)
        if not stage.unlabelled_share:
            return texts.unlabelled[:0], targets

        # A candidate that has beaten self-training on the held-out rows becomes its teacher.
        winner = record.held_out.winner if record.held_out else None
        if winner == "frozen":
            views = texts.encode(self.scoring.start, texts.trainable)
        elif number == 1 or winner:
            views = self._first_views
        else:
            # The first stage's vectors keep a round from merely confirming the one before.
            latest = self._encoder(record.stages[number - 1].name)
            views = [
                texts.encode(latest, texts.trainable, self.scoring.lower)[0],
                *self._first_views,
            ]
        teachers, pool = texts.teachers(texts.trainable, views), texts.unlabelled
        if number == 1:
            record.off_topic = teachers.off_topic(texts.train, texts.held_out, pool).tolist()
            record.write(self.run)

        methods = [teachers.neighbours, *[teachers.tfidf] * record.uses_tfidf]
        if winner:
            methods = [teachers.tfidf if winner == "tfidf" else teachers.frozen]
        guesses = np.mean([method(self._labelled(stage)) for method in methods], axis=0)
        targets[pool] = normalize(guesses**2, "l1")[pool]
        # Leaving these texts out costs accuracy. Smoothing their targets keeps the model unsure.
        targets[record.off_topic] += OFF_TOPIC_SMOOTHING * (
            1 / len(texts.names) - targets[record.off_topic]
        )
        surest = pool[most_confident_first(targets[pool])]
        return surest[: math.ceil(stage.unlabelled_share * len(pool))], targets

    @cached_property
    def _first_views(self) -> list[np.ndarray]:
        """The texts' vectors after the first stage, and those of any `teacher`."""
        texts = self.texts
        first = self._encoder(self.record.stages[0].name)
        views = texts.encode(first, texts.trainable, self.scoring.lower)
        if self.record.teacher:
            log.info(f"Encoding them with {self.record.teacher}")
            folder = ModelFolder.open(self.record.teacher, self.settings.cache_dir).path
            embedder = Embedder(folder, texts.device, texts.precision)
            views.append(normalize(embedder.encode(texts.texts[: len(texts.trainable)])))
        return views

    def _encoder(self, stage: str) -> Path:
        return checkpoint.of_stage(self.run, stage).encoder

    def _files(self, start: ModelFolder) -> dict[str, bytes]:
        """Return the files that make the encoder a classifier, except for the head's weights."""
        length = int(self.settings.seq_length)
        own = sentence.SentenceConfig.from_files(sentence.embedder_files(start.path))
        files = sentence.as_embedder({}, self.shape[1], length, own.pooling)
        # With this similarity, the head's outputs are not normalised.
        files[sentence.GENERAL] = json.dumps({"similarity_fn_name": "dot"}).encode()
        files |= student_file(start, kind_for(self.record).describe(length) | {"fitted": {}})
        rows = [row for row in self.texts.rows if row.role in ("train", "held_out")]
        labelled = TaskData(self.scoring.data.task, as_split(rows, self.settings))
        with tempfile.TemporaryDirectory() as scratch:
            record_training_rows(Path(scratch), labelled, start.path)
            return files | {TRAINING_ROWS: Path(scratch, TRAINING_ROWS).read_bytes()}
