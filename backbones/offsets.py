"""The offsets of the examples in packed rows, computed on the host without torch."""

import numpy as np


def example_offsets(owners: np.ndarray) -> np.ndarray:
    """Return the flat position at which each example starts, followed by the total length.

    A row's padding counts as an example. Empty examples are appended to make the count a power of
    two, so that a compiled layer sees few shapes.
    """
    starts = np.flatnonzero(np.diff(owners, axis=1, prepend=-1))
    offsets = np.full(2 ** (len(starts) - 1).bit_length() + 1, owners.size, np.int32)
    offsets[: len(starts)] = starts
    return offsets
