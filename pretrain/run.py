"""A run from end to end: find its past, fetch and prepare, train, export, score and report.

torch is imported only once the quick checks have passed, so that a mistake in the settings is answered at once.
"""

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from data_utils.support import hub
from data_utils.support.errors import UserError
from data_utils.support.files import locked
from data_utils.support.ranks import world_size
from data_utils.tokenizing.tokenizer import load_tokenizer
from pretrain.batching.corpora import Data, check_paths, load_data, log_passes, measured
from pretrain.handoff import Scorer, export_final
from pretrain.planning import config
from pretrain.planning.plan import Plan
from pretrain.planning.settings import Settings
from pretrain.storage import checkpoint, identity
from pretrain.storage.checkpoint import Checkpoint, Progress, RunRecord, StartRecord
from pretrain.storage.history import Line, read_metrics
from pretrain.storage.resumption import Resumption
from pretrain.storage.run_folder import RunFolder
from pretrain.training import trackers
from pretrain.training.start import Origin, has_tokenizer
from pretrain.training.stopping import Stopper

if TYPE_CHECKING:
    from pretrain.training.distributed import World
    from pretrain.training.step import Engine

log = logging.getLogger(__name__)

Listener = Callable[[Line], object]


def train(settings: Settings, on_log: Listener | None = None) -> Path:
    """Train, or resume, the run in `settings.save`, and return the folder of its final model.

    Under torchrun, every rank calls this, and rank 0 calls `on_log` with each new line of the metrics.
    Raises `Stopped` after a signal or the time limit, with a checkpoint saved.
    """
    return train_until(Stopper(settings.time_limit), settings, on_log)


def metrics(run: str | Path) -> list[Line]:
    """Every line that a run has logged so far."""
    (folder := RunFolder(run)).record()
    return read_metrics(folder.metrics)


def plan(settings: Settings) -> dict[str, Any]:
    """A run's stages, budgets and steps, as `python -m pretrain plan --json` prints them."""
    return Plan(with_budgets(settings)).to_json()


def with_budgets(settings: Settings) -> Settings:
    """The settings with `passes` turned into tokens, for which the corpora are prepared if they are there."""
    if config.is_sized(settings):
        return settings
    try:
        check_paths(settings, nominal := Plan(settings))
    except UserError as error:
        log.warning(
            "passes depends on the corpus, so these figures are for one of 10M tokens: %s", error
        )
        return settings
    return measured(settings, Origin.find(settings, nominal, weights=False).tokenizer)


def train_until(stopper: Stopper, settings: Settings, on_log: Listener | None = None) -> Path:
    if not settings.save:
        raise UserError("the run needs a folder. Give save, as in --save runs/first.")
    folder = RunFolder(settings.save)
    with ExitStack() as held:

        def claim() -> Resumption:
            check_paths(settings, Plan(settings))
            trackers.check_installed(settings)
            if folder.path.exists() and not folder.path.is_dir():
                raise UserError(f"save is {folder.path}, which is a file. Give a folder.")
            held.enter_context(
                locked(folder.path / "run", busy=f"another run is using {folder.path} right now.")
            )
            return Resumption.find(folder, settings)

        # With several ranks this waits until they are joined, so that a refusal reaches them all.
        claimed = claim() if world_size() == 1 else None

        from pretrain.reporting.report import write_report

        with joined(settings) as world:
            past = claimed or world.on_rank_zero(claim)
            scorer = (
                world.rank_zero_first(lambda: Scorer(settings, folder))
                if settings.glue is not None
                else None
            )
            _train(Prepared.of(settings, past, world), past, folder, stopper, on_log)
            world.on_rank_zero(lambda: export_final(folder))
            stage_folders = world.on_rank_zero(scorer.export_stages) if scorer else {}
        try:
            if scorer:
                scorer.score(stage_folders)
        finally:
            if world.is_rank_zero:
                write_report([folder.path])
    return folder.model


