"""Encode text as token ids and flags, several times faster than the tokenizer alone.

Most words in a corpus are repeats, so each distinct word is tokenised once and cached. Encoding a
batch then takes one dictionary lookup per word, plus array operations. A token is represented by a
*code*: `id << FLAG_BITS | flags`.
"""

import json
import string
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import chain, compress, count, islice
from typing import Any

import numpy as np

from data_utils.readers.sentences import split_sentences

WORD_START = 1  # After white space. Each punctuation mark and each CJK character is a word too.
CAPITAL = 2  # The token's first non-space character is upper case in the raw text.
SENTENCE_START = 4
FLAG_BITS = 3
FLAG_MASK = (1 << FLAG_BITS) - 1

MAX_CACHED_WORDS = 200_000
MAX_CACHED_WORD_CHARS = 40
CHUNK_WORDS = 500
# A longer sentence is text without full stops, and is cut into runs of about RUN_TOKENS.
MAX_SENTENCE_TOKENS = 256
RUN_TOKENS = 48

# Markers among the words. Valid text has no lone surrogates, so they cannot collide with a word.
_NEW_DOCUMENT, _NEW_SENTENCE = "\ud800\ud800", "\ud800\ud801"
_UNSPACED = "\t"  # Prefixed to a word that has no space before it.
_DOCUMENT_CODE, _SENTENCE_CODE = 0xFFFFFFFF, 0xFFFFFFFE

_KNOWN, _UPPER, _OWN_WORD = 1, 2, 4
_CJK = ((0x3400, 0x4DBF), (0x4E00, 0x9FFF), (0xF900, 0xFAFF), (0x20000, 0x323AF))


