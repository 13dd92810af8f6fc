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
from pretrain.text.sampler import SHORTEST, TextSource

MARKERS = (
    "However,Therefore,Thus,Moreover,Furthermore,In addition,Additionally,For example,"
    "For instance,Instead,Nevertheless,Meanwhile,Similarly,In contrast,As a result,Consequently,"
    "Finally,Later,In fact,Also"
)
REACH = 8192  # tokens searched on each side of the anchor
SAMPLE = 2_000_000  # tokens in which the markers are counted


class Discourse(SkewedTask, SentenceTask):
    """Which marker opened B?"""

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
        # A byte-level tokenizer spells a word in another way after a space.
        lead = len(tokenizer.encode("a")[0])
        self.spellings: dict[tuple[int, ...], int] = {}
        for label, marker in enumerate(self.class_names):
            alone, _ = tokenizer.encode(f"{marker},")
            after_word, _ = tokenizer.encode(f"a {marker},")
            for ids in (alone, after_word[lead:]):
                if self.spellings.setdefault(tuple(ids.tolist()), label) != label:
                    raise UserError(
                        f"discourse_markers: the tokenizer cannot tell '{marker}' from an earlier "
                        "marker."
                    )
        self.sizes = sorted({len(ids) for ids in self.spellings})
        self.opens_marker = np.isin(np.arange(tokenizer.size), [ids[0] for ids in self.spellings])
        counts = np.ones(self.classes)
        for document in sample_documents(context.stores[0], SAMPLE):
            starts = self._candidates(document, 0, len(document))
            for _, _, label in self._markers(document, starts):
                counts[label] += 1
        self.shares = (counts / counts.sum()).tolist()

    def views(self, source: TextSource, rng: np.random.Generator) -> list[Example]:
        document = source.anchor.document
        before, after = source.sampler.lengths(source.rooms[0], 2)
        if min(before, after) < SHORTEST:
            return []
        near = self._candidates(document, source.anchor.start - REACH, source.anchor.start + REACH)
        # The nearest marker would most often be one that stands alone, so any is taken.
        for start, stop, label in self._markers(document, rng.permutation(near)):
            a = Segment(document, max(start - before, 0), start)
            b = Segment(document, stop, min(stop + after, len(document)))
            return self.labelled_example(source, [a, b], label)
        return []

    def _candidates(self, document: Document, start: int, stop: int) -> np.ndarray:
        """The sentence starts whose first token is some marker's."""
        start = max(start, SHORTEST)
        starts = start + np.flatnonzero(document.flags[start:stop] & SENTENCE_START)
        return starts[self.opens_marker[document.tokens[starts]]]

    def _markers(self, document: Document, starts: np.ndarray) -> Iterator[tuple[int, int, int]]:
        """The start, stop and label of each marker at these places."""
        for at in starts.tolist():
            for size in self.sizes:
                label = self.spellings.get(tuple(document.tokens[at : at + size].tolist()))
                if label is not None and at + size + SHORTEST <= len(document):
                    yield at, at + size, label
