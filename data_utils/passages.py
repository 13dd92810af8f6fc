"""Filter a store: remove text that will be used for evaluation, or that was already trained on."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from data_utils.building.assembly import write_store
from data_utils.building.corpus_files import READERS_VERSION
from data_utils.building.parts import Batch, write_tokens
from data_utils.occurrences import Occurrences, find_occurrences
from data_utils.prepare import cached_store
from data_utils.store import FORMAT_VERSION, PARTS, Store
from data_utils.support.errors import UserError
from data_utils.support.files import build_once, cache_root, digest

log = logging.getLogger(__name__)

CHUNK_TOKENS = 1 << 18


def scored_passages(
    store: Store, texts: Iterable[str], cache_dir: str | Path | None = None
) -> np.ndarray:
    """Return the token ranges, (n, 2), of the sentences that hold one of `texts` or a near copy."""
    passages = _occurrences(store, sorted(set(texts)), cache_dir).passages
    if np.diff(passages).sum() == store.manifest.tokens:
        raise UserError(
            f"all the text of {store.manifest.sources[0].first_file} occurs in the rows that are "
            "to be scored, so none is left to train on. Give other text, such as the task's "
            "training file."
        )
    return passages


def known_documents(store: Store, others: Iterable[Store]) -> np.ndarray:
    """Return the token ranges, (n, 2), of the documents that `others` have too, unless all are."""
    is_known = np.zeros(len(store.hashes), bool)
    for other in others:
        is_known |= np.isin(store.hashes, other.hashes)
    bounds = np.column_stack([store.starts, store.starts + np.diff(store.offsets)])
    bounds = bounds[is_known & ~is_known.all()]
    return bounds[bounds[:, 0].argsort()]


def without_ranges(store: Store, ranges: np.ndarray, cache_dir: str | Path | None = None) -> Store:
    """Return a cached copy of the store without these sorted (start, end) token ranges.

    What is left of a document stays one document. With no ranges, the result is `store` itself.
    """
    if not len(ranges):
        return store
    manifest = store.manifest
    key = digest([FORMAT_VERSION, digest([store.key, ranges.tolist()])])

    def build(folder: Path) -> None:
        (folder / PARTS).mkdir()
        write_tokens(folder / PARTS / key, _remainder(store, ranges), manifest.vocab_size, [])
        write_store(
            folder,
            [key],
            store.tokenizer,
            warnings=manifest.warnings,
            sources=manifest.sources,
            skipped_records=manifest.skipped_records,
        )

    target = cache_root(cache_dir) / "stores" / key
    if not cached_store(target):
        build_once(target, build)
    return Store(target)


def found_in(store: Store, texts: Sequence[str], cache_dir: str | Path | None = None) -> set[int]:
    """Return the indices of the texts that occur in the store, exactly or nearly."""
    distinct = sorted(set(texts))
    found = {distinct[number] for number in _occurrences(store, distinct, cache_dir).texts}
    return {number for number, text in enumerate(texts) if text in found}


def _occurrences(store: Store, texts: list[str], cache_dir: str | Path | None) -> Occurrences:
    if not texts:
        return Occurrences(np.empty((0, 2), np.int64), [])

    def search(folder: Path) -> None:
        log.info("Looking for %s scored texts in the corpus", f"{len(texts):,}")
        found = find_occurrences(store, texts)
        np.savez(folder / "found.npz", passages=found.passages, texts=found.texts)

    target = cache_root(cache_dir) / "passages" / digest([READERS_VERSION, store.key, texts])
    build_once(target, search)
    with np.load(target / "found.npz") as found:
        return Occurrences(found["passages"], found["texts"].tolist())


def _remainder(store: Store, passages: np.ndarray) -> Iterator[Batch]:
    """Yield the tokens outside the passages. A fully removed document becomes an empty one."""
    edges = passages.ravel()
    starts = store.bounds_in_file_order()[:-1]
    for start in range(0, len(store.tokens), CHUNK_TOKENS):
        stop = min(start + CHUNK_TOKENS, len(store.tokens))
        # A token lies outside the passages if an even number of their edges come before it.
        kept = np.flatnonzero(edges.searchsorted(np.arange(start, stop), "right") % 2 == 0)
        openings = starts[starts.searchsorted(start) : starts.searchsorted(stop)] - start
        ids, flags = (np.asarray(array[start:stop])[kept] for array in (store.tokens, store.flags))
        yield ids, flags, kept.searchsorted(openings)
