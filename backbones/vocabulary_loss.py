"""Cross-entropy over a vocabulary without ever holding all the logits.

The logits of a small model's step are larger than all its other activations together. So we take the targets a chunk
at a time, turn each chunk's logits into their own gradient in place, and keep only the gradients of the inputs.
"""

from typing import Any

import torch
from torch import Tensor

from backbones import products
from backbones.products import product

CPU_LOGITS, GPU_LOGITS = 10 * 2**20, 2**27  # the most that are held at once
ALIGNMENT = (
    64  # tensor cores want a multiple of this many tokens; the spare ones exist only in here
)
BLOCK = 512  # tokens for each thread, so that a chunk's logits for them stay in its cache
FURTHEST = 70  # that a logit counts as above its target's; beyond it, the sums of exponentials could overflow

Sums = tuple[
    Tensor, list[Tensor | None]
]  # the loss, and its gradients for the features, the weight and the bias


def vocabulary_loss(features: Tensor, weight: Tensor, bias: Tensor | None, ids: Tensor) -> Tensor:
    """The summed cross-entropy of `features @ weight.T + bias` against `ids`."""
    device = features.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype
    with torch.autocast(device, enabled=False):
        loss: Tensor = _Chunked.apply(
            features.to(dtype), weight, bias, ids, torch.is_grad_enabled()
        )
    return loss


class _Chunked(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, features: Tensor, weight: Tensor, bias: Tensor | None, ids: Tensor, train: bool
    ) -> Tensor:
        wanted = [train and needed for needed in ctx.needs_input_grad[:3]]
        in_blocks = (
            features.is_cpu and features.dtype == torch.float32 and not products.ONEDNN_IS_FASTER
        )
        sums = _blocked_sums if in_blocks else _sums
        loss, ctx.gradients = sums(features, weight, bias, ids, wanted)
        return loss

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        gradients, ctx.gradients = ctx.gradients, None
        return (
            *(None if gradient is None else gradient.mul_(upstream[0]) for gradient in gradients),
            None,
            None,
        )


def _sums(
    features: Tensor, weight: Tensor, bias: Tensor | None, ids: Tensor, wanted: list[bool]
) -> Sums:
    """The products are in the precision of `features`, and the sums over chunks in that of `weight`."""
    size, loss = len(weight), weight.new_zeros(())
    table, shift = _aligned(weight, bias, features.dtype)
    chunks = _chunk_count(features, weight)
    to_features, to_table, to_shift = [], None, weight.new_zeros(len(table))
    for chunk, right in zip(features.chunk(chunks), ids[:, None].chunk(chunks), strict=True):
        logits = product(chunk, table.T, shift)
        # A rare token's probability is below the range of fp16.
        chances = (
            logits.softmax(1, weight.dtype)
            if logits.dtype == torch.float16
            else torch.softmax(logits, 1, out=logits)
        )
        chance = chances.gather(1, right).to(loss.dtype)
        loss -= (
            chance.clamp(min=torch.finfo(loss.dtype).tiny).log().sum()
        )  # caps a target's loss at 87
        errors = chances.scatter_(1, right, (chance - 1).to(chances.dtype)).to(logits.dtype)
        if wanted[0]:
            to_features.append(product(errors, table))
        if wanted[1]:
            part = product(errors.T, chunk)
            to_table = part.to(weight.dtype) if to_table is None else to_table.add_(part)
        if wanted[2]:
            to_shift += errors.sum(0)
        del logits, chances, errors  # or two chunks would be held at once
    return loss, [
        torch.cat(to_features) if wanted[0] else None,
        None if to_table is None else to_table[:size].contiguous(),
        to_shift[:size] if wanted[2] else None,
    ]


def _blocked_sums(
    features: Tensor, weight: Tensor, bias: Tensor | None, ids: Tensor, wanted: list[bool]
) -> Sums:
    """For a CPU, where a softmax over whole rows of logits waits for memory.

    The logits are shifted by their target's, which is known beforehand, so each block is finished while it is in the
    cache. The division by their total is then done on the narrow side of each product.
    """
    bias = weight.new_zeros(len(weight)) if bias is None else bias
    size, chunks = BLOCK * torch.get_num_threads(), _chunk_count(features, weight)
    blocks = [slice(first, first + size) for first in range(0, len(weight), size)]
    loss, to_features, to_bias = weight.new_zeros(()), [], torch.zeros_like(bias)
    to_weight = torch.zeros_like(weight) if wanted[1] else None
    for chunk, right in zip(features.chunk(chunks), ids.chunk(chunks), strict=True):
        own = (chunk * weight[right]).sum(1) + bias[right]
        odds, totals, mixed = [], torch.zeros_like(own), torch.zeros_like(chunk)
        for block in blocks:
            odds.append(
                (bias[block, None] - own).addmm_(weight[block], chunk.T).clamp_(max=FURTHEST).exp_()
            )
            totals += odds[-1].sum(0)
            if wanted[0]:
                mixed.addmm_(odds[-1].T, weight[block])
        loss += totals.log().sum()
        to_features.append(mixed / totals[:, None] - weight[right])
        shares, scaled = 1 / totals, chunk / totals[:, None]
        for block, part in zip(blocks, odds, strict=True):
            if to_weight is not None:
                to_weight[block].addmm_(part, scaled)
            if wanted[2]:
                to_bias[block].addmv_(part, shares)
        if to_weight is not None:
            to_weight.index_add_(0, right, chunk, alpha=-1)
        to_bias.index_add_(0, right, torch.ones_like(own), alpha=-1)
    return loss, [
        torch.cat(to_features) if wanted[0] else None,
        to_weight,
        to_bias if wanted[2] else None,
    ]


def _chunk_count(features: Tensor, weight: Tensor) -> int:
    return max(
        -(-len(features) * len(weight) // (CPU_LOGITS if features.is_cpu else GPU_LOGITS)), 1
    )


def _aligned(
    weight: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> tuple[Tensor, Tensor | None]:
    """The weight and bias in a half precision, with spare tokens that have no chance. In fp32 nothing is gained."""
    if dtype == weight.dtype:
        return weight, bias
    size = len(weight)
    table = weight.new_empty(size + -size % ALIGNMENT, weight.shape[1], dtype=dtype)
    shift = table.new_full((len(table),), -torch.inf)
    table[:size].copy_(weight)
    table[size:].zero_()
    shift[:size].copy_(weight.new_zeros(size) if bias is None else bias)
    return table, shift
