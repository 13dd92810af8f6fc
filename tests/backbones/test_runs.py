"""The families, frozen layers and the attention paths in whole runs, and real models from
the hub.
"""

import json

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModel

import kit
from backbones.backbone import make_backbone
from backbones.configs import read_config
from backbones.loading import load_model
from backbones.model_folder import ModelFolder
from pretrain import UserError

SHORT = {"train_tokens": 2 * kit.STEP, "split": "1", "warmup": 0}
SIZES = ("num_layers", "hidden_size", "num_attention_heads", "tokenizer")
SENTENCES = [
    "The river froze in January.",
    "Aspirin thins the blood, and so it can cause bleeding. " * 40,
]


def weights(folder):
    return load_file(folder / "model.safetensors")


def starting_from(tiny, folder):
    return (
        {key: value for key, value in tiny.items() if key not in SIZES}
        | SHORT
        | {"init": str(folder)}
    )


@pytest.fixture(scope="module")
def pretrained(tiny, tmp_path_factory):
    return kit.train(tmp_path_factory.mktemp("first") / "run", **tiny | SHORT) / "model"


@pytest.mark.parametrize("family", ["albert", "electra"])
def test_sbo_and_task_vectors_work_with_narrow_embeddings(tiny, stock, pack, tmp_path, family):
    values = tiny | SHORT | {"modes": "sbo", "task_embeddings": True, "lr": 0.03}
    file = kit.write_config(tmp_path / "config.json", model_type=family, embedding_size=8)
    run = kit.train(tmp_path / "run", **values, bert_config_file=file)
    model, rows = kit.Rig.of(**values, init=str(run)).engine().model.eval(), pack([(9, 5)], 16)
    vector = model.parts["mlm"].vector
    assert vector.shape == (8,) and vector.abs().min() > 0
    expected = rows.logits_alone(stock(run / "model"))
    torch.testing.assert_close(
        rows.logits(model.encoder, shift=vector), expected, atol=1e-4, rtol=1e-4
    )


@pytest.mark.parametrize("family", ["distilbert", "deberta-v2", "mpnet"])
def test_task_vectors_are_refused_where_no_token_types_can_hold_them(tiny, family):
    with pytest.raises(UserError, match=f"token-type rows, which {family} lacks"):
        kit.Rig.of(**tiny, family=family, task_embeddings=True).engine()


def test_frozen_tensors_are_unchanged_in_the_export(tiny, pretrained, stock, tmp_path):
    run = kit.train(
        tmp_path,
        **starting_from(tiny, pretrained),
        freeze_layers=1,
        weight_decay=0.5,
        modes="nsp,sbo",
    )
    before, after = (stock(folder).state_dict() for folder in (pretrained, run / "model"))
    same = {name for name in before if before[name].equal(after[name])}
    frozen = {
        name for name in before if name.startswith(("bert.embeddings.", "bert.encoder.layer.0."))
    }
    assert same == frozen | {"cls.predictions.decoder.weight"}


@pytest.mark.parametrize("family", ["bert", "modernbert"])
def test_a_run_ends_alike_on_both_attention_paths(tiny, tmp_path, caplog, family):
    caplog.set_level("INFO", "pretrain")
    values = (
        tiny
        | SHORT
        | {"family": family, "modes": "so", "hidden_dropout": 0, "attention_dropout": 0}
    )
    runs = [
        kit.train(tmp_path / path, **values, adam_eps=1e-3, attention=path)
        for path in ("dense", "unpadded")
    ]
    assert "Attention: dense" in caplog.text and "Attention: unpadded" in caplog.text
    torch.testing.assert_close(*(weights(run / "model") for run in runs))


def test_a_run_with_no_mlm_exports_no_mlm_head(tiny, stock, tmp_path):
    out = kit.train(tmp_path, **tiny | SHORT, modes="so", always_mlm=False) / "model"
    assert (
        type(stock(out, AutoModel)).__name__
        in json.loads((out / "config.json").read_bytes())["architectures"]
    )
    assert not any("predictions" in name for name in weights(out))
    assert "fill-mask" not in (out / "README.md").read_text(encoding="utf-8")


def test_an_early_sentence_encoder_with_an_early_config_serves_both_commands(
    tiny, pretrained, tmp_path
):
    (inner := tmp_path / "source" / "0_BERT").mkdir(parents=True)
    for file in [*pretrained.glob("tokenizer*"), pretrained / "model.safetensors"]:
        (inner / file.name).write_bytes(file.read_bytes())
    config = json.loads((pretrained / "config.json").read_bytes())
    kit.write_config(
        inner / "bert_config.json",
        **{key: value for key, value in config.items() if key != "model_type"},
    )
    kit.write_config(inner.parent / "config.json", __version__="0.2.0")
    (inner.parent / "modules.json").write_text('[{"path": "0_BERT"}, {"path": "1_Pooling"}]')
    (inner.parent / "1_Pooling").mkdir()
    kit.write_config(inner.parent / "1_Pooling" / "config.json", pooling_mode_cls_token=True)
    run = kit.train(tmp_path / "run", **starting_from(tiny, inner.parent) | {"lr": 1e-9})
    torch.testing.assert_close(weights(run / "model"), weights(pretrained))
    assert "cls_token" in (run / "model" / "1_Pooling" / "config.json").read_text()
    assert ModelFolder.open(inner.parent).load("AutoModel").config.model_type == "bert"


@pytest.fixture
def real_text(real_data):
    return {
        "train_data": str(real_data / "corpus/enwiki/AA/wiki_00"),
        "split": "1",
        "batch_size": 2,
        "seq_length": 96,
    }


@pytest.mark.slow
def test_mpnet_from_the_hub_gives_stock_outputs_and_trains_a_new_head(
    real_text, hub_model, stock, pack, caplog
):
    folder, rows = hub_model("sentence-transformers/all-mpnet-base-v2"), pack([(60, 30)], 96)
    ours, theirs = (
        make_backbone(load_model(folder, read_config(folder))).eval(),
        stock(folder, AutoModel),
    )
    with torch.no_grad():
        expected = torch.cat([theirs(rows.ids[row, at][None])[0][0] for row, at in rows.examples])
        outputs = ours(rows.ids, rows.types, rows.positions, rows.owners, rows.reads)
    torch.testing.assert_close(outputs, expected, atol=1e-4, rtol=1e-4)
    assert "no MLM head" in caplog.text
    rig = kit.Rig.of(**real_text, init=str(folder), lr=1e-4, warmup=0, train_tokens=4 * 192)
    engine = rig.engine()
    losses = [engine.train(*rig.work(0)).losses["mlm"] for _ in range(3)]
    assert losses[2] < losses[1] < losses[0]


@pytest.mark.slow
def test_minilm_gives_its_embeddings_after_a_run_at_a_tiny_rate(real_text, hub_model, tmp_path):
    library, name = (
        pytest.importorskip("sentence_transformers"),
        "sentence-transformers/all-MiniLM-L6-v2",
    )
    before = library.SentenceTransformer(str(hub_model(name)), device="cpu")
    run = kit.train(tmp_path, **real_text, init=name, lr=1e-9, train_tokens=3 * 192)
    after = library.SentenceTransformer(str(run / "model"), device="cpu")
    assert after.max_seq_length == before.max_seq_length == 256
    assert [type(module).__name__ for module in after] == ["Transformer", "Pooling", "Normalize"]
    torch.testing.assert_close(after.encode(SENTENCES), before.encode(SENTENCES), atol=1e-5, rtol=0)
