"""Where the examples of packed rows begin. It needs no torch, so the host can work them out."""

import numpy as np


def example_offsets(owners: np.ndarray) -> np.ndarray:
    """Returns the flat position at which each example starts, and then the end.

    A row's padding counts as an example. Empty examples at the end make their number a power of
    two, so that a compiled layer meets few shapes.
    """
    starts = np.flatnonzero(np.diff(owners, axis=1, prepend=-1))
    offsets = np.full(2 ** (len(starts) - 1).bit_length() + 1, owners.size, np.int32)
    offsets[: len(starts)] = starts
    return offsets
