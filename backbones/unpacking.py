"""Convert packed rows to padded batches with one example per row, as stock models expect."""

from typing import NamedTuple

import numpy as np

# The fraction of padding in a batch, below which more batches cost more than they save.
MOST_PADDING = 0.25


class Unpacked(NamedTuple):
    # For each batch, the flat position that each token comes from, or -1 for padding.
    batches: list[np.ndarray]
    # For each flat position, its index among the tokens of all batches, or 0 for padding.
    places: np.ndarray


def unpack(owners: np.ndarray, *, may_pad: bool) -> Unpacked:
    """Batch examples of similar length together or, unless `may_pad`, those of equal length."""
    starts = np.flatnonzero(np.diff(owners, axis=1, prepend=-1))
    lengths = np.diff(starts, append=owners.size)
    is_example = owners.ravel()[starts] > 0
    if is_example.any():  # If all is padding, keep it, because a model cannot run on no input.
        starts, lengths = starts[is_example], lengths[is_example]
    longest_first = np.argsort(-lengths, kind="stable")
    starts, lengths = starts[longest_first], lengths[longest_first]

    batches = []
    while len(starts):
        padding = np.cumsum(lengths[0] - lengths) / np.cumsum(lengths)
        count = np.count_nonzero(padding <= (MOST_PADDING if may_pad else 0))
        columns = np.arange(lengths[0])
        batches.append(
            np.where(columns < lengths[:count, None], starts[:count, None] + columns, -1)
        )
        starts, lengths = starts[count:], lengths[count:]

    sources = np.concatenate([batch.ravel() for batch in batches])
    places = np.zeros(owners.size, np.int64)
    places[sources[sources >= 0]] = np.flatnonzero(sources >= 0)
    return Unpacked(batches, places)
