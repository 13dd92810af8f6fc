"""The tasks that predict masked tokens, and the four ways to choose those tokens."""

import numpy as np

from data_utils.store import WORD_START
from pretrain.tasks.base import Backbone, Context, Head, Outcome, Phase, Score, Targets, Task
from pretrain.tasks.phrases import Phrases
from pretrain.text.example import Example, Rows

MASKED = "masked"  # the column of original ids, which `mlm` and `sbo` share
SPAN_P, LONGEST_SPAN = 0.2, 10  # in words
_SPAN_ODDS = np.cumsum((1 - SPAN_P) ** np.arange(LONGEST_SPAN))


class MaskingTask(Task):
    phase = Phase.MASK

    def set_up(self, context: Context) -> None:
        self.vocabulary = context.vocabulary
        wanted = any(style.masking == "knowledge" for style in context.styles)
        self.phrases = Phrases(context) if wanted else None

    def apply(self, example: Example, rng: np.random.Generator) -> None:
        if MASKED in example.columns:
            return
        style, column = example.style, example.column(MASKED)
        count = int(
            style.mask_rate * np.count_nonzero(example.text) + rng.random()
        )  # rounded so that rates are exact
        if cap := style.max_preds_per_seq:  # shared out along the row
            before, through = (
                cap * at // style.seq_length
                for at in (example.offset, example.offset + len(example))
            )
            count = min(count, through - before)
        if style.masking == "token":
            where = rng.permutation(example.free.nonzero()[0])[:count]
            fate = rng.random(len(where))
        else:
            where, fate = self._whole_units(example, count, rng)
        column[where] = example.ids[where]
        example.free[where] = False
        example.ids[where[fate < 0.8]] = self.vocabulary.tokenizer.mask_id
        if len(replaced := where[fate >= 0.9]):
            example.ids[replaced] = self.vocabulary.random_ids(len(replaced), rng)

    def _whole_units(
        self, example: Example, count: int, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """About `count` positions, in whole words, spans or phrases. The tokens of a unit share one fate."""
        starts = (example.flags & WORD_START != 0) | ~example.text
        starts[1:] |= ~example.text[:-1]
        if example.style.masking == "knowledge":
            assert self.phrases
            starts &= ~self.phrases.inside(example, starts)
        bounds = [*starts.nonzero()[0].tolist(), len(example)]
        units = len(bounds) - 1
        free = np.logical_and.reduceat(example.free, bounds[:-1]).tolist()
        sizes = [1] * units
        if example.style.masking == "span":
            sizes = (_SPAN_ODDS.searchsorted(rng.random(units) * _SPAN_ODDS[-1]) + 1).tolist()
        where: list[int] = []
        fates: list[float] = []
        for first, size, fate in zip(
            rng.permutation(units).tolist(), sizes, rng.random(units).tolist(), strict=True
        ):
            for unit in range(first, min(first + size, units)):
                if not free[unit] or len(where) + bounds[unit + 1] - bounds[unit] > count:
                    break
                free[unit] = False
                where += range(bounds[unit], bounds[unit + 1])
            fates += [fate] * (len(where) - len(fates))
            if len(where) == count:
                break
        return np.array(where, np.intp), np.array(fates)

    def targets(self, rows: Rows) -> Targets:
        where, ids = rows.labelled(MASKED)
        return Targets(where[:, None], ids.astype(np.int64)[:, None])

    def score(self, outcome: Outcome) -> Score:
        """The baseline predicts each token by its frequency in the corpus."""
        counts = outcome.store.token_counts + 0.5
        unigram = float(-np.log(counts[outcome.labels[:, 0]] / counts.sum()).mean())
        return Score("loss", outcome.loss, unigram, lower_is_better=True)

    def identity(self) -> str | None:
        return self.phrases.listed if self.phrases else None

    def explain(self, rows: Rows) -> dict[int, str]:
        return {
            int(at): self.vocabulary.tokenizer.piece(id_)
            for at, id_ in zip(*rows.labelled(MASKED), strict=True)
        }


class MaskedLanguageModel(MaskingTask):
    """Predict each masked token from its own output."""

    name = "mlm"

    def head(self, encoder: Backbone) -> Head:
        from pretrain.tasks import heads

        return heads.MaskedToken(encoder)


class SpanBoundary(MaskingTask):
    """Predict each masked token from the two outputs that border its span, and its offset within the span."""

    name = "sbo"

    def targets(self, rows: Rows) -> Targets:
        where, ids = rows.labelled(MASKED)
        unmasked = np.flatnonzero(
            np.isnan(rows.column(MASKED))
        )  # [CLS] and [SEP] keep a span within its example
        after = unmasked.searchsorted(where)
        left, right = unmasked[after - 1], unmasked[after]
        return Targets(
            np.stack([left, right], 1), np.stack([ids.astype(np.int64), where - left - 1], 1)
        )

    def head(self, encoder: Backbone) -> Head:
        from pretrain.tasks import heads

        return heads.SpanBoundary(encoder)
