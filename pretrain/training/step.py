"""One optimiser step, or one step of scoring, over any layout of ranks and micro-batches.

Each loss is a sum divided by its number of targets in the whole step, so every layout gives the
same gradient. Dropout is seeded by step and row, so a resumed run needs no saved random state.

A training step never waits for the device. The gradient is clipped there, a bad step is skipped
there, and the step's statistics stay there until they are logged.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from backbones.device import autocast, choose_precision, is_out_of_memory, seed_dropout
from backbones.optimizer_step import clip_gradients
from data_utils.support.errors import UserError
from pretrain.batching.batcher import Batch
from pretrain.planning.plan import Step
from pretrain.planning.settings import OptimiserSettings
from pretrain.tasks import groups
from pretrain.training.distributed import World
from pretrain.training.model import Model
from pretrain.training.optimizers import Optimizer
from pretrain.training.parallel import Parallel
from pretrain.training.transfer import DeviceBatch, to_device

# The work that one CPU thread gets in a forward and backward pass, which takes it a few seconds.
CPU_OPERATIONS_PER_THREAD = 150e9

Shares = list[list[range]]  # For each rank, the rows of each of its micro-batches.


class OutOfMemory(UserError):
    def __init__(self, rows: int) -> None:
        super().__init__(
            f"out of memory with {rows} rows in a forward pass. Run again with --micro-batch-size "
            f"{max(rows // 2, 1)} or --checkpoint-activations; neither changes the gradient."
        )


@dataclass
class PreparedStep:
    """A step with this rank's micro-batches on the device."""

    step: Step
    batches: list[DeviceBatch]
    shares: Shares
    # Returns the sums over all ranks: the non-padding tokens, then the targets of each loss.
    totals: Callable[[], list[int]]


@dataclass
class StepResult:
    """Reading any property waits for the device, unless `fetch` has been called."""

    targets: dict[str, int]  # By the name of the loss.
    real_tokens: int
    statistics: Tensor  # Each loss, then the gradient's norm, then fp16's loss scale.

    @property
    def losses(self) -> dict[str, float]:
        """Each loss, summed over the step's targets."""
        return dict(zip(self.targets, self.statistics[:-2].tolist(), strict=True))

    @property
    def grad_norm(self) -> float:
        return self.statistics[-2].item()

    @property
    def not_finite(self) -> list[str]:
        """The values that caused the step to be skipped, as text. Empty for a normal step."""
        losses = [name for name, loss in self.losses.items() if not math.isfinite(loss)]
        if losses or math.isfinite(self.grad_norm):
            return [f"the {name} loss" for name in losses]
        return ["the gradient"]

    @property
    def lowered_loss_scale(self) -> bool:
        """Whether only the scaled gradient overflowed, which is how fp16 finds its loss scale."""
        return self.not_finite == ["the gradient"] and self.statistics[-1].item() > 1


def fetch(results: Sequence[StepResult]) -> None:
    """Copy the statistics of several steps to the host, with a single synchronisation."""
    sizes = [len(result.statistics) for result in results]
    statistics = torch.cat([result.statistics for result in results]).cpu()
    for result, own in zip(results, statistics.split(sizes), strict=True):
        result.statistics = own


@dataclass
class Prediction:
    """The predictions and summed losses of one task on one micro-batch.

    The main loss is stored under the task's name, and an auxiliary loss under `task.name`.
    """

    losses: dict[str, float]
    targets: dict[str, int]
    predictions: np.ndarray
    labels: np.ndarray


