"""Choose a new run's tokenizer, and find the one that its initial weights were trained with."""

import logging
from pathlib import Path

from data_utils.prepare import train_tokenizer
from data_utils.store import is_store
from data_utils.support.errors import UserError
from data_utils.tokenizing.stock import VOCABULARY_FILES
from data_utils.tokenizing.tokenizer import Tokenizer, load_tokenizer
from data_utils.vocabulary import VocabularySource
from pretrain.planning.settings import Settings
from pretrain.planning.sources import stage_weights, training_sources

log = logging.getLogger(__name__)

DEFAULT_VOCAB_SIZE = 30522


def has_tokenizer(folder: Path) -> bool:
    return any((folder / name).is_file() for name in VOCABULARY_FILES)


def scratch_tokenizer(settings: Settings) -> Tokenizer:
    """Return the named tokenizer, else a given store's, else one trained on the first stage."""
    if settings.tokenizer:
        return _warn_of_added_words(load_tokenizer(settings.tokenizer, settings.cache_dir))
    paths = [path for source in stage_weights(settings)[0] for path in source]
    stores = [path for path in paths if is_store(path)]
    size = settings.vocab_size or DEFAULT_VOCAB_SIZE
    return train_tokenizer(stores[:1] or paths, settings, size, settings.cache_dir)


def model_tokenizers(settings: Settings, folder: Path) -> tuple[Tokenizer, Tokenizer]:
    """Return the run's tokenizer, and the one that the model in `folder` was trained with."""
    own = load_tokenizer(folder, settings.cache_dir) if has_tokenizer(folder) else None
    named = load_tokenizer(settings.tokenizer, settings.cache_dir) if settings.tokenizer else None
    if settings.transfer_vocabulary and not own:
        raise UserError(
            f"transfer_vocabulary needs the tokenizer of {settings.init}, which holds none. "
            "Save it there."
        )
    old = own or named
    if not old:
        raise UserError(
            f"{settings.init} holds no tokenizer. Set tokenizer to the one it was trained with."
        )
    # Words come from the first corpus alone. The others are mostly general text, which the
    # model's vocabulary suits already.
    corpus = VocabularySource(training_sources(settings)[0], settings, settings.cache_dir)
    new = named or old
    if settings.transfer_vocabulary:
        new = corpus.transfer(old, named, settings.vocab_size)
    elif not old.vocab().items() <= new.vocab().items():
        raise UserError(
            f"the tokenizer {settings.tokenizer} gives other ids than the one that {settings.init} "
            "was trained with. Leave tokenizer out, give one that only adds tokens, or set "
            "transfer_vocabulary."
        )
    if settings.new_words:
        new = corpus.new_words(new, settings.new_words)
    return _warn_of_added_words(new), old


def _warn_of_added_words(tokenizer: Tokenizer) -> Tokenizer:
    words = tokenizer.added_words
    if words:
        log.warning(
            f"The tokenizer has {len(words)} word(s) from add_tokens, such as '{words[0]}', which "
            "are cut out of longer words too. new_words adds a corpus's words without that."
        )
    return tokenizer
