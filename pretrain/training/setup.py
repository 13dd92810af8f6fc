"""From a request to a run that is ready for its first step: its start, corpora, spec and plan."""

import secrets
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from data_utils.support.errors import UserError
from pretrain.batching.corpora import Corpora, StoreFilter, open_corpora
from pretrain.batching.data import Data, data_for
from pretrain.planning.continuation import Past, continue_from
from pretrain.planning.fitting import fit
from pretrain.planning.plan import Plan
from pretrain.planning.request import Request, make_tasks
from pretrain.planning.settings import ModelSettings, OptimiserSettings, VocabularySettings
from pretrain.planning.spec import RunSpec, TaskSpec
from pretrain.planning.stages import StageCompiler, tasks_of
from pretrain.storage import checkpoint
from pretrain.storage.checkpoint import ENCODER, Checkpoint
from pretrain.tasks.base import Context, Task
from pretrain.text.example import Vocabulary
from pretrain.training.start import Start

if TYPE_CHECKING:
    from pretrain.training.distributed import World
    from pretrain.training.step import Engine

T = TypeVar("T")
TASK_FILES = {"data", "valid_data"}  # A task that has a digest may move these.


class OneProcess:
    """Stands in for the ranks in the commands that train nothing, which so need no torch."""

    size = 1
    device = "cpu"

    def on_every_rank(self, work: Callable[[], T]) -> T:
        return work()

    rank_zero_first = on_every_rank
    on_rank_zero = on_every_rank


@dataclass
class ReadyRun:
    settings: Request  # with numbers throughout
    start: Start
    plan: Plan
    data: Data

    @property
    def spec(self) -> RunSpec:
        return self.plan.spec

    def engine(self, world: "World") -> "Engine":
        from pretrain.training.step import Engine

        model = world.on_every_rank(lambda: self.start.model(self.settings, self.plan.tasks))
        return Engine(model, self.settings, world)

    def workers(self, world: "World") -> int:
        """How many processes build this rank's batches."""
        if self.settings.num_workers is not None:
            return self.settings.num_workers
        return 2 if world.device.type == "cuda" else 0


def set_up(
    request: Request,
    past: Past | None = None,
    world: "World | OneProcess | None" = None,
    without_scored: StoreFilter | None = None,
) -> ReadyRun:
    """Fetch, prepare and compile what a run needs. With no `world`, fetch no weights."""
    weights = world is not None
    ranks = world or OneProcess()
    known = past.spec if past else None
    start = ranks.rank_zero_first(lambda: _find_start(request, past, weights=weights))
    from_embedder = known.starts_from_embedder if known else start.is_embedder
    request = request.suited_to(embedder=from_embedder)
    corpora = ranks.on_every_rank(
        lambda: open_corpora(
            request, start.tokenizer, known.data if known else None, without_scored
        )
    )
    settings, automatic = fit(
        request,
        corpora.by_source,
        partial(start.size, request),
        known.automatic if known else {},
        ranks.size,
    )
    tasks = make_tasks(settings)
    compiler = StageCompiler(settings, tasks, corpora.names)
    stages = compiler.compile()
    used = tasks_of(stages, tasks, no_aux=settings.no_aux)
    vocabulary = Vocabulary(start.tokenizer)
    context = Context(
        vocabulary=vocabulary,
        stores=[corpus.store for corpus in corpora.train.values()],
        styles=[stage.style for stage in stages],
        phrase_file=settings.phrase_file,
        cache_dir=settings.cache_dir,
        keep_layers=settings.keep_layers,
        models=_frozen_models(start, past, stages[-1].name) | _teacher(settings, past),
        folder=start.folder,
        device=str(ranks.device) if weights else None,
        starts_from_embedder=from_embedder,
        sentence_files=partial(start.sentence_files, settings),
    )

    def set_up_tasks() -> None:
        for task in used.values():
            task.set_up(context)

    ranks.on_every_rank(set_up_tasks)

    def agreed_spec() -> RunSpec:
        spec = RunSpec(
            id=secrets.token_hex(8),
            start=start.spec(settings),
            model=settings.section(ModelSettings),
            vocabulary=settings.section(VocabularySettings),
            optimizer=settings.section(OptimiserSettings),
            data=corpora.spec,
            tasks={name: _task_spec(task) for name, task in used.items()},
            eval_rows=settings.eval_rows,
            no_aux=settings.no_aux,
            final_mask_rate=settings.final_mask_rate,
            starts_from_embedder=from_embedder,
            automatic=automatic,
            stages=stages,
        )
        if not past:
            return spec
        return continue_from(past, spec, compiler, counts_passes=request.counts_passes)

    plan = Plan(ranks.on_rank_zero(agreed_spec), tasks)
    ranks.on_every_rank(lambda: _check_same_text(plan.spec, corpora, used))
    data = data_for(plan, corpora, vocabulary)
    _check_work_for_all(plan, data, ranks.size)
    if weights:
        start.config(settings)
    return ReadyRun(_as_decided(settings, plan.spec), start, plan, data)


