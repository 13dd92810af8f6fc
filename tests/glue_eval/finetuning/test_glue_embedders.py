"""An embedder's head in the harness, and the precision that `auto` chooses on a CPU."""

import json
import random
import shutil

import numpy as np
import pytest
import torch
import transformers

import pretrain
from backbones import device, sentence
from backbones.cutting import cut_model
from backbones.folders import write_files

CUES = ["red", "green", "blue"]
FILLER = ["the", "a", "cat", "dog", "sat", "ran", "here", "there"]
CPU = torch.device("cpu")


def rows(count, seed):
    choose = random.Random(seed)
    cues = [CUES[row % 3] for row in range(count)]
    texts = [[cue] * 3 + choose.choices(FILLER, k=choose.randint(2, 7)) for cue in cues]
    return [
        {"text": " ".join(choose.sample(words, len(words))), "label": cue}
        for words, cue in zip(texts, cues, strict=True)
    ]


@pytest.fixture
def hues(tmp_path):
    folder = tmp_path / "hues"
    folder.mkdir()
    for seed, role in enumerate(["train", "dev"]):
        lines = map(json.dumps, rows(45, seed))
        (folder / f"{role}.jsonl").write_text("\n".join(lines), encoding="utf-8")
    return {"tasks": [], "extra_tasks": {"hues": folder}, "keep_models": True, "max_epochs": 1}


def as_embedder(folder, pooling="mean"):
    write_files(folder, sentence.as_embedder({}, 32, 24, pooling))
    return folder


@pytest.mark.parametrize("family", ["bert", "roberta"])
def test_a_kept_embedder_is_a_stock_classifier_of_the_mean_vector(
    make_model, score, hues, tmp_path, family
):
    start = as_embedder(make_model(family, num_hidden_layers=2))
    results = score(**hues, model=start, lr=1e-9)  # Nothing is learnt but the class means.
    assert results["extra_tasks"]["hues"]["metrics"]["accuracy"] > 0.9

    kept, texts = tmp_path / "out/models/hues", [row["text"] for row in rows(9, 5)]
    stock = [
        answer["label"] for answer in transformers.pipeline("text-classification", kept)(texts)
    ]
    assert stock == [answer["prediction"] for answer in pretrain.load_predictor(kept)(texts)]

    tokenizer = transformers.AutoTokenizer.from_pretrained(kept)
    inputs = tokenizer(texts, padding=True, return_tensors="pt")
    with torch.no_grad():
        before, after = (
            transformers.AutoModel.from_pretrained(folder)(**inputs)[0] for folder in (start, kept)
        )
    mean = (before * inputs["attention_mask"][..., None]).sum(1)
    assert torch.cosine_similarity(mean, after[:, 0]).min() > 0.999

    # Cutting keeps the layer that averages, beside as many others as were asked for.
    cut = transformers.AutoModel.from_pretrained(cut_model(kept, 1, None))
    first, last = (layer.attention.self.query.weight.any() for layer in cut.encoder.layer)
    assert first and not last


def test_only_a_users_task_on_a_mean_pooled_embedder_gets_the_layer(
    make_model, score, hues, tmp_path
):
    def layers(task, model, **settings):
        score(**hues | settings, model=model)
        config = tmp_path / "out/models" / task / "config.json"
        return json.loads(config.read_bytes())["num_hidden_layers"]

    embedder = as_embedder(make_model())
    assert layers("hues", embedder) == 2
    assert layers("sst2", embedder, tasks="sst2", transfer_from="hues") == 2
    assert layers("sst2", embedder, tasks="sst2") == 1
    assert layers("hues", as_embedder(make_model(), "cls")) == 1
    assert layers("hues", make_model()) == 1


@pytest.fixture
def bf16_units(monkeypatch):
    monkeypatch.delenv("PRETRAIN_CPU_BF16")
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"amx_bf16": True}, raising=False)
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: True)


def test_auto_is_bf16_only_for_a_wide_model_on_a_cpu_with_the_units(bf16_units, monkeypatch):
    assert device.trains_in_cpu_bf16("auto", CPU, 384)
    assert not device.trains_in_cpu_bf16("auto", CPU, 128)
    assert not device.trains_in_cpu_bf16("fp32", CPU, 384)
    assert not device.trains_in_cpu_bf16("auto", torch.device("mps"), 384)
    assert device.choose_precision("auto", CPU) == "fp32"  # This is what prediction asks.
    with monkeypatch.context() as patch:
        patch.setenv("PRETRAIN_CPU_BF16", "0")
        assert not device.trains_in_cpu_bf16("auto", CPU, 384)
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_f": True})
    assert not device.trains_in_cpu_bf16("auto", CPU, 384)


def test_trials_train_in_bf16_and_score_in_fp32_unless_they_began_in_fp32(
    bf16_units, score, hues, done, tmp_path, monkeypatch
):
    def precisions(**settings):
        seeds = score(**hues | settings)["extra_tasks"]["hues"]["seeds"]
        return [seed["precision"] for seed in seeds]

    assert precisions() == ["fp32"]
    monkeypatch.setattr(device, "CPU_BF16_MIN_WIDTH", 32)
    assert precisions(seeds=[1, 2]) == ["fp32", "fp32"] and len(done) == 2

    shutil.rmtree(tmp_path / "out")
    assert precisions() == ["bf16"]
    [record] = tmp_path.glob("out/runs/*/result.json")
    [scored] = json.loads(record.read_bytes())["confidence"].values()
    shipped = pretrain.load_predictor(tmp_path / "out")([row["text"] for row in rows(45, 1)])
    np.testing.assert_allclose(scored, [row["confidence"] for row in shipped], atol=1e-5)
