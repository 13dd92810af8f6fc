"""A test file, a baseline, kept models, and the trials that earlier commands and releases left."""

import csv
import json
import random
import re
import shutil
from pathlib import Path

import pytest
import transformers

from data_utils.support.errors import UserError
from glue_eval import evaluate, load_settings
from glue_eval.finetuning import worker
from glue_eval.harness import check
from glue_eval.scoring.tables import format_results

RELEASED = Path(__file__).parents[1] / "fixtures/finetuning-1"


def write(path, labels=("warm", "cool"), rows=40):
    # The last word differs by file, so that no row of one copies a row of another.
    last = {"train": "a", "dev": "ran"}.get(path.stem, "there")
    words = random.Random(path.name).choices(["cat", "dog", "the", "sat", "here"], k=rows)
    filler = [f"{word} {last}" for word in words]
    records = [
        {"text": f"{['red', 'blue'][n % 2]} {filler[n]}", "label": labels[n % 2]}
        for n in range(rows)
    ]
    path.parent.mkdir(exist_ok=True)
    path.write_text("\n".join(map(json.dumps, records)), encoding="utf-8")


@pytest.fixture
def own(score, tmp_path):
    for split in ("train", "dev", "test"):
        write(tmp_path / f"hue/{split}.jsonl")
    return lambda **overrides: score(**{"tasks": [], "extra_tasks": [tmp_path / "hue"]} | overrides)


def test_the_test_file_has_no_say_in_any_choice(own, tmp_path):
    write(tmp_path / "hue/test.jsonl", ("cool", "warm"))  # so whatever is best on dev is worst here
    entry = own(lr=[1e-9, 1e-2], seeds=[1, 2])["extra_tasks"]["hue"]
    assert (entry["lr"], entry["score"], entry["test"]["score"], entry["test"]["grid"]) == (
        1e-2,
        1,
        0,
        [],
    )
    for seed in entry["seeds"]:
        assert len(seed["validations"]) == 4
        assert (
            seed["kept_step"]
            == max(seed["validations"], key=lambda one: one["score"])["step"]
            < seed["steps"]
        )
    assert (tmp_path / "out/predictions/hue-test.tsv").read_text(encoding="utf-8").split("\n")[
        1
    ] == "0\twarm\tcool"

    write(tmp_path / "hue/test.jsonl", rows=10)
    assert own(lr=[1e-9, 1e-2], seeds=[1, 2])["extra_tasks"]["hue"]["test"]["score"] == 1
    (tmp_path / "hue/test.jsonl").unlink()
    [seed] = own()["extra_tasks"]["hue"]["seeds"]
    assert (seed["validations"], seed["kept_step"]) == ([], seed["steps"])


@pytest.mark.parametrize(
    "rows", ["text\nblue dog\nred cat\n", "text,label\nblue dog,-1\nred cat,\n"]
)
def test_a_test_file_with_no_labels_is_only_predicted(own, tmp_path, rows):
    (tmp_path / "hue/test.jsonl").unlink()
    (tmp_path / "hue/test.csv").write_text(rows, encoding="utf-8")
    results = own()
    assert "test" not in results["extra_tasks"]["hue"]
    assert "hue: test.csv has no labels, so it is only predicted." in results["notes"]
    assert (
        tmp_path / "out/predictions/hue-test.tsv"
    ).read_bytes() == b"index\tprediction\n0\tcool\n1\twarm\n"


def test_a_model_gains_exactly_nothing_over_itself(own, done, toy_model, tmp_path):
    results = own(baseline=shutil.copytree(toy_model, tmp_path / "twin"), seeds=[1, 2])
    entry = results["extra_tasks"]["hue"]
    for one in (entry, entry["test"]):
        assert [one["gain"][key] for key in ("mean", "low", "high", "verdict")] == [
            0,
            0,
            0,
            "unclear",
        ]
    assert len(done) == 2


def test_each_model_has_its_own_tokenizer_and_setting_and_the_baseline_is_reused(
    own, done, make_model
):
    blind = make_model("roberta", seed=1)
    vocab = {word: n for n, word in enumerate(["[UNK]", "[PAD]", "[CLS]", "[SEP]", "[MASK]", "a"])}
    transformers.BertTokenizer(vocab=vocab).save_pretrained(blind)
    options = {"baseline": blind, "lr": [1e-9, 1e-2], "seeds": [1, 2, 3]}
    results = own(**options)
    entry = results["extra_tasks"]["hue"]
    assert (entry["lr"], entry["baseline"]["lr"], results["baseline"]["type"]) == (
        1e-2,
        1e-9,
        "roberta",
    )
    assert entry["baseline"]["test"] == entry["test"]["baseline"]
    gain = entry["test"]["gain"]
    assert gain["mean"] == pytest.approx(
        entry["test"]["score"] - entry["test"]["baseline"]["score"]
    )
    assert (gain["verdict"], gain["low"]) == ("unsound", None)
    assert "the baseline gave every row the same answer" in format_results(results)
    assert "hue, baseline: seeds 1, 2, 3 gave every row the same answer." in results["notes"]

    done.clear()
    results = own(**options | {"model": make_model(seed=2), "seeds": 1})
    assert len(done) == 2
    assert "With one seed" in format_results(results)


