"""The passages of a run's corpora, and the sentences in them that serve as pseudo-queries."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from backbones.rows import passage_starts
from data_utils.store import SENTENCE_START, Store
from pretrain.tasks.search.base import LONGEST_QUERY, SHORTEST_QUERY
from pretrain.text.documents import Corpus, Segment


@dataclass
class Spans:
    """Spans of text in token stores, ordered by store and then by position."""

    stores: Sequence[Store]
    table: np.ndarray  # (spans, 4): the store's index, the document's index, start and stop.
    _by_corpus: dict[tuple[object, ...], np.ndarray] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.table)

    def segment(self, number: int) -> Segment:
        store, index, start, stop = self.table[number].tolist()
        return Segment(self._corpora[store].document_at(index), start, stop)

    def tokens(self, numbers: range | np.ndarray | None = None) -> list[np.ndarray]:
        """Return the ids of these spans, or of all."""
        wanted = range(len(self)) if numbers is None else numbers
        return [self.segment(number).tokens for number in wanted]

    def of_store(self, number: int) -> "Spans":
        return Spans(self.stores, self.table[self.table[:, 0] == number])

    def within(self, corpus: Corpus) -> np.ndarray:
        """Return the indices of the spans that start in `corpus`, a part of a store."""
        key = (corpus.store.key, corpus.start, corpus.stop, corpus.documents)
        if key not in self._by_corpus:
            is_its = np.array([store.key == corpus.store.key for store in self.stores])
            numbers = np.flatnonzero(is_its[self.table[:, 0]])
            _, indices, starts, _ = self.table[numbers].T
            positions = corpus.store.offsets[indices] + starts
            is_inside = (corpus.start <= positions) & (positions < corpus.stop)
            self._by_corpus[key] = numbers[is_inside & ~np.isin(indices, corpus.gaps)]
        return self._by_corpus[key]

    @cached_property
    def _corpora(self) -> list[Corpus]:
        return list(map(Corpus, self.stores))


@dataclass
class PassageIndex:
    """Passages and their pseudo-queries. Held-out documents are included as passages."""

    passages: Spans
    queries: Spans
    sources: np.ndarray  # For each query, the index of the passage that it comes from.

    @classmethod
    def of(cls, stores: Sequence[Store], room: int, passages: int, queries: int) -> "PassageIndex":
        """Build an index with at most that many `passages` and `queries` from each store.

        A passage has at most `room` tokens.
        """
        tables = [_passages(number, store, room, passages) for number, store in enumerate(stores)]
        found = Spans(stores, np.concatenate(tables))
        sentences = np.concatenate([_sentences(found, number) for number in range(len(found))])
        by_store = [sentences[sentences[:, 0] == number] for number in range(len(stores))]
        kept = np.concatenate([rows[_spread(len(rows), queries)] for rows in by_store])
        return cls(found, Spans(stores, kept[:, :4]), kept[:, 4])


def _passages(number: int, store: Store, room: int, most: int) -> np.ndarray:
    """Sample passages. Documents are ordered by hash, so even spacing is a random sample."""
    rows = []
    for index in _spread(len(store.hashes), most).tolist():
        length = int(store.offsets[index + 1] - store.offsets[index])
        starts = np.array(passage_starts(length, room))
        stops = np.minimum(starts + room, length)
        rows.append(np.column_stack(np.broadcast_arrays(number, index, starts, stops)))
    table = np.concatenate(rows)
    return table[_spread(len(table), most)]


def _sentences(passages: Spans, number: int) -> np.ndarray:
    """Return a passage's sentences as rows of a `Spans` table, plus the passage's index."""
    store, index, offset, _ = passages.table[number]
    passage = passages.segment(number)
    starts = np.flatnonzero(passage.flags & SENTENCE_START)
    stops = np.minimum(np.append(starts, len(passage))[1:], starts + LONGEST_QUERY)
    columns = np.broadcast_arrays(store, index, offset + starts, offset + stops, number)
    return np.column_stack(columns)[stops - starts >= SHORTEST_QUERY]


def _spread(count: int, most: int) -> np.ndarray:
    """Return at most `most` evenly spaced indices below `count`."""
    taken = min(count, most)
    return np.arange(taken) * count // max(taken, 1)
