"""Finding copies and near copies, among a task's rows or a store's documents.

Two texts are near copies if they share most of their *shingles*, the runs of a few words or tokens.
The share is Jaccard's: the shingles that both have, of those that either has. A text's MinHash
*signature* agrees with another's in about that share of its places. Only texts whose signatures
agree in a whole *band* of places are compared, so the work grows with the texts, not their pairs.

It is written in NumPy since MinHash libraries take a Python string for each shingle.
"""

import re
import unicodedata
import zlib
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

SIGNATURE_BYTES = 64
BANDS = 16  # Of four bytes each. A pair that shares 0.7 of its shingles is compared 99% of times.
ROW_SHINGLE = 3  # Words.
LONGEST_ROW_SHINGLE = 24
ROW_SIMILARITY = 0.8  # A word changed in the middle of a row counts from 29 words on.
DOCUMENT_SHINGLE = 5  # Tokens.
DOCUMENT_SIMILARITY = 0.6  # About one token in twenty may differ.
ROWS_AT_ONCE = 1 << 12
TOKENS_AT_ONCE = 1 << 16  # Their hashes stay in the processor's cache.

# Each multiplier shuffles the 32-bit numbers in its own way. Stored signatures depend on them.
MULTIPLIERS = np.array(
    [pow(0x9E3779B1, 2 * place + 1, 2**32) for place in range(SIGNATURE_BYTES)], np.uint32
)
# Chinese, Japanese and Thai have no spaces, so each of their characters is taken as a word.
UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"
WORD = re.compile(f"[{UNSPACED}]|(?:[^\\W{UNSPACED}]|[\u0300-\u036f\u0900-\u0dff])+")


def copies_among(texts: Sequence[str], among: Sequence[str]) -> list[bool]:
    """For each of `texts`, whether it is a copy or a near copy of one of `among`.

    Case, punctuation and spacing do not count.
    """
    ours, theirs = list(map(_words, texts)), list(dict.fromkeys(map(_words, among)))
    known = set(theirs)
    found = [words in known for words in ours]
    for row, other in _listed(similar_pairs(_row_signatures(ours), _row_signatures(theirs))):
        found[row] = found[row] or _are_near(ours[row], theirs[other])
    return found


def copy_groups(texts: Sequence[str]) -> list[int]:
    """For each text, the index of the first that is its copy, its near copy, or one of theirs."""
    rows = list(map(_words, texts))
    first = {words: row for row, words in reversed(list(enumerate(rows)))}
    signatures = _row_signatures(rows)
    pairs = [(row, first[words]) for row, words in enumerate(rows)]
    candidates = _listed(similar_pairs(signatures))
    pairs += [(row, other) for row, other in candidates if _are_near(rows[row], rows[other])]
    return _first_of_groups(np.arange(len(rows)), np.array(pairs, np.int64).reshape(-1, 2)).tolist()


def signatures_of(ids: np.ndarray, starts: np.ndarray, shingle: int) -> np.ndarray:
    """The signatures, (texts, SIGNATURE_BYTES), of the texts that begin at `starts` in `ids`.

    No text may be empty. One that is shorter than `shingle` is its own one shingle.
    """
    return _to_bytes(_least_hashes(ids, starts, shingle))


