"""The recipe of a `--labels` run: its stages, what each of them trains on, and its scores.

    labels               most of the labels, with the class names as further examples
    self-training        the previous stage's surest pseudo-labels, with those labels replayed
    all-labels           every label. The model is first scored on those that were held out
    final-self-training  more pseudo-labels, from the best teacher, with every label replayed

A stage's targets depend only on checkpoints and on the run's record, so a resume rebuilds them.
"""

import json
import logging
import math
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from sklearn.preprocessing import normalize

from backbones import sentence
from backbones.folders import TRAINING_ROWS
from backbones.kinds import kind_of
from backbones.kinds.base import Answers
from backbones.loading import MLM_HEAD, untrained_heads
from backbones.model_folder import ModelFolder
from data_utils.labelled.seen import leave_out_seen
from data_utils.labelled.splits import Split, TaskData
from data_utils.labelled.splitting import row_groups
from data_utils.prepare import prepare
from data_utils.readers.reading import ReadSettings
from data_utils.support.errors import UserError
from glue_eval.reading.training_rows import leave_out_training_rows, record_training_rows
from pretrain.planning.continuation import Past
from pretrain.planning.resolving import auto_lr
from pretrain.planning.settings import AUTO, Settings, StageSettings
from pretrain.planning.spec import StageSpec
from pretrain.serving.predictor import predictor_for
from pretrain.storage import checkpoint
from pretrain.storage.config import cached_rows
from pretrain.storage.origin import starting_model
from pretrain.storage.run_folder import RunFolder
from pretrain.tasks.classify import LABELS, Classify, head_matrix
from pretrain.tasks.distil import student_file
from pretrain.text.documents import FRAME
from pretrain.training.distributed import World
from pretrain.training.model import Model
from pretrain.training.start import Start
from pretrain.verdict.classifier import LABELS_ALONE, ClassifierRecord, Measurement
from pretrain.workflows.classifier_data import ClassifierTexts, texts_of
from pretrain.workflows.pseudo_labels import HANDICAPS, Teachers, encode, most_confident_first

log = logging.getLogger(__name__)


class Stage(NamedTuple):
    holds_out: bool  # Whether the held-out labels are kept from it.
    label_steps: int = 0  # For a stage on the labels alone.
    unlabelled_share: float = 0.0  # For a round of self-training: how much of that text it takes.


STAGES = {
    "labels": Stage(holds_out=True, label_steps=100),
    "self-training": Stage(holds_out=True, unlabelled_share=0.7),
    "all-labels": Stage(holds_out=False, label_steps=50),
    "final-self-training": Stage(holds_out=False, unlabelled_share=0.9),
}
PASSES_PER_STEP = (0.04, 0.4)  # Keeps 100 steps between 4 and 40 passes over the labels.
LABEL_REPEATS = 4  # In a round of self-training.
TEXTS_PER_STEP = 32
TOKEN_DROPOUT = 0.15  # With MLM, the masks are the noise instead.
# With up to so many labels, only the top third of an embedder trains, at a higher rate.
FEW_LABELS, FROZEN_SHARE, TOP_LR_FACTOR = 2000, 2 / 3, 4
NAMES_HANDICAP = 0.02  # The class names are dropped if they cost more accuracy than this.


