"""A run with `--labels` on any task but single texts with one class each.

    labels         fine-tuning on the labels that are not held out
    self-training  for tagging only: one pass over pseudo-labelled text, with those labels replayed
    all-labels     every label, at a lower rate. The model before it is scored on the held-out ones

The stages use the harness's loop. Their lengths and rates are fixed in advance, so the held-out
rows choose no setting. Each is saved when it ends, and a resumed run skips those that are saved.
"""

import logging
import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from backbones.folders import TASK_FILE, files_in, write_files
from backbones.kinds import Kind, kind_of
from backbones.kinds.base import Answers
from backbones.model_folder import ModelFolder
from data_utils.labelled.seen import leave_out_seen
from data_utils.labelled.splits import Split, TaskData, Texts
from data_utils.readers.table import NO_LABEL
from data_utils.support import files, ownership
from data_utils.support.console import PROGRESS
from data_utils.support.errors import UserError
from data_utils.support.ranks import rank
from glue_eval.reading.data import load_data
from glue_eval.reading.training_rows import record_training_rows
from glue_eval.scoring.cards import write_card
from glue_eval.scoring.trials import Trial
from pretrain.planning.loading import to_yaml
from pretrain.planning.resolving import auto_lr
from pretrain.planning.settings import AUTO, Settings
from pretrain.storage.run_folder import CONFIG, RESOLVED_CONFIG, RunFolder
from pretrain.verdict.classifier import task_verdict
from pretrain.verdict.measurement import LABELS_ALONE, Measurement
from pretrain.workflows.classifier_inputs import harness_settings

log = logging.getLogger(PROGRESS)

STAGES_FOLDER, RECORD, FORMAT_VERSION = "fine-tuning", "inputs.json", 1
LABELS, SELF_TRAINING, ALL_LABELS = "labels", "self-training", "all-labels"
SPLIT = [80, 20, 0]  # Of a task with no dev file: what trains from the start, and what is held out.
FEW_LABELS = 2000  # With more, batches are twice as large, and there is no self-training.
BATCH_SIZE = 16
# The passes over the labels are this over the root of their number, within the two bounds.
PASSES_FACTOR, MIN_PASSES, MAX_PASSES = 250, 3, 20
MIN_STEPS = 100
LAST_STAGE_STEPS, LAST_STAGE_LR = 1 / 3, 0.5  # As fractions of a first stage's.
MIN_UNLABELLED, LABEL_REPEATS = 50, 4
FOLDS = 5
NOT_APPLIED = ("glue", "time_limit", "freeze_layers", "keep_layers")
TRAINING_SETTINGS = {"precision", "micro_batch_size", "warmup", "weight_decay", "clip_grad"}


def fine_tune(settings: Settings, folder: RunFolder) -> Path:
    """Train, or resume, a model for `settings.labels` from `settings.init`. Return its folder."""
    for name in NOT_APPLIED:
        if getattr(settings, name):
            raise UserError(f"{name} does not apply to this kind of task. Leave it out.")
    if rank():  # One process does all the work.
        return folder.model
    if folder.path.is_file():
        raise UserError(f"save is {folder.path}, which is a file. Give a folder.")
    run = FineTunedTask(settings, folder)
    with files.locked(folder.path / "run", busy=f"another run is using {folder.path} right now."):
        run.claim_folder()
        run.train_and_judge()
    return folder.model


