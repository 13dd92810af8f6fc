"""The fine-tuning loop, and prediction."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch.nn import functional
from tqdm import tqdm

from backbones.device import autocast, choose_precision
from data_utils.support.ranks import rank
from glue_eval.config import Training
from glue_eval.finetuning.batches import IGNORED, Encoded, cut, to_device, training_batches
from glue_eval.scoring.metrics import sort_key
from glue_eval.scoring.trials import TrialProgress

BETAS = (0.9, 0.999)
EPSILON = {"adamw": 1e-8, "bert_adam": 1e-6}
PREDICT_BATCH_SIZE = 32
STEPS_BETWEEN_LOOKS = (
    50  # at whether a GPU has met a gradient that is not finite; each look waits for it
)
CPU_BF16_MULTIPLE = 8  # of a batch's length, since oneDNN builds kernels for each new shape


def finetune(
    model: Any,
    examples: Encoded,
    labels: Sequence[float],
    settings: Training,
    *,
    lr: float,
    batch_size: int,
    seed: int,
    validate: Callable[[], float | None],
    keeps_best: bool = False,
    title: str = "",
) -> TrialProgress:
    """Train `model` in place. `validate` scores it as it stands, and is called only if something acts on the score.

    With `keeps_best`, as with `patience`, it ends with the weights of its best validation.
    """
    epoch = math.ceil(len(examples) / batch_size)
    interval = settings.val_interval or epoch
    limits = [(settings.max_epochs, epoch), (settings.max_vals, interval)]
    total = min(count * steps for count, steps in limits if count is not None)
    keeps_best = keeps_best or settings.patience is not None
    validates = keeps_best or settings.lr_patience is not None
    targets = np.array(labels, np.float32 if model.config.num_labels == 1 else np.int64)
    # Not a batch's own count: short rows, or an epoch's short last batch, would weigh more than the others.
    divisor = batch_size * examples.targets_per_row
    batches = training_batches(examples.lengths, batch_size, seed, settings.group_by_length)
    optimizer, parameters = _optimizer(model), list(model.parameters())
    progress, plateau = TrialProgress(), _Plateau(settings, lr, keeps_best)
    guard = _Guard(optimizer, model.device)

    hide_bar = None if rank() == 0 else True  # None: unless on a terminal
    model.train()
    for step in tqdm(range(1, total + 1), desc=title, unit="step", leave=False, disable=hide_bar):
        for rows in cut(next(batches), settings.micro_batch_size or batch_size):
            logits = _logits(model, examples, rows, settings)
            wanted = to_device(examples.targets(targets, rows, logits.shape), logits.device)
            (_summed_loss(logits, wanted) / divisor).backward()
        guard.observe(torch.nn.utils.clip_grad_norm_(parameters, settings.clip_grad or math.inf))
        is_due = step % interval == 0 or step == total
        if (is_due or step % guard.interval == 0) and guard.lost_steps:
            progress.steps = progress.kept_step = step - guard.lost_steps
            progress.stopped_by = "divergence"
            break
        _step(optimizer, settings, step, plateau.lr * _schedule(step, total, settings.warmup))
        progress.steps = progress.kept_step = step

        if validates and is_due:
            score = validate()
            model.train()
            progress.validations.append({"step": step, "score": score, "lr": plateau.lr})
            if (reason := plateau.observe(model, step, score)) and step < total:
                progress.stopped_by = reason
                break

    optimizer.zero_grad()
    if plateau.best_weights:
        model.load_state_dict(plateau.best_weights)
        progress.kept_step = plateau.best_step
    return progress


@torch.no_grad()
def predict(model: Any, examples: Encoded, settings: Training) -> np.ndarray:
    """The model's outputs, a row for each example or, in tagging, for each word."""
    model.eval()
    order = np.argsort(-examples.lengths, kind="stable")
    batches = cut(order, settings.micro_batch_size or PREDICT_BATCH_SIZE)
    queued = [_logits(model, examples, rows, settings) for rows in batches]
    answers = [
        examples.answers(rows, logits.cpu().numpy())
        for rows, logits in zip(batches, queued, strict=True)
    ]
    numbers, outputs = map(np.concatenate, zip(*answers, strict=True))
    return outputs[np.argsort(numbers)]


