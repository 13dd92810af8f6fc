"""Every type of masked language model in transformers: trained as the stock model, or refused."""

import copy
import json
import math
from signal import SIGTERM, raise_signal

import pytest
import torch
import transformers
from transformers import AutoConfig, AutoModel, AutoModelForMaskedLM, AutoTokenizer
from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

import glue_eval
import kit
import pretrain
from backbones.backbone import BackboneOptions, Packed, Stock, make_backbone
from backbones.divergence import mlm_divergence
from backbones.families import FAMILIES
from data_utils.tokenizing.tokenizer import load_tokenizer
from pretend_gpu import H100, T4, pretend_gpu
from pretrain import UserError

REFUSED = {
    **dict.fromkeys(["bart", "mbart", "mvp"], "with a decoder"),
    **dict.fromkeys(["modernvbert", "neomme", "ultravbert"], "more than text"),
    **dict.fromkeys(["mra", "yoso"], "code from the hub"),
    "perceiver": "latent",
    "reformer": "chunks",
}
IN_CI = ("nomic_bert", "longformer", "convbert")
TRAINED = [name for name in MODEL_FOR_MASKED_LM_MAPPING_NAMES if name not in REFUSED]
SMALL = {
    ("hidden_size", "d_model", "emb_dim", "dim", "embedding_size", "true_hidden_size"): 32,
    ("input_embedding_size", "output_embedding_size", "intra_bottleneck_size"): 32,
    ("pooler_hidden_size", "entity_emb_size", "pronunciation_embed_dim", "shape_embed_dim"): 32,
    ("intermediate_size", "d_inner", "hidden_dim"): 64,
    ("num_hidden_layers", "n_layers"): 2,
    ("num_attention_heads", "num_key_value_heads", "n_head", "n_heads"): 2,
    ("head_dim", "d_head", "entity_vocab_size", "pronunciation_vocab_size", "shape_vocab_size"): 16,
    ("initializer_range",): 0.2,  # With large weights, a wrong mask or position shows.
}
OWN_VALUES = {
    "funnel": {"block_sizes": [1, 1], "num_decoder_layers": 1},
    "longformer": {"attention_window": 8},
    "mobilebert": {"initializer_range": 0.1, "normalization_type": "layer_norm"},
    "tapas": {"initializer_range": 0.05},
    "xmod": {"default_language": "en_XX"},
}


def some_slow(names):
    return [pytest.param(name, marks=() if name in IN_CI else pytest.mark.slow) for name in names]


@pytest.fixture
def save(tokenizer, tmp_path):
    """Saves a small model that stock transformers alone has made."""

    def save(name, auto_class=AutoModelForMaskedLM, **own):
        usual = AutoConfig.for_model(name).to_dict()
        values = {key: size for keys, size in SMALL.items() for key in keys if key in usual}
        ids = {"pad": tokenizer.pad_id, "mask": tokenizer.mask_id}
        ids |= dict.fromkeys(["cls", "bos"], tokenizer.cls_id)
        ids |= dict.fromkeys(["sep", "eos"], tokenizer.sep_id)
        values |= {f"{role}_token_id": ids[role] for role in ids if f"{role}_token_id" in usual}
        values |= {"vocab_size": tokenizer.size} | OWN_VALUES.get(name, {}) | own
        torch.manual_seed(0)
        auto_class.from_config(AutoConfig.for_model(name, **values)).save_pretrained(
            tmp_path / name
        )
        tokenizer.copy_to(tmp_path / name)
        return str(tmp_path / name)

    return save


@pytest.fixture
def values(tiny):
    sizes = ("num_layers", "hidden_size", "num_attention_heads", "tokenizer")
    short = {"train_tokens": 2 * kit.STEP, "warmup": 0, "num_workers": 0}
    return {key: value for key, value in tiny.items() if key not in sizes} | short


def stock_loss(model, examples):
    """The summed loss by transformers' own `labels`, on each example alone."""
    total = 0
    for example in examples:
        labels = torch.from_numpy(example.column("masked")).nan_to_num(-100).long()
        inputs = {"input_ids": torch.from_numpy(example.ids)[None], "labels": labels[None]}
        if getattr(model.config, "type_vocab_size", 0) > 1:
            inputs["token_type_ids"] = torch.from_numpy(example.types)[None]
        masked = int((labels >= 0).sum())
        total += model(**inputs).loss.item() * masked if masked else 0
    return total


