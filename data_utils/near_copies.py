"""Find duplicates and near duplicates among a task's rows or a store's documents.

Two texts are near duplicates if their sets of shingles (n-grams of words or tokens) have a high
Jaccard similarity. The fraction of equal bytes in two MinHash signatures estimates that similarity.
Locality-sensitive hashing keeps the cost linear: only texts whose signatures match in an entire
band are compared.

This uses NumPy directly, because MinHash libraries need a Python string for each shingle.
"""

import re
import unicodedata
import zlib
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from data_utils.readers.cells import UNSPACED

SIGNATURE_BYTES = 64
BANDS = 16  # Four bytes each. A pair with similarity 0.7 is compared 99% of the time.
ROW_SHINGLE = 3  # Words.
MAX_ROW_SHINGLE = 24
ROW_SIMILARITY = 0.8  # Rows of 29 or more words still match if one word in the middle differs.
DOCUMENT_SHINGLE = 5  # Tokens.
DOCUMENT_SIMILARITY = 0.6  # About one token in twenty may differ.
CHUNK_ROWS = 1 << 12
CHUNK_TOKENS = 1 << 16  # Small enough for the hashes to stay in the CPU cache.

# Each multiplier is a permutation of the 32-bit integers. Stored signatures depend on them.
MULTIPLIERS = np.array(
    [pow(0x9E3779B1, 2 * place + 1, 2**32) for place in range(SIGNATURE_BYTES)], np.uint32
)
WORD = re.compile(f"[{UNSPACED}]|(?:[^\\W{UNSPACED}]|[\u0300-\u036f\u0900-\u0dff])+")


def copies_among(texts: Sequence[str], among: Sequence[str]) -> list[bool]:
    """Return, for each of `texts`, whether `among` has a duplicate or near duplicate of it.

    Case, punctuation and spacing are ignored.
    """
    ours, theirs = list(map(_words, texts)), list(dict.fromkeys(map(_words, among)))
    known = set(theirs)
    found = [words in known for words in ours]
    for row, other in _pair_set(similar_pairs(_row_signatures(ours), _row_signatures(theirs))):
        found[row] = found[row] or _is_near_copy(ours[row], theirs[other])
    return found


def copy_groups(texts: Sequence[str]) -> list[int]:
    """Return, for each text, the lowest index in its cluster of duplicates and near duplicates."""
    rows = list(map(_words, texts))
    first = {words: row for row, words in reversed(list(enumerate(rows)))}
    signatures = _row_signatures(rows)
    pairs = [(row, first[words]) for row, words in enumerate(rows)]
    candidates = _pair_set(similar_pairs(signatures))
    pairs += [(row, other) for row, other in candidates if _is_near_copy(rows[row], rows[other])]
    return _merge_groups(np.arange(len(rows)), np.array(pairs, np.int64).reshape(-1, 2)).tolist()


def signatures_of(ids: np.ndarray, starts: np.ndarray, shingle: int) -> np.ndarray:
    """Return the signatures, (texts, SIGNATURE_BYTES), of the texts that begin at `starts`.

    No text may be empty. A text shorter than `shingle` counts as a single shingle.
    """
    return _to_bytes(_min_hashes(ids, starts, shingle))


