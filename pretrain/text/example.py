"""An example on its way to the model: laid out from segments, then labelled and altered by the step's tasks.

A label is a per-token column, so that it follows its token through every alteration. A label for the whole example
stands on its first token.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from data_utils.tokenizing.tokenizer import Tokenizer
from pretrain.text.documents import FRAME, Segment

Masking = Literal["token", "word", "span", "knowledge"]


@dataclass(frozen=True)
class RowFormat:
    """How a stage's examples are framed and masked."""

    seq_length: int
    masking: Masking = "token"
    mask_rate: float = 0.15
    max_preds_per_seq: int | None = None


class Vocabulary:
    """What building examples needs to know of the tokenizer."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self.is_text = np.ones(tokenizer.size, bool)
        self.is_text[list(tokenizer.special_ids)] = False
        self.text_ids = np.flatnonzero(self.is_text)

    def random_ids(self, count: int, rng: np.random.Generator) -> np.ndarray:
        return self.text_ids[(rng.random(count) * len(self.text_ids)).astype(np.intp)]

    def frame(self, segments: int) -> int:
        """The number of special tokens in an example of so many segments."""
        return FRAME + (segments - 1) * self.tokenizer.pair_separators


class Example:
    """`[CLS] A [SEP] B [SEP]`, for any number of segments."""

    def __init__(
        self, segments: Sequence[Segment], vocabulary: Vocabulary, style: RowFormat
    ) -> None:
        self.segments, self.vocabulary, self.style = segments, vocabulary, style
        tokenizer = vocabulary.tokenizer
        length = sum(map(len, segments)) + vocabulary.frame(len(segments))
        self.ids = np.full(length, tokenizer.sep_id, np.int64)
        self.ids[0] = tokenizer.cls_id
        self.flags = np.zeros(length, np.uint8)
        self.types = np.zeros(length, np.int64)
        self.places: list[slice] = []  # where each segment stands
        at = 1
        for number, segment in enumerate(segments):
            place = slice(at, at + len(segment))
            self.ids[place], self.flags[place] = segment.tokens, segment.flags
            if number:
                self.types[at:] = number % 2
            self.places.append(place)
            at = place.stop + tokenizer.pair_separators
        self.text = vocabulary.is_text[
            self.ids
        ]  # false for special tokens, which are never targets
        self.free = self.text.copy()  # text that no task has altered yet
        self.columns: dict[str, np.ndarray] = {}
        self.offset = 0  # within its row

    def __len__(self) -> int:
        return len(self.ids)

    def column(self, name: str) -> np.ndarray:
        """The labels of that name, to read or fill. NaN means none; float32 holds any token id exactly."""
        if name not in self.columns:
            self.columns[name] = np.full(len(self.ids), np.nan, np.float32)
        return self.columns[name]

    def rearrange(self, order: np.ndarray) -> None:
        """Put the token at `order[i]` in position i, with all that is known about it."""
        self.ids, self.flags, self.text, self.free = (
            a[order] for a in (self.ids, self.flags, self.text, self.free)
        )
        self.columns = {name: column[order] for name, column in self.columns.items()}


@dataclass
class Rows:
    """Examples packed side by side. Every array is (rows, seq_length)."""

    ids: np.ndarray
    types: np.ndarray
    positions: np.ndarray  # restart at 0 with each example
    owners: np.ndarray  # the example's number within its row, from 1; 0 for padding
    text: np.ndarray
    columns: dict[str, np.ndarray]
    first: int = 0  # the first row's number within its step

    @classmethod
    def pack(cls, rows: Sequence[Sequence[Example]], seq_length: int, pad_id: int) -> "Rows":
        shape = (len(rows), seq_length)
        types, positions, owners = np.zeros((3, *shape), np.int64)
        packed = cls(
            np.full(shape, pad_id, np.int64), types, positions, owners, np.zeros(shape, bool), {}
        )
        count = np.arange(seq_length)
        for row, examples in enumerate(rows):
            at = 0
            for owner, example in enumerate(examples, 1):
                place = (row, slice(at, at := at + len(example)))
                packed.ids[place], types[place], packed.text[place] = (
                    example.ids,
                    example.types,
                    example.text,
                )
                positions[place], owners[place] = count[: len(example)], owner
                for name, column in example.columns.items():
                    packed.column(name)[place] = column
        return packed

    def column(self, name: str) -> np.ndarray:
        if name not in self.columns:
            self.columns[name] = np.full(self.ids.shape, np.nan, np.float32)
        return self.columns[name]

    def labelled(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        """The flat positions that carry a label of that name, and those labels."""
        column = self.column(name).ravel()
        where = np.flatnonzero(~np.isnan(column))
        return where, column[where]
