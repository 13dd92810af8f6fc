"""The training loop."""

import logging
import math
import time
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import save_file

from backbones.loading import save_model
from data_utils.support.errors import UserError
from pretrain.batching.corpora import Data
from pretrain.batching.prefetch import load_steps
from pretrain.planning.plan import Plan, Step
from pretrain.planning.settings import Settings
from pretrain.storage import checkpoint
from pretrain.storage.checkpoint import Checkpoint, Progress
from pretrain.storage.run_folder import RunFolder
from pretrain.tasks import MLM
from pretrain.training.distributed import World
from pretrain.training.monitor import Monitor, add_step
from pretrain.training.step import Engine, StepResult
from pretrain.training.stopping import TIME_LIMIT, Diverged, Stopped, Stopper
from pretrain.training.validation import Validator

log = logging.getLogger(__name__)

STEPS_BETWEEN_VALIDATIONS = 2000
MOST_STEPS_BETWEEN_LOGS = 100


@dataclass
class Trainer:
    settings: Settings
    plan: Plan
    data: Data
    engine: Engine
    validator: Validator
    world: World
    folder: RunFolder
    record: dict[str, Any]
    progress: Progress
    stopper: Stopper
    monitor: Monitor | None  # on rank 0
    saved: Checkpoint | None  # the one that we resumed from, if it is in our folder

    def run(self) -> None:
        """Train to the end of the plan, or raise `Stopped` after a save."""
        batcher, world, progress = self.data.batcher, self.world, self.progress
        workers = self.settings.num_workers
        if workers is None:
            workers = 2 if world.device.type == "cuda" else 0

        self._score_and_save(progress.step == self.plan.steps)  # a finished run that was loaded from elsewhere
        with closing(load_steps(batcher, self.plan, progress.step, world.rank, world.size, workers)) as steps:
            began = time.perf_counter()
            for step, batches in steps:
                waited_s = time.perf_counter() - began
                result = self.engine.train(step, batches, batcher.micro_batches(step, world.size))
                add_step(progress.unlogged, step, result, time.perf_counter() - began, waited_s)

                progress.step, progress.tokens, progress.stage = step.number + 1, step.tokens, step.stage.name
                progress.ends_stage, progress.valid_loss = step.ends_stage, None
                progress.unscored = self._due(step, self.settings.eval_tokens, STEPS_BETWEEN_VALIDATIONS)
                self._log(step)
                self._watch_for_divergence(result)
                # During a streak of skipped steps, routine saves would push out the checkpoints from before it.
                routine = progress.step % self.settings.save_iters == 0 and not progress.skipped_in_a_row
                self._score_and_save(routine or step.ends_stage)
                began = time.perf_counter()

    def _due(self, step: Step, interval_tokens: int | None, default_steps: int) -> bool:
        return step.ends_stage or (
            step.passes(interval_tokens) if interval_tokens else step.done_in_stage % default_steps == 0
        )

    def _log(self, step: Step) -> None:
        due = self._due(step, self.settings.log_interval, min(step.stage.steps // 20 + 1, MOST_STEPS_BETWEEN_LOGS))
        if self.monitor:
            self.monitor.advance(step)
            if due:
                self.monitor.log_training(step)
        if due:
            self.progress.unlogged.clear()

    def _watch_for_divergence(self, result: StepResult) -> None:
        progress = self.progress
        progress.skipped_in_a_row = progress.skipped_in_a_row + 1 if result.not_finite else 0
        if result.not_finite:
            log.warning("Step %d is skipped: %s is not finite", progress.step, " and ".join(result.not_finite))
        if result.not_finite and progress.skipped_in_a_row >= self.settings.max_skipped_steps:
            raise Diverged(f"{result.not_finite[0]} is not finite for {progress.skipped_in_a_row} steps", progress.step)

    def _score_and_save(self, save: bool = False) -> None:
        """Validate if that is due, save if there is a reason to, and stop if any rank was asked to."""
        progress = self.progress
        if progress.unscored and self._validate():
            is_best = progress.valid_loss is not None and progress.valid_loss == progress.best_loss
            save = save or (progress.step > 0 and (is_best or progress.ends_stage))
        reason = self._reason_to_stop()
        if save or reason:
            self.world.lead(self._save)
        finished = progress.step == self.plan.steps and not progress.unscored
        if reason and not (finished and reason == TIME_LIMIT):
            raise Stopped(reason, progress.step)

    def _reason_to_stop(self) -> int:
        return self.world.highest(self.stopper.reason())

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
            progress.best_loss = min(progress.valid_loss, progress.best_loss or math.inf)
        return True

    def _save(self) -> None:
        assert self.monitor
        model, progress = self.engine.model, self.progress
        progress.metrics_bytes, progress.scaler = self.monitor.size(), self.engine.scaler.state_dict()
        if self.saved and self.saved.progress.step == progress.step:
            self.saved.amend(progress)
            return
        if not all(parameter.isfinite().all() for parameter in model.parameters()):
            raise Diverged("the weights are not finite", progress.step)

        def fill(folder: Path) -> None:
            save_model(model.encoder.model, self.data.tokenizer, folder / checkpoint.ENCODER)
            save_file(model.task_state(), folder / checkpoint.TASKS)
            save_file(self.engine.optimizer.state(), folder / checkpoint.OPTIMIZER)

        try:
            Checkpoint.write(self.folder.checkpoints, progress, self.record, fill)
        except (OSError, SafetensorError) as error:
            raise UserError(
                f"the checkpoint of step {progress.step} could not be written: {error}\n"
                f"The earlier ones are untouched. Make room in {self.folder.path}, and run the same command again."
            ) from None
        checkpoint.prune(self.folder.checkpoints, progress.step, self.settings.keep_checkpoints)
