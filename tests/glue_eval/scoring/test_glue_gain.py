"""The gain's interval, in simulations where the truth is known."""

import numpy as np
import pytest
from scipy import stats

from backbones.kinds import KINDS, kind_of
from glue_eval.scoring.gain import Scores, compare, jackknife
from glue_eval.tasks import TASKS

OWN = KINDS["classification"].new_task("own", ("a", "b", "c", "d"))
TAGGING = KINDS["tagging"].new_task("ner", ("O", "B-A", "I-A", "B-B"))


@pytest.mark.parametrize(
    "task", [TASKS["cola"], TASKS["mrpc"], TASKS["stsb"], OWN, TAGGING], ids=lambda one: one.name
)
def test_leaving_a_row_out_gives_the_score_of_the_rest(task):
    random = np.random.default_rng(0)
    if task is TAGGING:
        gold, answers = (
            ["\t".join(random.choice(task.classes, 4)) for _ in range(25)] for _ in range(2)
        )
    elif task.classes:
        gold = [len(task.classes) - 1, *random.integers(min(3, len(task.classes)), size=24)]
        answers = list(random.choice([*task.classes[:3], *["unknown"] * (task is OWN)], 25))
    else:
        gold = list(random.normal(size=25))
        answers = list(gold + random.normal(size=25))
    subsets = [
        (gold, answers),
        *((gold[:n] + gold[n + 1 :], answers[:n] + answers[n + 1 :]) for n in range(5)),
    ]
    kind = kind_of(task)
    expected = [kind.score(kind.measure(*subset)) for subset in subsets]
    found = jackknife(kind, gold, answers)
    assert found[0] == pytest.approx(expected[0])
    assert found[:6] == pytest.approx(
        expected, abs=1e-9 if task.classes else 0.01
    )  # ranks stay as in the whole set


def test_rows_of_one_group_count_as_one_draw():
    """Twenty copies of each row, in one group, tell no more than the row alone."""
    kind, random = kind_of(OWN), np.random.default_rng(0)
    gold, answers = list(random.integers(4, size=30)), list(random.choice(OWN.classes, 30))
    copied = jackknife(kind, gold * 20, answers * 20, groups=[*range(30)] * 20)
    assert copied == pytest.approx(jackknife(kind, gold, answers))


def share_outside(seeds, rows, seed_noise, own_taste, trials, edge=0.0):
    """How often the interval excludes 0, for two models of which one has an `edge`.

    A row is answered rightly if its ease, the model's taste for it, the seed's quality and luck
    add up to over 0.
    """
    random, outside = np.random.default_rng(0), 0
    for _ in range(trials):
        ease, sides = random.normal(0.7, 1, rows), []
        for lead in (edge, 0):
            quality = random.normal(lead, seed_noise, (seeds, 1))
            right = (
                ease
                + random.normal(0, own_taste, rows)
                + quality
                + random.normal(0, 0.4, (seeds, rows))
                > 0
            )
            total = right.sum(1, keepdims=True)
            sides.append(np.hstack([total / rows, (total - right) / (rows - 1)]))
        outside += compare(*(Scores(side, rows) for side in sides)).verdict != "unclear"
    return outside / trials


@pytest.mark.parametrize(
    ("seeds", "rows", "seed_noise", "own_taste", "least"),
    [
        (2, 300, 0.2, 0, 0.025),
        (3, 300, 0.2, 0, 0.03),
        (5, 300, 0.2, 0, 0.03),
        (5, 300, 0.05, 0.5, 0.025),
        (3, 60, 0, 0.5, 0.01),
        (3, 300, 0, 0, 0.005),
        (1, 300, 0, 0.3, 0.03),
    ],
)
def test_equal_models_differ_in_about_one_trial_of_twenty_and_not_more(
    seeds, rows, seed_noise, own_taste, least
):
    assert least < share_outside(seeds, rows, seed_noise, own_taste, trials=1500) < 0.065


def test_one_seed_says_nothing_of_other_seeds():
    assert share_outside(1, 1000, 0.2, 0, trials=100) > 0.4


def test_a_real_gain_is_found():
    assert share_outside(5, 1000, 0.05, 0.2, trials=100, edge=0.25) > 0.9


@pytest.mark.parametrize("seeds", [2, 3, 8])
def test_with_seeds_alone_the_interval_is_that_of_a_paired_t_test(seeds):
    ours, theirs = np.random.default_rng(seeds).normal(size=(2, seeds))
    gain = compare(Scores(ours[:, None]), Scores(theirs[:, None]))
    assert (gain.low, gain.high) == pytest.approx(
        stats.ttest_rel(ours, theirs).confidence_interval()
    )


@pytest.mark.parametrize(
    ("ours", "theirs", "rows"),
    [
        ([0.8], [0.6], None),  # no estimate of the noise
        ([0.8] * 5, [0.6] * 5, None),  # every part of the rows is a copy of the others
        ([0.8, 0.79, 0.81, 0.8], [0.6] * 4, 29),
    ],
)
def test_too_little_evidence_gives_no_claim(ours, theirs, rows):
    gain = compare(Scores(np.array([ours]), rows), Scores(np.array([theirs]), rows))
    assert (gain.verdict, gain.low, gain.mean) == ("unsound", None, pytest.approx(0.2))
