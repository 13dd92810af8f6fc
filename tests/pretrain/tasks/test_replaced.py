"""Replaced-token detection, against stock transformers' models on the same samples."""

import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file

import kit
from kit import Rig
from pretrain import UserError
from pretrain.tasks.generator import sample

PLAIN = {"hidden_dropout": 0, "attention_dropout": 0, "clip_grad": 0, "modes": "rtd"}


def step_with_samples(rig, engine, number=0):
    """The step's result, and each example alone: the generator's input, the encoder's, and
    the original text.
    """
    seen, work = [], rig.work(number)
    hook = engine.model.encoder.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    result = engine.gradients(*work)
    hook.remove()
    examples = []
    for filled, row in zip(seen[0], rig.data.batcher.examples(work[0], range(8)), strict=True):
        for example in row:
            original = np.nan_to_num(example.column("masked"), nan=-100).astype(int)
            ours = filled[example.offset : example.offset + len(example)]
            examples.append(
                [
                    torch.as_tensor(each)[None]
                    for each in (example.ids, ours, original, example.text)
                ]
            )
    return result, examples


def stock_losses(examples, generator, discriminator):
    """The mean losses over the step, from each stock model's own mean over an example."""
    sums, counts = torch.zeros(2), torch.zeros(2)
    for ids, filled, original, text in examples:
        masked = original != -100
        assert filled[~masked].equal(ids[~masked])
        replaced = torch.where(text, (masked & (filled != original)).float(), 0)
        own = F.binary_cross_entropy_with_logits(
            discriminator(filled)[text], replaced[text], reduction="sum"
        )
        mlm = generator(ids, original) * masked.sum() if masked.any() else torch.zeros(())
        sums, counts = (
            sums + torch.stack([mlm, own]),
            counts + torch.stack([masked.sum(), text.sum()]),
        )
    return sums / counts


def stock_copy(cls, model):
    stock = cls(type(model.config).from_dict(model.config.to_dict()))
    assert not stock.load_state_dict(model.state_dict(), strict=False).missing_keys
    return stock


def assert_same_gradients(stock, model, skip=()):
    ours = dict(model.named_parameters(remove_duplicate=False))
    for name, parameter in stock.named_parameters():
        if not name.endswith(skip):
            torch.testing.assert_close(
                ours[name].grad, parameter.grad, atol=2e-6, rtol=1e-4, msg=name
            )


def test_losses_and_gradients_are_those_of_stock_electras_two_models(tiny):
    rig = Rig.of(**tiny | PLAIN, family="electra", rtd_size=0.5)
    engine = rig.engine()
    ours, our_generator = engine.model.encoder.model, engine.model.parts["rtd"].head.generator.model
    generator = stock_copy(transformers.ElectraForMaskedLM, our_generator)
    discriminator = stock_copy(transformers.ElectraForPreTraining, ours)
    for table in ("word_embeddings", "position_embeddings"):
        setattr(
            discriminator.electra.embeddings, table, getattr(generator.electra.embeddings, table)
        )
    result, examples = step_with_samples(rig, engine)

    losses = stock_losses(
        examples,
        lambda ids, labels: generator(ids, labels=labels).loss,
        lambda ids: discriminator(ids).logits,
    )
    (losses[0] + 50 * losses[1]).backward()
    assert (generator.config.hidden_size, generator.config.num_hidden_layers) == (16, 2)
    assert result.losses.keys() == {"rtd", "rtd.generator"}
    assert [
        result.losses[name] / result.targets[name] for name in ("rtd.generator", "rtd")
    ] == pytest.approx(losses.tolist(), rel=1e-5)
    assert_same_gradients(generator, our_generator)
    assert_same_gradients(discriminator, ours)


