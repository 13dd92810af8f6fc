"""`labels`: train the classifier of a `--labels` run on labels and on a teacher's pseudo-labels.

The task exists only in such a run, which gives it its texts and, before each stage, their targets.
A stage's texts are packed into its rows in advance, so each is read exactly as often as planned.
"""

import heapq
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from backbones.folders import write_files
from pretrain.tasks.base import Context, Targets, Task
from pretrain.text.documents import FRAME, Document, Segment
from pretrain.text.example import Example, RowFormat, Rows

if TYPE_CHECKING:
    from pretrain.tasks.heads import Backbone, Head

LABELS = "labels"
COSINE_SCALE = 15.0  # A logit is this times the cosine of a text's vector and its class's.

Tokens = tuple[np.ndarray, np.ndarray]  # A text's ids and flags.
Placed = tuple[int, np.ndarray]  # A text's number, and which of its tokens are kept.


class Classify(Task):
    """Predict a distribution over the classes from a text's pooled vector."""

    # The run sets these before the model is built.
    tokens: Sequence[Tokens]
    class_vectors: np.ndarray  # The head's initial weights, (classes, width).
    files: dict[str, bytes]  # What the export needs, by file name.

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
            draws = rng.random(min(len(self.tokens[text][0]), length - FRAME))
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
            examples.append(Example([Segment(document, 0, len(kept))], self.vocabulary, style))
            examples[-1].column(self.name)[0] = text
        return examples

    def targets(self, rows: Rows) -> Targets:
        where, texts = rows.labelled(self.name)
        return Targets(where[:, None], self._targets[texts.astype(int)], pooled=True)

    def head(self, encoder: "Backbone") -> "Head":
        from pretrain.tasks import students

        return students.ClassVectors(self.class_vectors, COSINE_SCALE)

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
