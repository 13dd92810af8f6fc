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

from backbones.device import autocast, choose_precision, to_device
from backbones.encoding.rows import Encoded, cut, training_batches
from backbones.inference import batch_to_device, width_multiple
from backbones.kinds import Kind
from backbones.optimizer_step import clip_gradients, step_unless
from data_utils.support.ranks import rank
from glue_eval.config import Training
from glue_eval.finetuning.stopping import OpenEnded, Schedule
from glue_eval.scoring.tables import percent
from glue_eval.scoring.trials import TrialProgress

log = logging.getLogger(__name__)

BETAS = (0.9, 0.999)
EPSILON = {"adamw": 1e-8, "bert_adam": 1e-6}
# A batch with more tokens than this, padding included, is split into several forward passes. On a
# CPU a larger pass takes more memory and is no faster.
CPU_PASS_TOKENS, GPU_PASS_TOKENS = 32 * 128, 32 * 512
STEPS_BETWEEN_CHECKS = 50  # Each check for divergence makes the host wait for the GPU.
QUIET_SECONDS = 60  # The least time between two logged validations, so short trials log none.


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
    """Train `model` in place, and return the steps taken and the validation history.

    `validate` returns the model's dev score and loss. It is called only if a setting depends on
    them. With `keeps_best` or `patience`, the model ends with the weights of its best validation.
    """
    # The batch size counts windows, so that a step on long texts costs no more than usual.
    batch_size = max(round(batch_size / examples.windows_per_example), 1)
    epoch = math.ceil(len(examples) / batch_size)
    if settings.max_epochs == "auto":
        schedule: Schedule = OpenEnded(model, settings, lr, epoch)
    else:
        schedule = Schedule(model, settings, lr, epoch, keeps_best)
    targets = kind.targets(labels)
    # A fixed divisor keeps short rows, or a short last batch, from getting more weight.
    divisor = batch_size * examples.targets_per_row
    batches = training_batches(examples.lengths, batch_size, seed, settings.group_by_length)
    device = model.device
    precision = choose_precision(settings.precision, device)
    pass_tokens = CPU_PASS_TOKENS if device.type == "cpu" else GPU_PASS_TOKENS
    optimizer = _Optimizer(model, settings, precision)
    progress = TrialProgress()

    def summed_loss(rows: np.ndarray) -> torch.Tensor:
        inputs = batch_to_device(examples.batch(rows, width_multiple(device, precision)), device)
        width = inputs["input_ids"].shape[1]
        max_rows = max(settings.micro_batch_size or pass_tokens // width, len(rows))
        logits = examples.pool(_training_logits(model, inputs, precision, max_rows), rows)
        return kind.loss(logits, to_device(examples.targets(targets, rows, width), device))

    is_first_process = rank() == 0 and not parent_process()
    hide_bar = None if is_first_process else True  # With None, tqdm shows it only on a terminal.
    steps = range(1, schedule.total + 1)
    last_logged = clock()
    model.train()
    for step in tqdm(steps, desc=title, unit="step", leave=False, disable=hide_bar):
        batch = next(batches)
        fitting = max(pass_tokens // examples.lengths[batch].max(), 1)
        for rows in cut(batch, settings.micro_batch_size or fitting):
            optimizer.backward(summed_loss(rows) / divisor)
        optimizer.step(step, schedule.rate(step))
        schedule.after_step(step)
        progress.steps = step

        is_due = step % schedule.interval == 0 or step == schedule.total
        if (is_due or step % STEPS_BETWEEN_CHECKS == 0) and optimizer.skipped_steps:
            progress.steps -= int(optimizer.skipped_steps)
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
    """Return the model's outputs, as (predictions, labels). Tagging has one for each word."""
    return examples.answers(_predict_logits(model, examples, settings).numpy())


def predict_with_loss(
    model: Any, kind: Kind, examples: Encoded, labels: Sequence[Any], settings: Training
) -> tuple[np.ndarray, float | None]:
    """Return the outputs of `predict`, and the mean loss per target (None if not finite)."""
    logits = _predict_logits(model, examples, settings)
    targets = torch.from_numpy(examples.targets(kind.targets(labels)))
    # A tagger's loss takes (rows, tokens, labels), so all tokens are given as one row.
    total = (
        kind.loss(logits[None], targets[None]) if kind.takes_words else kind.loss(logits, targets)
    )
    loss = float(total) / (len(examples) * examples.targets_per_row)
    return examples.answers(logits.numpy()), loss if math.isfinite(loss) else None


def _predict_logits(model: Any, examples: Encoded, settings: Training) -> torch.Tensor:
    precision = choose_precision(settings.precision, model.device)
    return examples.predict(model.eval(), model.device, precision, settings.micro_batch_size)


class _Optimizer:
    """Fused AdamW with gradient clipping and, in fp16, loss scaling.

    From the first sign of divergence, steps are skipped on the device and counted there.
    """

    def __init__(self, model: Any, settings: Training, precision: str) -> None:
        self.settings = settings
        self.parameters = list(model.parameters())
        groups = [
            {"params": [p for p in self.parameters if (p.ndim > 1) == decays], "decays": decays}
            for decays in (True, False)
        ]
        self.adam: Any = torch.optim.AdamW(groups, betas=BETAS, fused=True)
        self.scaler = torch.amp.GradScaler("cuda", enabled=precision == "fp16")
        self.has_diverged = torch.zeros((), dtype=torch.bool, device=model.device)
        self.skipped_steps = torch.zeros((), device=model.device)

    def backward(self, loss: torch.Tensor) -> None:
        self.has_diverged |= ~loss.isfinite()
        self.scaler.scale(loss).backward()

    def step(self, step: int, lr: float) -> None:
        settings = self.settings
        self.scaler.unscale_(self.adam)
        overflowed = ~clip_gradients(self.parameters, settings.clip_grad).isfinite()
        # In fp16 an overflow is routine: the step is skipped, and the scaler lowers its scale.
        if not self.scaler.is_enabled():
            self.has_diverged |= overflowed
        self.skipped_steps += self.has_diverged

        # BERT's Adam has no bias correction. Undoing it in the rates lets us use the fused kernel.
        is_berts = settings.optimizer == "bert_adam"
        first, second = (1 - beta**step if is_berts else 1.0 for beta in BETAS)
        undo = first / math.sqrt(second)
        for group in self.adam.param_groups:
            group["lr"] = lr * undo
            group["eps"] = EPSILON[settings.optimizer] / math.sqrt(second)
            group["weight_decay"] = settings.weight_decay / undo if group["decays"] else 0.0
        step_unless(self.has_diverged | overflowed, self.adam)
        self.scaler.update()
        self.adam.zero_grad()


def _training_logits(
    model: Any, inputs: dict[str, torch.Tensor], precision: str, max_rows: int
) -> torch.Tensor:
    """Run the forward pass of training, on at most `max_rows` rows at a time.

    The windows of a long text share one loss, but may not fit in memory together. They are then
    run a few at a time, with activation checkpointing.
    """

    def forward(*tensors: torch.Tensor) -> torch.Tensor:
        with autocast(model.device, precision):
            return model(**dict(zip(inputs, tensors, strict=True))).logits.float()

    if len(inputs["input_ids"]) <= max_rows:
        return forward(*inputs.values())
    parts = zip(*(tensor.split(max_rows) for tensor in inputs.values()), strict=True)
    return torch.cat([checkpoint(forward, *part, use_reentrant=False) for part in parts])