def _find_start(request: Request, past: Past | None, *, weights: bool) -> Start:
    if not past or not past.checkpoint:
        return Start.fetch(request, weights=weights)
    if not past.checkpoint.exists():
        raise UserError(
            f"{past.checkpoint} is not on this node. "
            "To resume, every node must see the save folder."
        )
    return Start.resuming(Checkpoint(past.checkpoint), request)


def _frozen_models(start: Start, past: Past | None, last_stage: str) -> dict[str, str]:
    """Where the models lie that a task may ask for by their role. None is fetched until then."""
    saved = checkpoint.whole(past.checkpoint.parent) if past and past.checkpoint else []
    earlier = [one for one in saved if one.progress.ends_stage and one.progress.stage != last_stage]
    previous = {"previous": str(earlier[-1].encoder)} if earlier else {}
    return previous | _starting_model(start, past)


def _starting_model(start: Start, past: Past | None) -> dict[str, str]:
    if not past or not start.resumes:
        return {"start": str(start.folder)} if start.folder else {}
    init, began = past.spec.model.init, past.spec.start
    if began.checkpoint:
        return {"start": str(Path(began.checkpoint, ENCODER))}
    if init and began.commit:
        return {"start": f"{init.partition('@')[0]}@{began.commit}"}
    return {"start": init} if init else {}


def _teacher(settings: Request, past: Past | None) -> dict[str, str]:
    """A teacher from the hub that the run began from stays at the commit that it had then."""
    if past and past.spec.start.commit and settings.teacher == past.spec.model.init:
        return {"teacher": f"{str(settings.teacher).partition('@')[0]}@{past.spec.start.commit}"}
    return {"teacher": settings.teacher} if settings.teacher else {}


def _task_spec(task: Task) -> TaskSpec:
    digest = task.identity()
    options = task.options.model_dump(mode="json", exclude=TASK_FILES if digest else None)
    return TaskSpec(options=options, digest=digest)


def _check_same_text(spec: RunSpec, corpora: Corpora, tasks: Mapping[str, Task]) -> None:
    def keys(*kinds: dict) -> list[str]:
        return [corpus.key for kind in kinds for corpus in kind.values()]

    ours, agreed = (keys(data.train, data.valid, data.test) for data in (corpora.spec, spec.data))
    same_tasks = all(task.identity() == spec.tasks[name].digest for name, task in tasks.items())
    if ours != agreed or not same_tasks:
        raise UserError(
            "another node has other text than rank 0's. Give every node the same files."
        )


def _check_work_for_all(plan: Plan, data: Data, ranks: int) -> None:
    for step in plan.kinds_of_step():
        stage = step.stage
        most = stage.batch_size // data.batcher.rows_per_unit(step)
        if most < ranks:
            raise UserError(
                f"batch_size {stage.batch_size} in {stage.name} has work for {most} ranks, not "
                f"{ranks}. It counts the rows of all ranks together: raise it, or start fewer "
                "processes."
            )


def _as_decided(settings: Request, spec: RunSpec) -> Request:
    """The settings, with what the run has decided for itself: its split and its warm-ups."""
    stages = [
        given.model_copy(update={"rewarm": stage.rewarm})
        for given, stage in zip(settings.stages or [], spec.asked_stages, strict=True)
    ]
    return settings.replace(stages=stages, split=spec.data.split)
