"""Every family on packed rows, against the stock model on each example alone."""

import subprocess
import sys

import pytest
import torch
from transformers import ElectraConfig

from backbones.backbone import make_backbone
from backbones.families import FAMILIES
from backbones.layers import layers_of, only_layers
from backbones.loading import export_model, save_model
from pretrain import UserError

VARIANTS = {name: (name, {}) for name in FAMILIES} | {
    "factorised albert": (
        "albert",
        {"embedding_size": 8, "num_hidden_layers": 4, "num_hidden_groups": 2},
    ),
    "factorised electra": ("electra", {"embedding_size": 8}),
    "deberta-v2 proper": (
        "deberta-v2",
        {"conv_kernel_size": 3, "conv_groups": 2, "position_buckets": 16},
    ),
    "deberta with positions": ("deberta-v2", {"position_biased_input": True, "type_vocab_size": 2}),
}


@pytest.mark.parametrize("recomputes", [False, True])
@pytest.mark.parametrize("variant", VARIANTS)
def test_logits_and_gradients_equal_the_stock_exports(
    small, pack, stock, tokenizer, tmp_path, variant, recomputes
):
    name, values = VARIANTS[variant]
    encoder, rows = make_backbone(small(name, **values), checkpoint_activations=recomputes), pack()
    logits = rows.logits(encoder)
    export_model(encoder.model, tokenizer, tmp_path)
    theirs = stock(tmp_path)
    expected = rows.logits_alone(theirs)
    torch.testing.assert_close(logits, expected, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(
        rows.gradients(encoder.model, logits),
        rows.gradients(theirs, expected),
        atol=1e-5,
        rtol=1e-4,
    )
    assert theirs.get_output_embeddings().weight is theirs.get_input_embeddings().weight


def test_mpnet_skips_the_position_of_id_1_as_the_stock_model_does(
    small, pack, stock, tokenizer, tmp_path
):
    """That is the unknown token in a tokenizer of ours."""
    model, rows = small("mpnet"), pack()
    rows.ids[:, 5::17] = 1
    save_model(model, tokenizer, tmp_path)
    torch.testing.assert_close(
        rows.logits(make_backbone(model)), rows.logits_alone(stock(tmp_path)), atol=1e-4, rtol=1e-4
    )


def test_two_passes_before_one_backward_each_keep_their_own_reads(small, pack):
    def gradients(**options):
        encoder, first, second = make_backbone(small("bert"), **options), pack(), pack([(5, 9)], 16)
        logits = first.logits(encoder)
        return first.gradients(encoder, logits + second.logits(encoder).mean())

    torch.testing.assert_close(gradients(checkpoint_activations=True), gradients())


def test_the_table_needs_no_torch():
    code = "import sys, backbones.families, backbones.folders, backbones.offsets"
    code += "; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize("name", ["bert", "albert", "mpnet", "deberta-v2"])
def test_recomputing_keeps_few_activations(small, pack, name):
    plain, recomputing = (
        make_backbone(small(name), checkpoint_activations=flag) for flag in (False, True)
    )
    assert pack().kept_bytes(recomputing) < pack().kept_bytes(plain) / 2


@pytest.mark.parametrize("recomputes", [False, True])
@pytest.mark.parametrize("variant", [each for each in VARIANTS if each != "albert"])
def test_no_backward_pass_enters_frozen_layers(small, pack, variant, recomputes):
    name, values = VARIANTS[variant]
    frozen, rows = (
        make_backbone(small(name, **values), freeze_layers=2, checkpoint_activations=recomputes),
        pack([(9, 5)], 16),
    )
    layers, tracked = layers_of(frozen.model), []
    for layer in layers:
        layer.register_forward_pre_hook(lambda _, inputs: tracked.append(inputs[0].requires_grad))
    ours = rows.gradients(frozen.model, rows.logits(frozen))
    assert tracked[:3] == [False] * 3
    trained = {id(p) for name, p in frozen.model.named_parameters() if name in ours}
    inside = trained & set(map(id, frozen.model.base_model.parameters()))
    above = getattr(frozen.model.base_model, "final_norm", torch.nn.Identity())
    assert inside == set(map(id, [*layers[-1].parameters(), *above.parameters()]))
    assert trained > inside and id(frozen.model.get_output_embeddings().weight) not in trained
    whole = make_backbone(small(name, **values))
    expected = rows.gradients(whole.model, rows.logits(whole))
    torch.testing.assert_close(ours, {name: expected[name] for name in ours})


def test_freezing_that_cannot_be_meant_is_refused(small):
    with pytest.raises(UserError, match=r"share their weights.* Choose from 0, 3"):
        make_backbone(small("albert"), freeze_layers=1)
    with pytest.raises(UserError, match="the model has 3 layers"):
        make_backbone(small("bert"), freeze_layers=4)
    trunk = make_backbone(small("albert"), freeze_layers=0).model.base_model
    assert not trunk.get_input_embeddings().weight.requires_grad
    assert all(
        parameter.requires_grad for parameter in trunk.encoder.albert_layer_groups.parameters()
    )


def test_a_companion_runs_as_its_encoder_does(small, pack, stock, tokenizer, tmp_path):
    encoder, rows = make_backbone(small("bert"), attention="dense", freeze_layers=1), pack()
    save_model(small("roberta", dropout=0.5), tokenizer, tmp_path)
    teacher = encoder.companion(str(tmp_path)).train()
    torch.testing.assert_close(
        rows.logits(teacher), rows.logits_alone(stock(tmp_path)), atol=1e-4, rtol=1e-4
    )
    config = ElectraConfig(
        vocab_size=tokenizer.size, embedding_size=32, hidden_size=16, num_hidden_layers=1
    )
    generator = encoder.companion(config)
    assert (generator.width, generator.embedding_width) == (16, 32)
    assert rows.logits(generator).shape == (len(rows.reads), tokenizer.size)
    assert all(parameter.requires_grad for parameter in generator.parameters())
    assert (config.hidden_dropout_prob, generator.model.config.hidden_dropout_prob) == (0.1, 0)


@pytest.mark.parametrize("name", [name for name in FAMILIES if FAMILIES[name].has_plain_stack])
def test_the_top_layers_give_the_same_logits_from_stored_lower_outputs(small, pack, name):
    model, rows = small(name), pack()
    states = torch.zeros(*rows.ids.shape, 32)
    with only_layers(model, slice(2)):
        for row, at in rows.examples:
            has_types = FAMILIES[name].has_token_types
            types = {"token_type_ids": rows.types[row, at][None]} if has_types else {}
            states[row, at] = model.base_model(rows.ids[row, at][None], **types)[0][0].detach()
    encoder = make_backbone(model)
    expected = rows.logits(encoder)
    rows.ids[:] = 5
    with only_layers(model, slice(2, None), states):
        torch.testing.assert_close(rows.logits(encoder), expected, atol=1e-4, rtol=1e-4)
    assert len(layers_of(model)) == 3
