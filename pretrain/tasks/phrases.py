"""Find the phrases and names that `knowledge` masking masks as a unit.

A phrase is a run of capitalised words, an entry of the user's list, or a frequent n-gram with high
pointwise mutual information (PMI) at every split point. N-grams are mined from a fixed sample of
each corpus, cached with its store, and matched by a rolling hash of their token ids.
"""

import hashlib
import logging
from contextlib import suppress
from pathlib import Path

import numpy as np

from data_utils.store import CAPITAL, SENTENCE_START, WORD_START, Store
from data_utils.support.errors import UserError
from data_utils.support.files import atomic_write, cache_root
from pretrain.tasks.base import Context
from pretrain.text.documents import sample_documents
from pretrain.text.example import Example, Vocabulary

log = logging.getLogger(__name__)

FILE = "phrases-1.npy"  # Increase the number when the mining changes.
SAMPLE_TOKENS = 4_000_000
MAX_MINED_WORDS = 4  # words
MIN_COUNT = 5
MIN_PMI = 5.0  # nats: about 150 times as often as chance
_TOKEN_FACTOR = np.uint64(0x9E3779B97F4A7C15)
_WORD_FACTOR = np.uint64(0xD6E8FEB86659FD93)


class Phrases:
    """The phrase hashes of each training corpus. `listed` is a digest of the user's phrases."""

    def __init__(self, context: Context) -> None:
        file = context.phrase_file
        own = _read_list(Path(file), context.vocabulary) if file else []
        self.longest = max([MAX_MINED_WORDS, *map(len, own)])
        hashes = np.array([_ngrams(words, len(words))[-1][0] for words in own], np.uint64)
        self.listed = hashlib.sha256(np.sort(hashes).tobytes()).hexdigest()
        self.known = {
            store.key: np.union1d(hashes, _load_or_mine(store, context)) for store in context.stores
        }

    def inside(self, example: Example, starts: np.ndarray) -> np.ndarray:
        """Return a mask of the word starts that continue a phrase."""
        at = np.flatnonzero(starts)
        capital = example.flags[at] & CAPITAL != 0
        starts_sentence = example.flags[at] & SENTENCE_START != 0
        joined = np.append(False, capital[1:] & capital[:-1] & ~starts_sentence[1:])
        # Held-out files use the main corpus's phrases.
        store = example.segments[0].document.store
        known = self.known.get(store.key, next(iter(self.known.values())))
        for size, grams in enumerate(_ngrams(_word_hashes(example.ids, at), self.longest)[1:], 2):
            is_known = known.searchsorted(grams, "right") > known.searchsorted(grams)
            for first in np.flatnonzero(is_known).tolist():
                joined[first + 1 : first + size] = True
        inside = np.zeros(len(example), bool)
        inside[at[joined]] = True
        return inside


def _load_or_mine(store: Store, context: Context) -> np.ndarray:
    """Load a corpus's phrases from its store or the cache, and mine them if that fails."""
    places = [store.path / FILE, cache_root(context.cache_dir) / "phrases" / f"{store.key}-{FILE}"]
    for place in places:
        with suppress(OSError, ValueError, EOFError):
            return np.load(place)
    found = _mine(store, context.vocabulary)
    for place in places:
        with suppress(OSError):
            with atomic_write(place) as draft:
                np.save(draft, found)
            return found
    log.warning(
        "The mined phrases cannot be written to %s, so each start finds them again.",
        places[-1].parent,
    )
    return found


def _mine(store: Store, vocabulary: Vocabulary) -> np.ndarray:
    """Return the sorted hashes of the phrases in a sample of the store."""
    is_word = np.zeros(len(vocabulary.is_text), bool)
    for piece, index in vocabulary.tokenizer.vocab().items():
        is_word[index] = vocabulary.is_text[index] and any(map(str.isalnum, piece.lstrip("Ġ▁")))
    documents = list(sample_documents(store, SAMPLE_TOKENS))
    ids = np.concatenate([document.tokens for document in documents])
    flags = np.concatenate([document.flags for document in documents])
    at = np.flatnonzero(flags & (WORD_START | SENTENCE_START))
    is_word = is_word[ids[at]]
    starts_sentence = flags[at] & SENTENCE_START != 0
    found = []
    counts = []  # For each n, the count of the n-gram at each word.
    is_valid = is_word  # Whether that n-gram has no punctuation and is in one sentence.
    for size, grams in enumerate(_ngrams(_word_hashes(ids, at), MAX_MINED_WORDS), 1):
        _, inverse, totals = np.unique(grams, return_inverse=True, return_counts=True)
        counts.append(totals[inverse].astype(np.float64))
        if size > 1:
            is_valid = is_valid[:-1] & is_word[size - 1 :] & ~starts_sentence[size - 1 :]
            independent = [
                counts[cut - 1][: len(grams)] * counts[size - cut - 1][cut:]
                for cut in range(1, size)
            ]
            pmi = np.log(counts[-1] * len(at) / np.max(independent, axis=0))
            found.append(grams[is_valid & (counts[-1] >= MIN_COUNT) & (pmi >= MIN_PMI)])
    return np.unique(np.concatenate(found))


def _word_hashes(ids: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """Return a hash of each word's tokens, given the positions at which words start."""
    offsets = np.arange(len(ids)) - np.repeat(starts, np.diff(starts, append=len(ids)))
    placed = ids.astype(np.uint64) + np.uint64(1) + (offsets.astype(np.uint64) << np.uint64(32))
    mixed = placed * _TOKEN_FACTOR
    return np.add.reduceat((mixed ^ mixed >> np.uint64(29)) * _TOKEN_FACTOR, starts)


def _ngrams(words: np.ndarray, longest: int) -> list[np.ndarray]:
    """Return, for n from 1 to `longest`, the hash of the n-gram that starts at each word."""
    grams = [words]
    for size in range(2, longest + 1):
        grams.append(grams[-1][:-1] * _WORD_FACTOR + words[size - 1 :])
    return grams


def _read_list(path: Path, vocabulary: Vocabulary) -> list[np.ndarray]:
    """Return the word hashes of each phrase in the user's file."""
    try:
        lines = [
            " ".join(line.split())
            for line in path.read_text(encoding="utf-8-sig").splitlines()
            if line.strip()
        ]
    except (OSError, UnicodeError) as error:
        raise UserError(
            f"phrase_file should be a UTF-8 file of one phrase a line: {error}"
        ) from None
    # Byte-level tokenizers give a word other ids after a space.
    encoded = vocabulary.tokenizer.encode_batch([*lines, *(f"a {line}" for line in lines)])
    phrases = []
    for number, (ids, flags) in enumerate(encoded):
        if len(ids):
            words = _word_hashes(ids, np.union1d([0], np.flatnonzero(flags & WORD_START)))
            phrases.append(words[1:] if number >= len(lines) else words)
    return [words for words in phrases if len(words) > 1]
