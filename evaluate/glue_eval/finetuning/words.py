"""Sentences for tagging, as rows of pieces. A sentence that is too long for a row becomes several that overlap.

A word's first piece gives its tag. Its other pieces learn to continue that tag, so that a stock pipeline, which reads
every piece, finds whole entities.
"""

from collections.abc import Iterator, Sequence
from itertools import chain, pairwise
from typing import Any

import numpy as np

from glue_eval.finetuning.batches import IGNORED, Encoded
from glue_eval.reading.entities import JOINER


class EncodedWords(Encoded):
    """Its answers are those of words, counted through all the sentences."""

    def __init__(
        self, sentences: Sequence[tuple[str, ...]], tokenizer: Any, max_length: int
    ) -> None:
        pieces = _pieces_of_words(sentences, tokenizer)
        counts = np.array(list(map(len, pieces)))
        firsts = np.cumsum(counts) - counts
        stream = np.fromiter(chain.from_iterable(pieces), np.int32)
        # Each piece's place in the list of labels: twice its word's number, and one more unless it is the first.
        places = np.repeat(2 * np.arange(len(pieces)) + 1, counts)
        places[firsts] -= 1

        head, tail = _frame(tokenizer, sentences[0])
        bounds = np.append(firsts, len(stream))[np.cumsum([0, *map(len, sentences)])]
        ids, owned = [], []
        for begin, end in pairwise(bounds):
            for seen, own in _windows(begin, end, max_length - len(head) - len(tail)):
                ids.append(np.concatenate([head, stream[seen], tail]))
                owned.append(np.full(len(ids[-1]), -1))
                owned[-1][len(head) + own.start - seen.start :][: own.stop - own.start] = places[
                    own
                ]
        super().__init__(
            {"input_ids": np.concatenate(ids)},
            list(map(len, ids)),
            tokenizer.pad_token_id,
            max_length,
        )
        self.places = np.concatenate(
            owned
        )  # -1 for a control token, and for a piece that is only context
        self.targets_per_row = len(stream) / len(ids)

    def targets(self, labels: np.ndarray, rows: np.ndarray, shape: Sequence[int]) -> np.ndarray:
        places = self.padded(self.places, rows, shape[1], -1)
        return np.where(places < 0, IGNORED, labels[places])

    def answers(self, rows: np.ndarray, outputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        places = self.padded(self.places, rows, outputs.shape[1], -1)
        is_first = places % 2 == 0
        return places[is_first] // 2, outputs[is_first]


def piece_labels(sentences: Sequence[str], classes: Sequence[str]) -> list[int]:
    """Two classes for each word: that of its first piece, and that of the others."""
    numbers = {tag: number for number, tag in enumerate(classes)}
    continued = {
        tag: numbers.get(f"I{tag[1:]}" if tag != "O" else tag, numbers[tag]) for tag in classes
    }
    return [
        number
        for tags in sentences
        for tag in tags.split(JOINER)
        for number in (numbers[tag], continued[tag])
    ]


def _pieces_of_words(sentences: Sequence[tuple[str, ...]], tokenizer: Any) -> list[list[int]]:
    """As in the sentence written out with spaces. A word that the tokenizer drops is unknown, and still gets a tag."""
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
    ids, text = (
        np.array(probe["input_ids"], np.int32),
        np.flatnonzero(np.array(probe["special_tokens_mask"]) == 0),
    )
    return ids[: text[0]], ids[text[-1] + 1 :]


def _windows(begin: int, end: int, room: int) -> Iterator[tuple[slice, slice]]:
    """The pieces that each row sees, and those that it answers for. A cut leaves a quarter of a row as context."""
    margin, done = room // 4, begin
    while done < end:
        start = max(begin, min(done - margin, end - room))
        stop = min(start + room, end)
        own = slice(done, end if stop == end else stop - margin)
        yield slice(start, stop), own
        done = own.stop
