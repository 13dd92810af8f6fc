"""Sample segments so that every [SEP] between two of them falls on a sentence boundary.

Adjacent runs of complete sentences are sampled, a task arranges them, and only then are the
example's two outer ends trimmed. A run's start and minimum length do not depend on the arrangement,
and a location that does not fit is abandoned rather than retried. Segment lengths therefore do not
leak the label.
"""

from bisect import bisect_left
from collections.abc import Sequence

from pretrain.text.documents import Segment
from pretrain.text.sampler import MAX_TRIES, MIN_SEGMENT_TOKENS, SEARCH_TOKENS, Sampler

OVERSHOOT = 8  # Most runs exceed their requested length by about this many tokens.


class SentenceRuns(Sampler):
    """Adjacent runs of complete sentences, and a sampler of other runs with the same distribution.

    `runs` holds `count` runs for each row in `rooms`, plus `spare` more. It is empty if the text
    near `anchor` is unsuitable. Each run has at least `min_length` tokens.
    """

    def __init__(
        self, sampler: Sampler, anchor: Segment, rooms: list[int], count: int, spare: int = 0
    ) -> None:
        super().__init__(**vars(sampler))
        self.rooms = rooms
        self.target_lengths = [sampler.lengths(room, count) for room in rooms]
        total = min(map(sum, self.target_lengths))
        if count < 3:
            self.min_length = max(map(max, self.target_lengths))
        else:
            # Inner runs are not trimmed, so the more there are, the shorter each must be.
            self.min_length = max(-(-total // (2 * count - 3)), total // count - OVERSHOOT)
        runs = self._gather(anchor, count * len(rooms) + spare, shrink=True)
        inner = sorted(map(len, runs), reverse=True)[: max(count - 2, 0)]
        self.runs = runs if sum(inner) + min(count, 2) * MIN_SEGMENT_TOKENS <= total else []

    def trim(self, arranged: Sequence[Segment], row: int = 0) -> list[Segment]:
        """Trim the outer ends of the segments to fit that row. Return [] if they cannot fit."""
        first, inner, last = arranged[0], arranged[1:-1], arranged[-1]
        rest = self.rooms[row] - self.vocabulary.frame(len(arranged)) - sum(map(len, inner))
        if len(arranged) == 1:
            return [_first_tokens(last, min(rest, self.min_length))]
        if rest < 2 * MIN_SEGMENT_TOKENS:
            return []
        target_lengths = self.target_lengths[row]
        # A pair's run may come from another document, so keep only the length that all runs have.
        max_before = self.min_length if len(target_lengths) < 3 else len(first)
        max_after = self.min_length if len(target_lengths) < 3 else len(last)
        before = max(
            rest * target_lengths[0] // (target_lengths[0] + target_lengths[-1]),
            rest - max_after,
            MIN_SEGMENT_TOKENS,
        )
        before = min(before, max_before, rest - MIN_SEGMENT_TOKENS)
        ending = Segment(first.document, max(first.stop - before, first.start), first.stop)
        return [ending, *inner, _first_tokens(last, min(rest - before, max_after))]

    def distant(self, first: Segment, second: Segment) -> Segment | None:
        """Return a run of the same document that is not adjacent to `first`, as `second` is."""
        for _ in range(MAX_TRIES):
            start = self.choose(len(first.document))
            for found in self._sample_like(second, Segment(first.document, start, start + 1)):
                if found.start > second.start or found.stop < first.start:
                    return found
        return None

    def _sample_like(self, like: Segment, anchor: Segment) -> list[Segment]:
        # Take the second of two runs, like the original, so it is no likelier to start a document.
        return self._gather(anchor, 2)[1:]

    def _gather(self, anchor: Segment, count: int, *, shrink: bool = False) -> list[Segment]:
        """Return `count` adjacent runs, or []. `shrink` lowers `min_length` for short documents."""
        document = anchor.document
        reach = count * self.min_length + 2 * SEARCH_TOKENS
        bounds = document.sentence_starts(anchor.start - reach, anchor.start + reach)
        if anchor.start + reach >= len(document):
            bounds.append(len(document))
        if len(bounds) <= count:
            return []
        mean_sentence = (bounds[-1] - bounds[0]) / (len(bounds) - 1)
        needed = count * max(self.min_length + mean_sentence / 2, mean_sentence) + mean_sentence
        index = bisect_left(bounds, min(anchor.start, bounds[-1] - needed))
        if shrink:
            share = (bounds[-1] - bounds[index]) / count
            self.min_length = min(self.min_length, int(share - mean_sentence * self.rng.random()))
        runs = []
        for _ in range(count):
            start = bounds[index]
            index = bisect_left(bounds, start + self.min_length, index)
            if self.min_length < MIN_SEGMENT_TOKENS or index == len(bounds):
                return []
            runs.append(Segment(document, start, bounds[index]))
        return runs


def _first_tokens(segment: Segment, count: int) -> Segment:
    return Segment(segment.document, segment.start, min(segment.start + count, segment.stop))
