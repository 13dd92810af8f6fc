"""Default settings give a true result: tuning, seen rows, references, and unsound verdicts."""

import itertools
import json
import random

import numpy as np
import pytest
import transformers

from backbones.kinds import KINDS, kind_of
from data_utils.labelled.splits import Split, TaskData
from data_utils.support.errors import UserError
from glue_eval import evaluate, load_settings
from glue_eval.finetuning import worker
from glue_eval.harness import check
from glue_eval.scoring.tables import format_results

FILLER = ["the", "a", "cat", "dog", "sat", "ran", "here", "there"]


def rows(count, seed, labels=("warm", "cool"), before=7):
    """Rows whose last word, after `before` random ones, gives the label."""
    choose = random.Random(seed)
    return [
        {
            "text": " ".join([*choose.choices(FILLER, k=before), ["red", "blue"][number % 2]]),
            "label": labels[number % 2],
        }
        for number in range(count)
    ]


@pytest.fixture
def run(toy_model, tmp_path):
    """Writes a task's files and scores it. Returns the results and the task's entry."""

    def run(train, dev, test=None, seen=None, **settings):
        (tmp_path / "hue").mkdir(exist_ok=True)
        for role, records in {"train": train, "dev": dev, "test": test}.items():
            if records:
                lines = "\n".join(map(json.dumps, records))
                (tmp_path / f"hue/{role}.jsonl").write_text(lines, "utf-8")
        places = {"model": toy_model, "extra_tasks": [tmp_path / "hue"], "save": tmp_path / "out"}
        results = evaluate(load_settings(**places | {"seeds": 1} | settings), seen=seen)
        return results, results["extra_tasks"]["hue"]

    return run


QUICK = {"lr": 1e-2, "max_epochs": 6, "batch_size": 8}
BRIEF = QUICK | {"max_epochs": 1}


def test_defaults_find_a_rate_train_to_convergence_and_read_long_rows_whole(run, make_model, done):
    model = make_model(max_position_embeddings=160)
    train, dev = rows(64, 0, before=130), rows(32, 1, before=130)
    for record in train + dev:  # One word among so many is too faint for a toy encoder.
        record["text"] += f" {record['text'].split()[-1]}" * 20
    _, entry = run(train, dev, model=model, batch_size=8)
    assert (entry["score"], entry["cut"], entry["converged"], entry["learnt"]) == (1, 0, True, True)
    assert [title.split(", ")[-1] for title in done] == 3 * ["20 steps"] + 2 * ["60 steps"] + [
        "seed 1"
    ]
    run(train, dev, model=model, batch_size=8, seeds=[1, 2])
    assert len(done) == 7  # The search is kept too.

    results, entry = run(train, dev, model=model, max_seq_length=128, **QUICK | {"max_epochs": 1})
    assert (entry["cut"], entry["learnt"], entry["beaten_by"][-1]) == (1, False, "tfidf")
    assert "100.0% of the dev set's rows were cut" in format_results(results)


def test_a_slow_trial_logs_its_validations_once_a_minute(run, monkeypatch, caplog):
    monkeypatch.setattr("glue_eval.finetuning.loop.clock", itertools.count(step=40).__next__)
    caplog.set_level("INFO", "glue_eval")
    _, entry = run(rows(32, 0), rows(32, 1), **QUICK, patience=6)
    lines = [line.split(": ")[1] for line in caplog.messages if "dev score" in line]
    assert len(lines) == 3
    assert lines[-1] == f"dev score {100 * entry['curve'][-1]['score']:.1f} after 6.0 epochs"


def test_the_search_runs_after_a_transfer_and_for_each_batch_size(score, done, monkeypatch):
    monkeypatch.setattr("glue_eval.scoring.tuning.MIN_STEPS", 2)
    results = score(lr="auto", transfer_from="wnli", task_settings={"rte": {"batch_size": [8, 16]}})
    entry = results["tasks"]["rte"]
    assert (entry["score"], entry["transfer_from"], len(entry["grid"])) == (1, ["wnli"], 2)
    assert [title.split(",")[0] for title in done] == 6 * ["WNLI"] + 12 * ["RTE"]


def test_rows_that_training_saw_are_answered_but_not_scored(run, tmp_path):
    train = rows(64, 0)
    copies = [{"text": f"{row['text'].upper()}!", "label": row["label"]} for row in train[:30]]
    fresh = rows(10, 2, labels=("cool", "warm"))  # So every answer that counts is wrong.
    _, entry = run(train, rows(8, 1) + train[:3], copies + fresh, **QUICK)
    assert (entry["rows"], entry["left_out"], entry["score"]) == (8, 3, 1)
    test = entry["test"]
    assert (test["rows"], test["left_out"], test["metrics"]["accuracy"]) == (10, 30, 0)
    assert test["references"]["tfidf"] == 0
    assert {error["text"] for error in test["worst_errors"]} == {row["text"] for row in fresh}
    assert len((tmp_path / "out/predictions/hue-test.tsv").read_bytes().splitlines()) == 41

    with pytest.raises(UserError, match="score_seen_rows"):
        run(train, rows(8, 1), copies, **QUICK)
    _, entry = run(train, rows(8, 1), copies, score_seen_rows=True, **QUICK)
    assert (entry["test"]["rows"], entry["test"]["score"]) == (30, 1)