def document_signatures(tokens: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    """Return the signature of the tokens between each two `bounds`, using constant memory.

    An empty document gets zeros.
    """
    signatures = np.zeros((len(bounds) - 1, SIGNATURE_BYTES), np.uint8)
    first = 0
    while first < len(signatures):
        start = bounds[first]
        stop = max(int(bounds.searchsorted(start + CHUNK_TOKENS, "right")) - 1, first + 1)
        end = bounds[stop]
        if end - start > CHUNK_TOKENS:
            signatures[first] = _long_signature(tokens[start:end])
        elif end > start:
            nonempty = first + np.flatnonzero(np.diff(bounds[first : stop + 1]))
            ids = np.asarray(tokens[start:end])
            signatures[nonempty] = signatures_of(ids, bounds[nonempty] - start, DOCUMENT_SHINGLE)
        first = stop
    return signatures


def hash_ngrams(columns: Iterable[np.ndarray]) -> np.ndarray:
    """Return a 32-bit hash of each n-gram. `columns` has an array for each position in it."""
    hashes = np.zeros(1, np.uint32)
    for column in columns:
        hashes = hashes + column + np.uint32(1)
        hashes *= np.uint32(0x85EBCA6B)
        hashes ^= hashes >> 15
    return hashes


def similar_pairs(ours: np.ndarray, theirs: np.ndarray | None = None) -> Iterator[np.ndarray]:
    """Yield, for each band, the (n, 2) index pairs of similar signatures in `ours` and `theirs`.

    A text is compared with only one other per band, so a million duplicates take linear time.
    Without `theirs`, it is compared with the previous text in `ours` that matches in the band.
    """
    others = ours if theirs is None else theirs
    for band in range(BANDS if len(ours) and len(others) else 0):
        keys = np.ascontiguousarray(others.view("<u4")[:, band])
        order = np.argsort(keys, kind="stable")
        if theirs is None:
            rows, partners = order[1:], order[:-1]
        else:
            rows = np.arange(len(ours))
            places = keys[order].searchsorted(ours.view("<u4")[:, band])
            partners = order[np.minimum(places, len(order) - 1)]
        pairs = np.stack([rows, partners], axis=1)[ours.view("<u4")[rows, band] == keys[partners]]
        similarities = [
            (ours[chunk[:, 0]] == others[chunk[:, 1]]).mean(axis=1)
            for chunk in np.split(pairs, range(CHUNK_ROWS, len(pairs), CHUNK_ROWS))
        ]
        yield pairs[np.concatenate(similarities) >= DOCUMENT_SIMILARITY]


def document_groups(signatures: np.ndarray) -> np.ndarray:
    """Return, for each signature, the lowest index in its connected component of similar ones."""
    groups = np.arange(len(signatures))
    for pairs in similar_pairs(signatures):
        groups = _merge_groups(groups, pairs)
    return groups


def _min_hashes(ids: np.ndarray, starts: np.ndarray, shingle: int) -> np.ndarray:
    """Return the minimum shingle hash for each text and each multiplier."""
    lengths = np.diff(starts, append=len(ids))
    padded = np.append(ids, np.zeros(shingle, ids.dtype))
    hashes = hash_ngrams(padded[offset : offset + len(ids)] for offset in range(shingle))
    # A shingle that would run over its text's end is replaced by the text's first.
    firsts = hash_ngrams(ids[starts + np.minimum(offset, lengths - 1)] for offset in range(shingle))
    for back in range(1, shingle):
        hashes[starts + np.maximum(lengths - back, 0)] = firsts
    minima = [np.minimum.reduceat(hashes * multiplier, starts) for multiplier in MULTIPLIERS]
    return np.stack(minima, axis=1)


def _long_signature(tokens: np.ndarray) -> np.ndarray:
    minima = np.full(SIGNATURE_BYTES, 2**32 - 1, np.uint32)
    overlap = DOCUMENT_SHINGLE - 1
    for start in range(0, len(tokens) - overlap, CHUNK_TOKENS):
        ids = np.asarray(tokens[start : start + CHUNK_TOKENS + overlap])
        minima = np.minimum(minima, _min_hashes(ids, np.array([0]), DOCUMENT_SHINGLE)[0])
    return _to_bytes(minima)


def _to_bytes(minima: np.ndarray) -> np.ndarray:
    """Mix each minimum into one byte. Its own high bits are mostly zero."""
    return (minima * np.uint32(0x2545F491) >> 24).astype(np.uint8)


def _merge_groups(groups: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    """Merge the groups of each pair (union-find). `groups` maps a text to its group's first."""
    while True:
        firsts = groups[pairs]
        apart = firsts[:, 0] != firsts[:, 1]
        if not apart.any():
            return groups
        pairs = pairs[apart]
        np.minimum.at(groups, firsts.max(axis=1), firsts.min(axis=1))
        while (groups[groups] != groups).any():
            groups = groups[groups]


def _words(text: str) -> str:
    """Return the normalised words, joined by spaces. A text of only punctuation is kept."""
    folded = unicodedata.normalize("NFKC", text).casefold()
    return " ".join(WORD.findall(folded) or folded.split())


def _row_signatures(rows: Sequence[str]) -> np.ndarray:
    signatures = [np.empty((0, SIGNATURE_BYTES), np.uint8)]
    for start in range(0, len(rows), CHUNK_ROWS):
        chunk = rows[start : start + CHUNK_ROWS]
        split = [row.encode(errors="replace").split(b" ") for row in chunk]
        ids = np.array([zlib.crc32(word) for words in split for word in words], np.uint32)
        starts = np.cumsum([0, *map(len, split[:-1])])
        signatures.append(signatures_of(ids, starts, ROW_SHINGLE))
    return np.concatenate(signatures)


def _pair_set(bands: Iterator[np.ndarray]) -> set[tuple[int, int]]:
    return {(row, other) for pairs in bands for row, other in pairs.tolist()}


def _is_near_copy(text: str, other: str) -> bool:
    """Compute the exact Jaccard similarity, since MinHash is too coarse for short rows."""
    words, size = text.split(" "), ROW_SHINGLE
    ours = _shingles(words, size)
    # Long rows with few different words, such as logs, all have the same short shingles.
    while 2 * len(ours) < len(words) - size and size < MAX_ROW_SHINGLE:
        size *= 2
        ours = _shingles(words, size)
    theirs = _shingles(other.split(" "), size)
    return len(ours & theirs) >= ROW_SIMILARITY * len(ours | theirs)


def _shingles(words: Sequence[str], size: int) -> set[tuple[str, ...]]:
    starts = range(max(len(words) - size, 0) + 1)
    return {tuple(words[start : start + size]) for start in starts}
