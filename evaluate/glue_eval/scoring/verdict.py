"""Whether a comparison of two fine-tuned models is sound, and what it shows."""

import statistics
from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np

from glue_eval.scoring.choosing import Outcome, ScoredSet
from glue_eval.scoring.stats import Gain, gain, scores_without_rows
from glue_eval.scoring.trials import TrialProgress

FEWEST_ROWS = 30  # With fewer, two models often agree on every row, and the interval has no width.
FEWEST_GROUPS = 5
SHUFFLES = 10
STILL_RISING = 0.005  # A gain of the dev score over the last quarter of a run.


def measure_gain(
    ours: Outcome, theirs: Outcome, scored: ScoredSet, learnt: Sequence[bool | None]
) -> Gain:
    """The gain of `ours` over `theirs` on one set. `learnt` has each one's `has_learnt`."""
    seeds = sum(one.trial.seed is not None for one in ours.chosen)
    found = Gain(seeds)
    answers = [[scored.answers(one.record) for one in side.chosen] for side in (ours, theirs)]
    if all(scored.score(of_seed) is not None for side in answers for of_seed in side):
        jackknife = partial(
            scores_without_rows,
            scored.kind,
            scored.split.labels,
            part=scored.name,
            groups=scored.split.groups,
        )
        of_ours, of_theirs = (np.array(list(map(jackknife, side))) for side in answers)
        found = gain(of_ours, of_theirs, seeds)
    reason = _why_unsound({"the model": ours, "the baseline": theirs}, scored, learnt)
    if reason:
        return found._replace(low=None, high=None, verdict="unsound", reason=reason)
    return found


def _why_unsound(
    sides: Mapping[str, Outcome], scored: ScoredSet, learnt: Sequence[bool | None]
) -> str | None:
    rows = len(scored.split.texts)
    if rows < FEWEST_ROWS:
        return f"too few rows: {rows} are scored, and a verdict needs {FEWEST_ROWS}"
    groups = len(set(scored.split.groups))
    if 0 < groups < FEWEST_GROUPS:
        return f"too few groups: the rows are of {groups}, and a verdict needs {FEWEST_GROUPS}"
    for (who, side), has in zip(sides.items(), learnt, strict=True):
        for trial, record in side.chosen:
            when = "" if trial.seed is None else f" with seed {trial.seed}"
            if trial.data.scores_training_rows:
                return "the training file is also scored"
            if scored.has_diverged(record):
                return f"{who} diverged{when}"
            if scored.has_collapsed(record):
                return f"{who} gave every row the same answer{when}"
        if has is False:
            return f"{who} has not learnt the task: it does no better than a guess"
    return None


def has_learnt(
    outcome: Outcome, scored: ScoredSet, score: float | None, references: Mapping[str, float]
) -> bool | None:
    """Whether a fine-tuned model's `score` is clear of guessing; None if it was not fine-tuned.

    One guess is the majority's answer. The other is the model's own answers in a random order,
    which does better than that on metrics such as macro F1.
    """
    if not outcome.best.trial.data.train:
        return None
    if score is None:
        return False
    answers = scored.answers(outcome.best.record)
    random = np.random.default_rng(0)
    orders = [random.permutation(len(answers)) for _ in range(SHUFFLES)]
    by_chance = [scored.score([answers[row] for row in order]) or 0.0 for order in orders]
    luckiest = statistics.fmean(by_chance) + 2 * statistics.stdev(by_chance)
    return score > max(luckiest, references.get("majority", luckiest))


def has_converged(progress: TrialProgress) -> bool | None:
    """Whether the dev score had stopped rising by the end; None if it was not followed."""
    scores = [point["score"] or 0.0 for point in progress.validations]
    if len(scores) < 2:
        return None
    if progress.stopped_by:
        return progress.stopped_by != "divergence"
    return max(scores) - max(scores[: len(scores) * 3 // 4]) < STILL_RISING
