"""Metrics against scikit-learn's and SciPy's, and averages against published ones."""

import numpy as np
import pytest
from scipy import stats
from sklearn import metrics

from backbones.kinds import KINDS, kind_of
from glue_eval.scoring.stats import average, median, spread
from glue_eval.tasks import TASKS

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


@pytest.mark.parametrize("seed", range(5))
def test_classification_metrics_equal_scikit_learns(seed):
    random = np.random.default_rng(seed)
    gold, answers = random.integers(4, size=40), random.integers(1, 6, size=40)
    kind = kind_of(KINDS["classification"].new_task("own", "0123456"))
    assert kind.measure(gold, list(map(str, answers))) == pytest.approx(
        {
            "accuracy": metrics.accuracy_score(gold, answers),
            "macro_f1": metrics.f1_score(gold, answers, labels=np.unique(gold), average="macro"),
        }
    )
    gold, answers = gold % 2, answers % 2
    for task, name, oracle in [
        ("mrpc", "f1", metrics.f1_score),
        ("cola", "mcc", metrics.matthews_corrcoef),
    ]:
        kind = kind_of(TASKS[task])
        found = kind.measure(gold, [kind.spell(answer) for answer in answers])
        assert found[name] == pytest.approx(oracle(gold, answers))


def test_correlations_equal_scipys_and_are_undefined_for_constant_or_missing_answers():
    measure = kind_of(TASKS["stsb"]).measure
    gold, answers = 1e6 + np.random.default_rng(0).integers(9, size=(2, 50)) / 10
    assert measure(gold, list(answers)) == pytest.approx(
        {
            "pearson": stats.pearsonr(gold, answers).statistic,
            "spearman": stats.spearmanr(gold, answers).statistic,
        }
    )
    for answers in ([0.1, 0.1, 0.1], [0, None, 2]):
        assert measure([0, 1, 2], answers) == {"pearson": None, "spearman": None}


def test_a_failed_seed_counts_as_the_worst():
    assert median([0.9, None, 0.5]) == 0.5
    assert median([0.9, None, None]) is None
    assert spread([1.0, None, 3.0, 2.0]) == {"min": 1.0, "max": 3.0, "std": 1.0}
