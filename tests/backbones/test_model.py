"""Our encoder, loss and export against stock transformers, for every family."""

import json
import shutil

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from transformers import (
    AutoModel,
    AutoModelForMaskedLM,
    AutoModelForNextSentencePrediction,
    AutoTokenizer,
)

import kit
import pretrain
from backbones.families import FAMILIES
from backbones.fast import dropout
from backbones.loading import save_model
from backbones.vocabulary_loss import vocabulary_loss
from kit import Rig
from pretrain import UserError

NO_DROPOUT = {"hidden_dropout": 0, "attention_dropout": 0}
SIZES = ("num_layers", "hidden_size", "num_attention_heads")


def stock_model(folder, kind=AutoModelForMaskedLM):
    model, report = kind.from_pretrained(
        folder, attn_implementation="eager", output_loading_info=True
    )
    assert not report["missing_keys"]
    return model


def unpack(batch, config):
    """Each packed example as stock transformers takes it alone, with its flat positions in
    the batch.
    """
    for row, owners in enumerate(batch.owners):
        for owner in range(1, owners.max() + 1):
            at = np.flatnonzero(owners == owner)
            inputs = {"input_ids": torch.tensor(batch.ids[row, at])[None]}
            if getattr(config, "type_vocab_size", 0) > 1:
                inputs["token_type_ids"] = torch.tensor(batch.types[row, at])[None]
            yield inputs, at + row * batch.ids.shape[1]


def stock_mlm_loss(model, batch):
    labels = torch.full([batch.ids.size], -100)
    labels[batch.reads[batch.targets["mlm"].reads[:, 0]]] = torch.tensor(
        batch.targets["mlm"].labels[:, 0]
    )
    parts = [(inputs, labels[at][None]) for inputs, at in unpack(batch, model.config)]
    total = sum(
        model(**inputs, labels=own).loss * count
        for inputs, own in parts
        if (count := (own >= 0).sum())
    )
    return total / (labels >= 0).sum()


def our_logits(model, batch, shift=None):
    arrays = (batch.ids, batch.types, batch.positions, batch.owners, np.arange(batch.ids.size))
    outputs = model.eval().encoder(*map(torch.tensor, arrays), shift=shift)
    return model.encoder.model.get_output_embeddings()(model.encoder.mlm_transform(outputs))


def roughen(model):
    """New weights are so small that a wrong mask or position would hardly show."""
    for parameter in model.parameters():
        parameter.data += 0.15 * torch.randn_like(parameter)


@pytest.mark.parametrize(
    ("family", "modes"), [("bert", "mlm"), *((family, "so") for family in FAMILIES)]
)
def test_a_packed_example_gives_what_it_gives_alone_in_the_stock_export(
    tiny, tmp_path, family, modes
):
    values = tiny | {
        "family": family,
        "modes": modes,
        "seq_length": 400,
        "num_layers": 3,
        "batch_size": 6,
        "lr": 0.05,
    }
    run = kit.train(
        tmp_path / "run",
        **values | {"split": "1", "train_tokens": 2 * 6 * 400, "warmup": 0},
    )
    rig = Rig.of(**values | {"init": str(run)})
    model, (batch,) = rig.engine().model, rig.work(0)[1]
    stock, ours = stock_model(run / "model"), our_logits(model, batch)
    examples = list(unpack(batch, stock.config))
    assert (
        len(examples) > 6 and max(len(at) for _, at in examples) > 130
    )  # beyond ModernBERT's window
    for inputs, at in examples:
        torch.testing.assert_close(ours[at], stock(**inputs).logits[0], atol=1e-4, rtol=1e-4)
    assert stock.get_output_embeddings().weight is stock.get_input_embeddings().weight


@pytest.mark.parametrize("family", FAMILIES)
def test_mlm_loss_and_gradients_equal_stock(tiny, tmp_path, family):
    rig = Rig.of(**tiny | NO_DROPOUT, family=family, clip_grad=0)
    engine = rig.engine()
    roughen(engine.model)
    save_model(engine.model.encoder.model, rig.data.tokenizer, tmp_path)
    result, stock = engine.gradients(*rig.work(0)), stock_model(tmp_path).train()
    expected = stock_mlm_loss(stock, rig.work(0)[1][0])
    expected.backward()
    assert result.losses["mlm"] / result.targets["mlm"] == pytest.approx(expected.item(), rel=1e-5)
    ours = dict(engine.model.encoder.model.named_parameters())
    for name, parameter in stock.named_parameters():
        torch.testing.assert_close(ours[name].grad, parameter.grad, atol=1e-6, rtol=1e-4)


