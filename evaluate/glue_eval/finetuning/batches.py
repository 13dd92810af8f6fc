"""Texts, tokenised once, and the padded batches that are cut from them."""

from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

import numpy as np
import torch

TOKENISE_AT_ONCE = 4096
BATCHES_SORTED_TOGETHER = 50  # enough to remove nearly all padding, while batches still differ from epoch to epoch


class Encoded:
    """Examples as token ids, stored end to end."""

    def __init__(self, texts: Sequence[tuple[str, ...]], tokenizer: Any, max_length: int, segments: bool) -> None:
        self.pad_id = tokenizer.pad_token_id
        pieces: dict[str, list[np.ndarray]] = {"input_ids": [], **({"token_type_ids": []} if segments else {})}
        lengths: list[int] = []
        for start in range(0, len(texts), TOKENISE_AT_ONCE):
            columns = map(list, zip(*texts[start : start + TOKENISE_AT_ONCE], strict=True))
            encoded = tokenizer(*columns, truncation=True, max_length=max_length, return_attention_mask=False)
            lengths += map(len, encoded["input_ids"])
            for name, arrays in pieces.items():
                arrays.append(np.fromiter(chain.from_iterable(encoded[name]), np.int32))
        self.fields = {name: np.concatenate(arrays) for name, arrays in pieces.items()}
        self.lengths = np.array(lengths)
        self.starts = np.cumsum(self.lengths) - self.lengths

    def __len__(self) -> int:
        return len(self.lengths)

    def batch(self, rows: np.ndarray, device: torch.device) -> dict[str, torch.Tensor]:
        """The model's inputs for these rows, padded to the longest of them."""
        positions = np.arange(self.lengths[rows].max())
        real = positions < self.lengths[rows, None]
        inputs = {"attention_mask": real}
        for name, values in self.fields.items():
            taken = values.take(self.starts[rows, None] + positions, mode="clip")
            inputs[name] = np.where(real, taken, self.pad_id if name == "input_ids" else 0)
        return {name: torch.from_numpy(array).to(device, torch.long) for name, array in inputs.items()}


def cut(rows: np.ndarray, size: int) -> list[np.ndarray]:
    return [rows[start : start + size] for start in range(0, len(rows), size)]


def training_batches(lengths: np.ndarray, batch_size: int, seed: int, group_by_length: bool) -> Iterator[np.ndarray]:
    """The rows of each batch, epoch after epoch without end. An epoch holds every row once."""
    random = np.random.default_rng(seed)
    while True:
        pools = cut(random.permutation(len(lengths)), batch_size * BATCHES_SORTED_TOGETHER)
        if group_by_length:
            pools = [pool[np.argsort(lengths[pool], kind="stable")] for pool in pools]
        batches = [batch for pool in pools for batch in cut(pool, batch_size)]
        yield from (batches[number] for number in random.permutation(len(batches)))