def test_debertas_sharing_follows_a_plain_generator_table_and_difference_through_updates(tiny):
    rig = Rig.of(
        **tiny | PLAIN,
        family="deberta-v2",
        weight_decay=0,
        lr_decay_style="constant",
        warmup=0,
        adam_eps=1e-3,
    )
    engine = rig.engine()
    ours, head = engine.model.encoder.model, engine.model.parts["rtd"].head
    words = ours.get_input_embeddings().weight
    table, difference = (
        words.detach().clone().requires_grad_(),
        torch.zeros_like(words, requires_grad=True),
    )
    optimizer = torch.optim.AdamW([table, difference], lr=1e-3, eps=1e-3, weight_decay=0)
    for number in range(3):
        generator = stock_copy(transformers.DebertaV2ForMaskedLM, head.generator.model)
        generator.get_input_embeddings().weight = generator.get_output_embeddings().weight = (
            shared
        ) = torch.nn.Parameter(table.detach())
        trunk = stock_copy(transformers.DebertaV2Model, ours.base_model)
        _, examples = step_with_samples(rig, engine, number)
        engine.model.zero_grad()
        losses = stock_losses(
            examples,
            lambda ids, labels, model=generator: model(ids, labels=labels).loss,
            lambda ids, model=trunk: head.layers(
                model(inputs_embeds=(table.detach() + difference)[ids])[0]
            )[..., 0],
        )
        (losses[0] + 50 * losses[1]).backward()
        table.grad = shared.grad
        engine.model.zero_grad()
        engine.gradients(*rig.work(number))
        assert_same_gradients(trunk, ours.base_model, skip=("word_embeddings.weight",))
        torch.testing.assert_close(
            (words.grad, head.difference.grad), (table.grad, difference.grad)
        )
        engine.model.zero_grad()
        engine.train(*rig.work(number))
        optimizer.step()
        optimizer.zero_grad()
        torch.testing.assert_close(words, table + difference, atol=1e-6, rtol=0)
    assert generator.config.num_hidden_layers == 1 and difference.abs().max() > 1e-3


def test_samples_follow_the_generators_odds_and_are_never_barred_tokens():
    torch.manual_seed(0)
    table, features, bias = torch.randn(300, 4), torch.randn(1, 4), torch.randn(300)
    bias[:130] = -torch.inf
    samples = sample(features.expand(40_000, 4), table, bias, 1 - torch.rand(40_000, 2))
    expected = (features[0] @ table.T + bias).softmax(0)
    assert (
        samples.min() >= 130
        and (samples.bincount(minlength=300) / 40_000 - expected).abs().sum() < 0.06
    )
    assert sample(
        features.expand(2, 4), table, bias, torch.tensor([[1e-9, 1e-9], [1, 1]])
    ).tolist() == [130, 299]


