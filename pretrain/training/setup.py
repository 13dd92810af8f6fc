"""Prepares a run for its first step: its starting model, corpora, spec and plan."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, TypeVar

from data_utils.support.errors import UserError
from pretrain.batching.corpora import RangeFinder, check_paths, open_corpora
from pretrain.batching.data import Data, data_for
from pretrain.planning.continuation import Past, continue_from
from pretrain.planning.loading import LABELS_NEED_TRAINING, apply_start_block, make_tasks
from pretrain.planning.plan import Plan
from pretrain.planning.resolving import AUTO_SETTINGS, resolve
from pretrain.planning.settings import AUTO, Settings
from pretrain.planning.sources import Corpora
from pretrain.planning.spec import RunSpec, StageSpec, TaskSpec
from pretrain.planning.stages import StageCompiler, tasks_of
from pretrain.storage import upgrade
from pretrain.storage.checkpoint import Checkpoint
from pretrain.tasks.base import Context, Task
from pretrain.tasks.search.untrained import Untrained
from pretrain.text.example import Vocabulary
from pretrain.training.start import Start

if TYPE_CHECKING:
    from pretrain.training.distributed import World
    from pretrain.training.step import Engine

log = logging.getLogger(__name__)

T = TypeVar("T")
TASK_FILES = {"data", "valid_data"}  # These files may move if the task has a digest of them.


class OneProcess:
    """A stand-in for `World` that does not import torch, for commands that train nothing."""

    size = 1
    device = "cpu"

    def on_every_rank(self, work: Callable[[], T]) -> T:
        return work()

    rank_zero_first = on_every_rank
    on_rank_zero = on_every_rank


@dataclass
class ReadyRun:
    settings: Settings  # With numbers in place of `auto`.
    start: Start
    plan: Plan
    data: Data

    @property
    def spec(self) -> RunSpec:
        return self.plan.spec

    def engine(self, world: "World") -> "Engine":
        from pretrain.training.step import Engine

        model = world.on_every_rank(lambda: self.start.model(self.settings, self.plan.tasks))
        cpu_bf16 = self.spec.cpu_bf16 and _suits_cpu_bf16(self.settings, self.start, world)
        return Engine(model, self.settings, world, cpu_bf16)

    def workers(self, world: "World") -> int:
        """Return how many processes build this rank's batches."""
        if self.settings.num_workers is not None:
            return self.settings.num_workers
        return 2 if world.device.type == "cuda" else 0


