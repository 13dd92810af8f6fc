"""The optimisers do what they say, leave idle heads alone, and change nothing in a skipped step."""

import sys
import types

import pytest
import torch
import torch.nn.functional as F

import kit
from kit import Rig
from pretrain import UserError
from pretrain.training.optimizers import Lamb, Muon


@pytest.fixture
def fake_apex(monkeypatch):
    """apex on the CPU. It counts steps by group, and pairs groups with masters by position."""

    class FusedAdam(torch.optim.Optimizer):
        def __init__(self, params, lr, betas, eps=1e-8, weight_decay=0.0):
            super().__init__(
                params, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
            )
            self.param_groups_master = [
                {"params": [None] * len(group["params"])} for group in self.param_groups
            ]

        @torch.no_grad()
        def step(self):
            for group, masters in zip(self.param_groups, self.param_groups_master, strict=False):
                group["step"] = count = group.get("step", 0) + 1
                for p in (
                    p
                    for p, _ in zip(group["params"], masters["params"], strict=False)
                    if p.grad is not None
                ):
                    state, (b1, b2) = self.state[p], group["betas"]
                    m = state.setdefault("exp_avg", torch.zeros_like(p)).lerp_(p.grad, 1 - b1) / (
                        1 - b1**count
                    )
                    v = state.setdefault("exp_avg_sq", torch.zeros_like(p)).lerp_(
                        p.grad**2, 1 - b2
                    ) / (1 - b2**count)
                    p -= group["lr"] * (m / (v.sqrt() + group["eps"]) + group["weight_decay"] * p)

    class FusedLayerNorm(torch.nn.Module):
        def __init__(self, normalized_shape, eps=1e-5):
            super().__init__()
            self.shape, self.eps = normalized_shape, eps

        def forward(self, inputs):
            return F.layer_norm(inputs, self.shape, self.weight, self.bias, self.eps)

    monkeypatch.setitem(sys.modules, "apex.optimizers", types.SimpleNamespace(FusedAdam=FusedAdam))
    monkeypatch.setitem(
        sys.modules, "apex.normalization", types.SimpleNamespace(FusedLayerNorm=FusedLayerNorm)
    )


@pytest.mark.parametrize("optimizer", ["adamw", "muon", "lamb", "apex_adam"])
def test_an_idle_head_and_its_vector_get_no_update_and_no_decay(tiny, optimizer, fake_apex):
    values = {
        "modes": "so,cap",
        "schedule": "sequential",
        "train_tokens": 4 * kit.STEP,
        "weight_decay": 0.5,
    }
    rig = Rig.of(**tiny, **values, optimizer=optimizer, task_embeddings=True)
    engine, states = rig.engine(), []
    for number in range(4):
        states.append({name: value.clone() for name, value in engine.model.task_state().items()})
        engine.train(*rig.work(number))
    changed = [{key for key in a if not a[key].equal(b[key])} for a, b in (states[:2], states[2:])]
    assert [{key.split(".")[0] for key in keys} for keys in changed] == [
        {"mlm", "so"},
        {"mlm", "cap"},
    ]


def test_apex_adam_updates_the_whole_trunk_behind_an_idle_group(tiny, fake_apex):
    """XLM-R's MLM head comes before its trunk, and sits this step out."""
    rig = Rig.of(**tiny, family="xlm-roberta", modes="cap", always_mlm=False, optimizer="apex_adam")
    engine = rig.engine()
    engine.gradients(*rig.work(0))
    before = {
        name: p.detach().clone()
        for name, p in engine.model.named_parameters()
        if p.grad is not None
    }
    engine.optimizer.step(0.1)
    unchanged = [
        name
        for name, p in engine.model.named_parameters()
        if name in before and p.equal(before[name])
    ]
    assert len(before) > 40 and not unchanged


