"""Attention on offsets: each example attends to itself alone, with no mask, in memory that is linear in the row.

A kernel takes queries, keys and values as (tokens, heads, width), the examples' offsets, and a bound on their length.
With a `window`, a token sees only so many others on each side.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from backbones.attention import dense, recomputed
from backbones.products import ONEDNN_IS_FASTER

Kernel = Callable[[Tensor, Tensor, Tensor, Tensor, int, float, float, int | None], Tensor]

LONGEST_KEPT = 512  # tokens; the weights of a longer example are not kept for the backward pass, but computed again


def flash_supports(device: torch.device, dtype: torch.dtype, head_width: int) -> bool:
    """Whether flash attention is meant to run here. If it is not, dense attention is no fault."""
    from_ampere_on = torch.cuda.get_device_capability(device) >= (8, 0)
    return from_ampere_on and dtype != torch.float32 and head_width % 8 == 0 and head_width <= 256


def flash(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    offsets: Tensor,
    longest: int,
    rate: float,
    scale: float,
    window: int | None,
) -> Tensor:
    """torch's flash attention: fp16 or bf16, on a GPU from Ampere on."""
    inputs, reach = (
        (query, key, value, offsets, offsets, longest, longest),
        -1 if window is None else window,
    )
    if rate:  # the public function has no dropout
        options = {"scale": scale, "window_size_left": reach, "window_size_right": reach}
        return torch.ops.aten._flash_attention_forward(*inputs, rate, False, False, **options)[0]
    from torch.nn.attention.varlen import varlen_attn

    output = varlen_attn(*inputs, scale=scale, window_size=(reach, reach))
    assert isinstance(output, Tensor)
    return output


@torch.compiler.disable  # its shapes follow the examples
def by_example(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    offsets: Tensor,
    longest: int,
    rate: float,
    scale: float,
    window: int | None,
) -> Tensor:
    """For the CPU, where the offsets can be read at no cost."""
    if window is not None:
        return _banded(query, key, value, offsets, rate, scale, window)
    return each_example(query, key, value, offsets, offsets, rate, scale)


def each_example(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    query_offsets: Tensor,
    offsets: Tensor,
    rate: float,
    scale: float,
) -> Tensor:
    """An example may have fewer queries than keys."""
    parts = (query, query_offsets), (key, offsets), (value, offsets)
    examples = zip(
        *(each.transpose(0, 1)[None].split(at.diff().tolist(), 2) for each, at in parts),
        strict=True,
    )
    return torch.cat(
        [_whole(q, k, v, rate, scale)[0].transpose(0, 1) for q, k, v in examples if q.shape[2]]
    )


def _whole(query: Tensor, key: Tensor, value: Tensor, rate: float, scale: float) -> Tensor:
    fused_suits = (
        not rate and query.dtype == torch.float32 and not ONEDNN_IS_FASTER
    )  # it keeps no weights either
    if fused_suits or key.shape[2] <= LONGEST_KEPT:
        return dense.attend(query, key, value, None, rate, scale)
    return recomputed.attend(query[0], key[0], value[0], rate, scale)[None]


def _banded(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    offsets: Tensor,
    rate: float,
    scale: float,
    window: int,
) -> Tensor:
    """Cuts all tokens into blocks as wide as the window. A block's keys are its own and its two neighbours'."""
    tokens, size = len(query), max(window, 1)
    spare = -tokens % size

    def own(values: Tensor) -> Tensor:
        return F.pad(values, (0, 0, 0, 0, 0, spare)).unflatten(0, (-1, size))

    def around(values: Tensor) -> Tensor:
        blocks = F.pad(values, (0, 0, 0, 0, size, spare + size)).unflatten(0, (-1, size))
        return torch.cat([blocks[:-2], blocks[1:-1], blocks[2:]], 1)

    owners = (
        1 + torch.repeat_interleave(offsets.diff())[:, None, None]
    )  # 0 is for what is added here
    allowed = own(owners) == around(owners).permute(0, 2, 3, 1)
    allowed = allowed.transpose(1, 2) & dense.near(3 * size, window, query.device)[size : 2 * size]
    inputs = own(query).transpose(1, 2), around(key).transpose(1, 2), around(value).transpose(1, 2)
    return (
        dense.attend(*inputs, dense.as_mask(allowed, query.dtype), rate, scale)
        .transpose(1, 2)
        .flatten(0, 1)[:tokens]
    )


KERNELS: dict[str, Kernel] = {"cuda": flash, "cpu": by_example}
