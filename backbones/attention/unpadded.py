"""Variable-length attention within each example, in memory linear in the row length.

A kernel takes queries, keys and values as (tokens, heads, width), the examples' offsets, and an
upper bound on their length. With a `window`, a token attends to that many tokens on each side.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn

from backbones.attention import dense, recomputed

Kernel = Callable[[Tensor, Tensor, Tensor, Tensor, int, float, float, int | None], Tensor]

# For a longer example, the attention weights are recomputed in the backward pass.
LONGEST_KEPT = 512


def flash_supports(device: torch.device, dtype: torch.dtype, head_width: int) -> bool:
    """Return whether flash attention supports this GPU, precision and head width."""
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
    """Run torch's flash attention, which needs fp16 or bf16 and an Ampere or newer GPU."""
    inputs = (query, key, value, offsets, offsets, longest, longest)
    reach = -1 if window is None else window
    if rate:  # The public function has no dropout.
        options = {"scale": scale, "window_size_left": reach, "window_size_right": reach}
        return torch.ops.aten._flash_attention_forward(*inputs, rate, False, False, **options)[0]
    output = varlen_attn(*inputs, scale=scale, window_size=(reach, reach))
    assert isinstance(output, Tensor)
    return output


@torch.compiler.disable  # Its shapes depend on the data.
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
    """Run the CPU kernel, which can read the offsets without waiting for a device."""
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
    """Attend within each example in turn. An example may have fewer queries than keys."""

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
    """Compute sliding-window attention in blocks, each attending to itself and its neighbours."""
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