def document_signatures(tokens: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    """The signature of the tokens between each two neighbouring `bounds`, in level memory.

    An empty document gets zeros.
    """
    signatures = np.zeros((len(bounds) - 1, SIGNATURE_BYTES), np.uint8)
    first = 0
    while first < len(signatures):
        start = bounds[first]
        stop = max(int(bounds.searchsorted(start + TOKENS_AT_ONCE, "right")) - 1, first + 1)
        end = bounds[stop]
        if end - start > TOKENS_AT_ONCE:
            signatures[first] = _long_signature(tokens[start:end])
        elif end > start:
            filled = first + np.flatnonzero(np.diff(bounds[first : stop + 1]))
            ids = np.asarray(tokens[start:end])
            signatures[filled] = signatures_of(ids, bounds[filled] - start, DOCUMENT_SHINGLE)
        first = stop
    return signatures


def hash_runs(columns: Iterable[np.ndarray]) -> np.ndarray:
    """A 32-bit hash of each run of numbers, given all their first numbers, then the second ones."""
    hashes = np.zeros(1, np.uint32)
    for column in columns:
        hashes = hashes + column + np.uint32(1)
        hashes *= np.uint32(0x85EBCA6B)
        hashes ^= hashes >> 15
    return hashes


def similar_pairs(ours: np.ndarray, theirs: np.ndarray | None = None) -> Iterator[np.ndarray]:
    """For each band, pairs (n, 2) of an index in `ours` and one in `theirs` that are alike.

    A text is compared with one other for each band, which keeps a million copies of one text
    linear. With no `theirs`, that is the one before it of those that agree in the band.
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
        shares = [
            (ours[some[:, 0]] == others[some[:, 1]]).mean(axis=1)
            for some in np.split(pairs, range(ROWS_AT_ONCE, len(pairs), ROWS_AT_ONCE))
        ]
        yield pairs[np.concatenate(shares) >= DOCUMENT_SIMILARITY]


def document_groups(signatures: np.ndarray) -> np.ndarray:
    """For each signature, the lowest index among those that are alike, directly or by a chain."""
    groups = np.arange(len(signatures))
    for pairs in similar_pairs(signatures):
        groups = _first_of_groups(groups, pairs)
    return groups


def _least_hashes(ids: np.ndarray, starts: np.ndarray, shingle: int) -> np.ndarray:
    """For each text and each multiplier, the least hash of the text's shingles."""
    lengths = np.diff(starts, append=len(ids))
    padded = np.append(ids, np.zeros(shingle, ids.dtype))
    hashes = hash_runs(padded[offset : offset + len(ids)] for offset in range(shingle))
    # A shingle that would run over its text's end is replaced by the text's first.
    firsts = hash_runs(ids[starts + np.minimum(offset, lengths - 1)] for offset in range(shingle))
    for back in range(1, shingle):
        hashes[starts + np.maximum(lengths - back, 0)] = firsts
    least = [np.minimum.reduceat(hashes * multiplier, starts) for multiplier in MULTIPLIERS]
    return np.stack(least, axis=1)


def _long_signature(tokens: np.ndarray) -> np.ndarray:
    least = np.full(SIGNATURE_BYTES, 2**32 - 1, np.uint32)
    overlap = DOCUMENT_SHINGLE - 1
    for start in range(0, len(tokens) - overlap, TOKENS_AT_ONCE):
        ids = np.asarray(tokens[start : start + TOKENS_AT_ONCE + overlap])
        least = np.minimum(least, _least_hashes(ids, np.array([0]), DOCUMENT_SHINGLE)[0])
    return _to_bytes(least)


def _to_bytes(least: np.ndarray) -> np.ndarray:
    """The high bits of a minimum are mostly zero, so all its bits are mixed into one byte."""
    return (least * np.uint32(0x2545F491) >> 24).astype(np.uint8)


def _first_of_groups(groups: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    """`groups`, in which each text names the first of its group, with each pair's groups joined."""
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
    """The text's words with a space between them. A text of marks alone is kept as it is."""
    folded = unicodedata.normalize("NFKC", text).casefold()
    return " ".join(WORD.findall(folded) or folded.split())


def _row_signatures(rows: Sequence[str]) -> np.ndarray:
    signatures = [np.empty((0, SIGNATURE_BYTES), np.uint8)]
    for start in range(0, len(rows), ROWS_AT_ONCE):
        some = rows[start : start + ROWS_AT_ONCE]
        split = [row.encode(errors="replace").split(b" ") for row in some]
        ids = np.array([zlib.crc32(word) for words in split for word in words], np.uint32)
        starts = np.cumsum([0, *map(len, split[:-1])])
        signatures.append(signatures_of(ids, starts, ROW_SHINGLE))
    return np.concatenate(signatures)


def _listed(bands: Iterator[np.ndarray]) -> set[tuple[int, int]]:
    return {(row, other) for pairs in bands for row, other in pairs.tolist()}


def _are_near(one: str, other: str) -> bool:
    """Signatures only estimate the share, which is too coarse for short rows, so it is counted."""
    words, size = one.split(" "), ROW_SHINGLE
    ours = _shingles(words, size)
    # Long rows with few different words, such as logs, all have the same short shingles.
    while 2 * len(ours) < len(words) - size and size < LONGEST_ROW_SHINGLE:
        size *= 2
        ours = _shingles(words, size)
    theirs = _shingles(other.split(" "), size)
    return len(ours & theirs) >= ROW_SIMILARITY * len(ours | theirs)


def _shingles(words: Sequence[str], size: int) -> set[tuple[str, ...]]:
    starts = range(max(len(words) - size, 0) + 1)
    return {tuple(words[start : start + size]) for start in starts}
