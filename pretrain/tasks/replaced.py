"""Replaced-token detection (ELECTRA), implemented with the public task interface.

The loss is the generator's MLM loss plus `rtd_weight` times the mean binary cross-entropy. In a
step with `rtd`, the generator does the `mlm`. If that is every step, `mlm` is not scored, and the
export has an MLM head only if the starting model had one.
"""

from typing import TYPE_CHECKING, Literal

import numpy as np

from data_utils.support.errors import UserError
from data_utils.support.options import FilePath, setting
from pretrain.tasks.base import Context, Outcome, Score, Targets
from pretrain.tasks.masking import MASKED, MaskingTask
from pretrain.tasks.skewed import area_under_curve
from pretrain.text.example import Example, Rows

if TYPE_CHECKING:
    from pretrain.tasks.heads import Backbone, Head

# Two columns of uniform random numbers, which determine the generator's sample.
DRAWS = ("rtd block", "rtd token")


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
            "the generator's shape and its way of sharing: electra or deberta "
            "(deberta for that family)",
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
                "rtd_style and rtd_size describe a new generator, but rtd_generator names one. "
                "Remove one of the two."
            )
        self.weight = self.options.weight

    def apply(self, example: Example, rng: np.random.Generator) -> None:
        """Mask, and draw the sampling noise, so it is independent of ranks and micro-batches."""
        super().apply(example, rng)
        masked = np.flatnonzero(~np.isnan(example.column(MASKED)))
        for name in DRAWS:
            example.column(name)[masked] = 1 - rng.random(len(masked), np.float32)

    def targets(self, rows: Rows) -> Targets:
        """Every text token is a target, labelled (id, draw, draw) if masked and NaN otherwise."""
        where = np.flatnonzero(rows.text)
        labels = np.stack([rows.column(name).ravel()[where] for name in (MASKED, *DRAWS)], 1)
        return Targets(where[:, None], labels, {"generator": len(rows.labelled(MASKED)[0])})

    def head(self, encoder: "Backbone") -> "Head":
        from pretrain.tasks import generator

        options = self.options
        is_text = self.vocabulary.is_text
        if options.generator:
            model = generator.pretrained_generator(encoder, options.generator)
            return generator.Detector(encoder, model, is_text)
        usual_style = "deberta" if encoder.model.config.model_type == "deberta-v2" else "electra"
        if (options.style or usual_style) == "deberta":
            model = generator.shallow_generator(encoder, options.size or 0.5)
            return generator.Disentangled(encoder, model, is_text)
        model = generator.narrow_generator(encoder, options.size or 0.25)
        return generator.Detector(encoder, model, is_text)

    def score(self, outcome: Outcome) -> Score:
        scores = np.stack([-outcome.predictions, outcome.predictions], 1)
        return Score("auc", area_under_curve(scores, outcome.labels), 0.5)
