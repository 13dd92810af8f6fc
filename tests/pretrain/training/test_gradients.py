"""The gradient does not depend on the layout of ranks and micro-batches."""

import json
import math
import runpy
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import forked
import kit
from kit import Rig
from pretrain import UserError
from pretrain.training.distributed import World

PROBE = Path(__file__).with_name("gradient_probe.py")
probe, updates = map(runpy.run_path(str(PROBE)).get, ("probe", "updates"))
NO_DROPOUT = {"hidden_dropout": 0, "attention_dropout": 0}


@pytest.fixture(scope="module")
def hard(tiny):
    """Groups across ranks, a short last group, unequal shares, idle heads, and few targets."""
    size = 14 * 48
    stages = [
        {"tasks": {"rg+fs+so+tf_idf": size, "nsp+tc+sbo": size}},
        {"tasks": {"tgs": 3 * size}, "mask_rate": 0.002},
    ]
    options = {
        "batch_size": 14,
        "rg_group": 3,
        "clip_grad": 0.5,
        "tgs_rate": 0.002,
        "loss_weights": {"so": 3},
    }
    return tiny | NO_DROPOUT | options | {"stages": stages, "task_embeddings": True}


@pytest.fixture(scope="module")
def expected(hard):
    return probe(hard, World())


def assert_same(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        assert ours["targets"] == theirs["targets"]
        assert ours["losses"] == pytest.approx(theirs["losses"], rel=1e-5)
        assert ours["norm"] == pytest.approx(theirs["norm"], rel=1e-4)
        torch.testing.assert_close(ours["gradients"], theirs["gradients"], atol=1e-6, rtol=1e-4)


def test_the_case_is_as_hard_as_it_claims(expected):
    heads = [
        {name.split(".")[0] for name in step["gradients"] if ".head." in name} for step in expected
    ]
    assert heads[:2] == [{"task:rg", "task:fs", "task:so", "task:tf_idf"}, {"task:tc", "task:sbo"}]
    norm = torch.cat([gradient.flatten() for gradient in expected[0]["gradients"].values()]).norm()
    assert expected[0]["norm"] > 0.5 and norm == pytest.approx(0.5, rel=1e-3)
    counts = [step["targets"].get(task, 0) for step in expected[2:] for task in ("mlm", "tgs")]
    assert min(counts) == 0 and 0 < max(counts) < 5


@pytest.mark.parametrize("size", [6, 4, 1])
def test_accumulation_gives_the_same_gradient(hard, expected, size):
    assert_same(probe(hard | {"micro_batch_size": size}, World()), expected)


@pytest.mark.parametrize("ranks", [2, pytest.param(3, marks=pytest.mark.slow)])
def test_ranks_give_the_same_gradient_and_the_same_update(hard, expected, ranks, tmp_path):
    forked.run([PROBE, json.dumps(hard), tmp_path], tmp_path / "log", ranks=ranks)
    files = list(tmp_path.glob("*.pt"))
    assert len(files) == 3 * ranks
    for file in files:
        assert_same(torch.load(file), expected)
    first, *others = (torch.load(tmp_path / f"{rank}.muon") for rank in range(ranks))
    torch.testing.assert_close(others, [first] * len(others), rtol=0, atol=0)
    for name, alone in updates(hard, World()).items():
        assert (first[name] - alone).norm() < 1e-3 * alone.norm()


def test_rg_loss_and_weights_against_a_plain_computation(tiny):
    values = (
        tiny
        | NO_DROPOUT
        | {"modes": "rg", "always_mlm": False, "batch_size": 10, "rg_group": 3, "clip_grad": 0}
    )
    rig = Rig.of(**values, loss_weights={"rg": 2})
    engine, (batch,) = rig.engine(), rig.work(0)[1]
    result = engine.gradients(*rig.work(0))
    stock, projection = engine.model.encoder, engine.model.parts["rg"].head.projection
    firsts = stock(
        *map(torch.tensor, (batch.ids, batch.types, batch.positions, batch.owners)),
        torch.arange(10) * 48,
    )
    queries, answers = projection(firsts[0::2]), projection(firsts[1::2])
    loss = 0
    for pair, group in enumerate([[0, 1, 2]] * 3 + [[2, 3, 4]] * 2):
        loss -= (F.cosine_similarity(queries[pair][None], answers[group]) / 0.1).log_softmax(0)[
            group.index(pair)
        ]
    assert result.losses["rg"] == pytest.approx(loss.item(), rel=1e-5)
    torch.testing.assert_close(
        projection.weight.grad, torch.autograd.grad(2 * loss / 5, projection.weight)[0]
    )


def test_the_cached_first_pass_sees_the_same_dropout(tiny, monkeypatch):
    rig = Rig.of(**tiny, modes="rg", micro_batch_size=2, hidden_dropout=0.3)
    engine, seen = rig.engine(), []
    engine.model.parts["rg"].head.projection.register_forward_hook(
        lambda *call: seen.append(call[-1].detach())
    )
    engine.gradients(*rig.work(0))
    assert len(seen) == 8
    torch.testing.assert_close(seen[:4], seen[4:])


def test_a_step_with_no_target_at_all_changes_nothing(tiny, tmp_path):
    run = kit.train(tmp_path, **tiny, mask_rate=1e-9, train_tokens=2 * kit.STEP)
    assert [(line["loss"], line["grad_norm"]) for line in kit.metrics(run, "train")] == [
        ({}, None)
    ] * 2
    assert not any(name.startswith("optimizer") for name in kit.tensors(run))


def test_running_out_of_memory_suggests_a_micro_batch(tiny):
    rig = Rig.of(**tiny)
    engine = rig.engine()
    engine.model.encoder.register_forward_pre_hook(lambda *_: torch.empty(2**55))
    with pytest.raises(UserError, match="--micro-batch-size 4"):
        engine.train(*rig.work(0))


def test_bf16_stays_close_to_fp32(tiny):
    def losses(precision):
        rig = Rig.of(**tiny | NO_DROPOUT, modes="rg,fs,so,tf,sbo", precision=precision)
        result = rig.engine().train(*rig.work(0))
        assert math.isfinite(result.grad_norm)
        return result.losses

    low, full = losses("bf16"), losses("fp32")
    assert low == pytest.approx(full, rel=0.03) and low != full
