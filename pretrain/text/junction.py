"""The cut that keeps the junction: whole sentences meet at each [SEP].

Adjacent runs of whole sentences are gathered by one rule, a task arranges them, and only then are
the example's two outer ends trimmed. Where a run starts and how long it must be depend on nothing
that an exchange of two runs would alter, and a place that does not fit is given up, not tried
again. So no arrangement has a shape of its own.
"""

from bisect import bisect_left
from collections.abc import Sequence

from pretrain.text.documents import Segment
from pretrain.text.sampler import REACH, SHORTEST, TRIES, Sampler

OVERSHOOT = 8  # tokens by which most runs pass the length that was asked for


class SentenceRuns(Sampler):
    """Adjacent runs of whole sentences, and a sampler of others that are gathered in the same way.

    `runs` holds `count` runs for each room and `spare` more, or none if the text near `anchor` will
    not do. Each has `least` tokens or more.
    """

    def __init__(
        self, sampler: Sampler, anchor: Segment, rooms: list[int], count: int, spare: int = 0
    ) -> None:
        super().__init__(**vars(sampler))
        self.rooms = rooms
        self.drawn = [sampler.lengths(room, count) for room in rooms]
        total = min(map(sum, self.drawn))
        if count < 3:
            self.least = max(map(max, self.drawn))
        else:
            # Inner runs are shown whole, so the more there are, the less each may ask for.
            self.least = max(-(-total // (2 * count - 3)), total // count - OVERSHOOT)
        runs = self._gather(anchor, count * len(rooms) + spare, shrink=True)
        inner = sorted(map(len, runs), reverse=True)[: max(count - 2, 0)]
        self.runs = runs if sum(inner) + min(count, 2) * SHORTEST <= total else []

    def trim(self, arranged: Sequence[Segment], row: int = 0) -> list[Segment]:
        """Returns the segments with the outer ends cut to fit that row, or none if they cannot."""
        first, inner, last = arranged[0], arranged[1:-1], arranged[-1]
        rest = self.rooms[row] - self.vocabulary.frame(len(arranged)) - sum(map(len, inner))
        if len(arranged) == 1:
            return [_first_tokens(last, min(rest, self.least))]
        if rest < 2 * SHORTEST:
            return []
        drawn = self.drawn[row]
        # One run of a pair may be from another document, so a pair keeps what any run surely has.
        most_before = self.least if len(drawn) < 3 else len(first)
        most_after = self.least if len(drawn) < 3 else len(last)
        before = max(rest * drawn[0] // (drawn[0] + drawn[-1]), rest - most_after, SHORTEST)
        before = min(before, most_before, rest - SHORTEST)
        ending = Segment(first.document, max(first.stop - before, first.start), first.stop)
        return [ending, *inner, _first_tokens(last, min(rest - before, most_after))]

    def distant(self, first: Segment, second: Segment) -> Segment | None:
        """Returns a run from the document of these adjacent two that is not adjacent to `first`."""
        for _ in range(TRIES):
            start = self.choose(len(first.document))
            for found in self._one_like(second, Segment(first.document, start, start + 1)):
                if found.start > second.start or found.stop < first.start:
                    return found
        return None

    def _one_like(self, like: Segment, anchor: Segment) -> list[Segment]:
        # It follows a run there, as ours does, so it is no likelier to open its document.
        return self._gather(anchor, 2)[1:]

    def _gather(self, anchor: Segment, count: int, *, shrink: bool = False) -> list[Segment]:
        """So many adjacent runs, or none. With `shrink`, `least` falls to suit a short document."""
        document = anchor.document
        reach = count * self.least + 2 * REACH
        bounds = document.sentence_starts(anchor.start - reach, anchor.start + reach)
        if anchor.start + reach >= len(document):
            bounds.append(len(document))
        if len(bounds) <= count:
            return []
        mean_sentence = (bounds[-1] - bounds[0]) / (len(bounds) - 1)
        needed = count * max(self.least + mean_sentence / 2, mean_sentence) + mean_sentence
        index = bisect_left(bounds, min(anchor.start, bounds[-1] - needed))
        if shrink:
            share = (bounds[-1] - bounds[index]) / count
            self.least = min(self.least, int(share - mean_sentence * self.rng.random()))
        runs = []
        for _ in range(count):
            start = bounds[index]
            index = bisect_left(bounds, start + self.least, index)
            if self.least < SHORTEST or index == len(bounds):
                return []
            runs.append(Segment(document, start, bounds[index]))
        return runs


def _first_tokens(segment: Segment, count: int) -> Segment:
    return Segment(segment.document, segment.start, min(segment.start + count, segment.stop))
