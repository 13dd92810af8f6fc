"""Is model A better than model B? `compare` gives every such answer in the project.

The gain has a 95% interval for new seeds and a new sample of rows. Seeds are paired, and so are
rows. The variance of the seeds' gains, with Student's t, covers training noise, including each
seed's luck on each row. A jackknife over rows covers what all seeds share: that these rows happen
to suit one model. Each part is scaled by its own quantile before they are added (Banerjee's rule),
which keeps the coverage with only two seeds.
"""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from backbones.kinds.base import Answers, Kind
from data_utils.labelled.splits import Split, TaskData

QUANTILE = 0.975
MIN_ROWS = 30  # With fewer, two models often agree on every row, and the interval has no width.
MIN_GROUPS = 5
MAX_GROUPS = 2000  # In a larger set, the jackknife leaves out several rows at a time.
MIN_GAIN = 0.0005  # A smaller gain rounds to zero wherever it is shown.
SHUFFLES = 10


@dataclass(frozen=True)
class Scores:
    """One model's scores on one set. Higher is better, and NaN means undefined.

    Attributes:
        values: Shape (seeds, 1 + groups). Each seed's score on the set, and then its jackknife:
            the score without each group of rows. There are no groups if rows were not resampled.
        rows: The number of distinct rows that were scored, if it is known.
        flaw: Why these scores cannot support a comparison, if they cannot.
        unit: What a message calls the rows.
    """

    values: np.ndarray
    rows: int | None = None
    flaw: str | None = None
    unit: str = "rows"


@dataclass(frozen=True)
class Gain:
    """One model's score minus another's. A figure that cannot be computed is None."""

    seeds: int = 0
    mean: float | None = None
    low: float | None = None
    high: float | None = None
    model: float | None = None  # The mean of its seeds' scores.
    baseline: float | None = None
    verdict: Literal["better", "worse", "unclear", "unsound"] | None = None
    reason: str | None = None  # Why the verdict is "unsound".


def compare(a: Scores, b: Scores) -> Gain:
    """Return the gain of `a` over `b`, which were scored with the same seeds on the same rows.

    With too little evidence the verdict is "unsound", and there is no interval.
    """
    differences = a.values - b.values
    gain = Gain(len(differences), verdict="unsound")
    flaw = a.flaw or b.flaw
    if a.rows is not None and a.rows < MIN_ROWS:
        flaw = f"too few {a.unit}: {a.rows} are scored, and a verdict needs {MIN_ROWS}"
    if np.isnan(differences).any():
        return replace(gain, reason=flaw or "a score is undefined")

    mean, model, baseline = (float(side[:, 0].mean()) for side in (differences, a.values, b.values))
    gain = replace(gain, mean=mean, model=model, baseline=baseline)
    margin = margin_of_error(differences)
    is_visible = abs(mean) > MIN_GAIN
    # Short of a perfect score, rows or seeds that all differ alike are copies and not samples.
    are_copies = is_visible and margin < 1e-9 and model != 1
    if flaw or differences.size == 1 or are_copies:
        return replace(gain, reason=flaw or "there is too little data to measure the noise")
    gain = replace(gain, low=mean - margin, high=mean + margin, verdict="unclear")
    if is_visible and abs(mean) > margin:
        return replace(gain, verdict="better" if mean > 0 else "worse")
    return gain


def margin_of_error(values: np.ndarray) -> float:
    """Return half the width of the 95% interval of the mean of `values`, shaped as in `Scores`."""
    from scipy.special import stdtrit

    scores, left_out = values[:, 0], values[:, 1:]
    seeds, groups = left_out.shape
    of_rows = counted_twice = of_seeds = 0.0
    if groups > 1:
        factor = stdtrit(groups - 1, QUANTILE) ** 2 * (groups - 1)
        of_rows = factor * left_out.mean(0).var()
        luck = (left_out - left_out.mean(0)).var(1).sum()
        counted_twice = factor * luck / (seeds * max(seeds - 1, 1))
    if seeds > 1:
        of_seeds = stdtrit(seeds - 1, QUANTILE) ** 2 * scores.var(ddof=1) / seeds
    # Seeds that agree by chance never make the interval narrower than the rows alone allow.
    return math.sqrt(max(of_rows, of_seeds + max(of_rows - counted_twice, 0)))


def score_answers(
    kind: Kind, data: TaskData, split: Split, seeds: Sequence[Answers], part: str = ""
) -> Scores:
    """Score each seed's answers to `split`, the dev or test set of `data` that is named `part`."""
    groups = len(set(split.groups))
    flaw = "the training file is also scored" if data.scores_training_rows else None
    if 0 < groups < MIN_GROUPS:
        flaw = f"too few groups: the rows come from {groups}, and a verdict needs {MIN_GROUPS}"
    if any(kind.score(kind.measure(split.labels, answers, part)) is None for answers in seeds):
        return Scores(np.full((len(seeds), 1), np.nan), len(split.texts), flaw)
    values = [jackknife(kind, split.labels, answers, part, split.groups) for answers in seeds]
    return Scores(np.array(values), len(split.texts), flaw)


def jackknife(
    kind: Kind,
    gold: Sequence[Any],
    answers: Answers,
    part: str = "",
    groups: Sequence[Hashable] = (),
) -> np.ndarray:
    """Return a set's score, followed by its score without each group of rows.

    Rows with the same value in `groups` are left out together. By default each row is a group.
    """
    stats = kind.row_stats(gold, answers)
    groups = groups or range(len(stats))
    numbers = {group: number % MAX_GROUPS for number, group in enumerate(dict.fromkeys(groups))}
    by_group = np.zeros((min(len(numbers), MAX_GROUPS), stats.shape[1]))
    for group, of_row in zip(groups, stats, strict=True):
        by_group[numbers[group]] += of_row
    total = by_group.sum(0)
    metrics = kind.metrics(np.vstack([total, total - by_group]))
    return np.nan_to_num(kind.score({name: metrics[name] for name in kind.task.metrics_of(part)}))


def chance_score(kind: Kind, split: Split, answers: Answers, part: str = "") -> float:
    """Return about the best score that these answers would get in a random order.

    On metrics such as macro F1, this guess does better than always giving the majority class.
    """
    random = np.random.default_rng(0)
    shuffles = ([answers[row] for row in random.permutation(len(answers))] for _ in range(SHUFFLES))
    scores = [kind.score(kind.measure(split.labels, order, part)) or 0.0 for order in shuffles]
    return float(np.mean(scores) + 2 * np.std(scores, ddof=1)) + 1e-9  # A tie is no better.
