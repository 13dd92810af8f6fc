"""What becomes of a run's weights: an export and, with a `glue` block, fine-tuning in the harness."""

import logging
import os
from pathlib import Path
from typing import Any

from data_utils.readers.demo_task import write_demo_task
from data_utils.support.errors import UserError
from data_utils.support.files import cache_root
from data_utils.support.options import Section, validate
from data_utils.support.ranks import rank
from glue_eval import harness
from glue_eval.config import GlueSettings, load_settings
from pretrain.planning.settings import Settings
from pretrain.reporting.card import model_card
from pretrain.storage import checkpoint, history
from pretrain.storage.exporting import export_checkpoint, is_export_of, read_origin
from pretrain.storage.history import RESULTS, stage_end_folder
from pretrain.storage.run_folder import RunFolder

log = logging.getLogger(__name__)


def export(source: str | Path, to: str | Path, *, task: str | None = None) -> Path:
    """Write a checkpoint, or a run's newest, as a transformers folder.

    With task embeddings, `task`'s vector (MLM's by default) is folded into the model, which then needs no task id.
    """
    return export_checkpoint(checkpoint.find(source), Path(to).expanduser(), model_card, task)


def export_final(folder: RunFolder) -> None:
    """Bring the run's own export up to date."""
    final = checkpoint.find(folder.path)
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
            theirs = {"tasks": [], "extra_tasks": {"reference-or-docstring": {"train": train, "dev": dev}}} | theirs
        return ours, load_settings(ours.config, **({"cache_dir": cache_dir} if cache_dir else {}) | theirs)
    except UserError as error:
        raise UserError(f"glue: {error}") from None


class Scorer:
    def __init__(self, settings: Settings, folder: RunFolder) -> None:
        assert settings.glue is not None
        self.options, self.settings = glue_settings(settings.glue, settings.cache_dir)
        self.folder = folder
        harness.check(self.settings)

    def export_stages(self) -> dict[str, str]:
        """With `each_stage`, export the end of each stage but the last. Returns their folders, by stage."""
        ends = [one for one in checkpoint.whole(self.folder.checkpoints) if one.progress.ends_stage]
        folders = {}
        for one in ends[:-1] if self.options.each_stage else []:
            folders[one.progress.stage] = str(save := stage_end_folder(self.folder.glue, one.progress.step))
            if not is_export_of(save / "model", one):
                export_checkpoint(one, save / "model", model_card)
        return folders

    def score(self, stage_folders: dict[str, str]) -> None:
        """Every rank takes a share of the fine-tuning runs. They use no process group, so none can time out."""
        jobs = [(Path(save) / "model", Path(save)) for save in stage_folders.values()]
        for model, save in [*jobs, (self.folder.model, self.folder.glue)]:
            if rank() and not model.exists():  # a node that cannot see rank 0's disk
                continue
            log.info("Fine-tuning and scoring %s", os.path.relpath(model))
            try:
                harness.evaluate(self.settings.model_copy(update={"model": str(model), "save": str(save)}))
            except UserError as error:
                raise UserError(f"{error}\nThe model is safe in {model}; the same command scores it again.") from None


def keep_earlier_results(folder: RunFolder) -> None:
    """Before a longer run's model replaces the export: its scores become those of the stage that it ended."""
    if (origin := read_origin(folder.model)) and (results := folder.glue / RESULTS).exists():
        (kept := stage_end_folder(folder.glue, origin["step"])).mkdir(exist_ok=True)
        results.replace(kept / results.name)


def read_results(folder: RunFolder) -> dict[str, dict[str, Any]]:
    return history.read_results(folder.glue, folder.record()["plan"])