def test_at_least_35_types_are_trained():
    assert len(TRAINED) >= 35


@pytest.mark.parametrize("name", some_slow(TRAINED))
def test_it_trains_resumes_and_exports_with_the_stock_loss(name, save, values, stock, tmp_path):
    values |= {"init": save(name), "modes": "mlm,so"}
    whole = kit.train(tmp_path / "whole", **values)
    settings = pretrain.load_settings(**values, save=str(tmp_path / "resumed"))
    with pytest.raises(pretrain.Stopped):
        pretrain.train(settings, on_log=lambda line: line["step"] and raise_signal(SIGTERM))
    assert kit.checkpoints(tmp_path / "resumed")[-1].name == "step-00000001"
    resumed = kit.train(tmp_path / "resumed", **values)
    if name == "funnel":  # transformers zeroes its padding token's row whenever it is loaded.
        torch.testing.assert_close(kit.tensors(resumed), kit.tensors(whole))
    else:
        kit.assert_same_run(resumed, whole)

    before, after = stock(values["init"]), stock(whole / "model")
    assert not before.get_input_embeddings().weight.equal(after.get_input_embeddings().weight)
    values |= {"init": str(whole / "model"), "hidden_dropout": 0, "attention_dropout": 0}
    rig = kit.Rig.of(**values)
    ours = rig.engine().train(*rig.work(0)).losses["mlm"]
    assert ours == pytest.approx(stock_loss(after, rig.examples(1)), rel=1e-4)


@pytest.mark.parametrize("name", some_slow(TRAINED))
def test_examples_of_any_length_give_what_they_give_alone(name, save, values, stock, pack):
    folder = save(name)
    encoder = kit.Rig.of(**values, init=folder).engine().model.encoder.eval()
    rows = pack([(20, 3, 19), (48,), (4, 40)], 48)
    outputs = encoder(rows.ids, rows.types, rows.positions, rows.owners, rows.reads)
    expected = rows.logits_alone(stock(folder))
    torch.testing.assert_close(encoder.mlm_logits(outputs), expected, atol=1e-3, rtol=1e-3)
    assert encoder.mlm_loss(outputs[:0], rows.reads[:0]) == 0