class Engine:
    """The model on its device, with its optimiser. With `cpu_bf16`, only training is in bf16."""

    def __init__(
        self, model: Model, settings: OptimiserSettings, world: World, cpu_bf16: bool = False
    ) -> None:
        self.model = model.to(world.device)
        self.settings = settings
        self.world = world
        self.scoring_precision = choose_precision(settings.precision, world.device)
        self.precision = "bf16" if cpu_bf16 and model.runs_encoder else self.scoring_precision
        self.scaler = torch.amp.GradScaler(world.device.type, enabled=self.precision == "fp16")
        self.optimizer = Optimizer(model, settings, self.precision)
        self.parallel = Parallel(model) if world.size > 1 else None
        self.max_pass_tokens = _max_pass_tokens(model, world)

    def prepare(self, step: Step, batches: list[Batch], shares: Shares) -> PreparedStep:
        """Send the batches to the device and their counts to the other ranks, with no wait."""
        real_tokens = sum(int(np.count_nonzero(batch.owners)) for batch in batches)
        targets = [sum(batch.counts[name] for batch in batches) for name in batches[0].counts]
        moved = to_device(batches, self.world.device)
        totals = self.world.start_all_reduce_sum([real_tokens, *targets])
        return PreparedStep(step, moved, shares, totals)

    def train(self, step: Step, batches: list[Batch], shares: Shares) -> StepResult:
        return self.update(self.prepare(step, batches, shares))

    def gradients(self, step: Step, batches: list[Batch], shares: Shares) -> StepResult:
        """Leave the step's clipped gradient on the parameters, and update nothing."""
        return self._gradients(self.prepare(step, batches, shares))

    def update(self, prepared: PreparedStep) -> StepResult:
        """Update the weights, unless a loss or the gradient is not finite on some rank."""
        result = self._gradients(prepared)
        if result.targets:
            skip = ~result.statistics.isfinite().all()
            self.optimizer.step(prepared.step.lr, skip)
            self.model.after_step(prepared.step.trained, skip)
            self.scaler.update()
        self.model.zero_grad(set_to_none=True)
        return result

    def _gradients(self, prepared: PreparedStep) -> StepResult:
        real_tokens, *totals = prepared.totals()
        counted = zip(prepared.batches[0].host.counts, totals, strict=True)
        targets = {name: total for name, total in counted if total}
        if not targets:
            return StepResult({}, real_tokens, torch.zeros(2, device=self.world.device))

        self.model.train()
        with _explaining_out_of_memory(prepared.batches):
            losses = self._accumulate(prepared, targets)
        self.scaler.unscale_(self.optimizer)  # type: ignore[arg-type]
        self.world.all_reduce_sum(losses)
        norm = clip_gradients(self.model.parameters(), self.settings.clip_grad).to(losses.device)
        loss_scale = self.scaler.scale(torch.ones_like(norm))
        return StepResult(targets, real_tokens, torch.cat([losses, norm[None], loss_scale[None]]))

    def _accumulate(self, prepared: PreparedStep, targets: dict[str, int]) -> Tensor:
        """Run all forward and backward passes, and return this rank's sum of each loss."""
        step, batches, shares = prepared.step, prepared.batches, prepared.shares
        parallel = self.parallel
        scored = list(dict.fromkeys(name.partition(".")[0] for name in targets))
        # DDP averages over the ranks, where we want the sum.
        factors = {
            name: self._loss_weight(step, name) * self.world.size / total
            for name, total in targets.items()
        }
        is_predictable = self.model.has_only_our_heads(scored)
        kind = (step.stage.name, step.trained, *targets) if is_predictable else None
        sums = torch.zeros(len(targets), device=self.world.device)
        with parallel.step(kind) if parallel else nullcontext():
            self._connect_groups(step, step.trained, scored, batches, shares)
            for batch in batches:
                is_last = batch is batches[-1]
                with parallel.no_sync() if parallel and not is_last else nullcontext():
                    with self._forward_pass(step, batch):
                        losses = (parallel or self.model)(batch, step.trained, scored).losses
                    weighted = torch.stack([losses[name] * factors[name] for name in targets])
                    self.scaler.scale(weighted.sum()).backward()
                sums += torch.stack([losses[name] for name in targets]).detach()
        return sums

    def _loss_weight(self, step: Step, loss: str) -> float:
        """A task's own `weight` applies to its main loss. The user's applies to all its losses."""
        task, _, auxiliary = loss.partition(".")
        own_weight = 1 if auxiliary else self.model.tasks[task].weight
        return step.stage.loss_weights.get(task, 1) * own_weight

    @torch.no_grad()
    def score(
        self,
        step: Step,
        active: tuple[str, ...],
        batches: list[Batch],
        shares: Shares,
    ) -> list[Prediction]:
        """Return a prediction for each micro-batch of a step that has one task."""
        self.model.eval()
        (task,) = step.trained
        moved = to_device(batches, self.world.device)
        predictions = []
        with _explaining_out_of_memory(moved):
            self._connect_groups(step, active, [task], moved, shares)
            for batch in moved:
                with self._forward_pass(step, batch):
                    results = self.model(batch, active, [task])
                prediction = Prediction(
                    losses={name: float(loss) for name, loss in results.losses.items()},
                    targets=batch.host.counts,
                    predictions=_to_numpy(results.predictions[task]),
                    labels=_to_numpy(results.labels[task]),
                )
                predictions.append(prediction)
        return predictions

    @contextmanager
    def _forward_pass(self, step: Step, batch: DeviceBatch) -> Iterator[None]:
        seeds = np.random.SeedSequence([self.settings.seed, step.number, batch.host.rows.start])
        seed_dropout(self.world.device, int(seeds.generate_state(1)[0]))
        precision = self.precision if self.model.training else self.scoring_precision
        with autocast(self.world.device, precision):
            yield

    def _connect_groups(
        self,
        step: Step,
        active: Sequence[str],
        scored: Sequence[str],
        batches: list[DeviceBatch],
        shares: Shares,
    ) -> None:
        """Give contrastive heads the embeddings of the other micro-batches, as negatives."""

        def first_pass(visit: groups.Visit) -> None:
            for batch in batches:
                with torch.no_grad(), self._forward_pass(step, batch):
                    outputs, results = self.model.read(batch, active, scored)
                    for name in scored:
                        visit(name, outputs[name], results.labels[name])

        heads = {name: self.model.parts[name].head for name in scored}
        groups.connect(heads, shares, self.world.all_reduce_sum, first_pass)


def _max_pass_tokens(model: Model, world: World) -> int | None:
    """Return the most tokens in a micro-batch on a CPU, or None on a GPU.

    A large model would otherwise need many gigabytes for its activations. The limit depends on the
    model's size, not on a measurement, because dropout is seeded per micro-batch and a resumed run
    must draw the same masks.
    """
    if world.device.type != "cpu" or not model.runs_encoder:
        return None
    configs = {
        id(module.config): module.config
        for module in model.modules()
        if isinstance(module, PreTrainedModel)
    }
    # A layer has about 12 x width x width weights. A teacher's or a generator's layers count too.
    weights = sum(
        12 * getattr(config, "num_hidden_layers", 1) * getattr(config, "hidden_size", 1) ** 2
        for config in configs.values()
    )
    threads = world.all_reduce_max(torch.get_num_threads())
    # A forward and backward pass costs six operations per weight and token.
    return math.ceil(threads * CPU_OPERATIONS_PER_THREAD / (6 * weights))


@contextmanager
def _explaining_out_of_memory(batches: list[DeviceBatch]) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise OutOfMemory(max(len(batch.host.rows) for batch in batches)) from None
        raise


def _to_numpy(tensor: Tensor) -> np.ndarray:
    """numpy has no bf16, so every floating type becomes fp32."""
    return (tensor.float() if tensor.is_floating_point() else tensor).cpu().numpy()
