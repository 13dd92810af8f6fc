"""Tasks that damage the text and ask what happened: corrupted tokens, corrupted examples and shuffled trigrams."""

from itertools import permutations

import numpy as np

from data_utils.store import WORD_START
from data_utils.support.options import setting
from pretrain.tasks.base import Backbone, Head, Phase, Targets, Task
from pretrain.tasks.masking import MASKED
from pretrain.tasks.skewed import SkewedTask
from pretrain.text.example import Example, Rows

CORRUPTED = "corrupted"  # the column that `tc` and `sc` share
CORRUPTION_RATE = 0.1


def corrupt(example: Example, rng: np.random.Generator) -> np.ndarray:
    """Damage half of all examples, once; return 1 for each token that was inserted, replaced or swapped, else 0.

    Each insertion is paid for by a replacement in the same segment that takes the place of two tokens. So segments keep
    their length and their last token, and neither tells a damaged example from a whole one.
    """
    if CORRUPTED in example.columns:
        return example.columns[CORRUPTED]
    damaged = np.zeros(len(example), bool)
    if rng.random() < 0.5:
        order, invented, damaged = _plan_damage(example, rng)
        before = example.ids[order]
        example.rearrange(order)
        while len(stale := np.flatnonzero(invented & (example.ids == before))):
            example.ids[stale] = example.vocabulary.random_ids(len(stale), rng)
        for column in example.columns.values():
            column[invented] = np.nan
        example.flags[invented] = WORD_START
        example.free &= ~damaged
    example.column(CORRUPTED)[example.text] = damaged[example.text]
    return example.columns[CORRUPTED]


def _plan_damage(
    example: Example, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Where each new token comes from, which of them are random, and which count as damaged."""
    ids, free = example.ids.tolist(), example.free.tolist()
    slots = []  # for each segment, disjoint pairs of neighbours
    for place in example.places:
        firsts = rng.permutation(
            np.arange(place.start + int(rng.random() < 0.5), place.stop - 2, 2)
        ).tolist()
        slots.append([at for at in firsts if free[at] and free[at + 1]])
    pieces = [[(at, False, False)] for at in range(len(example))]
    wanted = max(2, int(CORRUPTION_RATE * sum(free) + rng.random()))
    while wanted > 0 and (left := [segment for segment in slots for _ in segment]):
        segment = left[int(rng.random() * len(left))]
        at = segment.pop()
        if (
            wanted > 1 and segment and rng.random() < 2 / 3
        ):  # so that the three kinds are equally common
            merged = segment.pop()
            pieces[at].append((at, True, True))
            pieces[merged], pieces[merged + 1] = [(merged, True, True)], []
            wanted -= 2
        elif wanted > 1 and ids[at] != ids[at + 1]:
            pieces[at], pieces[at + 1] = [(at + 1, False, True)], [(at, False, True)]
            wanted -= 2
        else:
            pieces[at] = [(at, True, True)]
            wanted -= 1
    order, invented, damaged = np.array([token for piece in pieces for token in piece]).T
    return order, invented.astype(bool), damaged.astype(bool)


class TokenCorruption(SkewedTask):
    """Was this token inserted, replaced or swapped?"""

    name, aliases = "tc", ("tcp",)
    classes = 2
    phase = Phase.CORRUPT
    shares = (1 - CORRUPTION_RATE / 2, CORRUPTION_RATE / 2)

    def apply(self, example: Example, rng: np.random.Generator) -> None:
        example.columns[self.name] = corrupt(example, rng).copy()

    def targets(self, rows: Rows) -> Targets:
        # Masking puts in random tokens too, which would be taught as sound.
        rows.column(self.name)[~np.isnan(rows.column(MASKED))] = np.nan
        return super().targets(rows)


class SentenceCorruption(Task):
    """Was this example corrupted?"""

    name, aliases = "sc", ("scp",)
    classes = 2
    phase = Phase.CORRUPT

    def apply(self, example: Example, rng: np.random.Generator) -> None:
        damaged = (corrupt(example, rng) == 1).any()
        example.column(self.name)[0] = damaged


class TrigramShuffle(Task):
    """Which of the six orders was this trigram put in?"""

    name = "tgs"
    classes = 6
    phase = Phase.SHUFFLE
    orders = np.array(list(permutations(range(3))))

    class Options(Task.Options):
        rate: float = setting(
            0.05, "the share of eligible positions that start a `tgs` trigram", gt=0, le=0.2
        )

    options: Options

    def apply(self, example: Example, rng: np.random.Generator) -> None:
        ids, free = example.ids, example.free
        distinct = (
            (ids[:-2] != ids[1:-1]) & (ids[:-2] != ids[2:]) & (ids[1:-1] != ids[2:])
        )  # or two orders look alike
        eligible = np.flatnonzero(free[:-2] & free[1:-1] & free[2:] & distinct)
        wanted = int(self.options.rate * len(eligible) + rng.random())
        order, labels = np.arange(len(example)), dict[int, int]()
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

    def head(self, encoder: Backbone) -> Head:
        from pretrain.tasks import heads

        return heads.Classifier(encoder, len(self.orders), reads=3)

    def show(self, label: float) -> str:
        return "".join(str(index + 1) for index in self.orders[int(label)])
