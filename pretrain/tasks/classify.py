"""`labels`: train the classifier of a `--labels` run on labels and on a teacher's pseudo-labels.

The task exists only in such a run, which gives it its texts and, before each stage, their targets.
A stage's texts are packed into its rows in advance, so each is read exactly as often as planned.
"""

import heapq
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from backbones.folders import write_files
from pretrain.tasks.base import Context, Targets, Task
from pretrain.text.documents import FRAME, Document, Segment
from pretrain.text.example import Example, RowFormat, Rows

if TYPE_CHECKING:
    from pretrain.tasks.heads import Backbone, Head

LABELS = "labels"
PLACE = "place"  # The column with each token's position in its text, before any were deleted.
COSINE_SCALE = 15.0  # A logit is this times the cosine of a text's vector and its class's.

Tokens = tuple[np.ndarray, np.ndarray]  # A text's ids and flags.
Placed = tuple[int, np.ndarray]  # A text's number, and which of its tokens are kept.


class LowerLayers(NamedTuple):
    """The outputs of an encoder's frozen layers for a run's texts, which are computed only once."""

    depth: int
    outputs: np.ndarray  # (tokens, width) in fp16: the texts end to end, with their special tokens.
    starts: np.ndarray  # Where each text begins.
    lengths: np.ndarray


class Classify(Task):
    """Predict a distribution over the classes from a text's pooled vector."""

    # The run sets these before the model is built.
    tokens: Sequence[Tokens]
    shape: tuple[int, int]  # That of the head's weights, (classes, width).
    files: dict[str, bytes]  # What the export needs, by file name.
    lower_layers: LowerLayers | None = None  # Set for a stage that trains only the layers above.

    def set_up(self, context: Context) -> None:
        self.vocabulary = context.vocabulary
        self.store = context.stores[0]

    def fill_rows(
        self,
        order: np.ndarray,
        targets: np.ndarray,
        shape: tuple[int, int],
        token_dropout: float,
        rng: np.random.Generator,
    ) -> None:
        """Pack the rows of a stage.

        Args:
            order: The numbers of the texts, which may repeat. They are taken until the stage is
                full.
            targets: Each text's distribution over the classes, (texts, classes).
            shape: The stage's number of rows, and their length.
            token_dropout: The share of the tokens that is deleted at random, as noise.
            rng: Draws that noise, and the order of the rows.
        """
        count, length = shape
        room = count * length
        chosen: list[Placed] = []
        for text in order.tolist():
            draws = rng.random(len(self.tokens[text][0]))
            kept = np.flatnonzero(draws >= min(token_dropout, draws.max(initial=0)))
            room -= len(kept) + FRAME
            if room < 0:
                break
            chosen.append((text, kept))
        while not (rows := _pack(chosen, count, length)):
            del chosen[len(chosen) * 99 // 100 :]
        self._rows = [rows[row] for row in rng.permutation(count) if rows[row]]
        self._targets = targets

    def planned_row(self, number: int, style: RowFormat) -> list[Example]:
        examples = []
        for text, kept in self._rows[number % len(self._rows)]:
            ids, flags = self.tokens[text]
            document = Document(ids[kept], flags[kept], self.store, key=text)
            example = Example([Segment(document, 0, len(kept))], self.vocabulary, style)
            example.column(self.name)[0] = text
            if lower := self.lower_layers:
                example.column(PLACE)[:] = [0, *kept + 1, lower.lengths[text] - 1]
            examples.append(example)
        return examples

    def targets(self, rows: Rows) -> Targets:
        where, numbers = rows.labelled(self.name)
        texts = numbers.astype(int)
        targets = Targets(where[:, None], self._targets[texts], pooled=True)
        if lower := self.lower_layers:
            # Padding gets the first token of the text before it.
            owners = texts[np.searchsorted(where, np.arange(rows.ids.size), side="right") - 1]
            places = np.nan_to_num(rows.column(PLACE)).astype(int)
            outputs = lower.outputs[lower.starts[owners].reshape(places.shape) + places]
            targets.lower_layers = (lower.depth, outputs)
        return targets

    def head(self, encoder: "Backbone") -> "Head":
        from pretrain.tasks import students

        return students.ClassVectors(self.shape, COSINE_SCALE)

    def on_export(self, folder: Path) -> None:
        write_files(folder, self.files)


def _pack(texts: list[Placed], count: int, length: int) -> list[list[Placed]] | None:
    """Put each text, longest first, in the emptiest of `count` rows. None if they do not fit."""
    rows: list[list[Placed]] = [[] for _ in range(count)]
    fills = [(0, row) for row in range(count)]
    for text, kept in sorted(texts, key=lambda placed: -len(placed[1])):
        used, row = fills[0]
        if used + len(kept) + FRAME > length:
            return None
        rows[row].append((text, kept))
        heapq.heapreplace(fills, (used + len(kept) + FRAME, row))
    return rows


def head_matrix(task_state: Mapping[str, Any]) -> np.ndarray | None:
    """Return the matrix from unit vectors to logits in a checkpoint's task state, if it has one."""
    vectors = task_state.get(f"{LABELS}.head.class_vectors")
    if vectors is None:
        return None
    return (COSINE_SCALE * vectors / vectors.norm(dim=1, keepdim=True)).numpy()
