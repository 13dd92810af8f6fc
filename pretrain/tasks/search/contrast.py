"""The tasks in which a query picks its passage from among all those of the step."""

import hashlib
from bisect import bisect_right
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from data_utils.readers.text_pairs import PairColumns, read_pairs
from data_utils.support.errors import UserError
from data_utils.support.options import FilePath, setting
from pretrain.tasks.base import Context, Outcome, Score, Targets
from pretrain.tasks.labelled import held_out_by_text
from pretrain.tasks.pairs import EmbeddingTask
from pretrain.tasks.search.base import LONGEST_QUERY, SHORTEST_QUERY, SearchTask, picked
from pretrain.text.documents import Document, Segment
from pretrain.text.example import Example, Rows
from pretrain.text.sampler import TextSource

if TYPE_CHECKING:
    from pretrain.tasks.heads import Backbone, Head

KEPT_IN_PASSAGE = 0.1  # How often `ict` leaves the sentence in, which teaches that words match.
CROP_SHARES = (0.1, 0.5)  # the least and the most of a passage that a crop covers
DELETED = 0.1  # the share of a crop's tokens that are left out


class ContrastTask(SearchTask, EmbeddingTask):
    """A group is a query, its passage, and perhaps passages that do not answer it."""

    class Options(SearchTask.Options):
        temperature: float = setting(0.05, "divides the cosines", gt=0)

    options: Options

    def key(self, views: list[Example]) -> int:
        """Passages of a query's own document, or of a near copy of it, are not its negatives."""
        document = views[0].segments[0].document
        return int(document.store.groups[document.store.hashes.searchsorted(document.key)])

    def targets(self, rows: Rows) -> Targets:
        """After its slot and its key, a group's labels are a hash of each of its passages."""
        targets = super().targets(rows)
        hashes = [[_hash(view.ids) for view in views[1:]] for views in rows.groups()]
        targets.labels = np.hstack([targets.labels, hashes])
        return targets

    def head(self, encoder: "Backbone") -> "Head":
        from pretrain.tasks.search.heads import InfoNCE

        return InfoNCE(encoder, self.rows_per_group, self.groups_per_row, self.options.temperature)

    def score(self, outcome: Outcome) -> Score:
        correct, chance = outcome.predictions.mean(0).tolist()
        return Score("accuracy", correct, chance)

    def explain(self, rows: Rows) -> dict[int, str]:
        roles = ("query", "its passage", "a wrong passage")
        return {example.start: roles[min(example.view, 2)] for example in rows.examples}


