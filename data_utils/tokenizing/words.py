"""Counts the words of a corpus as a tokenizer would split them, in bounded memory."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from data_utils.support.errors import UserError

MAX_WORDS = 1_000_000  # past this many different words, the rarer half is forgotten


def count_words(texts: Iterable[str], normalizer: Any, splitter: Any) -> Counter[str]:
    """The words as a tokenizer's model gets them, so with `Ġ` or `▁` for the space before them where it has that."""
    words: Counter[str] = Counter()
    for run, count in _count_runs(texts):
        for word in split_words(run, normalizer, splitter):
            words[word] += count
    if not words:
        raise UserError("the corpus holds no text to train a tokenizer on.")
    return words


def split_words(text: str, normalizer: Any, splitter: Any) -> list[str]:
    spaced = normalizer.normalize_str(f" {text}") if normalizer else f" {text}"
    return [word for word, _ in splitter.pre_tokenize_str(spaced)] if splitter else [spaced]


def _count_runs(texts: Iterable[str]) -> Iterator[tuple[str, int]]:
    """Runs of text between spaces, counted first so that the slow normaliser sees each only once."""
    runs: Counter[str] = Counter()
    for text in texts:
        found = text.split()
        if len(text) > 20 * len(found):  # a script without spaces, whose runs never repeat
            yield text, 1
            continue
        runs.update(found)
        if len(runs) > MAX_WORDS:
            runs = Counter(dict(runs.most_common(MAX_WORDS // 2)))
    yield from runs.items()


def train_on_counts(model: Any, trainer: Any, words: Iterable[tuple[str, int]]) -> Any:
    """A `tokenizers.Tokenizer` around the trained model. The library's trainers take text and not counts."""
    from tokenizers import Tokenizer, pre_tokenizers

    learner: Any = Tokenizer(model)
    learner.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    repeated = (
        f"{word} " * min(count - done, 1000)
        for word, count in words
        for done in range(0, count, 1000)
    )
    with _one_thread():
        learner.train_from_iterator(repeated, trainer)
    return learner


@contextmanager
def _one_thread() -> Iterator[None]:
    """Once the library has started its threads, it prints a warning in every process that is forked later."""
    before = os.environ.get("TOKENIZERS_PARALLELISM")
    os.environ["TOKENIZERS_PARALLELISM"] = before or "false"
    try:
        yield
    finally:
        if before is None:
            del os.environ["TOKENIZERS_PARALLELISM"]
