"""Texts, tokenised once, and the padded batches that are cut from them."""

import math
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from glue_eval.splits import Texts

TOKENISE_AT_ONCE = 4096
# This removes nearly all padding, while batches still differ from epoch to epoch.
BATCHES_SORTED_TOGETHER = 50
IGNORED = -100  # The target of a token that adds no loss.


class Tokenization(NamedTuple):
    """How one model reads text."""

    tokenizer: Any
    max_length: int  # The most tokens in a row, by the settings and the model.
    limit: int  # The most that the model could take.
    segments: bool  # Whether it takes token_type_ids.


class Encoded:
    """Rows of token ids, stored end to end. Each is an example, with one target and one answer.

    A subclass may read a text in several rows. It then says, in `combine`, `targets` and `answers`,
    how the rows' outputs meet the labels.
    """

    targets_per_row = 1.0
    cut_share = 0.0  # The share of the texts that lost tokens.

    def __init__(
        self, fields: dict[str, np.ndarray], lengths: Sequence[int], pad_id: int, max_length: int
    ) -> None:
        self.fields = fields
        self.pad_id = pad_id
        self.max_length = max_length
        self.lengths = np.array(lengths)
        self.starts = np.cumsum(self.lengths) - self.lengths

    def __len__(self) -> int:
        return len(self.lengths)

    def batch(self, rows: np.ndarray, multiple: int = 1) -> dict[str, np.ndarray]:
        """The model's inputs, of shape (rows, width), padded to the longest or to a `multiple`."""
        width = min(math.ceil(self.lengths[rows].max() / multiple) * multiple, self.max_length)
        inputs = {"attention_mask": np.arange(width) < self.lengths[rows, None]}
        for name, values in self.fields.items():
            filler = self.pad_id if name == "input_ids" else 0
            inputs[name] = self.padded(values, rows, width, filler)
        return inputs

    def padded(self, values: np.ndarray, rows: np.ndarray, width: int, filler: int) -> np.ndarray:
        """From a value for each stored token, those of these rows."""
        positions = np.arange(width)
        taken = values.take(self.starts[rows, None] + positions, mode="clip")
        return np.where(positions < self.lengths[rows, None], taken, filler)

    def combine(self, rows: np.ndarray, logits: Any) -> Any:
        """The outputs of these rows, from the tensor that the model gave for their `batch`."""
        return logits

    def targets(self, labels: np.ndarray, rows: np.ndarray, shape: Sequence[int]) -> np.ndarray:
        """The targets of these rows' outputs, which have that shape."""
        return labels[rows]

    def answers(self, rows: np.ndarray, outputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The numbers of the answers that these rows give, and the outputs that give them."""
        return rows, outputs


def encode_texts(texts: Texts, tokenization: Tokenization) -> Encoded:
    """A row for each text or pair. One that is too long is cut as the tokenizer would cut it."""
    tokenizer, max_length, _, segments = tokenization
    names = ["input_ids", "token_type_ids"] if segments else ["input_ids"]
    pieces: dict[str, list[np.ndarray]] = {name: [] for name in names}
    lengths: list[int] = []
    cut_rows = 0
    for start in range(0, len(texts), TOKENISE_AT_ONCE):
        columns = map(list, zip(*texts[start : start + TOKENISE_AT_ONCE], strict=True))
        # The library's cost for cutting a pair is the product of the two lengths, so we cut here.
        encoded = tokenizer(*columns, return_attention_mask=False, truncation=False, verbose=False)
        too_long = [row for row, ids in enumerate(encoded["input_ids"]) if len(ids) > max_length]
        cut_rows += len(too_long)
        for row in too_long:
            shorter = _shortened(encoded, row, texts[start + row], tokenization)
            for name in names:
                encoded[name][row] = shorter[name]
        lengths += map(len, encoded["input_ids"])
        for name in names:
            pieces[name].append(np.fromiter(chain.from_iterable(encoded[name]), np.int32))
    fields = {name: np.concatenate(arrays) for name, arrays in pieces.items()}
    examples = Encoded(fields, lengths, tokenizer.pad_token_id, max_length)
    examples.cut_share = cut_rows / len(texts)
    return examples


def _shortened(encoded: Any, row: int, texts: Sequence[str], tokenization: Tokenization) -> Any:
    """One row's fields, cut. The shorter text has up to half the room, and the longer the rest."""
    tokenizer, max_length, *_ = tokenization
    if not tokenizer.is_fast:
        return tokenizer(*texts, truncation=True, max_length=max_length)
    text_of_token = np.array(encoded.sequence_ids(row), float)
    kept = np.isnan(text_of_token)  # The control tokens belong to neither text.
    room = max_length - kept.sum()
    shorter, longer = sorted((np.flatnonzero(text_of_token == text) for text in (0, 1)), key=len)
    share = min(len(shorter), room // 2)
    direction = -1 if tokenizer.truncation_side == "left" else 1
    kept[shorter[::direction][:share]] = True
    kept[longer[::direction][: room - share]] = True
    return {name: np.array(values[row])[kept] for name, values in encoded.items()}


def cut(rows: np.ndarray, size: int) -> list[np.ndarray]:
    return [rows[start : start + size] for start in range(0, len(rows), size)]


def training_batches(
    lengths: np.ndarray, batch_size: int, seed: int, group_by_length: bool
) -> Iterator[np.ndarray]:
    """The rows of each batch, epoch after epoch without end. An epoch holds every row once."""
    random = np.random.default_rng(seed)
    while True:
        pools = cut(random.permutation(len(lengths)), batch_size * BATCHES_SORTED_TOGETHER)
        if group_by_length:
            pools = [pool[np.argsort(lengths[pool], kind="stable")] for pool in pools]
        batches = [batch for pool in pools for batch in cut(pool, batch_size)]
        yield from (batches[number] for number in random.permutation(len(batches)))
