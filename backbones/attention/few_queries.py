"""Last-layer attention for only the tokens that a loss reads. All other outputs are zero.

The shapes depend on the data, so this is used only on a CPU. The inputs are (rows, heads, tokens,
width), `reads` are flat positions, and the result is (rows, tokens, heads, width).
"""

from typing import Any

import torch
from torch import Tensor

from backbones import fast
from backbones.attention import dense, unpadded

LARGEST_SHARE = 0.5  # The fraction of tokens that are read. The break-even point is about 0.7.


def suits(query: Tensor, options: dict[str, Any]) -> bool:
    """Return whether this path is faster. Under compile, each size of `reads` would recompile."""
    if not fast.bulk_suits(query):
        return False
    return 0 < len(options.get("reads", ())) <= LARGEST_SHARE * len(query) * query.shape[2]


def in_rows(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor,
    reads: Tensor,
    rate: float,
    scale: float,
) -> Tensor:
    """Attend with a mask. Rows are padded with unread tokens to an equal number of queries."""
    is_read = _is_read(query, reads)
    query = query.transpose(1, 2)
    places = is_read.argsort(dim=1, descending=True, stable=True)[:, : int(is_read.sum(1).max())]
    at = (places + is_read.shape[1] * torch.arange(len(places))[:, None]).flatten()
    asking = query.flatten(0, 1).index_select(0, at).unflatten(0, places.shape)
    own_mask = mask[:, 0].flatten(0, 1).index_select(0, at).unflatten(0, places.shape)
    output = dense.attend(asking.transpose(1, 2), key, value, own_mask[:, None], rate, scale)
    return _spread(output.transpose(1, 2).flatten(0, 1), at, query.shape)


def in_examples(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    offsets: Tensor,
    reads: Tensor,
    rate: float,
    scale: float,
) -> Tensor:
    at = _is_read(query, reads).flatten().nonzero()[:, 0]
    query, key, value = (each.transpose(1, 2) for each in (query, key, value))
    asking = query.flatten(0, 1).index_select(0, at)
    asking_offsets = torch.searchsorted(at, offsets)
    output = unpadded.each_example(
        asking, key.flatten(0, 1), value.flatten(0, 1), asking_offsets, offsets, rate, scale
    )
    return _spread(output, at, query.shape)


def _is_read(query: Tensor, reads: Tensor) -> Tensor:
    """Return a (rows, tokens) mask of the tokens that are read."""
    flat = torch.zeros(len(query) * query.shape[2], dtype=torch.bool)
    return flat.index_fill_(0, reads, True).view(len(query), -1)


def _spread(outputs: Tensor, at: Tensor, shape: torch.Size) -> Tensor:
    return outputs.new_zeros(shape).flatten(0, 1).index_copy(0, at, outputs).view(shape)
