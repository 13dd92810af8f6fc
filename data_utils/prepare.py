"""From a corpus's paths to its token store or its own tokenizer, each built once and then found in the cache."""

import logging
from collections.abc import Sequence
from contextlib import closing, suppress
from pathlib import Path

from data_utils.readers.corpus_files import CorpusFiles
from data_utils.readers.reading import ReadSettings
from data_utils.store import FORMAT_VERSION, Store, StoreWriter, is_store
from data_utils.support.errors import UserError
from data_utils.support.files import Damaged, build_once, cache_root, locked, remove_whole
from data_utils.support.pool import usable_cores
from data_utils.tokenizing.tokenizer import Tokenizer
from data_utils.tokenizing.wordpiece import train_wordpiece
from data_utils.tokenizing.workers import encode_paragraphs

log = logging.getLogger(__name__)

TOKENIZER_SAMPLE_CHARS = 200_000_000
MANY_UNKNOWN_TOKENS = 0.05


def prepare(
    paths: Sequence[str],
    tokenizer: Tokenizer,
    reading: ReadSettings,
    cache_dir: str | Path | None = None,
    workers: int | None = None,
) -> tuple[Store, bool]:
    """The store of some files, folders and globs, and whether it was built now. A store's folder is opened as is."""
    if store := _given_store(paths):
        if store.tokenizer_key != tokenizer.key:
            raise UserError(
                f"the store {store.path} was prepared with another tokenizer. Set tokenizer to "
                f"{store.tokenizer.path}, or prepare the text again with this one."
            )
        return store, False

    corpus, cache = CorpusFiles(paths, reading), cache_root(cache_dir)
    target = cache / "stores" / corpus.key(cache, tokenizer.key, FORMAT_VERSION)

    def build(folder: Path) -> None:
        log.info("Preparing %s", _named(paths))
        writer = StoreWriter(folder, tokenizer)
        cores = usable_cores() if workers is None else workers
        encoded = encode_paragraphs(corpus.paragraphs("Tokenising"), tokenizer, reading.presplit_sentences, cores)
        with closing(encoded):
            writer.write(encoded)
        corpus.check_unchanged()
        writer.finish(list(corpus.sources.values()), corpus.skipped_records)

    if target.exists():
        with suppress(Damaged):
            return Store(target), False
        _remove_if_damaged(target)
    built = build_once(target, build)
    store = Store(target)
    if built and (unknown := store.manifest.unknown_tokens / len(store.tokens)) > MANY_UNKNOWN_TOKENS:
        log.warning(
            "%.0f%% of the tokens of %s are unknown to the tokenizer; another may suit", 100 * unknown, _named(paths)
        )
    return store, built


def train_tokenizer(
    paths: Sequence[str], reading: ReadSettings, vocab_size: int, cache_dir: str | Path | None = None
) -> Tokenizer:
    """An uncased WordPiece tokenizer of at most `vocab_size` tokens. A store has no text, and gives its own."""
    if store := _given_store(paths):
        return store.tokenizer
    corpus, cache = CorpusFiles(paths, reading), cache_root(cache_dir)
    target = cache / "tokenizers" / corpus.key(cache, vocab_size)

    def build(folder: Path) -> None:
        log.info("Training a tokenizer on %s", _named(paths))
        paragraphs = corpus.paragraphs("Counting words", TOKENIZER_SAMPLE_CHARS)
        train_wordpiece((text for _, text in paragraphs), vocab_size, folder)
        corpus.check_unchanged()

    build_once(target, build)
    return Tokenizer(target)


def _given_store(paths: Sequence[str]) -> Store | None:
    stores = list(filter(is_store, paths))
    if stores and len(paths) > 1:
        raise UserError(f"{stores[0]} is a prepared store, and cannot be joined to other paths. Give it by itself.")
    return Store(stores[0]) if stores else None


def _remove_if_damaged(target: Path) -> None:
    with locked(target):  # and look again, since another process may have mended it by now
        try:
            Store(target)
        except Damaged as damage:
            log.warning("%s It is in the cache, so it is rebuilt now.", damage)
            with suppress(FileNotFoundError):
                remove_whole(target)


def _named(paths: Sequence[str]) -> str:
    return f"{paths[0]} and {len(paths) - 1:,} more" if len(paths) > 1 else str(paths[0])
