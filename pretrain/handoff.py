"""What becomes of a run's weights: an export and, with a `glue` block, fine-tuning in the harness."""

import logging
import os
from functools import partial
from pathlib import Path
from typing import Any

from backbones.folders import model_folder
from data_utils.readers.demo_task import write_demo_task
from data_utils.support.errors import UserError
from data_utils.support.files import build_once, cache_root
from data_utils.support.options import Section, validate
from data_utils.support.ranks import rank
from data_utils.tokenizing.tokenizer import load_tokenizer
from glue_eval import harness
from glue_eval.config import GlueSettings, load_settings
from pretrain.planning.settings import Settings
from pretrain.reporting.card import model_card
from pretrain.storage import checkpoint
from pretrain.storage.cards import rewrite_card
from pretrain.storage.checkpoint import Checkpoint
from pretrain.storage.exporting import export_checkpoint, is_export_of, read_origin
from pretrain.storage.history import RESULTS, START, stage_end_folder
from pretrain.storage.origin import starting_model
from pretrain.storage.run_folder import RunFolder
from pretrain.training.vocabulary import has_tokenizer

log = logging.getLogger(__name__)


def export(
    source: str | Path,
    to: str | Path,
    *,
    task: str | None = None,
    best: bool = False,
    blend: float | None = None,
) -> Path:
    """Write a checkpoint, or a run's newest or `best`, as a transformers folder.

    With task embeddings, `task`'s vector (MLM's by default) is folded into the model, which then needs no task id.
    With `blend`, each weight is that share of the checkpoint's, and the rest of the starting model's.
    """
    card = partial(model_card, task=task, blend=blend)
    return export_checkpoint(
        checkpoint.find(source, best=best), Path(to).expanduser(), card, task, blend
    )


def export_final(folder: RunFolder) -> None:
    """Bring the run's own export up to date."""
    final = checkpoint.final(folder.path)
    if not is_export_of(folder.model, final):
        keep_earlier_results(folder)
        export_checkpoint(final, folder.model, model_card)


class HandOff(Section):
    """The keys of the block that are ours. The others are the harness's settings."""

    config: str | None = None
    each_stage: bool = False
    demo_task: bool = False  # score a small task drawn from the built-in corpus, in place of GLUE


def glue_settings(block: dict[str, Any], cache_dir: str | None) -> tuple[HandOff, GlueSettings]:
    theirs = {key: value for key, value in block.items() if key not in HandOff.model_fields}
    try:
        ours = validate(HandOff, {key: value for key, value in block.items() if key not in theirs})
        if taken := theirs.keys() & {"model", "save"}:
            raise UserError(f"{min(taken)} is set by the run. Leave it out.")
        if ours.demo_task:
            train, dev = write_demo_task(cache_root(cache_dir))
            theirs = {
                "tasks": [],
                "extra_tasks": {"reference-or-docstring": {"train": train, "dev": dev}},
            } | theirs
        return ours, load_settings(
            ours.config, **({"cache_dir": cache_dir} if cache_dir else {}) | theirs
        )
    except UserError as error:
        raise UserError(f"glue: {error}") from None


