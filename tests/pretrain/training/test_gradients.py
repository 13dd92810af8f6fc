"""The gradient does not depend on the layout, idle heads are untouched, and the optimisers do what they say."""

import json
import math
import runpy
import sys
import types
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import kit
from kit import Rig
from pretrain import UserError
from pretrain.training.distributed import World
from pretrain.training.optimizers import Lamb

PROBE = Path(__file__).with_name("gradient_probe.py")
probe = runpy.run_path(str(PROBE))["probe"]
NO_DROPOUT = {"hidden_dropout": 0, "attention_dropout": 0}


@pytest.fixture(scope="module")
def hard(tiny):
    """Groups that span ranks, a short last group, unequal shares, idle heads, clipping, and tasks short of targets."""
    size = 14 * 48
    stages = [
        {"tasks": {"rg+fs+so+tf_idf": size, "nsp+tc+sbo": size}},
        {"tasks": {"tgs": 3 * size}, "mask_rate": 0.002},
    ]
    options = {"batch_size": 14, "rg_group": 3, "clip_grad": 0.5, "tgs_rate": 0.002, "loss_weights": {"so": 3}}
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
    heads = [{name.split(".")[0] for name in step["gradients"] if ".head." in name} for step in expected]
    assert heads[:2] == [{"task:rg", "task:fs", "task:so", "task:tf_idf"}, {"task:tc", "task:sbo"}]
    norm = torch.cat([gradient.flatten() for gradient in expected[0]["gradients"].values()]).norm()
    assert expected[0]["norm"] > 0.5 and norm == pytest.approx(0.5, rel=1e-3)
    counts = [step["targets"].get(task, 0) for step in expected[2:] for task in ("mlm", "tgs")]
    assert min(counts) == 0 and 0 < max(counts) < 5


@pytest.mark.parametrize("size", [6, 4, 1])
def test_accumulation_gives_the_same_gradient(hard, expected, size):
    assert_same(probe(hard | {"micro_batch_size": size}, World()), expected)


@pytest.mark.parametrize("ranks", [2, 3])
def test_ranks_give_the_same_gradient(hard, expected, ranks, tmp_path):
    command = [*kit.torchrun(ranks), PROBE, json.dumps(hard), tmp_path]
    kit.run(command, tmp_path / "log", env={"PYTHONPATH": str(PROBE.parents[1])})
    files = list(tmp_path.glob("*.pt"))
    assert len(files) == 3 * ranks
    for file in files:
        assert_same(torch.load(file), expected)


def test_rg_loss_and_weights_against_a_plain_computation(tiny):
    values = tiny | NO_DROPOUT | {"modes": "rg", "always_mlm": False, "batch_size": 10, "rg_group": 3, "clip_grad": 0}
    rig = Rig.of(**values, loss_weights={"rg": 2})
    engine, (batch,) = rig.engine(), rig.work(0)[1]
    result = engine.gradients(*rig.work(0))
    stock, projection = engine.model.encoder, engine.model.parts["rg"].head.projection
    firsts = stock(*map(torch.tensor, (batch.ids, batch.types, batch.positions, batch.owners)), torch.arange(10) * 48)
    queries, answers = projection(firsts[0::2]), projection(firsts[1::2])
    loss = 0
    for pair, group in enumerate([[0, 1, 2]] * 3 + [[2, 3, 4]] * 2):
        loss -= (F.cosine_similarity(queries[pair][None], answers[group]) / 0.1).log_softmax(0)[group.index(pair)]
    assert result.losses["rg"] == pytest.approx(loss.item(), rel=1e-5)
    torch.testing.assert_close(projection.weight.grad, torch.autograd.grad(2 * loss / 5, projection.weight)[0])


def test_the_cached_first_pass_sees_the_same_dropout(tiny, monkeypatch):
    rig = Rig.of(**tiny, modes="rg", micro_batch_size=2, hidden_dropout=0.3)
    engine, seen = rig.engine(), []
    engine.model.parts["rg"].head.projection.register_forward_hook(lambda *call: seen.append(call[-1].detach()))
    engine.gradients(*rig.work(0))
    assert len(seen) == 8
    torch.testing.assert_close(seen[:4], seen[4:])


def test_a_step_with_no_target_at_all_changes_nothing(tiny, tmp_path):
    run = kit.train(tmp_path, **tiny, mask_rate=1e-9, train_tokens=2 * kit.STEP)
    assert [(line["loss"], line["grad_norm"]) for line in kit.metrics(run, "train")] == [({}, None)] * 2
    assert not any(name.startswith("optimizer") for name in kit.tensors(run))


