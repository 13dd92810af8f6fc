"""The held-out scores that a run logs outside its loop, since they are of other weights or sets."""

import logging
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from data_utils.support.errors import UserError
from pretrain.batching.data import Data
from pretrain.commands.setup import ReadyRun
from pretrain.storage import checkpoint
from pretrain.storage.checkpoint import Checkpoint, Progress
from pretrain.storage.metrics import Line, read_metrics
from pretrain.storage.run_folder import RunFolder
from pretrain.training.start import Start

if TYPE_CHECKING:
    from pretrain.training.distributed import World
    from pretrain.training.step import Engine

log = logging.getLogger(__name__)

Listener = Callable[[Line], object]


def score_new_sets(run: ReadyRun, folder: RunFolder, engine: "Engine", progress: Progress) -> None:
    """A set that joins a run late is scored on the starting model, and on the weights so far."""
    if not progress.step:
        return
    world = engine.world
    scored = world.on_rank_zero(lambda: {line.get("set") for line in read_metrics(folder.metrics)})
    new = {name: corpus for name, corpus in run.data.valid.items() if name not in scored}
    if not new:
        return
    data = replace(run.data, valid=new, test={})
    at_start = _starting_engine(run, world)
    if at_start:
        _log_scores(run, folder.metrics, data, at_start, Progress(stage=run.plan.stages[0].name))
    if not progress.unscored:
        _log_scores(run, folder.metrics, data, engine, progress)


def test_the_best(
    run: ReadyRun, folder: RunFolder, world: "World", listeners: list[Listener]
) -> None:
    """A run that patience ended hands over its best weights, so the test sets score those."""
    best = Checkpoint(world.on_rank_zero(lambda: checkpoint.find(folder.path, best=True).path))
    engine = replace(run, start=Start.resuming(best, run.settings)).engine(world)
    progress = replace(best.progress, ends_stage=True)
    _log_scores(run, folder.metrics, replace(run.data, valid={}), engine, progress, listeners)


def _starting_engine(run: ReadyRun, world: "World") -> "Engine | None":
    """None, if the starting model is gone or has another vocabulary."""
    if run.spec.start.new_vocabulary:
        return None
    try:
        start = world.rank_zero_first(
            lambda: Start.again(run.spec, run.data.tokenizer, run.settings.cache_dir)
        )
        return replace(run, start=start).engine(world)
    except UserError as error:
        log.warning("The starting model is not scored on the new text: %s", error)
        return None


def _log_scores(
    run: ReadyRun,
    metrics: Path,
    data: Data,
    engine: "Engine",
    progress: Progress,
    listeners: list[Listener] | None = None,
) -> None:
    from pretrain.training.monitor import Monitor
    from pretrain.training.validation import Validator

    validator = Validator.of_plan(run.plan, data, engine, run.settings.eval_rows)
    monitor = Monitor(metrics, run.plan, progress, listeners or [])
    # A labelled task has held-out rows of its own, which are in the log already.
    validator.sets = [one for one in validator.sets if one.name in data.valid | data.test]
    new_heads = None if progress.step else engine.model.new_heads
    for scores in validator.run(with_test=True, new_heads=new_heads):
        if engine.world.is_rank_zero:
            monitor.log_scores(scores.split, scores.name, scores.losses, scores.metrics)
