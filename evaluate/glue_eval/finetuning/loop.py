"""The fine-tuning loop, and prediction."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from tqdm import tqdm

from backbones.device import autocast, choose_precision
from data_utils.support.ranks import rank
from glue_eval.config import Training
from glue_eval.encoding.rows import Encoded, cut, training_batches
from glue_eval.kinds import Kind
from glue_eval.scoring.stats import sort_key
from glue_eval.scoring.trials import TrialProgress

BETAS = (0.9, 0.999)
EPSILON = {"adamw": 1e-8, "bert_adam": 1e-6}
PREDICT_BATCH_SIZE = 32
STEPS_BETWEEN_CHECKS = 50  # Each check for divergence makes the host wait for the GPU.
CPU_BF16_MULTIPLE = 8  # Widths are padded to it, since oneDNN builds kernels for each new shape.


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
    validate: Callable[[], float | None],
    keeps_best: bool = False,
    title: str = "",
) -> TrialProgress:
    """Train `model` in place, and return how it went.

    `validate` scores the model as it stands, and is called only if something acts on the score.
    With `keeps_best`, as with `patience`, the model ends with the weights of its best validation.
    """
    epoch = math.ceil(len(examples) / batch_size)
    interval = settings.val_interval or epoch
    limits = [(settings.max_epochs, epoch), (settings.max_vals, interval)]
    total = min(count * steps for count, steps in limits if count is not None)
    plateau = _Plateau(settings, lr, keeps_best or settings.patience is not None)
    validates = plateau.keeps_best or settings.lr_patience is not None
    targets = kind.targets(labels)
    # With a batch's own count, short rows or a short last batch would weigh more than the others.
    divisor = batch_size * examples.targets_per_row
    batches = training_batches(examples.lengths, batch_size, seed, settings.group_by_length)
    optimizer = _Optimizer(model, settings)
    progress = TrialProgress()

    hide_bar = None if rank() == 0 else True  # With None, tqdm shows it only on a terminal.
    model.train()
    for step in tqdm(range(1, total + 1), desc=title, unit="step", leave=False, disable=hide_bar):
        for rows in cut(next(batches), settings.micro_batch_size or batch_size):
            logits = _logits(model, examples, rows, settings)
            wanted = _to_device(examples.targets(targets, rows, logits.shape), model.device)
            optimizer.backward(kind.loss(logits, wanted) / divisor)
        optimizer.step(step, plateau.lr * _schedule(step, total, settings.warmup))
        progress.steps = step

        is_due = step % interval == 0 or step == total
        if (is_due or step % STEPS_BETWEEN_CHECKS == 0) and optimizer.lost_steps:
            progress.steps -= optimizer.lost_steps
            progress.stopped_by = "divergence"
            break
        if validates and is_due:
            score = validate()
            model.train()
            progress.validations.append({"step": step, "score": score, "lr": plateau.lr})
            reason = plateau.observe(model, step, score)
            if reason and step < total:
                progress.stopped_by = reason
                break

    progress.kept_step = progress.steps
    if plateau.best_weights:
        model.load_state_dict(plateau.best_weights)
        progress.kept_step = plateau.best_step
    return progress


@torch.no_grad()
def predict(model: Any, examples: Encoded, settings: Training) -> np.ndarray:
    """The model's outputs, of shape (answers, labels). In tagging, each word is an answer."""
    model.eval()
    longest_first = np.argsort(-examples.lengths, kind="stable")
    batches = cut(longest_first, settings.micro_batch_size or PREDICT_BATCH_SIZE)
    # All batches are queued before any is read back, so that a GPU is never left waiting.
    queued = [_logits(model, examples, rows, settings) for rows in batches]
    answers = [
        examples.answers(rows, logits.cpu().numpy())
        for rows, logits in zip(batches, queued, strict=True)
    ]
    numbers, outputs = map(np.concatenate, zip(*answers, strict=True))
    return outputs[np.argsort(numbers)]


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
            self.adam.found_inf = self.has_diverged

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


class _Plateau:
    """Acts on validations: keeps the best weights, halves the rate, and says when to stop."""

    def __init__(self, settings: Training, lr: float, keeps_best: bool) -> None:
        self.settings = settings
        self.lr = lr
        self.keeps_best = keeps_best
        self.best_score = -math.inf
        self.best_step = 0
        self.best_weights: dict[str, torch.Tensor] = {}
        self.since_best = self.since_halving = 0

    def observe(self, model: Any, step: int, score: float | None) -> str | None:
        """The name of the setting that ends the trial here, if one does."""
        patience, lr_patience = self.settings.patience, self.settings.lr_patience
        if sort_key(score) > self.best_score:
            self.best_score, self.best_step = sort_key(score), step
            self.since_best = self.since_halving = 0
            if self.keeps_best:
                weights = model.state_dict()
                self.best_weights = {name: weights[name].to("cpu", copy=True) for name in weights}
            return None
        self.since_best += 1
        self.since_halving += 1
        if lr_patience is not None and self.since_halving > lr_patience:
            self.lr /= 2
            self.since_halving = 0
            if self.lr < self.settings.min_lr:
                return "min_lr"
        return "patience" if patience is not None and self.since_best > patience else None


def _logits(model: Any, examples: Encoded, rows: np.ndarray, settings: Training) -> torch.Tensor:
    device = model.device
    precision = choose_precision(settings.precision, device)
    multiple = CPU_BF16_MULTIPLE if (device.type, precision) == ("cpu", "bf16") else 1
    batch = examples.batch(rows, multiple)
    tensors = _to_device(np.stack(list(batch.values()), dtype=np.int64), device)
    with autocast(device, precision):
        logits = model(**dict(zip(batch, tensors, strict=True))).logits
    return examples.combine(rows, logits.float())


def _to_device(array: np.ndarray, device: torch.device) -> torch.Tensor:
    """The array on the device. The host does not wait for a copy to a GPU."""
    tensor = torch.from_numpy(array)
    if device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def _schedule(step: int, total: int, warmup: float) -> float:
    """The share of the peak rate at a step, counted from 1: linearly up, then linearly down."""
    rising = int(total * warmup)
    return step / rising if step <= rising else (total - step + 1) / (total - rising)
