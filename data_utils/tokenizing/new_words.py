"""Extend a vocabulary with the words and stems that save the most tokens on a corpus.

A new entry joins the first pieces of a word. It is added to the tokenizer's model, so it matches
only at the start of a word. transformers' `add_tokens` would also match inside other words.

Repeats within one document count less, and numbers are never added. A WordPiece entry is skipped if
it would give any word of the corpus more pieces. In byte BPE each entry is one more merge, so a
word of four pieces takes three entries.
"""

import heapq
import json
import math
import unicodedata
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate, islice, takewhile
from pathlib import Path

from data_utils.tokenizing.tokenizer import (
    BYTE_BPE,
    SENTENCEPIECE,
    WORDPIECE,
    Tokenizer,
    write_tokenizer,
)
from data_utils.tokenizing.words import Text, Usage, WordCounts, split_words

WORD_MARKERS = {WORDPIECE: "", BYTE_BPE: "Ġ", SENTENCEPIECE: "▁"}  # The marker that starts a word.
MIN_STEM_CHARS = 5  # Shorter stems begin too many ordinary words.
MAX_CHARS = 64  # Longer words are runs of a script without spaces, addresses and the like.
SCORE_MARGIN = (
    1e-6  # A new Unigram entry beats its old pieces by this much log-probability a character.
)


@dataclass
class NewEntry:
    pieces: list[str]  # The old pieces that it joins.
    words: list[str] = field(default_factory=list)  # The corpus words that start with those pieces.
    usage: Usage = field(default_factory=Usage)  # Summed over those words.


def add_words(old: Tokenizer, text: Text, count: int, folder: Path) -> None:
    """Write `old` with up to `count` more entries into `folder`. Every old token keeps its id."""
    usage = WordCounts(text, partial(_words_of, old)).usage
    weights = {word: used.weight for word, used in usage.items()}
    candidates = _candidates(old, usage)
    spec, vocab = old.spec(), old.vocab()
    model = spec["model"]
    if old.kind == BYTE_BPE:
        merges = dict(islice(_merges(candidates), count))
        entries = list(merges)
        # New merges rank after all the old ones, so they only join old tokens.
        model["merges"] += merges.values()
    else:
        entries = list(islice(_best_first(old, candidates, weights), count))
    # Added tokens are numbered after the model's last entry. Move them into the model, or the new
    # entries would shift their ids.
    if old.kind == SENTENCEPIECE:
        scores = dict(model["vocab"])
        model["vocab"] += [[old.piece(id_), 0.0] for id_ in range(len(model["vocab"]), old.size)]
        for entry in entries:
            # It barely beats its old pieces, so it wins only where they stood together before.
            score = sum(scores[piece] for piece in candidates[entry].pieces)
            model["vocab"].append([entry, score + SCORE_MARGIN * len(entry)])
    else:
        model["vocab"] = vocab | {entry: id_ for id_, entry in enumerate(entries, old.size)}
    write_tokenizer(json.dumps(spec), old.config(), folder)


def _words_of(old: Tokenizer, run: str) -> list[str]:
    words = split_words(run, old.backend)
    if old.kind == SENTENCEPIECE:
        # SentencePiece words include trailing punctuation, which is dropped here.
        words = [word[:1] + "".join(takewhile(_is_word_char, word[1:])) for word in words]
    space = WORD_MARKERS[str(old.kind)]
    return [word for word in words if word.startswith(space) and len(word) <= MAX_CHARS]


def _is_word_char(character: str) -> bool:
    return unicodedata.category(character)[0] in "LMN"


