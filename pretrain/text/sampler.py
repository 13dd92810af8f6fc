"""Cuts segments out of a corpus so that their shape says nothing about a label.

Every segment begins at a sentence start and ends at a length that was drawn beforehand, wherever
that falls. Where a document is too short, the lengths shrink together until they fit. So no segment
is ever left whole because it was short.
"""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pretrain.text.documents import Corpus, Document, Segment
from pretrain.text.example import Example, RowFormat, Vocabulary

SHORTEST = 2  # tokens in a segment
SHRINK = 0.85
REACH = 1024  # tokens searched for sentence starts, beyond the segments' own length
TRIES = 8


@dataclass
class Sampler:
    """Draws segments from a corpus, with one row's random numbers."""

    corpus: Corpus
    vocabulary: Vocabulary
    rng: np.random.Generator
    style: RowFormat
    held_out: bool = False

    def choose(self, count: int) -> int:
        """Returns a random number from 0 to count - 1."""
        return int(self.rng.random() * count)

    def lengths(self, room: int, count: int) -> list[int]:
        """Returns random lengths, alike in distribution, that fill `room` once they are framed."""
        total = room - self.vocabulary.frame(count)
        weights = (self.rng.random(count) + 0.5).tolist()
        lengths = [int(total * weight / sum(weights)) for weight in weights]
        lengths[self.choose(count)] += total - sum(lengths)
        return lengths

    def consecutive(
        self, anchor: Segment, lengths: list[int], *, shrink: bool = True
    ) -> list[Segment]:
        """Returns segments near `anchor`, or none if its document is too short.

        Each starts with the first sentence that the one before does not touch.
        """
        reach = sum(lengths) + REACH
        starts = anchor.document.sentence_starts(anchor.start - reach, anchor.start + 2 * reach)
        nearest = min(bisect_left(starts, anchor.start), len(starts) - 1)
        while len(starts) >= len(lengths) and min(lengths) >= SHORTEST:
            for first in range(nearest, -1, -1):  # back off from the document's end
                if segments := _cut(anchor.document, starts, first, lengths):
                    return segments
            if not shrink:
                break
            lengths = [int(length * SHRINK) for length in lengths]
        return []

    def unrelated(self, like: Segment) -> Segment | None:
        """Returns a segment such as `like` from another document, if one is soon found."""
        for _ in range(TRIES):
            anchor = self.corpus.anywhere(self.rng)
            if anchor.document.key == like.document.key:
                continue
            if found := self._one_like(like, anchor):
                return found[0]
        return None

    def _one_like(self, like: Segment, anchor: Segment) -> list[Segment]:
        """One segment near `anchor` that is cut as `like` was, or none."""
        return self.consecutive(anchor, [len(like)], shrink=False)


@dataclass
class TextSource:
    """What `Task.views` makes its examples from."""

    anchor: Segment  # a stretch of the row's own window or, once those are used, a random token
    rooms: list[int]  # the tokens left in each row of the group, special tokens included
    sampler: Sampler

    def example(self, segments: Sequence[Segment], prompt: Sequence[int] = ()) -> Example:
        return Example(segments, self.sampler.vocabulary, self.sampler.style, prompt)


def _cut(document: Document, starts: list[int], index: int, lengths: list[int]) -> list[Segment]:
    """Segments of these lengths from the sentence of that index on, or none if they do not fit."""
    segments = []
    for length in lengths:
        if index == len(starts) or starts[index] + length > len(document):
            return []
        segments.append(Segment(document, starts[index], starts[index] + length))
        index = bisect_left(starts, segments[-1].stop, index)
    return segments
