"""The training loop.

Between two log lines the host only queues work for the device. A step's batches are sent one step
early, and its results are read at the next log line, validation or save.
"""

import logging
import math
import time
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, replace

from backbones.loading import MLM_HEAD, mark_untrained
from data_utils.support.errors import UserError
from data_utils.support.options import format_count
from pretrain.batching.batcher import Batch, Batcher
from pretrain.batching.prefetch import load_steps
from pretrain.planning.plan import Plan, Step
from pretrain.planning.settings import RunSettings
from pretrain.planning.spec import StageSpec
from pretrain.planning.stages import early_stopping_set
from pretrain.storage.checkpoint import Progress
from pretrain.tasks import MLM
from pretrain.training.model import Model
from pretrain.training.monitor import Monitor
from pretrain.training.saving import Saver
from pretrain.training.step import Engine, PreparedStep, StepResult, fetch
from pretrain.training.stopping import TIME_LIMIT, Diverged, Stopped, Stopper
from pretrain.training.validation import SetScores, Validator

log = logging.getLogger(__name__)

STEPS_BETWEEN_VALIDATIONS = 2000
MAX_STEPS_BETWEEN_LOGS = 100
LOG_LINES_PER_STAGE = 20

# Called on every rank before any batch of a stage is built, and again on a resume within it.
StageHook = Callable[[StageSpec, Model], None]


class _StopRequested(Exception):
    """Raised on all ranks at the same point, once any of them has been asked to stop."""

    def __init__(self, reason: int) -> None:
        self.reason = reason


@dataclass
class _QueuedStep:
    """A step whose results are still on the device."""

    step: Step
    result: StepResult
    seconds: float
    data_wait_s: float

    def totals(self) -> dict[str, float]:
        """Return what this step adds to the sums that the next log line averages."""
        result = self.result
        totals = {
            "tokens": self.step.stage.step_tokens,
            "real_tokens": result.real_tokens,
            "seconds": self.seconds,
            "waited_s": self.data_wait_s,
        }
        if result.not_finite:
            totals["skipped"] = 1
        elif result.targets:
            totals |= {"updates": 1, "grad_norm": result.grad_norm}
            totals |= {f"loss/{name}": loss for name, loss in result.losses.items()}
            totals |= {f"targets/{name}": count for name, count in result.targets.items()}
        return totals


