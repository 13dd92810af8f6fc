"""Opens a run's corpora: each token store, split into training and held-out parts."""

import base64
import logging
import zlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path

import numpy as np

from data_utils.building.corpus_files import READERS_VERSION
from data_utils.passages import known_documents, without_ranges
from data_utils.prepare import find_store, prepare
from data_utils.readers.paths import find_files
from data_utils.store import Store, is_store
from data_utils.support.errors import UserError
from data_utils.tokenizing.tokenizer import Tokenizer
from pretrain.planning.loading import absolute
from pretrain.planning.settings import Settings
from pretrain.planning.sources import (
    Corpora,
    Source,
    all_sources,
    corpus_names,
    extension_sources,
    named_sets,
    own_splits,
    split_shares,
    training_sources,
    unused_name,
)
from pretrain.planning.spec import KEY_DIGITS, CorpusRef, DataSpec
from pretrain.text.documents import Corpus
from pretrain.text.splitting import FEW_DOCUMENTS, split

log = logging.getLogger(__name__)

RangeFinder = Callable[[Store], np.ndarray]  # Returns token ranges of shape (n, 2).


def check_paths(settings: Settings, stored: DataSpec | None = None) -> None:
    """Report a missing corpus before any long work. One that the run has `stored` may be gone."""
    recorded = recorded_corpora(settings, stored)
    for source in all_sources(settings):
        if any(map(is_store, source)):
            continue
        if source not in recorded:
            find_files(source)
        for name in ("save", "cache_dir"):
            _check_outside_corpus(source, name, getattr(settings, name))


def open_corpora(
    settings: Settings,
    tokenizer: Tokenizer,
    stored: DataSpec | None = None,
    find_eval_passages: RangeFinder | None = None,
) -> Corpora:
    """Tokenise the text that is not yet cached, and split it.

    The corpora that the run has `stored` keep their names, content and splits. A new training
    corpus loses the passages of `find_eval_passages` and, in an extension, the documents that the
    earlier corpora already have.
    """
    recorded = recorded_corpora(settings, stored)
    earlier = stored.train if stored else {}
    stores: dict[Source, Store] = {}
    refs: dict[Source, CorpusRef] = {}
    names: dict[Source, str] = {}
    training = training_sources(settings)
    extensions = extension_sources(settings)
    splits = own_splits(settings)
    for source in all_sources(settings):
        ref = recorded.get(source)
        store = _open_store(source, ref, settings, tokenizer)
        unnamed = {name: other for name, other in earlier.items() if name not in names.values()}
        name = _stored_name(store, ref, unnamed) if source in training else None
        if name:
            names[source] = name
        if not store:
            refs[source] = recorded[source]
            continue
        candidates = filter(None, (ref, *earlier.values()))
        same = next((other for other in candidates if other.key == store.key), None)
        whole_key = same.whole_key if same else store.key
        removed = []
        if name and (as_trained := _as_trained_on(store, earlier[name], settings)):
            store, removed = as_trained, earlier[name].removed
        elif source in training:
            finders = [find_eval_passages] if find_eval_passages else []
            if source in extensions:
                finders.append(lambda new: known_documents(new, stores.values()))
            for find in finders:
                ranges = find(store)
                store = without_ranges(store, ranges, settings.cache_dir)
                removed += [_encode_ranges(ranges)] if len(ranges) else []
        stores[source] = store
        refs[source] = CorpusRef(
            key=store.key,
            paths=_absolute_paths(source),
            store=str(store.path),
            readers_version=same.readers_version if same else READERS_VERSION,
            whole_key=None if whole_key == store.key else whole_key,
            removed=removed,
            split=splits.get(source),
        )

    names = corpus_names(settings, names)
    valid = named_sets(settings.valid_data, "valid")
    test = named_sets(settings.test_data, "test")
    spec = DataSpec(
        split=stored.split if stored and not settings.split else split_shares(settings),
        groups_near_copies=stored.groups_near_copies if stored else True,
        train={name: refs[source] for source, name in names.items()},
        valid={name: refs[source] for name, source in valid.items()},
        test={name: refs[source] for name, source in test.items()},
    )
    corpora = Corpora(spec, names)
    _split_all(
        corpora, {name: stores[source] for source, name in names.items() if source in stores}
    )
    if not corpora.train:
        corpora.require(next(iter(spec.train)))
    for sets, given in ((corpora.valid, valid), (corpora.test, test)):
        for name, source in given.items():
            if source in stores:
                sets[unused_name(name, sets)] = _unseen(name, Corpus(stores[source]), corpora)
    return corpora


def _absolute_paths(source: Source) -> list[str]:
    return [path if path.startswith("builtin:") else absolute(path) for path in source]


def recorded_corpora(settings: Settings, stored: DataSpec | None) -> dict[Source, CorpusRef]:
    """Return the run's record of each corpus that the settings name at the same location."""
    if not stored:
        return {}
    training = {name: source for source, name in corpus_names(settings).items()}
    found = {}
    for refs, sources in (
        (stored.train, training),
        (stored.valid, named_sets(settings.valid_data, "valid")),
        (stored.test, named_sets(settings.test_data, "test")),
    ):
        for name, ref in refs.items():
            for own_name, source in sources.items():
                is_same_location = _absolute_paths(source) in (ref.paths, [ref.store])
                if is_same_location or (not ref.paths and name == own_name):
                    found[source] = ref
    return found


