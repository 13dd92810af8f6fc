"""This process's place among those that torchrun started. By itself it is rank 0 of 1."""

import os


def rank() -> int:
    return int(os.environ.get("RANK", "0"))


def world_size() -> int:
    return int(os.environ.get("WORLD_SIZE", "1"))


def local_rank(default: int | None = None) -> int:
    """Its number within its node, which is also its GPU's."""
    return int(os.environ.get("LOCAL_RANK", default or 0))
