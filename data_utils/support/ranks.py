"""This process's rank under torchrun. Without torchrun it is rank 0 of 1."""

import os
from typing import TypeVar

Item = TypeVar("Item")


def rank() -> int:
    return int(os.environ.get("RANK", "0"))


def world_size() -> int:
    return int(os.environ.get("WORLD_SIZE", "1"))


def rotate_by_rank(items: list[Item]) -> list[Item]:
    """Start each rank at a different item, so that ranks which share a cache rarely repeat work."""
    first = rank() * len(items) // world_size()
    return items[first:] + items[:first]


def local_rank(default: int | None = None) -> int:
    """Return the rank within this node, which is also the GPU index."""
    return int(os.environ.get("LOCAL_RANK", default or 0))
