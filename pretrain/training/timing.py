"""Times a few real steps and a small validation, and scales them up to a whole run."""

import gc
import logging
import math
import time
from dataclasses import dataclass, field, replace

from data_utils.support.errors import UserError
from pretrain.batching.batcher import Batcher
from pretrain.batching.data import Data
from pretrain.planning.plan import Plan, Step
from pretrain.planning.settings import RunSettings
from pretrain.training.loop import STEPS_BETWEEN_VALIDATIONS
from pretrain.training.step import Engine, OutOfMemory, fetch
from pretrain.training.validation import Validator

log = logging.getLogger(__name__)

WARM_UP_STEPS = 2  # The first makes the optimiser's state, and either may compile.
TIMED_S = 3.0  # Each shape is timed for about this long, within these numbers of steps.
MIN_STEPS = 1
MAX_STEPS = 50


@dataclass
class TrainingTime:
    steps_s: float = 0.0  # All of the plan's steps, at full speed.
    warm_up_s: float = 0.0  # The extra time of each shape's first steps, as for compiling.
    attention_paths: set[str] = field(default_factory=set)


def time_training(engine: Engine, plan: Plan, batcher: Batcher, *, workers: int) -> TrainingTime:
    """Train a few steps of each shape in the plan, which changes the engine's weights."""
    timer = _StepTimer(engine, replace(batcher, max_pass_tokens=engine.max_pass_tokens), workers)
    total = TrainingTime()
    seconds_by_shape: dict[object, float] = {}
    for step, count in plan.step_counts():
        stage = step.stage
        shape = (step.tasks, stage.style, stage.batch_size, stage.micro_batch_size)
        if shape not in seconds_by_shape:
            seconds, warm_up_s = timer.measure_or_advise(step)
            log.info("%s, %s: %.3g s a step", stage.name, "+".join(step.tasks), seconds)
            seconds_by_shape[shape] = seconds
            total.warm_up_s += warm_up_s
            total.attention_paths.add(engine.model.encoder.attention)
        total.steps_s += count * seconds_by_shape[shape]
    return total


def time_validations(engine: Engine, plan: Plan, data: Data, settings: RunSettings) -> float:
    """Return the seconds of all of a run's validations, from one batch of each task on each set."""
    rows = min(plan.stages[0].batch_size, settings.eval_rows)
    validator = Validator.of_plan(plan, data, engine, rows)

    def seconds_for_all_sets() -> float:
        began = time.perf_counter()
        validator.run(with_test=True)
        return time.perf_counter() - began

    # The first validation may compile, which a run pays for only once.
    first_s = seconds_for_all_sets()
    later_s = seconds_for_all_sets()
    token_s = later_s / max(validator.tokens(with_test=True), 1)

    if settings.eval_tokens:
        within_stages = plan.tokens // settings.eval_tokens
    else:
        within_stages = sum(stage.step_count // STEPS_BETWEEN_VALIDATIONS for stage in plan.stages)
    # Besides the last one, which adds the test sets, there is one at the start of each stage.
    earlier = min(len(plan.stages) + within_stages, plan.steps)
    tokens = earlier * validator.tokens(with_test=False) + validator.tokens(with_test=True)
    return max(first_s - later_s, 0) + token_s * tokens * math.ceil(settings.eval_rows / rows)


@dataclass
class _StepTimer:
    engine: Engine
    batcher: Batcher
    workers: int

    def measure_or_advise(self, step: Step) -> tuple[float, float]:
        """As `_measure`. If the step does not fit in memory, name a micro-batch that does."""
        try:
            return self._measure(step)
        except OutOfMemory:
            if self.engine.world.size > 1:  # The ranks could not agree to try again.
                raise
        rows = max(map(len, self.batcher.micro_batches(step, 1)[0]))
        while rows > self.batcher.rows_per_unit(step):
            rows //= 2
            if self._fits(replace(step, stage=step.stage.replace(micro_batch_size=rows))):
                raise UserError(
                    f"{step.stage.name} does not fit in memory as it is. "
                    f"It does with --micro-batch-size {rows}."
                )
        raise UserError(
            f"{step.stage.name} does not fit in memory even with {rows} row(s) in a forward pass. "
            "Try --checkpoint-activations, --freeze-layers or a lower seq_length."
        )

    def _fits(self, step: Step) -> bool:
        self.engine.model.zero_grad()
        gc.collect()
        try:
            self._time(step, range(WARM_UP_STEPS))
        except OutOfMemory:
            return False
        return True

    def _measure(self, step: Step) -> tuple[float, float]:
        """Return the seconds of such a step, and the extra seconds spent on warming up."""
        warm_up = [self._time(step, range(n, n + 1)) for n in range(WARM_UP_STEPS)]
        count = min(max(round(TIMED_S / warm_up[-1]), MIN_STEPS), MAX_STEPS)
        count = self.engine.world.all_reduce_max(count)
        seconds = self._time(step, range(WARM_UP_STEPS, WARM_UP_STEPS + count)) / count
        return seconds, max(sum(warm_up) - WARM_UP_STEPS * seconds, 0)

    def _time(self, first: Step, offsets: range) -> float:
        """Return the seconds that the steps at these offsets from `first` take in a run."""
        world = self.engine.world
        began = time.perf_counter()
        building_s = 0.0
        results = []
        for offset in offsets:
            step = replace(first, number=first.number + offset % first.stage.step_count)
            building_began = time.perf_counter()
            batches = self.batcher.batches(step, world.rank, world.size)
            building_s += time.perf_counter() - building_began
            shares = self.batcher.micro_batches(step, world.size)
            results.append(self.engine.train(step, batches, shares))
        fetch(results)
        seconds = time.perf_counter() - began
        # In a real run, workers build batches during the step. On a CPU these did not overlap.
        if self.workers and world.device.type == "cpu":
            return max(seconds - building_s, building_s / self.workers)
        return seconds
