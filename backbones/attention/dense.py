"""Masked attention over full rows. Its memory is quadratic in the row length."""

import torch
import torch.nn.functional as F
from torch import Tensor

from backbones import fast


def attend(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, rate: float, scale: float
) -> Tensor:
    """Compute attention on (rows, heads, tokens, width) tensors, with dropout `rate`."""
    if not keeps_weights(query, rate):
        return F.scaled_dot_product_attention(query, key, value, mask, rate, scale=scale)
    scores = (query * scale) @ key.transpose(2, 3)
    if mask is not None:
        scores += mask
    weights = scores.softmax(-1)
    return (fast.dropout(weights, rate) if rate else weights) @ value


def keeps_weights(query: Tensor, rate: float) -> bool:
    """Return whether to compute the attention weights explicitly.

    The CPU's fused kernel has no dropout, and is slow in bf16.
    """
    return fast.bulk_suits(query) and (rate > 0 or query.dtype == torch.bfloat16)


def same_example(owners: Tensor) -> Tensor:
    """Return which tokens may attend to which, as (rows, 1, tokens, tokens)."""
    return owners[:, None, :, None] == owners[:, None, None]


def near(length: int, window: int, device: torch.device) -> Tensor:
    """Return which tokens lie within `window` of which, as (length, length)."""
    places = torch.arange(length, device=device)
    return (places[:, None] - places).abs() <= window


def as_mask(allowed: Tensor, dtype: torch.dtype) -> Tensor:
    """Return an additive mask. `dtype` should be the scores', or each layer would store a cast."""
    return torch.full_like(allowed, -torch.inf, dtype=dtype).masked_fill_(allowed, 0)