@contextmanager
def joined(settings: Settings) -> Iterator["World"]:
    from pretrain.training.distributed import World

    with World(settings).joined() as world:
        yield world


@dataclass
class Prepared:
    """All that a run needs before its first step, fetched and built."""

    settings: Settings
    plan: Plan
    start: Origin
    data: Data
    world: "World"

    @classmethod
    def of(cls, given: Settings, past: Resumption, world: "World") -> "Prepared":
        settings = past.adopted_by(given)
        start = world.rank_zero_first(lambda: _find_start(settings, past, world.size))
        if not config.is_sized(settings):
            settings = past.adopted_by(
                world.on_every_rank(lambda: measured(settings, start.tokenizer))
            )
        plan = past.plan(settings)
        plan.warn()
        log.info("%s", plan)
        keys = identity.store_keys(past.record["data"]) if past.record else []
        data = world.on_every_rank(lambda: load_data(settings, plan, start.tokenizer, keys))
        return cls(settings, plan, start, data, world)

    def engine(self) -> "Engine":
        from pretrain.training.step import Engine

        return Engine(
            self.world.on_every_rank(lambda: self.start.model(self.settings, self.plan)),
            self.settings,
            self.world,
        )

    def workers(self) -> int:
        return (
            2 * (self.world.device.type == "cuda")
            if self.settings.num_workers is None
            else self.settings.num_workers
        )


def _find_start(settings: Settings, past: Resumption, ranks: int) -> Origin:
    """The starting model, which may need a download. The quicker checks come first."""
    plan = Plan(settings)
    for step in plan.kinds_of_step():
        if (
            most := step.stage.batch_size
            // (1 + any(plan.tasks[name].paired for name in step.tasks))
        ) < ranks:
            raise UserError(
                f"batch_size {step.stage.batch_size} in {step.stage.name} has work for {most} ranks, not {ranks}. "
                "It counts the rows of all ranks together: raise it, or start fewer processes."
            )
    if past.checkpoint and not Path(past.checkpoint).exists():
        raise UserError(
            f"{past.checkpoint} is not on this node. To resume, every node must see the save folder."
        )
    start = Origin.find(
        settings, plan, Checkpoint(Path(past.checkpoint)) if past.checkpoint else None
    )
    start.config(settings, plan)
    return start


def _train(
    run: Prepared, past: Resumption, folder: RunFolder, stopper: Stopper, on_log: Listener | None
) -> None:
    from pretrain.training.loop import Trainer
    from pretrain.training.monitor import Monitor
    from pretrain.training.saving import Saver
    from pretrain.training.validation import Validator

    settings, plan, data, world = run.settings, run.plan, run.data, run.world
    record = _agree_on_record(run, past)
    resumed = run.start.checkpoint if past.checkpoint else None
    progress = _progress(run, past, record, resumed)
    own = None if past.branches else resumed
    if own and progress.step == plan.steps and not progress.unscored:
        log.info("This run is finished. To train on, append to its stages or give --add-tasks.")
        world.on_rank_zero(lambda: folder.begin(record, settings, plan, resumed))
        return

    log_passes(plan, data)
    engine = run.engine()
    if resumed:
        _restore(engine, resumed)

    with ExitStack() as stack:
        stack.enter_context(stopper.listening())
        world.on_rank_zero(lambda: folder.begin(record, settings, plan, resumed))
        monitor = None
        if world.is_rank_zero:
            sinks = stack.enter_context(
                trackers.open_trackers(settings, folder.path, record["id"], progress.step)
            )
            monitor = Monitor(folder.metrics, plan, progress, [*sinks, on_log] if on_log else sinks)
            stack.enter_context(monitor.showing())
        Trainer(
            settings=settings,
            plan=plan,
            batcher=data.batcher,
            workers=run.workers(),
            engine=engine,
            validator=Validator(plan, data, engine, settings.eval_rows),
            saver=Saver(folder, record, engine, data.tokenizer, settings.keep_checkpoints, own),
            stopper=stopper,
            monitor=monitor,
            progress=progress,
        ).run(save_first=past.branches)  # so that a branch soon needs its parent no more
    if progress.ended_early and data.test:
        _test_the_best(run, folder, on_log)


