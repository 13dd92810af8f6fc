"""The words of a corpus as a tokenizer would split them: what each weighs, and who uses it.

A vocabulary is published with its model, so it must not spell a name or a password from the text.
So an entry of several characters is kept only if `MIN_DOCUMENTS` different documents hold it.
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

Text = Callable[[], Iterable[Paragraph]]  # Each call gives a corpus's paragraphs anew.

MIN_DOCUMENTS = 5
MAX_WORDS = 1_000_000  # Past this many different words, the lighter half is forgotten.
BURST = 5  # So many repeats within one document count almost in full.


@dataclass(slots=True)
class Usage:
    """How much a word is used. `documents` holds checksums, until it has enough."""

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
    """The `usage` of each word that `split` finds in the text between two spaces."""

    def __init__(self, paragraphs: Text, split: Callable[[str], list[str]]) -> None:
        usage: dict[str, Usage] = defaultdict(Usage)
        for run, used in _count_runs(paragraphs).items():
            for word in split(run):
                usage[word].add(used.weight, used.documents)
        if not usage:
            raise UserError("the corpus holds no text to take a vocabulary from.")
        # The heaviest come first, so that most searches end early.
        self.usage = dict(sorted(usage.items(), key=lambda item: (-item[1].weight, item[0])))
        self._words = list(self.usage)
        self._listing = "".join(f"\n{word}" for word in self._words)
        self._starts = list(accumulate((len(word) + 1 for word in self._words), initial=0))

    def for_training(self) -> dict[str, int]:
        """A whole count for each word. A rare word's is too low to earn it an entry by itself."""
        return {
            word: round(used.weight) if used.is_common else len(used.documents)
            for word, used in self.usage.items()
        }

    def is_common(self, text: str, *, begins_word: bool = False) -> bool:
        """Whether enough documents have a word that holds `text`, or that begins with it."""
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
    """Runs of text between spaces, counted first so that the slow normaliser sees each only once.

    Repeats are damped, since a word that one article dwells on says little about the next.
    """
    runs: dict[str, Usage] = defaultdict(Usage)
    for checksum, counts in _documents(paragraphs):
        for run, count in counts.items():
            runs[run].add(BURST * math.log1p(count / BURST), [checksum])
        if len(runs) > MAX_WORDS:
            heaviest = sorted(runs.items(), key=lambda item: -item[1].weight)
            runs = defaultdict(Usage, heaviest[: MAX_WORDS // 2])
    return runs


def _documents(
    paragraphs: Text,
) -> Iterator[tuple[int, Counter[str]]]:
    """Each document's checksum, which its copies share, and the counts of its runs.

    A corpus of very few documents, such as a file with a sentence a line, is taken by paragraphs.
    """
    openings = (opens for opens, _ in paragraphs() if opens)
    by_paragraph = sum(islice(openings, 2 * MIN_DOCUMENTS)) < 2 * MIN_DOCUMENTS
    checksum = 0
    counts: Counter[str] = Counter()
    for opens, text in paragraphs():
        if opens or by_paragraph:
            yield checksum, counts
            checksum, counts = 0, Counter()
        checksum = zlib.crc32(text.encode(), checksum)
        counts.update(text.split())
    yield checksum, counts


def split_words(text: str, tokenizer: Any) -> list[str]:
    """The words that a `tokenizers.Tokenizer` gives its model, with any `Ġ` or `▁` before them."""
    spaced = f" {text}"
    if tokenizer.normalizer:
        spaced = tokenizer.normalizer.normalize_str(spaced)
    if not tokenizer.pre_tokenizer:
        return [spaced]
    return [word for word, _ in tokenizer.pre_tokenizer.pre_tokenize_str(spaced)]


def train_on_counts(model: Any, trainer: Any, counts: dict[str, int]) -> Any:
    """A `tokenizers.Tokenizer` around the trained model. The library's trainers take only text."""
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
