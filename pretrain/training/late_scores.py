"""Held-out scores that are logged outside the training loop: of other weights, or of new sets."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from data_utils.support.errors import UserError
from pretrain.planning.settings import Settings
from pretrain.storage import checkpoint
from pretrain.storage.checkpoint import Checkpoint, Progress
from pretrain.storage.exporting import Choice, blend, load_start
from pretrain.storage.metrics import Line, read_metrics
from pretrain.storage.run_folder import RunFolder
from pretrain.tasks.base import Task
from pretrain.training.setup import ReadyRun
from pretrain.training.start import Start

if TYPE_CHECKING:
    from pretrain.training.step import Engine
    from pretrain.training.validation import Validator

log = logging.getLogger(__name__)

Listener = Callable[[Line], object]


def local_engine(
    start: Start, settings: Settings, tasks: Mapping[str, Task], share: float | None = None
) -> "Engine":
    """Load a model for scoring on this process alone, whether or not there are other ranks.

    With a `share`, the checkpoint in `start` is blended with its run's starting model.
    """
    from pretrain.training.distributed import World
    from pretrain.training.step import Engine

    world = World(settings, alone=True)
    model = start.model(settings.replace(compile=False), tasks)
    if share is not None:
        assert start.checkpoint
        blend(load_start(start.checkpoint), model.encoder.model, share)
        for part in model.parts.values():
            if part.vector is not None:  # The export folds it into weights that are then blended.
                part.vector.data *= share
    return Engine(model, settings, world)


def validator_for(run: ReadyRun, saved: Checkpoint, share: float | None = None) -> "Validator":
    """Return a validator, on this process alone, of a checkpoint or of its blend with the start."""
    from pretrain.training.validation import Validator

    engine = local_engine(Start.resuming(saved, run.settings), run.settings, run.plan.tasks, share)
    return Validator.of_plan(run.plan, run.data, engine, run.settings.eval_rows)


def score_exported_weights(
    run: ReadyRun, folder: RunFolder, choice: Choice | None, listeners: Sequence[Listener]
) -> None:
    """Log the scores that the exported weights still lack. Call this on rank 0.

    A blend has none yet, and the best checkpoint of a run that stopped early lacks test scores.
    """
    from pretrain.training.monitor import Monitor

    final = checkpoint.final(folder.path)
    saved = checkpoint.at_step(folder.path, choice.step) if choice else final
    step = saved.progress.step
    share = choice.blend if choice else None
    if any(task.alone for task in run.plan.tasks.values()):
        share = None  # Such a task scores its own head, which only the export blends.
    lines = [
        line for line in read_metrics(folder.metrics) if line["step"] == step and "set" in line
    ]
    logged = {(line["split"], line["set"]): line.get("blend") for line in lines}
    missing = {key for key, logged_share in logged.items() if logged_share != share}
    if step == final.progress.step:
        missing |= {("test", name) for name in run.data.test} - logged.keys()
    if not missing:
        return

    validator = validator_for(run, saved, share)
    validator.sets = [each for each in validator.sets if (each.split, each.name) in missing]
    ends_stage = saved.progress.ends_stage or step == final.progress.step
    progress = replace(saved.progress, ends_stage=ends_stage)
    monitor = Monitor(folder.metrics, run.plan, progress, listeners)
    for scores in validator.run(with_test=True):
        monitor.log_scores(scores, **{"blend": share} if choice else {})
    if choice:
        # A resumed or extended run keeps only as much of the log as its checkpoint records.
        newest = checkpoint.find(folder.path)
        newest.amend(replace(newest.progress, metrics_bytes=folder.log_length()))


def score_new_sets(run: ReadyRun, folder: RunFolder, engine: "Engine", progress: Progress) -> None:
    """Score the validation sets added after training began, on the earlier models."""
    from pretrain.training.monitor import Monitor
    from pretrain.training.validation import Validator

    world = engine.world
    logged = world.on_rank_zero(lambda: {line.get("set") for line in read_metrics(folder.metrics)})
    new = run.data.valid.keys() - logged
    if not (progress.step and new):
        return

    def log_scores(scored: "Engine", at: Progress) -> None:
        validator = Validator.of_plan(run.plan, run.data, scored, run.settings.eval_rows)
        validator.sets = [held_out for held_out in validator.sets if held_out.name in new]
        new_heads = None if at.step else scored.model.new_heads
        for scores in validator.run(with_test=False, new_heads=new_heads):
            if world.is_rank_zero:
                Monitor(folder.metrics, run.plan, at, []).log_scores(scores)

    if not progress.needs_validation:
        log_scores(engine, progress)
    if run.spec.start.new_vocabulary:
        return
    try:
        start = world.rank_zero_first(
            lambda: Start.again(run.spec, run.data.tokenizer, run.settings.cache_dir)
        )
        log_scores(replace(run, start=start).engine(world), Progress(stage=run.spec.stages[0].name))
        if choice := world.on_rank_zero(folder.current_choice):
            world.on_rank_zero(lambda: score_exported_weights(run, folder, choice, []))
    except UserError as error:
        log.warning("The starting model is not scored on the new text: %s", error)