def test_rows_that_pretraining_saw_are_left_out_too(run):
    train, dev = rows(16, 0), rows(8, 1)
    _, entry = run(train, train[:2] + dev, seen=lambda texts: {1, 2, 3}, **BRIEF)
    assert (entry["rows"], entry["left_out"]) == (6, 4)
    with pytest.raises(UserError, match="pretraining"):
        run(train, dev, seen=lambda texts: set(range(8)), **BRIEF)


def test_a_test_file_with_one_label_throughout_is_only_predicted(run, tmp_path):
    _, entry = run(rows(16, 0), rows(8, 1), rows(6, 2, labels=("warm", "warm")), **BRIEF)
    assert "test" not in entry
    header, *answers = (tmp_path / "out/predictions/hue-test.tsv").read_text("utf-8").splitlines()
    assert (header, len(answers)) == ("index\tprediction", 6)


def test_a_baseline_is_fine_tuned_once_for_all_folders(run, make_model, done, tmp_path):
    train, dev = rows(16, 0), rows(8, 1)
    settings = QUICK | {"baseline": make_model(seed=1), "max_epochs": 10}
    _, first = run(train, dev, **settings)
    done.clear()
    _, second = run(train, dev, save=tmp_path / "second", **settings)
    assert (len(done), second["baseline"]) == (1, first["baseline"])

    done.clear()
    run(rows(16, 2), dev, save=tmp_path / "other-rows", **settings)
    assert len(done) == 2


def test_the_kept_model_gave_the_answers_to_a_test_file_that_has_changed(
    run, monkeypatch, tmp_path
):
    train, dev, test = rows(64, 0), rows(8, 1), rows(8, 3)
    run(train, dev, rows(8, 2), keep_models=True, **QUICK)
    finetune = worker.finetune

    def end_elsewhere(model, *arguments, **options):
        progress = finetune(model, *arguments, **options)
        model.classifier.weight.data *= -1
        return progress

    monkeypatch.setattr(worker, "finetune", end_elsewhere)
    run(train, dev, test, keep_models=True, **QUICK)
    stock = transformers.pipeline("text-classification", str(tmp_path / "out/models/hue"))
    written = np.loadtxt(tmp_path / "out/predictions/hue-test.tsv", str, skiprows=1)
    assert [one["label"] for one in stock([row["text"] for row in test])] == list(written[:, 1])


def test_check_refuses_what_would_be_refused_later(toy_settings, tmp_path):
    (tmp_path / "mine/models/rte").mkdir(parents=True)
    (tmp_path / "mine/models/rte/notes.txt").write_text("precious", "utf-8")
    faults = {
        "not written by this program": {"save": tmp_path / "mine", "keep_models": True},
        "is a file": {"save": tmp_path / "mine/models/rte/notes.txt/below"},
        "no fine-tuned head": {"model": None, "baseline": toy_settings["model"], "max_epochs": 0},
        "fp16": {"model": None, "precision": "fp16"},
    }
    for words, changes in faults.items():
        with pytest.raises(UserError, match=words):
            check(load_settings(**toy_settings | changes))
    check(load_settings(**toy_settings))
    assert not toy_settings["save"].exists()


def test_a_pair_is_a_copy_only_if_both_its_texts_are(tmp_path):
    passage = " ".join(f"word{number}" for number in range(200))
    for role, questions in {"train": ["who", "when"], "dev": ["When?", "where"]}.items():
        lines = [
            f"{question},{passage},{label}" for question, label in zip(questions, "ab", strict=True)
        ]
        (tmp_path / f"{role}.csv").write_text("\n".join(["text1,text2,label", *lines]), "utf-8")
    data = check(load_settings(extra_tasks={"pairs": tmp_path}))["pairs"]
    assert data.dev["pairs"].left_out == {0}


@pytest.mark.parametrize("attempts", [1, 2])
def test_a_collapsed_seed_is_tried_again_and_is_unsound_if_it_stays_so(
    run, make_model, monkeypatch, attempts
):
    finetune, calls = worker.finetune, []

    def collapse_the_baseline(model, *arguments, **options):
        progress = finetune(model, *arguments, **options)
        calls.append(options["seed"])
        model.classifier.weight.data *= not 2 <= len(calls) <= 1 + attempts
        return progress

    monkeypatch.setattr(worker, "finetune", collapse_the_baseline)
    _, entry = run(rows(64, 0), rows(40, 1), baseline=make_model(seed=1), **QUICK)
    assert len(calls) == 3 and calls[1] != calls[2]
    assert entry["gain"]["verdict"] == {1: "unclear", 2: "unsound"}[attempts]
    assert entry["baseline"]["seeds"][0]["retried"] == (attempts == 1)


