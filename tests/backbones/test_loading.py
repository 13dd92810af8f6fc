"""Model folders as people have them, and what our own folders claim."""

import json
import logging
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import AutoModel, AutoModelForPreTraining, AutoModelForSequenceClassification

from backbones.backbone import make_backbone
from backbones.configs import read_config
from backbones.families import FAMILIES
from backbones.folders import encoder_folder, has_config
from backbones.loading import export_model, load_model, load_weights, save_model
from data_utils.tokenizing.tokenizer import load_tokenizer
from glue_eval.scoring.cards import write_card
from pretrain import UserError

SENTENCES = ["Oslo eagle ant .", "bee cat dog " * 9]


def for_pretraining(folder):
    return load_model(folder, read_config(folder))


def for_a_task(folder):
    return load_weights(
        AutoModelForSequenceClassification, folder, read_config(folder), other_head=True
    )[0]


both_loaders = pytest.mark.parametrize("load", [for_pretraining, for_a_task])


def pipeline_tag(folder):
    """Write an export's model card, and return the pipeline that it names."""
    write_card(folder, None)
    return (folder / "README.md").read_text(encoding="utf-8").split("pipeline_tag: ")[1].split()[0]


def config_in(folder):
    return json.loads((folder / "config.json").read_bytes())


def edit_config(folder, **changes):
    values = {
        key: value for key, value in (config_in(folder) | changes).items() if value is not None
    }
    (folder / "config.json").write_text(json.dumps(values), encoding="utf-8")


def warnings(caplog):
    return "\n".join(
        record.getMessage() for record in caplog.records if record.levelno == logging.WARNING
    )


@pytest.fixture
def saved(small, tokenizer, tmp_path):
    """A function that saves a stock model of a family, and returns its folder and the model."""

    def save(name="bert", kind=AutoModelForPreTraining, **values):
        config = small(name, **values).config
        del config.untrained_heads
        config.update(values)
        (model := kind.from_config(config)).save_pretrained(tmp_path / "source")
        tokenizer.copy_to(tmp_path / "source")
        return tmp_path / "source", model.eval()

    return save


