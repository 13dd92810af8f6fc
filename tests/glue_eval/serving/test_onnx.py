"""ONNX exports, run by `predict` and, as their cards say, by onnxruntime and tokenizers alone."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import pretrain
from backbones.families import FAMILIES
from pretrain.serving import onnx_export

pytest.importorskip("onnxruntime")

TEXTS = ["red the cat", "blue a a a sat here there dog", "green", "red " + "the " * 50 + "dog"]
BLOCKED = ["torch", "transformers", "onnx", "pretrain", "glue_eval", "backbones"]


def run_card(export, output):
    """What the card's lines give for the first text, where nothing of ours can be imported."""
    [code] = re.findall("```python\n(.*?)```", (export / "README.md").read_text("utf-8"), re.DOTALL)
    code = code.replace("THIS_FOLDER", export.as_posix()).replace("A text", TEXTS[0])
    code = f"import sys; sys.modules |= dict.fromkeys({BLOCKED})\n{code}print({output}.tolist())"
    return np.array(json.loads(subprocess.check_output([sys.executable, "-c", code]))[0])


def test_a_classifier_in_int8(kept, command, tmp_path):
    model, task = kept("classification")
    to = tmp_path / "served"
    status, out, _ = command(
        "export", model, "--to", to, "--format", "onnx", "--int8", "--score-on", task
    )
    assert status == 0
    entry = json.loads((model.parents[1] / "results.json").read_bytes())["extra_tasks"]
    scores = dict(re.findall(r"^(torch|ONNX|ONNX in int8) +([\d.]+) ", out, re.MULTILINE))
    assert scores["torch"] == scores["ONNX"]
    wanted = 100 * entry["classification"]["test"]["score"]
    assert [float(score) for score in scores.values()] == pytest.approx([wanted] * 3, abs=5)

    ours, theirs = (pretrain.load_predictor(one)(TEXTS) for one in (to, model))
    assert ours == [
        one | {"confidence": pytest.approx(one["confidence"], abs=0.05)} for one in theirs
    ]
    predict = pretrain.load_predictor(to)
    assert ours == [predict([text])[0] for text in TEXTS]  # whatever else is in the batch
    temperature = json.loads((to / "task.json").read_bytes())["fitted"]["temperature"]
    shares = np.exp(run_card(to, "logits") / temperature)
    assert shares.max() / shares.sum() == pytest.approx(theirs[0]["confidence"], abs=0.05)
    for file in to.iterdir():
        for path in (sys.prefix, tmp_path.parent, Path(pretrain.__file__).parents[1]):
            assert str(path).encode() not in file.read_bytes()


def test_an_int8_export_that_loses_score_leaves_nothing(kept, command, tmp_path):
    model, task = kept("classification")
    model = shutil.copytree(model, tmp_path / "fragile")
    weights = load_file(model / "model.safetensors")
    # One huge unused row makes the embeddings' int8 step so coarse that every word becomes zero.
    name = next(name for name in weights if "word_embeddings" in name)
    weights[name][
        json.loads((model / "tokenizer.json").read_bytes())["model"]["vocab"]["[MASK]"]
    ] = 1e3
    save_file(weights, model / "model.safetensors", {"format": "pt"})
    flags = ["--format", "onnx", "--int8", "--score-on", task]
    with pytest.MonkeyPatch.context() as patch:  # as if the built-in text had shown no difference
        patch.setitem(onnx_export.TOLERANCE, "int8", np.inf)
        status, _, error = command("export", model, "--to", tmp_path / "served", *flags)
    assert status == 2 and "in int8 the score on classification falls" in error
    assert [path.name for path in tmp_path.iterdir()] == ["fragile"]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--format", "onnx"], "not replaced"),
        (["--int8"], "--format onnx"),
        (["--format", "onnx", "--best"], "checkpoint"),
    ],
)
def test_a_mistake_is_refused_and_the_model_stays(kept, command, flags, cause):
    model, _ = kept("classification")
    status, _, error = command("export", model, "--to", model, *flags)
    assert status == 2 and cause in error
    assert (model / "model.safetensors").is_file()


@pytest.mark.slow
def test_an_embedder(embedder, tmp_path, capsys):
    to = pretrain.export(embedder, tmp_path / "served", format="onnx")
    assert "neighbours" in capsys.readouterr().out
    ours, theirs = (pretrain.load_predictor(one)(TEXTS) for one in (to, embedder))
    ours, theirs = (np.array([row["embedding"] for row in rows]) for rows in (ours, theirs))
    assert ours == pytest.approx(theirs, abs=1e-5)
    assert run_card(to, "vectors") == pytest.approx(theirs[0], abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["pair", "regression", "tagging", "multilabel"])
def test_every_kind_keeps_its_score(kept, tmp_path, capsys, kind):
    model, task = kept(kind)
    to = pretrain.export(model, tmp_path / "served", format="onnx", score_on=task)
    in_torch, in_onnx = re.findall(r"^(?:torch|ONNX) +([\d.]+) ", capsys.readouterr().out, re.M)
    assert float(in_torch) == pytest.approx(float(in_onnx), abs=0.5)
    assert float(in_onnx) > 80
    assert np.isfinite(run_card(to, "logits")).all()


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_every_family(make_model, tmp_path, family):
    model = make_model(family, "SequenceClassification")
    to = pretrain.export(model, tmp_path / "served", format="onnx", int8=True)
    ours, theirs = (pretrain.load_predictor(one)(TEXTS) for one in (to, model))
    wanted = [row["confidence"] for row in theirs]
    assert [row["confidence"] for row in ours] == pytest.approx(wanted, abs=0.02)
