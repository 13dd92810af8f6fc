"""Cross-entropy over a vocabulary, computed without storing all the logits.

In a small model the logits are larger than all other activations together. We therefore process the
targets in chunks, turn each chunk's logits into their gradient in place, and keep only the
gradients of the inputs.
"""

from typing import Any

import torch
from torch import Tensor

from backbones import products
from backbones.products import product

# The most logits that are held at once.
CPU_LOGITS = 10 * 2**20
GPU_LOGITS = 2**27
ALIGNMENT = 64  # Tensor cores need the vocabulary size to be a multiple of this.
BLOCK = 512  # Vocabulary entries per thread, so that their logits stay in its cache.
# The clamp on a logit minus its target's, so that exponentials cannot overflow.
LARGEST_MARGIN = 70

# The loss, and its gradients for the features, the weight and the bias.
Sums = tuple[Tensor, list[Tensor | None]]


def vocabulary_loss(features: Tensor, weight: Tensor, bias: Tensor | None, ids: Tensor) -> Tensor:
    """Return the summed cross-entropy of `features @ weight.T + bias` against `ids`."""
    features = features.to(compute_dtype(features.device))
    with torch.autocast(features.device.type, enabled=False):
        return _Chunked.apply(features, weight, bias, ids, torch.is_grad_enabled())


def compute_dtype(device: torch.device) -> torch.dtype:
    """Return the dtype in which autocast currently multiplies matrices on that device."""
    is_mixed = torch.is_autocast_enabled(device.type)
    return torch.get_autocast_dtype(device.type) if is_mixed else torch.float32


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
        gradients = [None if each is None else each.mul_(upstream[0]) for each in ctx.gradients]
        del ctx.gradients
        return *gradients, None, None


def _sums(
    features: Tensor, weight: Tensor, bias: Tensor | None, ids: Tensor, wanted: list[bool]
) -> Sums:
    """Compute the products in the dtype of `features`, and the sums in that of `weight`."""
    table, shift = _aligned(weight, bias, features.dtype)
    chunks = _chunk_count(features, weight)
    loss = weight.new_zeros(())
    to_features = []
    to_table = None
    to_shift = weight.new_zeros(len(table))
    for chunk, targets in zip(features.chunk(chunks), ids[:, None].chunk(chunks), strict=True):
        logits = product(chunk, table.T, shift)
        if logits.dtype == torch.float16:
            # A rare token's probability is below the range of fp16.
            probabilities = logits.softmax(1, weight.dtype)
        else:
            probabilities = torch.softmax(logits, 1, out=logits)
        own = probabilities.gather(1, targets).to(loss.dtype)
        loss -= own.clamp(min=torch.finfo(loss.dtype).tiny).log().sum()  # At most 87 per target.
        probabilities.scatter_(1, targets, (own - 1).to(probabilities.dtype))
        to_logits = probabilities.to(logits.dtype)
        if wanted[0]:
            to_features.append(product(to_logits, table))
        if wanted[1]:
            part = product(to_logits.T, chunk)
            to_table = part.to(weight.dtype) if to_table is None else to_table.add_(part)
        if wanted[2]:
            to_shift += to_logits.sum(0)
        del logits, probabilities, to_logits  # Otherwise two chunks would be in memory at once.
    return loss, [
        torch.cat(to_features) if wanted[0] else None,
        None if to_table is None else to_table[: len(weight)].contiguous(),
        to_shift[: len(weight)] if wanted[2] else None,
    ]


def _blocked_sums(
    features: Tensor, weight: Tensor, bias: Tensor | None, ids: Tensor, wanted: list[bool]
) -> Sums:
    """Compute `_sums` on a CPU, where a softmax over full rows of logits is memory-bound.

    The logits are shifted by their target's logit, which is known in advance, so each block of the
    vocabulary is finished while it is in the cache. The division by the softmax denominator is then
    applied to the smaller operand of each product.
    """
    bias = weight.new_zeros(len(weight)) if bias is None else bias
    size = BLOCK * torch.get_num_threads()
    blocks = [slice(first, first + size) for first in range(0, len(weight), size)]
    chunks = _chunk_count(features, weight)
    loss = weight.new_zeros(())
    to_features = []
    to_weight = torch.zeros_like(weight) if wanted[1] else None
    to_bias = torch.zeros_like(bias)
    for chunk, targets in zip(features.chunk(chunks), ids.chunk(chunks), strict=True):
        own = (chunk * weight[targets]).sum(1) + bias[targets]
        exponentials = []
        totals = torch.zeros_like(own)
        mixed = torch.zeros_like(chunk)
        for block in blocks:
            margins = (bias[block, None] - own).addmm_(weight[block], chunk.T)
            exponentials.append(margins.clamp_(max=LARGEST_MARGIN).exp_())
            totals += exponentials[-1].sum(0)
            if wanted[0]:
                mixed.addmm_(exponentials[-1].T, weight[block])
        loss += totals.log().sum()
        to_features.append(mixed / totals[:, None] - weight[targets])
        shares = 1 / totals
        scaled = chunk / totals[:, None]
        for block, part in zip(blocks, exponentials, strict=True):
            if to_weight is not None:
                to_weight[block].addmm_(part, scaled)
            if wanted[2]:
                to_bias[block].addmv_(part, shares)
        if to_weight is not None:
            to_weight.index_add_(0, targets, chunk, alpha=-1)
        to_bias.index_add_(0, targets, torch.ones_like(own), alpha=-1)
    return loss, [
        torch.cat(to_features) if wanted[0] else None,
        to_weight,
        to_bias if wanted[2] else None,
    ]


def _chunk_count(features: Tensor, weight: Tensor) -> int:
    most = CPU_LOGITS if features.is_cpu else GPU_LOGITS
    return max(-(-len(features) * len(weight) // most), 1)


def _aligned(
    weight: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> tuple[Tensor, Tensor | None]:
    """Cast the weight and bias to half precision, padded with tokens of zero probability."""
    if dtype == weight.dtype:
        return weight, bias
    size = len(weight)
    table = weight.new_empty(size + -size % ALIGNMENT, weight.shape[1], dtype=dtype)
    shift = table.new_full((len(table),), -torch.inf)
    table[:size].copy_(weight)
    table[size:].zero_()
    shift[:size].copy_(weight.new_zeros(size) if bias is None else bias)
    return table, shift
