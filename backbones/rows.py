"""Rows of token ids, padded batches of them, and windows over long texts. Imports no torch."""

from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np


class TokenRows:
    """Rows of different lengths, stored end to end.

    `fields` maps each input of the model, such as "input_ids", to a flat array with a value for
    every token. No batch is padded beyond `max_length`.
    """

    def __init__(
        self, fields: dict[str, np.ndarray], lengths: Sequence[int], pad_id: int, max_length: int
    ) -> None:
        self.fields = fields
        self.pad_id = pad_id
        self.max_length = max_length
        self.lengths = np.array(lengths)
        self.starts = np.cumsum(self.lengths) - self.lengths

    @staticmethod
    def from_lists(
        inputs: Mapping[str, Sequence[Any]], pad_id: int | None, max_length: int
    ) -> "TokenRows":
        """Build the rows from a tokenizer's output, which has a list for each row and input."""
        fields = {name: np.fromiter(chain(*rows), np.int32) for name, rows in inputs.items()}
        return TokenRows(fields, list(map(len, inputs["input_ids"])), pad_id or 0, max_length)

    def __len__(self) -> int:
        return len(self.lengths)

    def batch(self, rows: np.ndarray, multiple: int = 1) -> dict[str, np.ndarray]:
        """Return the model's inputs for these rows, each of shape (rows, width).

        The width is the length of the longest row, rounded up to a `multiple`.
        """
        longest = self.lengths[rows].max()
        width = max(min(longest + -longest % multiple, self.max_length), longest)
        inputs = {"attention_mask": np.arange(width) < self.lengths[rows, None]}
        for name, values in self.fields.items():
            filler = self.pad_id if name == "input_ids" else 0
            inputs[name] = self.padded(values, rows, width, filler)
        return inputs

    def padded(self, values: np.ndarray, rows: np.ndarray, width: int, filler: int) -> np.ndarray:
        """Given a value for every stored token, return those of these rows, as (rows, width)."""
        positions = np.arange(width)
        taken = values.take(self.starts[rows, None] + positions, mode="clip")
        return np.where(positions < self.lengths[rows, None], taken, filler)


def windows(length: int, width: int, overlap: int = 0) -> range:
    """Return the start of each window of `width` tokens that is needed to cover `length` tokens.

    Each window repeats the last `overlap` tokens of the one before. The last may be shorter.
    """
    return range(0, max(length - overlap, 1), max(width - overlap, 1))


def passage_starts(length: int, width: int) -> range:
    """Return where each search passage of a document begins.

    A document is truncated, as in sentence-transformers, unless that would drop most of it.
    """
    return windows(length if length > 2 * width else 1, width)
