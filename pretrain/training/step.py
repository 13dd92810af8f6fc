"""One optimiser step, or one step of scoring, over any layout of ranks and micro-batches.

Each loss is a sum divided by its target count over the whole step, so every layout gives the same gradient.
Dropout is seeded by step and row, so a resumed run needs no saved random state.
"""

import inspect
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from backbones.device import autocast, choose_precision
from data_utils.support.errors import UserError
from pretrain.batching.batcher import Batch
from pretrain.planning.plan import Step
from pretrain.planning.settings import Settings
from pretrain.tasks import groups
from pretrain.training.distributed import World
from pretrain.training.model import Model
from pretrain.training.optimizers import Optimizer

Shares = list[list[range]]  # for each rank, the rows of its micro-batches


@dataclass
class StepResult:
    losses: dict[str, float]  # summed over the step's targets
    targets: dict[str, int]
    real_tokens: int
    grad_norm: float = 0.0

    @property
    def not_finite(self) -> list[str]:
        """What made the step be skipped, if anything."""
        tasks = [f"the {name} loss" for name, loss in self.losses.items() if not math.isfinite(loss)]
        return tasks or ([] if math.isfinite(self.grad_norm) else ["the gradient"])


@dataclass
class Prediction:
    """What one task makes of one micro-batch."""

    losses: dict[str, float]  # summed: the task's own under its name, and any further ones as `task.name`
    targets: dict[str, int]  # by the same names
    predictions: np.ndarray
    labels: np.ndarray


class Engine:
    def __init__(self, model: Model, settings: Settings, world: World) -> None:
        self.model, self.settings, self.world = model.to(world.device), settings, world
        self.precision = choose_precision(settings.precision, world.device)
        self.scaler = torch.amp.GradScaler(world.device.type, enabled=self.precision == "fp16")
        self.optimizer = Optimizer(model.trained_parameters(), model.trunk(), settings)
        self.parallel = None
        if world.size > 1:  # unused parameters keep no gradient, which is what leaves an idle head untouched
            options: dict[str, Any] = {"find_unused_parameters": True, "gradient_as_bucket_view": True}
            # Ranks make unequal numbers of forward passes, so those must not sync. Later torch renames the switch.
            renamed = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
            options["forward_sync_buffers" if renamed else "broadcast_buffers"] = False
            self.parallel = DistributedDataParallel(model, **options)

    def train(self, step: Step, batches: list[Batch], shares: Shares) -> StepResult:
        """Update the weights, unless a loss or the gradient is not finite, which all ranks then see alike."""
        result = self.gradients(step, batches, shares)
        if result.targets and not result.not_finite:
            self.optimizer.step(step.lr)
            self.model.after_step(step.trained)
        if result.targets:
            self.scaler.update()
        self.model.zero_grad(set_to_none=True)
        return result

    def gradients(self, step: Step, batches: list[Batch], shares: Shares) -> StepResult:
        """Leave the step's clipped gradient on the parameters."""
        names = list(batches[0].counts)
        counts = [sum(batch.counts[name] for batch in batches) for name in names]
        real, *totals = self.world.total([sum(int(np.count_nonzero(batch.owners)) for batch in batches), *counts])
        targets = {name: int(total) for name, total in zip(names, totals, strict=True) if total}
        if not targets:
            return StepResult({}, {}, int(real))
        self.model.train()
        # DDP averages over ranks, and we want the sum.
        factors = [self._weight(name) * self.world.size / total for name, total in targets.items()]
        scored = list(dict.fromkeys(name.partition(".")[0] for name in targets))
        sums = torch.zeros(len(targets), device=self.world.device)
        with _out_of_memory_advice(batches):
            self._connect(step, step.trained, scored, batches, shares)
            for batch in batches:
                with self.parallel.no_sync() if self.parallel and batch is not batches[-1] else nullcontext():
                    with self._forward_pass(step, batch):
                        results = (self.parallel or self.model)(batch, step.trained, scored)
                    losses = [results.losses[name] for name in targets]
                    weighted = torch.stack([loss * factor for loss, factor in zip(losses, factors, strict=True)])
                    self.scaler.scale(weighted.sum()).backward()
                sums += torch.stack(losses).detach()
        self.scaler.unscale_(self.optimizer.inner)
        parameters = [parameter for parameter in self.model.parameters() if parameter.grad is not None]
        norm = torch.nn.utils.get_total_norm([p.grad for p in parameters if p.grad is not None], foreach=True)
        *summed, grad_norm = torch.cat([self.world.add_up(sums), norm[None]]).tolist()  # the step's one device sync
        if 0 < self.settings.clip_grad < grad_norm:
            torch.nn.utils.clip_grads_with_norm_(parameters, self.settings.clip_grad, norm, foreach=True)
        return StepResult(dict(zip(targets, summed, strict=True)), targets, int(real), grad_norm)

    def _weight(self, loss: str) -> float:
        task, _, further = loss.partition(".")
        return self.settings.loss_weights.get(task, 1) * (1 if further else self.model.tasks[task].weight)

    @torch.no_grad()
    def score(self, step: Step, active: tuple[str, ...], batches: list[Batch], shares: Shares) -> list[Prediction]:
        """A prediction for each micro-batch of a step of one task."""
        self.model.eval()
        (name,), found = step.trained, []
        with _out_of_memory_advice(batches):
            self._connect(step, active, [name], batches, shares)
            for batch in batches:
                with self._forward_pass(step, batch):
                    results = self.model(batch, active, [name])
                losses = {key: float(loss) for key, loss in results.losses.items()}
                predictions, labels = _array(results.predictions[name]), _array(results.labels[name])
                found.append(Prediction(losses, batch.counts, predictions, labels))
        return found

    def predict(self, step: Step, *work: Any) -> list[tuple[float, np.ndarray, np.ndarray]]:
        return [(one.losses[step.trained[0]], one.predictions, one.labels) for one in self.score(step, *work)]

    @contextmanager
    def _forward_pass(self, step: Step, batch: Batch) -> Iterator[None]:
        seed = int(np.random.SeedSequence([self.settings.seed, step.number, batch.rows.start]).generate_state(1)[0])
        torch.default_generator.manual_seed(seed)
        if self.world.device.type == "cuda":
            torch.cuda.manual_seed(seed)
        with autocast(self.world.device, self.precision):
            yield

    def _connect(
        self, step: Step, active: Sequence[str], scored: Sequence[str], batches: list[Batch], shares: Shares
    ) -> None:
        """Let the heads that look beyond their own micro-batch get ready."""

        def rehearse(visit: groups.Visit) -> None:
            for batch in batches:
                with torch.no_grad(), self._forward_pass(step, batch):
                    outputs, results = self.model.read(batch, active, scored)
                    for name in scored:
                        visit(name, outputs[name], results.labels[name])

        groups.connect({name: self.model.parts[name].head for name in scored}, shares, self.world.add_up, rehearse)


def _array(tensor: Tensor) -> np.ndarray:
    return (tensor.float() if tensor.is_floating_point() else tensor).cpu().numpy()


@contextmanager
def _out_of_memory_advice(batches: list[Batch]) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not isinstance(error, torch.OutOfMemoryError) and "can't allocate memory" not in str(error):
            raise
        rows = max(len(batch.rows) for batch in batches)
        raise UserError(
            f"out of memory with {rows} rows in a forward pass. Run again with --micro-batch-size {max(rows // 2, 1)} "
            "or --checkpoint-activations; neither changes the gradient."
        ) from None
