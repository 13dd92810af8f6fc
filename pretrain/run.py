"""A run from end to end: find its past, fetch and prepare, train, export, score and report.

torch is imported only once the quick checks have passed, so that a mistake in the settings is answered at once.
"""

import logging
from contextlib import ExitStack
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from data_utils.support.errors import UserError
from data_utils.support.files import locked
from data_utils.support.options import format_count
from data_utils.support.ranks import world_size
from pretrain.batching.corpora import Data, check_paths, load_data, log_passes
from pretrain.handoff import Scorer, export_final
from pretrain.planning.plan import Plan
from pretrain.planning.settings import Settings
from pretrain.storage import checkpoint, identity
from pretrain.storage.checkpoint import Checkpoint, Progress, RunRecord
from pretrain.storage.run_folder import Resumption, RunFolder
from pretrain.training import trackers
from pretrain.training.start import Origin
from pretrain.training.stopping import Stopper

if TYPE_CHECKING:
    from pretrain.training.distributed import World

log = logging.getLogger(__name__)


def train(settings: Settings) -> Path:
    """Train, or resume, the run in `settings.save`, and return the folder of its final model.

    Under torchrun, every rank calls this. Raises `Stopped` after a signal or the time limit, with a checkpoint saved.
    """
    return train_until(Stopper(settings.time_limit), settings)


def train_until(stopper: Stopper, settings: Settings) -> Path:
    if not settings.save:
        raise UserError("the run needs a folder. Give save, as in --save runs/first.")
    folder = RunFolder(settings.save)
    with ExitStack() as held:

        def claim() -> dict[str, Any]:
            check_paths(settings, Plan(settings))
            trackers.check_installed(settings)
            if folder.path.exists() and not folder.path.is_dir():
                raise UserError(f"save is {folder.path}, which is a file. Give a folder.")
            held.enter_context(locked(folder.path / "run", busy=f"another run is using {folder.path} right now."))
            return asdict(folder.find_past(settings))

        # With several ranks this waits until they are joined, so that a refusal reaches them all.
        claimed = claim() if world_size() == 1 else None

        import torch

        from pretrain.reporting.report import write_report
        from pretrain.training.distributed import World

        world = World(settings.local_rank)
        held.enter_context(torch.random.fork_rng([world.device] * (world.device.type == "cuda")))  # for our caller
        with world.joined(settings):
            past = Resumption(**(claimed or world.lead(claim)))
            scorer = world.in_turn(lambda: Scorer(settings, folder)) if settings.glue is not None else None
            _run(past.adopted_by(settings), past, folder, world, stopper)
            world.lead(lambda: export_final(folder))
            stage_folders = world.lead(scorer.export_stages) if scorer else {}
        try:
            if scorer:
                scorer.score(stage_folders)
        finally:
            if world.leads:
                write_report([folder.path])
    return folder.model


def _run(settings: Settings, past: Resumption, folder: RunFolder, world: "World", stopper: Stopper) -> None:
    from safetensors.torch import load_file

    from pretrain.training.loop import Trainer
    from pretrain.training.monitor import Monitor
    from pretrain.training.saving import Saver
    from pretrain.training.step import Engine
    from pretrain.training.validation import Validator

    plan = Plan(settings)
    plan.warn()
    log.info("%s", plan)
    resumed, start, data = world.in_turn(lambda: _gather(settings, plan, past, world.size))
    record = world.lead(lambda: folder.describe(settings, plan, past, identity.of_data(plan, data)))
    world.together(lambda: _check_same_text(record, plan, data))
    progress = replace(resumed.progress) if resumed else Progress(stage=plan.stages[0].name)
    saved = resumed if resumed and resumed.path.parent == folder.checkpoints else None
    if saved and progress.step == plan.steps and not progress.unscored:
        log.info("This run is finished. To train on, append to its stages or give --add-tasks.")
        world.lead(lambda: folder.begin(record, settings, plan, resumed))
        return

    log_passes(plan, data)
    engine = Engine(world.together(lambda: start.model(settings, plan)), settings, world)
    if resumed:
        engine.optimizer.load_state(load_file(resumed.path / checkpoint.OPTIMIZER))
        if progress.scaler:
            engine.scaler.load_state_dict(progress.scaler)
        log.info("Resuming from %s", resumed.path)
    validator = Validator(plan, data, engine, settings.eval_rows)
    size = format_count(sum(parameter.numel() for parameter in engine.model.parameters()))
    log.info("Training %s parameters in %s on %d x %s", size, engine.precision, world.size, world.device.type)

    with ExitStack() as stack:
        stack.enter_context(stopper.listening())
        world.lead(lambda: folder.begin(record, settings, plan, resumed))
        monitor = None
        if world.leads:
            sinks = stack.enter_context(trackers.open_trackers(settings, folder.path, record["id"], progress.step))
            monitor = Monitor(folder.metrics, plan, progress, sinks)
            stack.enter_context(monitor.showing())
        Trainer(
            settings=settings,
            plan=plan,
            batcher=data.batcher,
            workers=2 * (world.device.type == "cuda") if settings.num_workers is None else settings.num_workers,
            engine=engine,
            validator=validator,
            saver=Saver(folder, record, engine, data.tokenizer, settings.keep_checkpoints, saved),
            stopper=stopper,
            monitor=monitor,
            progress=progress,
        ).run()


def _gather(settings: Settings, plan: Plan, past: Resumption, ranks: int) -> tuple[Checkpoint | None, Origin, Data]:
    """All that may need a download or a build. The quicker checks come first."""
    for step in plan.kinds_of_step():
        if (most := step.stage.batch_size // (1 + any(plan.tasks[name].paired for name in step.tasks))) < ranks:
            raise UserError(
                f"batch_size {step.stage.batch_size} in {step.stage.name} has work for {most} ranks, not {ranks}. "
                "It counts the rows of all ranks together: raise it, or start fewer processes."
            )
    if past.checkpoint and not Path(past.checkpoint).exists():
        raise UserError(f"{past.checkpoint} is not on this node. To resume, every node must see the save folder.")
    resumed = Checkpoint(Path(past.checkpoint)) if past.checkpoint else None
    start = Origin.find(settings, plan, resumed)
    start.config(settings, plan)
    return resumed, start, load_data(settings, plan, start.tokenizer)


def _check_same_text(record: RunRecord, plan: Plan, data: Data) -> None:
    if identity.of_data(plan, data) != record["data"]:
        raise UserError("this node has other text than rank 0's. Give every node the same files.")
