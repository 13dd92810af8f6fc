"""Which tokenizer a new run uses, and which one its starting weights were trained with."""

import logging
from pathlib import Path

from data_utils.prepare import train_tokenizer
from data_utils.store import is_store
from data_utils.support.errors import UserError
from data_utils.tokenizing.stock import VOCABULARY_FILES
from data_utils.tokenizing.tokenizer import Tokenizer, load_tokenizer
from data_utils.vocabulary import VocabularySource
from pretrain.planning.plan import Plan
from pretrain.planning.settings import Settings

log = logging.getLogger(__name__)

DEFAULT_VOCAB_SIZE = 30522


def has_tokenizer(folder: Path) -> bool:
    return any((folder / name).is_file() for name in VOCABULARY_FILES)


def scratch_tokenizer(settings: Settings, plan: Plan) -> Tokenizer:
    """The one that is named, else a given store's, else one trained on the first stage's text."""
    if settings.tokenizer:
        return _checked(load_tokenizer(settings.tokenizer, settings.cache_dir))
    paths = [path for source in plan.stages[0].mix.sources for path in source]
    paths = [path for path in paths if is_store(path)][:1] or paths
    return train_tokenizer(
        paths, settings, settings.vocab_size or DEFAULT_VOCAB_SIZE, settings.cache_dir
    )


def model_tokenizers(settings: Settings, plan: Plan, folder: Path) -> tuple[Tokenizer, Tokenizer]:
    """The run's tokenizer, and the one that the model in `folder` was trained with."""
    own = load_tokenizer(folder, settings.cache_dir) if has_tokenizer(folder) else None
    named = load_tokenizer(settings.tokenizer, settings.cache_dir) if settings.tokenizer else None
    if settings.transfer_vocabulary and not own:
        raise UserError(
            f"transfer_vocabulary needs the tokenizer of {settings.init}, which holds none. Save it there."
        )
    if not (old := own or named):
        raise UserError(
            f"{settings.init} holds no tokenizer. Set tokenizer to the one that it was trained with."
        )
    # The first corpus alone: the others are mostly general text, which the model's vocabulary already suits.
    source = VocabularySource(plan.stages[0].mix.sources[0], settings, settings.cache_dir)
    new = (
        source.transfer(old, named, settings.vocab_size)
        if settings.transfer_vocabulary
        else named or old
    )
    if not settings.transfer_vocabulary and not old.vocab().items() <= new.vocab().items():
        raise UserError(
            f"the tokenizer {settings.tokenizer} gives other ids than the one that {settings.init} was trained with. "
            "Leave tokenizer out, give one that only adds tokens, or set transfer_vocabulary."
        )
    return _checked(source.new_words(new, settings.new_words) if settings.new_words else new), old


def _checked(tokenizer: Tokenizer) -> Tokenizer:
    if words := tokenizer.added_words:
        log.warning(
            "The tokenizer has %d word(s) from add_tokens, such as '%s', which are cut out of longer words too. "
            "new_words adds a corpus's words without that.",
            len(words),
            words[0],
        )
    return tokenizer