@pytest.fixture
def fake_apex(monkeypatch):
    """apex's documented signatures on the CPU. It counts steps per group, and pairs groups with masters by position."""

    class FusedAdam(torch.optim.Optimizer):
        def __init__(self, params, lr, betas, eps=1e-8, weight_decay=0.0):
            super().__init__(params, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay})
            self.param_groups_master = [{"params": [None] * len(group["params"])} for group in self.param_groups]

        @torch.no_grad()
        def step(self):
            for group, masters in zip(self.param_groups, self.param_groups_master, strict=False):
                group["step"] = count = group.get("step", 0) + 1
                for p in (p for p, _ in zip(group["params"], masters["params"], strict=False) if p.grad is not None):
                    state, (b1, b2) = self.state[p], group["betas"]
                    m = state.setdefault("exp_avg", torch.zeros_like(p)).lerp_(p.grad, 1 - b1) / (1 - b1**count)
                    v = state.setdefault("exp_avg_sq", torch.zeros_like(p)).lerp_(p.grad**2, 1 - b2) / (1 - b2**count)
                    p -= group["lr"] * (m / (v.sqrt() + group["eps"]) + group["weight_decay"] * p)

    class FusedLayerNorm(torch.nn.Module):
        def __init__(self, normalized_shape, eps=1e-5):
            super().__init__()
            self.shape, self.eps = normalized_shape, eps

        def forward(self, inputs):
            return F.layer_norm(inputs, self.shape, self.weight, self.bias, self.eps)

    monkeypatch.setitem(sys.modules, "apex.optimizers", types.SimpleNamespace(FusedAdam=FusedAdam))
    monkeypatch.setitem(sys.modules, "apex.normalization", types.SimpleNamespace(FusedLayerNorm=FusedLayerNorm))


@pytest.mark.parametrize("optimizer", ["adamw", "lamb", "apex_adam"])
def test_an_idle_head_and_its_vector_get_no_update_and_no_decay(tiny, optimizer, fake_apex):
    values = {"modes": "so,cap", "schedule": "sequential", "train_tokens": 4 * kit.STEP, "weight_decay": 0.5}
    rig = Rig.of(**tiny, **values, optimizer=optimizer, task_embeddings=True)
    engine, states = rig.engine(), []
    for number in range(4):
        states.append({name: value.clone() for name, value in engine.model.task_state().items()})
        engine.train(*rig.work(number))
    changed = [{key for key in a if not a[key].equal(b[key])} for a, b in (states[:2], states[2:])]
    assert [{key.split(".")[0] for key in keys} for keys in changed] == [{"mlm", "so"}, {"mlm", "cap"}]


def test_apex_adam_updates_the_whole_trunk_behind_an_idle_group(tiny, fake_apex):
    """XLM-R's MLM head comes before its trunk, and sits this step out."""
    rig = Rig.of(**tiny, family="xlm-roberta", modes="cap", always_mlm=False, optimizer="apex_adam")
    engine = rig.engine()
    engine.gradients(*rig.work(0))
    before = {name: p.detach().clone() for name, p in engine.model.named_parameters() if p.grad is not None}
    engine.optimizer.step(0.1)
    unchanged = [name for name, p in engine.model.named_parameters() if name in before and p.equal(before[name])]
    assert len(before) > 40 and not unchanged


def test_apex_parts_match_torchs_with_heads_that_take_turns_and_resume(tiny, tmp_path, fake_apex):
    values = tiny | {"modes": "so,nsp", "alternating": True, "train_tokens": 6 * kit.STEP, "adam_eps": 1e-4}
    fused = values | {"optimizer": "apex_adam", "apex_layer_norm": True, "save_iters": 3}
    ours, theirs = kit.train(tmp_path / "torch", **values), kit.train(tmp_path / "apex", **fused)
    weights = [{k: v for k, v in kit.tensors(run).items() if "optimizer" not in k} for run in (ours, theirs)]
    torch.testing.assert_close(*weights)
    kit.assert_same_run(kit.train(tmp_path / "resumed", **fused, load=str(kit.checkpoints(theirs)[0])), theirs)


@pytest.mark.parametrize("values", [{"optimizer": "apex_adam"}, {"optimizer": "apex_lamb"}, {"apex_layer_norm": True}])
def test_missing_apex_is_explained(tiny, values, monkeypatch):
    monkeypatch.setitem(sys.modules, "apex", None)
    with pytest.raises(UserError, match=r"nvidia-apex.*\nMeanwhile"):
        Rig.of(**tiny, **values).engine()


def test_lamb_takes_adamws_direction_at_the_weights_own_scale():
    torch.manual_seed(0)
    ours = torch.randn(5, 4, requires_grad=True)
    theirs = ours.detach().clone().requires_grad_()
    options = {"lr": 0.1, "betas": (0.9, 0.99), "eps": 1e-6}
    lamb, adamw = (
        Lamb([{"params": [ours], "weight_decay": 0.2}], **options),
        torch.optim.AdamW([theirs], weight_decay=0.2, **options),
    )
    for _ in range(3):
        before = ours.detach().clone()
        theirs.data.copy_(before)
        ours.grad = theirs.grad = torch.randn(5, 4)
        lamb.step()
        adamw.step()
        direction = (theirs - before) / (theirs - before).norm()
        torch.testing.assert_close(ours - before, 0.1 * before.norm() * direction)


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