def _agree_on_record(run: Prepared, past: Resumption) -> RunRecord:
    settings, text = run.settings, identity.of_data(run.plan, run.data)
    if settings.patience and not run.data.valid:
        raise UserError(
            "patience watches the validation loss, but nothing is held out. Give valid_data or a split."
        )
    record = run.world.on_rank_zero(
        lambda: past.next_record(settings, run.plan, text, _start_record(run, past))
    )
    if run.world.all_reduce_max(text != record["data"]):
        raise UserError(
            "another node has other text than rank 0's. Give every node the same files."
        )
    if past.branches:
        changes = "; ".join(record["parent"]["changes"]) or "nothing is changed"
        log.info("Branching from %s: %s", past.checkpoint, changes)
    return record


def _start_record(run: Prepared, past: Resumption) -> StartRecord:
    if past.record and past.checkpoint:
        return {key: past.record.get(key) for key in StartRecord.__annotations__}  # type: ignore[return-value]
    settings, start = run.settings, run.start
    own = (
        load_tokenizer(start.folder, settings.cache_dir)
        if start.folder and has_tokenizer(start.folder)
        else None
    )
    return {
        "init_commit": hub.fetch_model(settings.init, settings.cache_dir).commit
        if settings.init
        else None,
        "init_content": identity.model_content(settings.init) if settings.init else None,
        "init_checkpoint": str(start.checkpoint.path) if start.checkpoint else None,
        "new_vocabulary": own is not None and own.vocab() != start.tokenizer.vocab(),
    }


def _progress(
    run: Prepared, past: Resumption, record: RunRecord, resumed: Checkpoint | None
) -> Progress:
    if not resumed or not past.record:
        return Progress(stage=run.plan.stages[0].name)
    progress = replace(resumed.progress)
    if (
        past.branches and progress.step
    ):  # its stage may now end here, or no longer; and its best is its own
        ends = run.plan.ends_stage_at(progress.step)
        progress.unscored |= ends and not progress.ends_stage
        progress.ends_stage, progress.best_loss = ends, progress.valid_loss
    if past.branches or record["appended_at"] != past.record["appended_at"]:
        progress.stale_validations = 0
    progress.ended_early = progress.out_of_patience(run.settings.patience, run.plan.steps)
    return progress


def _restore(engine: "Engine", resumed: Checkpoint) -> None:
    from safetensors.torch import load_file

    state = load_file(resumed.path / checkpoint.OPTIMIZER)
    for name, parameter in engine.model.named_parameters():
        if (
            state.get(f"{name}/exp_avg", parameter).shape != parameter.shape
        ):  # a branch's options gave it a new head
            state = {
                key: value
                for key, value in state.items()
                if key.split(".")[0] != name.split(".")[0]
            }
    engine.optimizer.load_state(state)
    if resumed.progress.scaler:
        engine.scaler.load_state_dict(resumed.progress.scaler)
    log.info("Resuming from %s", resumed.path)


def _test_the_best(run: Prepared, folder: RunFolder, on_log: Listener | None) -> None:
    """A run that patience ended hands over its best weights, so those are the ones to score on the test sets."""
    from pretrain.training.monitor import Monitor
    from pretrain.training.validation import Validator

    best = Checkpoint(run.world.on_rank_zero(lambda: checkpoint.find(folder.path, best=True).path))
    engine = replace(run, start=Origin.find(run.settings, run.plan, best)).engine()
    monitor = Monitor(
        folder.metrics,
        run.plan,
        replace(best.progress, ends_stage=True),
        [on_log] if on_log else [],
    )
    for scores in (
        Validator(run.plan, replace(run.data, valid={}), engine, run.settings.eval_rows).run(
            with_test=True
        )
    ):
        if run.world.is_rank_zero:
            monitor.log_scores(scores.split, scores.name, scores.losses, scores.metrics)
