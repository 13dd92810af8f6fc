"""A run from end to end: set it up or resume it, train, export, fine-tune and report.

torch is imported only once the quick checks have passed, so that a mistake is reported at once.
"""

import logging
import os
import shlex
from contextlib import ExitStack
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING

from data_utils.support.errors import UserError
from data_utils.support.files import locked
from data_utils.support.options import Parser
from data_utils.support.ranks import rank, world_size
from pretrain.batching.corpora import check_paths
from pretrain.batching.data import log_passes
from pretrain.commands.arguments import USAGE, command_parser, parse
from pretrain.planning.continuation import NeedsBranch, Past
from pretrain.planning.plan import format_stages
from pretrain.planning.request import Request, resolve, to_yaml
from pretrain.reporting.choosing import choose_export
from pretrain.reporting.exports import export_final
from pretrain.reporting.finetune import FineTuning
from pretrain.reporting.outcome import format_outcome, publish
from pretrain.storage import checkpoint
from pretrain.storage.checkpoint import Checkpoint, Progress
from pretrain.storage.metrics import Line, read_metrics
from pretrain.storage.run_folder import RunFolder
from pretrain.tasks.distil import Distillation
from pretrain.training import trackers
from pretrain.training.late_scores import Listener, score_exported_weights, score_new_sets
from pretrain.training.setup import ReadyRun, set_up
from pretrain.training.stopping import Stopper

if TYPE_CHECKING:
    from pretrain.reporting.students import StudentScoring
    from pretrain.training.distributed import World
    from pretrain.training.step import Engine

log = logging.getLogger(__name__)


def main(words: list[str]) -> None:
    request = resolve(parse(command_parser("", USAGE), words).values)
    try:
        train(request)
    except NeedsBranch as refusal:
        command = _branch_command(words, refusal.checkpoint, Path(str(request.save)))
        raise UserError(
            f"{refusal.cause}\nUndo that to resume, or go on in a branch:\n  {command}"
        ) from None
    print_outcome(request)


def print_outcome(request: Request) -> None:
    if rank() == 0:
        print(format_outcome(Path(str(request.save))))


def train(settings: Request, on_log: Listener | None = None) -> Path:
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


def train_until(stopper: Stopper, request: Request, on_log: Listener | None = None) -> Path:
    if not request.save:
        raise UserError("the run needs a folder. Give save, as in --save runs/first.")
    folder = RunFolder(request.save)
    with ExitStack() as held:
        # With several ranks the claim waits until they are joined, so all get any refusal.
        is_alone = world_size() == 1
        past = _claim(folder, request, held) if is_alone else None

        from pretrain.training.distributed import World

        with World(request).joined() as world:
            if not is_alone:
                past = world.on_rank_zero(lambda: _claim(folder, request, held))
            fine_tuning = world.rank_zero_first(lambda: FineTuning.asked_by(request, folder))
            run = set_up(request, past, world, fine_tuning.without_scored if fine_tuning else None)
            scoring = world.on_every_rank(lambda: _scoring(run, folder, fine_tuning))
            log.info("%s", format_stages(run.spec.stages))
            _pretrain(run, past, folder, world, stopper, on_log)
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
    task = run.plan.tasks.get(Distillation.name)
    if not isinstance(task, Distillation):
        return fine_tuning

    from pretrain.reporting.students import StudentScoring

    return StudentScoring(run, task, folder, fine_tuning)


def _claim(folder: RunFolder, request: Request, held: ExitStack) -> Past | None:
    """Make the quick checks, lock the folder until `held` closes, and find what has been done."""
    trackers.check_installed(request)
    if folder.path.exists() and not folder.path.is_dir():
        raise UserError(f"save is {folder.path}, which is a file. Give a folder.")
    if not folder.has_begun and not request.load:
        check_paths(request)  # A mistake should leave no folder behind.
    busy = f"another run is using {folder.path} right now."
    held.enter_context(locked(folder.path / "run", busy=busy))
    past = folder.find_past(request.load)
    if folder.has_begun or request.load:
        check_paths(request, past.spec.data if past else None)
    return past


def _pretrain(
    run: ReadyRun,
    past: Past | None,
    folder: RunFolder,
    world: "World",
    stopper: Stopper,
    on_log: Listener | None,
) -> None:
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
        folder.begin(run.spec, to_yaml(settings, plan.tasks), resumed)

    if own_checkpoint and progress.step == plan.steps and not progress.needs_validation:
        log.info("This run is finished. To train on, use `extend` or --add-tasks.")
        world.on_rank_zero(begin)
        return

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
        )
        trainer.run(save_first=is_branch)  # A branch then no longer needs its parent.


def _export(
    run: ReadyRun, folder: RunFolder, fine_tuning: FineTuning | None, on_log: Listener | None
) -> None:
    choice = choose_export(run, folder, fine_tuning)
    score_exported_weights(run, folder, choice, [on_log] if on_log else [])
    export_final(folder, choice)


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


def _branch_command(words: list[str], source: Path, run: Path) -> str:
    """Rewrite the user's command as a branch from `source` into a new folder beside the run."""
    replaced = Parser("", add_help=False)
    for flag in ("--save", "--load"):
        replaced.add_argument(flag)
    _, others = replaced.parse_known_args(words)
    folders = (run.with_name(f"{run.name}-{number}") for number in count(2))
    new = next(folder for folder in folders if not folder.exists())
    ranks = os.environ.get("LOCAL_WORLD_SIZE", str(world_size()))
    launcher = ["torchrun", "--nproc-per-node", ranks] if world_size() > 1 else ["python"]
    return shlex.join(
        [*launcher, "-m", "pretrain", *others, "--load", str(source), "--save", str(new)]
    )
