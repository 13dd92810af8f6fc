"""ERNIE's discourse task: a sentence's opening marker is removed, and predicted."""

from collections.abc import Iterator
from typing import Annotated

import numpy as np

from data_utils.store import SENTENCE_START
from data_utils.support.errors import UserError
from data_utils.support.options import CommaList, setting
from pretrain.tasks.base import Context, SentenceTask, Task
from pretrain.tasks.skewed import SkewedTask
from pretrain.text.documents import Document, Segment, sample_documents
from pretrain.text.example import Example
from pretrain.text.sampler import MIN_SEGMENT_TOKENS, TextSource

MARKERS = (
    "However,Therefore,Thus,Moreover,Furthermore,In addition,Additionally,For example,"
    "For instance,Instead,Nevertheless,Meanwhile,Similarly,In contrast,As a result,Consequently,"
    "Finally,Later,In fact,Also"
)
SEARCH_TOKENS = 8192  # Tokens searched on each side of the anchor.
SAMPLE_TOKENS = 2_000_000  # Tokens in which markers are counted, to estimate the class priors.


class Discourse(SkewedTask, SentenceTask):
    """Which discourse marker was removed from the start of B?"""

    name = "discourse"
    needs = "sentences that open with one of discourse_markers and a comma"

    class Options(Task.Options):
        markers: Annotated[list[str], CommaList] = setting(
            MARKERS.split(","),
            "the sentence openers that `discourse` predicts, without their comma",
            min_length=2,
        )

    options: Options

    def set_up(self, context: Context) -> None:
        self.class_names = self.options.markers
        self.classes = len(self.class_names)
        tokenizer = context.tokenizer
        # A byte-level tokenizer gives a word different ids after a space.
        lead = len(tokenizer.encode("a")[0])
        self.label_of_ids: dict[tuple[int, ...], int] = {}
        for label, marker in enumerate(self.class_names):
            alone, _ = tokenizer.encode(f"{marker},")
            after_word, _ = tokenizer.encode(f"a {marker},")
            for ids in (alone, after_word[lead:]):
                if self.label_of_ids.setdefault(tuple(ids.tolist()), label) != label:
                    raise UserError(
                        f"discourse_markers: the tokenizer cannot tell '{marker}' from an earlier "
                        "marker."
                    )
        self.sizes = sorted({len(ids) for ids in self.label_of_ids})
        self.starts_marker = np.isin(
            np.arange(tokenizer.size), [ids[0] for ids in self.label_of_ids]
        )
        counts = np.ones(self.classes)
        for document in sample_documents(context.stores[0], SAMPLE_TOKENS):
            starts = self._candidates(document, 0, len(document))
            for _, _, label in self._markers(document, starts):
                counts[label] += 1
        self.shares = (counts / counts.sum()).tolist()

    def views(self, source: TextSource, rng: np.random.Generator) -> list[Example]:
        document = source.anchor.document
        before, after = source.sampler.lengths(source.rooms[0], 2)
        if min(before, after) < MIN_SEGMENT_TOKENS:
            return []
        near = self._candidates(
            document, source.anchor.start - SEARCH_TOKENS, source.anchor.start + SEARCH_TOKENS
        )
        # Pick a random marker: taking the nearest would favour isolated ones.
        for start, stop, label in self._markers(document, rng.permutation(near)):
            a = Segment(document, max(start - before, 0), start)
            b = Segment(document, stop, min(stop + after, len(document)))
            return self.labelled_example(source, [a, b], label)
        return []

    def _candidates(self, document: Document, start: int, stop: int) -> np.ndarray:
        """Return the sentence starts whose first token could begin a marker."""
        start = max(start, MIN_SEGMENT_TOKENS)
        starts = start + np.flatnonzero(document.flags[start:stop] & SENTENCE_START)
        return starts[self.starts_marker[document.tokens[starts]]]

    def _markers(self, document: Document, starts: np.ndarray) -> Iterator[tuple[int, int, int]]:
        """Yield (start, stop, label) for each marker found at these positions."""
        for at in starts.tolist():
            for size in self.sizes:
                label = self.label_of_ids.get(tuple(document.tokens[at : at + size].tolist()))
                if label is not None and at + size + MIN_SEGMENT_TOKENS <= len(document):
                    yield at, at + size, label
