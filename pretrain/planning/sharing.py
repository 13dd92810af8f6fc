"""The arithmetic of sharing steps among tasks and rows among corpora, and of how much each has had so far."""

from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise
from typing import TypedDict, TypeVar

K = TypeVar("K")


class Piece(TypedDict):
    """Consecutive steps of one stage at one batch size. It is a whole stage, unless a branch began within it."""

    name: str
    steps: dict[str, int]  # by the tasks that share a step, joined with +
    batch_size: int
    rows: list[int]  # from each of the stage's corpora


def first_steps(pieces: Sequence[Piece], steps: int) -> list[Piece]:
    """The pieces that lie before a step, with the last one cut off there."""
    done: list[Piece] = []
    for piece in pieces:
        if not (count := min(steps, sum(piece["steps"].values()))):
            break
        turns = zip(piece["steps"], _turns(list(piece["steps"].values()), count), strict=True)
        rows = _turns(piece["rows"], count * piece["batch_size"])
        done.append({**piece, "steps": {key: taken for key, taken in turns if taken}, "rows": rows})
        steps -= count
    return done


def interleave(counts: Sequence[int], position: int) -> tuple[int, int]:
    """Spread runs of these sizes evenly through each other: whose turn is `position`, and how many has it had?"""
    if len(counts) == 1:
        return 0, position
    half = len(counts) // 2
    before, after = _in_first_half(counts, position), _in_first_half(counts, position + 1)
    if after > before:
        return interleave(counts[:half], before)
    which, earlier = interleave(counts[half:], position - before)
    return half + which, earlier


def _turns(counts: Sequence[int], position: int) -> list[int]:
    """How many turns each has had before `position`, as `interleave` deals them."""
    if len(counts) == 1 or not position:
        return [position] * len(counts)
    half, before = len(counts) // 2, _in_first_half(counts, position)
    return _turns(counts[:half], before) + _turns(counts[half:], position - before)


def _in_first_half(counts: Sequence[int], position: int) -> int:
    return (2 * position * sum(counts[: len(counts) // 2]) + sum(counts)) // (2 * sum(counts))


def apportion(total: int, weights: Mapping[K, float]) -> dict[K, int]:
    """Whole shares that add up to `total`, each within one of its due."""
    sums = list(accumulate(weights.values(), initial=0))
    bounds = pairwise(round(total * part / sums[-1]) for part in sums)
    return {key: stop - start for key, (start, stop) in zip(weights, bounds, strict=True)}
