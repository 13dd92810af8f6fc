"""Count a corpus's words, as a tokenizer splits them, and the documents that use each.

A vocabulary is published with its model, so it must not leak a name or a password from the text. A
multi-character entry is therefore kept only if it occurs in `MIN_DOCUMENTS` distinct documents.
"""

import math
import os
import zlib
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import accumulate, islice
from typing import Any

from data_utils.readers.reading import Paragraph
from data_utils.support.errors import UserError

Text = Callable[[], Iterable[Paragraph]]  # Each call iterates over the corpus again.

MIN_DOCUMENTS = 5
MAX_WORDS = 1_000_000  # Above this many distinct words, the rarer half is dropped.
BURST = 5  # Repeats within one document are damped beyond about this count.


@dataclass(slots=True)
class Usage:
    """A word's damped count, and checksums of its documents (up to about MIN_DOCUMENTS)."""

    weight: float = 0.0
    documents: set[int] = field(default_factory=set)

    @property
    def is_common(self) -> bool:
        return len(self.documents) >= MIN_DOCUMENTS

    def add(self, weight: float, documents: Iterable[int]) -> None:
        self.weight += weight
        if len(self.documents) < MIN_DOCUMENTS:
            self.documents.update(documents)


class WordCounts:
    """Word statistics of a corpus. `split` turns a whitespace-delimited string into words."""

    def __init__(self, paragraphs: Text, split: Callable[[str], list[str]]) -> None:
        usage: dict[str, Usage] = defaultdict(Usage)
        for run, used in _count_runs(paragraphs).items():
            for word in split(run):
                usage[word].add(used.weight, used.documents)
        if not usage:
            raise UserError("the corpus holds no text to take a vocabulary from.")
        # Most frequent first, so that most searches in `is_common` end early.
        self.usage = dict(sorted(usage.items(), key=lambda item: (-item[1].weight, item[0])))
        self._words = list(self.usage)
        self._listing = "".join(f"\n{word}" for word in self._words)
        self._starts = list(accumulate((len(word) + 1 for word in self._words), initial=0))

    def for_training(self) -> dict[str, int]:
        """Return integer counts for a trainer. A rare word's is too low to get its own token."""
        return {
            word: round(used.weight) if used.is_common else len(used.documents)
            for word, used in self.usage.items()
        }

    def is_common(self, text: str, *, begins_word: bool = False) -> bool:
        """Return whether enough documents have a word that contains, or starts with, `text`."""
        wanted = f"\n{text}" if begins_word else text
        found = Usage()
        position = self._listing.find(wanted)
        while position >= 0:
            number = bisect_right(self._starts, position) - 1
            found.add(0, self.usage[self._words[number]].documents)
            if found.is_common:
                return True
            position = self._listing.find(wanted, self._starts[number + 1])
        return False


def _count_runs(paragraphs: Text) -> dict[str, Usage]:
    """Count whitespace-delimited strings, so that the slow normaliser sees each only once.

    Repeats are damped, since a word that is frequent in one document may be rare elsewhere.
    """
    runs: dict[str, Usage] = defaultdict(Usage)
    for checksum, counts in _documents(paragraphs):
        for run, count in counts.items():
            runs[run].add(BURST * math.log1p(count / BURST), [checksum])
        if len(runs) > MAX_WORDS:
            most_frequent = sorted(runs.items(), key=lambda item: -item[1].weight)
            runs = defaultdict(Usage, most_frequent[: MAX_WORDS // 2])
    return runs


def _documents(
    paragraphs: Text,
) -> Iterator[tuple[int, Counter[str]]]:
    """Yield each document's checksum and word counts. Duplicates have the same checksum.

    In a corpus of very few documents, each paragraph counts as a document.
    """
    openings = (starts_document for starts_document, _ in paragraphs() if starts_document)
    by_paragraph = sum(islice(openings, 2 * MIN_DOCUMENTS)) < 2 * MIN_DOCUMENTS
    checksum = 0
    counts: Counter[str] = Counter()
    for starts_document, text in paragraphs():
        if starts_document or by_paragraph:
            yield checksum, counts
            checksum, counts = 0, Counter()
        checksum = zlib.crc32(text.encode(), checksum)
        counts.update(text.split())
    yield checksum, counts


def split_words(text: str, tokenizer: Any) -> list[str]:
    """Normalise and pre-tokenise text with a `tokenizers.Tokenizer`, keeping any `Ġ` or `▁`."""
    spaced = f" {text}"
    if tokenizer.normalizer:
        spaced = tokenizer.normalizer.normalize_str(spaced)
    if not tokenizer.pre_tokenizer:
        return [spaced]
    return [word for word, _ in tokenizer.pre_tokenizer.pre_tokenize_str(spaced)]


def train_on_counts(model: Any, trainer: Any, counts: dict[str, int]) -> Any:
    """Train `model` on word counts. The library takes only text, so each word is repeated."""
    from tokenizers import Tokenizer, pre_tokenizers

    learner: Any = Tokenizer(model)
    learner.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    repeated = (
        f"{word} " * min(count - done, 1000)
        for word, count in counts.items()
        for done in range(0, count, 1000)
    )
    # Once the library has started its threads, it warns in every process that is forked later.
    was_set = "TOKENIZERS_PARALLELISM" in os.environ
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    try:
        learner.train_from_iterator(repeated, trainer)
    finally:
        if not was_set:
            del os.environ["TOKENIZERS_PARALLELISM"]
    return learner
