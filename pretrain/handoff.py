"""The `glue` block: hands a run's final model, or each stage's, to the GLUE harness."""

import json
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
from pretrain.storage import checkpoint
from pretrain.storage.exporting import export_checkpoint, is_export_of, read_origin
from pretrain.storage.run_folder import RunFolder

log = logging.getLogger(__name__)

FINAL = "the final model"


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
            folders[one.progress.stage] = str(save := _stage_end_folder(self.folder, one.progress.step))
            if not is_export_of(save / "model", one):
                export_checkpoint(one, save / "model")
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


def _stage_end_folder(folder: RunFolder, step: int) -> Path:
    return folder.glue / f"step-{step:08d}"


def keep_earlier_results(folder: RunFolder) -> None:
    """Before a longer run's model replaces the export: its scores become those of the stage that it ended."""
    if (origin := read_origin(folder.model)) and (results := folder.glue / "results.json").exists():
        (kept := _stage_end_folder(folder, origin["step"])).mkdir(exist_ok=True)
        results.replace(kept / results.name)


def read_results(folder: RunFolder) -> dict[str, dict[str, Any]]:
    """The results that there are, by the stage at whose end they were scored."""
    ends, steps = {}, 0
    for stage in folder.record()["plan"]["stages"]:
        steps += stage["steps"]
        ends[stage["name"]] = _stage_end_folder(folder, steps) / "results.json"
    ends[FINAL] = folder.glue / "results.json"
    return {name: json.loads(path.read_text(encoding="utf-8")) for name, path in ends.items() if path.is_file()}
