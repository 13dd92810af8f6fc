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
OVERLAP = 1 / 8  # The share of a window that the next one repeats, so that no phrase is torn.


class Tokenization(NamedTuple):
    """How one model reads text."""

    tokenizer: Any
    max_length: int  # The most tokens in a row, by the settings and the model.
    limit: int  # The most that the model could take.
    segments: bool  # Whether it takes token_type_ids.
    windows: bool = False  # Whether a longer text is read whole, in several rows, or is cut.


class Encoded:
    """Rows of token ids, stored end to end. Each is an example, with one target and one answer.

    A subclass may read a text in several rows. It then says, in `combine`, `targets` and `answers`,
    how the rows' outputs meet the labels.
    """

    targets_per_row = 1.0
    windows_per_example = 1.0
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


class Windowed(Encoded):
    """Examples of which some take several rows, their windows. It is indexed by example.

    The outputs of an example's windows are pooled before the loss, so the model learns for itself
    which window holds the evidence. Amounts are pooled by their mean. The logits of classes are
    pooled by a soft maximum, so that one window can outweigh many that say nothing.
    """

    def __init__(self, windows: Encoded, counts: Sequence[int], takes_mean: bool) -> None:
        self.windows = windows
        self.takes_mean = takes_mean
        self.counts = np.array(counts)
        self.windows_per_example = float(self.counts.mean())
        self.firsts = np.cumsum(self.counts) - self.counts
        lengths = np.add.reduceat(windows.lengths, self.firsts)
        super().__init__(windows.fields, lengths.tolist(), windows.pad_id, windows.max_length)

    def batch(self, rows: np.ndarray, multiple: int = 1) -> dict[str, np.ndarray]:
        windows = [self.firsts[row] + np.arange(self.counts[row]) for row in rows]
        return self.windows.batch(np.concatenate(windows), multiple)

    def combine(self, rows: np.ndarray, logits: Any) -> Any:
        import torch

        if len(logits) == len(rows):
            return logits
        pooled = [
            own.mean(0) if self.takes_mean else own.logsumexp(0) - math.log(len(own))
            for own in logits.split(self.counts[rows].tolist())
        ]
        return torch.stack(pooled)


def encode_texts(texts: Texts, tokenization: Tokenization, takes_mean: bool = False) -> Encoded:
    """A row for each text or pair. One that is too long gets several, or is cut.

    `takes_mean` says how the outputs of several rows are pooled: see `Windowed`.
    """
    tokenizer, max_length = tokenization.tokenizer, tokenization.max_length
    names = ["input_ids", "token_type_ids"] if tokenization.segments else ["input_ids"]
    pieces: dict[str, list[np.ndarray]] = {name: [] for name in names}
    lengths: list[int] = []
    counts = [1] * len(texts)
    cut_rows = 0
    for start in range(0, len(texts), TOKENISE_AT_ONCE):
        columns = map(list, zip(*texts[start : start + TOKENISE_AT_ONCE], strict=True))
        # The library's cost for cutting a pair is the product of the two lengths, so we cut here.
        encoded = tokenizer(*columns, return_attention_mask=False, truncation=False, verbose=False)
        too_long = [row for row, ids in enumerate(encoded["input_ids"]) if len(ids) > max_length]
        rows = {name: list(encoded[name]) for name in names}
        for row in reversed(too_long):
            parts = _fitted(encoded, row, texts[start + row], tokenization)
            counts[start + row] = len(parts)
            cut_rows += len(parts) == 1
            for name in names:
                rows[name][row : row + 1] = [part[name] for part in parts]
        lengths += map(len, rows["input_ids"])
        for name in names:
            pieces[name].append(np.fromiter(chain.from_iterable(rows[name]), np.int32))
    fields = {name: np.concatenate(arrays) for name, arrays in pieces.items()}
    examples = Encoded(fields, lengths, tokenizer.pad_token_id, max_length)
    if len(examples) > len(texts):
        examples = Windowed(examples, counts, takes_mean)
    examples.cut_share = cut_rows / len(texts)
    return examples


def _fitted(encoded: Any, row: int, texts: Sequence[str], tokenization: Tokenization) -> list[Any]:
    """The fields of each window of a long example, or those of the one row that it is cut to.

    The shorter text of a pair has up to half the room, and the longer the rest.
    """
    tokenizer, max_length = tokenization.tokenizer, tokenization.max_length
    if not tokenizer.is_fast:
        return [tokenizer(*texts, truncation=True, max_length=max_length)]
    text_of_token = np.array(encoded.sequence_ids(row), float)
    control = np.flatnonzero(np.isnan(text_of_token))  # These tokens belong to neither text.
    room = max_length - len(control)
    shorter, longer = sorted((np.flatnonzero(text_of_token == text) for text in (0, 1)), key=len)
    share = min(len(shorter), room // 2)
    sides = [(shorter, share), (longer, room - share)]
    if tokenization.windows:
        count = max(_windows_needed(len(tokens), width) for tokens, width in sides)
        stretches = [_stretches(tokens, width, count) for tokens, width in sides]
    else:
        direction = -1 if tokenizer.truncation_side == "left" else 1
        stretches = [[tokens[::direction][:width]] for tokens, width in sides]
    fields = {name: np.array(values[row]) for name, values in encoded.items()}
    kept = [np.sort(np.concatenate([control, *both])) for both in zip(*stretches, strict=True)]
    return [{name: values[places] for name, values in fields.items()} for places in kept]


def _windows_needed(length: int, width: int) -> int:
    overlap = int(OVERLAP * width)
    return 1 if length <= width else math.ceil((length - overlap) / (width - overlap))


def _stretches(tokens: np.ndarray, width: int, count: int) -> list[np.ndarray]:
    """So many equal stretches that cover the tokens. If they all fit, each stretch has them all."""
    if len(tokens) <= width:
        return [tokens] * count
    size = math.ceil((len(tokens) + (count - 1) * int(OVERLAP * width)) / count)
    starts = [number * (len(tokens) - size) // (count - 1) for number in range(count)]
    return [tokens[start : start + size] for start in starts]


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
