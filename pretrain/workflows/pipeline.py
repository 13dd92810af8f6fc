"""A run from end to end: set it up or resume it, train, export, fine-tune and report.

torch is imported only once the quick checks have passed, so that a mistake is reported at once.
"""

import logging
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

from data_utils.support.errors import UserError
from pretrain.planning.plan import format_stages
from pretrain.planning.settings import Settings
from pretrain.storage.metrics import Line, read_metrics
from pretrain.storage.run_folder import RunFolder
from pretrain.tasks.distil import Distillation
from pretrain.training.late_scores import Listener, score_exported_weights
from pretrain.training.run import claimed_and_joined, run_training
from pretrain.training.setup import ReadyRun, set_up
from pretrain.training.stopping import Stopper
from pretrain.verdict.outcome import publish
from pretrain.workflows.choosing import choose_export
from pretrain.workflows.classify import classify
from pretrain.workflows.exports import export_final
from pretrain.workflows.finetune import FineTuning

if TYPE_CHECKING:
    from pretrain.workflows.students import StudentScoring

log = logging.getLogger(__name__)


def train(settings: Settings, on_log: Listener | None = None) -> Path:
    """Train, or resume, the run in `settings.save`, and return the folder of its final model.

    Under torchrun every rank calls this, and rank 0 calls `on_log` with each new line of the
    metrics. After a signal or the time limit it saves a checkpoint and raises `Stopped`.
    """
    return train_until(Stopper(settings.time_limit), settings, on_log)


def metrics(run: str | Path) -> list[Line]:
    """Return every line that a run has logged so far."""
    folder = RunFolder(run)
    folder.spec()
    return read_metrics(folder.metrics)


def train_until(stopper: Stopper, settings: Settings, on_log: Listener | None = None) -> Path:
    """Call `train` with a given stopper, so that several runs can share one time limit."""
    if not settings.save:
        raise UserError("the run needs a folder. Give save, as in --save runs/first.")
    if settings.labels:
        return classify(stopper, settings, on_log)
    folder = RunFolder(settings.save)
    with ExitStack() as held:
        with claimed_and_joined(folder, settings, held) as (world, past):
            fine_tuning = world.rank_zero_first(lambda: FineTuning.from_settings(settings, folder))
            run = set_up(
                settings, past, world, fine_tuning.find_eval_passages if fine_tuning else None
            )
            scoring = world.on_every_rank(lambda: _scoring(run, folder, fine_tuning))
            log.info("%s", format_stages(run.spec.stages))
            run_training(run, past, folder, world, stopper, on_log)
            world.on_rank_zero(lambda: _export(run, folder, fine_tuning, on_log))
            stage_folders = world.on_rank_zero(fine_tuning.export_stages) if fine_tuning else []
        try:
            if scoring:
                scoring.run(stage_folders)
        finally:
            if world.is_rank_zero:
                publish(folder.path)
    return folder.model


def _scoring(
    run: ReadyRun, folder: RunFolder, fine_tuning: FineTuning | None
) -> "FineTuning | StudentScoring | None":
    """Return what scores the final model. A student is compared with its teacher."""
    if fine_tuning:
        fine_tuning.refuse_trained_rows(run.plan.tasks)
        fine_tuning.refuse_unchanged_encoder(run.plan.tasks)
    task = run.plan.tasks.get(Distillation.name)
    if not isinstance(task, Distillation):
        return fine_tuning

    from pretrain.workflows.students import StudentScoring

    return StudentScoring(run, task, folder, fine_tuning)


def _export(
    run: ReadyRun, folder: RunFolder, fine_tuning: FineTuning | None, on_log: Listener | None
) -> None:
    choice = choose_export(run, folder, fine_tuning)
    score_exported_weights(run, folder, choice, [on_log] if on_log else [])
    export_final(folder, choice)