class Scorer:
    def __init__(self, settings: Settings, folder: RunFolder) -> None:
        assert settings.glue is not None
        self.options, self.settings = glue_settings(settings.glue, settings.cache_dir)
        self.run_settings, self.folder = settings, folder
        harness.check(
            self.settings.model_copy(update={"baseline": None})
            if self._asks_for_start
            else self.settings
        )

    @property
    def _asks_for_start(self) -> bool:
        return self.settings.baseline == START

    def export_stages(self) -> dict[str, str]:
        """With `each_stage`, export the end of each stage but the final model's. Returns their folders, by stage."""
        folders = {}
        for one in checkpoint.whole(self.folder.checkpoints) if self.options.each_stage else []:
            if one.progress.ends_stage and not is_export_of(self.folder.model, one):
                folders[one.progress.stage] = str(
                    save := stage_end_folder(self.folder.glue, one.progress.step)
                )
                if not is_export_of(save / "model", one):
                    export_checkpoint(one, save / "model", model_card)
        return folders

    def score(self, stage_folders: dict[str, str]) -> None:
        """Every rank takes a share of the fine-tuning runs. They use no process group, so none can time out."""
        jobs = [(Path(save) / "model", Path(save)) for save in stage_folders.values()]
        for model, save in [*jobs, (self.folder.model, self.folder.glue)]:
            if rank() and not model.exists():  # a node that cannot see rank 0's disk
                continue
            try:
                self._score(model, save)
            except UserError as error:
                raise UserError(
                    f"{error}\nThe model is safe in {model}; the same command scores it again."
                ) from None

    def _score(self, model: Path, save: Path) -> None:
        is_final = model == self.folder.model  # the only one that is held against a baseline
        start = self._start() if is_final else None
        baseline = str(start) if start else self.settings.baseline if is_final else None
        log.info(
            "Fine-tuning and scoring %s%s",
            os.path.relpath(model),
            ", and the starting model too" * bool(start),
        )
        changes = {"model": str(model), "save": str(save), "baseline": baseline}
        settings = self.settings.model_copy(update=changes)
        harness.evaluate(settings, baseline_name=START if start else None)
        if rank():
            return
        self._refresh_card(model)

    def _refresh_card(self, model: Path) -> None:
        from backbones.loading import load_model, read_config

        for one in checkpoint.whole(self.folder.checkpoints):
            if is_export_of(model, one):
                encoder = one.path / checkpoint.ENCODER
                rewrite_card(model, model_card(one, load_model(encoder, read_config(encoder))))

    def _start(self) -> Path | None:
        """The starting model, if it is the baseline.

        It is by default where a pretrained model was adapted and only the user's own tasks are scored. That doubles the
        fine-tuning, which for GLUE can mean hours.
        """
        glue = self.settings
        if self._asks_for_start:
            return untouched_model(self.folder, self.run_settings, self.folder.glue / START)
        own_tasks_only = glue.trains and not glue.tasks and not self.options.demo_task
        if "baseline" in glue.model_fields_set or not (
            own_tasks_only and self.folder.record()["init"]
        ):
            return None
        try:
            return untouched_model(self.folder, self.run_settings, self.folder.glue / START)
        except UserError as error:
            log.warning("The gain over the starting model cannot be measured: %s", error)
            return None


def untouched_model(run: RunFolder, settings: Settings, spare: Path, *, copy: bool = False) -> Path:
    """The folder of the model that a run began from, with its own tokenizer.

    It is written to `spare` if there is no such folder, as from scratch or from a checkpoint, or if a `copy` is wanted.
    """
    if spare.exists():
        return spare
    source = starting_model(run.record(), settings.cache_dir)
    if source and source.name == checkpoint.ENCODER and checkpoint.is_ours(source.parent):
        saved = Checkpoint(source.parent)
        build_once(spare, lambda draft: export_checkpoint(saved, draft, model_card))
        return spare
    source = source and model_folder(source)
    own_tokenizer = source if source and has_tokenizer(source) else None
    if own_tokenizer and not copy:
        return own_tokenizer

    def save(draft: Path) -> None:
        import torch

        from backbones.loading import load_model, new_model, read_config, save_model

        torch.manual_seed(settings.seed)
        model = (
            load_model(source, read_config(source)) if source else new_model(read_config(run.model))
        )
        save_model(model, load_tokenizer(own_tokenizer or run.model, settings.cache_dir), draft)

    build_once(spare, save)
    return spare


def keep_earlier_results(folder: RunFolder) -> None:
    """Before a longer run's model replaces the export: its scores become those of the stage that it ended."""
    if (origin := read_origin(folder.model)) and (results := folder.glue / RESULTS).exists():
        (kept := stage_end_folder(folder.glue, origin["step"])).mkdir(exist_ok=True)
        results.replace(kept / results.name)
