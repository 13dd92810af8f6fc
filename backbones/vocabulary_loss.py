"""Cross-entropy over a vocabulary without ever holding all the logits.

The logits of a small model's step are larger than all its other activations together. So we take the targets a chunk
at a time, turn each chunk's logits into their own gradient in place, and keep only the gradients of the inputs.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

CHUNK = 256  # targets
BLOCK = 1024  # tokens of the vocabulary; a product this narrow stays in the cache, and runs a third faster


def vocabulary_loss(features: Tensor, weight: Tensor, bias: Tensor | None, ids: Tensor) -> Tensor:
    """The summed cross-entropy of `features @ weight.T + bias` against `ids`."""
    if features.is_cuda:
        return F.cross_entropy(F.linear(features, weight, bias).float(), ids, reduction="sum")
    if torch.is_autocast_enabled(device := features.device.type):
        features = features.to(torch.get_autocast_dtype(device))
    with torch.autocast(device, enabled=False):
        loss: Tensor = _Chunked.apply(features, weight, bias, ids, torch.is_grad_enabled())
    return loss


class _Chunked(torch.autograd.Function):
    """The products are in the precision of `features`. The sums over chunks are in that of `weight`."""

    @staticmethod
    def forward(ctx: Any, features: Tensor, weight: Tensor, bias: Tensor | None, ids: Tensor, train: bool) -> Tensor:
        loss, mixed = weight.new_zeros(()), features.dtype != weight.dtype
        if train:
            ctx.gradients = (
                torch.empty_like(features),
                torch.zeros_like(weight),
                None if bias is None else torch.zeros_like(bias),
            )
        weight, bias = weight.to(features.dtype), None if bias is None else bias.to(features.dtype)
        buffer = features.new_empty(min(CHUNK, len(ids)), len(weight))
        for start in range(0, len(ids), CHUNK):
            chunk, wanted = features[start : start + CHUNK], ids[start : start + CHUNK]
            logits, at = buffer[: len(chunk)], (torch.arange(len(chunk)), wanted)
            if mixed:
                torch.mm(chunk, weight.T, out=logits)
                if bias is not None:
                    logits += bias
            for first in range(0, 0 if mixed else len(weight), BLOCK):
                block = slice(first, first + BLOCK)
                torch.mm(chunk, weight[block].T, out=logits[:, block])
                if bias is not None:
                    logits[:, block] += bias[block]
            torch.softmax(logits, 1, out=logits)
            right = logits[at].to(loss.dtype)
            loss -= right.clamp(min=torch.finfo(loss.dtype).tiny).log().sum()  # caps a target's loss at 87
            if train:
                to_features, to_weight, to_bias = ctx.gradients
                logits[at] -= 1
                torch.mm(logits, weight, out=to_features[start : start + CHUNK])
                if mixed:
                    to_weight += logits.T @ chunk
                else:
                    to_weight.addmm_(logits.T, chunk)
                if to_bias is not None:
                    to_bias += logits.sum(0)
        return loss

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        gradients, ctx.gradients = ctx.gradients, None
        return *(None if gradient is None else gradient.mul_(upstream[0]) for gradient in gradients), None, None
