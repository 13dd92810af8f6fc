"""Adapt a model's tokenizer to a corpus, by adding words or retraining it. Results are cached."""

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

LENGTHS = "lengths.json"  # The token counts of a corpus sample, before and after.
MEASURED_CHARS = 2_000_000


@dataclass(frozen=True)
class VocabularySource:
    """The corpus to learn new tokens from. A store has no text, so its own tokenizer is used."""

    paths: Sequence[str]
    reading: ReadSettings
    cache_dir: str | Path | None = None

    def new_words(self, old: Tokenizer, count: int) -> Tokenizer:
        """Return `old` with up to `count` more tokens."""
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
        """Return the replacement for `old`: `given`, or a tokenizer of its kind trained anew."""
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
            # Only to log how the given tokenizer changes the length of the corpus.
            self._fit(old, setting, given.key, lambda _, to: given.copy_to(to))
        return new

    def _fit(
        self, old: Tokenizer, setting: str, value: object, write: Callable[[Text, Path], None]
    ) -> Tokenizer:
        """Return the tokenizer that `write` saves, cached by corpus, setting and value."""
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
                # Round-trip through transformers, so that an export gives the ids that were trained
                # on.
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
