"""Replaced-token detection (ELECTRA), written against the task interface that users have."""

from typing import Literal

import numpy as np

from data_utils.support.errors import UserError
from data_utils.support.options import FilePath, setting
from pretrain.tasks.base import Backbone, Context, Head, Outcome, Score, Targets
from pretrain.tasks.masking import MASKED, MaskingTask
from pretrain.tasks.skewed import area_under_curve
from pretrain.text.example import Example, Rows

DRAWS = (
    "rtd block",
    "rtd token",
)  # two columns of random numbers, which settle the generator's sample


class ReplacedToken(MaskingTask):
    """A small generator fills the masks. Is this token its sample, or the original?"""

    name = "rtd"
    replaces = ("mlm",)

    class Options(MaskingTask.Options):
        weight: float = setting(
            50.0, "multiplies the encoder's `rtd` loss, beside the generator's", gt=0
        )
        style: Literal["electra", "deberta"] | None = setting(
            None,
            "the generator's shape and its way of sharing: electra or deberta (deberta for that family)",
        )
        size: float | None = setting(
            None,
            "the generator's share of the width (electra, 0.25) or of the depth (deberta, 0.5)",
            gt=0,
            le=1,
        )
        generator: FilePath | None = setting(
            None, "a pretrained generator's hub name or folder, in place of a new one"
        )

    options: Options

    def set_up(self, context: Context) -> None:
        super().set_up(context)
        if self.options.generator and (self.options.style or self.options.size):
            raise UserError(
                "rtd_style and rtd_size describe a new generator, but rtd_generator names one. Drop either."
            )
        self.weight = self.options.weight

    def apply(self, example: Example, rng: np.random.Generator) -> None:
        """The numbers are drawn with the row, so that no layout of ranks and micro-batches alters the samples."""
        super().apply(example, rng)
        masked = np.flatnonzero(~np.isnan(example.column(MASKED)))
        for name in DRAWS:
            example.column(name)[masked] = 1 - rng.random(len(masked), np.float32)

    def targets(self, rows: Rows) -> Targets:
        """Every token of text. A masked one has its original id and its draws, and the others NaN."""
        where = np.flatnonzero(rows.text)
        labels = np.stack([rows.column(name).ravel()[where] for name in (MASKED, *DRAWS)], 1)
        return Targets(where[:, None], labels, {"generator": len(rows.labelled(MASKED)[0])})

    def head(self, encoder: Backbone) -> Head:
        from pretrain.tasks import generator

        options, is_text = self.options, self.vocabulary.is_text
        if options.generator:
            return generator.Detector(
                encoder, generator.pretrained(encoder, options.generator), is_text
            )
        if options.style == "deberta" or (
            not options.style and encoder.model.config.model_type == "deberta-v2"
        ):
            return generator.Disentangled(
                encoder, generator.shallower(encoder, options.size or 0.5), is_text
            )
        return generator.Detector(
            encoder, generator.narrower(encoder, options.size or 0.25), is_text
        )

    def score(self, outcome: Outcome) -> Score:
        odds = np.stack([-outcome.predictions, outcome.predictions], 1)
        return Score("auc", area_under_curve(odds, outcome.labels), 0.5)
