"""The chunked KL over a vocabulary, against torch's own on the stock models' logits."""

import pytest
import torch
import transformers

from backbones import divergence, loading
from backbones.backbone import make_backbone


def backbone(width, rows):
    sizes = {"hidden_size": width, "intermediate_size": width, "num_attention_heads": 2}
    config = transformers.BertConfig(
        vocab_size=rows, num_hidden_layers=1, initializer_range=0.5, **sizes
    )
    return make_backbone(loading.new_model(config))


@pytest.mark.parametrize("targets", [7, 0])
def test_the_loss_and_its_gradients_are_torchs(monkeypatch, targets):
    monkeypatch.setattr(divergence, "CPU_LOGITS", 300)
    torch.manual_seed(0)
    student, teacher = backbone(8, 40), backbone(12, 48).requires_grad_(False)
    outputs, theirs = torch.randn(targets, 8, requires_grad=True), torch.randn(targets, 12)
    weights = [outputs, *student.model.cls.predictions.parameters()]

    ours = divergence.mlm_divergence(student, outputs, teacher, theirs)
    plain = torch.nn.functional.kl_div(
        student.model.cls.predictions(outputs).log_softmax(1),
        teacher.model.cls.predictions(theirs)[:, :40].softmax(1),
        reduction="sum",
    )
    torch.testing.assert_close(ours, plain)
    gradients = [
        torch.autograd.grad(3 * loss, weights, allow_unused=True) for loss in (ours, plain)
    ]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)
