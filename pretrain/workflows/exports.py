"""Exports a run's weights with their model card, and keeps the run's own export up to date."""

from pathlib import Path

from data_utils.support import ownership
from data_utils.support.errors import UserError
from data_utils.support.files import atomic_update
from glue_eval.scoring.results import RESULTS
from pretrain.storage import checkpoint
from pretrain.storage.checkpoint import Checkpoint
from pretrain.storage.exporting import (
    ORIGIN,
    Choice,
    export_checkpoint,
    exported_step,
    is_export_of,
    read_choice,
    read_origin,
)
from pretrain.storage.run_folder import RunFolder
from pretrain.verdict.card import write_export_card
from pretrain.verdict.classifier_record import ClassifierRecord


def export_weights(
    source: str | Path,
    to: Path,
    *,
    task: str | None,
    best: bool,
    stage: str | None,
    blend: float | None,
) -> Path:
    """Export a checkpoint or a run for transformers. `pretrain.export` describes the arguments."""
    if not (stage or best) and (current := ClassifierRecord.current(RunFolder(source).path)):
        stage = current.name
    saved = checkpoint.of_stage(source, stage) if stage else checkpoint.find(source, best=best)
    choice = None
    if not (task or best or stage) and blend is None:
        choice = RunFolder(source).current_choice()
    run = RunFolder(to.resolve().parent)
    if run.has_started and to.resolve() == run.model:
        # The run's scores and its report describe this folder.
        is_final = _own_checkpoint(run).path.resolve() == saved.path.resolve()
        if task or blend is not None or not is_final or choice != run.current_choice():
            raise UserError(f"{to} is for the run's own final model. Give another folder.")
        _keep_earlier_results(run, choice.step if choice else saved.progress.step, choice)
    if choice:
        return _export_choice(RunFolder(source), choice, to)
    return export_with_card(saved, to, task, blend)


def export_final(run: RunFolder, choice: Choice | None = None) -> None:
    """Bring the run's own export up to date. An earlier choice is kept until training continues."""
    final = _own_checkpoint(run)
    earlier = run.current_choice()
    if earlier and choice in (None, earlier):
        return
    if choice:
        _keep_earlier_results(run, choice.step, choice)
        with atomic_update(run.model) as draft:
            _export_choice(run, choice, draft)
    elif not is_export_of(run.model, final):
        _keep_earlier_results(run, final.progress.step)
        with atomic_update(run.model) as draft:
            export_with_card(final, draft)


def _own_checkpoint(run: RunFolder) -> Checkpoint:
    """Return a run's final checkpoint or, for a classifier, that of its current version."""
    current = ClassifierRecord.current(run.path)
    return checkpoint.of_stage(run.path, current.name) if current else checkpoint.final(run.path)


def export_with_card(
    saved: Checkpoint,
    to: Path,
    task: str | None = None,
    share: float | None = None,
    choice: Choice | None = None,
) -> Path:
    """Call `export_checkpoint`, and then write the model card."""
    version = ClassifierRecord.read(saved.path.parents[1], saved.progress.step)
    is_final = share in (None, 1) and version and version.step == saved.progress.step
    fitted = version.fitted if version and is_final else None
    export_checkpoint(saved, to, task, share, choice, fitted)
    write_export_card(to, saved)
    return to


def _export_choice(run: RunFolder, choice: Choice, to: Path) -> Path:
    chosen = checkpoint.at_step(run.path, choice.step)
    return export_with_card(chosen, to, share=choice.blend, choice=choice)


def _keep_earlier_results(run: RunFolder, new_step: int, new_choice: Choice | None = None) -> None:
    """Move the results of the export that is about to be replaced into the folder of its step."""
    step = exported_step(run.model)
    results = run.glue / RESULTS
    choice = read_choice(run.model)
    old_blend, new_blend = (each.blend if each else None for each in (choice, new_choice))
    if step is not None and (step, old_blend) != (new_step, new_blend) and results.is_file():
        kept = run.results_folder(step)
        ownership.require_ours(kept / RESULTS)
        kept.mkdir(exist_ok=True)
        results.replace(kept / RESULTS)
        ownership.adopt(kept, [RESULTS])
        if choice:  # The record says which blend these results are of.
            ownership.write_json(kept / ORIGIN, read_origin(run.model))
