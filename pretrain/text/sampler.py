"""Cuts segments out of a corpus so that their shape says nothing about a label.

Every segment begins at a sentence start and ends at a length that was drawn beforehand, wherever that falls. Where a
document is too short, the lengths shrink together until they fit; no segment is ever left whole because it was short.
"""

from bisect import bisect_left
from dataclasses import dataclass

import numpy as np

from pretrain.text.documents import Corpus, Document, Segment
from pretrain.text.example import Vocabulary

SHORTEST = 2  # tokens in a segment
SHRINK = 0.85
REACH = 1024  # tokens searched for sentence starts, beyond the segments' own length
TRIES = 8


@dataclass
class Sampler:
    corpus: Corpus
    vocabulary: Vocabulary
    rng: np.random.Generator
    seq_length: int
    held_out: bool = False

    def choose(self, count: int) -> int:
        return int(self.rng.random() * count)

    def lengths(self, room: int, count: int) -> list[int]:
        """Random lengths, alike in distribution, for segments that fill `room` once they are framed."""
        total = room - self.vocabulary.frame(count)
        weights = (self.rng.random(count) + 0.5).tolist()
        lengths = [int(total * weight / sum(weights)) for weight in weights]
        lengths[self.choose(count)] += total - sum(lengths)
        return lengths

    def consecutive(
        self, anchor: Segment, lengths: list[int], *, shrink: bool = True
    ) -> list[Segment] | None:
        """Segments near `anchor`, each starting with the first sentence that the one before does not touch."""
        document, reach = anchor.document, sum(lengths) + REACH
        starts = document.sentence_starts(anchor.start - reach, anchor.start + 2 * reach)
        if len(starts) < len(lengths):
            return None
        nearest = min(bisect_left(starts, anchor.start), len(starts) - 1)
        while min(lengths) >= SHORTEST:
            for first in range(nearest, -1, -1):  # back off from the document's end
                if segments := _cut(document, starts, first, lengths):
                    return segments
            if not shrink:
                break
            lengths = [int(length * SHRINK) for length in lengths]
        return None

    def unrelated(self, like: Segment) -> Segment | None:
        """A segment of the same length from another document."""
        for _ in range(TRIES):
            anchor = self.corpus.anywhere(self.rng)
            if anchor.document.key == like.document.key:
                continue
            if found := self.consecutive(anchor, [len(like)], shrink=False):
                return found[0]
        return None

    def distant(self, first: Segment, second: Segment) -> Segment | None:
        """A segment as long as `second` from their document, with a whole sentence or more between it and `first`."""
        document = first.document
        for _ in range(TRIES):
            start = self.choose(len(document))
            for found in (
                self.consecutive(Segment(document, start, start + 1), [len(second)], shrink=False)
                or []
            ):
                if (
                    found.start > second.start
                    or document.sentence_starts(found.stop, first.start)[:1]
                ):
                    return found
        return None


def _cut(
    document: Document, starts: list[int], index: int, lengths: list[int]
) -> list[Segment] | None:
    segments = []
    for length in lengths:
        if index == len(starts) or (stop := starts[index] + length) > len(document):
            return None
        segments.append(Segment(document, starts[index], stop))
        index = bisect_left(starts, stop, index)
    return segments