def test_apex_parts_match_torchs_with_heads_that_take_turns_and_resume(tiny, tmp_path, fake_apex):
    values = tiny | {
        "modes": "so,nsp",
        "alternating": True,
        "train_tokens": 6 * kit.STEP,
        "adam_eps": 1e-4,
    }
    fused = values | {"optimizer": "apex_adam", "apex_layer_norm": True, "save_iters": 3}
    ours, theirs = kit.train(tmp_path / "torch", **values), kit.train(tmp_path / "apex", **fused)
    weights = [
        {k: v for k, v in kit.tensors(run).items() if "optimizer" not in k}
        for run in (ours, theirs)
    ]
    torch.testing.assert_close(*weights)
    kit.assert_same_run(
        kit.train(tmp_path / "resumed", **fused, load=str(kit.checkpoints(theirs)[0])), theirs
    )


@pytest.mark.parametrize(
    "values", [{"optimizer": "apex_adam"}, {"optimizer": "apex_lamb"}, {"apex_layer_norm": True}]
)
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


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 0.01), (torch.float32, 0.03)])
def test_muon_agrees_with_torchs(dtype, tolerance):
    """torch's iterates in bf16, whose rounding is the difference."""
    torch.manual_seed(0)
    ours = [
        torch.randn(shape, requires_grad=True) for shape in [(48, 16), (16, 48), (48, 16), (24, 24)]
    ]
    theirs = [weight.detach().clone().requires_grad_() for weight in ours]
    muon = Muon([{"params": ours, "weight_decay": 0.2}], 0.05, dtype)
    stock = torch.optim.Muon(theirs, 0.05, weight_decay=0.2, adjust_lr_fn="match_rms_adamw")
    for _ in range(4):
        before = [weight.detach().clone() for weight in ours]
        for own, other, start in zip(ours, theirs, before, strict=True):
            other.data.copy_(start)
            own.grad = torch.randn_like(own)
            other.grad = own.grad.clone()
        muon.step()
        stock.step()
        for own, other, start in zip(ours, theirs, before, strict=True):
            assert (own - other).norm() < tolerance * (other - start).norm()


@pytest.mark.parametrize(("family", "matrices"), [("bert", 6), ("modernbert", 4)])
def test_muon_takes_the_layers_matrices_and_adamw_the_rest(tiny, family, matrices):
    rig = Rig.of(**tiny, family=family, modes="cap")
    adamw, muon = (
        rig.engine(),
        Rig.of(**tiny, family=family, modes="cap", optimizer="muon").engine(),
    )
    for engine in (adamw, muon):
        engine.train(*rig.work(0))
    theirs = dict(adamw.model.named_parameters())
    differ = {
        name
        for name, parameter in muon.model.named_parameters()
        if not parameter.equal(theirs[name])
    }
    assert len(differ) == 2 * matrices and all(
        ".layer" in name and theirs[name].ndim == 2 for name in differ
    )
    assert {
        key.split("/")[0] for key in muon.optimizer.state() if key.endswith("momentum_buffer")
    } == differ


def test_the_modern_settings_resume_exactly(tiny, tmp_path):
    values = tiny | {
        "optimizer": "muon",
        "lr_decay_style": "wsd",
        "cooldown": 0.5,
        "family": "modernbert",
    }
    values |= {
        "mask_rate": 0.3,
        "final_mask_rate": 0.15,
        "train_tokens": 6 * kit.STEP,
        "save_iters": 3,
    }
    whole = kit.train(tmp_path / "whole", **values)
    kit.assert_same_run(
        kit.train(tmp_path / "resumed", **values, load=str(kit.checkpoints(whole)[0])), whole
    )


@pytest.mark.parametrize("optimizer", ["adamw", "muon", "lamb", "apex_adam"])
def test_a_skipped_step_is_as_if_it_had_not_been(tiny, optimizer, fake_apex):
    rig = Rig.of(**tiny, optimizer=optimizer, weight_decay=0.5)
    spared, struck = rig.engine(), rig.engine()
    for number in range(4):
        if number % 2:
            spared.train(*rig.work(number))
            struck.train(*rig.work(number))
            continue
        with struck.model.encoder.model.get_input_embeddings().weight.register_hook(
            lambda gradient: gradient / 0
        ):
            assert struck.train(*rig.work(number)).not_finite == ["the gradient"]
    torch.testing.assert_close(struck.model.state_dict(), spared.model.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(struck.optimizer.state(), spared.optimizer.state(), rtol=0, atol=0)
