"""Copies and near copies among rows, against a comparison of every pair."""

import random

import numpy as np
import pytest

from data_utils import near_copies
from data_utils.near_copies import (
    copies_among,
    copy_groups,
    document_groups,
    document_signatures,
    signatures_of,
)

SENTENCE = "The second dose was given four weeks after the first one."


@pytest.mark.parametrize(
    ("text", "is_copy"),
    [
        (SENTENCE, True),
        ("  the SECOND dose was given, four weeks after the first one", True),
        (SENTENCE + " (copy)", True),
        (SENTENCE.replace("four", "six"), False),
        ("The second dose", False),
        ("今天的天气非常好我们一起去公园散步吧", True),
        ("👍", True),
        ("👎", False),
        ("", False),
    ],
)
def test_what_counts_as_a_copy(text, is_copy):
    among = [SENTENCE, "今天的天气非常好我们一起去公园散步。", "👍"]
    assert copies_among([text], among) == [is_copy]
    assert (copy_groups([*among, text])[-1] < len(among)) == is_copy


def test_empty_lists():
    assert (copies_among([], ["a"]), copies_among(["a"], []), copy_groups([])) == ([], [False], [])


def test_the_rows_found_are_those_that_comparing_every_pair_finds():
    rng = random.Random(0)
    originals = [[f"w{rng.randrange(500)}" for _ in range(rng.randint(5, 80))] for _ in range(200)]
    edited = [[word if rng.random() > 0.03 else "new" for word in row] for row in originals]
    old, new = (
        [set(zip(row, row[1:], row[2:], strict=False)) for row in rows]
        for rows in (originals, edited)
    )
    expected = [any(len(a & b) >= 0.8 * len(a | b) for b in old) for a in new]
    originals, edited = list(map(" ".join, originals)), list(map(" ".join, edited))
    assert 50 < sum(expected) < 150
    assert copies_among(edited, originals) == expected
    groups = [row if near else 200 + row for row, near in enumerate(expected)]
    assert copy_groups(originals + edited) == [*range(200), *groups]


def test_a_chain_of_near_copies_is_one_group():
    words = [f"w{number}" for number in range(400)]
    starts = random.Random(0).sample(range(0, 300, 2), 150)
    assert set(copy_groups([" ".join(words[start : start + 100]) for start in starts])) == {0}


@pytest.mark.parametrize("shared", [0, 250, 750])
def test_signatures_agree_as_often_as_shingles_are_shared(shared):
    ids = np.random.default_rng(0).integers(30_000, size=(100, 2, 1000)).astype(np.uint16)
    ids[:, 1, :shared] = ids[:, 0, :shared]
    signatures = signatures_of(ids.ravel(), np.arange(0, ids.size, 1000), 5)
    agreement = (signatures[::2] == signatures[1::2]).mean(axis=1)
    assert agreement.mean() == pytest.approx(shared / (2000 - shared), abs=0.02)
    assert agreement.std() < 0.08


def test_short_texts_that_differ_have_signatures_that_differ():
    signatures = signatures_of(np.arange(6000, dtype=np.uint16), np.arange(0, 6000, 3), 5)
    assert len(set(document_groups(signatures).tolist())) == 2000


def test_a_signature_does_not_depend_on_how_much_is_read_at_once(monkeypatch):
    rng = np.random.default_rng(0)
    bounds = np.cumsum([0, 3, 0, 200, 5, 31, 0, 0, 33, 1, 70])
    ids = rng.integers(1000, size=bounds[-1]).astype(np.uint16)
    alone = [document_signatures(ids, bounds[at : at + 2])[0] for at in range(10)]
    monkeypatch.setattr(near_copies, "CHUNK_TOKENS", 30)
    assert np.array_equal(document_signatures(ids, bounds), alone)


def test_long_rows_of_the_same_few_words_are_no_copies():
    dice = random.Random(0)
    logs = [" ".join(dice.choices(["up", "down", "slow", "ok"], k=1000)) for _ in range(3)]
    assert copy_groups([*logs, logs[2] + " at last"]) == [0, 1, 2, 2]
