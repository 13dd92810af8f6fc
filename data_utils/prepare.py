"""From a corpus's paths to its token store or its own tokenizer, each built once and then found in the cache."""

import logging
import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path

from data_utils.assembly import FileReports, assemble, sources_of
from data_utils.readers.builtin import PYTHON_DOCS
from data_utils.readers.corpus_files import BUILTIN_READ_AS, CorpusFiles
from data_utils.readers.documents import read_paragraphs
from data_utils.readers.doubts import Report, warnings_of, watched
from data_utils.readers.layout import guess_layout
from data_utils.readers.reading import InputFile, ReadSettings
from data_utils.store import FORMAT_VERSION, MANIFEST, Store, is_store
from data_utils.support.errors import UserError
from data_utils.support.files import (
    Damaged,
    build_once,
    cache_root,
    locked,
    read_versioned,
    remove_whole,
    write_json,
)
from data_utils.support.ranks import world_size
from data_utils.tokenizing.parts import Shelf
from data_utils.tokenizing.tokenizer import Tokenizer
from data_utils.tokenizing.wordpiece import train_wordpiece
from data_utils.tokenizing.words import MIN_DOCUMENTS
from data_utils.tokenizing.workers import make_parts

log = logging.getLogger(__name__)

TOKENIZER_SAMPLE_CHARS = 200_000_000
MANY_UNKNOWN_TOKENS = 0.05
STORE_FILE = re.compile(
    r"store\.json|tokenizer/tokenizer(_config)?\.json|parts/[0-9a-f]{32}"
    r"|(parts|hashes|starts|offsets|token_counts|document_frequency)\.bin"
)
PARAGRAPHS_CHECKED = 500  # of each file, before a version 1 store is trusted


def prepare(
    paths: Sequence[str],
    tokenizer: Tokenizer,
    reading: ReadSettings,
    cache_dir: str | Path | None = None,
    workers: int | None = None,
    resumed_keys: Collection[str] = (),
) -> tuple[Store, bool]:
    """The store of some files, folders and globs, and whether it was built now. A store's folder is opened as is.

    Processes that call this together share the work. `resumed_keys` are the beginnings of the content keys that a run
    began with: it keeps such a store of these files, even if they would be read otherwise now.
    """
    if store := _given_store(paths):
        if store.tokenizer_key != tokenizer.key:
            raise UserError(
                f"the store {store.path} was prepared with another tokenizer. Set tokenizer to "
                f"{store.tokenizer.path}, or prepare the text again with this one."
            )
        store.check()
        built = False
    else:
        corpus, cache = CorpusFiles(paths, reading), cache_root(cache_dir)
        target = cache / "stores" / corpus.key(cache, tokenizer.key, FORMAT_VERSION)
        found = _version_1(corpus, tokenizer, cache, resumed_keys, target) or _cached(target)
        if not found:
            log.info("Preparing %s", _named(paths))
        # The ranks of a job build as one, whichever of them takes the last step.
        built = not found and (
            _build(corpus, tokenizer, cache, target, workers) or world_size() > 1
        )
        store = found or Store(target)
    for warning in store.manifest.warnings:
        log.warning("%s", warning)
    if (unknown := store.manifest.unknown_tokens / store.manifest.tokens) > MANY_UNKNOWN_TOKENS:
        log.warning(
            "%.0f%% of the tokens of %s are unknown to the tokenizer; another may suit",
            100 * unknown,
            _named(paths),
        )
    return store, built


def find_store(key_prefix: str, cache_dir: str | Path | None = None) -> Store | None:
    """A whole store in the cache whose `key` begins so, of any format version. No text is read."""
    for manifest in sorted(cache_root(cache_dir).glob(f"stores/[!.]*/{MANIFEST}")):
        # A store that is damaged, or of a later release, is not the one that a run began with.
        with suppress(UserError):
            if read_versioned(manifest, FORMAT_VERSION).get("key", "").startswith(key_prefix):
                return _whole(manifest.parent)
    return None


