"""Build a corpus's token store or train a tokenizer on it. Both results are cached."""

import logging
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from data_utils.building.assembly import assemble
from data_utils.building.corpus_files import CorpusFiles
from data_utils.building.hashing import check_unchanged
from data_utils.building.parts import PartCache
from data_utils.building.workers import make_parts
from data_utils.readers.paths import find_files
from data_utils.readers.reading import ReadSettings
from data_utils.store import FORMAT_VERSION, MANIFEST, Store, is_store
from data_utils.support.errors import UserError
from data_utils.support.files import (
    Damaged,
    build_once,
    cache_root,
    locked,
    read_versioned,
    remove_atomically,
)
from data_utils.support.ranks import world_size
from data_utils.tokenizing.tokenizer import Tokenizer
from data_utils.tokenizing.wordpiece import train_wordpiece

log = logging.getLogger(__name__)

TOKENIZER_SAMPLE_CHARS = 200_000_000
WARN_UNKNOWN_FRACTION = 0.05
MAX_UNKNOWN_FRACTION = 1 / 3  # Above this, a model mostly learns to predict [UNK].
STORE_FILE = re.compile(
    r"store\.json|tokenizer/tokenizer(_config)?\.json|parts/[0-9a-f]{32}"
    r"|(parts|hashes|starts|offsets|token_counts|document_frequency|signatures|groups)\.bin"
)


def check_paths(paths: Sequence[str]) -> None:
    """Raise UserError if the paths match no corpus. No text is read."""
    if not given_store(paths):
        find_files(paths)


def prepare(
    paths: Sequence[str],
    tokenizer: Tokenizer,
    reading: ReadSettings,
    cache_dir: str | Path | None = None,
    workers: int | None = None,
) -> tuple[Store, bool]:
    """Return the store for these files, folders and globs, and whether this call built it.

    A path to an existing store is opened as it is. Concurrent processes share the work.
    """
    store, built = given_store(paths), False
    if not store:
        store, built = _find_or_build(paths, tokenizer, reading, cache_dir, workers)
    elif store.tokenizer_key != tokenizer.key:
        raise UserError(
            f"the store {store.path} was prepared with another tokenizer. Set tokenizer to "
            f"{store.tokenizer.path}, or prepare the text again with this one."
        )
    unknown = store.manifest.unknown_tokens / store.manifest.tokens
    problem = (
        f"{unknown:.0%} of the tokens of {_describe_paths(paths)} are unknown to the tokenizer."
    )
    if unknown > MAX_UNKNOWN_FRACTION:
        raise UserError(
            f"{problem} Set transfer_vocabulary to train one on this text, or start from a model "
            "that knows its script, such as FacebookAI/xlm-roberta-base."
        )
    if unknown > WARN_UNKNOWN_FRACTION:
        log.warning("%s Another may suit it better.", problem)
    for warning in store.manifest.warnings:
        log.warning("%s", warning)
    return store, built


def find_store(key_prefix: str, cache_dir: str | Path | None = None) -> Store | None:
    """Return an intact cached store, of any format version, whose `key` has this prefix."""
    for manifest in sorted(cache_root(cache_dir).glob(f"stores/[!.]*/{MANIFEST}")):
        # Skip stores that are damaged or were written by a later release.
        with suppress(UserError):
            if read_versioned(manifest, FORMAT_VERSION).get("key", "").startswith(key_prefix):
                return Store(manifest.parent).checked()
    return None


def train_tokenizer(
    paths: Sequence[str],
    reading: ReadSettings,
    vocab_size: int,
    cache_dir: str | Path | None = None,
) -> Tokenizer:
    """Train an uncased WordPiece tokenizer of at most `vocab_size` tokens.

    If `paths` names a store, return that store's tokenizer.
    """
    store = given_store(paths)
    if store:
        return store.tokenizer
    corpus = CorpusFiles(paths, reading, cache_dir)
    target = corpus.cache / "tokenizers" / corpus.key(vocab_size)

    def build(folder: Path) -> None:
        log.info("Training a tokenizer on %s", _describe_paths(paths))
        text = partial(corpus.paragraphs, "Counting words", TOKENIZER_SAMPLE_CHARS)
        train_wordpiece(text, vocab_size, folder)
        check_unchanged(corpus.files)

    build_once(target, build)
    return Tokenizer(target)


def given_store(paths: Sequence[str]) -> Store | None:
    """Return the store that the paths name, or None if they name text files."""
    stores = list(filter(is_store, paths))
    if stores and len(paths) > 1:
        raise UserError(
            f"{stores[0]} is a prepared store, and cannot be combined with other paths. Give it by "
            "itself."
        )
    return Store(stores[0]).checked() if stores else None


def _find_or_build(
    paths: Sequence[str],
    tokenizer: Tokenizer,
    reading: ReadSettings,
    cache_dir: str | Path | None,
    workers: int | None,
) -> tuple[Store, bool]:
    corpus = CorpusFiles(paths, reading, cache_dir)
    target = corpus.cache / "stores" / corpus.key(tokenizer.key, FORMAT_VERSION)
    found = cached_store(target)
    if found:
        return found, False
    log.info("Preparing %s", _describe_paths(paths))
    group_keys = make_parts(corpus, tokenizer, workers)
    check_unchanged(corpus.files)
    parts = PartCache(corpus.cache)
    built = build_once(
        target, lambda folder: assemble(folder, group_keys, parts, tokenizer, reading)
    )
    parts.drop_loose(key for _, keys in group_keys for key in keys)
    # All ranks of a job share the build, whichever of them finishes it.
    return Store(target), built or world_size() > 1


def cached_store(target: Path) -> Store | None:
    """Open a cached store, if there is one. A damaged store is removed, to be rebuilt."""
    if not target.exists():
        return None
    with suppress(Damaged):
        return Store(target).checked()
    with locked(target):
        try:
            return Store(target).checked()  # Another process may have rebuilt it by now.
        except Damaged as damage:
            cause = str(damage)
        # Windows cannot delete a mapped file, and the exception held the maps until here.
        for file in target.rglob("*"):
            if not file.is_dir() and not STORE_FILE.fullmatch(file.relative_to(target).as_posix()):
                raise UserError(f"{cause} To have it rebuilt, move your own {file} out of it.")
        log.warning("%s It is in the cache, so it is rebuilt now.", cause)
        with suppress(FileNotFoundError):
            remove_atomically(target)
    return None


def _describe_paths(paths: Sequence[str]) -> str:
    return f"{paths[0]} and {len(paths) - 1:,} more" if len(paths) > 1 else str(paths[0])
