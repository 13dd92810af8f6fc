"""Find exact and approximate occurrences of texts in a store, in one pass over its tokens.

Matching is by word, and ignores case, punctuation and tokenisation. A text occurs where most of its
shingles (word trigrams) appear close together. Only positions that hold one of its rarest shingles
are checked, so the cost is linear in the size of the store.
"""

import unicodedata
import zlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from data_utils.near_copies import ROW_SHINGLE, ROW_SIMILARITY, hash_ngrams
from data_utils.store import SENTENCE_START, WORD_START, Store
from data_utils.tokenizing.tokenizer import Tokenizer

# A shorter text, such as "thank you very much", matches only complete sentences.
MIN_SHINGLED_WORDS = 6
# A longer text is searched for in pieces, since a corpus may have only some of its paragraphs.
PIECE_WORDS = 48
CHUNK_TOKENS = 1 << 19
OVERLAP_TOKENS = 1 << 12  # Longer than a piece plus the sentences around it.
CHUNK_CANDIDATES = 1 << 14
FILTER_BITS = 24


class Occurrences(NamedTuple):
    passages: np.ndarray  # (n, 2): sorted token ranges, extended to sentence boundaries.
    texts: list[int]  # The indices of the texts of which at least half the pieces were found.


def find_occurrences(store: Store, texts: Sequence[str]) -> Occurrences:
    values = _token_hashes(store.tokenizer)
    encoded = store.tokenizer.encode_batch(texts)
    by_text = [_pieces(_words(values[ids], flags)[0].tolist()) for ids, flags in encoded]
    pieces = list(dict.fromkeys(piece for group in by_text for piece in group))
    pieces.sort(key=len, reverse=True)
    long = _ShingleIndex([piece for piece in pieces if len(piece) >= MIN_SHINGLED_WORDS])
    short = _SentenceIndex(pieces[long.size :])

    found = np.zeros(len(pieces), bool)
    passages = [np.empty((0, 2), np.int64)]
    for start in range(0, len(store.tokens), CHUNK_TOKENS):
        chunk = slice(start, start + CHUNK_TOKENS + OVERLAP_TOKENS)
        ids, flags = np.asarray(store.tokens[chunk]), np.asarray(store.flags[chunk])
        words, positions = _words(values[ids], flags)
        sentences = np.union1d(np.flatnonzero(flags & SENTENCE_START), [0, len(ids)])
        sentence_of = sentences.searchsorted(positions, "right") - 1
        matches = [(0, match) for match in long.find(words)]
        matches += [(long.size, match) for match in short.find(words, sentence_of)]
        for offset, match in matches:
            found[offset + match.pieces] = True
            spans = [sentences[sentence_of[match.first]], sentences[sentence_of[match.last] + 1]]
            passages.append(start + _merged(np.stack(spans, axis=1)))

    found_pieces = {piece for piece, is_found in zip(pieces, found, strict=True) if is_found}
    fractions = [
        sum(piece in found_pieces for piece in group) / max(len(group), 1) for group in by_text
    ]
    found_texts = [number for number, fraction in enumerate(fractions) if fraction >= 0.5]
    return Occurrences(_merged(np.concatenate(passages)), found_texts)


class _Matches(NamedTuple):
    """For each match: the piece's index, and the indices of its first and last word."""

    pieces: np.ndarray
    first: np.ndarray
    last: np.ndarray


class _ShingleIndex:
    """Find pieces by their shingles, allowing a few changed, inserted or deleted words."""

    def __init__(self, pieces: list[tuple[int, ...]]) -> None:
        self.size = len(pieces)
        lengths = np.array([len(piece) for piece in pieces], np.int64)
        self._shingle_counts = lengths - ROW_SHINGLE + 1
        owners, offsets = _ranges(self._shingle_counts)
        words = np.array([word for piece in pieces for word in piece], np.uint32)
        hashes = _ngram_hashes(words, ROW_SHINGLE)[(np.cumsum(lengths) - lengths)[owners] + offsets]
        self._keys, distinct = np.unique(owners << 32 | hashes, return_index=True)
        owners, offsets, hashes = owners[distinct], offsets[distinct], hashes[distinct]
        counts = np.bincount(owners, minlength=self.size)
        self._needed = np.ceil(ROW_SIMILARITY * counts - 1e-9).astype(np.int64)

        # A match may lack `counts - needed` shingles, so it must contain at least one of any
        # `counts - needed + 1`. The rarest ones serve as anchors.
        _, inverse, shared_by = np.unique(hashes, return_inverse=True, return_counts=True)
        rarest_first = np.lexsort((shared_by[inverse], owners))
        anchors = rarest_first[_ranges(counts)[1] <= (counts - self._needed)[owners]]
        self._anchors = _HashTable(hashes[anchors])
        self._anchor_owners, self._anchor_offsets = owners[anchors], offsets[anchors]

    def find(self, words: np.ndarray) -> Iterator[_Matches]:
        hashes = _ngram_hashes(words, ROW_SHINGLE)
        for positions, anchors in self._anchors.find(hashes):
            starts = positions - self._anchor_offsets[anchors]
            candidates = np.unique(starts * self.size + self._anchor_owners[anchors])
            yield self._verified(*np.divmod(candidates, self.size), hashes)

    def _verified(self, starts: np.ndarray, pieces: np.ndarray, hashes: np.ndarray) -> _Matches:
        """Keep the candidate `pieces` that really occur near their `starts`."""
        slack = self._shingle_counts[pieces] // 4
        candidates, offsets = _ranges(self._shingle_counts[pieces] + 2 * slack)
        positions = np.clip((starts - slack)[candidates] + offsets, 0, len(hashes) - 1)
        keys = pieces[candidates] << 32 | hashes[positions]
        entries = np.minimum(self._keys.searchsorted(keys), len(self._keys) - 1)
        hit = self._keys[entries] == keys
        candidates, positions, entries = candidates[hit], positions[hit], entries[hit]
        distinct = np.unique(candidates << 32 | entries) >> 32
        enough = np.bincount(distinct, minlength=len(pieces)) >= self._needed[pieces]
        kept = np.flatnonzero(enough)
        first = positions[candidates.searchsorted(kept)]
        last = positions[candidates.searchsorted(kept, "right") - 1] + ROW_SHINGLE - 1
        return _Matches(pieces[kept], first, last)


