"""Finding where given texts occur in a store, whole or nearly so, in one pass over its tokens.

Words are compared, so case, punctuation and the way in which a word is cut into tokens do not
count. A text occurs where most of its shingles, its runs of three words, stand close together. It
is looked for only where one of its rarest shingles stands, so the work grows with the store alone.
"""

import unicodedata
import zlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from data_utils.near_copies import ROW_SHINGLE, ROW_SIMILARITY, hash_runs
from data_utils.store import SENTENCE_START, WORD_START, Store
from data_utils.tokenizing.tokenizer import Tokenizer

# A shorter text, such as "thank you very much", is found only where it makes up whole sentences.
FEWEST_WORDS = 6
# A longer text is looked for in pieces, since a corpus may hold just some of its paragraphs.
PIECE_WORDS = 48
TOKENS_AT_ONCE = 1 << 19
OVERLAP_TOKENS = 1 << 12  # This is more than a piece and the sentences around it.
CANDIDATES_AT_ONCE = 1 << 14
FILTER_BITS = 24


class Occurrences(NamedTuple):
    passages: np.ndarray  # (n, 2): where runs of whole sentences begin and end, in ascending order.
    texts: list[int]  # The indices of the texts of which at least half the pieces were found.


def find_occurrences(store: Store, texts: Sequence[str]) -> Occurrences:
    values = _token_values(store.tokenizer)
    encoded = store.tokenizer.encode_batch(texts)
    by_text = [_pieces(_words(values[ids], flags)[0].tolist()) for ids, flags in encoded]
    pieces = list(dict.fromkeys(piece for some in by_text for piece in some))
    pieces.sort(key=len, reverse=True)
    long = _ShingleIndex([piece for piece in pieces if len(piece) >= FEWEST_WORDS])
    short = _WholeIndex(pieces[long.size :])

    found = np.zeros(len(pieces), bool)
    passages = [np.empty((0, 2), np.int64)]
    for start in range(0, len(store.tokens), TOKENS_AT_ONCE):
        some = slice(start, start + TOKENS_AT_ONCE + OVERLAP_TOKENS)
        ids, flags = np.asarray(store.tokens[some]), np.asarray(store.flags[some])
        words, places = _words(values[ids], flags)
        sentences = np.union1d(np.flatnonzero(flags & SENTENCE_START), [0, len(ids)])
        sentence_of = sentences.searchsorted(places, "right") - 1
        matches = [(0, match) for match in long.find(words)]
        matches += [(long.size, match) for match in short.find(words, sentence_of)]
        for offset, match in matches:
            found[offset + match.pieces] = True
            spans = [sentences[sentence_of[match.first]], sentences[sentence_of[match.last] + 1]]
            passages.append(start + _merged(np.stack(spans, axis=1)))

    held = {piece for piece, is_found in zip(pieces, found, strict=True) if is_found}
    shares = [sum(piece in held for piece in some) / max(len(some), 1) for some in by_text]
    held_texts = [number for number, share in enumerate(shares) if share >= 0.5]
    return Occurrences(_merged(np.concatenate(passages)), held_texts)


class _Matches(NamedTuple):
    """For each place where a piece stands: its index, and those of its first and last word."""

    pieces: np.ndarray
    first: np.ndarray
    last: np.ndarray


class _ShingleIndex:
    """Finds pieces by their shingles, allowing for some words that are changed, added or lost."""

    def __init__(self, pieces: list[tuple[int, ...]]) -> None:
        self.size = len(pieces)
        lengths = np.array([len(piece) for piece in pieces], np.int64)
        self._shingle_counts = lengths - ROW_SHINGLE + 1
        owners, offsets = _ranges(self._shingle_counts)
        words = np.array([word for piece in pieces for word in piece], np.uint32)
        hashes = _runs(words, ROW_SHINGLE)[(np.cumsum(lengths) - lengths)[owners] + offsets]
        self._keys, distinct = np.unique(owners << 32 | hashes, return_index=True)
        owners, offsets, hashes = owners[distinct], offsets[distinct], hashes[distinct]
        counts = np.bincount(owners, minlength=self.size)
        self._needed = np.ceil(ROW_SIMILARITY * counts - 1e-9).astype(np.int64)

        # An occurrence may lack `counts - needed` shingles, so of one more than that it has one.
        _, inverse, shared_by = np.unique(hashes, return_inverse=True, return_counts=True)
        rarest_first = np.lexsort((shared_by[inverse], owners))
        anchors = rarest_first[_ranges(counts)[1] <= (counts - self._needed)[owners]]
        self._anchors = _Table(hashes[anchors])
        self._anchor_owners, self._anchor_offsets = owners[anchors], offsets[anchors]

    def find(self, words: np.ndarray) -> Iterator[_Matches]:
        hashes = _runs(words, ROW_SHINGLE)
        for places, anchors in self._anchors.find(hashes):
            starts = places - self._anchor_offsets[anchors]
            candidates = np.unique(starts * self.size + self._anchor_owners[anchors])
            yield self._verified(*np.divmod(candidates, self.size), hashes)

    def _verified(self, starts: np.ndarray, pieces: np.ndarray, hashes: np.ndarray) -> _Matches:
        """Those of the `pieces` that do stand at about these `starts`."""
        slack = self._shingle_counts[pieces] // 4
        candidates, offsets = _ranges(self._shingle_counts[pieces] + 2 * slack)
        places = np.clip((starts - slack)[candidates] + offsets, 0, len(hashes) - 1)
        keys = pieces[candidates] << 32 | hashes[places]
        entries = np.minimum(self._keys.searchsorted(keys), len(self._keys) - 1)
        hit = self._keys[entries] == keys
        candidates, places, entries = candidates[hit], places[hit], entries[hit]
        distinct = np.unique(candidates << 32 | entries) >> 32
        enough = np.bincount(distinct, minlength=len(pieces)) >= self._needed[pieces]
        kept = np.flatnonzero(enough)
        first = places[candidates.searchsorted(kept)]
        last = places[candidates.searchsorted(kept, "right") - 1] + ROW_SHINGLE - 1
        return _Matches(pieces[kept], first, last)


