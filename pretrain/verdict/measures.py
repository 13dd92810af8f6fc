"""A run's held-out scores, as they are read from its log and compared."""

import math

import numpy as np

from glue_eval.scoring.gain import Gain, Scores, compare
from glue_eval.scoring.results import JsonRecord
from pretrain.storage.metrics import Line


class Measure(JsonRecord):
    """One task's entry in the `metrics` of a validation."""

    metric: str
    value: float
    baseline: float  # The score of a trivial guess.
    lower_is_better: bool
    note: str
    jackknife: list[float] = []  # The value without each part of the rows.
    yardstick: str = (
        ""  # A fingerprint of the evaluation. Scores are comparable only if it matches.
    )
    new_head: bool = False  # Whether the task's head was untrained.
    targets: int | None = None
    passes: float = 1  # How many times the validation read the held-out text.

    def gain_over(self, other: "Measure | None" = None) -> Gain:
        """Compare with a measure of the same rows and masks, or by default with a trivial guess.

        The gain is positive if this one is better, also for a loss.
        """
        ours = np.array([self.value, *self.jackknife])
        theirs = np.full_like(ours, self.baseline)
        if other:
            theirs = np.array([other.value, *other.jackknife])
        both = np.array([ours, theirs] if len(ours) == len(theirs) else [ours[:1], theirs[:1]])
        # A short text is read several times, so the jackknife's parts overlap and vary too little.
        repeats = max(self.passes, 1)
        both[:, 1:] = both[:, :1] + (both[:, 1:] - both[:, :1]) * math.sqrt(repeats)
        count = self.targets and round(self.targets / repeats)
        sign = -1 if self.lower_is_better else 1
        return compare(*(Scores(sign * side[None], count, unit="targets") for side in both))


def noise(gain: Gain) -> str:
    """Format half the width of a sound gain's interval. It is rounded up, and is never zero."""
    assert gain.high is not None and gain.mean is not None
    return f"{max(math.ceil(1000 * (gain.high - gain.mean)), 1) / 1000:.3f}"


History = dict[int, Measure]  # One task's measures on one held-out set, by step.


def histories(
    lines: list[Line], step: float, split: str = "valid"
) -> dict[tuple[str, str], History]:
    """Return the history up to `step` of each held-out set and task. `lines` are sorted by step.

    A history has only the measures that are comparable with its latest. Of two lines for the same
    step the later counts, which is that of the exported weights.
    """
    found: dict[tuple[str, str], History] = {}
    for line in lines:
        if line["split"] == split and line["step"] <= step:
            for task, score in line.get("metrics", {}).items():
                found.setdefault((line["set"], task), {})[line["step"]] = Measure(**score)
    for key, history in found.items():
        latest = history[max(history)]
        found[key] = {
            at: measure
            for at, measure in history.items()
            if (measure.metric, measure.yardstick) == (latest.metric, latest.yardstick)
        }
    return found
