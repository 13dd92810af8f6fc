"""Metrics against their formulas, and averages against published ones."""

import pytest

from glue_eval.scoring.metrics import average, measure, median, spread

# BERT-base on the test sets (Devlin et al., 2019, and the GLUE leaderboard).
BERT_BASE = {
    "cola": {"mcc": 52.1},
    "sst2": {"accuracy": 93.5},
    "mrpc": {"accuracy": 84.8, "f1": 88.9},
    "stsb": {"pearson": 87.1, "spearman": 85.8},
    "qqp": {"accuracy": 89.2, "f1": 71.2},
    "mnli": {"accuracy": 84.6},
    "mnli-mm": {"accuracy": 83.4},
    "qnli": {"accuracy": 90.5},
    "rte": {"accuracy": 66.4},
    "wnli": {"accuracy": 65.1},
}


@pytest.mark.parametrize(("convention", "published"), [("leaderboard", 78.3), ("bert_paper", 79.6)])
def test_bert_bases_scores_give_its_published_averages(convention, published):
    result = average(convention, BERT_BASE | {"ax": {"mcc": 0.0}})
    assert (round(result["score"], 1), result["missing"]) == (published, [])


def test_an_average_names_what_it_lacks():
    result = average("leaderboard", {name: BERT_BASE[name] for name in ("rte", "mnli")})
    assert (result["score"], result["over"]) == (66.4, ["rte"])
    assert "mnli" in result["missing"]  # half of it does not count


def test_classification_metrics():
    tp, fn, fp, tn = 3, 1, 2, 4
    gold, predicted = [1] * (tp + fn) + [0] * (fp + tn), [1] * tp + [0] * fn + [1] * fp + [0] * tn
    assert measure(["accuracy", "f1", "mcc"], gold, predicted) == pytest.approx(
        {
            "accuracy": 0.7,
            "f1": 2 * tp / (2 * tp + fp + fn),
            "mcc": (tp * tn - fp * fn) / (5 * 4 * 6 * 5) ** 0.5,
        }
    )


def test_correlations_are_undefined_for_constant_or_missing_predictions():
    names = ["pearson", "spearman"]
    assert measure(names, [0, 1, 2], [0, 0.5, 2]) == pytest.approx(
        {"pearson": (12 / 13) ** 0.5, "spearman": 1}
    )
    assert (
        measure(names, [0, 1, 2], [3, 3, 3])
        == measure(names, [0, 1, 2], [0, None, 2])
        == dict.fromkeys(names)
    )


def test_a_failed_seed_counts_as_the_worst():
    assert median([0.9, None, 0.5]) == 0.5
    assert median([0.9, None, None]) is None
    assert spread([1.0, None, 3.0, 2.0]) == {"min": 1.0, "max": 3.0, "std": 1.0}