def test_a_side_that_only_guesses_or_a_few_rows_make_a_verdict_unsound(run, make_model):
    train, baseline = rows(64, 0), make_model(seed=1)
    test = [row | {"author": number % 3} for number, row in enumerate(rows(40, 2))]
    _, entry = run(train, rows(4, 1), test, baseline=baseline, **QUICK)
    assert (entry["gain"]["verdict"], entry["gain"]["low"]) == ("unsound", None)
    assert "too few rows" in entry["gain"]["reason"]
    assert entry["test"]["gain"]["verdict"] == "unclear"

    dev = [row | {"author": 7} for row in rows(4, 1)]
    _, entry = run(train, dev, test, baseline=baseline, group_key="author", **QUICK)
    assert "too few groups" in entry["test"]["gain"]["reason"]

    coin = random.Random(0)
    tossed = [row | {"label": coin.choice(["warm", "cool"])} for row in rows(200, 2)]
    _, entry = run(train, rows(4, 1), tossed, baseline=baseline, **QUICK)
    assert "has not learnt" in entry["test"]["gain"]["reason"]


def test_a_script_that_the_model_cannot_read_is_refused(run, done):
    train = [{"text": f"ሰላም ዓለም {number}", "label": "ab"[number % 2]} for number in range(8)]
    with pytest.raises(UserError, match="unknown to this model"):
        run(train, rows(4, 1, labels="ab"))
    assert done == []


def test_large_targets_are_predicted_on_their_own_scale(run, tmp_path):
    prices = (2400.5, 2600.5)
    settings = QUICK | {"kind": "regression", "keep_models": True, "dropout": 0}
    run(rows(64, 0, prices), rows(8, 1, prices), **settings)
    table = np.loadtxt(tmp_path / "out/predictions/hue-dev.tsv", skiprows=1)
    assert table[:, 1] == pytest.approx(table[:, 2], abs=40)
    stock = transformers.pipeline("text-classification", str(tmp_path / "out/models/hue"))
    outputs = stock([row["text"] for row in rows(8, 1)])
    assert [output["score"] for output in outputs] == pytest.approx(table[:, 1], abs=0.01)


def test_the_details_of_a_classifier():
    kind = kind_of(KINDS["classification"].new_task("own", "abc"))
    split = Split([], [(text,) for text in "vwxyz"], [0, 0, 0, 1, 2])
    details = kind.details(split, [list("abbbb")], [0.9, 0.5, 0.8, 0.9, 0.6])
    assert details["by_class"]["b"] == {"f1": 0.4, "precision": 0.25, "recall": 1, "rows": 1}
    assert [list(one.values()) for one in details["confusions"]] == [["a", "b", 2], ["c", "b", 1]]
    assert [error["text"] for error in details["worst_errors"]] == ["x", "z", "w"]


def test_calibration_recovers_the_probabilities_of_an_overconfident_model():
    random = np.random.default_rng(0)
    logits = random.normal(size=(4000, 3)) * 2
    labels = (logits + random.gumbel(size=logits.shape)).argmax(1)
    kind = kind_of(KINDS["classification"].new_task("own", "abc")).calibrate(3 * logits, labels)
    assert kind.fitted["temperature"] == pytest.approx(3, rel=0.1)
    accuracy = (logits.argmax(1) == labels).mean()
    assert np.mean(kind.confidence(3 * logits, [])) == pytest.approx(accuracy, abs=0.02)


def test_a_taggers_dictionary_and_details():
    def split(*sentences):
        pairs = [[word.partition("/") for word in sentence.split()] for sentence in sentences]
        labels = ["\t".join(tag or "O" for _, _, tag in one) for one in pairs]
        return Split([], [tuple(word for word, _, _ in one) for one in pairs], labels)

    kind = kind_of(KINDS["tagging"].new_task("own", ["O", "B-LOC", "I-LOC", "B-PER"]))
    train = split("New/B-LOC York/I-LOC may be", "York/B-PER may", "May/B-PER may")
    dev = split("new/B-LOC york/I-LOC may", "York/B-LOC and Leeds/B-LOC")
    answers = kind.references(TaskData(kind.task, train))["dictionary"](dev, [])
    assert answers == ["B-LOC\tI-LOC\tO", "B-PER\tO\tO"]
    details = kind.details(dev, [answers], None)
    assert [one["prediction"] for one in details["confusions"]] == ["PER", "(none)"]
    [error] = details["worst_errors"]
    assert (error["label"], error["prediction"]) == ("York (LOC); Leeds (LOC)", "York (PER)")
