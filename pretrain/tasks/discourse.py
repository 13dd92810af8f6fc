"""ERNIE's discourse task, mined from the corpus: a sentence's opening marker is removed, and predicted."""

from typing import Annotated

import numpy as np

from data_utils.store import SENTENCE_START
from data_utils.support.errors import UserError
from data_utils.support.options import CommaList, setting
from pretrain.tasks.base import Context, Layout, SentenceTask, Task
from pretrain.text.documents import Segment
from pretrain.text.sampler import SHORTEST, Sampler

MARKERS = (
    "However,Therefore,Thus,Moreover,Furthermore,In addition,Additionally,For example,For instance,Instead,"
    "Nevertheless,Meanwhile,Similarly,In contrast,As a result,Consequently,Finally,Later,In fact,Also"
)
REACH = 8192  # tokens searched on each side of the anchor


class Discourse(SentenceTask):
    """Which marker opened B?"""

    name = "discourse"
    needs = "sentences that open with one of discourse_markers and a comma"

    class Options(Task.Options):
        markers: Annotated[list[str], CommaList] = setting(
            MARKERS.split(","), "the sentence openers that `discourse` predicts, without their comma", min_length=2
        )

    options: Options

    def set_up(self, context: Context) -> None:
        self.class_names, self.classes = self.options.markers, len(self.options.markers)
        tokenizer = context.tokenizer
        lead = len(tokenizer.encode("a")[0])
        self.spellings: dict[tuple[int, ...], int] = {}
        for label, marker in enumerate(self.options.markers):
            for ids in (tokenizer.encode(f"{marker},")[0], tokenizer.encode(f"a {marker},")[0][lead:]):
                if self.spellings.setdefault(tuple(ids.tolist()), label) != label:
                    raise UserError(f"discourse_markers: the tokenizer cannot tell '{marker}' from an earlier marker.")
        self.sizes = sorted({len(ids) for ids in self.spellings})
        self.opens = np.zeros(tokenizer.size, bool)
        self.opens[[ids[0] for ids in self.spellings]] = True

    def lay_out(self, anchor: Segment, room: int, sampler: Sampler) -> Layout | None:
        document = anchor.document
        low = max(anchor.start - REACH, SHORTEST)
        starts = low + np.flatnonzero(document.flags[low : anchor.start + REACH] & SENTENCE_START)
        starts = starts[self.opens[document.tokens[starts]]]
        before, after = sampler.lengths(room, 2)
        if min(before, after) < SHORTEST:
            return None
        for at in starts[np.abs(starts - anchor.start).argsort(kind="stable")].tolist():
            for size in self.sizes:
                label = self.spellings.get(tuple(document.tokens[at : at + size].tolist()))
                if label is not None and at + size + SHORTEST <= len(document):
                    a = Segment(document, max(at - before, 0), at)
                    return [a, Segment(document, at + size, min(at + size + after, len(document)))], label
        return None
