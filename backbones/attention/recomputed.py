"""Attention within one long example on a CPU. It keeps no weights: the backward pass computes them again.

It works on one head and a share of the queries at a time. Unlike torch's fused kernel it has dropout, is quick in
bf16, and can multiply through oneDNN.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from backbones import fast
from backbones.products import product

QUERIES_AT_ONCE = 512


def attend(query: Tensor, key: Tensor, value: Tensor, rate: float, scale: float) -> Tensor:
    """All are (heads, tokens, width)."""
    with torch.autocast("cpu", enabled=False):
        output: Tensor = _Recomputed.apply(
            (query * scale).contiguous(), key.contiguous(), value.contiguous(), rate
        )
    return output


def _tiles(query: Tensor, key: Tensor, rate: float) -> Iterator[tuple[int, slice, Tensor, Tensor]]:
    """For each head and its next queries: their weights, before and after dropout."""
    for head in range(len(query)):
        for first in range(0, query.shape[1], QUERIES_AT_ONCE):
            at = slice(first, first + QUERIES_AT_ONCE)
            weights = product(query[head, at], key[head].T).softmax(1)
            yield head, at, weights, fast.dropout(weights, rate) if rate else weights


class _Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, rate: float) -> Tensor:
        ctx.rate, ctx.draws = rate, torch.get_rng_state()
        output, by_column = torch.empty_like(query), value.mT.contiguous().mT
        for head, at, _, dropped in _tiles(query, key, rate):
            output[head, at] = product(dropped, by_column[head])
        ctx.save_for_backward(query, key, value, output)
        return output

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        (query, key, value, output), gradient = ctx.saved_tensors, upstream[0].contiguous()
        means = (
            (gradient.float() * output).sum(2, keepdim=True).to(query.dtype)
        )  # of the weights' gradients
        to_query, by_column = torch.empty_like(query), key.mT.contiguous().mT
        to_key, to_value = (torch.zeros(key.mT.shape) for _ in range(2))  # summed in fp32
        with torch.random.fork_rng([]), torch.autocast("cpu", enabled=False):
            torch.set_rng_state(ctx.draws)
            for head, at, weights, dropped in _tiles(query, key, ctx.rate):
                to_value[head] += product(gradient[head, at].T.contiguous(), dropped)
                to_scores = product(gradient[head, at], value[head].T).mul_(dropped)
                to_scores.addcmul_(weights, means[head, at], value=-1)
                to_query[head, at] = product(to_scores, by_column[head])
                to_key[head] += product(query[head, at].T.contiguous(), to_scores)
        return to_query, to_key.mT.to(key.dtype), to_value.mT.to(value.dtype), None
