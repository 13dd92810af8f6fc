"""Our kernels against torch's own: the vocabulary's loss, the products, dropout, and the
allocator's tuning.
"""

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

from backbones import fast, products, vocabulary_loss

TARGETS, WIDTH, VOCABULARY = 300, 16, 1001


class Outputs(TorchDispatchMode):
    """Notes each operator's name, and the shape of what it gives."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        self.seen.append((operator.overloadpacket.__name__, getattr(result, "shape", torch.Size())))
        return result


@pytest.fixture(params=["in blocks", "whole rows"])
def head(monkeypatch, request):
    monkeypatch.setattr(products, "ONEDNN_IS_FASTER", request.param == "whole rows")
    monkeypatch.setattr(vocabulary_loss, "BLOCK", 100)
    monkeypatch.setattr(vocabulary_loss, "CPU_LOGITS", 70 * VOCABULARY)
    torch.manual_seed(0)
    shapes = (TARGETS, WIDTH), (VOCABULARY, WIDTH), (VOCABULARY,)
    return *(torch.randn(shape, requires_grad=True) for shape in shapes), torch.randint(
        VOCABULARY, (TARGETS,)
    )


@pytest.mark.parametrize(
    ("dtype", "tolerance"),
    [
        (None, 1e-5),
        (torch.bfloat16, 0.02),
        (torch.float16, 0.003),
    ],
)
@pytest.mark.parametrize("has_bias", [True, False])
def test_the_loss_and_its_gradients_are_cross_entropys(head, dtype, tolerance, has_bias):
    features, weight, bias, ids = head
    bias, inputs = (bias, head[:3]) if has_bias else (None, head[:2])
    with torch.autocast("cpu", dtype, enabled=bool(dtype)):
        ours = vocabulary_loss.vocabulary_loss(features, weight, bias, ids)
    theirs = F.cross_entropy(F.linear(features, weight, bias), ids, reduction="sum")
    assert ours.item() == pytest.approx(theirs.item(), rel=tolerance / 10)
    for own, other in zip(
        *(torch.autograd.grad(3 * loss, inputs) for loss in (ours, theirs)), strict=True
    ):
        assert own.shape == other.shape and (own - other).norm() < tolerance * other.norm()


def test_half_precision_logits_are_aligned_and_never_whole(head):
    with Outputs() as outputs, torch.autocast("cpu", torch.bfloat16):
        vocabulary_loss.vocabulary_loss(*head).backward()
    assert max(shape.numel() for _, shape in outputs.seen) < TARGETS * VOCABULARY / 4
    assert {shape[1] for name, shape in outputs.seen if name == "addmm"} == {1024}


def test_a_frozen_table_costs_no_gradient(head):
    def products_made():
        with Outputs() as outputs:
            vocabulary_loss.vocabulary_loss(*head).backward()
        return sum(name in ("mm", "addmm", "addmm_") for name, _ in outputs.seen)

    trained = products_made()
    head[1].requires_grad_(False)
    assert products_made() == trained * 2 / 3 > 0


def test_a_hopeless_target_has_a_capped_loss_and_bad_features_spoil_it(head):
    features, weight, bias, ids = head
    (loss := vocabulary_loss.vocabulary_loss(100 * features, weight, bias, ids)).backward()
    assert 60 < loss / TARGETS < 88 and all(each.grad.isfinite().all() for each in head[:3])
    features.data[7, 0] = torch.nan
    assert vocabulary_loss.vocabulary_loss(*head).isnan()


def test_no_targets_give_a_loss_of_zero_and_zero_gradients(head):
    features, weight, bias, ids = head
    (loss := vocabulary_loss.vocabulary_loss(features[:0], weight, bias, ids[:0])).backward()
    assert loss == 0 and not weight.grad.any() and not bias.grad.any()


@pytest.mark.skipif(
    not hasattr(torch.ops.mkldnn, "_linear_pointwise"), reason="this torch has no oneDNN"
)
@pytest.mark.parametrize("shape", [(96, 160), (160, 96)])
def test_products_through_onednn_equal_torchs(monkeypatch, shape):
    monkeypatch.setattr(products, "ONEDNN_IS_FASTER", True)
    layer, states = products.Linear(*shape), torch.randn(4, 100, shape[0], requires_grad=True)

    def run(forward):
        with Outputs() as outputs:
            output = forward(layer, states)
            found = (
                output,
                *torch.autograd.grad(output.sin().sum(), (states, layer.weight, layer.bias)),
            )
        return found, sum(name == "_linear_pointwise" for name, _ in outputs.seen)

    (ours, calls), (theirs, _) = run(products.Linear.forward), run(torch.nn.Linear.forward)
    assert calls == 3
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)


def test_dropout_in_bf16_drops_its_share_and_scales_the_rest():
    torch.manual_seed(0)
    with Outputs() as outputs:
        kept = fast.dropout(torch.ones(100_000, dtype=torch.bfloat16), 0.2)
    assert kept.unique().tolist() == [0, 1.25] and (kept == 0).float().mean() == pytest.approx(
        0.2, abs=0.005
    )
    assert not any("bernoulli" in name for name, _ in outputs.seen)


@pytest.mark.parametrize(
    ("device", "is_command", "tuned"),
    [("cpu", True, True), ("meta", True, False), ("cpu", False, False)],
)
def test_malloc_is_tuned_only_once_a_command_runs_a_model_on_the_cpu(
    monkeypatch, device, is_command, tuned
):
    monkeypatch.setattr("data_utils.support.console.owns_process", is_command)
    calls = []
    monkeypatch.setattr(fast, "keep_freed_memory", lambda: calls.append(1))
    sizes = {
        "hidden_size": 8,
        "num_attention_heads": 1,
        "num_hidden_layers": 1,
        "intermediate_size": 8,
    }
    model = transformers.BertModel(transformers.BertConfig(vocab_size=9, **sizes))
    fast.speed_up(model)
    assert not calls
    ids, mask = (
        torch.ones(1, 4, dtype=torch.long, device=device),
        torch.zeros(1, 1, 4, 4, device=device),
    )
    model.to(device)(ids, attention_mask=mask)
    assert bool(calls) == tuned