@pytest.mark.parametrize("targets", [0, 5, 600])
def test_the_chunked_loss_equals_cross_entropy(targets):
    torch.manual_seed(0)
    inputs = [
        torch.randn(shape, requires_grad=True) for shape in ((targets, 8), (2500, 8), (2500,))
    ]
    ids = torch.randint(2500, [targets])
    ours, theirs = (
        0.3 * vocabulary_loss(*inputs, ids),
        0.3 * F.cross_entropy(F.linear(*inputs), ids, reduction="sum"),
    )
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(
        torch.autograd.grad(ours, inputs), torch.autograd.grad(theirs, inputs), atol=1e-4, rtol=1e-4
    )


def test_bulk_dropout_has_the_right_rate_and_mean_and_follows_the_seed():
    torch.manual_seed(0)
    first, second = (dropout(torch.ones(999, 999), 0.1) for _ in range(2))
    assert [(first == 0).float().mean(), first.mean()] == pytest.approx([0.1, 1], abs=0.002)
    torch.manual_seed(0)
    assert first.equal(dropout(torch.ones(999, 999), 0.1)) and not first.equal(second)


def test_the_dropout_attention_path_and_activation_checkpointing_keep_the_gradient(tiny):
    def gradient(**options):
        rig = Rig.of(**tiny | options)
        (engine := rig.engine()).gradients(*rig.work(0))
        return [parameter.grad for parameter in engine.model.parameters()]

    torch.testing.assert_close(gradient(checkpoint_activations=True), gradient())
    torch.testing.assert_close(
        gradient(hidden_dropout=0, attention_dropout=1e-9), gradient(**NO_DROPOUT)
    )


@pytest.mark.parametrize("task", [None, "cap"])
def test_export_folds_a_task_vector_in(tiny, tmp_path, task):
    values = tiny | {"modes": "cap,so", "alternating": True, "task_embeddings": True, "lr": 0.03}
    run = kit.train(tmp_path / "run", **values, train_tokens=4 * kit.STEP)
    stock = stock_model(pretrain.export(kit.checkpoints(run)[-1], tmp_path / "out", task=task))
    rig = Rig.of(**values, init=str(run))
    model, (batch,) = rig.engine().model, rig.work(1)[1]
    ours, without = (
        our_logits(model, batch, model.parts[task or "mlm"].vector),
        our_logits(model, batch),
    )
    for inputs, at in unpack(batch, stock.config):
        torch.testing.assert_close(ours[at], stock(**inputs).logits[0], atol=1e-4, rtol=1e-4)
    assert (ours - without).abs().max() > 0.01
    card = (tmp_path / "out" / "README.md").read_text()
    assert (
        all(word in card for word in ("stage-1", "cap 768", "telltale.txt", "1,536 tokens"))
        and str(tmp_path.parent) not in card
    )


@pytest.fixture(scope="module")
def source(tiny, tmp_path_factory):
    """A pretrained BERT's folder."""
    rig, folder = Rig.of(**tiny), tmp_path_factory.mktemp("source")
    roughen(model := rig.engine().model.encoder.model)
    save_model(model, rig.data.tokenizer, folder)
    return folder


@pytest.fixture
def adapting(tiny, source, tmp_path):
    """Settings that start from a copy of `source`, with its weights changed by a function."""

    def values(change=lambda weights: weights, **more):
        folder = shutil.copytree(source, tmp_path / "source")
        save_file(
            change(load_file(source / "model.safetensors")),
            folder / "model.safetensors",
            {"format": "pt"},
        )
        sizeless = {key: value for key, value in tiny.items() if key not in (*SIZES, "tokenizer")}
        return sizeless | {"init": str(folder), "train_tokens": kit.STEP} | more

    return values


def without(part):
    return lambda weights: {
        name: value for name, value in weights.items() if not any(p in name for p in part.split())
    }


def test_gamma_and_beta_load_and_the_export_keeps_the_pooler(adapting, source, tmp_path):
    def old_names(weights):
        return {
            k.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): v
            for k, v in weights.items()
        }

    run = kit.train(tmp_path / "run", **adapting(old_names, lr=1e-9))
    before, after = (
        load_file(source / "model.safetensors"),
        load_file(run / "model" / "model.safetensors"),
    )
    torch.testing.assert_close(after, before)
    assert stock_model(run / "model", AutoModel).pooler.dense.weight.equal(
        before["bert.pooler.dense.weight"]
    )


def test_nsp_starts_from_the_pretrained_head(adapting, source):
    rig = Rig.of(**adapting(modes="nsp", always_mlm=False, **NO_DROPOUT))
    stock, (batch,) = stock_model(source, AutoModelForNextSentencePrediction), rig.work(0)[1]
    logits = torch.cat([stock(**inputs).logits for inputs, _ in unpack(batch, stock.config)])
    expected = F.cross_entropy(
        logits, torch.tensor(batch.targets["nsp"].labels).long(), reduction="sum"
    )
    assert rig.engine().gradients(*rig.work(0)).losses["nsp"] == pytest.approx(
        expected.item(), rel=1e-5
    )