def _open_store(
    source: Source, ref: CorpusRef | None, settings: Settings, tokenizer: Tokenizer
) -> Store | None:
    """Return a corpus's token store, or None if a recorded corpus is lost.

    The text is read again, so that a change to it is noticed. The recorded store is used instead
    if the text is gone, or if only this program's readers have changed.
    """
    if ref and not any(map(is_store, source)):
        store = recorded_store(ref, settings)
        try:
            files = find_files(source)
        except UserError:
            if not store:
                log.warning("%s and its token store are gone", ", ".join(ref.paths or source))
                return None
            is_usable = True
        else:
            edited = max(file.stat().st_mtime for file in files) if files else 0
            is_unedited = store is not None and edited <= store.path.stat().st_mtime
            is_usable = is_unedited and ref.readers_version != READERS_VERSION
        if store and is_usable and store.tokenizer_key == tokenizer.key:
            return store
    store, built = prepare(source, tokenizer, settings, settings.cache_dir)
    if built:
        log.info("%s", store.describe())
    return store


def recorded_store(ref: CorpusRef, settings: Settings) -> Store | None:
    """Find the store that a run trained on, at its recorded location or in the cache."""
    with suppress(UserError):
        if ref.store and Store(ref.store).key == ref.key:
            return Store(ref.store)
    return find_store(ref.key, settings.cache_dir)


def _stored_name(
    store: Store | None, ref: CorpusRef | None, stored: Mapping[str, CorpusRef]
) -> str | None:
    """Return the name that the run has for this location or, failing that, for this text."""
    by_location = [name for name, other in stored.items() if other is ref]
    by_content = [name for name, other in stored.items() if store and is_store_of(store, other)]
    return next(iter(by_location + by_content), None)


def is_store_of(store: Store, ref: CorpusRef) -> bool:
    """Return whether the store holds that corpus, before or after passages were removed."""
    return store.key[:KEY_DIGITS] in (ref.key[:KEY_DIGITS], (ref.whole_key or "")[:KEY_DIGITS])


def _as_trained_on(store: Store, ref: CorpusRef, settings: Settings) -> Store | None:
    """Return the store with the same passages removed as when the run first read it.

    Returns None if that is not possible, as when the text has changed.
    """
    if store.key.startswith(ref.key):
        return store
    if not is_store_of(store, ref):
        return None
    if not ref.removed:
        return recorded_store(ref, settings)
    for encoded in ref.removed:
        store = without_ranges(store, _decode_ranges(encoded), settings.cache_dir)
    return store


def _encode_ranges(ranges: np.ndarray) -> str:
    """Encode token ranges compactly for JSON, as compressed differences."""
    differences = np.diff(ranges.ravel(), prepend=0).astype("<i8")
    return base64.b64encode(zlib.compress(differences.tobytes())).decode()


def _decode_ranges(encoded: str) -> np.ndarray:
    differences = np.frombuffer(zlib.decompress(base64.b64decode(encoded)), "<i8")
    return differences.cumsum().reshape(-1, 2)


def _check_outside_corpus(source: Source, name: str, folder: str | None) -> None:
    """Reject an output folder inside the corpus, whose files would be read as text on resume."""
    if not folder:
        return
    written = Path(folder).resolve()
    for path in source:
        place = Path(path).expanduser().resolve()
        inside = written.is_relative_to(place)
        hidden = inside and any(part.startswith(".") for part in written.relative_to(place).parts)
        matched = "**" in path and fnmatch(str(written / "metrics.jsonl"), str(place))
        if (inside and not hidden) or matched:
            raise UserError(
                f"{name} is {folder}, inside the corpus {path}. Give a folder outside it."
            )


def _split_all(corpora: Corpora, stores: dict[str, Store]) -> None:
    """Split each corpus. A document that is in several keeps the side that the first gave it."""
    trained: list[Corpus] = []
    held_out: list[Corpus] = []
    near_copies = corpora.spec.groups_near_copies
    for name, store in stores.items():
        shares = corpora.spec.train[name].split or corpora.spec.split
        own, *others = split(store, shares, near_copies=near_copies)
        if len(store.hashes) >= FEW_DOCUMENTS:
            own = own.without(held_out, near_copies=near_copies)
            others = [part.without(trained, near_copies=near_copies) for part in others]
            trained.append(own)
            held_out += others
        elif any(part.tokens for part in others):
            log.info(f"{name} has under {FEW_DOCUMENTS} documents, so it is split at a sentence")
        if not own.tokens:
            raise UserError(
                f"{name} is too small for its split, once copies and near copies are counted as "
                "one. Set split to 1, and give valid_data."
            )
        corpora.train[name] = own
        for sets, part in zip((corpora.valid, corpora.test), others, strict=True):
            if part.tokens:
                sets[name] = part


def _unseen(name: str, held_out: Corpus, corpora: Corpora) -> Corpus:
    train = list(corpora.train.values())
    unseen = held_out.without(train, near_copies=corpora.spec.groups_near_copies)
    if not unseen.tokens:
        raise UserError(
            f"every document of the held-out set '{name}' is also in train_data, or has a near "
            "copy there. Give other text."
        )
    dropped = held_out.documents - unseen.documents
    if dropped:
        log.warning(
            f"{dropped} document(s) of '{name}' are also in train_data, or have a near copy "
            "there, and are not scored"
        )
    return unseen
