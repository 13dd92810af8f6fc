"""Runs the fine-tuning harness on a run's model, as set by its `glue` block or `score_on`."""

import logging
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from backbones.kinds import kind_of
from backbones.model_folder import ModelFolder
from data_utils.labelled.seen import are_copies, leave_out_pretrained
from data_utils.labelled.splits import TaskData, Texts
from data_utils.passages import found_in, scored_passages
from data_utils.readers.demo_task import write_demo_task
from data_utils.store import Store
from data_utils.support.errors import UserError
from data_utils.support.files import build_once, cache_root
from data_utils.support.ranks import rank
from data_utils.tokenizing.tokenizer import load_tokenizer
from glue_eval import harness
from glue_eval.config import GlueSettings, load_settings
from glue_eval.scoring.choosing import scored_sets
from pretrain.batching.corpora import recorded_store
from pretrain.planning.settings import FineTuningSettings, LabelReading, Settings
from pretrain.serving.finding import reuse_training_split
from pretrain.storage import checkpoint
from pretrain.storage.checkpoint import Checkpoint
from pretrain.storage.exporting import (
    export_checkpoint,
    exported_step,
    is_export_of,
    read_choice,
)
from pretrain.storage.metrics import START
from pretrain.storage.origin import starting_model
from pretrain.storage.run_folder import RunFolder
from pretrain.tasks.base import Task
from pretrain.training.vocabulary import has_tokenizer
from pretrain.verdict.runs import RunView
from pretrain.workflows.exports import export_with_card

log = logging.getLogger(__name__)

# The run's settings that the harness inherits.
SHARED_SETTINGS = {
    "cache_dir",
    "device",
    "encoding",
    "skip_bad_records",
    *LabelReading.model_fields,
}


def harness_settings(settings: Settings) -> GlueSettings | None:
    """Return the harness's settings for a run, or None if it has no `glue` or `score_on`."""
    if settings.glue is None and not settings.score_on:
        return None
    block = settings.glue or FineTuningSettings()
    values = block.model_dump(include=set(GlueSettings.model_fields), exclude_unset=True)
    defaults = settings.model_dump(include=SHARED_SETTINGS, exclude_defaults=True)
    if settings.score_on:
        if block.extra_tasks:
            raise UserError("score_on and glue's extra_tasks both name your tasks. Give only one.")
        defaults |= {"tasks": [], "baseline": START, "keep_models": block.max_epochs != 0}
        values["extra_tasks"] = settings.score_on
    elif block.demo_task:
        train, dev = write_demo_task(cache_root(settings.cache_dir))
        task = {"train": train, "dev": dev}
        defaults |= {"tasks": [], "extra_tasks": {"reference-or-docstring": task}}
    try:
        glue = load_settings(block.config, **defaults | values)
        return reuse_training_split(Path(settings.teacher), glue) if settings.teacher else glue
    except UserError as error:
        raise UserError(f"glue: {error}") from None


