"""One optimiser step, or one step of scoring, over any layout of ranks and micro-batches.

Each loss is a sum divided by its target count over the whole step, so every layout gives the same gradient.
Dropout is seeded by step and row, so a resumed run needs no saved random state.

A training step never waits for the device: that is where the gradient is clipped and a bad step is skipped, and where
the step's figures stay until someone reads them.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from backbones.device import autocast, choose_precision
from data_utils.support.errors import UserError
from pretrain.batching.batcher import Batch
from pretrain.planning.plan import Step
from pretrain.planning.settings import Settings
from pretrain.tasks import groups
from pretrain.training.distributed import World
from pretrain.training.model import Model
from pretrain.training.optimizers import Optimizer
from pretrain.training.parallel import Parallel
from pretrain.training.transfer import DeviceBatch, to_device

Shares = list[list[range]]  # for each rank, the rows of its micro-batches


@dataclass
class Work:
    """A step that is ready to be trained, with this rank's micro-batches."""

    step: Step
    batches: list[DeviceBatch]
    shares: Shares
    totals: Callable[[], list[int]]  # over all ranks: the real tokens, and then each loss's targets


@dataclass
class StepResult:
    """Reading a loss or the norm waits for the device, unless `fetch` has been there."""

    targets: dict[str, int]
    real_tokens: int
    figures: Tensor  # the losses, and then the gradient's norm

    @property
    def losses(self) -> dict[str, float]:
        """Summed over the step's targets."""
        return dict(zip(self.targets, self.figures[:-1].tolist(), strict=True))

    @property
    def grad_norm(self) -> float:
        return self.figures[-1:].tolist()[0]

    @property
    def not_finite(self) -> list[str]:
        """What made the step be skipped, if anything."""
        tasks = [
            f"the {name} loss" for name, loss in self.losses.items() if not math.isfinite(loss)
        ]
        return tasks or ([] if math.isfinite(self.grad_norm) else ["the gradient"])


def fetch(results: Sequence[StepResult]) -> None:
    """Bring the figures of any number of steps to the host, in one wait."""
    if results:
        figures = torch.cat([result.figures for result in results]).cpu()
        for result, own in zip(
            results, figures.split([len(result.figures) for result in results]), strict=True
        ):
            result.figures = own


@dataclass
class Prediction:
    """What one task makes of one micro-batch."""

    losses: dict[
        str, float
    ]  # summed: the task's own under its name, and any further ones as `task.name`
    targets: dict[str, int]  # by the same names
    predictions: np.ndarray
    labels: np.ndarray


