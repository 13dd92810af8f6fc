"""The texts of a classifier's run: class names, labelled rows and a sample of unlabelled text."""

import hashlib
import heapq
import logging
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import accumulate, chain

import numpy as np
import regex

from data_utils.building.corpus_files import CorpusFiles
from data_utils.labelled.splits import Split, TaskData
from data_utils.near_copies import copies_among
from data_utils.support import files
from data_utils.tokenizing.tokenizer import Tokenizer
from pretrain.planning.settings import Settings
from pretrain.tasks.classify import Tokens
from pretrain.text.documents import FRAME

log = logging.getLogger(__name__)

MAX_CHARACTERS = 4000  # Of one text. A row of the longest length holds fewer.
SHORT_TEXT_TOKENS, LONG_TOKEN_CHARACTERS = 8, 8  # These bound the sample before it is tokenised.
MIN_UNLABELLED = 50  # Fewer texts are not worth a round of self-training.
SHORT_ROW, LONG_ROW = 128, 256
MAX_TRUNCATED = 0.05  # Rows are long if short ones would truncate more of the labelled texts.
MIN_ENGLISH_STOP_WORDS = 0.2  # About 45% of the words of English prose are on that list.
NO_LABEL = -1


@dataclass
class ClassifierTexts:
    """All texts in one list, in the order of the four arrays that number them."""

    texts: list[str]
    tokens: list[Tokens]
    labels: np.ndarray
    seq_length: int
    names: np.ndarray  # Each class's name, as an example of that class.
    train: np.ndarray
    unlabelled: np.ndarray
    held_out: np.ndarray  # These are last, so that the early stages can take a prefix.

    @classmethod
    def read(
        cls, data: TaskData, settings: Settings, tokenizer: Tokenizer, longest_row: int
    ) -> "ClassifierTexts":
        """Collect a task's texts, and sample its unlabelled rows and `train_data`."""
        assert data.train
        dev = data.dev[data.task.name]
        names = [_as_words(name) for name in data.task.classes or ()]
        train, held_out = texts_of(data.train), texts_of(dev)
        lengths = np.array([len(ids) + FRAME for ids, _ in tokenizer.encode_batch(train)])
        length = settings.seq_length
        if isinstance(length, str):
            is_long = np.mean(lengths > SHORT_ROW) > MAX_TRUNCATED
            length = min(LONG_ROW if is_long else SHORT_ROW, longest_row)
        if (share := np.mean(lengths > length)) > MAX_TRUNCATED:
            log.warning(f"{share:.0%} of the texts are cut to seq_length, {length} tokens")

        tested = [text for split in data.test.values() for text in texts_of(split)]
        own = texts_of(data.unlabelled) if data.unlabelled else []
        budget = settings.unlabelled_tokens
        sample = _sample(chain(own, _documents(settings)), budget)
        are_copies = copies_among(sample, [*train, *held_out, *tested])
        sample = [text for text, is_copy in zip(sample, are_copies, strict=True) if not is_copy]
        sizes = (min(len(ids) + FRAME, length) for ids, _ in tokenizer.encode_batch(sample))
        count = sum(total <= budget for total in accumulate(sizes))
        unlabelled = sample[:count] if count >= MIN_UNLABELLED else []

        parts = (names, train, unlabelled, held_out)
        texts = list(chain(*parts))
        labels = [range(len(names)), data.train.labels, [NO_LABEL] * len(unlabelled), dev.labels]
        numbers = np.split(np.arange(len(texts)), np.cumsum([len(part) for part in parts[:-1]]))
        tokens = tokenizer.encode_batch(texts)
        return cls(texts, tokens, np.array(list(chain(*labels)), int), length, *numbers)

    @property
    def digest(self) -> str:
        return files.digest([self.texts, self.labels.tolist(), len(self.held_out)])

    def token_count(self, numbers: np.ndarray) -> int:
        """Return the positions that these texts take in the rows."""
        return sum(min(len(self.tokens[text][0]) + FRAME, self.seq_length) for text in numbers)


def texts_of(split: Split) -> list[str]:
    return [text[:MAX_CHARACTERS] for (text,) in split.texts]


def is_english(texts: Iterable[str]) -> bool:
    from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS

    # A script with no spaces counts by the character.
    words = regex.findall(r"[a-z]+(?!\p{L})|[\u0e00-\u9fff]|\p{L}+", " ".join(texts).lower())
    return sum(word in ENGLISH_STOP_WORDS for word in words) >= MIN_ENGLISH_STOP_WORDS * len(words)


def _as_words(name: str) -> str:
    """Spell a class's name, such as card_arrival or CardArrival, as words."""
    return regex.sub(r"[_/-]+|(?<=\p{Ll})(?=\p{Lu})", " ", name).strip() or name


def _documents(settings: Settings) -> Iterator[str]:
    """Yield the beginning of each document of `train_data`."""
    if not (settings.train_data and settings.unlabelled_tokens):
        return
    corpus = CorpusFiles(list(settings.train_data), settings, settings.cache_dir)
    text = ""
    for starts_document, paragraph in corpus.paragraphs("Sampling text", sys.maxsize):
        if starts_document:
            yield text
        text = (paragraph if starts_document else f"{text}\n{paragraph}")[:MAX_CHARACTERS]
    yield text


def _sample(texts: Iterable[str], tokens: int) -> list[str]:
    """Return distinct texts that have at least that many tokens, in bounded memory.

    They are the first by their hash, so the order of the files and of their rows does not matter.
    """
    heap: list[tuple[int, str]] = []
    kept: set[str] = set()
    for text in filter(str.strip, texts):
        if text not in kept:
            key = hashlib.blake2b(text.encode(errors="replace"), digest_size=8).digest()
            heapq.heappush(heap, (int.from_bytes(key), text))
            kept.add(text)
        if len(heap) > tokens // SHORT_TEXT_TOKENS:
            kept.remove(heapq.heappop(heap)[1])
    sample, characters = [], 0
    for _, text in sorted(heap, reverse=True):
        characters += min(len(text), LONG_ROW * LONG_TOKEN_CHARACTERS // 2)
        if characters <= tokens * LONG_TOKEN_CHARACTERS:
            sample.append(text)
    return sample
