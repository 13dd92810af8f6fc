"""One optimiser step, or one step of scoring, over any layout of ranks and micro-batches.

Each task's loss is a sum divided by its target count over the whole step, so every layout gives the same gradient.
Dropout is seeded by step and row, so a resumed run needs no saved random state.
"""

import inspect
import math
from collections.abc import Iterator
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
from pretrain.tasks.heads import GroupHead
from pretrain.training.distributed import World
from pretrain.training.model import Model, Peers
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


class Engine:
    def __init__(self, model: Model, settings: Settings, world: World) -> None:
        self.model, self.settings, self.world = model.to(world.device), settings, world
        self.precision = choose_precision(settings.precision, world.device)
        self.scaler = torch.amp.GradScaler(world.device.type, enabled=self.precision == "fp16")
        self.optimizer = Optimizer(dict(model.named_parameters()), model.trunk(), settings)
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
        if result.targets:
            self.scaler.update()
        self.model.zero_grad(set_to_none=True)
        return result

    def gradients(self, step: Step, batches: list[Batch], shares: Shares) -> StepResult:
        """Leave the step's clipped gradient on the parameters."""
        counts = [sum(len(batch.targets[name].labels) for batch in batches) for name in step.trained]
        real, *totals = self.world.total([sum(int(np.count_nonzero(batch.owners)) for batch in batches), *counts])
        targets = {name: int(total) for name, total in zip(step.trained, totals, strict=True) if total}
        if not targets:
            return StepResult({}, {}, int(real))
        self.model.train()
        # DDP averages over ranks, and we want the sum.
        factors = [self.settings.loss_weights.get(name, 1) * self.world.size / total for name, total in targets.items()]
        sums = torch.zeros(len(targets), device=self.world.device)
        with _out_of_memory_advice(batches):
            peers = self._peers(step, step.trained, batches, shares)
            for batch in batches:
                with self.parallel.no_sync() if self.parallel and batch is not batches[-1] else nullcontext():
                    with self._forward_pass(step, batch):
                        results = (self.parallel or self.model)(batch, step.trained, list(targets), peers)
                    losses = [results[name][0] for name in targets]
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

    @torch.no_grad()
    def predict(
        self, step: Step, active: tuple[str, ...], batches: list[Batch], shares: Shares
    ) -> list[tuple[float, np.ndarray, np.ndarray]]:
        """For each micro-batch of a step of one task: its summed loss, its predictions and its labels."""
        self.model.eval()
        (name,), outcomes = step.trained, []
        with _out_of_memory_advice(batches):
            peers = self._peers(step, active, batches, shares)
            for batch in batches:
                with self._forward_pass(step, batch):
                    loss, predictions = self.model(batch, active, [name], peers)[name]
                outcomes.append((float(loss), predictions.float().cpu().numpy(), batch.targets[name].labels))
        return outcomes

    @contextmanager
    def _forward_pass(self, step: Step, batch: Batch) -> Iterator[None]:
        seed = int(np.random.SeedSequence([self.settings.seed, step.number, batch.rows.start]).generate_state(1)[0])
        torch.default_generator.manual_seed(seed)
        if self.world.device.type == "cuda":
            torch.cuda.manual_seed(seed)
        with autocast(self.world.device, self.precision):
            yield

    def _peers(self, step: Step, active: tuple[str, ...], batches: list[Batch], shares: Shares) -> Peers:
        """How a grouped task gets the vectors of the rows that are not in the batch at hand.

        If every group lies within one batch, it needs none. If each rank has one batch, they are gathered during the
        forward pass. Otherwise a first pass with the same dropout and no gradient collects them (GradCache).
        """
        pairs = step.stage.batch_size // 2
        parts = [range(rows.start // 2, rows.stop // 2) for share in shares for rows in share]
        spread = [
            name
            for name in step.trained
            if isinstance(head := self.model.parts[name].head, GroupHead)
            and not all(any(g[0] in part and g[-1] in part for part in parts) for g in head.groups(pairs))
        ]

        def place(batch: Batch, vectors: Tensor) -> tuple[Tensor, slice]:
            everyone, ours = (
                vectors.new_zeros(pairs, *vectors.shape[1:]),
                slice(batch.rows.start // 2, batch.rows.stop // 2),
            )
            everyone[ours] = vectors
            return everyone, ours

        cached: dict[str, Tensor] = {}
        if spread and any(len(share) > 1 for share in shares):
            for batch in batches:
                with torch.no_grad(), self._forward_pass(step, batch):
                    for name, vectors in self.model.vectors(batch, active, spread).items():
                        cached[name] = place(batch, vectors)[0] + cached.get(name, 0)
            for everyone in cached.values():
                self.world.add_up(everyone)

        def peers(name: str, batch: Batch, vectors: Tensor) -> tuple[Tensor, slice]:
            everyone, ours = place(batch, vectors)
            if name in cached:
                return cached[name], ours
            return self.world.add_up(everyone) if name in spread else everyone, ours

        return peers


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
