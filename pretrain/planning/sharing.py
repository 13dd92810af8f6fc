"""The arithmetic of sharing steps among tasks, and rows among corpora."""

from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise
from typing import TypeVar

K = TypeVar("K")


def interleave(counts: Sequence[int], position: int) -> tuple[int, int]:
    """Spread runs of these sizes evenly through each other.

    Returns whose turn `position` is, and how many turns that one has had before.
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
    """How many turns each has had before `position`, as `interleave` deals them."""
    if len(counts) == 1 or not position:
        return [position] * len(counts)
    half = len(counts) // 2
    before = _in_first_half(counts, position)
    return turns_before(counts[:half], before) + turns_before(counts[half:], position - before)


def _in_first_half(counts: Sequence[int], position: int) -> int:
    """How many of the turns before `position` the first half of the counts has had."""
    total = sum(counts)
    return (2 * position * sum(counts[: len(counts) // 2]) + total) // (2 * total)


def apportion(total: int, weights: Mapping[K, float]) -> dict[K, int]:
    """Whole shares that add up to `total`, each within one of its due."""
    sums = list(accumulate(weights.values(), initial=0))
    bounds = pairwise(round(total * part / sums[-1]) for part in sums)
    return {key: stop - start for key, (start, stop) in zip(weights, bounds, strict=True)}