def test_a_diverged_seed_leaves_the_gain_undefined(score, toy_model):
    results = score(tasks="stsb", lr=1e30, baseline=toy_model)
    assert results["tasks"]["stsb"]["gain"]["mean"] is None
    assert "unsound" in format_results(results)


@pytest.mark.parametrize("scored_before", [False, True])
def test_the_best_model_is_kept_and_works_in_a_pipeline(own, done, tmp_path, scored_before):
    options = {"lr": [1e-9, 1e-2], "seeds": [1, 2]}
    if scored_before:
        own(**options)
    for _ in range(2):
        own(**options, keep_models=True)
    assert len(done) == 4 + scored_before
    assert len(list(tmp_path.glob("out/runs/*/model"))) == 1
    classify = transformers.pipeline(
        "text-classification", model=str(tmp_path / "out/models/hue"), device="cpu"
    )
    answers = classify(["red cat", "blue cat", "red " * 99], truncation=True)
    assert [one["label"] for one in answers[:2]] == ["warm", "cool"]


def test_a_kept_model_is_scored_on_a_test_file_with_a_class_that_dev_lacks(own, tmp_path):
    own(keep_models=True)
    write(tmp_path / "hue/dev.jsonl", rows=1)
    entry = own(model=tmp_path / "out/models/hue", max_epochs=0)["extra_tasks"]["hue"]
    assert (entry["classes"], entry["score"], entry["test"]["score"]) == (["cool", "warm"], 1, 1)


def test_a_class_that_the_baseline_lacks_is_reported_apart_from_the_gain(own, tmp_path):
    own(keep_models=True, save=tmp_path / "two")
    for split in ("train", "dev", "test"):
        file = tmp_path / f"hue/{split}.jsonl"
        text = {"train": "green a", "dev": "green ran", "test": "green there"}[split]
        rows = [json.dumps({"text": text + " cat" * n, "label": "fresh"}) for n in range(12)]
        file.write_text("\n".join([file.read_text("utf-8"), *rows]), "utf-8")
    own(keep_models=True, save=tmp_path / "three", max_epochs=8)
    new, old = (tmp_path / save / "models/hue" for save in ("three", "two"))
    results = own(model=new, baseline=old, max_epochs=0)
    entry = results["extra_tasks"]["hue"]["test"]
    assert entry["score"] == 1 > entry["baseline"]["score"]
    assert (entry["gain"]["mean"], entry["gain"]["verdict"]) == (0, "unclear")
    assert entry["new_classes"] == ["fresh"]
    assert re.search(r"^fresh \(new\) +12 +100.0", format_results(results), re.MULTILINE)


def test_a_baseline_that_is_no_model_is_refused_before_any_work(own, done, toy_settings, tmp_path):
    with pytest.raises(UserError, match="is for a run's glue block"):
        own(baseline="start")
    with pytest.raises(UserError, match=r"no folder with a config\.json"):
        own(baseline=tmp_path)
    assert done == []
    with pytest.raises(UserError, match="there is no folder"):
        check(load_settings(**toy_settings, baseline=tmp_path / "gone"))


def test_a_task_can_have_settings_of_its_own(score):
    tasks = score(
        tasks="rte,wnli", max_epochs=1, task_settings={"RTE": {"lr": "1e-9,1e-2", "max_epochs": 2}}
    )["tasks"]
    assert [(len(one["grid"]), one["seeds"][0]["steps"]) for one in tasks.values()] == [
        (2, 12),
        (1, 6),
    ]


@pytest.mark.parametrize("labels", [("=1+1", "a\tb\rc"), ("@SUM(1)", '"-"'), ("-1", "1")])
def test_class_names_stay_text_in_the_predictions(own, tmp_path, labels):
    for split in ("train", "dev", "test"):
        write(tmp_path / f"hue/{split}.jsonl", labels, rows=2)
    own(max_epochs=1)
    with (tmp_path / "out/predictions/hue-dev.tsv").open(encoding="utf-8", newline="") as file:
        written = tuple(row["label"] for row in csv.DictReader(file, delimiter="\t"))
    assert (
        written
        == {"=1+1": ("'=1+1", "a\tb\rc"), "@SUM(1)": ("'@SUM(1)", '"-"'), "-1": labels}[labels[0]]
    )


def test_a_folder_must_hold_one_file_for_each_split(own, tmp_path):
    write(tmp_path / "hue/train_dev.jsonl")
    check(load_settings(extra_tasks=tmp_path / "hue"))
    write(tmp_path / "hue/valid.jsonl")
    with pytest.raises(UserError, match=r"dev\.jsonl and valid\.jsonl could both be the dev file"):
        own()
    for name in ("train", "valid"):
        (tmp_path / f"hue/{name}.jsonl").unlink()
    with pytest.raises(UserError, match="has no train file in"):
        own()


@pytest.fixture
def released(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(RELEASED, tmp_path / "released"))
    return lambda **overrides: evaluate(load_settings("settings.yaml", **overrides))


def test_trials_are_told_apart_by_the_precision_that_auto_stood_for(released, done, monkeypatch):
    released(precision="fp32")
    assert done == []
    monkeypatch.setattr(worker, "choose_precision", lambda *_, **__: "bf16")  # as on a GPU
    assert released()["extra_tasks"]["heat"]["seeds"][0]["precision"] == "bf16"
    released()
    assert len(done) == 2
