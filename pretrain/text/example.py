"""Training examples, which tasks build from segments, label and modify, and their packed rows.

Labels are stored as per-token columns, so they follow their tokens when a task reorders them. A
label for the entire example is stored on its first token.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from data_utils.tokenizing.tokenizer import Tokenizer
from pretrain.text.documents import FRAME, Segment

Masking = Literal["token", "word", "span", "knowledge"]


@dataclass(frozen=True)
class RowFormat:
    """A stage's sequence length and masking settings."""

    seq_length: int
    masking: Masking = "token"
    mask_rate: float = 0.15
    max_preds_per_seq: int | None = None


class Vocabulary:
    """A tokenizer, with the ids of its ordinary (non-special) tokens."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self.is_text = ~np.isin(np.arange(tokenizer.size), tokenizer.special_ids)
        self.text_ids = np.flatnonzero(self.is_text)

    def random_ids(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Return `count` random token ids, none of them special."""
        return self.text_ids[(rng.random(count) * len(self.text_ids)).astype(np.intp)]

    def frame(self, segments: int) -> int:
        """Return the number of special tokens in an example with this many segments."""
        return FRAME + (segments - 1) * self.tokenizer.pair_separators


class Example:
    """`[CLS] prompt A [SEP] B [SEP]`, for any number of segments. Most have no prompt."""

    offset = 0  # The position of the first token within its row.
    start = 0  # The same position within the micro-batch's flattened rows.
    # Examples from one call of `Task.views` share a `group`, and `view` is the index within it.
    group = (0, 0)  # (index of its set of rows in the step, index of the group in those rows)
    view = 0

    def __init__(
        self,
        segments: Sequence[Segment],
        vocabulary: Vocabulary,
        style: RowFormat,
        prompt: Sequence[int] = (),
    ) -> None:
        self.segments = segments
        self.vocabulary = vocabulary
        self.style = style
        tokenizer = vocabulary.tokenizer
        length = len(prompt) + sum(map(len, segments)) + vocabulary.frame(len(segments))
        self.ids = np.full(length, tokenizer.sep_id, np.int64)
        self.flags = np.zeros(length, np.uint8)
        self.types = np.zeros(length, np.int64)
        self.places: list[slice] = []  # The positions of each segment.
        text_start = at = 1 + len(prompt)
        self.ids[:at] = [tokenizer.cls_id, *prompt]
        for number, segment in enumerate(segments):
            place = slice(at, at + len(segment))
            self.ids[place] = segment.tokens
            self.flags[place] = segment.flags
            self.types[at:] = number % 2
            self.places.append(place)
            at = place.stop + tokenizer.pair_separators
        # Special tokens and the prompt are never targets.
        self.text = vocabulary.is_text[self.ids]
        self.text[:text_start] = False
        self.free = self.text.copy()  # True for text that no task has modified yet.
        self.columns: dict[str, np.ndarray] = {}

    def __len__(self) -> int:
        return len(self.ids)

    def column(self, name: str) -> np.ndarray:
        """Return the writable label column of that name. NaN means no label."""
        return _column(self.columns, name, self.ids.shape)

    def rearrange(self, order: np.ndarray) -> None:
        """Move the token at `order[i]` to position i, with its flags and labels."""
        self.ids = self.ids[order]
        self.flags = self.flags[order]
        self.text = self.text[order]
        self.free = self.free[order]
        self.columns = {name: column[order] for name, column in self.columns.items()}


@dataclass
class Rows:
    """Examples packed side by side. Every array is (rows, seq_length).

    ids        [CLS] the cat [SEP] sat [SEP] [CLS] hello [SEP] [PAD]
    types        0    0   0    0    1    1     0     0     0     0
    positions    0    1   2    3    4    5     0     1     2     0
    owners       1    1   1    1    1    1     2     2     2     0
    """

    ids: np.ndarray
    types: np.ndarray
    positions: np.ndarray
    owners: np.ndarray
    text: np.ndarray
    columns: dict[str, np.ndarray]
    examples: list[Example]

    @classmethod
    def pack(cls, rows: Sequence[Sequence[Example]], seq_length: int, pad_id: int) -> "Rows":
        shape = (len(rows), seq_length)
        ids = np.full(shape, pad_id, np.int64)
        types, positions, owners = np.zeros((3, *shape), np.int64)
        packed = cls(ids, types, positions, owners, np.zeros(shape, bool), {}, [])
        for row, examples in enumerate(rows):
            at = 0
            for owner, example in enumerate(examples, 1):
                place = (row, slice(at, at + len(example)))
                ids[place] = example.ids
                types[place] = example.types
                positions[place] = np.arange(len(example))
                owners[place] = owner
                packed.text[place] = example.text
                for name, column in example.columns.items():
                    packed.column(name)[place] = column
                example.start = row * seq_length + at
                at += len(example)
            packed.examples += examples
        return packed

    def column(self, name: str) -> np.ndarray:
        """Return the label column of that name, (rows, seq_length). NaN means no label."""
        return _column(self.columns, name, self.ids.shape)

    def labelled(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        """Return the flat positions that carry a label of that name, and those labels."""
        column = self.column(name).ravel()
        where = np.flatnonzero(~np.isnan(column))
        return where, column[where]

    def groups(self) -> list[list[Example]]:
        """Return the groups of examples that `Task.views` made, each in its original order."""
        groups = defaultdict(list)
        for example in sorted(self.examples, key=lambda view: (view.group, view.view)):
            groups[example.group].append(example)
        return list(groups.values())


def _column(columns: dict[str, np.ndarray], name: str, shape: tuple[int, ...]) -> np.ndarray:
    if name not in columns:
        columns[name] = np.full(shape, np.nan, np.float32)  # float32 holds token ids exactly.
    return columns[name]