class InverseCloze(ContrastTask):
    """A sentence finds the passage that it was taken out of (Lee et al., 2019)."""

    name = "ict"

    def views(self, source: TextSource, rng: np.random.Generator) -> list[Example]:
        room = self.room_in(source.rooms[0], "query", "document")
        document = source.anchor.document
        inside = source.anchor.start + source.sampler.choose(len(source.anchor))
        starts = document.sentence_starts(inside - room, inside + room)
        following = bisect_right(starts, inside)
        if not following:
            return []
        start, stop = [*starts, min(inside + room, len(document))][following - 1 : following + 1]
        query = Segment(document, start, min(stop, start + LONGEST_QUERY, start + room // 3))
        room -= len(query)
        around = np.arange(max(start - room, 0), min(stop + room, len(document)))
        rest = around[(around < start) | (around >= stop)]
        if min(len(query), len(rest)) < SHORTEST_QUERY:
            return []
        if rng.random() >= KEPT_IN_PASSAGE:
            around = rest
        first = source.sampler.choose(max(len(around) - room, 0) + 1)
        passage = picked(document, around[first : first + room])
        return [self.view(source, query, "query"), self.view(source, passage, "document")]


class Crops(ContrastTask):
    """Two random spans of a passage find each other (Izacard et al., 2022)."""

    name = "crop"
    needs = f"documents of at least {2 * SHORTEST_QUERY} tokens"

    def views(self, source: TextSource, rng: np.random.Generator) -> list[Example]:
        document = source.anchor.document
        length = min(len(document), 2 * source.sampler.style.seq_length)
        longest = self.room_in(source.rooms[0], "query", "document") // 2
        if min(length // 2, longest) < SHORTEST_QUERY:
            return []
        passage_start = min(source.anchor.start, len(document) - length)

        def crop() -> Segment:
            size = min(max(round(length * rng.uniform(*CROP_SHARES)), SHORTEST_QUERY), longest)
            start = passage_start + source.sampler.choose(length - size + 1)
            kept = rng.permutation(size)[int(DELETED * size) :]
            return picked(document, start + np.sort(kept))

        return [self.view(source, crop(), role) for role in ("query", "document")]


class Pairs(ContrastTask):
    """The user's own queries or titles find their passages."""

    name = "pairs"
    own_data = True
    groups_per_row = 16
    needs = "pairs that fit in seq_length"

    class Options(PairColumns, ContrastTask.Options):
        data: FilePath | None = setting(None, "the file of queries with their passages")
        valid_data: FilePath | None = setting(
            None, "held-out rows; by default, a twentieth of the file"
        )

    options: Options

    def set_up(self, context: Context) -> None:
        super().set_up(context)
        if not self.options.data:
            raise UserError("the task pairs reads your own file. Name it with pairs_data.")
        files = [Path(file) for file in (self.options.data, self.options.valid_data) if file]
        parts = [read_pairs(file, self.options) for file in files]
        if len(parts[0][0]) != len(parts[-1][0]):
            raise UserError(f"{files[0]} and {files[1]} should have the same columns.")
        texts = [row for part in parts for row in part]
        self.columns = len(texts[0])
        encoded = context.tokenizer.encode_batch([text for row in texts for text in row])
        self.tokens = np.concatenate([ids for ids, _ in encoded])
        self.flags = np.concatenate([flags for _, flags in encoded])
        self.bounds = np.append(0, np.cumsum([len(ids) for ids, _ in encoded]))
        self.store = context.stores[0]  # It lends its statistics to the token tasks.

        held_out = np.arange(len(texts)) >= len(parts[0])
        if len(parts) == 1:
            held_out = held_out_by_text([row[0] for row in texts])
        self.train_rows, self.held_out_rows = np.flatnonzero(~held_out), np.flatnonzero(held_out)
        if len({texts[row][1] for row in self.train_rows}) < 2:
            raise UserError(f"{files[0]} has too few different passages to train pairs on.")

    def views(self, source: TextSource, rng: np.random.Generator) -> list[Example]:
        sampler = source.sampler
        rows = self.held_out_rows if sampler.held_out else self.train_rows
        first = int(rows[sampler.choose(len(rows))]) * self.columns
        bounds = self.bounds[first : first + self.columns + 1]
        lengths = np.diff(bounds)
        roles = ["query", *["document"] * (self.columns - 1)]
        room = self.room_in(source.rooms[0], *roles)
        # Only texts that are too long for a whole row are cut, the longest first.
        if lengths.sum() > room and (source.rooms[0] < sampler.style.seq_length or room < 1):
            return []
        while lengths.sum() > room:
            lengths = np.minimum(lengths, min(lengths.max() - 1, room))
        document = Document(self.tokens, self.flags, self.store, key=first)
        return [
            self.view(source, Segment(document, start, start + length), role)
            for start, length, role in zip(bounds[:-1], lengths, roles, strict=True)
        ]

    def key(self, views: list[Example]) -> int:
        """No passage that is listed for a query is one of its negatives."""
        return _hash(views[0].ids)

    def training_texts(self) -> list[tuple[str, ...]]:
        return [row[:1] for row in read_pairs(Path(str(self.options.data)), self.options)]

    def identity(self) -> str:
        return hashlib.sha256(self.tokens.tobytes() + self.bounds.tobytes()).hexdigest()


def _hash(ids: np.ndarray) -> int:
    return int.from_bytes(hashlib.blake2b(ids.tobytes(), digest_size=7).digest())
