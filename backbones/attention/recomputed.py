"""CPU attention within one long example, which recomputes its weights in the backward pass.

It processes one head and one block of queries at a time. Unlike torch's fused kernel it supports
dropout and is fast in bf16, and it needs less time and memory than activation checkpointing.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from backbones import fast
from backbones.products import product

QUERIES_AT_ONCE = 512


def attend(query: Tensor, key: Tensor, value: Tensor, rate: float, scale: float) -> Tensor:
    """Compute attention on (heads, tokens, width) tensors, with dropout `rate`."""
    with torch.autocast("cpu", enabled=False):
        scaled = (query * scale).contiguous()
        return _Recomputed.apply(scaled, key.contiguous(), value.contiguous(), rate)


def _tiles(query: Tensor, key: Tensor, rate: float) -> Iterator[tuple[int, slice, Tensor, Tensor]]:
    """Yield each head and block of queries, with its weights before and after dropout."""
    for head in range(len(query)):
        for first in range(0, query.shape[1], QUERIES_AT_ONCE):
            at = slice(first, first + QUERIES_AT_ONCE)
            weights = product(query[head, at], key[head].T).softmax(1)
            yield head, at, weights, fast.dropout(weights, rate) if rate else weights


class _Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, rate: float) -> Tensor:
        ctx.rate = rate
        ctx.draws = torch.get_rng_state()
        output = torch.empty_like(query)
        by_column = value.mT.contiguous().mT
        for head, at, _, dropped in _tiles(query, key, rate):
            output[head, at] = product(dropped, by_column[head])
        ctx.save_for_backward(query, key, value, output)
        return output

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, output = ctx.saved_tensors
        gradient = upstream[0].contiguous()
        # For each query, the weighted mean of its weights' gradients.
        means = (gradient.float() * output).sum(2, keepdim=True).to(query.dtype)
        by_column = key.mT.contiguous().mT
        to_query = torch.empty_like(query)
        to_key, to_value = torch.zeros(2, *key.mT.shape)  # Accumulated in fp32.
        with torch.random.fork_rng([]), torch.autocast("cpu", enabled=False):
            torch.set_rng_state(ctx.draws)
            for head, at, weights, dropped in _tiles(query, key, ctx.rate):
                to_value[head] += product(gradient[head, at].T.contiguous(), dropped)
                to_scores = product(gradient[head, at], value[head].T).mul_(dropped)
                to_scores.addcmul_(weights, means[head, at], value=-1)
                to_query[head, at] = product(to_scores, by_column[head])
                to_key[head] += product(query[head, at].T.contiguous(), to_scores)
        return to_query, to_key.mT.to(key.dtype), to_value.mT.to(value.dtype), None
