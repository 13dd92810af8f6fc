"""A model's tokenizer made to fit a corpus, with new words or a new vocabulary. Each is cached."""

import json
import logging
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from data_utils.building.corpus_files import CorpusFiles
from data_utils.building.hashing import check_unchanged
from data_utils.prepare import TOKENIZER_SAMPLE_CHARS, given_store
from data_utils.readers.reading import ReadSettings
from data_utils.support.errors import UserError
from data_utils.support.files import build_once
from data_utils.tokenizing.new_words import add_words
from data_utils.tokenizing.retraining import train_like
from data_utils.tokenizing.tokenizer import Tokenizer, load_tokenizer
from data_utils.tokenizing.words import MIN_DOCUMENTS, Text

log = logging.getLogger(__name__)

LENGTHS = "lengths.json"  # The tokens of a sample of the corpus, before and after.
MEASURED_CHARS = 2_000_000


@dataclass(frozen=True)
class VocabularySource:
    """The corpus that new entries come from. A store has no text, and gives its own tokenizer."""

    paths: Sequence[str]
    reading: ReadSettings
    cache_dir: str | Path | None = None

    def new_words(self, old: Tokenizer, count: int) -> Tokenizer:
        """`old` with up to `count` more entries."""
        new = self._fit(old, "new_words", count, lambda text, to: add_words(old, text, count, to))
        if not old.vocab().items() <= new.vocab().items():
            raise UserError(
                f"the store {self.paths[0]} was prepared with another model's tokenizer. Give its "
                "text."
            )
        if new.size - old.size < count:
            log.warning(
                "new_words is %d, but the corpus has only %d to add: words of several pieces that "
                "%d or more documents use",
                count,
                new.size - old.size,
                MIN_DOCUMENTS,
            )
        return new

    def transfer(
        self, old: Tokenizer, given: Tokenizer | None, vocab_size: int | None
    ) -> Tokenizer:
        """What replaces `old`: the given tokenizer, or one like `old` trained on the corpus."""
        setting, size = "transfer_vocabulary", vocab_size or old.size
        new = given or self._fit(
            old, setting, size, lambda text, to: train_like(old, text, size, to)
        )
        _check_kind(old, setting)
        if new.kind != old.kind:
            raise UserError(
                f"the model's tokenizer is {old.kind} and the new one is "
                f"{new.kind or 'of another kind'}, so their tokens cannot be matched. Give one of "
                "the model's kind, or leave tokenizer out and one is trained on the corpus."
            )
        if given and not given_store(self.paths):
            # This only measures it, to tell the user what it does to the corpus.
            self._fit(old, setting, given.key, lambda _, to: given.copy_to(to))
        return new

    def _fit(
        self, old: Tokenizer, setting: str, value: object, write: Callable[[Text, Path], None]
    ) -> Tokenizer:
        """The tokenizer that `write` puts into a folder, for this value of the setting."""
        _check_kind(old, setting)
        store = given_store(self.paths)
        if store and store.tokenizer_key == old.key:
            raise UserError(
                f"{setting} needs text, and {self.paths[0]} is a store with the old vocabulary. "
                f"Give its text, or prepare that with {setting}."
            )
        if store:
            return store.tokenizer
        corpus = CorpusFiles(self.paths, self.reading, self.cache_dir)
        target = corpus.cache / "tokenizers" / corpus.key(old.key, old.config(), setting, value)

        def build(folder: Path) -> None:
            log.info("Fitting the vocabulary to the corpus (%s)", setting)
            with tempfile.TemporaryDirectory() as draft:
                text = partial(corpus.paragraphs, "Counting words", TOKENIZER_SAMPLE_CHARS)
                write(text, Path(draft))
                # It is kept as transformers reads it, so that an export gives the ids trained on.
                load_tokenizer(draft, Path(draft, "cache")).copy_to(folder)
            sample = [text for _, text in corpus.paragraphs("Measuring", MEASURED_CHARS)]
            lengths = [
                sum(len(ids) for ids, _ in tokenizer.encode_batch(sample))
                for tokenizer in (old, Tokenizer(folder))
            ]
            (folder / LENGTHS).write_text(json.dumps(lengths), encoding="utf-8")
            check_unchanged(corpus.files)

        build_once(target, build)
        new = Tokenizer(target)
        before, after = json.loads((target / LENGTHS).read_bytes())
        log.info(
            "%s takes the vocabulary from %s tokens, and makes a sample of the text %.1f%% %s",
            setting,
            f"{old.size:,} to {new.size:,}",
            100 * abs(1 - after / max(before, 1)),
            "longer" if after > before else "shorter",
        )
        return new


def _check_kind(old: Tokenizer, setting: str) -> None:
    if not old.kind:
        raise UserError(
            f"{setting} works on WordPiece, byte BPE and SentencePiece Unigram, and the model's "
            f"tokenizer is none of them. Leave {setting} out."
        )
