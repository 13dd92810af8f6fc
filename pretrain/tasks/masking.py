"""The tasks that predict masked tokens, and the four ways to choose those tokens."""

from typing import TYPE_CHECKING

import numpy as np

from data_utils.store import WORD_START
from pretrain.tasks.base import Context, Outcome, Phase, Score, Targets, Task
from pretrain.tasks.phrases import Phrases
from pretrain.text.example import Example, Rows

if TYPE_CHECKING:
    from pretrain.tasks.heads import Backbone, Head

MASKED = "masked"  # The label column of original ids, shared by the masking tasks.
# A span's length in words is geometric with p = 0.2, and at most 10. These are the running sums.
SPAN_WEIGHTS = np.cumsum((1 - 0.2) ** np.arange(10))


class MaskingTask(Task):
    """A task whose input is masked as for `mlm`. Its labels are the original ids, (targets, 1)."""

    phase = Phase.MASK

    def set_up(self, context: Context) -> None:
        self.vocabulary = context.vocabulary
        wanted = any(style.masking == "knowledge" for style in context.styles)
        self.phrases = Phrases(context) if wanted else None

    def apply(self, example: Example, rng: np.random.Generator) -> None:
        if MASKED in example.columns:  # Another task of the step has masked it already.
            return
        count = _mask_count(example, rng)
        if example.style.masking == "token":
            where = rng.permutation(np.flatnonzero(example.free))[:count]
            draws = rng.random(len(where))
        else:
            where, draws = self._choose_units(example, count, rng)
        example.column(MASKED)[where] = example.ids[where]
        example.free[where] = False
        # As in BERT, 80% become the mask token, 10% stay, and 10% become random tokens.
        example.ids[where[draws < 0.8]] = self.vocabulary.tokenizer.mask_id
        replaced = where[draws >= 0.9]
        example.ids[replaced] = self.vocabulary.random_ids(len(replaced), rng)

    def _choose_units(
        self, example: Example, count: int, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """Choose about `count` positions in words, spans or phrases, with one draw per unit."""
        starts = (example.flags & WORD_START != 0) | ~example.text
        starts[1:] |= ~example.text[:-1]
        if self.phrases and example.style.masking == "knowledge":
            starts &= ~self.phrases.inside(example, starts)
        bounds = [*np.flatnonzero(starts).tolist(), len(example)]
        units = len(bounds) - 1
        free = np.logical_and.reduceat(example.free, bounds[:-1]).tolist()
        sizes = [1] * units
        if example.style.masking == "span":
            sizes = (SPAN_WEIGHTS.searchsorted(rng.random(units) * SPAN_WEIGHTS[-1]) + 1).tolist()
        firsts = rng.permutation(units).tolist()
        where: list[int] = []
        draws: list[float] = []
        for first, size, draw in zip(firsts, sizes, rng.random(units).tolist(), strict=True):
            for unit in range(first, min(first + size, units)):
                if not free[unit] or len(where) + bounds[unit + 1] - bounds[unit] > count:
                    break
                free[unit] = False
                where += range(bounds[unit], bounds[unit + 1])
            draws += [draw] * (len(where) - len(draws))
            if len(where) == count:
                break
        return np.array(where, np.intp), np.array(draws)

    def targets(self, rows: Rows) -> Targets:
        where, ids = rows.labelled(MASKED)
        return Targets(where[:, None], ids.astype(np.int64)[:, None])

    def score(self, outcome: Outcome) -> Score:
        """Report the loss, with that of a unigram model as the baseline."""
        counts = outcome.store.token_counts + 0.5
        unigram = float(-np.log(counts[outcome.labels[:, 0]] / counts.sum()).mean())
        return Score("loss", outcome.loss, unigram, lower_is_better=True)

    def identity(self) -> str | None:
        return self.phrases.listed if self.phrases else None

    def explain(self, rows: Rows) -> dict[int, str]:
        where, ids = rows.labelled(MASKED)
        return dict(zip(where.tolist(), map(self.vocabulary.tokenizer.piece, ids), strict=True))


def _mask_count(example: Example, rng: np.random.Generator) -> int:
    """Return how many tokens to mask. Stochastic rounding makes the rate exact on average."""
    style = example.style
    count = int(style.mask_rate * np.count_nonzero(example.text) + rng.random())
    if not style.max_preds_per_seq:
        return count
    # The row's limit is divided among its examples in proportion to their lengths.
    before = style.max_preds_per_seq * example.offset // style.seq_length
    through = style.max_preds_per_seq * (example.offset + len(example)) // style.seq_length
    return min(count, through - before)


class MaskedLanguageModel(MaskingTask):
    """Predict each masked token from its own output."""

    name = "mlm"

    def head(self, encoder: "Backbone") -> "Head":
        from pretrain.tasks import heads

        return heads.MaskedToken(encoder)


class SpanBoundary(MaskingTask):
    """Predict each masked token from the two outputs that border its span, and its offset."""

    name = "sbo"

    def targets(self, rows: Rows) -> Targets:
        where, ids = rows.labelled(MASKED)
        # [CLS] and [SEP] are never masked, so they keep a span within its example.
        unmasked = np.flatnonzero(np.isnan(rows.column(MASKED)))
        after = unmasked.searchsorted(where)
        borders = np.stack([unmasked[after - 1], unmasked[after]], 1)
        offsets = where - borders[:, 0] - 1
        return Targets(borders, np.stack([ids.astype(np.int64), offsets], 1))

    def head(self, encoder: "Backbone") -> "Head":
        from pretrain.tasks import heads

        return heads.SpanBoundaryHead(encoder)