class _WholeIndex:
    """Finds short pieces that begin and end where sentences do."""

    def __init__(self, pieces: list[tuple[int, ...]]) -> None:
        # A short piece's hash is all that is compared, so it has 64 bits.
        hashes = [self._hashes(np.array([piece], np.uint32))[0] for piece in pieces]
        self._table = _Table(np.array(hashes, np.uint64))
        self._lengths = sorted({len(piece) for piece in pieces})

    def find(self, words: np.ndarray, sentence_of: np.ndarray) -> Iterator[_Matches]:
        bounds = np.append(np.flatnonzero(np.diff(sentence_of, prepend=-1)), len(words))
        for length in self._lengths:
            starts = bounds[np.isin(bounds + length, bounds)]
            hashes = self._hashes(words[starts[:, None] + np.arange(length)])
            for places, pieces in self._table.find(hashes):
                yield _Matches(pieces, starts[places], starts[places] + length - 1)

    @staticmethod
    def _hashes(rows: np.ndarray) -> np.ndarray:
        return hash_runs(rows.T).astype(np.uint64) << 32 | hash_runs(~rows.T)


class _Table:
    """Hashes, of which some may be equal, to look others up in."""

    def __init__(self, hashes: np.ndarray) -> None:
        self._order = np.argsort(hashes)
        self._sorted = hashes[self._order]
        # Most look-ups fail, and this tells so ten times sooner than a search.
        self._may_hold = np.zeros(1 << FILTER_BITS, bool)
        self._may_hold[hashes % (1 << FILTER_BITS)] = True

    def find(self, hashes: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """In batches, the index in `hashes` and the index in the table of every equal pair."""
        places = np.flatnonzero(self._may_hold[hashes % (1 << FILTER_BITS)])
        firsts = self._sorted.searchsorted(hashes[places])
        counts = self._sorted.searchsorted(hashes[places], "right") - firsts
        batches = np.cumsum(counts) // CANDIDATES_AT_ONCE
        for some in np.split(np.arange(len(places)), np.flatnonzero(np.diff(batches)) + 1):
            owners, offsets = _ranges(counts[some])
            yield places[some][owners], self._order[firsts[some][owners] + offsets]


def _token_values(tokenizer: Tokenizer) -> np.ndarray:
    """For each token, the sum of a number for each of its letters and digits.

    A word's sum is so the same however it is cut into tokens, and a mark's is zero.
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
    """A number for each word that is no mark, and the place of the word's first token."""
    places = np.flatnonzero(flags & WORD_START)
    words = np.add.reduceat(values, places, dtype=np.uint32)
    return words[words > 0], places[words > 0]


def _pieces(words: list[int]) -> list[tuple[int, ...]]:
    """Runs of at most PIECE_WORDS that cover the words, each of which overlaps the next by half."""
    last = max(len(words) - PIECE_WORDS, 0)
    starts = [*range(0, last, PIECE_WORDS // 2), last] if words else []
    return [tuple(words[start : start + PIECE_WORDS]) for start in starts]


def _runs(words: np.ndarray, length: int) -> np.ndarray:
    """The hash of each run of so many words."""
    count = max(len(words) - length + 1, 0)
    return hash_runs(words[offset : offset + count] for offset in range(length))


def _ranges(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each index as often as its count says, and beside it the numbers from 0 up to that count."""
    owners = np.repeat(np.arange(len(counts)), counts)
    return owners, np.arange(len(owners)) - (np.cumsum(counts) - counts)[owners]


def _merged(spans: np.ndarray) -> np.ndarray:
    """The spans in ascending order, with those that overlap joined."""
    if not len(spans):
        return spans
    starts, ends = spans[np.argsort(spans[:, 0])].T
    ends = np.maximum.accumulate(ends)
    is_last = np.append(starts[1:] >= ends[:-1], True)
    return np.stack([starts[np.roll(is_last, 1)], ends[is_last]], axis=1)