@pytest.mark.parametrize("name", some_slow(TRAINED))
def test_the_harness_fine_tunes_it(name, save, tmp_path):
    (tmp_path / "task").mkdir()
    for split, fillers in (("train", kit.WORDS[2:12]), ("dev", kit.WORDS[12:])):
        rows = [
            {"text": f"{label} {label} {label} {filler} {name_} {label} .", "label": label}
            for label in kit.WORDS[:2]
            for filler in fillers
            for name_ in kit.NAMES
        ]
        (tmp_path / f"task/{split}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    settings = {"lr": [3e-3], "max_epochs": 4, "batch_size": [16], "seeds": [1]}
    settings |= {"extra_tasks": [str(tmp_path / "task")], "save": str(tmp_path / "scores")}
    results = glue_eval.evaluate(glue_eval.load_settings(model=save(name), **settings))
    assert results["extra_tasks"]["task"]["metrics"]["accuracy"] > 0.8


@pytest.mark.parametrize("name", sorted(REFUSED.keys() & MODEL_FOR_MASKED_LM_MAPPING_NAMES.keys()))
def test_the_others_are_refused_with_the_reason(name, tiny, tmp_path):
    file = kit.write_config(tmp_path / "config.json", model_type=name)
    with pytest.raises(UserError, match=REFUSED[name]):
        kit.Rig.of(**tiny, bert_config_file=file).engine()


def test_a_bare_encoder_trains_on_the_tasks_that_need_no_mlm_head(save, values, stock, tmp_path):
    values |= {"init": save("splinter", AutoModel)}
    run = kit.train(tmp_path / "run", **values, modes="so,cap", always_mlm=False)
    before, after = (stock(folder, AutoModel) for folder in (values["init"], run / "model"))
    assert not before.get_input_embeddings().weight.equal(after.get_input_embeddings().weight)
    assert after.config.architectures == ["SplinterModel"]
    with pytest.raises(UserError, match="no MLM head"):
        kit.train(tmp_path / "mlm", **values, modes="mlm")


def test_a_bare_decoder_is_refused(save, values):
    with pytest.raises(UserError, match="is a decoder"):
        kit.Rig.of(**values, init=save("llama", AutoModel)).engine()


@pytest.mark.parametrize(
    "options",
    [
        {"modes": "rtd"},
        {"modes": "sbo,rg", "checkpoint_activations": True, "freeze_layers": 1},
        {"modes": "mlm", "optimizer": "muon", "transfer_vocabulary": True, "vocab_size": 90},
    ],
    ids=lambda options: options["modes"],
)
@pytest.mark.parametrize("name", ["gte", pytest.param("longformer", marks=pytest.mark.slow)])
def test_other_tasks_and_options_work(name, options, save, values):
    rig = kit.Rig.of(**values | options, init=save(name))
    losses = rig.engine().train(*rig.work(0)).losses
    assert losses and all(0 < loss < math.inf for loss in losses.values())


@pytest.mark.parametrize(
    ("name", "option", "cause"),
    [
        ("xlm", {"freeze_layers": 1}, "one stack"),
        ("esm", {"transfer_vocabulary": True, "vocab_size": 90}, "cannot be changed"),
        ("gte", {"attention": "unpadded"}, "padded rows"),
    ],
)
def test_options_that_would_go_wrong_are_refused(name, option, cause, save, values):
    with pytest.raises(UserError, match=cause):
        kit.Rig.of(**values | option, init=save(name)).engine()


@pytest.mark.parametrize("name", FAMILIES)
def test_packed_gives_the_loss_and_the_gradients_of_stock(small, pack, name):
    source, rows = small(name), pack([(70, 1, 9, 20), (100,), (3, 70)], 100)
    model = AutoModelForMaskedLM.from_config(source.config)
    assert not model.load_state_dict(source.state_dict(), strict=False).missing_keys
    teacher = make_backbone(small("distilbert"))
    inputs = (rows.ids, rows.types, rows.positions, rows.owners, rows.reads)
    found = []
    for kind in (Packed, Stock):
        encoder = kind(copy.deepcopy(model), BackboneOptions())
        outputs = encoder(*inputs, shift=torch.linspace(-0.1, 0.1, encoder.embedding_width))
        loss = encoder.mlm_loss(outputs, rows.ids.flatten()[rows.reads].flip(0))
        loss = loss + mlm_divergence(encoder, outputs, teacher, teacher(*inputs).detach())
        (loss / len(outputs)).backward()
        gradients = {
            key: one.grad for key, one in encoder.named_parameters() if one.grad is not None
        }
        found.append((loss, gradients))
    torch.testing.assert_close(*found, atol=2e-5, rtol=1e-4)


def test_a_tokenizer_that_frames_a_text_needs_no_names_for_those_tokens(tokenizer, tmp_path):
    roles = {"bos_token": "<s>", "eos_token": "</s>", "mask_token": "<mask>", "pad_token": "<pad>"}
    file = str(tokenizer.path / "tokenizer.json")
    transformers.PreTrainedTokenizerFast(tokenizer_file=file, **roles).save_pretrained(tmp_path)
    ours = load_tokenizer(tmp_path)
    framed = [ours.cls_id, *ours.encode("ant bee")[0], ours.sep_id]
    assert framed == AutoTokenizer.from_pretrained(tmp_path)("ant bee").input_ids


@pytest.mark.parametrize("card", [H100, T4], ids=["H100", "T4"])
def test_on_a_gpu_it_gives_the_cpus_loss(card, save, values):
    def losses():
        rig = kit.Rig.of(**values, init=folder, hidden_dropout=0, attention_dropout=0)
        return rig.engine().train(*rig.work(0)).losses

    folder = save("nomic_bert")
    on_cpu = losses()
    with pretend_gpu(card):
        assert losses() == pytest.approx(on_cpu, rel=0.03)
