"""Gives a token each to the words and stems that cost a corpus the most.

An entry joins the first pieces of a word. It goes into the tokenizer's own model, and matches only
where a word starts. transformers' `add_tokens` would cut it out of the middle of other words too.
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

SPACES = {WORDPIECE: "", BYTE_BPE: "Ġ", SENTENCEPIECE: "▁"}  # What a word begins with.
MIN_STEM_CHARS = 5  # Shorter stems begin too many ordinary words.
MAX_CHARS = 64  # Longer words are runs of a script without spaces, addresses and the like.
EDGE = 1e-6  # A new Unigram entry beats its old pieces by this much log-probability a character.


@dataclass
class Candidate:
    pieces: list[str]  # The old pieces that it joins.
    words: list[str] = field(default_factory=list)  # Of the corpus, that begin with those.
    usage: Usage = field(default_factory=Usage)  # Of those words together.


def add_words(old: Tokenizer, text: Text, count: int, folder: Path) -> None:
    """Write `old` with up to `count` more entries into `folder`. Every old token keeps its id."""
    usage = WordCounts(text, partial(_words_of, old)).usage
    weights = {word: used.weight for word, used in usage.items()}
    candidates = _candidates(old, usage)
    spec, vocab = json.loads(old.backend.to_str()), old.vocab()
    model = spec["model"]
    if old.kind == BYTE_BPE:
        merges = dict(islice(_merges(candidates), count))
        entries = list(merges)
        # They follow all the old merges, so they move no old boundary.
        model["merges"] += merges.values()
    else:
        entries = list(islice(_best_first(old, candidates, weights), count))
    # Added tokens are numbered on from the model's last entry. They join the model here, since the
    # new entries would move them otherwise.
    if old.kind == SENTENCEPIECE:
        scores = dict(model["vocab"])
        model["vocab"] += [[old.piece(id_), 0.0] for id_ in range(len(model["vocab"]), old.size)]
        for entry in entries:
            # It barely beats its old pieces, so it wins only where they stood together before.
            score = sum(scores[piece] for piece in candidates[entry].pieces)
            model["vocab"].append([entry, score + EDGE * len(entry)])
    else:
        model["vocab"] = vocab | {entry: id_ for id_, entry in enumerate(entries, old.size)}
    write_tokenizer(json.dumps(spec), old.config(), folder)


def _words_of(old: Tokenizer, run: str) -> list[str]:
    words = split_words(run, old.backend)
    if old.kind == SENTENCEPIECE:
        # Its words reach to the next space, with their punctuation.
        words = [word[:1] + "".join(takewhile(_spells, word[1:])) for word in words]
    space = SPACES[str(old.kind)]
    return [word for word in words if word.startswith(space) and len(word) <= MAX_CHARS]


def _spells(character: str) -> bool:
    return unicodedata.category(character)[0] in "LMN"


def _candidates(old: Tokenizer, usage: dict[str, Usage]) -> dict[str, Candidate]:
    """The common beginnings of words that are two or more old pieces, and no token yet."""
    from tokenizers import decoders

    vocab, from_bytes = old.vocab(), decoders.ByteLevel()
    prefix = old.backend.model.continuing_subword_prefix if old.kind == WORDPIECE else ""
    candidates: dict[str, Candidate] = {}
    for word, used in usage.items():
        tokens = old.backend.model.tokenize(word)
        text = from_bytes.decode([word]) if old.kind == BYTE_BPE else word
        if not any(map(str.isalpha, text)) or any(token.id == old.unk_id for token in tokens):
            continue
        pieces = [token.value.removeprefix(prefix) for token in tokens]
        for length, entry in enumerate(accumulate(pieces), 1):
            if entry not in vocab and word.startswith(entry):
                candidate = candidates.setdefault(entry, Candidate(pieces[:length]))
                if candidate.pieces == pieces[:length]:
                    candidate.words.append(word)
                    candidate.usage.add(used.weight, used.documents)
    return {entry: one for entry, one in candidates.items() if one.usage.is_common}


def _merges(candidates: dict[str, Candidate]) -> Iterator[tuple[str, list[str]]]:
    """New entries with the two tokens that each joins, the heaviest first.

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
    old: Tokenizer, candidates: dict[str, Candidate], weights: dict[str, float]
) -> Iterator[str]:
    """Again and again, the entry that saves the most tokens on top of those before it."""
    # How many of a word's old pieces its first token covers by now.
    joined: dict[str, int] = defaultdict(lambda: 1)
    guard = LongestMatch(old, weights) if old.kind == WORDPIECE else None

    def rank(entry: str) -> tuple[float, int, str]:
        candidate = candidates[entry]
        saving = sum(
            weights[word] * max(len(candidate.pieces) - joined[word], 0) for word in candidate.words
        )
        return -saving, -len(entry), entry

    # `sem` may be a word of the corpus, but the old tokens show that it begins many others.
    short = MIN_STEM_CHARS + len(SPACES[str(old.kind)])
    beginnings = {token[:end] for token in old.vocab() for end in range(short)}
    queue = sorted(
        rank(entry)
        for entry in candidates
        if len(entry) >= short or (entry in weights and entry not in beginnings)
    )
    while queue:
        before = heapq.heappop(queue)
        entry = before[-1]
        # Savings only fall, so each is worked out afresh when its turn comes.
        now = rank(entry)
        if now != before:
            heapq.heappush(queue, now)
        elif now[0] and (not guard or guard.admit(entry)):
            for word in candidates[entry].words:
                joined[word] = max(joined[word], len(candidates[entry].pieces))
            yield entry


class LongestMatch:
    """WordPiece takes the longest entry that fits, so a new one may cut words at a new place."""

    def __init__(self, old: Tokenizer, words: Iterable[str]) -> None:
        self.old, self.words, self.entries = old.vocab(), sorted(words), set(old.vocab())
        self.prefix = old.backend.model.continuing_subword_prefix

    def admit(self, entry: str) -> bool:
        """Take the entry, unless it gives any word of the corpus more pieces."""
        begun = self.words[
            bisect_left(self.words, entry) : bisect_left(self.words, f"{entry}\U0010ffff")
        ]
        self.entries.add(entry)
        if any(self._length(word, self.entries) > self._length(word, self.old) for word in begun):
            self.entries.remove(entry)
        return entry in self.entries

    def _length(self, word: str, entries: Container[str], prefix: str = "") -> float:
        for end in range(len(word), 0, -1):
            if prefix + word[:end] in entries:
                return 1 + self._length(word[end:], entries, self.prefix)
        return math.inf if word else 0
