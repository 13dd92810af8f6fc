"""The training loop.

Between log lines the host only queues work: a step's batch sets out a step early, and its results are read later.
"""

import logging
import math
import time
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, field

from data_utils.support.errors import UserError
from pretrain.batching.batcher import Batch, Batcher
from pretrain.batching.prefetch import load_steps
from pretrain.planning.plan import Plan, Step
from pretrain.planning.settings import RunSettings
from pretrain.storage.checkpoint import Progress
from pretrain.tasks import MLM
from pretrain.training.monitor import Monitor, add_step
from pretrain.training.saving import Saver
from pretrain.training.step import Engine, StepResult, Work, fetch
from pretrain.training.stopping import TIME_LIMIT, Diverged, Stopped, Stopper
from pretrain.training.validation import Validator

log = logging.getLogger(__name__)

STEPS_BETWEEN_VALIDATIONS = 2000
MOST_STEPS_BETWEEN_LOGS = 100


@dataclass
class Unread:
    """A step whose results are still on the device."""

    step: Step
    result: StepResult
    seconds: float
    waited_s: float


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
    monitor: Monitor | None  # on rank 0
    progress: Progress
    _unread: list[Unread] = field(default_factory=list)
    _diverged: Diverged | None = None
    _last_vote: Callable[[], int] | None = None

    def run(self, save_first: bool = False) -> None:
        """Train to the end of the plan. Whatever ends the run sooner, sound weights are saved before it is raised."""
        first_step, self._updates = self.progress.step, self.engine.optimizer.steps_begun
        try:
            try:
                self._train(save_first)
            finally:
                self.saver.wait()
        except (Stopped, Diverged):
            raise
        except BaseException as error:
            if (
                self.progress.step > first_step
                and self._updates == self.engine.optimizer.steps_begun
            ):
                with suppress(
                    UserError, OSError, RuntimeError
                ):  # the first cause is the one to tell
                    self._read_results()
                    self._raise_if_diverged()
                    self.saver.rescue(self.progress)
                    error.add_note(
                        f"The run is saved at step {self.progress.step}. The same command resumes it."
                    )
            raise

    def _train(self, save_first: bool) -> None:
        batcher, world, progress = self.batcher, self.engine.world, self.progress
        self._score_and_save(save_first)
        if progress.ended_early:
            return
        with closing(
            load_steps(batcher, self.plan, progress.step, world.rank, world.size, self.workers)
        ) as steps:
            began = time.perf_counter()
            for work in self._one_ahead(steps):
                step, waited_s = work.step, time.perf_counter() - began
                result = self.engine.update(work)
                self._unread.append(Unread(step, result, time.perf_counter() - began, waited_s))

                progress.step, progress.tokens, progress.stage = (
                    step.number + 1,
                    step.tokens,
                    step.stage.name,
                )
                progress.ends_stage, progress.valid_loss = step.ends_stage, None
                progress.unscored = self._due(
                    step, self.settings.eval_tokens, STEPS_BETWEEN_VALIDATIONS
                )
                self._updates = self.engine.optimizer.steps_begun  # no update is now half done
                self._log(step)
                routine = progress.step % self.settings.save_iters == 0
                if routine or progress.unscored:
                    self._read_results()
                self._raise_if_diverged()
                # During a streak of skipped steps, routine saves would push out the checkpoints from before it.
                self._score_and_save((routine and not progress.skipped_in_a_row) or step.ends_stage)
                if progress.ended_early:
                    return
                began = time.perf_counter()

    def _one_ahead(self, steps: Iterator[tuple[Step, list[Batch]]]) -> Iterator[Work]:
        """Each step's work, once the next one's is on its way. If that cannot be built, this one is still trained."""
        ready: list[Work] = []
        try:
            for step, batches in steps:
                ready.append(
                    self.engine.prepare(
                        step, batches, self.batcher.micro_batches(step, self.engine.world.size)
                    )
                )
                if len(ready) > 1:
                    yield ready.pop(0)
        except Exception:
            yield from ready
            raise
        yield from ready

    def _due(self, step: Step, interval_tokens: int | None, default_steps: int) -> bool:
        return step.ends_stage or (
            step.passes(interval_tokens)
            if interval_tokens
            else step.done_in_stage % default_steps == 0
        )

    def _log(self, step: Step) -> None:
        due = self._due(
            step,
            self.settings.log_interval,
            min(step.stage.steps // 20 + 1, MOST_STEPS_BETWEEN_LOGS),
        )
        if self.monitor:
            self.monitor.advance(step)
        if due:
            self._read_results()
            if self.monitor:
                self.monitor.log_training(step)
            self.progress.unlogged.clear()

    def _read_results(self) -> None:
        """Wait for the device, and bring `progress` up to date with the steps since the last time."""
        progress, unread, began = self.progress, self._unread, time.perf_counter()
        if not unread:
            return
        fetch([each.result for each in unread])
        unread[-1].seconds += time.perf_counter() - began
        self._unread = []
        for each in unread:
            add_step(progress.unlogged, each.step, each.result, each.seconds, each.waited_s)
            faults, number = each.result.not_finite, each.step.number + 1
            progress.skipped_in_a_row = progress.skipped_in_a_row + 1 if faults else 0
            if faults and not self._diverged:
                log.warning("Step %d is skipped: %s is not finite", number, " and ".join(faults))
                if progress.skipped_in_a_row >= self.settings.max_skipped_steps:
                    self._diverged = Diverged(
                        f"{faults[0]} is not finite for {progress.skipped_in_a_row} steps", number
                    )

    def _raise_if_diverged(self) -> None:
        if self._diverged:
            raise self._diverged

    def _score_and_save(self, save: bool = False) -> None:
        """Validate if that is due, save if there is a reason to, and stop if any rank was asked to."""
        progress = self.progress
        if progress.unscored and self._validate():
            is_best = progress.valid_loss is not None and progress.valid_loss == progress.best_loss
            save = save or (
                progress.step > 0 and (is_best or progress.ends_stage or progress.ended_early)
            )
        reason = self._earlier_reason_to_stop() if self._unread else self._reason_to_stop()
        if reason:
            self._read_results()
            self._raise_if_diverged()
        finished = progress.ended_early or (
            progress.step == self.plan.steps and not progress.unscored
        )
        if reason or (
            save and finished
        ):  # every rank waits for the last one, so that none is the first to exit
            self.engine.world.on_rank_zero(lambda: self.saver.save(progress, background=False))
        elif save and self.engine.world.is_rank_zero:
            self.saver.save(progress, background=True)
        self.saver.wait(block=False)
        if reason and not (finished and reason == TIME_LIMIT):
            raise Stopped(reason, progress.step)

    def _reason_to_stop(self) -> int:
        return self.engine.world.all_reduce_max(self.stopper.reason())

    def _earlier_reason_to_stop(self) -> int:
        """What the ranks said a step ago, which has arrived by now. A process on its own need not wait to hear."""
        vote = self.engine.world.start_all_reduce_max(self.stopper.reason())
        earlier, self._last_vote = self._last_vote if self.engine.world.size > 1 else vote, vote
        return earlier() if earlier else 0

    def _validate(self) -> bool:
        progress = self.progress
        found = self.validator.run(progress.step == self.plan.steps, self._reason_to_stop)
        if found is None:
            return False
        for scores in found:
            for task in (task for task, loss in scores.losses.items() if not math.isfinite(loss)):
                raise Diverged(f"the held-out {task} loss is not finite", progress.step)
            if self.monitor:
                self.monitor.log_scores(scores.split, scores.name, scores.losses, scores.metrics)
        progress.unscored = False
        if progress.step and found and found[0].split == "valid" and (losses := found[0].losses):
            progress.valid_loss = losses.get(MLM, sum(losses.values()))
            best = progress.best_loss or math.inf
            progress.stale_validations = (
                0 if progress.valid_loss < best else progress.stale_validations + 1
            )
            progress.best_loss = min(progress.valid_loss, best)
            progress.ended_early = progress.out_of_patience(self.settings.patience, self.plan.steps)
            if progress.ended_early:
                log.info(
                    "No new best in %d validations, so the run ends here",
                    progress.stale_validations,
                )
        return True