@pytest.mark.parametrize(
    ("family", "style"), [("bert", "deberta"), ("roberta", "electra"), ("modernbert", "deberta")]
)
def test_micro_batches_give_the_same_gradient_even_with_no_mask_in_some(tiny, family, style):
    def gradients(size):
        values = (
            tiny
            | PLAIN
            | {"modes": "rtd+rg+cap", "family": family, "rtd_style": style, "mask_rate": 0.01}
        )
        rig = Rig.of(**values, micro_batch_size=size)
        (engine := rig.engine()).gradients(*(work := rig.work(0)))
        masks = [batch.counts["rtd.generator"] for batch in work[1]]
        return {
            name: p.grad for name, p in engine.model.named_parameters() if p.grad is not None
        }, masks

    (whole, _), (parts, masks) = gradients(None), gradients(2)
    assert min(masks) == 0 < max(masks)
    torch.testing.assert_close(parts, whole, atol=1e-5, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("style", ["electra", "deberta"])
def test_two_ranks_train_as_one(tiny, tmp_path, style):
    stages = [{"tasks": {"rtd+so": 3 * kit.STEP, "cap": kit.STEP}}]
    values = (
        tiny
        | PLAIN
        | {"modes": None, "stages": stages, "rtd_style": style, "adam_eps": 1e-2, "mask_rate": 0.01}
    )
    config = kit.write_config(
        tmp_path / "a.yaml", **values, save=tmp_path / "two", micro_batch_size=3
    )
    kit.run([*kit.torchrun(2), "-m", "pretrain", "--config", config], tmp_path / "log")
    torch.testing.assert_close(
        kit.tensors(tmp_path / "two"), kit.tensors(kit.train(tmp_path / "one", **values))
    )


@pytest.mark.parametrize("style", ["electra", "deberta"])
def test_it_is_staged_among_other_tasks_and_resumes_exactly(tiny, tmp_path, style):
    stages = [{"tasks": {"so": kit.STEP}}, {"tasks": {"rtd+so": 3 * kit.STEP, "cap": 2 * kit.STEP}}]
    values = tiny | {"stages": stages, "rtd_style": style, "save_iters": 3, "keep_checkpoints": 9}
    run = kit.train(tmp_path / "a", **values)
    kinds = {frozenset(line["loss"]) for line in kit.metrics(run, "train")}
    assert kinds == set(
        map(frozenset, (["mlm", "so"], ["rtd", "rtd.generator", "so"], ["mlm", "cap"]))
    )
    assert kit.metrics(run, "valid")[-1]["loss"].keys() == {
        "mlm",
        "so",
        "cap",
        "rtd",
        "rtd.generator",
    }
    kit.assert_same_run(kit.train(tmp_path / "b", **values, load=str(kit.checkpoints(run)[1])), run)


@pytest.mark.parametrize(
    ("family", "head"), [("bert", None), ("electra", "discriminator_predictions")]
)
def test_alone_it_neither_scores_nor_exports_an_mlm_head(tiny, tmp_path, family, head):
    run = kit.train(tmp_path, **tiny, family=family, modes="rtd", train_tokens=2 * kit.STEP)
    assert kit.metrics(run, "valid")[-1]["loss"].keys() == {"rtd", "rtd.generator"}
    names = load_file(run / "model" / "model.safetensors").keys()
    assert {name.split(".")[0] for name in names if "predictions" in name} == (
        {head} if head else set()
    )
    (architecture,) = json.loads((run / "model" / "config.json").read_text())["architectures"]
    assert architecture == ("ElectraForPreTraining" if head else "BertModel")
    assert "fill-mask" not in (run / "model" / "README.md").read_text()


def test_a_pretrained_generator_is_loaded_and_trained_on(tiny, tmp_path):
    folder = str(kit.train(tmp_path / "mlm", **tiny, train_tokens=kit.STEP) / "model")
    rig = Rig.of(**tiny | PLAIN, rtd_generator=folder)
    engine = rig.engine()
    generator = stock_copy(
        transformers.BertForMaskedLM, transformers.BertForMaskedLM.from_pretrained(folder)
    ).eval()
    result, examples = step_with_samples(rig, engine)
    expected = stock_losses(
        examples, lambda ids, labels: generator(ids, labels=labels).loss, lambda ids: ids * 0.0
    )
    assert result.losses["rtd.generator"] / result.targets["rtd.generator"] == pytest.approx(
        expected[0].item(), rel=1e-5
    )
    assert engine.model.parts["rtd"].head.generator.model.get_input_embeddings().weight.grad.any()

    generator.resize_token_embeddings(500, mean_resizing=False)
    generator.save_pretrained(tmp_path / "other")
    with pytest.raises(UserError, match="has 500 tokens"):
        Rig.of(**tiny | PLAIN, rtd_generator=str(tmp_path / "other")).engine()


def test_no_aux_keeps_its_masks_and_trains_the_encoders_own_mlm(tiny, tmp_path):
    run = kit.train(tmp_path, **tiny, modes="rtd", no_aux=True, train_tokens=kit.STEP)
    assert kit.metrics(run, "train")[-1]["loss"].keys() == {"mlm"}
