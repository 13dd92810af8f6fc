"""Tokenise a task's texts once, and draw training batches from them."""

import math
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any, Literal, NamedTuple, Self

import numpy as np

from backbones.model_folder import ModelFolder
from backbones.rows import TokenRows, windows
from data_utils.labelled.splits import Texts
from data_utils.support.errors import UserError
from data_utils.tokenizing.stock import stock_tokenizer

LONGEST_ROW = 8192
TOKENISE_AT_ONCE = 4096
# This removes nearly all padding, while batches still differ from epoch to epoch.
BATCHES_SORTED_TOGETHER = 50
IGNORED = -100  # The target of a token that adds no loss.
OVERLAP = 1 / 8  # The fraction of a window that the next one repeats, so that no phrase is split.


class Tokenization(NamedTuple):
    """How a model reads text."""

    tokenizer: Any
    max_length: int  # The most tokens in a row, given the settings and the model.
    limit: int  # The most that the model itself allows.
    segments: bool  # Whether it takes token_type_ids.
    windows: bool = False  # Whether a longer text is read in several rows, or is truncated.

    @classmethod
    def of_model(cls, model: ModelFolder, max_length: int | Literal["auto"]) -> Self:
        """Load and check a model's tokenizer. With `auto`, long texts are read in windows."""
        config = model.read_config()
        tokenizer = stock_tokenizer(model.path, split_special_tokens=True)
        if tokenizer.pad_token_id is None:
            raise UserError(
                f"{model.path} holds no tokenizer with a padding token. Save the model's own there."
            )
        if len(tokenizer) > getattr(config, "vocab_size", math.inf):
            raise UserError(
                f"the tokenizer in {model.path} has {len(tokenizer):,} tokens, but the model only "
                f"{config.vocab_size:,}. Save the model's own tokenizer there."
            )
        has_segments = getattr(config, "type_vocab_size", 0) > 1
        segments = has_segments and "token_type_ids" in tokenizer.model_input_names
        # Batches are padded only to their longest row, so a limit that no row reaches is free.
        wanted, limit = LONGEST_ROW if max_length == "auto" else max_length, model.max_length
        return cls(tokenizer, min(wanted, limit), limit, segments, windows=max_length == "auto")


class Encoded(TokenRows):
    """A task's tokenised examples. Each has one row, one target and one prediction.

    A subclass may spread an example over several rows. It then overrides `pool`, `targets` and
    `answers`, which match the outputs of the rows with the labels.
    """

    targets_per_row = 1.0
    windows_per_example = 1.0
    cut_share = 0.0  # The fraction of the texts that were truncated.

    @property
    def model_rows(self) -> TokenRows:
        """The rows that the model reads."""
        return self

    def pool(self, logits: Any, rows: np.ndarray | None = None) -> Any:
        """Return the logits of these examples, or of all, given a tensor of their rows' logits."""
        return logits

    def targets(
        self, labels: np.ndarray, rows: np.ndarray | None = None, width: int = 0
    ) -> np.ndarray:
        """Return the targets of these examples in a batch of that `width`, or of all examples."""
        return labels if rows is None else labels[rows]

    def answers(self, outputs: np.ndarray) -> np.ndarray:
        """Return those of all examples' pooled outputs that are predictions."""
        return outputs

    def predict(
        self, model: Any, device: Any, precision: str, batch_size: int | None = None
    ) -> Any:
        """Return the pooled logits of all examples, as a tensor on the CPU."""
        import torch

        from backbones.inference import infer

        outputs = infer(model, self.model_rows, device, precision, batch_size)
        return self.pool(torch.from_numpy(outputs))


