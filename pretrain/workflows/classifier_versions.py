"""Trains one version of a classifier, as further stages of its run, and ships it if it is good."""

import logging
from dataclasses import dataclass
from pathlib import Path

from backbones.device import choose_precision
from backbones.model_folder import ModelFolder
from data_utils.prepare import prepare
from data_utils.readers.reading import ReadSettings
from data_utils.support.console import PROGRESS
from pretrain.planning.continuation import Past
from pretrain.planning.plan import format_stages
from pretrain.planning.settings import Settings, StageSettings
from pretrain.storage import checkpoint
from pretrain.storage.classifier_rows import StoredRow, read_rows, store_rows
from pretrain.storage.config import cached_rows
from pretrain.storage.origin import starting_model
from pretrain.storage.run_folder import RunFolder
from pretrain.tasks.classify import LABELS
from pretrain.training.distributed import World
from pretrain.training.late_scores import Listener
from pretrain.training.run import run_training
from pretrain.training.setup import set_up
from pretrain.training.start import Start
from pretrain.training.stopping import Stopper
from pretrain.verdict.classifier_record import ClassifierRecord
from pretrain.verdict.outcome import publish
from pretrain.workflows import classifier_plan as plan
from pretrain.workflows.classifier_data import ClassifierTexts
from pretrain.workflows.classifier_inputs import (
    GivenRows,
    as_task,
    join_labels,
    join_unlabelled,
    label_changes,
)
from pretrain.workflows.classifier_scores import VersionScoring
from pretrain.workflows.exports import export_final
from pretrain.workflows.self_training import SelfTraining

log = logging.getLogger(__name__)

CORPUS_TEXTS = 1000  # The trainer needs a corpus, though the stages take their texts from the task.

Version = tuple[ClassifierRecord, list[StoredRow]]


