"""Contrastive tasks, which compare separately encoded examples."""

from typing import TYPE_CHECKING

import numpy as np

from data_utils.support.options import setting
from pretrain.tasks.base import Outcome, Score, Targets, Task
from pretrain.text.example import Example, Rows
from pretrain.text.sampler import TextSource

if TYPE_CHECKING:
    from pretrain.tasks.heads import Backbone, Head


class EmbeddingTask(Task):
    """Train the pooled vectors of examples. Subclasses write `views`, `head` and `score`.

    Each group of k views is one target. A `GroupHead` gets its vectors as (k, width), and can
    compare them with those of every other group in the step, on any rank.
    """

    groups_per_row: int = 8

    def key(self, views: list[Example]) -> int:
        """Return a key. Groups with equal keys are not used as each other's negatives."""
        return views[0].segments[0].document.key

    def targets(self, rows: Rows) -> Targets:
        """Label each group with its slot within the step, and its key."""
        groups = rows.groups()
        places = [views[0].group for views in groups]
        slots = [unit * self.groups_per_row + number for unit, number in places]
        keys = [self.key(views) % 2**63 for views in groups]
        starts = [[example.start for example in views] for views in groups]
        return Targets(np.array(starts), np.array([slots, keys]).T, pooled=True)

    def explain(self, rows: Rows) -> dict[int, str]:
        return {example.start: f"view {example.view + 1}" for example in rows.examples}


class PairTask(Task):
    """Compare a passage with its continuation, which is the first example of the next row.

    The rest of the two rows is filled with more pairs, which only the step's other tasks use.
    """

    layout = "consecutive passages"
    rows_per_group = 2
    needs = "documents of at least two sentences (four, when summed with so)"

    class Options(Task.Options):
        group: int = setting(
            16, "candidates for each passage, or all of a step's pairs if they are fewer", ge=2
        )
        temperature: float = setting(0.1, "divides the cosines", gt=0)

    options: Options

    def views(self, source: TextSource, rng: np.random.Generator) -> list[Example]:
        lengths = [source.sampler.lengths(room, 1)[0] for room in source.rooms]
        segments = source.sampler.consecutive(source.anchor, lengths)
        return [source.example([segment]) for segment in segments]

    def slots(self, rows: Rows) -> np.ndarray:
        """Return the pairs' numbers within their step, as (pairs, 1)."""
        first, _ = rows.examples[0].group
        return first + np.arange(len(rows.ids) // 2)[:, None]

    def score(self, outcome: Outcome) -> Score:
        correct, chance = outcome.predictions.mean(0).tolist()
        return Score("accuracy", correct, chance)

    def explain(self, rows: Rows) -> dict[int, str]:
        count, length = rows.ids.shape
        return {
            row * length: f"continues row {row - 1}" if row % 2 else f"continued in row {row + 1}"
            for row in range(count)
        }


class QuickThoughts(PairTask):
    """Pick each passage's continuation from a group of candidates."""

    name = "rg"
    aliases = ("qt",)

    def targets(self, rows: Rows) -> Targets:
        first_tokens = np.arange(0, rows.ids.size, rows.ids.shape[1])
        return Targets(first_tokens.reshape(-1, 2), self.slots(rows))

    def head(self, encoder: "Backbone") -> "Head":
        from pretrain.tasks import contrastive

        return contrastive.Contrast(encoder, self.options.group, self.options.temperature)


class FastSent(PairTask):
    """Pick the continuation by the mean cosine between its tokens and this passage's [CLS]."""

    name = "fs"

    def targets(self, rows: Rows) -> Targets:
        """Read both rows of a pair.

        The labels are its slot, then a mask of the passages' tokens.
        """
        shape = (-1, 2 * rows.ids.shape[1])
        is_token = rows.text & (rows.owners == 1)
        labels = np.hstack([self.slots(rows), is_token.reshape(shape)])
        return Targets(np.arange(rows.ids.size).reshape(shape), labels)

    def head(self, encoder: "Backbone") -> "Head":
        from pretrain.tasks import contrastive

        return contrastive.TokenContrast(encoder, self.options.group, self.options.temperature)