def test_absent_heads_are_new_and_said_to_be(adapting, tmp_path, command):
    status, _, err = command(
        "--config",
        kit.write_config(
            tmp_path / "a.yaml", **adapting(without("cls. pooler"), save=tmp_path / "run")
        ),
    )
    assert status == 0 and "no MLM head, so it is new" in err and "no pooler" in err


@pytest.mark.parametrize(
    ("change", "more", "message"),
    [
        (without("layer.1.output.dense.bias"), {}, "lack bert.encoder.layer.1.output.dense.bias"),
        (without("transform.dense.bias"), {}, "lack cls.predictions.transform.dense.bias"),
        (lambda weights: weights | {"bert.pooler.dense.bias": torch.zeros(3)}, {}, "has the shape"),
        (dict, {"hidden_size": 64}, "hidden_size is 64, but the model has 32"),
        (
            dict,
            {
                "train_tokens": None,
                "stages": [{"tasks": {"so": 1}}, {"tasks": {"so": 1}, "seq_length": 513}],
            },
            "holds 512",
        ),
    ],
)
def test_weights_that_do_not_fit_are_refused_before_step_0(
    adapting, tmp_path, change, more, message
):
    with pytest.raises(UserError, match=message):
        kit.train(tmp_path / "run", **adapting(change, **more))
    assert not (tmp_path / "run" / "metrics.jsonl").exists()


def test_other_refusals(tiny, adapting, tmp_path):
    def refused(message, **values):
        with pytest.raises(UserError, match=message):
            Rig.of(**values).engine()

    refused(
        "holds 512",
        **tiny | {"seq_length": 513, "family": "roberta", "max_position_embeddings": 514},
    )
    refused("token-type rows", **tiny, family="modernbert", task_embeddings=True)
    values = adapting()
    refused(
        "other ids",
        **values,
        tokenizer=kit.save_tokenizer("bpe", kit.telltale_documents(), tmp_path / "bpe"),
    )
    (tmp_path / "source" / "config.json").write_text(json.dumps({"model_type": "bart"}))
    refused("with a decoder", **values)


def test_a_tokenizer_that_adds_tokens_gets_new_rows(adapting, source, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(source)
    tokenizer.add_tokens(["quokka"])
    tokenizer.save_pretrained(tmp_path / "more")
    run = kit.train(tmp_path / "run", **adapting(tokenizer=str(tmp_path / "more"), lr=1e-9))
    rows = stock_model(run / "model").get_input_embeddings().weight
    torch.testing.assert_close(rows[:-1], stock_model(source).get_input_embeddings().weight)
    assert (
        AutoTokenizer.from_pretrained(run / "model").convert_tokens_to_ids("quokka")
        == len(rows) - 1
    )


@pytest.mark.slow
def test_a_compiled_run_matches_and_exports(tiny, tmp_path):
    values = (
        tiny
        | NO_DROPOUT
        | {"modes": "so", "train_tokens": 2 * kit.STEP, "split": "1", "adam_eps": 1e-3}
    )
    plain, compiled = (
        kit.train(tmp_path / str(flag), **values, compile=flag) for flag in (False, True)
    )
    torch.testing.assert_close(
        stock_model(compiled / "model").state_dict(), stock_model(plain / "model").state_dict()
    )


@pytest.mark.parametrize(
    "name",
    [
        "google/bert_uncased_L-2_H-128_A-2",
        *(
            pytest.param(name, marks=pytest.mark.slow)
            for name in (
                "google-bert/bert-base-uncased",
                "FacebookAI/roberta-base",
                "answerdotai/ModernBERT-base",
                "distilbert/distilbert-base-uncased",
                "albert/albert-base-v2",
            )
        ),
    ],
)
def test_hub_models_start_from_stock_loss_and_take_real_steps(real_data, hub_model, name):
    values = {
        "train_data": str(real_data / "corpus/enwiki/AA/wiki_00"),
        "batch_size": 2,
        "seq_length": 160,
        "lr": 1e-5,
    }
    rig = Rig.of(
        **values | NO_DROPOUT, init=str(folder := hub_model(name)), modes="so", train_tokens=3 * 320
    )
    engine = rig.engine()
    results = [engine.train(*rig.work(number)) for number in range(3)]
    (stock := stock_model(folder)).tie_weights()  # ALBERT's decoder would keep a bias of zeros
    with torch.no_grad():
        expected = stock_mlm_loss(stock, rig.work(0)[1][0]).item()
    assert results[0].losses["mlm"] / results[0].targets["mlm"] == pytest.approx(expected, rel=1e-4)
    assert not any(result.not_finite for result in results)
    # Untouched, stock ALBERT scores about 8 on the first two batches; one step mends that.
    assert all(
        result.losses["mlm"] / result.targets["mlm"] < 6 for result in results["albert" in name :]
    )
