"""Tasks that corrupt the text and predict how: corrupted tokens and shuffled trigrams.

Corruption keeps an example's length, which would otherwise reveal the label: each insertion is
balanced by replacing two tokens with one. `tc` reports the area under the ROC curve, because one
class is so common that accuracy would hide what the model has learnt.
"""

from itertools import permutations
from typing import TYPE_CHECKING

import numpy as np

from data_utils.store import WORD_START
from data_utils.support.options import setting
from pretrain.tasks.base import Phase, Targets, Task
from pretrain.tasks.masking import MASKED
from pretrain.tasks.skewed import SkewedTask
from pretrain.text.example import Example, Rows

if TYPE_CHECKING:
    from pretrain.tasks.heads import Backbone, Head

CORRUPTED = "corrupted"  # The label column that `tc` and `sc` share.
CORRUPTION_RATE = 0.1
KEPT, SWAPPED, RANDOM = range(3)  # The edits that a token can get.


def corrupt(example: Example, rng: np.random.Generator) -> np.ndarray:
    """Corrupt an example with probability 0.5, at most once. Return 1 for each corrupted token.

    Each insertion is balanced by replacing two tokens of the same segment with one. Segments keep
    their length and their last token, so neither leaks the label.
    """
    if CORRUPTED in example.columns:
        return example.columns[CORRUPTED]
    corrupted = np.zeros(len(example), bool)
    if rng.random() < 0.5:
        order, edits = _plan_corruption(example, rng)
        corrupted = edits != KEPT
        is_random = edits == RANDOM
        example.rearrange(order)
        originals = example.ids.copy()
        while (unchanged := is_random & (example.ids == originals)).any():
            example.ids[unchanged] = example.vocabulary.random_ids(int(unchanged.sum()), rng)
        for column in example.columns.values():
            column[is_random] = np.nan
        example.flags[is_random] = WORD_START
        example.free &= ~corrupted
    example.column(CORRUPTED)[example.text] = corrupted[example.text]
    return example.columns[CORRUPTED]


def _plan_corruption(example: Example, rng: np.random.Generator) -> np.ndarray:
    """Return (2, tokens): each new token's source position, and the edit that it gets."""
    ids = example.ids.tolist()
    free = example.free.tolist()
    # For each segment, the first positions of disjoint pairs of neighbours, in random order.
    pairs = []
    for place in example.places:
        firsts = np.arange(place.start + int(rng.random() < 0.5), place.stop - 2, 2)
        pairs.append([at for at in rng.permutation(firsts).tolist() if free[at] and free[at + 1]])
    # For each old token, the (source position, edit) of the tokens that replace it.
    successors = [[(at, KEPT)] for at in range(len(example))]
    wanted = max(2, int(CORRUPTION_RATE * sum(free) + rng.random()))
    while wanted > 0 and any(pairs):
        weighted = [segment for segment in pairs for _ in segment]
        segment = weighted[int(rng.random() * len(weighted))]
        at = segment.pop()
        # An insertion brings a replacement with it, so 2/3 makes the three kinds equally common.
        if wanted > 1 and segment and rng.random() < 2 / 3:
            merged = segment.pop()
            successors[at].append((at, RANDOM))
            successors[merged : merged + 2] = [(merged, RANDOM)], []
            wanted -= 2
        elif wanted > 1 and ids[at] != ids[at + 1]:
            successors[at : at + 2] = [(at + 1, SWAPPED)], [(at, SWAPPED)]
            wanted -= 2
        else:
            successors[at] = [(at, RANDOM)]
            wanted -= 1
    return np.array([token for tokens in successors for token in tokens]).T


class TokenCorruption(SkewedTask):
    """Was this token inserted, replaced or swapped?"""

    name = "tc"
    aliases = ("tcp",)
    classes = 2
    phase = Phase.CORRUPT
    shares = (1 - CORRUPTION_RATE / 2, CORRUPTION_RATE / 2)

    def apply(self, example: Example, rng: np.random.Generator) -> None:
        example.columns[self.name] = corrupt(example, rng).copy()

    def targets(self, rows: Rows) -> Targets:
        # Masking also inserts random tokens, which must not be labelled as uncorrupted.
        rows.column(self.name)[~np.isnan(rows.column(MASKED))] = np.nan
        return super().targets(rows)


class SentenceCorruption(Task):
    """Was this example corrupted?"""

    name = "sc"
    aliases = ("scp",)
    classes = 2
    phase = Phase.CORRUPT

    def apply(self, example: Example, rng: np.random.Generator) -> None:
        corrupted = (corrupt(example, rng) == 1).any()
        example.column(self.name)[0] = corrupted


class TrigramShuffle(Task):
    """Which of the six orders was this trigram put in?"""

    name = "tgs"
    classes = 6
    phase = Phase.SHUFFLE
    orders = np.array(list(permutations(range(3))))

    class Options(Task.Options):
        rate: float = setting(
            0.05, "the fraction of eligible positions that start a `tgs` trigram", gt=0, le=0.2
        )

    options: Options

    def apply(self, example: Example, rng: np.random.Generator) -> None:
        ids = example.ids
        free = example.free
        # If a trigram repeats a token, two of its orders are indistinguishable.
        distinct = (ids[:-2] != ids[1:-1]) & (ids[:-2] != ids[2:]) & (ids[1:-1] != ids[2:])
        eligible = np.flatnonzero(free[:-2] & free[1:-1] & free[2:] & distinct)
        wanted = int(self.options.rate * len(eligible) + rng.random())
        order = np.arange(len(example))
        labels: dict[int, int] = {}
        for at in rng.permutation(eligible).tolist():
            if len(labels) == wanted:
                break
            if free[at : at + 3].all():
                free[at : at + 3] = False
                labels[at] = int(rng.random() * 6)
                order[at : at + 3] = at + self.orders[labels[at]]
        example.rearrange(order)
        example.column(self.name)[list(labels)] = list(labels.values())

    def targets(self, rows: Rows) -> Targets:
        where, labels = rows.labelled(self.name)
        return Targets(where[:, None] + np.arange(3), labels)

    def head(self, encoder: "Backbone") -> "Head":
        from pretrain.tasks import heads

        return heads.Classifier(encoder, len(self.orders), reads=3)

    def show(self, label: float) -> str:
        return "".join(str(index + 1) for index in self.orders[int(label)])