class Windowed(Encoded):
    """Examples of which some are read in several windows. It is indexed by example.

    The outputs of an example's windows are pooled before the loss, so the model learns which window
    holds the evidence. Regression outputs are averaged. Class logits are pooled by log-mean-exp, so
    that one window can outweigh many uninformative ones.
    """

    def __init__(self, windows: Encoded, counts: Sequence[int], takes_mean: bool) -> None:
        self.windows = windows
        self.takes_mean = takes_mean
        self.counts = np.array(counts)
        self.windows_per_example = float(self.counts.mean())
        self.firsts = np.cumsum(self.counts) - self.counts
        lengths = np.add.reduceat(windows.lengths, self.firsts)
        super().__init__(windows.fields, lengths.tolist(), windows.pad_id, windows.max_length)

    @property
    def model_rows(self) -> TokenRows:
        return self.windows

    def batch(self, rows: np.ndarray, multiple: int = 1) -> dict[str, np.ndarray]:
        numbers = [self.firsts[row] + np.arange(self.counts[row]) for row in rows]
        return self.windows.batch(np.concatenate(numbers), multiple)

    def pool(self, logits: Any, rows: np.ndarray | None = None) -> Any:
        counts = self.counts if rows is None else self.counts[rows]
        if len(logits) == len(counts):
            return logits
        if isinstance(logits, np.ndarray):  # From onnxruntime, which runs without torch.
            if self.takes_mean:
                return np.add.reduceat(logits, self.firsts) / counts[:, None]
            return np.logaddexp.reduceat(logits, self.firsts) - np.log(counts)[:, None]

        import torch

        pooled = [
            own.mean(0) if self.takes_mean else own.logsumexp(0) - math.log(len(own))
            for own in logits.split(counts.tolist())
        ]
        return torch.stack(pooled)


def encode_texts(texts: Texts, tokenization: Tokenization, takes_mean: bool = False) -> Encoded:
    """Tokenise texts or pairs. One that is too long is split into windows, or truncated.

    `takes_mean` selects how the outputs of an example's windows are pooled: see `Windowed`.
    """
    tokenizer, max_length = tokenization.tokenizer, tokenization.max_length
    names = ["input_ids", "token_type_ids"] if tokenization.segments else ["input_ids"]
    pieces: dict[str, list[np.ndarray]] = {name: [] for name in names}
    lengths: list[int] = []
    counts = [1] * len(texts)
    cut_rows = 0
    for start in range(0, len(texts), TOKENISE_AT_ONCE):
        columns = map(list, zip(*texts[start : start + TOKENISE_AT_ONCE], strict=True))
        # The tokenizer truncates a pair in time proportional to the product of the two lengths, so
        # we truncate it ourselves.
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
    """Return the model inputs for each window of a long example, or for its truncated row.

    The shorter text of a pair gets up to half of the row, and the longer one gets the rest.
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
        count = max(len(windows(len(side), width, int(OVERLAP * width))) for side, width in sides)
        stretches = [_spread_evenly(tokens, width, count) for tokens, width in sides]
    else:
        direction = -1 if tokenizer.truncation_side == "left" else 1
        stretches = [[tokens[::direction][:width]] for tokens, width in sides]
    fields = {name: np.array(values[row]) for name, values in encoded.items()}
    kept = [np.sort(np.concatenate([control, *both])) for both in zip(*stretches, strict=True)]
    return [{name: values[places] for name, values in fields.items()} for places in kept]


def _spread_evenly(tokens: np.ndarray, width: int, count: int) -> list[np.ndarray]:
    """Return `count` windows of equal size that cover the tokens. A short text is repeated."""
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
    """Yield the rows of each batch, for unlimited epochs. An epoch has every row once."""
    random = np.random.default_rng(seed)
    while True:
        pools = cut(random.permutation(len(lengths)), batch_size * BATCHES_SORTED_TOGETHER)
        if group_by_length:
            pools = [pool[np.argsort(lengths[pool], kind="stable")] for pool in pools]
        batches = [batch for pool in pools for batch in cut(pool, batch_size)]
        yield from (batches[number] for number in random.permutation(len(batches)))
