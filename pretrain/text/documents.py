"""A part of a token store, seen as documents and as fixed windows.

A store lists its documents by hash, so the training, validation and test parts are three ranges of one stream. Windows
tile a range exactly, and each pass visits them in its own keyed order. Nothing here has a position or any other state.
"""

import hashlib
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from data_utils.store import SENTENCE_START, Store

FRAME = 2  # the [CLS] and [SEP] around an example
FEW_DOCUMENTS = 20  # below this, a split by document would be mostly chance
CHUNK = 1 << 16  # hashes that are looked up at once


@dataclass(slots=True)
class Document:
    """A document's token ids, with flags that mark word starts, capitals and sentence starts."""

    tokens: np.ndarray
    flags: np.ndarray
    store: Store
    key: int  # equal for documents of equal text

    def __len__(self) -> int:
        return len(self.tokens)

    def sentence_starts(self, start: int, stop: int) -> list[int]:
        start = max(start, 0)
        return ((self.flags[start:stop] & SENTENCE_START).nonzero()[0] + start).tolist()


@dataclass(slots=True)
class Segment:
    """A run of one document's tokens."""

    document: Document
    start: int
    stop: int

    def __len__(self) -> int:
        return self.stop - self.start

    @property
    def tokens(self) -> np.ndarray:
        return self.document.tokens[self.start : self.stop]

    @property
    def flags(self) -> np.ndarray:
        return self.document.flags[self.start : self.stop]