def train_tokenizer(
    paths: Sequence[str],
    reading: ReadSettings,
    vocab_size: int,
    cache_dir: str | Path | None = None,
) -> Tokenizer:
    """An uncased WordPiece tokenizer of at most `vocab_size` tokens. A store has no text, and gives its own."""
    if store := _given_store(paths):
        return store.tokenizer
    corpus, cache = CorpusFiles(paths, reading), cache_root(cache_dir)
    target = cache / "tokenizers" / corpus.key(cache, vocab_size, MIN_DOCUMENTS)

    def build(folder: Path) -> None:
        log.info("Training a tokenizer on %s", _named(paths))
        text = partial(corpus.paragraphs, "Counting words", TOKENIZER_SAMPLE_CHARS)
        train_wordpiece(text, vocab_size, folder)
        corpus.check_unchanged()

    build_once(target, build)
    return Tokenizer(target)


def _given_store(paths: Sequence[str]) -> Store | None:
    stores = list(filter(is_store, paths))
    if stores and len(paths) > 1:
        raise UserError(
            f"{stores[0]} is a prepared store, and cannot be joined to other paths. Give it by itself."
        )
    return Store(stores[0]) if stores else None


def _build(
    corpus: CorpusFiles, tokenizer: Tokenizer, cache: Path, target: Path, workers: int | None
) -> bool:
    target.parent.mkdir(parents=True, exist_ok=True)
    made, shelf = make_parts(corpus, tokenizer, cache, workers), Shelf(cache)
    corpus.check_unchanged()
    built = build_once(target, lambda folder: assemble(folder, made, shelf, tokenizer))
    shelf.drop_loose(key for _, keys in made for key in keys)
    return built


def _whole(folder: Path) -> Store:
    store = Store(folder)
    store.check()
    return store


def _cached(target: Path) -> Store | None:
    """A damaged one is removed."""
    if not target.exists():
        return None
    with suppress(Damaged):
        return _whole(target)
    with locked(target):  # and look again, since another process may have mended it by now
        try:
            return _whole(target)
        except Damaged as damage:
            cause = str(damage)
        # Windows cannot delete a mapped file, and the exception held the maps until here.
        for file in target.rglob("*"):
            if not file.is_dir() and not STORE_FILE.fullmatch(file.relative_to(target).as_posix()):
                raise UserError(f"{cause} To have it rebuilt, move your own {file} out of it.")
        log.warning("%s It is in the cache, so it is rebuilt now.", cause)
        with suppress(FileNotFoundError):
            remove_whole(target)
    return None


def _version_1(
    corpus: CorpusFiles,
    tokenizer: Tokenizer,
    cache: Path,
    resumed_keys: Collection[str],
    newer: Path,
) -> Store | None:
    """The store that version 1 of the readers made of these files, if they are still taken for what they were then."""
    try:
        store = Store(cache / "stores" / corpus.key(cache, tokenizer.key, 1, reader_version=1))
    except Damaged:
        return None
    if store.key.startswith(tuple(resumed_keys)):
        return store
    if newer.exists():
        return None
    memo = cache / "hashes" / f"{newer.name}.json"
    try:
        verdict = read_versioned(memo, 1)
    except Damaged:
        files = _beginnings(corpus)
        then, now = (
            [(one.read_as, one.files) for one in some]
            for some in (store.manifest.sources, sources_of(files))
        )
        # A skipped row of a table may have swallowed others.
        holds = then == now and not (
            store.manifest.skipped_records and any("a table" in read for read, _ in now)
        )
        verdict = {"format_version": 1, "holds": holds, "warnings": warnings_of(files)}
        with suppress(OSError):
            write_json(memo, verdict)
    skipped = store.manifest.skipped_records
    store.manifest.warnings = [f"Skipped {skipped:,} bad record(s)."] * (skipped > 0) + verdict[
        "warnings"
    ]
    return store if verdict["holds"] else None


def _beginnings(corpus: CorpusFiles) -> FileReports:
    files: FileReports = (
        [(PYTHON_DOCS, [Report(read_as=BUILTIN_READ_AS)])] if corpus.builtin else []
    )
    for stamp in corpus.files:
        layout = guess_layout(file := InputFile(stamp.path, corpus.reading))
        list(watched(file, islice(read_paragraphs(file, layout), PARAGRAPHS_CHECKED)))
        files.append((stamp.name, [Report(read_as=layout.read_as, doubts=file.doubts)]))
    return files


def _named(paths: Sequence[str]) -> str:
    return f"{paths[0]} and {len(paths) - 1:,} more" if len(paths) > 1 else str(paths[0])