class SelfTraining:
    """Plans a classifier's run, and gives each stage its targets. Every rank has one."""

    def __init__(
        self, settings: Settings, data: TaskData, folder: RunFolder, past: Past | None, world: World
    ) -> None:
        self.data, self.folder, self.world = data, folder, world
        self.kind = kind_of(data.task)
        self.dev_name = data.task.name
        record = world.on_rank_zero(lambda: ClassifierRecord.read(folder.path) if past else None)
        if past and not record:
            raise UserError(f"{folder.path} holds a run without labels. Give a new save folder.")
        start = world.rank_zero_first(lambda: Start.fetch(settings))
        path = starting_model(past.spec, settings.cache_dir) if past else start.folder
        self.start = ModelFolder(Path(str(path)))
        self.tokenizer = start.tokenizer
        leave_out_training_rows(data, self.start.path)
        leave_out_seen(replace(data, dev={}), [data.dev[self.dev_name]])  # Those rows train too.
        self.texts = world.on_every_rank(
            lambda: ClassifierTexts.read(data, settings, self.tokenizer, self.start.max_length)
        )
        data.unlabelled = None  # It may hold a million rows.
        if record and record.inputs != self.texts.digest:
            raise UserError(
                "this is a different run: the labels, the unlabelled text or its budget have "
                "changed.\nUndo that, or give a new save folder."
            )
        # The trainer's corpus is a copy of the sampled texts. Preparing it checks the vocabulary.
        reading = ReadSettings(text_key="text")
        corpus = str(cached_rows(self.texts.texts, "texts", settings.cache_dir))
        world.on_every_rank(lambda: prepare([corpus], self.tokenizer, reading, settings.cache_dir))

        width = self.start.read_config().hidden_size
        self.class_vectors = np.zeros((len(self.texts.names), width), np.float32)
        if not (past and past.checkpoint):
            record, self.class_vectors = world.on_rank_zero(lambda: self._choose(settings))
        assert record
        self.record = record
        if record.on_topic is not None:
            self.texts.unlabelled = np.array(record.on_topic, int)
        left = {  # The user's own values stand, except that MLM needs a trained head.
            name: value
            for name, value in record.automatic.items()
            if getattr(settings, name) in (AUTO, None) or value is False
        }
        settings = settings.replace(**dict(reading) | left, train_data=[corpus], split=[1.0])
        self.token_dropout = 0.0 if settings.always_mlm else TOKEN_DROPOUT
        stages = [
            StageSettings(name=name, tasks={LABELS: self._budget(stage, settings)}, rewarm=True)
            for name, stage in STAGES.items()
            if self.record.unlabelled or stage.label_steps
        ]
        self.stage_names = [str(stage.name) for stage in stages]
        self.settings = settings.with_stages(stages)

    def _choose(self, settings: Settings) -> tuple[ClassifierRecord, np.ndarray]:
        """Cross-validate the teachers on the starting model. Also return the class means."""
        texts, train = self.texts, self.texts.train
        assert self.data.train
        labels = len(train) + len(texts.held_out)
        log.info(
            f"Comparing teachers on {len(train):,} labels and {len(texts.unlabelled):,} unlabelled "
            f"texts. The other {len(texts.held_out):,} labels score the model, and then train it."
        )
        teachers, vectors = self._teachers(self.start.path, holds_out=True)
        groups = [train[rows] for rows in row_groups(self.data.train, settings.group_key)]
        uses_names, scores = False, dict.fromkeys(HANDICAPS, 0.0)
        if len(groups) > 1:
            with_names, without = (
                teachers.cross_validate(groups, names, "linear")["linear"]
                for names in (texts.names, texts.names[:0])
            )
            uses_names = with_names >= without - NAMES_HANDICAP
            always = texts.names if uses_names else texts.names[:0]
            scores = teachers.cross_validate(groups, always, "frozen", *HANDICAPS)
        teacher = max(HANDICAPS, key=lambda name: scores[name] - HANDICAPS[name])
        listing = ", ".join(f"{name} {score:.1%}" for name, score in scores.items())
        log.info(f"Cross-validation: {listing}. The teacher is {teacher}.")
        on_topic = teachers.on_topic(np.array([rows[0] for rows in groups]), texts.unlabelled)
        if on_topic is not None:
            log.info(f"Only {len(on_topic):,} unlabelled texts resemble the labelled ones")

        # A class with no training label starts from its name, even if names are not used.
        sums = vectors[0, texts.names] * (1 if uses_names else 1e-3)
        np.add.at(sums, texts.labels[train], vectors[0, train])
        is_embedder = bool(sentence.embedder_files(self.start.path))
        config = self.start.read_config()
        tunes_top = is_embedder and labels <= FEW_LABELS and settings.freeze_layers is None
        frozen = int(FROZEN_SHARE * config.num_hidden_layers) if tunes_top else 0
        step_tokens = TEXTS_PER_STEP * texts.token_count(train) / len(train) * (1 - TOKEN_DROPOUT)
        automatic = {
            "always_mlm": not is_embedder and MLM_HEAD not in untrained_heads(self.start.load()),
            "freeze_layers": frozen if is_embedder else None,
            "lr": auto_lr(config.hidden_size) * (TOP_LR_FACTOR if frozen else 1),
            "seq_length": texts.seq_length,
            "batch_size": max(math.ceil(step_tokens / texts.seq_length), self.world.size),
        }
        record = ClassifierRecord(
            inputs=texts.digest,
            automatic=automatic,
            labels=labels,
            held_out_labels=len(texts.held_out),
            unlabelled=len(texts.unlabelled if on_topic is None else on_topic),
            on_topic=None if on_topic is None else on_topic.tolist(),
            uses_names=uses_names,
            cross_validation=scores,
            teacher=teacher,
        )
        return record, normalize(sums)

    def _labelled(self, *, holds_out: bool) -> np.ndarray:
        """Return the numbers of the texts whose labels may be learnt."""
        texts = self.texts
        parts = [texts.names] * self.record.uses_names + [texts.train]
        return np.concatenate(parts if holds_out else [*parts, texts.held_out])

    def _budget(self, stage: Stage, settings: Settings) -> int:
        """Return a stage's tokens, in complete steps."""
        step_tokens = int(settings.batch_size) * int(settings.seq_length)
        labelled = self._labelled(holds_out=stage.holds_out)
        # The special tokens are never deleted.
        one_pass, unlabelled = (
            (1 - self.token_dropout) * self.texts.token_count(numbers)
            + self.token_dropout * FRAME * len(numbers)
            for numbers in (labelled, self.texts.unlabelled)
        )
        tokens = LABEL_REPEATS * one_pass + stage.unlabelled_share * unlabelled
        if stage.label_steps:
            least, most = (passes * one_pass for passes in PASSES_PER_STEP)
            tokens = stage.label_steps * min(max(step_tokens, least), most)
        return math.ceil(tokens / step_tokens) * step_tokens

    def attach(self, task: Any) -> None:
        """Give the run's `Classify` task its texts, and write the record, before training."""
        self.task: Classify = task
        task.tokens, task.class_vectors = self.texts.tokens, self.class_vectors
        task.files = self._export_files()
        self.world.on_rank_zero(lambda: self.record.write(self.folder.path))

    def before_stage(self, spec: StageSpec, model: Model) -> None:
        """Give the task a stage's rows and targets. This is also called on a resume within it."""
        self.record, order, targets = self.world.on_rank_zero(lambda: self._targets(spec.name))
        rng = np.random.default_rng([self.settings.seed, self.stage_names.index(spec.name)])
        shape = (spec.step_count * spec.batch_size, spec.seq_length)
        if STAGES[spec.name].label_steps:  # Repeat the labels until the stage is full.
            passes = math.ceil(2 * spec.tokens / self.texts.token_count(order))
            order = np.tile(rng.permutation(order), passes)
        self.task.fill_rows(order, targets, shape, self.token_dropout, rng)
        model.encoder.model.side_files |= self._export_files()

    def _targets(self, name: str) -> tuple[ClassifierRecord, np.ndarray, np.ndarray]:
        """Return the record, the texts that a stage reads in order of priority, and all targets."""
        stage, texts, record = STAGES[name], self.texts, self.record
        previous = self.stage_names[self.stage_names.index(name) - 1]
        if not stage.holds_out and not record.held_out:
            self._measure(previous)
            record.write(self.folder.path)
        order = self._labelled(holds_out=stage.holds_out)
        targets = (texts.labels[:, None] == texts.names).astype(np.float32)
        if stage.label_steps:
            return record, order, targets

        teacher, folder = record.teacher, self._checkpoint(previous).encoder
        winner = None if stage.holds_out or not record.held_out else record.held_out.winner
        if winner == LABELS_ALONE:
            teacher, folder = "frozen", self._checkpoint(self.stage_names[0]).encoder
        elif winner:
            teacher, folder = winner, self.start.path
        log.info(f"Labelling {len(texts.unlabelled):,} texts for {name}, by {winner or teacher}")
        teachers, _ = self._teachers(folder, holds_out=stage.holds_out)
        guesses = teachers.predict(order, teacher)[teacher][texts.unlabelled]
        targets[texts.unlabelled] = normalize(guesses**2, "l1")
        surest = texts.unlabelled[most_confident_first(guesses)]
        return record, np.append(np.tile(order, LABEL_REPEATS), surest), targets

    def _measure(self, stage: str) -> None:
        """Score a stage's model and the other candidates on the held-out labels."""
        dev = self.data.dev[self.dev_name].scored
        references = self._references(dev, holds_out=True)
        if stage != self.stage_names[0]:
            logits = self._logits(self.stage_names[0], dev)
            references[LABELS_ALONE] = self.kind.decode(logits, dev.texts)
        logits = self._logits(stage, dev)
        found = Measurement.of(self.data, dev, self.kind.decode(logits, dev.texts), references)
        self.record.held_out, self.record.measured_stage = found, stage
        self.record.temperature = self.kind.calibrate(logits, dev.labels).fitted["temperature"]
        scores = {stage: found.score, **found.references}
        log.info("Held out: %s", ", ".join(f"{name} {score:.1%}" for name, score in scores.items()))

    def finish(self, step: int) -> None:
        """Score the export on the task's test file, unless that is done, and write the record."""
        record = self.record
        test = self.data.scored_test.scored if self.data.scored_test else None
        if not test:
            record.test = None
        elif test.digest != record.test_digest:
            outputs = predictor_for(self.folder.model, self.settings.device).outputs(test.texts)
            references = self._references(test, holds_out=False)
            answers = self.kind.decode(outputs, test.texts)
            record.test = Measurement.of(self.data, test, answers, references)
        record.step, record.test_digest = step, test.digest if test else None
        record.notes = self.data.notes
        record.write(self.folder.path)

    def _references(self, split: Split, *, holds_out: bool) -> dict[str, Answers]:
        """Return the answers of TF-IDF and of the frozen starting model, from the same labels."""
        known = self._labelled(holds_out=holds_out)
        texts = [*(self.texts.texts[text] for text in known), *texts_of(split)]
        labels = np.pad(self.texts.labels[known], (0, len(split.texts)))
        vectors = self._encode(self.start.path, texts)
        teachers = Teachers(texts, vectors, labels, len(self.texts.names))
        found = teachers.predict(np.arange(len(known)), "frozen", "tfidf")
        return {name: self.kind.decode(found[name][len(known) :], split.texts) for name in found}

    def _teachers(self, folder: Path, *, holds_out: bool) -> tuple[Teachers, np.ndarray]:
        count = self.texts.held_out[0] if holds_out else None
        texts, labels = self.texts.texts[:count], self.texts.labels[:count]
        vectors = self._encode(folder, texts)
        return Teachers(texts, vectors, labels, len(self.texts.names)), vectors

    def _logits(self, stage: str, split: Split) -> np.ndarray:
        saved = self._checkpoint(stage)
        matrix: Any = head_matrix(saved.tensors(checkpoint.TASKS))
        return self._encode(saved.encoder, texts_of(split))[0] @ matrix.T

    def _encode(self, folder: Path, texts: list[str]) -> np.ndarray:
        tokenizer, room = self.tokenizer, self.texts.seq_length - FRAME
        tokens = tokenizer.encode_batch(texts)
        rows = [[tokenizer.cls_id, *ids[:room], tokenizer.sep_id] for ids, _ in tokens]
        return encode(folder, rows, self.world.device)

    def _checkpoint(self, stage: str) -> checkpoint.Checkpoint:
        return checkpoint.of_stage(self.folder.path, stage)

    def _export_files(self) -> dict[str, bytes]:
        """Return the files that make the encoder a classifier, except for the head's weights."""
        length, temperature = self.texts.seq_length, self.record.temperature
        own = sentence.SentenceConfig.from_files(sentence.embedder_files(self.start.path))
        files = sentence.as_embedder({}, self.class_vectors.shape[1], length, own.pooling)
        # With this similarity, the head's outputs are not normalised.
        files[sentence.GENERAL] = json.dumps({"similarity_fn_name": "dot"}).encode()
        kind = replace(self.kind, fitted={"temperature": temperature} if temperature else {})
        files |= student_file(self.start, kind.describe(length))
        assert self.data.train
        texts = [*self.data.train.texts, *self.data.dev[self.dev_name].texts]
        labelled = TaskData(self.data.task, Split([], texts, []))
        with tempfile.TemporaryDirectory() as scratch:
            record_training_rows(Path(scratch), labelled, self.start.path)
            return files | {TRAINING_ROWS: Path(scratch, TRAINING_ROWS).read_bytes()}
