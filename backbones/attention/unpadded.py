"""Attention on offsets: each example attends to itself alone, in memory linear in the row.

A kernel takes queries, keys and values as (tokens, heads, width), the examples' offsets, and a
bound on their length. With a `window`, a token sees only so many others on each side.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn

from backbones.attention import dense, recomputed

Kernel = Callable[[Tensor, Tensor, Tensor, Tensor, int, float, float, int | None], Tensor]

# A longer example's weights are not kept for the backward pass, but computed again.
LONGEST_KEPT = 512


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
    inputs = (query, key, value, offsets, offsets, longest, longest)
    reach = -1 if window is None else window
    if rate:  # the public function has no dropout
        options = {"scale": scale, "window_size_left": reach, "window_size_right": reach}
        return torch.ops.aten._flash_attention_forward(*inputs, rate, False, False, **options)[0]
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
    """Attends within one example after another. Each may have fewer queries than keys."""

    def split(values: Tensor, at: Tensor) -> tuple[Tensor, ...]:
        return values.transpose(0, 1)[None].split(at.diff().tolist(), 2)

    queries = split(query, query_offsets)
    examples = zip(queries, split(key, offsets), split(value, offsets), strict=True)
    outputs = [_one_example(q, k, v, rate, scale) for q, k, v in examples if q.shape[2]]
    return torch.cat([output[0].transpose(0, 1) for output in outputs])


def _one_example(query: Tensor, key: Tensor, value: Tensor, rate: float, scale: float) -> Tensor:
    if key.shape[2] <= LONGEST_KEPT or not dense.keeps_weights(query, rate):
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
    """Cuts the tokens into blocks as wide as the window. Each sees itself and its neighbours."""
    tokens = len(query)
    size = max(window, 1)
    spare = -tokens % size

    def own(values: Tensor) -> Tensor:
        return F.pad(values, (0, 0, 0, 0, 0, spare)).unflatten(0, (-1, size))

    def around(values: Tensor) -> Tensor:
        blocks = F.pad(values, (0, 0, 0, 0, size, spare + size)).unflatten(0, (-1, size))
        return torch.cat([blocks[:-2], blocks[1:-1], blocks[2:]], 1)

    # The padding that is added here has the owner 0.
    owners = 1 + torch.repeat_interleave(offsets.diff())[:, None, None]
    allowed = own(owners) == around(owners).permute(0, 2, 3, 1)
    allowed = allowed.transpose(1, 2) & dense.near(3 * size, window, query.device)[size : 2 * size]
    inputs = own(query).transpose(1, 2), around(key).transpose(1, 2), around(value).transpose(1, 2)
    output = dense.attend(*inputs, dense.as_mask(allowed, query.dtype), rate, scale)
    return output.transpose(1, 2).flatten(0, 1)[:tokens]


KERNELS: dict[str, Kernel] = {"cuda": flash, "cpu": by_example}