class Corpus:
    """The tokens from `start` to `stop` of a store's stream, less the documents whose indices are `gaps`, ascending."""

    def __init__(
        self, store: Store, start: int = 0, stop: int | None = None, gaps: np.ndarray | None = None
    ) -> None:
        offsets = store.offsets
        self.store, self.start, self.stop = store, start, int(offsets[-1]) if stop is None else stop
        self.first = int(offsets.searchsorted(start, "right")) - 1
        self.gaps = np.zeros(0, np.int64) if gaps is None else gaps
        spanned = int(offsets.searchsorted(self.stop)) - self.first if self.stop > start else 0
        self._skipped = np.append(
            0, np.cumsum(offsets[self.gaps + 1] - offsets[self.gaps])
        )  # tokens, by gaps passed
        self._documents_before = (
            self.gaps - self.first - np.arange(len(self.gaps))
        )  # of ours, for each gap
        self._tokens_before = offsets[self.gaps] - start - self._skipped[:-1]
        self.documents, self.tokens = (
            spanned - len(self.gaps),
            self.stop - start - int(self._skipped[-1]),
        )

    def document(self, number: int) -> Document:
        return self.stored(self.first + number + bisect_right(self._documents_before, number))

    def stored(self, index: int) -> Document:
        """By its index in the store."""
        begin, end = self.store.offsets[index : index + 2].tolist()
        shift = self.store.starts.item(index) - begin
        part = slice(max(begin, self.start) + shift, min(end, self.stop) + shift)
        return Document(
            self.store.tokens[part],
            self.store.flags[part],
            self.store,
            self.store.hashes.item(index),
        )

    def anywhere(self, rng: np.random.Generator) -> Segment:
        """A random token."""
        position = int(rng.random() * self.tokens)
        position += self.start + self._skipped.item(bisect_right(self._tokens_before, position))
        index = int(self.store.offsets.searchsorted(position, "right")) - 1
        start = position - max(self.store.offsets.item(index), self.start)
        return Segment(self.stored(index), start, start + 1)

    def window_count(self, seq_length: int) -> int:
        return -(-(self.tokens + FRAME * (self.documents - 1)) // (seq_length - FRAME))

    def window(self, number: int, seq_length: int) -> list[Segment]:
        """The text of a row, one segment per document. A gap after each document leaves room for the next frame."""

        def place(document: int) -> int:
            passed = bisect_right(self._documents_before, document)
            offset = self.store.offsets.item(self.first + document + passed) - self._skipped.item(
                passed
            )
            return max(offset - self.start, 0) + FRAME * document

        begin = number * (seq_length - FRAME)
        end = begin + seq_length - FRAME
        segments = []
        for index in range(
            bisect_right(range(self.documents), begin, key=place) - 1, self.documents
        ):
            if (at := place(index)) >= end:
                break
            document = self.document(index)
            if begin - at < len(document):
                segments.append(Segment(document, max(begin - at, 0), min(end - at, len(document))))
        return segments

    def visit(self, position: int, seq_length: int, seed: int) -> list[Segment]:
        """The window that is read after `position` others."""
        count = self.window_count(seq_length)
        lap, index = divmod(position, count)
        return self.window(permute(index, count, f"{seed} {lap}"), seq_length)

    @property
    def hashes(self) -> np.ndarray:
        """A copy of its documents', ascending."""
        return np.delete(self._spanned_hashes(), self.gaps - self.first)

    def without(self, others: list["Corpus"]) -> "Corpus":
        """A corpus of whole documents, less those that stand in any of `others`. Memory follows the overlap."""
        ours, shared = self._spanned_hashes(), [self.store.hashes[self.gaps]]
        for other in others:
            few, many = sorted(
                (ours, other._spanned_hashes()), key=len
            )  # so that a huge corpus is only searched
            chunks = np.split(few, range(CHUNK, len(few), CHUNK))
            both = np.concatenate(
                [c[many.searchsorted(c, "right") > many.searchsorted(c)] for c in chunks]
            )
            shared.append(np.setdiff1d(both, other.store.hashes[other.gaps]))
        if not len(hashes := np.unique(np.concatenate(shared))):
            return self
        firsts = ours.searchsorted(hashes)
        twins = ours.searchsorted(hashes, "right") - firsts  # equal documents stand side by side
        gaps = np.repeat(firsts - (twins.cumsum() - twins), twins) + np.arange(twins.sum())
        return Corpus(self.store, self.start, self.stop, self.first + gaps)

    def _spanned_hashes(self) -> np.ndarray:
        """Ascending, and with those of the gaps."""
        return self.store.hashes[self.first : self.first + self.documents + len(self.gaps)]


def opening(store: Store, tokens: int) -> Iterator[Document]:
    """The documents of a stream's first tokens: a fixed sample, since they stand in the order of their hashes."""
    sample = Corpus(store, 0, min(tokens, int(store.offsets[-1])))
    return map(sample.document, range(sample.documents))


def permute(index: int, count: int, key: str) -> int:
    """Where a keyed shuffle of range(count) sends `index`: a Feistel network, walked until it lands in range."""
    half = (max(count - 1, 1).bit_length() + 1) // 2
    mask = (1 << half) - 1
    digest = hashlib.blake2b(key.encode(), digest_size=48).digest()
    round_keys = [int.from_bytes(digest[i : i + 8]) for i in range(0, 48, 8)]
    while True:
        left, right = index >> half, index & mask
        for round_key in round_keys:
            mixed = (right ^ round_key) * 0x9E3779B97F4A7C15 % 2**64
            left, right = right, left ^ ((mixed ^ mixed >> 32) * 0xD6E8FEB86659FD93 >> 32 & mask)
        if (index := left << half | right) < count:
            return index


def split(store: Store, shares: list[float]) -> tuple[Corpus, Corpus, Corpus]:
    """The training, validation and test parts of a store, by the hash of each document.

    A part that is asked for gets at least two documents, so that pair tasks can be scored. A store of only a few
    documents is cut by tokens instead, at a sentence start.
    """
    total, documents = sum(shares), len(store.hashes)
    cuts = [int(store.offsets[-1])]
    for part in (2, 1):
        if not shares[part]:
            cuts.append(cuts[-1])
        elif documents < FEW_DOCUMENTS:
            cuts.append(_sentence_start_near(store, int(cuts[-1] - cuts[0] * shares[part] / total)))
        else:
            bound = np.uint64(min(int(sum(shares[:part]) / total * 2**64), 2**64 - 1))
            index = min(
                int(store.hashes.searchsorted(bound)), int(store.offsets.searchsorted(cuts[-1])) - 2
            )
            first_twin = store.hashes.searchsorted(store.hashes[max(index, 0)])
            cuts.append(int(store.offsets[first_twin]))
    end, test, valid = cuts
    return Corpus(store, 0, valid), Corpus(store, valid, test), Corpus(store, test, end)


def _sentence_start_near(store: Store, position: int, reach: int = 512) -> int:
    index = int(store.offsets.searchsorted(position, "right")) - 1
    within = position - int(store.offsets[index])
    starts = (
        Corpus(store)
        .document(index)
        .sentence_starts(within - min(reach, position // 2), within + 1)
    )
    return position - within + starts[-1] if starts else position
