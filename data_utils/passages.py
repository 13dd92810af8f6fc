"""Stores with some text left out: that which a model will be scored on, or has read already."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from data_utils.building.assembly import write_store
from data_utils.building.corpus_files import READERS_VERSION
from data_utils.building.hashing import digest
from data_utils.building.parts import Batch, write_tokens
from data_utils.occurrences import Occurrences, find_occurrences
from data_utils.prepare import cached_store
from data_utils.store import FORMAT_VERSION, PARTS, Store
from data_utils.support.errors import UserError
from data_utils.support.files import build_once, cache_root

log = logging.getLogger(__name__)

TOKENS_AT_ONCE = 1 << 18


def without_passages(
    store: Store, texts: Iterable[str], cache_dir: str | Path | None = None
) -> tuple[Store, int]:
    """The store without the passages that hold one of `texts` or a near copy, and their number.

    A passage is a run of whole sentences. What is left of a document stays one document. The
    result is cached by content; if nothing is found, it is `store` itself.
    """
    distinct = sorted(set(texts))
    passages = _occurrences(store, distinct, cache_dir).passages
    if not len(passages):
        return store, 0
    facts = store.manifest
    if np.diff(passages).sum() == facts.tokens:
        raise UserError(
            f"all the text of {facts.sources[0].first_file} stands in the rows that are to be "
            "scored, so none is left to train on. Give other text, such as the task's training "
            "file."
        )
    return _store_without(store, passages, _key(store, distinct), cache_dir), len(passages)


def without_documents(
    store: Store, others: Iterable[Store], cache_dir: str | Path | None = None
) -> Store:
    """The store without the documents that `others` hold; or itself, if they hold none or all."""
    is_known = np.zeros(len(store.hashes), bool)
    for other in others:
        firsts, stops = (
            other.hashes.searchsorted(store.hashes, side) for side in ("left", "right")
        )
        is_known |= firsts < stops
    if is_known.all() or not is_known.any():
        return store
    bounds = np.column_stack([store.starts, store.starts + np.diff(store.offsets)])[is_known]
    passages = bounds[bounds[:, 0].argsort()]
    return _store_without(store, passages, digest([store.key, passages.tolist()]), cache_dir)


def _store_without(
    store: Store, passages: np.ndarray, content_key: str, cache_dir: str | Path | None
) -> Store:
    """`passages` holds the first and the end of each run of tokens to leave out, in order."""
    facts = store.manifest
    key = digest([FORMAT_VERSION, content_key])

    def build(folder: Path) -> None:
        (folder / PARTS).mkdir()
        write_tokens(folder / PARTS / key, _remainder(store, passages), facts.vocab_size, [])
        write_store(
            folder,
            [key],
            store.tokenizer,
            warnings=facts.warnings,
            sources=facts.sources,
            skipped_records=facts.skipped_records,
        )

    target = cache_root(cache_dir) / "stores" / key
    if not cached_store(target):
        build_once(target, build)
    return Store(target)


def found_in(store: Store, texts: Sequence[str], cache_dir: str | Path | None = None) -> set[int]:
    """The indices of the texts that the store holds, whole or nearly so."""
    distinct = sorted(set(texts))
    found = {distinct[number] for number in _occurrences(store, distinct, cache_dir).texts}
    return {number for number, text in enumerate(texts) if text in found}


def _key(store: Store, texts: list[str]) -> str:
    return digest([READERS_VERSION, store.key, texts])


def _occurrences(store: Store, texts: list[str], cache_dir: str | Path | None) -> Occurrences:
    if not texts:
        return Occurrences(np.empty((0, 2), np.int64), [])

    def search(folder: Path) -> None:
        log.info("Looking for %s scored texts in the corpus", f"{len(texts):,}")
        found = find_occurrences(store, texts)
        np.savez(folder / "found.npz", passages=found.passages, texts=found.texts)

    target = cache_root(cache_dir) / "passages" / _key(store, texts)
    build_once(target, search)
    with np.load(target / "found.npz") as found:
        return Occurrences(found["passages"], found["texts"].tolist())


def _remainder(store: Store, passages: np.ndarray) -> Iterator[Batch]:
    """The store's tokens outside the passages. A document of which none is left opens empty."""
    edges = passages.ravel()
    starts = store.bounds_in_file_order()[:-1]
    for start in range(0, len(store.tokens), TOKENS_AT_ONCE):
        stop = min(start + TOKENS_AT_ONCE, len(store.tokens))
        # A token lies outside the passages if an even number of their edges come before it.
        kept = np.flatnonzero(edges.searchsorted(np.arange(start, stop), "right") % 2 == 0)
        openings = starts[starts.searchsorted(start) : starts.searchsorted(stop)] - start
        ids, flags = (np.asarray(array[start:stop])[kept] for array in (store.tokens, store.flags))
        yield ids, flags, kept.searchsorted(openings)
