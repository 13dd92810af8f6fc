"""A model's tokenizer made to fit a corpus, with new words or a whole new vocabulary. Each is built once and cached."""

import json
import logging
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from data_utils.prepare import TOKENIZER_SAMPLE_CHARS
from data_utils.readers.corpus_files import CorpusFiles
from data_utils.readers.reading import ReadSettings
from data_utils.store import Store, is_store
from data_utils.support.errors import UserError
from data_utils.support.files import build_once, cache_root
from data_utils.tokenizing.new_words import add_words
from data_utils.tokenizing.retraining import train_like
from data_utils.tokenizing.tokenizer import TEXTS_AT_ONCE, Tokenizer, load_tokenizer
from data_utils.tokenizing.words import MIN_DOCUMENTS, Text

log = logging.getLogger(__name__)

LENGTHS = "lengths.json"
MEASURED_CHARS = 2_000_000


@dataclass(frozen=True)
class VocabularySource:
    """The corpus that new entries come from. A store has no text, and gives the tokenizer that it was prepared with."""

    paths: Sequence[str]
    reading: ReadSettings
    cache_dir: str | Path | None = None

    def new_words(self, old: Tokenizer, count: int) -> Tokenizer:
        """`old` with up to `count` more entries."""
        _check_kind(old, "new_words")
        new = self._made(
            old, "new_words", count, lambda texts, folder: add_words(old, texts, count, folder)
        )
        if not old.vocab().items() <= new.vocab().items():
            raise UserError(
                f"the store {self.paths[0]} was prepared with another model's tokenizer. Give its text."
            )
        if (found := new.size - old.size) < count:
            log.warning(
                "new_words is %d, but the corpus has only %d to add: words of several pieces "
                "that %d or more documents use",
                count,
                found,
                MIN_DOCUMENTS,
            )
        return new

    def transfer(
        self, old: Tokenizer, given: Tokenizer | None, vocab_size: int | None
    ) -> Tokenizer:
        """What replaces `old`: the given tokenizer, or else one like it that is trained on the corpus."""
        _check_kind(old, "transfer_vocabulary")
        if given:
            _check_same_kind(old, given)
            if not any(map(is_store, self.paths)):
                self._made(
                    old, "transfer_vocabulary", given.key, lambda _, folder: given.copy_to(folder)
                )
            return given
        size = vocab_size or old.size
        new = self._made(
            old,
            "transfer_vocabulary",
            size,
            lambda texts, folder: train_like(old, texts, size, folder),
        )
        _check_same_kind(old, new)
        return new

    def _made(
        self,
        old: Tokenizer,
        setting: str,
        value: object,
        write: Callable[[Text, Path], None],
    ) -> Tokenizer:
        if stores := list(filter(is_store, self.paths)):
            if (store := Store(stores[0])).tokenizer_key == old.key:
                raise UserError(
                    f"{setting} needs text, and {stores[0]} is a store with the old vocabulary. "
                    f"Give its text, or prepare that with {setting}."
                )
            return store.tokenizer
        corpus, cache = CorpusFiles(self.paths, self.reading), cache_root(self.cache_dir)
        target = (
            cache
            / "tokenizers"
            / corpus.key(cache, old.key, old.config(), setting, value, MIN_DOCUMENTS)
        )

        def build(folder: Path) -> None:
            log.info("Fitting the vocabulary to the corpus (%s)", setting)
            with tempfile.TemporaryDirectory() as scratch:
                draft = Path(scratch)
                write(lambda: corpus.paragraphs("Counting words", TOKENIZER_SAMPLE_CHARS), draft)
                # As transformers reads it, so that an export, and a resume, give the ids that the run trained on.
                load_tokenizer(draft, draft / "cache").copy_to(folder)
            sample = (text for _, text in corpus.paragraphs("Measuring", MEASURED_CHARS))
            lengths = _lengths(sample, [old, Tokenizer(folder)])
            (folder / LENGTHS).write_text(json.dumps(lengths), encoding="utf-8")
            corpus.check_unchanged()

        build_once(target, build)
        new, (before, after) = Tokenizer(target), json.loads((target / LENGTHS).read_bytes())
        change = (
            f"{abs(1 - after / max(before, 1)):.1%} {'longer' if after > before else 'shorter'}"
        )
        sizes = f"{old.size:,} to {new.size:,}"
        log.info(
            "%s takes the vocabulary from %s tokens, and makes a sample of the text %s",
            setting,
            sizes,
            change,
        )
        return new


def _lengths(texts: Iterator[str], tokenizers: list[Tokenizer]) -> list[int]:
    lengths = [0] * len(tokenizers)
    while some := list(islice(texts, TEXTS_AT_ONCE)):
        for at, tokenizer in enumerate(tokenizers):
            lengths[at] += sum(len(ids) for ids, _ in tokenizer.encode_batch(some))
    return lengths


def _check_kind(old: Tokenizer, setting: str) -> None:
    if not old.kind:
        raise UserError(
            f"{setting} works on WordPiece, byte BPE and SentencePiece Unigram, and the model's tokenizer is none of "
            f"them. Leave {setting} out."
        )


def _check_same_kind(old: Tokenizer, new: Tokenizer) -> None:
    if new.kind != old.kind:
        raise UserError(
            f"the model's tokenizer is {old.kind} and the new one is {new.kind or 'of another kind'}, so their tokens "
            "cannot be matched. Give one of the model's kind, or leave tokenizer out and one is trained on the corpus."
        )