class _Guard:
    """From the first gradient that is not finite, has the fused optimiser skip its steps, with no word to the host."""

    def __init__(self, optimizer: Any, device: torch.device) -> None:
        self.has_failed, self.lost = torch.zeros((), device=device), torch.zeros((), device=device)
        self.interval = 1 if device.type == "mps" else STEPS_BETWEEN_LOOKS
        if self.interval > 1:
            optimizer.found_inf = self.has_failed

    def observe(self, norm: torch.Tensor) -> None:
        self.lost += self.has_failed.masked_fill_(~norm.isfinite(), 1)

    @property
    def lost_steps(self) -> int:
        return int(self.lost)


class _Plateau:
    """Acts on validation scores: keeps the best weights, halves the learning rate, and says when to stop."""

    def __init__(self, settings: Training, lr: float, keeps_best: bool) -> None:
        self.settings, self.lr, self.keeps_best = settings, lr, keeps_best
        self.best_score, self.best_step = -math.inf, 0
        self.best_weights: dict[str, torch.Tensor] = {}
        self.since_best = self.since_halving = 0

    def observe(self, model: Any, step: int, score: float | None) -> str | None:
        """The setting that ends the trial here, if one does."""
        patience, lr_patience = self.settings.patience, self.settings.lr_patience
        if sort_key(score) > self.best_score:
            self.best_score, self.best_step = sort_key(score), step
            self.since_best = self.since_halving = 0
            if self.keeps_best:
                self.best_weights = {
                    name: value.to("cpu", copy=True) for name, value in model.state_dict().items()
                }
            return None
        self.since_best += 1
        self.since_halving += 1
        if lr_patience is not None and self.since_halving > lr_patience:
            self.lr, self.since_halving = self.lr / 2, 0
            if self.lr < self.settings.min_lr:
                return "min_lr"
        return "patience" if patience is not None and self.since_best > patience else None


def _logits(model: Any, examples: Encoded, rows: np.ndarray, settings: Training) -> torch.Tensor:
    device = model.device
    precision = choose_precision(settings.precision, device, scales_loss=False)
    multiple = CPU_BF16_MULTIPLE if (device.type, precision) == ("cpu", "bf16") else 1
    with autocast(device, precision):
        return model(**examples.batch(rows, device, multiple)).logits.float()


def _summed_loss(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    if targets.is_floating_point():
        return functional.mse_loss(logits[:, 0], targets, reduction="sum")
    return functional.cross_entropy(
        logits.flatten(0, -2), targets.flatten(), ignore_index=IGNORED, reduction="sum"
    )


def _schedule(step: int, total: int, warmup: float) -> float:
    """The share of the peak learning rate at a step, counted from 1: linearly up, then linearly down."""
    rising = int(total * warmup)
    return step / rising if step <= rising else (total - step + 1) / (total - rising)


def _optimizer(model: Any) -> torch.optim.AdamW:
    groups = [
        {"params": [p for p in model.parameters() if (p.ndim > 1) == decays], "decays": decays}
        for decays in (True, False)
    ]
    return torch.optim.AdamW(groups, betas=BETAS, fused=True)


def _step(optimizer: torch.optim.AdamW, settings: Training, step: int, lr: float) -> None:
    # BERT's Adam is AdamW without bias correction. Undoing the correction in the rates keeps the fused kernel.
    first, second = (1 - beta**step if settings.optimizer == "bert_adam" else 1.0 for beta in BETAS)
    undo = first / math.sqrt(second)
    for group in optimizer.param_groups:
        group["lr"] = lr * undo
        group["eps"] = EPSILON[settings.optimizer] / math.sqrt(second)
        group["weight_decay"] = settings.weight_decay / undo if group["decays"] else 0.0
    optimizer.step()
    optimizer.zero_grad()