def pickle_weights(folder, change):
    torch.save(change(load_file(folder / "model.safetensors")), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()


@both_loaders
def test_layers_beyond_the_config_are_named(saved, caplog, load):
    folder, _ = saved()
    load(folder)
    assert not warnings(caplog)
    edit_config(folder, num_hidden_layers=1)
    load(folder)
    assert "32 tensors" in warnings(
        caplog
    ) and "bert.encoder.layer.1, bert.encoder.layer.2" in warnings(caplog)


@pytest.mark.parametrize("trains", [False, True])
def test_a_classifiers_head_is_named_and_not_claimed(
    saved, tokenizer, pack, tmp_path, caplog, trains
):
    labels = {
        "id2label": {0: "cat", 1: "dog", 2: "ant"},
        "problem_type": "single_label_classification",
    }
    model = for_pretraining(saved(kind=AutoModelForSequenceClassification, **labels)[0])
    assert "left out: classifier" in warnings(caplog) and "no MLM head, so it is new" in warnings(
        caplog
    )
    pack().logits(make_backbone(model).train(trains))
    save_model(model, tokenizer, tmp_path / "checkpoint")
    export_model(for_pretraining(tmp_path / "checkpoint"), tokenizer, out := tmp_path / "out")
    assert not {"id2label", "label2id", "problem_type", "untrained_heads"} & config_in(out).keys()
    assert config_in(out)["architectures"] == ["BertForPreTraining" if trains else "BertModel"]
    assert any("cls.predictions" in name for name in load_file(out / "model.safetensors")) == trains
    assert pipeline_tag(tmp_path / "out") == ("fill-mask" if trains else "feature-extraction")


@pytest.mark.parametrize("name", FAMILIES)
def test_a_bare_encoder_comes_out_whole(saved, stock, tokenizer, pack, tmp_path, caplog, name):
    folder, source = saved(name, AutoModel)
    encoder = make_backbone(for_pretraining(folder))
    assert "no MLM head" in warnings(caplog) and "left out" not in warnings(caplog)
    assert (
        encoder.model.get_output_embeddings().weight is encoder.model.get_input_embeddings().weight
    )
    assert pack([(9, 5)], 16).logits(encoder.eval()).isfinite().all()
    export_model(encoder.model, tokenizer, tmp_path / "out")
    torch.testing.assert_close(
        stock(tmp_path / "out", AutoModel).state_dict(), source.state_dict(), atol=0, rtol=0
    )
    assert config_in(tmp_path / "out")["architectures"] == [type(source).__name__]


@pytest.mark.parametrize("name", FAMILIES)
def test_any_familys_classifier_gets_a_new_mlm_head(saved, caplog, name):
    folder, source = saved(name, AutoModelForSequenceClassification)
    torch.testing.assert_close(
        for_pretraining(folder).base_model.state_dict(), source.base_model.state_dict()
    )
    assert (
        "no MLM head" in warnings(caplog)
        and "classifier" in warnings(caplog).partition("left out")[2]
    )


def test_electras_discriminator_is_used_and_exported(
    saved, stock, tokenizer, pack, tmp_path, caplog
):
    (folder, source), rows = (
        saved("electra", embedding_size=8, initializer_range=0.2),
        pack([(16,)], 16),
    )
    save_model(for_pretraining(folder), tokenizer, tmp_path / "checkpoint")
    encoder = make_backbone(for_pretraining(tmp_path / "checkpoint"))
    ours = encoder.replaced_token_head()(
        encoder(rows.ids, rows.types, rows.positions, rows.owners, rows.reads)
    )
    export_model(encoder.model, tokenizer, out := tmp_path / "out")
    for model in (source, stock(out, AutoModelForPreTraining)):
        torch.testing.assert_close(ours, model(rows.ids, token_type_ids=rows.types).logits[0])
    assert config_in(out)["architectures"] == [
        "ElectraForPreTraining"
    ] and "left out" not in warnings(caplog)
    assert not any("generator" in name for name in load_file(out / "model.safetensors"))


def test_alberts_trained_bias_is_used_and_not_the_zeros_beside_it(
    saved, stock, tokenizer, tmp_path
):
    folder, _ = saved("albert", transformers.AutoModelForMaskedLM)
    bias = torch.randn(tokenizer.size)
    pickle_weights(
        folder,
        lambda weights: weights | {"predictions.bias": bias, "predictions.decoder.bias": 0 * bias},
    )
    export_model(model := for_pretraining(folder), tokenizer, tmp_path / "out")
    assert all(
        each.get_output_embeddings().bias.equal(bias) for each in (model, stock(tmp_path / "out"))
    )


def test_debertas_mlm_head_loads_under_its_later_names(saved, pack):
    folder, source = saved(
        "deberta-v2", transformers.AutoModelForMaskedLM, legacy=False, initializer_range=0.2
    )
    weights = source.state_dict()
    weights["lm_predictions.lm_head.bias"].normal_()
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    rows = pack([(9, 5)], 16)
    torch.testing.assert_close(
        rows.logits(make_backbone(for_pretraining(folder))),
        rows.logits_alone(source),
        atol=1e-4,
        rtol=1e-4,
    )


@both_loaders
@pytest.mark.parametrize(
    "form", ["no type", "bert_config.json", "module.", "_orig_mod.", "module._orig_mod."]
)
def test_older_forms_load_and_are_saved_in_todays(saved, stock, tmp_path, load, form):
    folder, source = saved()
    if form.endswith("."):
        pickle_weights(
            folder, lambda weights: {form + name: value for name, value in weights.items()}
        )
    else:
        edit_config(folder, model_type=None)
    if form == "bert_config.json":
        (folder / "config.json").rename(folder / form)
    assert has_config(folder)
    load(folder).save_pretrained(tmp_path / "out")
    torch.testing.assert_close(
        stock(tmp_path / "out", AutoModel).state_dict(), source.bert.state_dict()
    )


@both_loaders
@pytest.mark.parametrize("prefix", ["", "module."])
def test_weights_within_a_training_scripts_dict_load(saved, load, prefix):
    folder, source = saved()
    others = {"epoch": 3, "optimizer": {"state": {}, "param_groups": []}}
    pickle_weights(folder, lambda w: others | {"model": {prefix + k: v for k, v in w.items()}})
    torch.testing.assert_close(load(folder).bert.state_dict(), source.bert.state_dict())


def test_two_sets_of_weights_in_one_file_are_named(saved):
    pickle_weights(folder := saved()[0], lambda weights: {"model": weights, "ema": weights})
    with pytest.raises(UserError, match="model, ema"):
        for_pretraining(folder)


@pytest.mark.parametrize("with_config", [False, True])
def test_a_trainers_output_folder_names_its_newest_checkpoint(saved, tmp_path, with_config):
    folder, _ = saved()
    for step in (500, 1000):
        shutil.copytree(folder, tmp_path / "output" / f"checkpoint-{step}")
    if with_config:
        shutil.copy(folder / "config.json", tmp_path / "output")
    with pytest.raises(UserError, match="checkpoint-1000"):
        for_pretraining(encoder_folder(tmp_path / "output"))


def test_a_cased_embedder_that_lowercases_is_trained_on_what_it_reads_in_use(saved, tmp_path):
    library = pytest.importorskip("sentence_transformers")
    folder, _ = saved(kind=AutoModel)
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "Oslo", "oslo", "Café", "café", "cafe"]
    vocabulary = {word: number for number, word in enumerate(words)}
    transformers.BertTokenizer(vocab=vocabulary, do_lower_case=False).save_pretrained(folder)
    library.SentenceTransformer(str(folder)).save(str(folder), create_model_card=False)
    file = folder / "sentence_bert_config.json"
    file.write_text(json.dumps(json.loads(file.read_bytes()) | {"do_lower_case": True}))

    in_use = library.SentenceTransformer(str(folder)).tokenizer("Oslo Café").input_ids
    ours = load_tokenizer(folder)
    assert ours.encode("Oslo Café")[0].tolist() == in_use[1:-1] == [6, 8]
    save_model(for_pretraining(folder), ours, tmp_path / "checkpoint")
    assert load_tokenizer(tmp_path / "checkpoint").key == ours.key