class Coder:
    def __init__(self, spec: dict[str, Any], special_tokens: Iterable[str]) -> None:
        from tokenizers import Tokenizer

        spec = spec | {"post_processor": None}
        specials = set(special_tokens)
        # BERT's tokenizers split off punctuation. Doing that first halves the number of new words.
        self._punctuation = ',.()";:' if _splits_at_punctuation(spec, specials) else ""
        _rename_special_tokens(spec, specials)
        self._backend = Tokenizer.from_str(json.dumps(spec))
        # Byte BPE must see the space before a word. WordPiece ignores it, and SentencePiece adds
        # its own.
        a, b, both = (self._backend.encode(text).ids for text in ("a", "b", "a b"))
        self._space = "" if a + b == both else " "
        self._bare_spaces = [
            id_ for id_ in map(self._backend.token_to_id, "▁Ġ" if self._space else "▁") if id_
        ]
        self._char_classes = np.zeros(
            0x110000, np.uint8
        )  # Indexed by code point, and filled lazily.
        # Word n has the codes from _bounds[n] to _bounds[n + 1]. A new word gets the next number
        # when it is looked up.
        self._numbers: defaultdict[str, int] = defaultdict(
            None, {_NEW_DOCUMENT: 0, _NEW_SENTENCE: 1}
        )
        self._numbers.default_factory = self._numbers.__len__
        self._codes = np.array([_DOCUMENT_CODE, _SENTENCE_CODE], np.uint32)
        self._bounds = np.arange(3)

    def encode(
        self, paragraphs: Sequence[tuple[bool, str]], presplit: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the token codes, and the positions at which documents start.

        Each paragraph is (starts a document, text). With `presplit`, each is a single sentence.
        """
        split = self._spaced_words if self._space else self._words
        marked = self._look_up(split(paragraphs, presplit))
        is_token = marked < _SENTENCE_CODE
        codes = marked[is_token]
        marks = np.flatnonzero(~is_token)
        positions = marks - np.arange(len(marks))
        codes[positions[positions < len(codes)]] |= SENTENCE_START
        if not presplit:
            _cut_long_sentences(codes, positions)
        return codes, positions[marked[marks] == _DOCUMENT_CODE]

    def _words(self, paragraphs: Sequence[tuple[bool, str]], presplit: bool) -> list[str]:
        texts = []
        for starts_document, paragraph in paragraphs:
            if starts_document:
                texts.append(_NEW_DOCUMENT)
            texts += (
                _NEW_SENTENCE,
                paragraph if presplit else f" {_NEW_SENTENCE} ".join(split_sentences(paragraph)),
            )
        text = " ".join(texts)
        for mark in self._punctuation:
            text = text.replace(mark, f" {mark} ")
        return text.split()

    def _spaced_words(self, paragraphs: Sequence[tuple[bool, str]], presplit: bool) -> list[str]:
        """Like `_words`, for a tokenizer that must know which words have no space before them."""
        words: list[str] = []
        for starts_document, paragraph in paragraphs:
            if starts_document:
                words.append(_NEW_DOCUMENT)
            spaced = not starts_document
            for sentence in [paragraph] if presplit else split_sentences(paragraph):
                if found := sentence.split():
                    if not spaced and (starts_document or not sentence[0].isspace()):
                        found[0] = _UNSPACED + found[0]
                    words.append(_NEW_SENTENCE)
                    words += found
                spaced, starts_document = sentence[-1:].isspace(), False
        return words

    def _look_up(self, words: list[str]) -> np.ndarray:
        # Words seen early tend to be frequent, so evict the newest.
        known = len(self._bounds) - 1
        if known > MAX_CACHED_WORDS:
            known = MAX_CACHED_WORDS * 3 // 4
            self._evict_from(known)
        numbers = np.fromiter(map(self._numbers.__getitem__, words), np.int64, len(words))
        new = list(islice(reversed(self._numbers), len(self._numbers) - known))[::-1]
        if new:
            runs = [
                self._tokenise(new[at : at + CHUNK_WORDS]) for at in range(0, len(new), CHUNK_WORDS)
            ]
            codes, lengths = map(np.concatenate, zip(*runs, strict=True))
            self._append(codes, lengths)
        starts = self._bounds[numbers]
        sizes = self._bounds[numbers + 1] - starts
        found = self._codes[
            np.repeat(starts - np.cumsum(sizes) + sizes, sizes) + np.arange(sizes.sum())
        ]
        if max(map(len, new), default=0) > MAX_CACHED_WORD_CHARS:
            is_short = [len(word) <= MAX_CACHED_WORD_CHARS for word in new]
            self._evict_from(known)
            self._numbers.update(zip(compress(new, is_short), count(known)))
            self._append(codes[np.repeat(is_short, lengths)], lengths[is_short])
        return found

    def _append(self, codes: np.ndarray, lengths: np.ndarray) -> None:
        self._bounds = np.append(self._bounds, len(self._codes) + np.cumsum(lengths))
        self._codes = np.append(self._codes, codes)

    def _evict_from(self, number: int) -> None:
        for _ in range(len(self._numbers) - number):
            self._numbers.popitem()
        self._bounds, self._codes = self._bounds[: number + 1], self._codes[: self._bounds[number]]

    def _tokenise(self, words: list[str]) -> tuple[np.ndarray, np.ndarray]:
        """Tokenise each word independently. Return all the codes, and each word's token count."""
        if self._space:
            words = [word[1:] if word[0] == _UNSPACED else " " + word for word in words]
        # BERT's tokenizers are twice as fast on one joined text. The gap is two spaces, because a
        # single space could complete a renamed special token.
        gap = "  " if self._punctuation else ""
        text = gap.join(words)
        starts = np.cumsum([0, *map(len, words)]) + len(gap) * np.arange(len(words) + 1)
        encoding = self._backend.encode(
            text if gap else words, is_pretokenized=not gap, add_special_tokens=False
        )
        ids = np.array(encoding.ids, np.uint32)
        spans = np.fromiter(chain.from_iterable(encoding.offsets), np.int64, 2 * len(ids)).reshape(
            -1, 2
        )
        if gap:
            word = starts.searchsorted(spans[:, 0], "right") - 1
        else:
            word = np.array(encoding.word_ids, np.int64)
            spans += starts[word, None]

        # Each token's first and last character, as indices into the text.
        characters = np.frombuffer(f"{text} ".encode("utf-32-le"), np.uint32)
        first = spans[:, 0] + (characters[spans[:, 0]] == ord(" "))
        last = np.maximum(spans[:, 1] - 1, first)

        char_classes = self._classify(characters)
        own_word = (char_classes & _OWN_WORD) > 0
        # This counter increases on each side of a punctuation mark or a CJK character.
        unit = np.cumsum(own_word | np.roll(own_word, 1))
        starts_word = np.ones(len(ids), bool)
        starts_word[1:] = (word[1:] != word[:-1]) | (unit[first[1:]] > unit[last[:-1]])
        capital = ((char_classes[first] & _UPPER) > 0) & ~np.isin(ids, self._bare_spaces)

        codes = (ids << FLAG_BITS | starts_word * WORD_START | capital * CAPITAL).astype(np.uint32)
        return codes, np.bincount(word, minlength=len(words))

    def _classify(self, characters: np.ndarray) -> np.ndarray:
        for point in set(characters[self._char_classes[characters] == 0].tolist()):
            character = chr(point)
            mark = character in string.punctuation or unicodedata.category(character).startswith(
                "P"
            )
            own_word = mark or any(low <= point <= high for low, high in _CJK)
            self._char_classes[point] = _KNOWN | character.isupper() * _UPPER | own_word * _OWN_WORD
        return self._char_classes[characters]


def _splits_at_punctuation(spec: dict[str, Any], specials: set[str]) -> bool:
    steps = [(spec[step] or {}).get("type") for step in ("normalizer", "pre_tokenizer")]
    has_added_words = any(token["content"] not in specials for token in spec["added_tokens"])
    return steps == ["BertNormalizer", "BertPreTokenizer"] and not has_added_words


def _rename_special_tokens(spec: dict[str, Any], specials: set[str]) -> None:
    """Rename the special tokens to contain a space, so that no word of the text can match one.

    The library's option for this does not cover SentencePiece models, which also have `<s>` as an
    ordinary piece.
    """
    model = spec["model"]
    if "merges" in model:  # A token that a merge produces must keep its name.
        specials -= {
            "".join(merge.split(" ") if isinstance(merge, str) else merge)
            for merge in model["merges"]
        }

    def renamed(token: str) -> str:
        return f"{token} control" if token in specials else token

    if isinstance(model["vocab"], dict):
        model["vocab"] = {renamed(token): id_ for token, id_ in model["vocab"].items()}
    else:
        model["vocab"] = [[renamed(token), score] for token, score in model["vocab"]]
    if model.get("unk_token"):
        model["unk_token"] = renamed(model["unk_token"])
    for added in spec["added_tokens"]:
        added["content"] = renamed(added["content"])


def _cut_long_sentences(codes: np.ndarray, starts: np.ndarray) -> None:
    bounds = np.append(starts, len(codes))
    for at in np.flatnonzero(np.diff(bounds) > MAX_SENTENCE_TOKENS):
        sentence = codes[bounds[at] : bounds[at + 1]]
        words = np.flatnonzero(sentence & WORD_START)
        cuts = np.searchsorted(
            words, np.arange(RUN_TOKENS, len(sentence) - RUN_TOKENS // 2, RUN_TOKENS)
        )
        sentence[words[cuts[cuts < len(words)]]] |= SENTENCE_START