class FineTunedTask:
    """Reads and checks a run's inputs when it is made, and then trains and judges its model."""

    def __init__(self, settings: Settings, folder: RunFolder) -> None:
        self.settings, self.folder = settings, folder
        self.stages = folder.path / STAGES_FOLDER
        given = settings.model_dump(include=TRAINING_SETTINGS, exclude_defaults=True)
        self.harness = harness_settings(
            settings, split=SPLIT, max_seq_length=settings.seq_length, **given
        )
        [self.data] = load_data(self.harness).values()
        data = self.data
        if data.scores_training_rows:
            raise UserError("the task's dev or test file is its training file. Give only that one.")
        assert data.train
        self.kind, self.train, self.held_out = kind_of(data.task), data.train, data.dev[self.name]
        leave_out_seen(replace(data, dev={}), [self.held_out])  # Those rows train too, in the end.
        self.start = ModelFolder.open(str(settings.init), settings.cache_dir)

        from glue_eval.finetuning.worker import Worker  # It imports torch.
        from pretrain.workflows.pseudo_tags import unlabelled_sentences

        self.worker = Worker(self.harness, self.start.path)
        self.worker.check(data)
        has_few_labels = data.train_rows <= FEW_LABELS
        self.lr = auto_lr(self.worker.width) if settings.lr == AUTO else float(settings.lr)
        self.batch_size = BATCH_SIZE if has_few_labels else 2 * BATCH_SIZE
        if settings.batch_size != AUTO:
            self.batch_size = int(settings.batch_size)
        self.unlabelled: Texts = []
        if self.kind.takes_words and has_few_labels:
            found = unlabelled_sentences(data, settings, self.worker.candidate.tokenization)
            self.unlabelled = found if len(found) >= MIN_UNLABELLED else []

    @property
    def name(self) -> str:
        return self.data.task.name

    def claim_folder(self) -> None:
        """Record what the weights depend on. Refuse a folder that holds anything else."""
        folder, file = self.folder, self.stages / RECORD
        inputs = {
            "labels": files.digest([self.kind.labels, self.train.digest, self.held_out.digest]),
            "the unlabelled text": files.digest(self.unlabelled),
            "init": self.start.digest,
            "lr": self.lr,
            "batch_size": self.batch_size,
            **self.settings.model_dump(
                include={"seed", "seq_length", *TRAINING_SETTINGS} - {"micro_batch_size"}
            ),
        }
        record: dict[str, Any] = {"inputs": inputs, "cpu_bf16": self.worker.trains_in_cpu_bf16}
        if not file.is_file():
            if folder.has_started:
                raise UserError(f"{folder.path} holds another run. Give a new save folder.")
            folder.find_past(None)  # It refuses a folder that holds a model or a verdict.
        elif (self.stages / LABELS).exists():
            record = files.read_versioned(file, FORMAT_VERSION)
        if changed := [name for name in inputs if inputs[name] != record["inputs"][name]]:
            raise UserError(
                f"this is a different run: {', '.join(changed)} changed.\n"
                "Undo that, or give a new save folder."
            )
        if not record["cpu_bf16"]:
            self.worker.keep_to_fp32()
        ownership.require_ours(folder.model, folder.verdict, folder.report)
        ownership.write_json(file, record | {"format_version": FORMAT_VERSION})
        config = to_yaml(self.settings, {})
        ownership.write_text(folder.path / CONFIG, config, if_edited=RESOLVED_CONFIG)

    def train_and_judge(self) -> None:
        """Run the stages that are not yet saved, and write the model and its verdict."""
        from glue_eval.finetuning.frozen import FrozenReference
        from pretrain.verdict.report import write_report

        train, held_out = self.train, self.held_out.scored
        frozen = FrozenReference(self.data, self.start.path, self.worker.device)
        self._run_stage(LABELS, train, self.label_steps(train))

        def measure(
            split: Split, answers: Answers, refit_on: Split | None = None, **others: Answers
        ) -> Measurement:
            methods = self.kind.references(self.data, refit_on)
            references = {name: method(split, answers) for name, method in methods.items()}
            references["frozen"] = frozen.answer(split, refit_on)
            return Measurement.of(self.data, split, answers, references | others)

        stage, (kind, answers), others = LABELS, self._answer_held_out(LABELS), {}
        if self.unlabelled:
            self._self_train()
            second = self._answer_held_out(SELF_TRAINING)
            if not Measurement.of(self.data, held_out, second[1], {LABELS_ALONE: answers}).winner:
                stage, others, (kind, answers) = SELF_TRAINING, {LABELS_ALONE: answers}, second

        everything = joined(train, self.held_out)
        steps = math.ceil(LAST_STAGE_STEPS * self.label_steps(everything))
        self._run_stage(ALL_LABELS, everything, steps, after=stage, lr=LAST_STAGE_LR * self.lr)

        notes = [f"It trained on all {len(everything.texts):,} labelled rows."]
        if self.data.scored_test:
            test = self.data.scored_test.scored
            answers = kind.decode(self._predict(ALL_LABELS, test.texts)[1], test.texts)
            found, scored, rows = measure(test, answers, everything), "model", "test rows"
        else:
            found = measure(held_out, answers, None, **others)
            found = found.for_successor(len(everything.texts), len(self.held_out.texts))
            scored, rows = stage, "held-out rows"
            notes[0] += (
                f" The score is that of the stage '{stage}', which had not yet seen "
                f"{len(self.held_out.texts):,} of them. The final model has no score of its own."
            )
        # These rows are not skipped, and the held-out ones train too, whatever the reader says.
        outdated = (f"{train.files[0].name} {NO_LABEL}", " is split into ")
        notes += [note for note in self.data.notes if not any(part in note for part in outdated)]
        verdict = task_verdict(found, 0, scored, rows, notes, kind.fitted)
        verdict.notes += self._note_on_unlabelled(stage)
        self._export(everything, kind, verdict.to_markdown())
        ownership.write_json(self.folder.verdict, verdict.model_dump(mode="json"))
        write_report([self.folder.path])

    def label_steps(self, split: Split) -> int:
        rows = len(split.texts)
        passes = min(max(PASSES_FACTOR / math.sqrt(rows), MIN_PASSES), MAX_PASSES)
        return max(math.ceil(passes * rows / self.batch_size), MIN_STEPS)

    def _run_stage(
        self, stage: str, split: Split, steps: int, after: str = "", lr: float | None = None
    ) -> None:
        """Train from the starting model or from the stage `after`, unless that is done."""
        data = TaskData(self.data.task, split)
        trial = Trial(data, lr or self.lr, self.batch_size, self.settings.seed, steps=steps)

        def train(draft: Path) -> None:
            log.info(f"Stage {stage}: {steps:,} steps on {len(split.texts):,} rows")
            progress = self.worker.train(trial, draft, self.stages / after if after else None)
            if progress.stopped_by:
                raise UserError(
                    f"training diverged at step {progress.steps + 1} of the stage {stage}. Give a "
                    f"lower rate, such as --lr {self.lr / 3:.0e}, and a new save folder."
                )

        files.build_once(self.stages / stage, train)

    def _self_train(self) -> None:
        from pretrain.workflows.pseudo_tags import pseudo_tags

        if (self.stages / SELF_TRAINING).exists():
            return
        log.info(f"Tagging {len(self.unlabelled):,} unlabelled sentences")
        _, logits = self._predict(LABELS, self.unlabelled)
        tags = pseudo_tags(self.kind, self.train, self.unlabelled, logits)
        split = joined(Split([], list(self.unlabelled), tags), *[self.train] * LABEL_REPEATS)
        self._run_stage(SELF_TRAINING, split, math.ceil(len(split.texts) / self.batch_size), LABELS)

    def _predict(self, stage: str, texts: Texts) -> tuple[Kind, np.ndarray]:
        """Return the task as a stage's saved model answers it, and that model's outputs."""
        from pretrain.serving.predictor import predictor_for

        predictor: Any = predictor_for(self.stages / stage, self.settings.device)
        return predictor.kind, predictor.outputs(texts)

    def _answer_held_out(self, stage: str) -> tuple[Kind, Answers]:
        """Return the task as calibrated on the held-out rows, and a stage's answers to those.

        Calibration may choose thresholds, so each row is decoded with those of the other folds.
        """
        rows = self.held_out.scored
        kind, outputs = self._predict(stage, rows.texts)
        answers = kind.decode(outputs, rows.texts)
        folds = np.arange(len(answers)) % FOLDS
        for fold in np.unique(folds) if not kind.takes_words and len(answers) > 1 else ():
            others = np.flatnonzero(folds != fold)
            fitted = kind.calibrate(outputs[others], [rows.labels[row] for row in others])
            answers[fold::FOLDS] = fitted.decode(outputs[fold::FOLDS], rows.texts[fold::FOLDS])
        return kind.calibrate(outputs, rows.labels), answers

    def _note_on_unlabelled(self, stage: str) -> list[str]:
        if stage == SELF_TRAINING:
            return [f"It was self-trained on {len(self.unlabelled):,} unlabelled sentences."]
        if not (self.data.unlabelled or self.settings.train_data):
            return []
        reason = "self-training has shown no gain for this kind of task"
        if self.unlabelled:
            reason = "self-training lowered the score on the held-out rows"
        elif self.kind.takes_words:
            reason = (
                f"self-training needs {MIN_UNLABELLED} or more new sentences within "
                f"unlabelled_tokens, and at most {FEW_LABELS:,} labelled ones to start from"
            )
        return [f"The unlabelled text was not used: {reason}."]

    def _export(self, labelled: Split, calibrated: Kind, verdict: str) -> None:
        last = self.stages / ALL_LABELS
        task = files.read_versioned(last / TASK_FILE, FORMAT_VERSION)
        task["fitted"] = dict(calibrated.fitted)
        with ownership.writing_folder(self.folder.model, last="config.json") as draft:
            write_files(draft, files_in(last, last))
            files.write_json(draft / TASK_FILE, task)
            record_training_rows(draft, TaskData(self.data.task, labelled), self.start.path)
        write_card(self.folder.model, task, verdict)


def joined(*splits: Split) -> Split:
    texts = [texts for split in splits for texts in split.texts]
    return Split([], texts, [label for split in splits for label in split.labels])
