"""Multi-label tasks, from the metrics to the kept model."""

import csv
import json
import random

import numpy as np
import pytest
import transformers
from scipy.special import expit
from sklearn.metrics import f1_score, precision_recall_curve

from backbones.kinds import KINDS, kind_of, read_kind

CUES = ["blue", "green", "red"]
FILLER = ["the", "a", "cat", "dog", "sat", "ran", "here", "there"]
KIND = kind_of(KINDS["multilabel"].new_task("tags", "abcde"))


def listed(table):
    return [np.flatnonzero(row).tolist() for row in table]


def test_the_metrics_equal_scikit_learns():
    dice = np.random.default_rng(0)
    for rows in (1, 3, 10, 200):
        true, found = dice.random((2, rows, 5)) < [0.5, 0.3, 0.1, 0.02, 0]
        ours = KIND.measure(listed(true), list(map(KIND.spell, listed(found))))
        present = np.flatnonzero(true.any(0))
        assert ours == {
            "micro_f1": pytest.approx(f1_score(true, found, average="micro")),
            "macro_f1": pytest.approx(f1_score(true, found, average="macro", labels=present)),
        }


def test_thresholds_give_the_best_f1_and_confidences_are_true():
    dice = np.random.default_rng(0)
    logits = dice.normal([-1, -2, -3, 0, -9], 2, (4000, 5))
    true = dice.random(logits.shape) < expit(logits)
    outputs = 3 * logits + 2  # This model is too sure of itself, and too generous.
    kind = KIND.calibrate(outputs, listed(true))
    answers = kind.decode(outputs, [])
    for number, name in enumerate("abcd"):
        precision, recall, _ = precision_recall_curve(true[:, number], outputs[:, number])
        best = (2 * precision * recall / (precision + recall + 1e-12)).max()
        assert f1_score(true[:, number], [name in one for one in answers]) == pytest.approx(best)
    right = [answer == KIND.spell(own) for answer, own in zip(answers, listed(true), strict=True)]
    assert np.mean(kind.confidence(outputs, [])) == pytest.approx(np.mean(right), abs=0.02)


def test_a_row_is_left_without_a_label_only_if_some_dev_row_has_none():
    outputs, unsure = 4.0 * np.eye(5) - 2, np.array([[-9.0, -8, -9, -9, -9]])
    labels = listed(np.eye(5))
    assert KIND.calibrate(outputs, labels).decode(unsure, []) == [["b"]]
    assert KIND.calibrate(outputs, [*labels[:4], []]).decode(unsure, []) == [[]]


def test_a_task_is_learnt_and_its_kept_model_gives_the_same_answers(t4, score, tmp_path):
    dice, rows = random.Random(0), []
    for _ in range(300):
        labels = [cue for cue in CUES if dice.random() < 0.3]
        words = dice.sample(labels + dice.choices(FILLER, k=6), len(labels) + 6)
        rows.append(json.dumps({"text": " ".join(words), "labels": labels}) + "\n")
    (tmp_path / "tags.jsonl").write_text("".join(rows))
    task = {"tasks": [], "extra_tasks": [tmp_path / "tags.jsonl"]}
    results = score(
        **task, keep_models=True, device="cuda", precision="fp32", max_epochs=6, lr=5e-3
    )
    entry = results["extra_tasks"]["tags"]["test"]
    assert (entry["kind"], entry["labels"]) == ("multilabel", CUES)
    assert min(entry["score"], entry["references"]["tfidf"]) > 0.9
    assert 0.3 < entry["references"]["majority"] < 0.6

    save = tmp_path / "out"
    lines = (save / "splits/tags/test.jsonl").read_text().splitlines()
    with (save / "predictions/tags-test.tsv").open() as file:
        written = [json.loads(row["prediction"]) for row in csv.DictReader(file, delimiter="\t")]
    kind, _ = read_kind(save / "models/tags")
    thresholds = dict(zip(CUES, kind.fitted["thresholds"], strict=True))
    stock = transformers.pipeline("text-classification", save / "models/tags", device="cpu")
    assert written == [
        sorted(one["label"] for one in scores if one["score"] >= thresholds[one["label"]])
        for scores in stock([json.loads(line)["text"] for line in lines], top_k=None)
    ]
    again = score(
        model=save / "models/tags",
        **task,
        max_epochs=0,
        save=tmp_path / "again",
    )
    # Of the whole file, only the rows that neither trained nor chose the model are scored.
    assert again["extra_tasks"]["tags"]["metrics"] == entry["metrics"]
