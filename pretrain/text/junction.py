"""The cut that keeps the junction: whole sentences meet at each [SEP], and only an example's outer ends are trimmed.

Adjacent runs of whole sentences are gathered by one rule, a task arranges them, and only then are the ends cut off.
Where to start and how long a run must be are settled by nothing that an exchange of two runs would alter, and a place
that does not fit is given up, not tried again. So no arrangement has a shape of its own.
"""

from bisect import bisect_left
from dataclasses import dataclass, field

from pretrain.text.documents import Segment
from pretrain.text.sampler import REACH, SHORTEST, TRIES, Sampler

OVERSHOOT = 8  # tokens by which most runs pass the length that was asked for


@dataclass
class Passage(Sampler):
    """Adjacent runs of whole sentences, and a sampler of others that are gathered in the same way."""

    runs: list[Segment] = field(default_factory=list)
    least: int = 0  # tokens in each run
    rooms: list[int] = field(default_factory=list)
    drawn: list[list[int]] = field(default_factory=list)  # the lengths of each room's segments

    @classmethod
    def near(
        cls, anchor: Segment, rooms: list[int], count: int, sampler: Sampler, spare: int = 0
    ) -> "Passage | None":
        """`count` runs for each room, and `spare` more."""
        self = cls(
            **vars(sampler), rooms=rooms, drawn=[sampler.lengths(room, count) for room in rooms]
        )
        total = min(map(sum, self.drawn))
        if count < 3:
            least = max(map(max, self.drawn))
        else:  # inner runs are shown whole, so the more there are, the less each may ask for
            least = max(-(-total // (2 * count - 3)), total // count - OVERSHOOT)
        self.runs, self.least = self._gather(anchor, count * len(rooms) + spare, least, shrink=True)
        inner = sorted(map(len, self.runs), reverse=True)[: max(count - 2, 0)]
        return self if self.runs and sum(inner) + min(count, 2) * SHORTEST <= total else None

    def trim(self, arranged: list[Segment], side: int = 0) -> list[Segment] | None:
        """Keep the first segment's last tokens and the last one's first, so that they fit the room of that number."""
        rest = (
            self.rooms[side] - self.vocabulary.frame(len(arranged)) - sum(map(len, arranged[1:-1]))
        )
        first, last, drawn = arranged[0], arranged[-1], self.drawn[side]
        if len(arranged) == 1:
            return [
                Segment(
                    last.document, last.start, min(last.start + min(rest, self.least), last.stop)
                )
            ]
        if rest < 2 * SHORTEST:
            return None
        # Of a pair, no more is kept than any run is sure to have, since one may be from another document.
        most_before, most_after = (
            (self.least, self.least) if len(drawn) < 3 else (len(first), len(last))
        )
        before = max(rest * drawn[0] // (drawn[0] + drawn[-1]), rest - most_after, SHORTEST)
        before = min(before, most_before, rest - SHORTEST)
        after = min(rest - before, most_after)
        return [
            Segment(first.document, max(first.stop - before, first.start), first.stop),
            *arranged[1:-1],
            Segment(last.document, last.start, min(last.start + after, last.stop)),
        ]

    def unrelated(self, like: Segment) -> Segment | None:
        """A run from another document. It follows a run there, as ours does, so it is no likelier to open one."""
        for _ in range(TRIES):
            anchor = self.corpus.anywhere(self.rng)
            if anchor.document.key != like.document.key and (
                runs := self._gather(anchor, 2, self.least)[0]
            ):
                return runs[1]
        return None

    def distant(self, first: Segment, second: Segment) -> Segment | None:
        for _ in range(TRIES):
            start = self.choose(len(first.document))
            for found in self._gather(Segment(first.document, start, start + 1), 2, self.least)[0][
                1:
            ]:
                if found.start > second.start or found.stop < first.start:
                    return found
        return None

    def _gather(
        self, anchor: Segment, count: int, least: int, *, shrink: bool = False
    ) -> tuple[list[Segment], int]:
        """Runs of `least` tokens or more, or none; and `least`, which `shrink` lowers to suit a short document."""
        document, reach = anchor.document, count * least + 2 * REACH
        bounds = document.sentence_starts(anchor.start - reach, anchor.start + reach)
        if anchor.start + reach >= len(document):
            bounds.append(len(document))
        if len(bounds) <= count:
            return [], least
        sentence = (bounds[-1] - bounds[0]) / (len(bounds) - 1)
        needed = count * max(least + sentence / 2, sentence) + sentence
        index = bisect_left(bounds, min(anchor.start, bounds[-1] - needed))
        if shrink:
            least = min(
                least, int((bounds[-1] - bounds[index]) / count - sentence * self.rng.random())
            )
        runs = []
        for _ in range(count):
            start, index = bounds[index], bisect_left(bounds, bounds[index] + least, index)
            if least < SHORTEST or index == len(bounds):
                return [], least
            runs.append(Segment(document, start, bounds[index]))
        return runs, least