class _SentenceIndex:
    """Find short pieces that start and end at sentence boundaries."""

    def __init__(self, pieces: list[tuple[int, ...]]) -> None:
        # Only the hashes are compared, so they have 64 bits.
        hashes = [self._hashes(np.array([piece], np.uint32))[0] for piece in pieces]
        self._table = _HashTable(np.array(hashes, np.uint64))
        self._lengths = sorted({len(piece) for piece in pieces})

    def find(self, words: np.ndarray, sentence_of: np.ndarray) -> Iterator[_Matches]:
        bounds = np.append(np.flatnonzero(np.diff(sentence_of, prepend=-1)), len(words))
        for length in self._lengths:
            starts = bounds[np.isin(bounds + length, bounds)]
            hashes = self._hashes(words[starts[:, None] + np.arange(length)])
            for positions, pieces in self._table.find(hashes):
                yield _Matches(pieces, starts[positions], starts[positions] + length - 1)

    @staticmethod
    def _hashes(rows: np.ndarray) -> np.ndarray:
        return hash_ngrams(rows.T).astype(np.uint64) << 32 | hash_ngrams(~rows.T)


class _HashTable:
    """A multiset of hashes with vectorised lookup."""

    def __init__(self, hashes: np.ndarray) -> None:
        self._order = np.argsort(hashes)
        self._sorted = hashes[self._order]
        # Most lookups miss, and this bitmap detects a miss ten times faster than a binary search.
        self._bitmap = np.zeros(1 << FILTER_BITS, bool)
        self._bitmap[hashes % (1 << FILTER_BITS)] = True

    def find(self, hashes: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield batches of (index in `hashes`, index in the table) for all equal pairs."""
        positions = np.flatnonzero(self._bitmap[hashes % (1 << FILTER_BITS)])
        firsts = self._sorted.searchsorted(hashes[positions])
        counts = self._sorted.searchsorted(hashes[positions], "right") - firsts
        batches = np.cumsum(counts) // CHUNK_CANDIDATES
        for chunk in np.split(np.arange(len(positions)), np.flatnonzero(np.diff(batches)) + 1):
            owners, offsets = _ranges(counts[chunk])
            yield positions[chunk][owners], self._order[firsts[chunk][owners] + offsets]


def _token_hashes(tokenizer: Tokenizer) -> np.ndarray:
    """Return an additive hash of each token's letters and digits.

    A word's hash is the sum over its tokens, so it does not depend on the tokenisation. Punctuation
    hashes to zero.
    """
    prefix = getattr(tokenizer.backend.model, "continuing_subword_prefix", None) or ""
    singles = [[id_] for id_ in range(tokenizer.size)]
    numbers: dict[str, int] = {}
    values = []
    for id_, text in enumerate(tokenizer.backend.decode_batch(singles, skip_special_tokens=False)):
        letters = unicodedata.normalize("NFKC", text.removeprefix(prefix)).casefold()
        # Byte BPE cuts rare characters into bytes, which decode to U+FFFD.
        units = [f"<{id_}>"] if "\ufffd" in letters else list(filter(str.isalnum, letters))
        for unit in set(units) - numbers.keys():
            numbers[unit] = pow(zlib.crc32(unit.encode()), 3, 2**32 - 5)
        values.append(sum(numbers[unit] for unit in units) % 2**32)
    return np.array(values, np.uint32)


def _words(values: np.ndarray, flags: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each word's hash and the position of its first token, skipping punctuation."""
    positions = np.flatnonzero(flags & WORD_START)
    words = np.add.reduceat(values, positions, dtype=np.uint32)
    return words[words > 0], positions[words > 0]


def _pieces(words: list[int]) -> list[tuple[int, ...]]:
    """Cover the words with windows of at most PIECE_WORDS that overlap by half."""
    last = max(len(words) - PIECE_WORDS, 0)
    starts = [*range(0, last, PIECE_WORDS // 2), last] if words else []
    return [tuple(words[start : start + PIECE_WORDS]) for start in starts]


def _ngram_hashes(words: np.ndarray, length: int) -> np.ndarray:
    """Return the hash of each n-gram of `length` words."""
    count = max(len(words) - length + 1, 0)
    return hash_ngrams(words[offset : offset + count] for offset in range(length))


def _ranges(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each index repeated `counts[index]` times, and a counter within each repeat."""
    owners = np.repeat(np.arange(len(counts)), counts)
    return owners, np.arange(len(owners)) - (np.cumsum(counts) - counts)[owners]


def _merged(spans: np.ndarray) -> np.ndarray:
    """Sort the spans and merge those that overlap."""
    if not len(spans):
        return spans
    starts, ends = spans[np.argsort(spans[:, 0])].T
    ends = np.maximum.accumulate(ends)
    is_last = np.append(starts[1:] >= ends[:-1], True)
    return np.stack([starts[np.roll(is_last, 1)], ends[is_last]], axis=1)
