"""`check`: a few real steps of each shape in the plan, and from them what the whole run will cost. It writes no run."""

import gc
import logging
import sys
import time
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from data_utils.support.console import table
from data_utils.support.errors import UserError
from data_utils.support.options import format_count
from pretrain.batching.corpora import check_paths, log_passes, passes_over
from pretrain.planning.plan import Plan, Step
from pretrain.planning.settings import Settings
from pretrain.run import Prepared, joined
from pretrain.storage.resumption import Resumption

if TYPE_CHECKING:
    from pretrain.training.step import Engine

log = logging.getLogger(__name__)

WARM_UP_STEPS = 2  # the first makes the optimiser's state, and either may compile
TIMED_S, FEWEST_STEPS, MOST_STEPS = 3.0, 2, 50  # for each shape


@dataclass
class Forecast:
    device: str
    ranks: int
    precision: str
    attention: str
    tokens_per_s: float
    peak_memory_bytes: int  # of a rank: on its GPU, or else resident
    seconds: float  # to start, train, validate and export; not to prepare the text or to fine-tune
    passes: dict[str, float]

    def __str__(self) -> str:
        hours, seconds = divmod(round(self.seconds), 3600)
        rows = [
            ["attention", self.attention],
            ["speed", f"{format_count(self.tokens_per_s)} tokens/s"],
            ["peak memory", f"{self.peak_memory_bytes / 1e9:.2f} GB a rank"],
            [
                "the whole run",
                f"{hours} h {seconds // 60} min"
                if hours
                else f"{seconds // 60} min {seconds % 60} s",
            ],
            *(
                [f"passes over {name}", f"{count:,.3g}" if count < 1000 else f"{count:,.0f}"]
                for name, count in self.passes.items()
            ),
        ]
        return table(["device", f"{self.ranks} x {self.device}, {self.precision}"], rows, left=2)


def check(settings: Settings) -> Forecast:
    """Under torchrun, every rank calls this."""
    check_paths(settings, Plan(settings))
    began = time.perf_counter()
    with joined(settings) as world:
        import torch

        from pretrain.training import loop  # noqa: F401 (a run pays for these imports too)

        starting_s = time.perf_counter() - began
        run = Prepared.of(settings, Resumption(), world)
        log_passes(run.plan, run.data)
        began = time.perf_counter()
        engine = run.engine()
        starting_s += 3 * (
            time.perf_counter() - began
        )  # the last save and the export cost about as much again each

        training_s, paths, step_s = 0.0, set(), dict[object, float]()
        for step, count in _kinds(run.plan):
            stage = step.stage
            if (
                shape := (step.tasks, stage.style, stage.batch_size, stage.micro_batch_size)
            ) not in step_s:
                step_s[shape] = _time_or_advise(run, engine, step)
                paths.add(engine.model.encoder.attention)
                log.info("%s, %s: %.3g s a step", stage.name, "+".join(step.tasks), step_s[shape])
            training_s += count * step_s[shape]
        on_gpu = world.device.type == "cuda"
        return Forecast(
            device=torch.cuda.get_device_name(world.device) if on_gpu else world.device.type,
            ranks=world.size,
            precision=engine.precision,
            attention=" and ".join(sorted(paths)),
            tokens_per_s=round(run.plan.tokens / training_s, 1),
            seconds=round(starting_s + training_s + _validating_s(run, engine), 1),
            peak_memory_bytes=world.all_reduce_max(
                torch.cuda.max_memory_reserved() if on_gpu else _peak_resident_bytes()
            ),
            passes={
                run.plan.name_of(source): count
                for source, count in passes_over(run.plan.stages, run.data.batcher.corpora).items()
            },
        )


def _kinds(plan: Plan) -> list[tuple[Step, int]]:
    """A step of each kind, and how many such the plan has."""
    counts = [count for stage in plan.stages for count in stage.entries.values()]
    steps = [
        replace(step, trained=plan.always if plan.no_aux else step.tasks)
        for step in plan.kinds_of_step()
    ]
    return list(zip(steps, counts, strict=True))


def _time_or_advise(run: Prepared, engine: "Engine", step: Step) -> float:
    """The seconds of a step. If it does not fit in memory, the error names a micro-batch that was seen to."""
    asked = step.stage
    rows = min(asked.micro_batch_size or asked.batch_size, -(-asked.batch_size // run.world.size))
    while True:
        try:
            seconds = _step_s(run, engine, step)
            break
        except UserError as error:
            if (
                "out of memory" not in str(error) or run.world.size > 1
            ):  # ranks could not agree to try again
                raise
        if rows <= run.data.batcher.rows_per_unit(step):
            raise UserError(
                f"{asked.name} does not fit in memory even with {rows} row(s) in a forward pass. "
                "Try --checkpoint-activations, --freeze-layers or a lower seq_length."
            )
        rows //= 2
        step = replace(step, stage=replace(asked, micro_batch_size=rows))
        engine.model.zero_grad()
        gc.collect()
    if step.stage != asked:
        raise UserError(
            f"{asked.name} does not fit in memory as it is. It does with --micro-batch-size {rows}."
        )
    return seconds


def _step_s(run: Prepared, engine: "Engine", step: Step) -> float:
    from pretrain.training.step import fetch

    batcher, world = run.data.batcher, run.world

    def timed(first: int, count: int) -> float:
        building_s, began, results = 0.0, time.perf_counter(), []
        for number in range(first, first + count):
            one, before = (
                replace(step, number=step.number + number % step.stage.steps),
                time.perf_counter(),
            )
            batches = batcher.batches(one, world.rank, world.size)
            building_s += time.perf_counter() - before
            results.append(engine.train(one, batches, batcher.micro_batches(one, world.size)))
        fetch(results)
        seconds = time.perf_counter() - began
        if (
            run.workers() and world.device.type == "cpu"
        ):  # a GPU went on with one step while we built the next
            seconds = max(seconds - building_s, building_s / run.workers())
        return seconds / count

    for number in range(WARM_UP_STEPS):
        seconds = timed(number, 1)
    return timed(
        WARM_UP_STEPS,
        world.all_reduce_max(min(max(round(TIMED_S / seconds), FEWEST_STEPS), MOST_STEPS)),
    )


def _validating_s(run: Prepared, engine: "Engine") -> float:
    """One batch of each task on each set is timed."""
    from pretrain.training.loop import STEPS_BETWEEN_VALIDATIONS
    from pretrain.training.validation import Validator

    plan, every, sets = run.plan, run.settings.eval_tokens, len(run.data.valid)
    rows = min(plan.stages[0].batch_size, run.settings.eval_rows)
    validator = Validator(plan, run.data, engine, rows)
    began = time.perf_counter()
    validator.run(True, int)
    each_set_s = (
        (time.perf_counter() - began)
        / (sets + len(run.data.test) or 1)
        * -(-run.settings.eval_rows // rows)
    )
    between = (
        plan.tokens // every
        if every
        else sum(one.steps // STEPS_BETWEEN_VALIDATIONS for one in plan.stages)
    )
    return each_set_s * (
        sets * min(1 + len(plan.stages) + between, 1 + plan.steps) + len(run.data.test)
    )


def _peak_resident_bytes() -> int:
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )
