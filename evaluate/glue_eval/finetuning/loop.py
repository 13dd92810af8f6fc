"""The fine-tuning loop, and prediction."""

import logging
import math
from collections.abc import Callable, Sequence
from multiprocessing import parent_process
from time import monotonic as clock
from typing import Any

import numpy as np
import torch
from torch.utils.checkpoint import checkpoint
from tqdm import tqdm

from backbones.device import autocast, choose_precision
from data_utils.support.ranks import rank
from glue_eval.config import Training
from glue_eval.encoding.rows import Encoded, cut, training_batches
from glue_eval.finetuning.stopping import OpenEnded, Schedule
from glue_eval.kinds import Kind
from glue_eval.scoring.tables import percent
from glue_eval.scoring.trials import TrialProgress

log = logging.getLogger(__name__)

BETAS = (0.9, 0.999)
EPSILON = {"adamw": 1e-8, "bert_adam": 1e-6}
TOKENS_PREDICTED_ON_A_CPU = 1024  # In one pass. So few stay in the cache, and waste little padding.
TOKENS_IN_A_PASS = 32 * 512  # A batch with more, padding included, is split.
TOKENS_IN_A_CPU_PASS = 32 * 128  # On a CPU a larger pass takes more memory, and is no quicker.
STEPS_BETWEEN_CHECKS = 50  # Each check for divergence makes the host wait for the GPU.
QUIET_SECONDS = 60  # A trial logs a validation only so often, so short ones log none.
CPU_BF16_MULTIPLE = 8  # Widths are padded to it, since oneDNN builds kernels for each new shape.

Batches = list[tuple[np.ndarray, torch.Tensor]]  # Rows, with the model's outputs for them.


def finetune(
    model: Any,
    kind: Kind,
    examples: Encoded,
    labels: Sequence[Any],
    settings: Training,
    *,
    lr: float,
    batch_size: int,
    seed: int,
    validate: Callable[[], tuple[float | None, float | None]],
    keeps_best: bool = False,
    title: str = "",
) -> TrialProgress:
    """Train `model` in place, and return how it went.

    `validate` gives the model's dev score and loss, and is called only if something acts on them.
    With `keeps_best`, as with `patience`, the model ends with the weights of its best validation.
    """
    # A batch of long texts is counted in windows, so that a step costs no more than other tasks'.
    batch_size = max(round(batch_size / examples.windows_per_example), 1)
    epoch = math.ceil(len(examples) / batch_size)
    if settings.max_epochs == "auto":
        schedule: Schedule = OpenEnded(model, settings, lr, epoch)
    else:
        schedule = Schedule(model, settings, lr, epoch, keeps_best)
    targets = kind.targets(labels)
    # With a batch's own count, short rows or a short last batch would weigh more than the others.
    divisor = batch_size * examples.targets_per_row
    batches = training_batches(examples.lengths, batch_size, seed, settings.group_by_length)
    optimizer = _Optimizer(model, settings)
    progress = TrialProgress()

    is_first_process = rank() == 0 and not parent_process()
    hide_bar = None if is_first_process else True  # With None, tqdm shows it only on a terminal.
    steps = range(1, schedule.total + 1)
    last_logged = clock()
    model.train()
    for step in tqdm(steps, desc=title, unit="step", leave=False, disable=hide_bar):
        for rows in _passes(model, examples, next(batches), settings):
            logits = _logits(model, examples, rows, settings)
            optimizer.backward(_loss(kind, examples, targets, rows, logits) / divisor)
        optimizer.step(step, schedule.rate(step))
        schedule.after_step(step)
        progress.steps = step

        is_due = step % schedule.interval == 0 or step == schedule.total
        if (is_due or step % STEPS_BETWEEN_CHECKS == 0) and optimizer.lost_steps:
            progress.steps -= optimizer.lost_steps
            progress.stopped_by = "divergence"
            break
        if schedule.validates and is_due:
            with schedule.weights_to_validate():
                score, loss = validate()
                point = {"step": step, "epoch": step / epoch, "lr": schedule.lr}
                progress.validations.append(point | {"score": score, "loss": loss})
                reason = schedule.observe(step, score, loss)
            model.train()
            if clock() - last_logged >= QUIET_SECONDS:
                log.info("%s: dev score %s after %.1f epochs", title, percent(score), step / epoch)
                last_logged = clock()
            if reason and step < schedule.total:
                progress.stopped_by = reason
                break

    progress.kept_step = progress.steps
    if schedule.best_weights:
        model.load_state_dict(schedule.best_weights)
        progress.kept_step = schedule.best_step
    return progress


def predict(model: Any, examples: Encoded, settings: Training) -> np.ndarray:
    """The model's outputs, of shape (answers, labels). In tagging, each word is an answer."""
    return _in_order(examples, _all_logits(model, examples, settings))


def predict_with_loss(
    model: Any, kind: Kind, examples: Encoded, labels: Sequence[Any], settings: Training
) -> tuple[np.ndarray, float | None]:
    """As `predict`, and the mean loss of a target; None if that is not finite."""
    batches = _all_logits(model, examples, settings)
    targets = kind.targets(labels)
    total = float(sum(_loss(kind, examples, targets, rows, logits) for rows, logits in batches))
    loss = total / (len(examples) * examples.targets_per_row)
    return _in_order(examples, batches), loss if math.isfinite(loss) else None


