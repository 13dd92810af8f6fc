"""Sentences for tagging, as rows of pieces. A long sentence becomes several rows that overlap.

A word's first piece gives its tag. Its other pieces learn to continue that tag, so that a stock
pipeline, which reads every piece, finds whole entities.
"""

from collections.abc import Iterator, Sequence
from itertools import chain, pairwise
from typing import Any

import numpy as np

from glue_eval.encoding.rows import IGNORED, Encoded


class EncodedWords(Encoded):
    """Its answers are those of words, counted through all the sentences."""

    def __init__(
        self, sentences: Sequence[tuple[str, ...]], tokenizer: Any, max_length: int
    ) -> None:
        pieces = _pieces_of_words(sentences, tokenizer)
        counts = np.array(list(map(len, pieces)))
        firsts = np.cumsum(counts) - counts
        stream = np.fromiter(chain.from_iterable(pieces), np.int32)
        # A piece's place among the targets is twice its word's number, plus 1 after the first.
        places = np.repeat(2 * np.arange(len(pieces)) + 1, counts)
        places[firsts] -= 1

        head, tail = _frame(tokenizer, sentences[0])
        bounds = np.append(firsts, len(stream))[np.cumsum([0, *map(len, sentences)])]
        ids, owned = [], []
        for begin, end in pairwise(bounds):
            for seen, own in _windows(begin, end, max_length - len(head) - len(tail)):
                ids.append(np.concatenate([head, stream[seen], tail]))
                before = len(head) + own.start - seen.start
                after = len(tail) + seen.stop - own.stop
                owned += [np.full(before, -1), places[own], np.full(after, -1)]
        fields = {"input_ids": np.concatenate(ids)}
        super().__init__(fields, list(map(len, ids)), tokenizer.pad_token_id, max_length)
        # A control token, and a piece that is only context, have the place -1.
        self.places = np.concatenate(owned)
        self.targets_per_row = len(stream) / len(ids)

    def targets(self, labels: np.ndarray, rows: np.ndarray, shape: Sequence[int]) -> np.ndarray:
        places = self.padded(self.places, rows, shape[1], -1)
        return np.where(places < 0, IGNORED, labels[places])

    def answers(self, rows: np.ndarray, outputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        places = self.padded(self.places, rows, outputs.shape[1], -1)
        is_first = places % 2 == 0
        return places[is_first] // 2, outputs[is_first]


def _pieces_of_words(sentences: Sequence[tuple[str, ...]], tokenizer: Any) -> list[list[int]]:
    """Each word's pieces, as in running text. A word that has none is the unknown token."""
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
    """The control tokens before a text, and those after it."""
    probe = tokenizer(f"a {words[0]}", return_special_tokens_mask=True, verbose=False)
    ids = np.array(probe["input_ids"], np.int32)
    text = np.flatnonzero(np.array(probe["special_tokens_mask"]) == 0)
    return ids[: text[0]], ids[text[-1] + 1 :]


def _windows(begin: int, end: int, room: int) -> Iterator[tuple[slice, slice]]:
    """The pieces that each row sees, and those that it answers for, with context at each cut."""
    margin, done = room // 4, begin
    while done < end:
        start = max(begin, min(done - margin, end - room))
        stop = min(start + room, end)
        own = slice(done, end if stop == end else stop - margin)
        yield slice(start, stop), own
        done = own.stop