def set_up(
    settings: Settings,
    past: Past | None = None,
    world: "World | OneProcess | None" = None,
    find_eval_passages: RangeFinder | None = None,
) -> ReadyRun:
    """Fetch the starting model, prepare the text, and plan the run.

    Args:
        past: The run to resume or branch from.
        world: The ranks. Without it, the model's weights are not downloaded.
        find_eval_passages: Finds the passages to keep out of training because they will be scored.
    """
    weights = world is not None
    ranks = world or OneProcess()
    stored = past.spec if past else None
    start = ranks.rank_zero_first(lambda: _find_start(settings, past, weights=weights))
    from_embedder = stored.starts_from_embedder if stored else start.is_embedder
    has_trained = stored is not None and Untrained.name not in stored.tasks
    settings = apply_start_block(settings, is_embedder=from_embedder, has_trained=has_trained)
    corpora = ranks.on_every_rank(
        lambda: open_corpora(
            settings, start.tokenizer, stored.data if stored else None, find_eval_passages
        )
    )
    settings, requested = resolve(settings, start.size, corpora, stored, ranks.size)
    stages = requested.stages
    tasks = make_tasks(settings)
    used = tasks_of(stages, tasks, no_aux=settings.no_aux)
    vocabulary = Vocabulary(start.tokenizer)
    context = Context(
        vocabulary=vocabulary,
        stores=[corpus.store for corpus in corpora.train.values()],
        styles=[stage.style for stage in stages],
        phrase_file=settings.phrase_file,
        cache_dir=settings.cache_dir,
        models=start.frozen_models(settings, past, stages[-1].name),
        folder=start.folder,
        device=str(ranks.device) if weights else None,
        starts_from_embedder=from_embedder,
        sentence_files=partial(start.sentence_files, settings),
    )

    def set_up_tasks() -> None:
        for task in used.values():
            task.set_up(context)

    ranks.on_every_rank(set_up_tasks)

    def final_spec() -> RunSpec:
        spec = requested.replace(
            start=start.spec(settings, stored),
            starts_from_embedder=from_embedder,
            cpu_bf16=stored.cpu_bf16 if stored else _suits_cpu_bf16(settings, start, ranks),
            tasks={name: _task_spec(task) for name, task in used.items()},
        )
        if not past:
            return spec
        earlier = past.spec
        if settings.teacher:
            earlier = upgrade.teacher_digests(earlier, context.model_folder("teacher"))
        compiler = StageCompiler(settings, tasks, corpora.names)
        counts_passes = bool(settings.passes or settings.task_data)
        return continue_from(
            replace(past, spec=earlier), spec, compiler, counts_passes=counts_passes
        )

    plan = Plan(ranks.on_rank_zero(final_spec), tasks)
    ranks.on_every_rank(lambda: _check_same_text(plan.spec, corpora, used))
    data = data_for(plan, corpora, vocabulary, past.step if past else 0)
    _check_batch_fills_ranks(plan, data, ranks.size)
    if weights:
        start.config(settings)
    return ReadyRun(_with_stored_split_and_warmups(settings, plan.spec), start, plan, data)


def compile_stages(settings: Settings) -> list[StageSpec]:
    """Return a new run's stages. The model and the text are read only if they affect these."""
    if settings.labels:
        raise UserError(LABELS_NEED_TRAINING)
    has_auto = any(getattr(settings, name) == AUTO for name in AUTO_SETTINGS)
    has_block = settings.for_encoder or settings.for_embedder
    if not (has_auto or has_block or settings.budget_depends_on_corpus):
        return resolve(settings)[1].stages
    try:
        check_paths(settings)
    except UserError as error:
        log.warning(f"This plan depends on the corpus, so it is for one of 10M tokens: {error}")
        return resolve(settings)[1].stages
    start = Start.fetch(settings, weights=False)
    settings = apply_start_block(settings, is_embedder=start.is_embedder)
    return resolve(settings, start.size, open_corpora(settings, start.tokenizer))[1].stages


def _suits_cpu_bf16(settings: Settings, start: Start, world: "World | OneProcess") -> bool:
    if isinstance(world, OneProcess):
        return False
    from backbones.device import trains_in_cpu_bf16

    return trains_in_cpu_bf16(settings.precision, world.device, start.size(settings).width)


def _find_start(settings: Settings, past: Past | None, *, weights: bool) -> Start:
    if not past or not past.checkpoint:
        return Start.fetch(settings, weights=weights)
    if not past.checkpoint.exists():
        raise UserError(
            f"{past.checkpoint} is not on this node. "
            "To resume, every node must see the save folder."
        )
    return Start.resuming(Checkpoint(past.checkpoint), settings)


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


def _check_batch_fills_ranks(plan: Plan, data: Data, ranks: int) -> None:
    for step in plan.kinds_of_step():
        stage = step.stage
        most = stage.batch_size // data.batcher.rows_per_unit(step)
        if most < ranks:
            raise UserError(
                f"batch_size {stage.batch_size} in {stage.name} has work for {most} ranks, not "
                f"{ranks}. It counts the rows of all ranks together: raise it, or start fewer "
                "processes."
            )


def _with_stored_split_and_warmups(settings: Settings, spec: RunSpec) -> Settings:
    """Return the settings with the split and the warm-ups that the spec has fixed."""
    stages = [
        given.model_copy(update={"rewarm": stage.rewarm})
        for given, stage in zip(settings.stages or [], spec.asked_stages, strict=True)
    ]
    return settings.replace(stages=stages, split=spec.data.split)