@torch.no_grad()
def _all_logits(model: Any, examples: Encoded, settings: Training) -> Batches:
    """All batches are queued before any is read back, so that a GPU is never left waiting."""
    model.eval()
    tokens = TOKENS_PREDICTED_ON_A_CPU if model.device.type == "cpu" else TOKENS_IN_A_PASS
    waiting = np.argsort(-examples.lengths, kind="stable")
    batches = []
    while len(waiting):
        count = settings.micro_batch_size or max(tokens // examples.lengths[waiting[0]], 1)
        rows, waiting = waiting[:count], waiting[count:]
        batches.append((rows, _logits(model, examples, rows, settings)))
    return batches


def _in_order(examples: Encoded, batches: Batches) -> np.ndarray:
    answers = [examples.answers(rows, logits.cpu().numpy()) for rows, logits in batches]
    numbers, outputs = map(np.concatenate, zip(*answers, strict=True))
    return outputs[np.argsort(numbers)]


def _loss(
    kind: Kind, examples: Encoded, targets: np.ndarray, rows: np.ndarray, logits: torch.Tensor
) -> torch.Tensor:
    wanted = examples.targets(targets, rows, logits.shape)
    return kind.loss(logits, _to_device(wanted, logits.device))


class _Optimizer:
    """Fused AdamW with clipping and, in fp16, loss scaling. A step never waits for the device.

    From the first sign of divergence, steps are skipped on the device and counted there.
    """

    def __init__(self, model: Any, settings: Training) -> None:
        self.settings = settings
        self.parameters = list(model.parameters())
        groups = [
            {"params": [p for p in self.parameters if (p.ndim > 1) == decays], "decays": decays}
            for decays in (True, False)
        ]
        self.adam: Any = torch.optim.AdamW(groups, betas=BETAS, fused=True)
        is_fp16 = choose_precision(settings.precision, model.device) == "fp16"
        self.scaler = torch.amp.GradScaler("cuda", enabled=is_fp16)
        self.has_diverged = torch.zeros((), device=model.device)
        self.skipped = torch.zeros((), device=model.device)
        # The fused kernel of mps cannot skip a step by itself, so there the host must look.
        self.kernel_skips = model.device.type != "mps"
        if self.kernel_skips and not is_fp16:
            self.adam.found_inf = self.has_diverged  # type: ignore[attr-defined]

    def backward(self, loss: torch.Tensor) -> None:
        self.has_diverged.masked_fill_(~loss.isfinite(), 1)
        self.scaler.scale(loss).backward()

    def step(self, step: int, lr: float) -> None:
        settings = self.settings
        self.scaler.unscale_(self.adam)
        norm = torch.nn.utils.clip_grad_norm_(self.parameters, settings.clip_grad or math.inf)
        # In fp16 a gradient that overflows is routine: the scaler skips it and lowers its scale.
        if not self.scaler.is_enabled():
            self.has_diverged.masked_fill_(~norm.isfinite(), 1)
        self.skipped += self.has_diverged

        # BERT's Adam lacks the bias correction. Undoing that in the rates keeps the fused kernel.
        is_berts = settings.optimizer == "bert_adam"
        first, second = (1 - beta**step if is_berts else 1.0 for beta in BETAS)
        undo = first / math.sqrt(second)
        for group in self.adam.param_groups:
            group["lr"] = lr * undo
            group["eps"] = EPSILON[settings.optimizer] / math.sqrt(second)
            group["weight_decay"] = settings.weight_decay / undo if group["decays"] else 0.0
        if self.kernel_skips or not self.lost_steps:
            self.scaler.step(self.adam)
        self.scaler.update()
        self.adam.zero_grad()

    @property
    def lost_steps(self) -> int:
        return int(self.skipped)


def _tokens_in_a_pass(model: Any) -> int:
    return TOKENS_IN_A_CPU_PASS if model.device.type == "cpu" else TOKENS_IN_A_PASS


def _passes(
    model: Any, examples: Encoded, rows: np.ndarray, settings: Training
) -> list[np.ndarray]:
    """The rows of a batch, in as many forward passes as memory needs."""
    fitting = max(_tokens_in_a_pass(model) // examples.lengths[rows].max(), 1)
    return cut(rows, settings.micro_batch_size or fitting)


def _logits(model: Any, examples: Encoded, rows: np.ndarray, settings: Training) -> torch.Tensor:
    device = model.device
    precision = choose_precision(settings.precision, device)
    multiple = CPU_BF16_MULTIPLE if (device.type, precision) == ("cpu", "bf16") else 1
    batch = examples.batch(rows, multiple)
    tensors = _to_device(np.stack(list(batch.values()), dtype=np.int64), device)

    def forward(inputs: torch.Tensor) -> torch.Tensor:
        with autocast(device, precision):
            return model(**dict(zip(batch, inputs, strict=True))).logits.float()

    # The windows of a long text share one loss, but may not fit in memory together. They are then
    # read a few at a time, and read again for the gradients.
    fitting = settings.micro_batch_size or _tokens_in_a_pass(model) // tensors.shape[2]
    fitting = max(fitting, len(rows))
    if tensors.shape[1] <= fitting:
        return examples.combine(rows, forward(tensors))
    parts = [checkpoint(forward, part, use_reentrant=False) for part in tensors.split(fitting, 1)]
    return examples.combine(rows, torch.cat(parts))


def _to_device(array: np.ndarray, device: torch.device) -> torch.Tensor:
    """The array on the device. The host does not wait for a copy to a GPU."""
    tensor = torch.from_numpy(array)
    if device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)
