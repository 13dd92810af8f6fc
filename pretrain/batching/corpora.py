"""Opens a run's corpora: each one's token store, cut into a training part and held-out parts."""

import logging
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from fnmatch import fnmatch
from pathlib import Path

from data_utils.building.corpus_files import READERS_VERSION
from data_utils.passages import without_documents
from data_utils.prepare import find_store, prepare
from data_utils.readers.paths import find_files
from data_utils.store import Store, is_store
from data_utils.support.errors import UserError
from data_utils.tokenizing.tokenizer import Tokenizer
from pretrain.planning.request import absolute
from pretrain.planning.settings import Settings
from pretrain.planning.sources import (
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

StoreFilter = Callable[[Store], Store]


@dataclass
class Corpora:
    spec: DataSpec
    names: dict[Source, str]  # of the training corpora
    train: dict[str, Corpus] = field(default_factory=dict)
    valid: dict[str, Corpus] = field(default_factory=dict)
    test: dict[str, Corpus] = field(default_factory=dict)

    @property
    def by_source(self) -> dict[Source, Corpus]:
        return {source: self.train[name] for source, name in self.names.items()}


def check_paths(settings: Settings, known: DataSpec | None = None) -> None:
    """Name a missing corpus before any long work. A run that has begun may have its store still."""
    recorded = recorded_corpora(settings, known)
    for source in all_sources(settings):
        if any(map(is_store, source)):
            continue
        if not _store_in_place_of_text(source, recorded.get(source), settings):
            find_files(source)
        for name in ("save", "cache_dir"):
            _refuse_within(source, name, getattr(settings, name))


def open_corpora(
    settings: Settings,
    tokenizer: Tokenizer,
    known: DataSpec | None = None,
    without_scored: StoreFilter | None = None,
) -> Corpora:
    """Prepare what is not yet cached, and split it.

    The corpora that are `known` to the run keep their names, their stores and their way of
    splitting. A new one is trained on `without_scored` passages and, if its stage replays the
    earlier corpora, without the documents that those hold.
    """
    recorded = recorded_corpora(settings, known)
    earlier = known.train if known else {}
    stores: dict[Source, Store] = {}
    refs: dict[Source, CorpusRef] = {}
    names: dict[Source, str] = {}
    training = training_sources(settings)
    extensions = extension_sources(settings)
    splits = own_splits(settings)
    for source in all_sources(settings):
        ref = recorded.get(source)
        store = _store_in_place_of_text(source, ref, settings)
        if not store or store.tokenizer_key != tokenizer.key:
            store = _prepared(source, settings, tokenizer)
        same = [one for one in (ref, *earlier.values()) if one and one.key == store.key]
        whole_key = same[0].whole_key if same else store.key
        if source in training:
            unnamed = {name: one for name, one in earlier.items() if name not in names.values()}
            name = _known_name(store, ref, unnamed)
            if name:
                names[source] = name
            kept = _as_trained_on(store, earlier.get(name or ""), settings)
            store = kept or (without_scored(store) if without_scored else store)
            if not kept and source in extensions:
                store = without_documents(store, stores.values(), settings.cache_dir)
        stores[source] = store
        refs[source] = CorpusRef(
            key=store.key,
            paths=_absolute_paths(source),
            store=str(store.path),
            readers_version=same[0].readers_version if same else READERS_VERSION,
            whole_key=None if whole_key == store.key else whole_key,
            split=splits.get(source),
        )

    names = corpus_names(settings, names)
    valid = named_sets(settings.valid_data, "valid")
    test = named_sets(settings.test_data, "test")
    spec = DataSpec(
        split=known.split if known and not settings.split else split_shares(settings),
        groups_near_copies=known.groups_near_copies if known else True,
        train={name: refs[source] for source, name in names.items()},
        valid={name: refs[source] for name, source in valid.items()},
        test={name: refs[source] for name, source in test.items()},
    )
    corpora = Corpora(spec, names)
    _split_all(corpora, {name: stores[source] for source, name in names.items()})
    for sets, given in ((corpora.valid, valid), (corpora.test, test)):
        for name, source in given.items():
            unseen = _unseen(name, Corpus(stores[source]), corpora)
            sets[unused_name(name, sets)] = unseen
    return corpora


def _absolute_paths(source: Source) -> list[str]:
    return [path if path.startswith("builtin:") else absolute(path) for path in source]


def recorded_corpora(settings: Settings, known: DataSpec | None) -> dict[Source, CorpusRef]:
    """What the run has recorded of each corpus that the settings name in the same place."""
    if not known:
        return {}
    training = {name: source for source, name in corpus_names(settings).items()}
    found = {}
    for refs, sources in (
        (known.train, training),
        (known.valid, named_sets(settings.valid_data, "valid")),
        (known.test, named_sets(settings.test_data, "test")),
    ):
        for name, ref in refs.items():
            for own_name, source in sources.items():
                if ref.paths == _absolute_paths(source) or (not ref.paths and name == own_name):
                    found[source] = ref
    return found


def _store_in_place_of_text(
    source: Source, ref: CorpusRef | None, settings: Settings
) -> Store | None:
    """The run's own store, where the text is gone or only our way of reading it has changed.

    Otherwise the text is read again, so that a change to it is noticed.
    """
    if not ref or any(map(is_store, source)):
        return None
    try:
        files = find_files(source)
    except UserError:
        return recorded_store(ref, settings)
    store = recorded_store(ref, settings) if ref.readers_version != READERS_VERSION else None
    if store and all(file.stat().st_mtime <= store.path.stat().st_mtime for file in files):
        return store
    return None


def recorded_store(ref: CorpusRef, settings: Settings) -> Store | None:
    """The store that a run trained on, where it last lay or else in the cache."""
    with suppress(UserError):
        if ref.store and Store(ref.store).key == ref.key:
            return Store(ref.store)
    return find_store(ref.key, settings.cache_dir)


def _prepared(source: Source, settings: Settings, tokenizer: Tokenizer) -> Store:
    store, built = prepare(source, tokenizer, settings, settings.cache_dir)
    if built:
        log.info("%s", store.describe())
    return store


def _known_name(store: Store, ref: CorpusRef | None, known: Mapping[str, CorpusRef]) -> str | None:
    """The name that the run has for this text or, if the text has changed, for its place."""
    by_content = [name for name, one in known.items() if is_store_of(store, one)]
    by_place = [name for name, one in known.items() if one is ref]
    return next(iter(by_place + by_content), None)


def is_store_of(store: Store, ref: CorpusRef) -> bool:
    """Whether it holds that corpus's text, whole or as the run trains on it."""
    return store.key[:KEY_DIGITS] in (ref.key[:KEY_DIGITS], (ref.whole_key or "")[:KEY_DIGITS])


def _as_trained_on(store: Store, ref: CorpusRef | None, settings: Settings) -> Store | None:
    """A corpus that the run has begun on stays as it was, whatever is scored now."""
    if ref and store.key.startswith(ref.key):
        return store
    return recorded_store(ref, settings) if ref and is_store_of(store, ref) else None


def _refuse_within(source: Source, name: str, folder: str | None) -> None:
    """What a run writes among its text would be text the next time, and it could not resume."""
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
    """Where corpora overlap, the first decides a document's side, so a new one changes no other."""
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
