"""ERNIE's discourse task, mined from the corpus: a sentence's opening marker is removed, and predicted."""

from collections.abc import Iterator
from typing import Annotated

import numpy as np

from data_utils.store import SENTENCE_START
from data_utils.support.errors import UserError
from data_utils.support.options import CommaList, setting
from pretrain.tasks.base import Context, Layout, SentenceTask, Task
from pretrain.tasks.skewed import SkewedTask
from pretrain.text.documents import Document, Segment, opening
from pretrain.text.sampler import SHORTEST, Sampler

MARKERS = (
    "However,Therefore,Thus,Moreover,Furthermore,In addition,Additionally,For example,For instance,Instead,"
    "Nevertheless,Meanwhile,Similarly,In contrast,As a result,Consequently,Finally,Later,In fact,Also"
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
        super().set_up(context)
        self.class_names, self.classes = self.options.markers, len(self.options.markers)
        tokenizer = context.tokenizer
        lead = len(tokenizer.encode("a")[0])
        self.spellings: dict[tuple[int, ...], int] = {}
        for label, marker in enumerate(self.options.markers):
            for ids in (
                tokenizer.encode(f"{marker},")[0],
                tokenizer.encode(f"a {marker},")[0][lead:],
            ):
                if self.spellings.setdefault(tuple(ids.tolist()), label) != label:
                    raise UserError(
                        f"discourse_markers: the tokenizer cannot tell '{marker}' from an earlier marker."
                    )
        self.sizes = sorted({len(ids) for ids in self.spellings})
        self.opens = np.zeros(tokenizer.size, bool)
        self.opens[[ids[0] for ids in self.spellings]] = True
        counts = np.ones(self.classes)
        for document in opening(context.stores[0], SAMPLE):
            for _, _, label in self._marked(document, self._candidates(document, 0, len(document))):
                counts[label] += 1
        self.shares = (counts / counts.sum()).tolist()

    def lay_out(self, anchor: Segment, room: int, sampler: Sampler) -> Layout | None:
        document = anchor.document
        starts = self._candidates(document, anchor.start - REACH, anchor.start + REACH)
        before, after = sampler.lengths(room, 2)
        if min(before, after) < SHORTEST:
            return None
        starts = sampler.rng.permutation(starts)  # the nearest would most often stand alone
        for at, end, label in self._marked(document, starts):
            a = Segment(document, max(at - before, 0), at)
            return [a, Segment(document, end, min(end + after, len(document)))], label
        return None

    def _candidates(self, document: Document, start: int, stop: int) -> np.ndarray:
        """The sentence starts whose first token is some marker's."""
        start = max(start, SHORTEST)
        starts = start + np.flatnonzero(document.flags[start:stop] & SENTENCE_START)
        return starts[self.opens[document.tokens[starts]]]

    def _marked(self, document: Document, starts: np.ndarray) -> Iterator[tuple[int, int, int]]:
        """The start, end and label of each marker at these places."""
        for at in starts.tolist():
            for size in self.sizes:
                label = self.spellings.get(tuple(document.tokens[at : at + size].tolist()))
                if label is not None and at + size + SHORTEST <= len(document):
                    yield at, at + size, label
