"""The pretraining part of a run: claim its folder, restore its state, and train."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING

from data_utils.support.errors import UserError
from data_utils.support.files import locked
from data_utils.support.ranks import world_size
from pretrain.batching.corpora import check_paths
from pretrain.batching.data import log_passes
from pretrain.planning.continuation import Past
from pretrain.planning.loading import to_yaml
from pretrain.planning.settings import Settings
from pretrain.storage import checkpoint
from pretrain.storage.checkpoint import Checkpoint, Progress
from pretrain.storage.run_folder import RunFolder
from pretrain.training import trackers
from pretrain.training.late_scores import Listener, score_new_sets
from pretrain.training.setup import ReadyRun
from pretrain.training.stopping import Stopper

if TYPE_CHECKING:
    from pretrain.training.distributed import World
    from pretrain.training.loop import StageHook
    from pretrain.training.step import Engine

log = logging.getLogger(__name__)


@contextmanager
def claimed_and_joined(
    folder: RunFolder, settings: Settings, held: ExitStack
) -> Iterator[tuple["World", Past | None]]:
    """Join the ranks, and lock the folder until `held` closes. Yield them and any earlier run."""
    # With several ranks, lock after the process group starts, so that all see any error.
    is_alone = world_size() == 1
    past = _claim_folder(folder, settings, held) if is_alone else None

    from pretrain.training.distributed import World

    with World(settings).joined() as world:
        if not is_alone:
            past = world.on_rank_zero(lambda: _claim_folder(folder, settings, held))
        yield world, past


def _claim_folder(folder: RunFolder, settings: Settings, held: ExitStack) -> Past | None:
    """Make the quick checks, lock the folder until `held` closes, and return any earlier run."""
    trackers.check_installed(settings)
    if folder.path.exists() and not folder.path.is_dir():
        raise UserError(f"save is {folder.path}, which is a file. Give a folder.")
    if not (folder.has_started or settings.load or settings.labels):
        check_paths(settings)  # A mistake should leave no folder behind.
    busy = f"another run is using {folder.path} right now."
    held.enter_context(locked(folder.path / "run", busy=busy))
    past = folder.find_past(settings.load)
    if (folder.has_started or settings.load) and not settings.labels:
        check_paths(settings, past.spec.data if past else None)
    return past


def run_training(
    run: ReadyRun,
    past: Past | None,
    folder: RunFolder,
    world: "World",
    stopper: Stopper,
    on_log: Listener | None,
    before_stage: "StageHook | None" = None,
    given: Settings | None = None,
) -> None:
    """Train from the run's checkpoint, if it has one, to the end of its plan.

    `given` is stored as the run's config, if `run.settings` were derived from it.
    """
    from pretrain.training.loop import Trainer
    from pretrain.training.monitor import Monitor
    from pretrain.training.saving import Saver
    from pretrain.training.validation import Validator

    settings, plan, data = run.settings, run.plan, run.data
    if settings.patience and not data.valid:
        raise UserError(
            "patience watches the validation loss, but nothing is held out. "
            "Give valid_data or a split."
        )
    resumed = run.start.checkpoint if run.start.resumes else None
    is_branch = past is not None and past.is_parent
    if is_branch and resumed and run.spec.parent:
        changes = "; ".join(run.spec.parent.changes) or "nothing is changed"
        log.info("Branching from %s: %s", resumed.path, changes)
    progress = _progress(run, resumed, is_branch=is_branch)
    own_checkpoint = None if is_branch else resumed

    def begin() -> None:
        folder.begin(run.spec, to_yaml(given or settings, plan.tasks, run.spec), resumed)

    if own_checkpoint and progress.step == plan.steps and not progress.needs_validation:
        advice = "" if settings.labels else " To train on, use `extend` or --add-tasks."
        log.info("This run is finished.%s", advice)
        world.on_rank_zero(begin)
        return

    if not settings.labels:  # Its stages do not read the corpus in passes.
        log_passes(plan, data)
    engine = run.engine(world)
    if resumed:
        _restore(engine, resumed)
    else:
        progress.new_heads = sorted(engine.model.new_heads)
    with ExitStack() as stack:
        stack.enter_context(stopper.listening())
        world.on_rank_zero(begin)
        score_new_sets(run, folder, engine, progress)
        monitor = None
        if world.is_rank_zero:
            listeners = stack.enter_context(
                trackers.open_trackers(settings, folder.path, run.spec.id, progress.step)
            )
            monitor = Monitor(folder.metrics, plan, progress, [*listeners, *filter(None, [on_log])])
            stack.enter_context(monitor.progress_bar())
        trainer = Trainer(
            settings=settings,
            plan=plan,
            batcher=data.batcher,
            workers=run.workers(world),
            engine=engine,
            validator=Validator.of_plan(plan, data, engine, settings.eval_rows),
            saver=Saver(
                folder, run.spec, engine, data.tokenizer, settings.keep_checkpoints, own_checkpoint
            ),
            stopper=stopper,
            monitor=monitor,
            progress=progress,
            before_stage=before_stage,
        )
        trainer.run(save_first=is_branch)  # A branch then no longer needs its parent.


def _progress(run: ReadyRun, resumed: Checkpoint | None, *, is_branch: bool) -> Progress:
    if not resumed:
        return Progress(stage=run.plan.stages[0].name)
    progress = replace(resumed.progress)
    if is_branch and progress.step:
        # Under the branch's budgets, this step may end a stage that it did not end before, or the
        # other way round. The parent's best checkpoint is not in the branch's folder.
        ends_stage = run.plan.ends_stage_at(progress.step)
        progress.needs_validation |= ends_stage and not progress.ends_stage
        progress.ends_stage = ends_stage
        progress.best_loss = progress.valid_loss
    if is_branch or len(run.spec.asked_stages) > len(resumed.spec.asked_stages):
        progress.stale_validations = 0
    progress.ended_early = progress.exceeds_patience(run.settings.patience, run.plan.steps)
    return progress


def _restore(engine: "Engine", resumed: Checkpoint) -> None:
    state = resumed.tensors(checkpoint.OPTIMIZER)
    for name, parameter in engine.model.named_parameters():
        if state.get(f"{name}/exp_avg", parameter).shape != parameter.shape:
            # A branch's options have given this task a new head, which starts with no state.
            task = name.split(".")[0]
            state = {key: value for key, value in state.items() if key.split(".")[0] != task}
    engine.optimizer.load_state(state)
    if resumed.progress.scaler:
        engine.scaler.load_state_dict(resumed.progress.scaler)
    log.info("Resuming from %s", resumed.path)
