"""Texts, tokenised once, and the padded batches that are cut from them."""

from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

import numpy as np
import torch

TOKENISE_AT_ONCE = 4096
BATCHES_SORTED_TOGETHER = (
    50  # enough to remove nearly all padding, while batches still differ from epoch to epoch
)
IGNORED = -100  # the target of a token that adds no loss


class Encoded:
    """Rows of token ids, stored end to end. Each is an example, with one target and one answer."""

    def __init__(
        self, fields: dict[str, np.ndarray], lengths: Sequence[int], pad_id: int, max_length: int
    ) -> None:
        self.fields, self.pad_id, self.max_length = fields, pad_id, max_length
        self.lengths, self.targets_per_row = np.array(lengths), 1.0
        self.starts = np.cumsum(self.lengths) - self.lengths

    def __len__(self) -> int:
        return len(self.lengths)

    def batch(
        self, rows: np.ndarray, device: torch.device, multiple: int = 1
    ) -> dict[str, torch.Tensor]:
        """The model's inputs for these rows, padded to the longest of them or on to a `multiple`."""
        width = min(-(-self.lengths[rows].max() // multiple) * multiple, self.max_length)
        inputs = {"attention_mask": np.arange(width) < self.lengths[rows, None]}
        for name, values in self.fields.items():
            inputs[name] = self.padded(
                values, rows, width, self.pad_id if name == "input_ids" else 0
            )
        return dict(
            zip(
                inputs,
                to_device(np.stack(list(inputs.values()), dtype=np.int64), device),
                strict=True,
            )
        )

    def padded(self, values: np.ndarray, rows: np.ndarray, width: int, filler: int) -> np.ndarray:
        """From a value for each stored token, those of these rows."""
        positions = np.arange(width)
        taken = values.take(self.starts[rows, None] + positions, mode="clip")
        return np.where(positions < self.lengths[rows, None], taken, filler)

    def targets(self, labels: np.ndarray, rows: np.ndarray, shape: Sequence[int]) -> np.ndarray:
        """The targets of the outputs, of that shape, that the model gives for these rows."""
        return labels[rows]

    def answers(self, rows: np.ndarray, outputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The numbers of the answers that these rows give, and the outputs that give them."""
        return rows, outputs


def encode_texts(
    texts: Sequence[tuple[str, ...]], tokenizer: Any, max_length: int, segments: bool
) -> Encoded:
    pieces: dict[str, list[np.ndarray]] = {
        "input_ids": [],
        **({"token_type_ids": []} if segments else {}),
    }
    lengths: list[int] = []
    # The library's cost for cutting a pair grows with the product of the two lengths, so we cut pairs ourselves.
    cuts_here = len(texts[0]) == 2 and tokenizer.is_fast
    cutting = (
        {"truncation": False, "verbose": False}
        if cuts_here
        else {"truncation": True, "max_length": max_length}
    )
    for start in range(0, len(texts), TOKENISE_AT_ONCE):
        columns = map(list, zip(*texts[start : start + TOKENISE_AT_ONCE], strict=True))
        encoded = tokenizer(*columns, return_attention_mask=False, **cutting)
        for row in [row for row, ids in enumerate(encoded["input_ids"]) if len(ids) > max_length]:
            kept = _kept_of_pair(encoded.sequence_ids(row), max_length, tokenizer.truncation_side)
            for name in pieces:
                encoded[name][row] = np.array(encoded[name][row])[kept]
        lengths += map(len, encoded["input_ids"])
        for name, arrays in pieces.items():
            arrays.append(np.fromiter(chain.from_iterable(encoded[name]), np.int32))
    fields = {name: np.concatenate(arrays) for name, arrays in pieces.items()}
    return Encoded(fields, lengths, tokenizer.pad_token_id, max_length)


def _kept_of_pair(text_of_token: Sequence[int | None], max_length: int, side: str) -> np.ndarray:
    """Which tokens the library would keep: the shorter text has up to half the room, and the longer one the rest."""
    owners = np.array(text_of_token, float)
    kept = np.isnan(owners)  # the control tokens
    room = max_length - kept.sum()
    shorter, longer = sorted((np.flatnonzero(owners == text) for text in (0, 1)), key=len)
    share = min(len(shorter), room // 2)
    for places, count in ((shorter, share), (longer, room - share)):
        kept[(places[::-1] if side == "left" else places)[:count]] = True
    return kept


def to_device(array: np.ndarray, device: torch.device) -> torch.Tensor:
    """A copy to a GPU that the host does not wait for."""
    tensor = torch.from_numpy(array)
    return (
        tensor.pin_memory().to(device, non_blocking=True)
        if device.type == "cuda"
        else tensor.to(device)
    )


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