def _candidates(old: Tokenizer, usage: dict[str, Usage]) -> dict[str, NewEntry]:
    """Return the common word prefixes that consist of two or more old pieces."""
    from tokenizers import decoders

    vocab, from_bytes = old.vocab(), decoders.ByteLevel()
    prefix = old.backend.model.continuing_subword_prefix if old.kind == WORDPIECE else ""
    candidates: dict[str, NewEntry] = {}
    for word, used in usage.items():
        tokens = old.backend.model.tokenize(word)
        text = from_bytes.decode([word]) if old.kind == BYTE_BPE else word
        if not any(map(str.isalpha, text)) or any(token.id == old.unk_id for token in tokens):
            continue
        pieces = [token.value.removeprefix(prefix) for token in tokens]
        for length, entry in enumerate(accumulate(pieces), 1):
            if entry not in vocab and word.startswith(entry):
                candidate = candidates.setdefault(entry, NewEntry(pieces[:length]))
                if candidate.pieces == pieces[:length]:
                    candidate.words.append(word)
                    candidate.usage.add(used.weight, used.documents)
    return {entry: found for entry, found in candidates.items() if found.usage.is_common}


def _merges(candidates: dict[str, NewEntry]) -> Iterator[tuple[str, list[str]]]:
    """Yield each new entry with the two tokens that it merges, most frequent first.

    BPE joins two at a time, so an entry saves one token, and must follow the one that it extends.
    """
    taken: set[str] = set()
    for entry in sorted(candidates, key=lambda entry: (-candidates[entry].usage.weight, entry)):
        *first, last = candidates[entry].pieces
        left = "".join(first)
        if len(first) == 1 or (left in taken and candidates[left].pieces == first):
            taken.add(entry)
            yield entry, [left, last]


def _best_first(
    old: Tokenizer, candidates: dict[str, NewEntry], weights: dict[str, float]
) -> Iterator[str]:
    """Greedily yield the entry that saves the most tokens, given those already chosen."""
    # For each word, how many old pieces its first token covers so far.
    joined: dict[str, int] = defaultdict(lambda: 1)
    guard = LongestMatch(old, weights) if old.kind == WORDPIECE else None

    def rank(entry: str) -> tuple[float, int, str]:
        candidate = candidates[entry]
        saving = sum(
            weights[word] * max(len(candidate.pieces) - joined[word], 0) for word in candidate.words
        )
        return -saving, -len(entry), entry

    # `sem` may be a word of the corpus, but the old tokens show that it begins many others.
    short = MIN_STEM_CHARS + len(WORD_MARKERS[str(old.kind)])
    prefixes = {token[:end] for token in old.vocab() for end in range(short)}
    queue = sorted(
        rank(entry)
        for entry in candidates
        if len(entry) >= short or (entry in weights and entry not in prefixes)
    )
    while queue:
        before = heapq.heappop(queue)
        entry = before[-1]
        # Lazy greedy selection: savings only decrease, so each is recomputed when it is popped.
        now = rank(entry)
        if now != before:
            heapq.heappush(queue, now)
        elif now[0] and (not guard or guard.admit(entry)):
            for word in candidates[entry].words:
                joined[word] = max(joined[word], len(candidates[entry].pieces))
            yield entry


class LongestMatch:
    """Reject entries that make WordPiece's greedy longest match split a word into more pieces."""

    def __init__(self, old: Tokenizer, words: Iterable[str]) -> None:
        self.old, self.words, self.entries = old.vocab(), sorted(words), set(old.vocab())
        self.prefix = old.backend.model.continuing_subword_prefix

    def admit(self, entry: str) -> bool:
        """Add the entry and return True, unless it would lengthen any word of the corpus."""
        affected = self.words[
            bisect_left(self.words, entry) : bisect_left(self.words, f"{entry}\U0010ffff")
        ]
        self.entries.add(entry)
        if any(
            self._length(word, self.entries) > self._length(word, self.old) for word in affected
        ):
            self.entries.remove(entry)
        return entry in self.entries

    def _length(self, word: str, entries: Container[str], prefix: str = "") -> float:
        for end in range(len(word), 0, -1):
            if prefix + word[:end] in entries:
                return 1 + self._length(word[end:], entries, self.prefix)
        return math.inf if word else 0
