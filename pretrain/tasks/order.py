"""Sentence tasks about order and distance.

Each task samples the segments for all of its classes before it draws the label, so that a class
that is harder to find is not rarer, shorter or trimmed differently.
"""

from itertools import permutations
from typing import TYPE_CHECKING

import numpy as np

from data_utils.support.options import Section, setting
from pretrain.tasks.base import Arrangement, Outcome, Score, SentenceTask, Task
from pretrain.text.documents import Segment
from pretrain.text.example import Example
from pretrain.text.junction import SentenceRuns
from pretrain.text.sampler import Sampler, TextSource

if TYPE_CHECKING:
    from pretrain.tasks.heads import Backbone, Head


def one_of(choices: list[list[Segment]], sampler: Sampler) -> Arrangement:
    """Return one of the arrangements at random, with its number as the label."""
    label = sampler.choose(len(choices))
    return choices[label], label


class SentenceOrder(SentenceTask):
    """Are two adjacent segments in order, or swapped?"""

    name = "so"
    aliases = ("sop",)
    class_names = ("in order", "swapped")
    classes = 2
    keeps_junction = True

    def arrange(self, segments: list[Segment], sampler: Sampler) -> Arrangement | None:
        return one_of([segments, segments[::-1]], sampler)


class NextSentence(SentenceTask):
    """Does B follow A, or come from another document?"""

    name = "nsp"
    class_names = ("follows", "other document")  # The order of BERT's pretrained head.
    classes = 2
    keeps_junction = True
    needs = "at least two documents, of at least two sentences"

    def arrange(self, segments: list[Segment], sampler: Sampler) -> Arrangement | None:
        a, b = segments
        other = sampler.unrelated(b)
        return one_of([[a, b], [a, other]], sampler) if other else None

    def head(self, encoder: "Backbone") -> "Head":
        from pretrain.tasks import heads

        return heads.Classifier(encoder, 2, layers=encoder.next_sentence_head())


class PreviousSentence(SentenceTask):
    """Does B follow A, precede it, or come from another document?"""

    name = "psp"
    aliases = ("asp",)
    class_names = ("follows", "precedes", "other document")
    classes = 3
    keeps_junction = True
    needs = NextSentence.needs

    def arrange(self, segments: list[Segment], sampler: Sampler) -> Arrangement | None:
        # Either segment may come first in the third class, so the first does not leak the label.
        a, b = segments[::-1] if sampler.choose(2) else segments
        other = sampler.unrelated(b)
        return one_of([segments, segments[::-1], [a, other]], sampler) if other else None


class SentenceDistance(SentenceTask):
    """Is B adjacent to A, elsewhere in its document, or from another one?"""

    name = "sd"
    aliases = ("sdp",)
    class_names = ("adjacent", "same document", "other document")
    classes = 3
    keeps_junction = True
    spare_runs = 1  # Guarantees that a non-adjacent run exists.
    needs = "at least two documents, of at least three sentences"

    def arrange(self, segments: list[Segment], sampler: Sampler) -> Arrangement | None:
        assert isinstance(sampler, SentenceRuns)
        a, b, after = segments
        other = sampler.unrelated(b)
        if not other:
            return None
        return one_of([[a, b], [a, sampler.distant(a, b) or after], [a, other]], sampler)


class Reorder(SentenceTask):
    """ERNIE's sentence reordering: which permutation of a passage's 1 to m segments is this?"""

    name = "reorder"
    needs = (
        "documents of as many sentences as reorder_segments, "
        "with a seq_length that fits the inner ones untrimmed"
    )

    class Options(Task.Options):
        segments: int = setting(
            3, "the most segments that `reorder` cuts a passage into", ge=2, le=6
        )

    options: Options

    def __init__(self, options: Section) -> None:
        super().__init__(options)
        self.counts = range(1, self.options.segments + 1)
        self.orders = [order for count in self.counts for order in permutations(range(count))]
        self.classes = len(self.orders)
        self.class_names = [" ".join(str(index + 1) for index in order) for order in self.orders]

    def views(self, source: TextSource, rng: np.random.Generator) -> list[Example]:
        cuts = [SentenceRuns(source.sampler, source.anchor, source.rooms, n) for n in self.counts]
        label = source.sampler.choose(len(self.orders))
        # Require a location that suits every class, or short orders would be more common.
        if not all(cut.runs for cut in cuts):
            return []
        order = self.orders[label]
        cut = cuts[len(order) - 1]
        return self.labelled_example(source, cut.trim([cut.runs[i] for i in order]), label)

    def score(self, outcome: Outcome) -> Score:
        # The separators reveal the number of segments, so the baseline uses it too.
        counts = np.bincount(outcome.labels.astype(int), minlength=len(self.orders))
        sizes = np.array([len(order) for order in self.orders])
        baseline = sum(counts[sizes == size].max() for size in self.counts) / counts.sum()
        return Score("accuracy", super().score(outcome).value, float(baseline))
