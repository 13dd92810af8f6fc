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
from glue_eval.finetuning.batches import Encoded, cut, training_batches
from glue_eval.scoring.metrics import sort_key
from glue_eval.scoring.trials import TrialProgress

BETAS = (0.9, 0.999)
EPSILON = {"adamw": 1e-8, "bert_adam": 1e-6}
PREDICT_BATCH_SIZE = 32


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
    title: str = "",
) -> TrialProgress:
    """Train `model` in place. `validate` scores it as it stands, and is called only if a setting acts on the score."""
    epoch = math.ceil(len(examples) / batch_size)
    interval = settings.val_interval or epoch
    limits = [(settings.max_epochs, epoch), (settings.max_vals, interval)]
    total = min(count * steps for count, steps in limits if count is not None)
    validates = settings.patience is not None or settings.lr_patience is not None
    targets = torch.tensor(labels, dtype=torch.float32 if model.config.num_labels == 1 else torch.long)
    batches = training_batches(examples.lengths, batch_size, seed, settings.group_by_length)
    optimizer = _optimizer(model)
    progress, plateau = TrialProgress(), _Plateau(settings, lr)

    hide_bar = None if rank() == 0 else True  # None: unless on a terminal
    for step in tqdm(range(1, total + 1), desc=title, unit="step", leave=False, disable=hide_bar):
        model.train()
        rows = next(batches)
        for part in cut(rows, settings.micro_batch_size or batch_size):
            logits = _logits(model, examples, part, settings)
            # Not len(rows): an epoch's short last batch would give its examples more weight than the others.
            (_summed_loss(logits, targets[part].to(logits.device)) / batch_size).backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), settings.clip_grad or math.inf)
        if not norm.isfinite():
            progress.stopped_by = "divergence"
            break
        _step(optimizer, settings, step, plateau.lr * _schedule(step, total, settings.warmup))
        progress.steps = progress.kept_step = step

        if validates and (step % interval == 0 or step == total):
            score = validate()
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
    """The model's outputs, a row for each example."""
    model.eval()
    order = np.argsort(-examples.lengths, kind="stable")
    batches = cut(order, settings.micro_batch_size or PREDICT_BATCH_SIZE)
    outputs = torch.cat([_logits(model, examples, rows, settings) for rows in batches])
    return outputs.cpu().numpy()[np.argsort(order)]


class _Plateau:
    """Acts on validation scores: keeps the best weights, halves the learning rate, and says when to stop."""

    def __init__(self, settings: Training, lr: float) -> None:
        self.settings, self.lr = settings, lr
        self.best_score, self.best_step = -math.inf, 0
        self.best_weights: dict[str, torch.Tensor] = {}
        self.since_best = self.since_halving = 0

    def observe(self, model: Any, step: int, score: float | None) -> str | None:
        """The setting that ends the trial here, if one does."""
        patience, lr_patience = self.settings.patience, self.settings.lr_patience
        if sort_key(score) > self.best_score:
            self.best_score, self.best_step = sort_key(score), step
            self.since_best = self.since_halving = 0
            if patience is not None:
                self.best_weights = {name: value.to("cpu", copy=True) for name, value in model.state_dict().items()}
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
    with autocast(device, choose_precision(settings.precision, device, scales_loss=False)):
        return model(**examples.batch(rows, device)).logits.float()


def _summed_loss(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    if targets.is_floating_point():
        return functional.mse_loss(logits[:, 0], targets, reduction="sum")
    return functional.cross_entropy(logits, targets, reduction="sum")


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
