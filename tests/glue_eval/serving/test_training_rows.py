"""A kept model is never scored on the rows that trained or selected it, wherever it is copied."""

import json
import random
import re
import shutil

import pytest

import pretrain
from glue_eval import evaluate, load_settings

WORDS = ["the", "a", "cat", "dog", "sat", "ran", "here", "there"]
TUNING = {"lr": 1e-2, "batch_size": 16, "max_epochs": 3, "seeds": 1, "keep_models": True}


def write_rows(path, rows):
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return path


def read_rows(path):
    return list(map(json.loads, path.read_text(encoding="utf-8").splitlines()))


def new_rows(seed, count):
    rng = random.Random(seed)
    colours = rng.choices(["red", "green", "blue"], k=count)
    return [{"text": " ".join([cue, *rng.choices(WORDS, k=12)]), "label": cue} for cue in colours]


@pytest.fixture(scope="module")
def shipped(toy_model, tmp_path_factory):
    """A copy of a kept model, far from its results, and the rows of each part of its split."""
    root = tmp_path_factory.mktemp("shipped")
    file = write_rows(root / "colours.jsonl", new_rows(0, 240))
    evaluate(load_settings(model=toy_model, extra_tasks=[file], save=root / "out", **TUNING))
    splits = root / "out/splits/colours"
    rows = {role: read_rows(splits / f"{role}.jsonl") for role in ("train", "dev", "test")}
    return shutil.copytree(root / "out/models/colours", root / "copy"), rows


def score(model, file, save, **options):
    """Score a finished model on a file, and return the number of rows that the notes leave out."""
    settings = load_settings(model=model, extra_tasks=[file], max_epochs=0, save=save, **options)
    results = evaluate(settings)
    counts = re.findall(r"(\d+) row\(s\) of \S+ trained or chose", " ".join(results["notes"]))
    return results["extra_tasks"]["colours"]["score"], sum(map(int, counts))


def mislabelled(rows):
    """The rows in capitals and with wrong labels, so that scoring any of them lowers the score."""
    other = {"red": "green", "green": "blue", "blue": "red"}
    return [{"text": row["text"].upper(), "label": other[row["label"]]} for row in rows]


def test_a_copy_is_scored_only_on_the_rows_that_it_has_not_seen(shipped, tmp_path):
    model, rows = shipped
    used = mislabelled(rows["train"] + rows["dev"])
    file = write_rows(tmp_path / "colours.jsonl", sorted(used + rows["test"], key=str))
    alone = write_rows(tmp_path / "alone/colours.jsonl", rows["test"])
    expected, _ = score(model, alone, tmp_path / "a")
    assert score(model, file, tmp_path / "b") == (pytest.approx(expected), len(used))
    everything, left_out = score(model, file, tmp_path / "c", score_seen_rows=True)
    assert everything < expected - 0.3 and not left_out

    with pytest.raises(pretrain.UserError, match="none is left to score"):
        score(model, write_rows(file, rows["train"]), tmp_path / "d")


def test_a_model_that_is_tuned_again_remembers_both_sets_of_rows(shipped, tmp_path):
    model, rows = shipped
    second = new_rows(1, 60)
    write_rows(tmp_path / "colours/train.jsonl", second[:40])
    write_rows(tmp_path / "colours/dev.jsonl", second[40:])
    task = {"extra_tasks": [tmp_path / "colours"], "save": tmp_path / "out"}
    evaluate(load_settings(model=model, **task, **TUNING))
    again = shutil.copytree(tmp_path / "out/models/colours", tmp_path / "again")
    file = write_rows(tmp_path / "colours.jsonl", rows["train"] + second + rows["test"])
    assert score(again, file, tmp_path / "a")[1] == len(rows["train"]) + len(second)


def test_the_digests_hold_no_text_and_differ_between_models(shipped, toy_model, tmp_path):
    model, rows = shipped
    file = write_rows(tmp_path / "colours.jsonl", rows["train"])
    evaluate(load_settings(model=toy_model, extra_tasks=[file], save=tmp_path / "out", **TUNING))
    first, second = (
        json.loads((folder / "training_rows.json").read_bytes())["rows"]["train"]
        for folder in (model, tmp_path / "out/models/colours")
    )
    assert len(first) == len(rows["train"]) and not set(first) & set(second)
    assert all(re.fullmatch("[0-9a-f]{12}", digest) for digest in first)


def test_an_onnx_export_is_scored_on_the_unseen_rows_and_carries_the_digests(
    shipped, tmp_path, capsys
):
    pytest.importorskip("onnxscript")
    model, rows = shipped
    everything = sorted(rows["train"] + rows["dev"] + rows["test"], key=str)
    file = write_rows(tmp_path / "colours.jsonl", everything)
    export = pretrain.export(model, tmp_path / "onnx", format="onnx", score_on=file)
    assert re.search(rf"on\s+{len(rows['test'])}\s+(\S+\s+)?rows", capsys.readouterr().out)
    digests = [(folder / "training_rows.json").read_bytes() for folder in (export, model)]
    assert digests[0] == digests[1]
