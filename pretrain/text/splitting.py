"""Split a token store into training, validation and test sets.

A document's set depends on a hash of its text, and not on the seed or the file order. Duplicates
and near duplicates form a group, which is never divided between sets.
"""

import numpy as np

from data_utils.store import Store
from pretrain.text.documents import Corpus

FEW_DOCUMENTS = 20  # Below this, a split by document would be mostly chance.
MIN_HELD_OUT = 2  # Tasks on pairs of documents need two to be scored.
MAX_HELD_OUT_GROUP = 0.1  # As a fraction of the documents. Larger groups are trained on.
SEARCH_TOKENS = 512  # How far to search for a sentence boundary at which to split.

Parts = tuple[Corpus, Corpus, Corpus]


def split(store: Store, shares: list[float], *, near_copies: bool = True) -> Parts:
    """Return the training, validation and test parts.

    Without `near_copies`, only exact copies are kept together.
    """
    if not any(shares[1:]):
        return Corpus(store), Corpus(store, 0, 0), Corpus(store, 0, 0)
    if len(store.hashes) < FEW_DOCUMENTS:
        groups = store.groups if near_copies else np.arange(len(store.hashes))
        return _split_by_tokens(store, shares, groups)
    if near_copies:
        return _split_by_groups(store, shares)
    valid, test = store.offsets[_cuts(store.hashes, shares)].tolist()
    return Corpus(store, 0, valid), Corpus(store, valid, test), Corpus(store, test)


def _cuts(hashes: np.ndarray, shares: list[float]) -> list[int]:
    """Return the indices in sorted `hashes` at which the validation and test sets start."""
    cuts = [len(hashes)]
    for part in (2, 1):
        cut = cuts[0]
        if shares[part]:
            bound = np.uint64(min(int(sum(shares[:part]) / sum(shares) * 2**64), 2**64 - 1))
            cut = max(min(int(hashes.searchsorted(bound)), cut - MIN_HELD_OUT), 0)
            cut = int(hashes.searchsorted(hashes[cut]))  # Move to the first of its duplicates.
        cuts.insert(0, cut)
    return cuts[:2]


def _split_by_groups(store: Store, shares: list[float]) -> Parts:
    groups = store.groups
    # One representative document decides a group's set. It is chosen by the low bits of its hash,
    # which are independent of the set, so large groups are held out as often as small ones.
    order = np.lexsort((store.hashes.astype(np.uint32), groups))
    representatives = order[np.diff(groups[order], prepend=-1) > 0]
    sizes = np.bincount(groups)[groups[representatives]]
    is_large = sizes > MAX_HELD_OUT_GROUP * len(groups)
    if np.count_nonzero(~is_large) >= MIN_HELD_OUT * np.count_nonzero(shares[1:]):
        representatives = representatives[~is_large]
    representatives.sort()
    valid, test = _cuts(store.hashes[representatives], shares)
    sides = np.zeros(len(groups), np.uint8)
    sides[groups[representatives[valid:test]]] = 1
    sides[groups[representatives[test:]]] = 2
    parts = [Corpus.of(store, np.flatnonzero(sides[groups] == side)) for side in range(3)]
    return parts[0], parts[1], parts[2]


def _split_by_tokens(store: Store, shares: list[float], groups: np.ndarray) -> Parts:
    """Hold out the last tokens, from a sentence boundary on, and drop their other copies."""
    offsets, indices = store.offsets, np.arange(len(groups))
    last_of_group = np.array([np.flatnonzero(groups == group)[-1] for group in groups])
    repeats = indices[last_of_group != indices]
    distinct = Corpus(store, gaps=repeats)
    cuts = [int(offsets[-1])]
    for part in (2, 1):
        cut = cuts[0]
        if shares[part]:
            before = _part(store, 0, cut, repeats).tokens
            position = int(before - distinct.tokens * shares[part] / sum(shares))
            cut = _sentence_start_before(store, distinct.stored_position(position))
        cuts.insert(0, cut)
    valid, test, end = cuts
    gaps = repeats[offsets[last_of_group[repeats] + 1] > valid]
    return (
        _part(store, 0, valid, gaps),
        _part(store, valid, test, gaps),
        _part(store, test, end, gaps),
    )


def _part(store: Store, start: int, stop: int, gaps: np.ndarray) -> Corpus:
    within = (store.offsets[gaps] >= start) & (store.offsets[gaps] < stop)
    return Corpus(store, start, stop, gaps[within])


def _sentence_start_before(store: Store, position: int) -> int:
    index = int(store.offsets.searchsorted(position, "right")) - 1
    within = position - int(store.offsets[index])
    reach = min(SEARCH_TOKENS, position // 2)
    starts = Corpus(store).document(index).sentence_starts(within - reach, within + 1)
    return position - within + starts[-1] if starts else position
