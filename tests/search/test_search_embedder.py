"""Embedders' files and vectors, against sentence-transformers."""

import json
import shutil

import numpy as np
import pytest
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer, SparseEncoder

import glue_eval
import kit
import pretrain
from backbones.embedder import Embedder

GENERAL, TRANSFORMER = "config_sentence_transformers.json", "sentence_bert_config.json"
TEXTS = ["w3a t3b ant", "t5a t5b w17b cat dog " * 20]


def read(path):
    return json.loads(path.read_bytes())


def changed(model, to, name, **values):
    shutil.copytree(model, to, dirs_exist_ok=True)
    (to / name).write_text(json.dumps(read(to / name) | values), encoding="utf-8")
    return to


@pytest.mark.parametrize(
    ("name", "values"),
    [
        (GENERAL, {"truncate_dim": 8}),
        (TRANSFORMER, {"query_length": 8, "document_length": 20}),
        ("tokenizer_config.json", {"model_max_length": 12}),
    ],
)
def test_limits_hold_in_the_model_and_in_its_export(toy, embedder, tmp_path, name, values):
    start = changed(embedder, tmp_path / "start", name, **values)
    run = kit.train(tmp_path / "run", **toy, init=str(start), modes="crop", lr=1e-12)
    expected = SentenceTransformer(str(start), device="cpu")
    exported = SentenceTransformer(str(run / "model"), device="cpu")
    for role in ("query", "document"):
        vectors = getattr(expected, f"encode_{role}")(TEXTS)
        np.testing.assert_allclose(Embedder(start).encode(TEXTS, role), vectors, atol=1e-5)
        np.testing.assert_allclose(getattr(exported, f"encode_{role}")(TEXTS), vectors, atol=1e-5)


@pytest.mark.parametrize(
    ("own", "default", "given", "expected"),
    [
        ({"query": "query: ", "passage": "ant "}, None, {}, ("query: ", "ant ")),
        ({"any": "ant "}, "any", {}, ("ant ", "ant ")),
        ({"passage": "ant "}, "passage", {"document": "cat "}, ("ant ", "cat ")),
    ],
)
def test_an_export_names_the_prompts_that_it_was_trained_with(
    toy, embedder, tmp_path, own, default, given, expected
):
    start = changed(embedder, tmp_path / "start", GENERAL, prompts=own, default_prompt_name=default)
    model = (
        kit.train(tmp_path / "run", **toy, init=str(start), modes="crop", prompts=given) / "model"
    )
    prompts = SentenceTransformer(str(model), device="cpu").prompts
    assert (prompts["query"], prompts["document"]) == expected
    # Text Embeddings Inference and fastembed read these.
    assert read(model / "1_Pooling" / "config.json")["pooling_mode_mean_tokens"]
    assert read(model / TRANSFORMER)["max_seq_length"] == 64
    assert read(model / "modules.json")[1]["type"] == "sentence_transformers.models.Pooling"
    assert read(model / "special_tokens_map.json")["pad_token"] == "<pad>"


def test_a_modernbert_export_has_the_rope_keys_of_transformers_4(tiny, tmp_path):
    model = (
        kit.train(tmp_path / "run", **tiny | {"train_tokens": 256}, family="modernbert") / "model"
    )
    config = read(model / "config.json")
    rope = transformers.AutoConfig.from_pretrained(model).rope_parameters
    assert config["global_rope_theta"] == rope["full_attention"]["rope_theta"] == 160_000
    assert config["local_rope_theta"] == rope["sliding_attention"]["rope_theta"] == 10_000


@pytest.mark.parametrize("kind", [CrossEncoder, SparseEncoder])
def test_other_models_of_the_library_are_plain_encoders(toy, encoder, tmp_path, command, kind):
    transformers.AutoModelForMaskedLM.from_pretrained(encoder).save_pretrained(tmp_path / "mlm")
    transformers.AutoTokenizer.from_pretrained(encoder).save_pretrained(tmp_path / "mlm")
    start = tmp_path / "start"
    kind(str(tmp_path / "mlm"), device="cpu").save(str(start), create_model_card=False)
    assert "not an embedder" in command("search", start, "ant", "--in", toy["train_data"])[2]
    model = kit.train(tmp_path / "run", **toy, init=str(start), modes="crop") / "model"
    theirs = SentenceTransformer(str(model), device="cpu").encode(TEXTS)
    np.testing.assert_allclose(Embedder(model).encode(TEXTS), theirs, atol=1e-5)


@pytest.mark.parametrize(
    ("name", "card"), [("e5-small-v2", ""), ("copy", "model-index:\n- name: e5-base\n")]
)
def test_a_local_copy_of_e5_gets_its_prompts_by_the_columns_name(
    embedder, command, tmp_path, name, card
):
    model = changed(embedder, tmp_path / name, GENERAL, prompts={})
    (model / "README.md").write_text(card, encoding="utf-8")
    (tmp_path / "in.csv").write_text("id,query\n1,ant cat\n", encoding="utf-8")
    _, _, log = command("predict", model, tmp_path / "in.csv", "--to", tmp_path / "out.jsonl")
    expected = SentenceTransformer(str(model), device="cpu").encode("query: ant cat")
    np.testing.assert_allclose(read(tmp_path / "out.jsonl")["embedding"], expected, atol=1e-5)
    assert "'query: '" in log


def test_the_end_of_a_long_text_in_a_table_counts(embedder, command, tmp_path):
    passages = ["Ant cat dog. " * 12 + "W1a w1b.", "T5a t5b w17b. " * 12 + "W2a w2b."]
    (tmp_path / "in.csv").write_text(f"id,text\n1,{' '.join(passages)}\n", encoding="utf-8")
    _, _, log = command("predict", embedder, tmp_path / "in.csv", "--to", tmp_path / "out.jsonl")
    pretrain.predict(embedder, tmp_path / "in.csv", tmp_path / "rows.jsonl", passages=True)
    lines = (tmp_path / "rows.jsonl").read_text(encoding="utf-8").splitlines()
    rows = list(map(json.loads, lines))
    assert [row["id"] for row in rows] == ["1", "1"] and "--passages" in log
    model = SentenceTransformer(str(embedder), device="cpu")
    mean = model.encode_document([row["text"] for row in rows]).mean(0)
    found = read(tmp_path / "out.jsonl")["embedding"]
    np.testing.assert_allclose(
        found / np.linalg.norm(found), mean / np.linalg.norm(mean), atol=1e-5
    )


def test_word_vectors_give_no_answer_for_unknown_words(toy, encoder, command, tmp_path):
    run = kit.train(tmp_path / "run", **toy, init=str(encoder))
    known, unknown = pretrain.load_predictor(run)(["w1a ant", "query passage"])
    assert known["embedding"] and not unknown
    assert json.loads(command("search", run, "query passage", "--json")[1]) == []
    rows = [f"w{number}a ant,{kit.WORDS[number % 2]}" for number in range(60)]
    (tmp_path / "task.csv").write_text("\n".join(["text,label", *rows]), encoding="utf-8")
    given = {"model": str(run), "extra_tasks": [tmp_path / "task.csv"], "save": tmp_path / "out"}
    with pytest.raises(pretrain.UserError, match="word vectors"):
        glue_eval.evaluate(glue_eval.load_settings(**given))