@dataclass
class ClassifierRun:
    """A classifier's run, with the settings of its first command. Every rank has one."""

    settings: Settings
    folder: RunFolder
    past: Past | None
    world: World

    def __post_init__(self) -> None:
        settings, past, run = self.settings, self.past, self.folder.path
        self.versions = self.world.on_rank_zero(
            lambda: ClassifierRecord.read_all(run) if past else []
        )
        self.previous = self.world.on_rank_zero(
            lambda: ClassifierRecord.current(run) if past else None
        )
        start = self.world.rank_zero_first(lambda: Start.fetch(settings))
        path = starting_model(past.spec, settings.cache_dir) if past else start.folder
        self.start, self.tokenizer = ModelFolder(Path(str(path))), start.tokenizer

    def plan_version(self, given: GivenRows, name: str | None, source: str) -> Version | None:
        """Join the given rows to the current version's. Return None if none of them is new."""
        previous, settings = self.previous, self.settings
        name = plan.version_name(name, source, self.versions)
        earlier = read_rows(self.folder.path, previous.name) if previous else []
        labelled = join_labels(given, earlier, settings, self.start.path)
        automatic = previous.automatic if previous else {}
        settings = plan.with_automatic(settings, automatic)
        length = plan.row_length(
            labelled, self.tokenizer, settings.seq_length, self.start.max_length
        )
        settings = settings.replace(seq_length=length)
        rows = labelled + join_unlabelled(given, earlier, labelled, self.tokenizer, settings)
        if {row[:2] for row in rows if row.role != "test"} <= {row[:2] for row in earlier}:
            return None

        texts = self._texts(rows, length)
        labels = len(texts.train) + len(texts.held_out)
        unlabelled = len(texts.unlabelled) if len(texts.unlabelled) >= plan.MIN_UNLABELLED else 0
        logging.getLogger(PROGRESS).info(
            f"Learning from {labels:,} labels and {unlabelled:,} unlabelled texts. "
            f"{len(texts.held_out):,} labels are held out for scoring; the final model uses all."
        )
        if not automatic:
            automatic = plan.automatic_settings(texts, self.start, length, self.world.size)
            settings = plan.with_automatic(settings, automatic)
        record = ClassifierRecord(
            name=name,
            inputs=given.digest,
            labels_file=previous.labels_file if previous and not given.labelled else source,
            text_key=previous.text_key if previous else given.text_key,
            label_key=previous.label_key if previous else given.label_key,
            classes=texts.classes,
            labels=labels,
            held_out_labels=len(texts.held_out),
            unlabelled=unlabelled,
            notes=given.notes,
            automatic=automatic,
            frozen_layers=plan.frozen_in_self_training(self.start, settings),
            teacher=settings.teacher,
            stages=[],
            **plan.choose_teachers(texts, self.start.path, settings),
        )
        new_share = sum(map(len, label_changes(rows, earlier))) / labels if previous else None
        record.stages = plan.plan_stages(record, texts, settings, new_share)
        return record, rows

    def train(self, new: Version | None, stopper: Stopper, on_log: Listener | None) -> None:
        """Train a `new` version, or else resume the latest, and bring the export up to date."""
        world, folder, past = self.world, self.folder, self.past
        versions = [*self.versions, new[0]] if new else self.versions
        record = versions[-1]
        rows = new[1] if new else world.on_rank_zero(lambda: read_rows(folder.path, record.name))
        first = rows
        if versions[1:]:
            first = world.on_rank_zero(lambda: read_rows(folder.path, versions[0].name))
        settings = self._trainer_settings(versions, first)
        run = set_up(settings, past, world)
        if record.teacher:  # A wrong name should be reported before any training.
            world.rank_zero_first(lambda: ModelFolder.open(str(record.teacher), settings.cache_dir))
        if new:
            world.on_rank_zero(lambda: store_rows(folder.path, record.name, rows))
            world.on_rank_zero(lambda: record.write(folder.path))

        texts = self._texts(rows, int(settings.seq_length))
        scoring = VersionScoring(
            folder.path, self.start.path, record, texts, as_task(rows, settings)
        )
        earlier_steps = versions[-2].step if versions[1:] else 0
        is_untrained = not past or past.step == earlier_steps
        recipe = SelfTraining(
            run.plan.tasks[LABELS],
            scoring,
            self.previous,
            settings,
            world,
            is_untrained=is_untrained,
        )
        log.info("%s", format_stages(run.spec.stages))
        run_training(run, past, folder, world, stopper, on_log, recipe.before_stage, self.settings)

        def finish() -> None:
            if not record.step:
                scoring.finish(self.previous)
                record.step = run.plan.steps
                record.write(folder.path)
            export_final(folder)
            publish(folder.path)
            checkpoint.drop_old_optimizers(folder.checkpoints, keep=1)

        world.on_rank_zero(finish)

    def _trainer_settings(
        self, versions: list[ClassifierRecord], first: list[StoredRow]
    ) -> Settings:
        """Return the settings of the trainer, with the stages of all versions."""
        settings = plan.with_automatic(self.settings, versions[0].automatic)
        # Preparing the corpus also checks that the tokenizer can read the texts.
        reading = ReadSettings(text_key="text")
        sample = [row.text for row in first if row.role == "train"][:CORPUS_TEXTS]
        corpus = str(cached_rows(sample, "texts", settings.cache_dir))
        self.world.on_every_rank(
            lambda: prepare([corpus], self.tokenizer, reading, settings.cache_dir)
        )
        stages = [
            StageSettings(name=stage.name, tasks={LABELS: stage.tokens}, lr=stage.lr, rewarm=True)
            for version in versions
            for stage in version.stages
        ]
        settings = settings.replace(**dict(reading), train_data=[corpus], split=[1.0], teacher=None)
        return settings.with_stages(stages)

    def _texts(self, rows: list[StoredRow], seq_length: int) -> ClassifierTexts:
        device = self.world.device
        precision = choose_precision(self.settings.precision, device)
        return ClassifierTexts(rows, self.tokenizer, seq_length, device, precision)
