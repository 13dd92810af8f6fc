"""Tasks on consecutive passages that are encoded apart. Rows come in twos, whose first examples are a pair."""

import numpy as np

from data_utils.support.options import setting
from pretrain.tasks.base import Backbone, Head, Outcome, Score, Targets, Task
from pretrain.text.example import Rows


class PairTask(Task):
    paired = True
    needs = "documents of at least two sentences (four, when summed with so)"

    class Options(Task.Options):
        group: int = setting(
            16, "candidates for each passage, or all of a step's pairs if they are fewer", ge=2
        )
        temperature: float = setting(0.1, "divides the cosines", gt=0)

    options: Options

    def numbers(self, rows: Rows) -> np.ndarray:
        """Of the pairs within their step, as a column."""
        return rows.first // 2 + np.arange(len(rows.ids) // 2)[:, None]

    def score(self, outcome: Outcome) -> Score:
        correct, chance = outcome.predictions.mean(0).tolist()
        return Score("accuracy", correct, chance)

    def explain(self, rows: Rows) -> dict[int, str]:
        count, length = rows.ids.shape
        return {
            row * length: f"{'continues' if row % 2 else 'continued in'} row {row ^ 1}"
            for row in range(count)
        }


class QuickThoughts(PairTask):
    """Pick each passage's continuation from a group of candidates."""

    name, aliases = "rg", ("qt",)

    def targets(self, rows: Rows) -> Targets:
        reads = np.arange(0, rows.ids.size, rows.ids.shape[1]).reshape(-1, 2)
        return Targets(reads, self.numbers(rows))

    def head(self, encoder: Backbone) -> Head:
        from pretrain.tasks import heads

        return heads.Contrast(encoder, self.options.group, self.options.temperature)


class FastSent(PairTask):
    """Tell the partner's tokens from other passages', by their cosines to this passage's [CLS]."""

    name = "fs"

    def targets(self, rows: Rows) -> Targets:
        (count, length), is_token = rows.ids.shape, rows.text & (rows.owners == 1)
        labels = np.hstack([self.numbers(rows), is_token.reshape(-1, 2 * length)])
        return Targets(np.arange(count * length).reshape(-1, 2 * length), labels)

    def head(self, encoder: Backbone) -> Head:
        from pretrain.tasks import heads

        return heads.TokenContrast(encoder, self.options.group, self.options.temperature)