@both_loaders
@pytest.mark.parametrize("file", ["model.safetensors", "pytorch_model.bin"])
def test_a_pointer_in_place_of_the_weights_is_told_as_one(saved, load, file):
    folder, _ = saved()
    (folder / "model.safetensors").unlink()
    (folder / file).write_text(
        f"version https://git-lfs.github.com/spec/v1\noid sha256:{'ab' * 32}\nsize 9\n"
    )
    with pytest.raises(UserError, match=f"{file} is only a Git LFS pointer.*`git lfs pull`"):
        load(folder)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda weights: {f"net.{name}": value for name, value in weights.items()},
            r"They hold net\.bert\.embeddings",
        ),
        (lambda weights: weights | {"settings": logging.Filter()}, "holds more than tensors"),
    ],
)
def test_other_pickles_are_told_what_they_hold(saved, change, message):
    pickle_weights(folder := saved()[0], change)
    with pytest.raises(UserError, match=message) as caught:
        for_pretraining(folder)
    assert "weights_only" not in str(caught.value)


@pytest.mark.parametrize("layout", ["today's", "early"])
def test_a_sentence_encoder_stays_one(saved, tmp_path, layout):
    library = pytest.importorskip("sentence_transformers")
    from sentence_transformers.sentence_transformer.modules import (
        Dense,
        Normalize,
        Pooling,
        Transformer,
    )

    inner = Transformer(str(saved(kind=AutoModel, initializer_range=0.2)[0]), max_seq_length=12)
    source = library.SentenceTransformer(
        modules=[inner, Pooling(32, "max"), Dense(32, 8), Normalize()], device="cpu"
    )
    source.save(str(folder := tmp_path / "sentences"), create_model_card=False)
    if layout == "early":
        (folder / "0_Transformer").mkdir()
        for file in [
            *folder.glob("tokenizer*"),
            *folder.glob("sentence_*"),
            folder / "model.safetensors",
            folder / "config.json",
        ]:
            file.rename(folder / "0_Transformer" / file.name)
        modules = json.loads((folder / "modules.json").read_bytes())
        (folder / "modules.json").write_text(
            json.dumps([modules[0] | {"path": "0_Transformer"}, *modules[1:]])
        )
    model, own = for_pretraining(encoder_folder(folder)), load_tokenizer(encoder_folder(folder))
    shutil.rmtree(folder)
    save_model(model, own, tmp_path / "checkpoint")
    export_model(for_pretraining(tmp_path / "checkpoint"), own, tmp_path / "out")
    result = library.SentenceTransformer(str(tmp_path / "out"), device="cpu")
    assert result.max_seq_length == 12 and pipeline_tag(tmp_path / "out") == "sentence-similarity"
    torch.testing.assert_close(result.encode(SENTENCES), source.encode(SENTENCES))


@pytest.mark.parametrize("modules", ["{", '[{"idx": 0}]', '[{"path": ""}, {"path": "../other"}]'])
def test_a_bad_list_of_modules_is_refused(tmp_path, modules):
    (tmp_path / "modules.json").write_text(modules)
    with pytest.raises(UserError, match=r"modules\.json"):
        encoder_folder(tmp_path)