@dataclass(kw_only=True)
class Trainer:
    settings: RunSettings
    plan: Plan
    batcher: Batcher
    workers: int
    engine: Engine
    validator: Validator
    saver: Saver
    stopper: Stopper
    monitor: Monitor | None  # Only rank 0 has one.
    progress: Progress
    before_stage: StageHook | None = None

    def __post_init__(self) -> None:
        self.batcher = replace(self.batcher, max_pass_tokens=self.engine.max_pass_tokens)
        self._world = self.engine.world
        self._queued: list[_QueuedStep] = []
        self._diverged: Diverged | None = None
        self._last_vote: Callable[[], int] = lambda: 0
        # While this is below the optimiser's count, the weights are ahead of `progress`.
        self._updates_recorded = self.engine.optimizer.steps_begun

    def run(self, *, save_first: bool = False) -> None:
        """Train to the end of the plan. If the run ends early, the last step is saved."""
        parameters = self.engine.model.trained_parameters().values()
        size = format_count(sum(parameter.numel() for parameter in parameters))
        if any(task.trains for task in self.plan.tasks.values()):
            log.info("Training %s parameters in %s", size, self.engine.precision)
        first_step = self.progress.step
        try:
            self._train_or_stop(save_first)
        except (Stopped, Diverged):
            raise
        except BaseException as error:
            if self.progress.step > first_step:
                # If this save fails too, the original error is the one to report.
                with suppress(UserError, OSError, RuntimeError):
                    self._save_after_error(error)
            raise

    def _train_or_stop(self, save_first: bool) -> None:
        try:
            self._validate_and_save(save=save_first)
            while not self.progress.ended_early and self.progress.step < self.plan.steps:
                self._train(self._prepare_stage())
            # The time limit no longer matters to a finished run, but a signal does.
            reason = self._world.all_reduce_max(self.stopper.reason())
            if reason not in (0, TIME_LIMIT):
                raise Stopped(reason, self.progress.step)
        except _StopRequested as request:
            self._read_results()
            self._raise_if_diverged()
            self._save_and_wait()
            raise Stopped(request.reason, self.progress.step) from None
        finally:
            self.saver.wait()

    def _save_after_error(self, error: BaseException) -> None:
        """Save the last finished step, and add a note about it to the error."""
        if self._updates_recorded != self.engine.optimizer.steps_begun:
            return
        if not self._world.device_responds():
            error.add_note(
                "The GPU does not answer, so nothing more could be saved. "
                "The same command resumes the run from its last checkpoint."
            )
            return
        self._read_results()
        self._raise_if_diverged()
        self.saver.save_after_error(self.progress)
        error.add_note(
            f"The run is saved at step {self.progress.step}. The same command resumes it."
        )

    def _prepare_stage(self) -> int:
        """Call any `before_stage` hook, and return the step up to which batches can be built."""
        if not self.before_stage:
            return self.plan.steps
        self._stop_if_requested()
        step = self.plan.step(self.progress.step)
        self.before_stage(step.stage, self.engine.model)
        return step.offset.steps + step.stage.step_count

    def _train(self, stop: int) -> None:
        world = self._world
        steps = load_steps(
            self.batcher, self.plan, self.progress.step, world.rank, world.size, self.workers, stop
        )
        with closing(steps):
            began = time.perf_counter()
            for prepared in self._prepare_ahead(steps):
                data_wait_s = time.perf_counter() - began
                self._stop_if_requested()
                if prepared.step.done_in_stage == 1:
                    self._begin_stage(prepared.step.stage)
                result = self.engine.update(prepared)
                seconds = time.perf_counter() - began
                self._queued.append(_QueuedStep(prepared.step, result, seconds, data_wait_s))
                self._after_step(prepared.step)
                if self.progress.ended_early:
                    return
                began = time.perf_counter()

    def _begin_stage(self, stage: StageSpec) -> None:
        """Mark the MLM head as stale if this stage trains the encoder without it."""
        steps = [step for step in self.plan.kinds_of_step() if step.stage.name == stage.name]
        if not any(MLM in step.trained for step in steps):
            self.saver.wait()  # The previous stage's checkpoint must be written with its head.
            mark_untrained(self.engine.model.encoder.model, MLM_HEAD)

    def _prepare_ahead(self, steps: Iterator[tuple[Step, list[Batch]]]) -> Iterator[PreparedStep]:
        """Prefetch one step to the device. If a step fails to load, the one before still trains."""
        ready: list[PreparedStep] = []
        try:
            for step, batches in steps:
                shares = self.batcher.micro_batches(step, self._world.size)
                ready.append(self.engine.prepare(step, batches, shares))
                if len(ready) > 1:
                    yield ready.pop(0)
        except Exception:
            yield from ready
            raise
        yield from ready

    def _after_step(self, step: Step) -> None:
        progress = self.progress
        progress.step = step.number + 1
        progress.tokens = step.tokens
        progress.stage = step.stage.name
        progress.ends_stage = step.ends_stage
        progress.valid_loss = None
        progress.blend = None
        progress.needs_validation = _is_due(
            step, self.settings.eval_tokens, STEPS_BETWEEN_VALIDATIONS
        )
        self._updates_recorded = self.engine.optimizer.steps_begun

        log_steps = min(step.stage.step_count // LOG_LINES_PER_STAGE + 1, MAX_STEPS_BETWEEN_LOGS)
        log_is_due = _is_due(step, self.settings.log_interval, log_steps)
        save_is_due = progress.step % self.settings.save_iters == 0
        if log_is_due or save_is_due or progress.needs_validation:
            self._read_results()
        if self.monitor:
            self.monitor.after_step(step, write_line=log_is_due)
        if log_is_due:
            progress.unlogged.clear()
        self._raise_if_diverged()
        # During a streak of skipped steps, routine saves would push out the checkpoints before it.
        routine_save = save_is_due and not progress.skipped_in_a_row
        self._validate_and_save(save=routine_save or step.ends_stage)

    def _read_results(self) -> None:
        """Wait for the device, and add the queued steps' results to `progress`."""
        if not self._queued:
            return
        began = time.perf_counter()
        fetch([queued.result for queued in self._queued])
        self._queued[-1].seconds += time.perf_counter() - began
        sums = self.progress.unlogged
        while self._queued:
            queued = self._queued.pop(0)
            for key, value in queued.totals().items():
                sums[key] = sums.get(key, 0) + value
            if not queued.result.lowered_loss_scale:
                self._count_skipped(queued.step.number + 1, queued.result.not_finite)

    def _count_skipped(self, step: int, not_finite: list[str]) -> None:
        streak = self.progress.skipped_in_a_row + 1 if not_finite else 0
        self.progress.skipped_in_a_row = streak
        if not_finite and not self._diverged:
            log.warning("Step %d is skipped: %s is not finite", step, " and ".join(not_finite))
            if streak >= self.settings.max_skipped_steps:
                self._diverged = Diverged(f"{not_finite[0]} is not finite for {streak} steps", step)

    def _raise_if_diverged(self) -> None:
        if self._diverged:
            raise self._diverged

    def _validate_and_save(self, *, save: bool) -> None:
        """Validate if that is due. Save if `save` is set, or at a best score or a stage's end."""
        progress = self.progress
        if progress.needs_validation:
            self._validate()
            is_best = progress.valid_loss is not None and progress.valid_loss == progress.best_loss
            if progress.step and (is_best or progress.ends_stage or progress.ended_early):
                save = True
        # A hook may read the previous stage's checkpoint at once, on any rank.
        if save and (self.before_stage or progress.ended_early or progress.step == self.plan.steps):
            self._save_and_wait()
        elif save and self._world.is_rank_zero:
            self.saver.save(progress, background=True)
        self.saver.wait(block=False)

    def _save_and_wait(self) -> None:
        """All ranks wait for this save, since torchrun ends the others once one has exited."""
        self._world.on_rank_zero(lambda: self.saver.save(self.progress, background=False))

    def _stop_if_requested(self) -> None:
        """Raise if any rank wants to stop. Ranks act on the previous vote, so that none waits."""
        reason = self.stopper.reason()
        if self._world.size > 1:
            vote = self._world.start_all_reduce_max(reason)
            reason = self._last_vote()
            self._last_vote = vote
        if reason:
            raise _StopRequested(reason)

    def _validate(self) -> None:
        progress = self.progress
        if self.validator.sets:
            log.info("Validating at step %d", progress.step)
        all_scores = self.validator.run(
            with_test=progress.step == self.plan.steps,
            new_heads=None if progress.step else progress.new_heads,
            before_batch=self._stop_if_requested,
        )
        for scores in all_scores:
            for task, loss in scores.losses.items():
                if not math.isfinite(loss):
                    raise Diverged(f"the held-out {task} loss is not finite", progress.step)
            if self.monitor:
                self.monitor.log_scores(scores)
        progress.needs_validation = False
        valid = {scores.name: scores for scores in all_scores if scores.split == "valid"}
        if progress.step and valid:
            self._track_best(valid)

    def _track_best(self, valid: dict[str, SetScores]) -> None:
        """Update the best loss and the patience, from the current stage's validation set."""
        progress = self.progress
        stage = self.plan.step(progress.step - 1).stage
        name = str(early_stopping_set(stage.name, next(iter(stage.rows)), list(valid)))
        losses = valid[name].losses
        if not losses:
            return
        stored_name = "" if name == next(iter(valid)) else name
        if stored_name != progress.early_stopping_set:
            progress.early_stopping_set = stored_name
            progress.best_loss = None
        loss = losses.get(MLM, sum(losses.values()))
        best = progress.best_loss or math.inf
        progress.valid_loss = loss
        progress.best_loss = min(loss, best)
        progress.stale_validations = 0 if loss < best else progress.stale_validations + 1
        progress.ended_early = progress.exceeds_patience(self.settings.patience, self.plan.steps)
        if progress.ended_early:
            log.info("No new best in %d validations, so the run ends", progress.stale_validations)


def _is_due(step: Step, interval_tokens: int | None, default_steps: int) -> bool:
    if step.ends_stage:
        return True
    if interval_tokens:
        return step.crosses(interval_tokens)
    return step.done_in_stage % default_steps == 0
