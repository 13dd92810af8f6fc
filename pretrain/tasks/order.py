"""Sentence tasks about order and distance.

Each gathers the segments for all of its classes before it draws the label, so that no class is rarer, shorter or
differently cut because it was harder to find.
"""

from itertools import permutations

import numpy as np

from data_utils.support.options import Section, setting
from pretrain.tasks.base import (
    Backbone,
    Head,
    Layout,
    Outcome,
    Score,
    SentenceTask,
    Task,
    trimmed,
)
from pretrain.text.documents import Segment
from pretrain.text.junction import Passage
from pretrain.text.sampler import Sampler


def one_of(choices: list[list[Segment]], sampler: Sampler) -> Layout:
    label = sampler.choose(len(choices))
    return choices[label], label


class OrderTask(SentenceTask):
    keeps_junction = True


class SentenceOrder(OrderTask):
    """Are two adjacent segments in order, or swapped?"""

    name, aliases = "so", ("sop",)
    classes, class_names = 2, ("in order", "swapped")
    joins_pairs = True

    def arrange(self, segments: list[Segment], sampler: Sampler) -> Layout | None:
        return one_of([segments, segments[::-1]], sampler)


class NextSentence(OrderTask):
    """Does B follow A, or come from another document?"""

    name = "nsp"
    classes, class_names = (
        2,
        ("follows", "other document"),
    )  # in the order of BERT's pretrained head
    needs = "at least two documents, of at least two sentences"

    def arrange(self, segments: list[Segment], sampler: Sampler) -> Layout | None:
        a, b = segments
        other = sampler.unrelated(b)
        return one_of([[a, b], [a, other]], sampler) if other else None

    def head(self, encoder: Backbone) -> Head:
        from pretrain.tasks import heads

        own = encoder.next_sentence_head()
        return heads.Classifier(encoder, 2, borrowed=own) if own else super().head(encoder)


class PreviousSentence(OrderTask):
    """Does B follow A, precede it, or come from another document?"""

    name, aliases = "psp", ("asp",)
    classes, class_names = 3, ("follows", "precedes", "other document")
    needs = NextSentence.needs

    def arrange(self, segments: list[Segment], sampler: Sampler) -> Layout | None:
        a, b = segments[:: 1 - 2 * sampler.choose(2)]
        other = sampler.unrelated(b)
        return one_of([segments, segments[::-1], [a, other]], sampler) if other else None


class SentenceDistance(OrderTask):
    """Is B adjacent to A, elsewhere in its document, or from another one?"""

    name, aliases = "sd", ("sdp",)
    classes, class_names = 3, ("adjacent", "same document", "other document")
    needs = "at least two documents, of at least three sentences"

    def lay_out(self, anchor: Segment, room: int, sampler: Sampler) -> Layout | None:
        """With a third segment, so that a distant one is sure to exist."""
        passage = Passage.near(anchor, [room], 2, sampler, spare=1)
        return trimmed(self.arrange(passage.runs, passage), passage) if passage else None

    def arrange(self, segments: list[Segment], sampler: Sampler) -> Layout | None:
        a, b, after = segments
        other = sampler.unrelated(b)
        return (
            one_of([[a, b], [a, sampler.distant(a, b) or after], [a, other]], sampler)
            if other
            else None
        )


class Reorder(OrderTask):
    """ERNIE's sentence reordering: which permutation of a passage's 1 to m segments is this?"""

    name = "reorder"
    needs = "documents of as many sentences as reorder_segments, with a seq_length that holds the inner ones whole"

    class Options(Task.Options):
        segments: int = setting(
            3, "the most segments that `reorder` cuts a passage into", ge=2, le=6
        )

    options: Options

    def __init__(self, options: Section) -> None:
        super().__init__(options)
        self.segments = self.options.segments
        self.orders = [
            order for n in range(1, self.segments + 1) for order in permutations(range(n))
        ]
        self.classes = len(self.orders)
        self.class_names = [" ".join(str(index + 1) for index in order) for order in self.orders]

    def lay_out(self, anchor: Segment, room: int, sampler: Sampler) -> Layout | None:
        """A place must serve every class, or the short orders would be commoner."""
        passages = [
            Passage.near(anchor, [room], count, sampler) for count in range(1, self.segments + 1)
        ]
        label = sampler.choose(len(self.orders))
        if not all(passages) or not (passage := passages[len(self.orders[label]) - 1]):
            return None
        return trimmed(([passage.runs[index] for index in self.orders[label]], label), passage)

    def score(self, outcome: Outcome) -> Score:
        # The separators show how many segments there are, so the trivial predictor knows that much.
        counts = np.bincount(outcome.labels.astype(int), minlength=len(self.orders))
        sizes = np.array([len(order) for order in self.orders])
        baseline = sum(counts[sizes == size].max() for size in set(sizes)) / counts.sum()
        return Score("accuracy", super().score(outcome).value, float(baseline))
