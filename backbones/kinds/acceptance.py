"""Selective classification: which answers are accurate enough to accept without review.

A count of the errors above a threshold is erratic with a few hundred held-out rows. So the chance
that an answer is right is modelled as a smooth function of its confidence, by Bayesian logistic
regression, and a threshold is chosen by a lower bound on the accuracy of the rows above it.
"""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from data_utils.support.errors import UserError

MAX_ROWS = 5000  # A larger held-out set is thinned, since each validation calibrates.
POINTS = 100
POSTERIOR_DRAWS = 500
# The prior is that the confidence is calibrated. These are the standard deviations, in log odds, of
# a shift, of the slope, and of each of the local deviations.
PRIOR_SHIFT, PRIOR_SLOPE, PRIOR_BUMP, BUMPS = 3.0, 0.3, 0.3, 6
MAX_LOG_ODDS = 7.0
# A text is unlike every class if its largest logit is below both this quantile of the held-out
# rows', and this fraction of their median.
UNFAMILIAR_QUANTILE, UNFAMILIAR_FRACTION = 0.1, 0.85
COUNT_RISK = 0.05  # No bound exceeds the one that error-free rows would give, at this risk.
MAX_GROWTH = 3  # No more than so many times the rows are asked for, as they also improve the model.
HELD_OUT_ONE_IN = 5  # Of the labels of a `--labels` run.


@dataclass(frozen=True)
class Acceptance:
    """Accuracy against the share accepted. Each list has a value for each threshold, descending."""

    rows: int  # The held-out rows that it was estimated from.
    min_logit: float  # A row whose largest logit is lower is never accepted.
    thresholds: list[float]  # Of confidence.
    shares: list[float]
    accuracies: list[float]
    lows: list[float]  # The lower bound of each accuracy.

    @classmethod
    def fit(
        cls, logits: np.ndarray, confidence: np.ndarray, right: np.ndarray, risk: float
    ) -> Self:
        """Estimate the curve from held-out rows. A bound is too high with probability `risk`."""
        step = math.ceil(len(right) / MAX_ROWS)
        top, confidence, right = logits.max(1)[::step], confidence[::step], right[::step]
        floor = min_familiar_logit(top)
        order = np.argsort(-confidence, kind="stable")
        order = order[top[order] >= floor]
        ranked = confidence[order]
        thresholds = np.unique(ranked[np.linspace(0, len(ranked) - 1, POINTS).astype(int)])[::-1]
        counts = np.searchsorted(-ranked, -thresholds, side="right")
        draws = _chances_of_being_right(ranked, right[order]).cumsum(1)[:, counts - 1] / counts
        lows = np.minimum(np.quantile(draws, risk, axis=0), COUNT_RISK ** (1 / counts))
        curve = (counts / len(top), np.median(draws, axis=0), lows)
        return cls(
            len(top), floor, thresholds.tolist(), *(part.round(4).tolist() for part in curve)
        )

    def point(self, accuracy: float) -> int | None:
        """Return the index of the lowest threshold that promises this accuracy, if any does."""
        return max((at for at, low in enumerate(self.lows) if low >= accuracy), default=None)

    def threshold(self, accuracy: float) -> float:
        """Return the least confidence to accept. Raises a `UserError` if there is none."""
        point = self.point(accuracy)
        if point is not None:
            return self.thresholds[point]
        best = math.floor(100 * max(self.lows)) / 100
        other = f" For its surest rows, it can now promise --min-accuracy {best:g}." if best else ""
        raise UserError(f"{self.shortfall(accuracy)}{other}")

    def shortfall(self, accuracy: float) -> str:
        """Say why this accuracy cannot be promised, and how many labels it would take."""
        error_free = math.log(COUNT_RISK) / math.log(accuracy)
        # The margin of a bound shrinks with the square root of the number of rows.
        estimates = [
            max(error_free / share, self.rows * ((mean - low) / (mean - accuracy)) ** 2)
            for share, mean, low in zip(self.shares, self.accuracies, self.lows, strict=True)
            if mean > accuracy
        ]
        if self.rows > error_free and not estimates:
            return (
                f"the model cannot promise {100 * accuracy:g}% accuracy. On {self.rows:,} held-out "
                f"rows, even its surest answers are right only about {max(self.accuracies):.1%} of "
                "the time. It needs more labels, or more consistent ones."
            )
        # Very few rows give an erratic estimate. It is then assumed that half will be accepted.
        estimate = 2 * error_free
        if self.rows > error_free:
            estimate = min(*estimates, MAX_GROWTH * self.rows)
        needed = 10 * math.ceil(max(estimate, 1.2 * self.rows) / 10)
        return (
            f"there are too few labels to promise {100 * accuracy:g}% accuracy. That would take "
            f"about {needed:,} held-out rows, and there are {self.rows:,}. --labels holds out a "
            f"fifth, so label about {HELD_OUT_ONE_IN * (needed - self.rows):,} more rows, chosen "
            "at random. That is a rough estimate."
        )


def min_familiar_logit(top: np.ndarray) -> float:
    """Return the least largest logit of a text that resembles a class, given held-out rows'."""
    median = np.median(top)
    typical = median - (1 - UNFAMILIAR_FRACTION) * abs(median)
    return float(min(np.quantile(top, UNFAMILIAR_QUANTILE), typical))


def _chances_of_being_right(confidence: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Return (draws, rows) from the Laplace approximation of the posterior. The rows are sorted."""
    odds = np.log(confidence.clip(1e-6) / (1 - confidence).clip(1e-6))
    odds = odds.clip(-MAX_LOG_ODDS, MAX_LOG_ODDS)
    distances = np.linspace(0, BUMPS - 1, len(odds))[:, None] - np.arange(BUMPS)
    shift, slope = np.full(len(odds), PRIOR_SHIFT), PRIOR_SLOPE * (odds - odds.mean())
    features = np.column_stack([shift, slope, PRIOR_BUMP * np.exp(-(distances**2) / 2)])

    def chances(weights: np.ndarray) -> np.ndarray:
        return (1 + np.tanh((odds + weights @ features.T) / 2)) / 2

    weights = np.zeros(features.shape[1])
    for _ in range(20):  # Newton's method, with steps of at most 2 in any row's log odds.
        fitted = chances(weights)
        hessian = features.T * (fitted * (1 - fitted)) @ features + np.eye(len(weights))
        step = np.linalg.solve(hessian, features.T @ (right - fitted) - weights)
        weights += step / max(abs(features @ step).max() / 2, 1)
    noise = np.random.default_rng(0).standard_normal((POSTERIOR_DRAWS, len(weights)))
    return chances(weights + noise @ np.linalg.cholesky(np.linalg.inv(hessian)).T)