class FineTuning:
    """A run's fine-tuning tasks. It keeps their scored rows out of pretraining, and scores them."""

    def __init__(self, glue: GlueSettings, settings: Settings, folder: RunFolder) -> None:
        """Read the tasks, so that any mistake is refused before pretraining."""
        self.glue = glue
        self.options = settings.glue or FineTuningSettings()
        self.settings = settings
        self.folder = folder
        baseline = None if self.glue.baseline == START else self.glue.baseline
        # The final model does not exist yet, so the tasks are checked against the start.
        is_like_start = not (settings.load or settings.tokenizer or settings.transfer_vocabulary)
        stand_in = settings.init if is_like_start and not folder.has_started else None
        changes = {"model": stand_in, "baseline": baseline, "save": str(folder.glue)}
        self.tasks = harness.check(self.glue.model_copy(update=changes))

    @classmethod
    def from_settings(cls, settings: Settings, folder: RunFolder) -> "FineTuning | None":
        glue = harness_settings(settings)
        return cls(glue, settings, folder) if glue else None

    def find_eval_passages(self, store: Store) -> np.ndarray:
        """Return the token ranges of the passages that hold the user's dev and test rows."""
        texts: list[str] = []
        for name in self.glue.extra_tasks:
            data = self.tasks[name]
            # A search task has no training rows, and its documents are meant to be in the corpus.
            if data.train and not data.scores_training_rows:
                splits = [*data.dev.values(), *data.test.values()]
                rows = [row for split in splits if split.labels for row in _passages(split.texts)]
                texts += [text for row in rows for text in row]
        ranges = scored_passages(store, texts, self.settings.cache_dir)
        count = len(ranges)
        if count:
            log.info(f"{count:,} passage(s) of the corpus hold rows to be scored, and are left out")
        return ranges

    def refuse_trained_rows(self, trained: Mapping[str, Task]) -> None:
        """Refuse a pretraining task whose own file holds rows that are to be scored."""
        names = [] if self.glue.score_seen_rows else self.glue.extra_tasks
        scored = [part.split for name in names for part in scored_sets(self.tasks[name])]
        for name, task in trained.items():
            texts = task.training_texts() if scored else []
            for split in scored if texts else []:
                count = sum(are_copies(split.texts, texts))
                if count:
                    raise UserError(
                        f"the task {name} trains on {count:,} of the rows of {split.files[0]} that "
                        "are to be scored. Take those out of its file, or score on other rows."
                    )

    def refuse_unchanged_encoder(self, trained: Mapping[str, Task]) -> None:
        """Refuse to compare an encoder with itself. Fine-tuning does not read a dense layer."""
        tuned = [data.task.name for data in self.own_tasks if kind_of(data.task).fine_tunes]
        if tuned and trained.keys() <= {"project", "untrained"}:
            raise UserError(
                f"this run is for search, and leaves the embedder's encoder as it is, so it "
                f"cannot change the score on {tuned[0]}. To gain from unlabelled text there, use "
                "--config classify.yaml, with --labels in place of --score-on."
            )

    def pretrained_on(self, rows: Texts) -> set[int]:
        """Return the indices of the rows that occur in the pretraining text."""
        rows = _passages(rows)
        texts = [text for row in rows for text in row]
        found: set[str] = set()
        for name, corpus in self.folder.spec().data.train.items():
            store = recorded_store(corpus, self.settings)
            if store:
                found |= {texts[at] for at in found_in(store, texts, self.settings.cache_dir)}
            else:
                log.warning("'%s' is lost, so it cannot be searched for the scored rows", name)
        return {number for number, row in enumerate(rows) if found.issuperset(row)}

    def tasks_without_seen_rows(self) -> dict[str, TaskData]:
        """Return the tasks, with the rows that pretraining saw left out of the scores."""
        for name in () if self.glue.score_seen_rows else self.glue.extra_tasks:
            leave_out_pretrained(self.tasks[name], self.pretrained_on)
        return self.tasks

    @property
    def own_tasks(self) -> list[TaskData]:
        return [self.tasks[name] for name in self.glue.extra_tasks]

    def dev_score(self, model: Path, tasks: list[str]) -> float:
        """Return the mean dev score of a model on some of the user's tasks."""
        changes: dict[str, object] = {
            "model": str(model),
            "save": str(self.folder.glue),
            "baseline": None,
            "tasks": [],
            "extra_tasks": {name: self.glue.extra_tasks[name] for name in tasks},
        }
        return harness.dev_score(self.glue.model_copy(update=changes), seen=self.pretrained_on)

    def export_stages(self) -> list[Path]:
        """With `each_stage`, export each earlier stage's end. Returns their results' folders."""
        folders = []
        for saved in checkpoint.list_valid_checkpoints(self.folder.checkpoints):
            is_wanted = self.options.each_stage and saved.progress.ends_stage
            folder = self.folder.results_folder(saved.progress.step)
            was_scored_as_final = read_choice(folder) is not None
            if is_wanted and not (is_export_of(self.folder.model, saved) or was_scored_as_final):
                if not is_export_of(folder / "model", saved):
                    export_with_card(saved, folder / "model")
                folders.append(folder)
        return folders

    def run(self, stage_folders: list[Path]) -> None:
        """Score the stage exports and the final model. Every rank takes a share of the trials."""
        models = {folder: folder / "model" for folder in stage_folders}
        for save, model in (models | {self.folder.glue: self.folder.model}).items():
            if rank() and not model.exists():  # This node cannot see rank 0's disk.
                continue
            try:
                self._score(model, save)
            except UserError as error:
                raise UserError(
                    f"{error}\nThe model is safe in {model}; the same command scores it again."
                ) from None

    def _score(self, model: Path, save: Path) -> None:
        # Only the final model is compared with a baseline.
        is_final = model == self.folder.model
        start = self._start() if is_final else None
        baseline = (start or self.glue.baseline) if is_final else None
        log.info(f"Fine-tuning and scoring {model}" + (", and the starting model" if start else ""))
        changes = {"model": str(model), "save": str(save), "baseline": baseline and str(baseline)}
        glue = self.glue.model_copy(update=changes)
        stage = None
        if rank() == 0:
            stage = RunView(self.folder.path).stages_until(exported_step(model) or 1)[-1]["name"]
        name = START if start else None
        harness.evaluate(glue, baseline_name=name, seen=self.pretrained_on, stage=stage)

    def _start(self) -> Path | None:
        """Return the starting model's folder, if it is the baseline.

        That is the default if a pretrained model was adapted and only the user's own tasks are
        scored. A baseline doubles the fine-tuning, which for GLUE can mean hours.
        """
        glue = self.glue
        spare = self.folder.glue / START
        if glue.baseline == START:
            return baseline_folder(self.folder, self.settings.cache_dir, spare)
        own_tasks_only = glue.trains and not glue.tasks and not self.options.demo_task
        if "baseline" in glue.model_fields_set or not own_tasks_only or not self.settings.init:
            return None
        try:
            return baseline_folder(self.folder, self.settings.cache_dir, spare)
        except UserError as error:
            log.warning("The gain over the starting model cannot be measured: %s", error)
            return None


def _passages(rows: Texts) -> Texts:
    """Join the words of tagged sentences into texts. Pairs and single texts stay as they are."""
    are_pairs = all(len(row) == 2 for row in rows)
    return rows if are_pairs else [(" ".join(row),) for row in rows]


def baseline_folder(
    run: RunFolder, cache_dir: str | None, spare: Path, *, copy: bool = False
) -> Path:
    """Return the folder of the model that a run started from, with its own tokenizer.

    It is written to `spare` if a `copy` is wanted, or if there is no such folder, as for a run
    from scratch or from a checkpoint.
    """
    if spare.exists():
        return spare
    spec = run.spec()
    source = starting_model(spec, cache_dir)
    if source and source.name == checkpoint.ENCODER and checkpoint.is_ours(source.parent):
        saved = Checkpoint(source.parent)
        build_once(spare, lambda draft: export_checkpoint(saved, draft))
        return spare
    with_tokenizer = source if source and has_tokenizer(source) else None
    if with_tokenizer and not copy:
        return with_tokenizer

    def save(draft: Path) -> None:
        import torch

        from backbones.loading import new_model, save_model

        torch.manual_seed(spec.optimizer.seed)
        model = (
            ModelFolder(source).load()
            if source
            else new_model(ModelFolder(run.model).read_config())
        )
        save_model(model, load_tokenizer(with_tokenizer or run.model, cache_dir), draft)

    build_once(spare, save)
    return spare
