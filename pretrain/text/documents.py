"""A subset of a token store, viewed as documents and as fixed-length windows.

A store sorts its documents by hash, so the training, validation and test sets are ranges of one
token stream, with gaps for documents that belong to another set. Windows cover a set exactly, and
each epoch visits them in a different order. There is no iterator state, so any process can read any
window.
"""

import hashlib
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from data_utils.near_copies import similar_pairs
from data_utils.store import SENTENCE_START, Store

FRAME = 2  # The [CLS] and [SEP] around an example.
CHUNK_HASHES = 2**16


@dataclass(slots=True)
class Document:
    """A document's token ids, with flags that mark word starts, capitals and sentence starts."""

    tokens: np.ndarray
    flags: np.ndarray
    store: Store
    key: int  # A hash of the text.
    is_whole: bool = True  # False for a passage that was cut out of its document.

    def __len__(self) -> int:
        return len(self.tokens)

    def sentence_starts(self, start: int, stop: int) -> list[int]:
        """Return the positions from `start` to `stop` at which a sentence begins."""
        start = max(start, 0)
        return (np.flatnonzero(self.flags[start:stop] & SENTENCE_START) + start).tolist()


@dataclass(slots=True)
class Segment:
    """A range of one document's tokens."""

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
    """The tokens from `start` to `stop` of a store, without the documents in `gaps`.

    `gaps` holds the sorted store indices of the excluded documents. A document's `number` counts
    only this corpus's documents, and its `index` counts all the store's.
    """

    def __init__(
        self, store: Store, start: int = 0, stop: int | None = None, gaps: np.ndarray | None = None
    ) -> None:
        offsets = store.offsets
        self.store = store
        self.start = start
        self.stop = int(offsets[-1]) if stop is None else stop
        self.gaps = np.zeros(0, np.int64) if gaps is None else gaps
        self.first = int(offsets.searchsorted(start, "right")) - 1
        spanned = int(offsets.searchsorted(self.stop)) - self.first if self.stop > start else 0
        # The tokens in the first n gaps, and the corpus's documents and tokens before each gap.
        self._skipped = np.append(0, np.cumsum(offsets[self.gaps + 1] - offsets[self.gaps]))
        self._documents_before = self.gaps - self.first - np.arange(len(self.gaps))
        self._tokens_before = offsets[self.gaps] - start - self._skipped[:-1]
        self.documents = spanned - len(self.gaps)
        self.tokens = self.stop - start - int(self._skipped[-1])

    @classmethod
    def of(cls, store: Store, indices: np.ndarray) -> "Corpus":
        """Return the corpus of the store's documents with these sorted indices."""
        if not len(indices):
            return cls(store, 0, 0)
        first, stop = indices[0], indices[-1] + 1
        gaps = first + np.delete(np.arange(stop - first), indices - first)
        return cls(store, int(store.offsets[first]), int(store.offsets[stop]), gaps)

    def document(self, number: int) -> Document:
        return self.document_at(self.first + number + bisect_right(self._documents_before, number))

    def document_at(self, index: int) -> Document:
        """Return the store's document at `index`, clipped to this corpus."""
        store = self.store
        begin, end = store.offsets[index : index + 2].tolist()
        shift = store.starts.item(index) - begin
        part = slice(max(begin, self.start) + shift, min(end, self.stop) + shift)
        return Document(store.tokens[part], store.flags[part], store, store.hashes.item(index))

    def anywhere(self, rng: np.random.Generator) -> Segment:
        """Return a segment of one random token."""
        position = self.stored_position(int(rng.random() * self.tokens))
        index = int(self.store.offsets.searchsorted(position, "right")) - 1
        start = position - max(self.store.offsets.item(index), self.start)
        return Segment(self.document_at(index), start, start + 1)

    def stored_position(self, position: int) -> int:
        """Convert a token position in this corpus to a position in the store."""
        skipped = self._skipped.item(bisect_right(self._tokens_before, position))
        return self.start + position + skipped

    def window_count(self, seq_length: int) -> int:
        return -(-(self.tokens + FRAME * (self.documents - 1)) // (seq_length - FRAME))

    def window(self, number: int, seq_length: int) -> list[Segment]:
        """Return the text of a row, as one segment for each document in it."""
        begin = number * (seq_length - FRAME)
        end = begin + seq_length - FRAME
        first = bisect_right(range(self.documents), begin, key=self._framed_offset) - 1
        segments = []
        for current in range(first, self.documents):
            offset = self._framed_offset(current)
            if offset >= end:
                break
            document = self.document(current)
            segment = Segment(document, max(begin - offset, 0), min(end - offset, len(document)))
            if segment.start < segment.stop:
                segments.append(segment)
        return segments

    def visit(self, position: int, seq_length: int, seed: int) -> list[Segment]:
        """Return the window at this position of the shuffled, endlessly repeated corpus."""
        count = self.window_count(seq_length)
        epoch, index = divmod(position, count)
        return self.window(permute(index, count, f"{seed} {epoch}"), seq_length)

    @property
    def hashes(self) -> np.ndarray:
        """A copy of the documents' hashes, in ascending order."""
        return np.delete(self._spanned_hashes(), self.gaps - self.first)

    @property
    def indices(self) -> np.ndarray:
        """The store's index of each document."""
        spanned = np.arange(self.documents + len(self.gaps))
        return self.first + np.delete(spanned, self.gaps - self.first)

    def without(self, others: list["Corpus"], *, near_copies: bool = False) -> "Corpus":
        """Return this corpus without the documents of `others`. It must not split a document."""
        if near_copies:
            return self._without_near_copies(others)
        ours = self._spanned_hashes()
        unwanted = [self.store.hashes[self.gaps]]
        for other in others:
            shared = _intersect(ours, other._spanned_hashes())
            unwanted.append(np.setdiff1d(shared, other.store.hashes[other.gaps]))
        hashes = np.unique(np.concatenate(unwanted))
        # Duplicates are adjacent, so each hash corresponds to a range of documents.
        firsts = ours.searchsorted(hashes)
        copies = ours.searchsorted(hashes, "right") - firsts
        gaps = np.repeat(firsts - (copies.cumsum() - copies), copies) + np.arange(copies.sum())
        return Corpus(self.store, self.start, self.stop, self.first + gaps) if len(gaps) else self

    def _without_near_copies(self, others: list["Corpus"]) -> "Corpus":
        if not others:
            return self
        indices = self.indices
        ours = self.store.signatures[indices]
        found = np.zeros(len(indices), bool)
        for other in others:
            for pairs in similar_pairs(ours, other.store.signatures[other.indices]):
                found[pairs[:, 0]] = True
        groups = self.store.groups[indices]
        return Corpus.of(self.store, indices[~np.isin(groups, groups[found])])

    def _framed_offset(self, number: int) -> int:
        """Return a document's offset, counting a [SEP] and a [CLS] after each earlier one."""
        gaps = bisect_right(self._documents_before, number)
        offset = self.store.offsets.item(self.first + number + gaps) - self._skipped.item(gaps)
        return max(offset - self.start, 0) + FRAME * number

    def _spanned_hashes(self) -> np.ndarray:
        """Return the sorted hashes of the documents, including the gaps."""
        return self.store.hashes[self.first : self.first + self.documents + len(self.gaps)]


def _intersect(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Intersect two sorted arrays. The longer one is only searched, so it can stay on disk."""
    shorter, longer = sorted((first, second), key=len)
    chunks = np.split(shorter, range(CHUNK_HASHES, len(shorter), CHUNK_HASHES))
    return np.concatenate(
        [
            chunk[longer.searchsorted(chunk, "right") > longer.searchsorted(chunk)]
            for chunk in chunks
        ]
    )


def sample_documents(store: Store, tokens: int) -> Iterator[Document]:
    """Yield a deterministic sample of about `tokens` tokens: the first documents by hash."""
    sample = Corpus(store, 0, min(tokens, int(store.offsets[-1])))
    return map(sample.document, range(sample.documents))


def permute(index: int, count: int, key: str) -> int:
    """Return the image of `index` under a pseudorandom permutation of range(count).

    The permutation is a Feistel network, applied repeatedly until the result is in range.
    """
    half = (max(count - 1, 1).bit_length() + 1) // 2
    mask = (1 << half) - 1
    digest = hashlib.blake2b(key.encode(), digest_size=48).digest()
    round_keys = [int.from_bytes(digest[i : i + 8]) for i in range(0, 48, 8)]
    while True:
        left, right = index >> half, index & mask
        for round_key in round_keys:
            mixed = (right ^ round_key) * 0x9E3779B97F4A7C15 % 2**64
            left, right = right, left ^ ((mixed ^ mixed >> 32) * 0xD6E8FEB86659FD93 >> 32 & mask)
        index = left << half | right
        if index < count:
            return index
