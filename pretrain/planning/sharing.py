"""The arithmetic of sharing steps among tasks, and rows among corpora."""

from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise
from typing import TypeVar

K = TypeVar("K")


def interleave(counts: Sequence[int], position: int) -> tuple[int, int]:
    """Evenly interleave several sequences whose lengths are `counts`.

    Returns the index of the sequence at `position`, and how many of its items come before it.
    """
    if len(counts) == 1:
        return 0, position
    half = len(counts) // 2
    before = _in_first_half(counts, position)
    if _in_first_half(counts, position + 1) > before:
        return interleave(counts[:half], before)
    which, earlier = interleave(counts[half:], position - before)
    return half + which, earlier


def turns_before(counts: Sequence[int], position: int) -> list[int]:
    """Return how many items of each sequence `interleave` places before `position`."""
    if len(counts) == 1 or not position:
        return [position] * len(counts)
    half = len(counts) // 2
    before = _in_first_half(counts, position)
    return turns_before(counts[:half], before) + turns_before(counts[half:], position - before)


def _in_first_half(counts: Sequence[int], position: int) -> int:
    """Return how many items before `position` belong to the first half of the sequences."""
    total = sum(counts)
    return (2 * position * sum(counts[: len(counts) // 2]) + total) // (2 * total)


def apportion(total: int, weights: Mapping[K, float]) -> dict[K, int]:
    """Split `total` into integers in proportion to the weights, each with an error below 1."""
    sums = list(accumulate(weights.values(), initial=0))
    bounds = pairwise(round(total * part / sums[-1]) for part in sums)
    return {key: stop - start for key, (start, stop) in zip(weights, bounds, strict=True)}
