"""Learning-rate schedules and early stopping for fine-tuning."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from glue_eval.config import Training
from glue_eval.scoring.stats import sort_key

# These are for `max_epochs: auto`.
MOST_VALIDATIONS = 40
# Bounds on the steps between validations, which are otherwise one epoch apart.
FEWEST_STEPS, MANY_STEPS = 20, 500
PATIENCE = 2
SMALLEST_GAIN = 0.002  # The least rise in the score that counts as an improvement.
SMALLEST_FALL = 0.02  # The least fall in the loss that counts, as a fraction of its first value.
LONGEST_PLATEAU = 6  # How many validations to wait for a model whose score has never changed.
UPDATES_PER_INTERVAL = 10  # Updates of the moving average of the weights.


class Schedule:
    """A fixed number of steps, with linear warm-up and linear decay to 0.

    Depending on the settings, it uses the validations to keep the best weights, halve the learning
    rate, or stop early. `epoch` is the number of steps in an epoch.
    """

    def __init__(
        self, model: Any, settings: Training, lr: float, epoch: int, keeps_best: bool
    ) -> None:
        self.model = model
        self.settings = settings
        self.lr = lr
        self.interval = settings.val_interval or epoch
        limits = [(settings.max_epochs, epoch), (settings.max_vals, self.interval)]
        self.total = min(count * steps for count, steps in limits if isinstance(count, int))
        self.keeps_best = keeps_best or settings.patience is not None
        self.validates = self.keeps_best or settings.lr_patience is not None
        self.best_score = -math.inf
        self.best_step = 0
        self.best_weights: dict[str, torch.Tensor] = {}
        self.since_gain = self.since_halving = 0

    def rate(self, step: int) -> float:
        """Return the learning rate at a step, counted from 1."""
        rising = int(self.total * self.settings.warmup)
        share = step / rising if step <= rising else (self.total - step + 1) / (self.total - rising)
        return self.lr * share

    def after_step(self, step: int) -> None:
        """Called once the weights have been updated."""

    @contextmanager
    def weights_to_validate(self) -> Iterator[None]:
        """Temporarily give the model the weights to validate, and to keep if they are best."""
        yield

    def observe(self, step: int, score: float | None, loss: float | None) -> str | None:
        """Record a validation. Return the name of the setting that stops the run, or None."""
        patience, lr_patience = self.settings.patience, self.settings.lr_patience
        has_improved = self._has_improved(sort_key(score), loss)
        if self._is_best(sort_key(score)):
            self.best_score, self.best_step = sort_key(score), step
            if self.keeps_best:
                weights = self.model.state_dict()
                self.best_weights = {name: weights[name].to("cpu", copy=True) for name in weights}
        if has_improved:
            self.since_gain = self.since_halving = 0
            return None
        self.since_gain += 1
        self.since_halving += 1
        if lr_patience is not None and self.since_halving > lr_patience:
            self.lr /= 2
            self.since_halving = 0
            if self.lr < self.settings.min_lr:
                return "min_lr"
        return "patience" if patience is not None and self.since_gain > patience else None

    def _has_improved(self, score: float, loss: float | None) -> bool:
        return score > self.best_score

    def _is_best(self, score: float) -> bool:
        return score > self.best_score


class OpenEnded(Schedule):
    """A schedule that runs until the dev set stops improving.

    Its length is unknown in advance, so the learning rate cannot decay. A moving average of the
    weights is validated instead, which removes the same noise that a decay would.
    """

    def __init__(self, model: Any, settings: Training, lr: float, epoch: int) -> None:
        parts = min(math.ceil(epoch / MANY_STEPS), 4)
        defaults = {
            "val_interval": max(math.ceil(epoch / parts), FEWEST_STEPS),
            "max_vals": MOST_VALIDATIONS,
            "patience": PATIENCE,
        }
        unset = {key: value for key, value in defaults.items() if getattr(settings, key) is None}
        super().__init__(model, settings.model_copy(update=unset), lr, epoch, keeps_best=True)
        self.weights = [parameter.detach() for parameter in model.parameters()]
        self.average = [weight.clone() for weight in self.weights]
        self.last_update = 0
        self.scores: list[float] = []
        self.losses: list[float] = []

    def rate(self, step: int) -> float:
        # `warmup` is a fraction of five intervals, which is the length of a typical run.
        rising = max(5 * self.interval * self.settings.warmup, 1)
        return self.lr * min(step / rising, 1)

    def after_step(self, step: int) -> None:
        steps = step - self.last_update
        if steps * UPDATES_PER_INTERVAL >= self.interval:
            # The time constant of the average is about one interval.
            torch._foreach_lerp_(self.average, self.weights, steps / min(step, self.interval))
            self.last_update = step

    @contextmanager
    def weights_to_validate(self) -> Iterator[None]:
        trained = [weight.clone() for weight in self.weights]
        torch._foreach_copy_(self.weights, self.average)
        yield
        torch._foreach_copy_(self.weights, trained)

    def _has_improved(self, score: float, loss: float | None) -> bool:
        """Count a lower loss too, because a score can stay flat for a while before it rises."""
        earlier = self.losses.copy()
        self.scores.append(score)
        self.losses.append(math.inf if loss is None else loss)
        if not earlier or score > self.best_score + SMALLEST_GAIN:
            return True
        has_never_moved = set(self.scores) == {score} and score < 1
        if has_never_moved and len(self.scores) <= LONGEST_PLATEAU:
            return True
        return self.losses[-1] < min(earlier) - SMALLEST_FALL * abs(earlier[0])

    def _is_best(self, score: float) -> bool:
        """Break ties in the score, which are common on a small dev set, by the loss."""
        points = [(score, -loss) for score, loss in zip(self.scores, self.losses, strict=True)]
        return score > -math.inf and points.index(max(points)) == len(points) - 1
