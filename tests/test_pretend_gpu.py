"""Training, export and fine-tuning take their `cuda` branches, on a pretend H100 and T4."""

import json
import logging
import math

import pytest
import torch
import transformers

import glue_eval
import kit
import pretrain
from backbones.families import FAMILIES
from kit import STEP
from pretend_gpu import H100, T4, pretend_gpu

TOKEN_TASKS = "mlm,sbo,cap,wlen,tf,tf_idf,tdr,tgs,tc"


@pytest.fixture
def values(tiny):
    return tiny | {"num_layers": 1, "num_workers": 0}


def waits_in_steps(gpu, values, steps=1):
    """Train, and return the places at which the host waited after the first step."""
    rig = kit.Rig.of(**values)
    engine = rig.engine()
    engine.train(*rig.work(0))
    gpu.waits.clear()
    results = [engine.train(*rig.work(1 + number)) for number in range(steps)]
    waits = dict(gpu.waits)
    assert all(math.isfinite(loss) for result in results for loss in result.losses.values())
    return waits


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_steps_without_a_wait(gpu, values, family):
    assert waits_in_steps(gpu, values | {"family": family, "modes": "mlm,so"}) == {}
    assert gpu.calls["linear"]


@pytest.mark.parametrize(
    "options",
    [
        {"modes": f"{TOKEN_TASKS},so,rg,fs", "task_embeddings": True},
        {"modes": "rg,fs", "micro_batch_size": 4},
        {"modes": "nsp,psp,sd,sc,reorder,discourse", "discourse_markers": ",".join(kit.MARKERS)},
        {"modes": "rtd"},
        {"modes": "rtd", "family": "deberta-v2"},
        {"optimizer": "muon", "family": "modernbert", "checkpoint_activations": True},
        {"optimizer": "lamb", "num_layers": 2, "freeze_layers": 1},
    ],
    ids=lambda options: "-".join(map(str, options.values()))[:30],
)
def test_each_task_and_optimiser_steps_without_a_wait(gpu, values, options):
    steps = 5 if "discourse_markers" in options else 1  # Tasks that lay rows out take turns.
    assert waits_in_steps(gpu, values | options, steps) == {}


def test_a_run_resumes_branches_exports_and_starts_another(gpu, values, tmp_path, caplog):
    values |= {"modes": "so", "train_tokens": 3 * STEP, "save_iters": 1, "keep_checkpoints": 3}
    with caplog.at_level(logging.INFO):
        whole = kit.train(tmp_path / "whole", **values)
    assert bool(gpu.calls["_flash_attention_forward"]) == (gpu.card == H100)
    assert [record.message for record in caplog.records if record.levelno > logging.INFO] == []

    with pytest.raises(pretrain.Stopped):
        kit.train(tmp_path / "resumed", **values, time_limit=1e-9)
    kit.assert_same_run(kit.train(tmp_path / "resumed", **values), whole)
    branch = kit.train(tmp_path / "branch", **values, load=str(kit.checkpoints(whole)[0]))
    kit.assert_same_run(branch, whole)

    exported = pretrain.export(whole, tmp_path / "exported")
    text = {key: values[key] for key in ("train_data", "presplit_sentences", "split")}
    rows = {key: values[key] for key in ("batch_size", "seq_length", "eval_rows", "num_workers")}
    adapted = kit.train(tmp_path / "adapted", **text, **rows, init=str(exported), train_tokens=STEP)
    left_off = kit.metrics(whole, "valid")[-1]["loss"]["mlm"]
    assert kit.metrics(adapted, "valid")[0]["loss"]["mlm"] == pytest.approx(left_off, rel=1e-3)


def test_the_gpu_follows_the_cpu(values):
    def losses():
        rig = kit.Rig.of(**values, modes="so,tf,rg", hidden_dropout=0, attention_dropout=0)
        return rig.engine().train(*rig.work(0)).losses

    on_cpu = losses()
    for card in (H100, T4):
        with pretend_gpu(card):
            assert losses() == pytest.approx(on_cpu, rel=0.03)


@pytest.fixture(scope="module")
def model(tiny, tmp_path_factory):
    run = kit.train(tmp_path_factory.mktemp("run"), **tiny | {"num_layers": 1}, train_tokens=STEP)
    return run / "model"


def labelled_row(kind, number):
    word = kit.WORDS[number % 2]
    filler = [f"d{number}", f"s{number % 7}"]
    if kind == "tagging":
        return {"tokens": [word, "Oslo", *filler], "tags": ["O", "B-LOC", "O", "O"]}
    label = word if kind == "classification" else number % 2 + number / 100
    return {"text": " ".join([word, *filler]), "label": label}


@pytest.mark.parametrize("kind", ["classification", "regression", "tagging"])
def test_each_kind_is_fine_tuned_scored_and_kept(gpu, model, tmp_path, kind):
    (tmp_path / "task").mkdir()
    for split, numbers in (("train", range(16)), ("dev", range(16, 24))):
        lines = [json.dumps(labelled_row(kind, number)) for number in numbers]
        (tmp_path / f"task/{split}.jsonl").write_text("\n".join(lines), encoding="utf-8")
    settings = glue_eval.load_settings(
        model=str(model),
        extra_tasks=[str(tmp_path / "task")],
        save=str(tmp_path / "out"),
        seeds=1,
        lr=1e-2,
        batch_size=8,
        max_epochs=2,
        keep_models=True,
    )
    glue_eval.evaluate(settings)
    assert gpu.calls["linear"]
    assert gpu.card.name in (tmp_path / "out/results.json").read_text(encoding="utf-8")
    assert (tmp_path / "out/models/task/model.safetensors").is_file()


def test_a_model_that_would_fetch_kernels_fails_the_test(h100, model):
    pytest.importorskip("kernels")
    loaded = transformers.AutoModel.from_pretrained(model, use_kernels=True).to("cuda")
    with pytest.raises(pytest.fail.Exception, match="use_kernels"):
        loaded.train()


def test_it_refuses_what_cuda_refuses_and_keeps_cudas_autocast(t4):
    there, here = torch.ones(2, 2, device="cuda"), torch.ones(2, 2)
    with pytest.raises(RuntimeError, match="same device"):
        there @ here
    with pytest.raises(TypeError, match="numpy"):
        there.numpy()
    with pytest.raises(RuntimeError, match="generator"):
        torch.randn(1, device="cuda", generator=torch.Generator())
    with torch.autocast("cuda", torch.float16):
        product = there @ there
        assert (product.dtype, product.softmax(0).dtype) == (torch.float16, torch.float32)
