"""Attention over whole rows, with a mask. It runs on any device, and its memory grows with the square of the row."""

import torch
import torch.nn.functional as F
from torch import Tensor

from backbones import fast


def attend(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, rate: float, scale: float
) -> Tensor:
    """All are (rows, heads, tokens, width). Runs resume bit for bit only while this arithmetic stays as it is."""
    # The CPU's fused kernel has no dropout, and is slow in bf16.
    if not fast.bulk_suits(query) or not (rate or query.dtype == torch.bfloat16):
        return F.scaled_dot_product_attention(query, key, value, mask, rate, scale=scale)
    scores = (query * scale) @ key.transpose(2, 3)
    if mask is not None:
        scores += mask
    weights = scores.softmax(-1)
    return (fast.dropout(weights, rate) if rate else weights) @ value


def same_example(owners: Tensor) -> Tensor:
    """(rows, 1, tokens, tokens) booleans."""
    return owners[:, None, :, None] == owners[:, None, None]


def near(length: int, window: int, device: torch.device) -> Tensor:
    places = torch.arange(length, device=device)
    return (places[:, None] - places).abs() <= window


def as_mask(allowed: Tensor, dtype: torch.dtype) -> Tensor:
    """Floats, since eager attention misreads booleans; in the layers' type, or each would keep a cast of its own."""
    return torch.full_like(allowed, -torch.inf, dtype=dtype).masked_fill_(allowed, 0)
