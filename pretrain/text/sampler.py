"""Sample segments from a corpus so that their lengths and endings do not leak a label.

Every segment starts at a sentence boundary and has a length that was drawn in advance. If a
document is too short, all the lengths shrink together until they fit, so a segment never ends at a
sentence boundary just because it was short.
"""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pretrain.text.documents import Corpus, Document, Segment
from pretrain.text.example import Example, RowFormat, Vocabulary

MIN_SEGMENT_TOKENS = 2
SHRINK_FACTOR = 0.85
SEARCH_TOKENS = 1024  # How far to search for sentence starts, beyond the segments' length.
MAX_TRIES = 8


@dataclass
class Sampler:
    """Sample segments from a corpus, using one row's random generator."""

    corpus: Corpus
    vocabulary: Vocabulary
    rng: np.random.Generator
    style: RowFormat
    held_out: bool = False

    def choose(self, count: int) -> int:
        """Return a random number from 0 to count - 1."""
        return int(self.rng.random() * count)

    def lengths(self, room: int, count: int) -> list[int]:
        """Return `count` random segment lengths that, with special tokens, sum to `room`."""
        total = room - self.vocabulary.frame(count)
        weights = (self.rng.random(count) + 0.5).tolist()
        lengths = [int(total * weight / sum(weights)) for weight in weights]
        lengths[self.choose(count)] += total - sum(lengths)
        return lengths

    def consecutive(
        self, anchor: Segment, lengths: list[int], *, shrink: bool = True
    ) -> list[Segment]:
        """Return segments of these lengths near `anchor`, or [] if its document is too short.

        Each segment starts at the first sentence boundary after the previous one.
        """
        reach = sum(lengths) + SEARCH_TOKENS
        starts = anchor.document.sentence_starts(anchor.start - reach, anchor.start + 2 * reach)
        nearest = min(bisect_left(starts, anchor.start), len(starts) - 1)
        while len(starts) >= len(lengths) and min(lengths) >= MIN_SEGMENT_TOKENS:
            for first in range(nearest, -1, -1):  # Move back if the document ends too soon.
                if segments := _cut(anchor.document, starts, first, lengths):
                    return segments
            if not shrink:
                break
            lengths = [int(length * SHRINK_FACTOR) for length in lengths]
        return []

    def unrelated(self, like: Segment) -> Segment | None:
        """Return a segment sampled like `like` from another document, or None after a few tries."""
        for _ in range(MAX_TRIES):
            anchor = self.corpus.anywhere(self.rng)
            if anchor.document.key == like.document.key:
                continue
            if found := self._sample_like(like, anchor):
                return found[0]
        return None

    def _sample_like(self, like: Segment, anchor: Segment) -> list[Segment]:
        """Return a list of one segment near `anchor`, sampled like `like`, or []."""
        return self.consecutive(anchor, [len(like)], shrink=False)


@dataclass
class TextSource:
    """The input from which `Task.views` builds its examples."""

    anchor: Segment  # Part of the row's window or, once that is used up, a random token.
    rooms: list[int]  # The free positions in each row of the group, including special tokens.
    sampler: Sampler

    def example(self, segments: Sequence[Segment], prompt: Sequence[int] = ()) -> Example:
        return Example(segments, self.sampler.vocabulary, self.sampler.style, prompt)


def _cut(document: Document, starts: list[int], index: int, lengths: list[int]) -> list[Segment]:
    """Return segments of these lengths, from sentence `index` on, or [] if they do not fit."""
    segments = []
    for length in lengths:
        if index == len(starts) or starts[index] + length > len(document):
            return []
        segments.append(Segment(document, starts[index], starts[index] + length))
        index = bisect_left(starts, segments[-1].stop, index)
    return segments
