"""Tokenise sentences for tagging. A long sentence is split into overlapping windows.

A word's tag is predicted at its first subword. The other subwords are trained to continue that tag,
so that transformers' pipeline, which reads every subword, finds complete entities.
"""

from collections.abc import Sequence
from itertools import chain, pairwise
from typing import Any

import numpy as np

from backbones.encoding.rows import IGNORED, Encoded
from backbones.rows import windows


class EncodedWords(Encoded):
    """Tokenised sentences with one prediction per word, in order across all sentences."""

    def __init__(
        self, sentences: Sequence[tuple[str, ...]], tokenizer: Any, max_length: int
    ) -> None:
        pieces = _pieces_of_words(sentences, tokenizer)
        counts = np.array(list(map(len, pieces)))
        firsts = np.cumsum(counts) - counts
        stream = np.fromiter(chain.from_iterable(pieces), np.int32)
        # A subword's index in the targets is twice its word's index, plus 1 unless it comes first.
        places = np.repeat(2 * np.arange(len(pieces)) + 1, counts)
        places[firsts] -= 1

        head, tail = _frame(tokenizer, sentences[0])
        bounds = np.append(firsts, len(stream))[np.cumsum([0, *map(len, sentences)])]
        width = max_length - len(head) - len(tail)
        margin = width // 4  # The context on each side of a boundary between two windows.
        ids, owned = [], []
        for begin, end in pairwise(bounds):
            starts = begin + np.array(windows(end - begin, width, 2 * margin))
            # Each window predicts the tokens between two of these, and the last one is moved back
            # to fill its row.
            cuts = [begin, *starts[1:] + margin, end]
            starts[-1] = max(begin, end - width)
            for start, (first, last) in zip(starts, pairwise(cuts), strict=True):
                stop = min(start + width, end)
                ids.append(np.concatenate([head, stream[start:stop], tail]))
                before, after = len(head) + first - start, len(tail) + stop - last
                owned += [np.full(before, -1), places[first:last], np.full(after, -1)]
        fields = {"input_ids": np.concatenate(ids)}
        super().__init__(fields, list(map(len, ids)), tokenizer.pad_token_id, max_length)
        # Special tokens, and subwords that serve only as context, have the index -1.
        self.places = np.concatenate(owned)
        self.targets_per_row = len(stream) / len(ids)

    def targets(
        self, labels: np.ndarray, rows: np.ndarray | None = None, width: int = 0
    ) -> np.ndarray:
        places = self.places if rows is None else self.padded(self.places, rows, width, -1)
        return np.where(places < 0, IGNORED, labels[places])

    def answers(self, outputs: np.ndarray) -> np.ndarray:
        return outputs[self.places % 2 == 0]


def _pieces_of_words(sentences: Sequence[tuple[str, ...]], tokenizer: Any) -> list[list[int]]:
    """Tokenise each word as in running text. A word with no tokens gets the unknown token."""
    words = [
        f" {word}" if at else word for sentence in sentences for at, word in enumerate(sentence)
    ]
    distinct = list(dict.fromkeys(words))
    encoded = tokenizer(
        distinct, add_special_tokens=False, return_attention_mask=False, verbose=False
    )["input_ids"]
    unknown = tokenizer.pad_token_id if tokenizer.unk_token_id is None else tokenizer.unk_token_id
    pieces = dict(zip(distinct, encoded, strict=True))
    return [pieces[word] or [unknown] for word in words]


def _frame(tokenizer: Any, words: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
    """Return the special tokens that precede a text, and those that follow it."""
    probe = tokenizer(f"a {words[0]}", return_special_tokens_mask=True, verbose=False)
    ids = np.array(probe["input_ids"], np.int32)
    text = np.flatnonzero(np.array(probe["special_tokens_mask"]) == 0)
    return ids[: text[0]], ids[text[-1] + 1 :]