class Engine:
    def __init__(self, model: Model, settings: Settings, world: World) -> None:
        self.model, self.settings, self.world = model.to(world.device), settings, world
        self.precision = choose_precision(settings.precision, world.device)
        self.scaler = torch.amp.GradScaler(world.device.type, enabled=self.precision == "fp16")
        self.optimizer = Optimizer(model, settings, self.precision)
        self.parallel = Parallel(model) if world.size > 1 else None

    def prepare(self, step: Step, batches: list[Batch], shares: Shares) -> Work:
        """Send the batches to the device and their counts to the other ranks, and wait for neither."""
        counts = [sum(batch.counts[name] for batch in batches) for name in batches[0].counts]
        real = sum(int(np.count_nonzero(batch.owners)) for batch in batches)
        return Work(
            step,
            to_device(batches, self.world.device),
            shares,
            self.world.start_all_reduce_sum([real, *counts]),
        )

    def train(self, step: Step, batches: list[Batch], shares: Shares) -> StepResult:
        return self.update(self.prepare(step, batches, shares))

    def gradients(self, step: Step, batches: list[Batch], shares: Shares) -> StepResult:
        """Leave the step's clipped gradient on the parameters."""
        return self._gradients(self.prepare(step, batches, shares))

    def update(self, work: Work) -> StepResult:
        """Update the weights, unless a loss or the gradient is not finite, which all ranks then see alike."""
        result = self._gradients(work)
        if result.targets:
            skip = ~result.figures.isfinite().all()
            self.optimizer.step(work.step.lr, skip)
            self.model.after_step(work.step.trained, skip)
            self.scaler.update()
        self.model.zero_grad(set_to_none=True)
        return result

    def _gradients(self, work: Work) -> StepResult:
        step, batches, parallel = work.step, work.batches, self.parallel
        real, *totals = work.totals()
        targets = {
            name: total for name, total in zip(batches[0].host.counts, totals, strict=True) if total
        }
        if not targets:
            return StepResult({}, real, torch.zeros(1, device=self.world.device))
        self.model.train()
        # DDP averages over ranks, and we want the sum.
        factors = [self._weight(name) * self.world.size / total for name, total in targets.items()]
        scored = list(dict.fromkeys(name.partition(".")[0] for name in targets))
        kind = (step.trained, *targets) if self.model.has_only_our_heads(scored) else None
        sums = torch.zeros(len(targets), device=self.world.device)
        with self._running(batches), parallel.step(kind) if parallel else nullcontext():
            self._connect(step, step.trained, scored, batches, work.shares)
            for batch in batches:
                with parallel.no_sync() if parallel and batch is not batches[-1] else nullcontext():
                    with self._forward_pass(step, batch):
                        results = (parallel or self.model)(batch, step.trained, scored)
                    losses = [results.losses[name] for name in targets]
                    weighted = torch.stack(
                        [loss * factor for loss, factor in zip(losses, factors, strict=True)]
                    )
                    self.scaler.scale(weighted.sum()).backward()
                sums += torch.stack(losses).detach()
        self.scaler.unscale_(self.optimizer)  # type: ignore[arg-type]
        return StepResult(
            targets, real, torch.cat([self.world.all_reduce_sum(sums), self._clip()[None]])
        )

    def _clip(self) -> Tensor:
        """Returns the gradient's norm from before."""
        gradients = [
            parameter.grad for parameter in self.model.parameters() if parameter.grad is not None
        ]
        norm = torch.nn.utils.get_total_norm(gradients, foreach=True)
        if (limit := self.settings.clip_grad) and gradients:
            factor = (limit / (norm + 1e-6)).clamp(max=1)  # as torch's clip_grad_norm_
            torch._foreach_mul_(gradients, torch.where(norm.double() > limit, factor, 1.0))
        return norm

    def _weight(self, loss: str) -> float:
        task, _, further = loss.partition(".")
        return self.settings.loss_weights.get(task, 1) * (
            1 if further else self.model.tasks[task].weight
        )

    @torch.no_grad()
    def score(
        self, step: Step, active: tuple[str, ...], batches: list[Batch], shares: Shares
    ) -> list[Prediction]:
        """A prediction for each micro-batch of a step of one task."""
        self.model.eval()
        (name,), moved, found = step.trained, to_device(batches, self.world.device), []
        with self._running(moved):
            self._connect(step, active, [name], moved, shares)
            for batch in moved:
                with self._forward_pass(step, batch):
                    results = self.model(batch, active, [name])
                losses = {key: float(loss) for key, loss in results.losses.items()}
                predictions, labels = (
                    _array(results.predictions[name]),
                    _array(results.labels[name]),
                )
                found.append(Prediction(losses, batch.host.counts, predictions, labels))
        return found

    def predict(self, step: Step, *work: Any) -> list[tuple[float, np.ndarray, np.ndarray]]:
        return [
            (one.losses[step.trained[0]], one.predictions, one.labels)
            for one in self.score(step, *work)
        ]

    @contextmanager
    def _running(self, batches: list[DeviceBatch]) -> Iterator[None]:
        """Gives advice if memory runs out."""
        try:
            yield
        except RuntimeError as error:
            if not isinstance(error, torch.OutOfMemoryError) and "can't allocate memory" not in str(
                error
            ):
                raise
            rows = max(len(batch.host.rows) for batch in batches)
            raise UserError(
                f"out of memory with {rows} rows in a forward pass. Run again with --micro-batch-size "
                f"{max(rows // 2, 1)} or --checkpoint-activations; neither changes the gradient."
            ) from None

    @contextmanager
    def _forward_pass(self, step: Step, batch: DeviceBatch) -> Iterator[None]:
        seed = int(
            np.random.SeedSequence(
                [self.settings.seed, step.number, batch.host.rows.start]
            ).generate_state(1)[0]
        )
        torch.default_generator.manual_seed(seed)
        if self.world.device.type == "cuda":
            torch.cuda.manual_seed(seed)
        with autocast(self.world.device, self.precision):
            yield

    def _connect(
        self,
        step: Step,
        active: Sequence[str],
        scored: Sequence[str],
        batches: list[DeviceBatch],
        shares: Shares,
    ) -> None:
        """Let the heads that look beyond their own micro-batch get ready."""

        def rehearse(visit: groups.Visit) -> None:
            for batch in batches:
                with torch.no_grad(), self._forward_pass(step, batch):
                    outputs, results = self.model.read(batch, active, scored)
                    for name in scored:
                        visit(name, outputs[name], results.labels[name])

        groups.connect(
            {name: self.model.parts[name].head for name in scored},
            shares,
            self.world.all_reduce_sum,
            rehearse,
        )


def _array(tensor: Tensor) -> np.ndarray:
    return (tensor.float() if tensor.is_floating_point() else tensor).cpu().numpy()
