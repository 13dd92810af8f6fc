"""The search tasks and search.yaml, against stock models and sentence-transformers."""

import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from sentence_transformers import SentenceTransformer

import forked
import kit
import pretrain
from backbones.embedder import Embedder
from backbones.word_vectors import SPARE, pass_embeddings_through, write_word_vectors
from kit import Rig
from pretrain import UserError
from pretrain.commands.extend import extend

TEXTS = ["w3a t3b ant", "t5a t5b w17b cat dog " * 20, ""]


@pytest.fixture
def triplets(tmp_path):
    """Each query has two passages, and each passage is also another query's wrong one."""
    rows = [
        {"Query": f"w{n % 20}a", "positive": f"w{n}b ant", "negative": f"w{(n + 3) % 40}b ant"}
        for n in range(40)
    ]
    path = tmp_path / "triplets.jsonl"
    path.write_text("\n".join(map(json.dumps, rows)), encoding="utf-8")
    return str(path)


def results(run):
    return json.loads((run / "glue" / "results.json").read_bytes())["extra_tasks"]["toy"]


def vectors_of(model, examples):
    """What sentence-transformers makes of the examples' ids, each by itself."""
    inputs = [torch.tensor(example.ids)[None] for example in examples]
    outputs = [model({"input_ids": ids, "attention_mask": torch.ones_like(ids)}) for ids in inputs]
    return F.normalize(torch.cat([output["sentence_embedding"] for output in outputs]))


def in_groups(rig):
    return sorted(rig.examples(1), key=lambda example: (example.group, example.view))


@pytest.mark.parametrize("task", ["ict", "crop"])
def test_a_passage_gets_no_label_that_needs_its_document(toy, embedder, task):
    rig = Rig.of(**toy, init=str(embedder), modes=f"{task},tdr,tf,wlen")
    passages = [example for example in in_groups(rig) if example.view]
    assert passages
    for passage in passages:
        assert np.isnan([passage.columns["tdr"], passage.columns["tf"]]).all()
        assert np.isfinite(passage.columns["wlen"]).any()
    assert rig.engine().gradients(*rig.work(0)).not_finite == []


@pytest.mark.parametrize("task", ["ict", "crop", "pairs"])
def test_every_passage_of_the_step_but_a_querys_own_is_a_negative(toy, embedder, triplets, task):
    options = {"init": str(embedder), "modes": task, "pairs_data": triplets, "clip_grad": 0}
    rig = Rig.of(**toy, **options, micro_batch_size=3)
    engine = rig.engine()
    result = engine.gradients(*rig.work(0))

    examples, size = in_groups(rig), 3 if task == "pairs" else 2
    texts = [rig.data.tokenizer.decode(example.ids[1:-1]) for example in examples]
    for example, text in zip(examples, texts, strict=True):
        assert text.startswith("passage :" if example.view else "query :")
    sources = texts if task == "pairs" else [one.segments[0].document.key for one in examples]
    stock = SentenceTransformer(str(embedder), device="cpu").eval()
    vectors = vectors_of(stock, examples)
    losses = []
    for query in range(0, len(examples), size):
        negatives = [
            other
            for other, example in enumerate(examples)
            if example.view and texts[other] != texts[query + 1]
            if example.view > 1 or sources[other - 1] != sources[query]
        ]
        losses.append(-(vectors[[query + 1, *negatives]] @ vectors[query] / 0.05).log_softmax(0)[0])
    loss = torch.stack(losses).mean()
    loss.backward()

    assert result.losses[task] / len(losses) == pytest.approx(loss.item(), rel=1e-4)
    layers = engine.model.encoder.model.bert.encoder, stock[0].auto_model.encoder
    for ours, theirs in zip(*(part.parameters() for part in layers), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad, atol=1e-5, rtol=1e-3)


def test_rank_learns_its_teachers_order(toy, embedder):
    """A model that is its own teacher already prefers the teacher's first choice."""
    values = toy | {"init": str(embedder), "modes": "rank", "seq_length": 64}
    agreement = {}
    for teacher in ("start", "bm25"):
        rig = Rig.of(**values | {"batch_size": 64}, rank_teachers={teacher: 1})
        step, *work = rig.work(0)
        (scored,) = rig.engine().score(step, step.trained, *work)
        agreement[teacher] = scored.predictions[:, 0].mean()
    assert agreement["start"] > 0.9 and agreement["bm25"] < 0.7


def test_a_cross_encoder_reorders_bm25s_best(toy, encoder, tmp_path):
    torch.manual_seed(0)
    kind = transformers.AutoModelForSequenceClassification
    teacher = kind.from_pretrained(encoder, num_labels=1).eval()
    torch.nn.init.normal_(teacher.classifier.weight, std=100)
    tokenizer = transformers.AutoTokenizer.from_pretrained(encoder)
    for part in (teacher, tokenizer):
        part.save_pretrained(tmp_path)
    options = {"teacher": str(tmp_path), "rank_teachers": "teacher=1", "rank_queries": 20}
    task = Rig.of(**toy, init=str(encoder), modes="rank", **options).plan.tasks["rank"]
    query = tokenizer.decode(task.index.queries.segment(0).tokens)
    passages = [tokenizer.decode(ids) for ids in task.index.passages.tokens()]
    best = [passages[number] for number in task.ranking.passages[0, 1:9]]
    pairs = tokenizer([query] * 8, best, padding=True, return_tensors="pt")
    expected = teacher(**pairs).logits[:, 0].detach()
    assert np.corrcoef(task.ranking.scores[0, 1:9], expected)[0, 1] > 0.999


def test_an_encoder_becomes_an_embedder_that_searches(toy, encoder, beyond_bm25, tmp_path):
    run = kit.train(tmp_path / "run", **toy, init=str(encoder), score_on=str(beyond_bm25))
    test = results(run)["test"]
    assert test["gain"]["verdict"] == "better" and test["score"] > 0.6
    card = (run / "model" / "README.md").read_text(encoding="utf-8")
    assert f"{100 * test['score']:.1f}" in card and "library_name: sentence-transformers" in card
    theirs = SentenceTransformer(str(run / "model"), device="cpu").encode(TEXTS[:2])
    np.testing.assert_allclose(Embedder(run / "model").encode(TEXTS[:2]), theirs, atol=1e-5)
    state = kit.tensors(run)
    table = (
        state["tasks.safetensors:words.head.weight"] * state["tasks.safetensors:words.head.scale"]
    )
    ids = transformers.AutoTokenizer.from_pretrained(encoder)(TEXTS[0])["input_ids"]
    trained = table[ids].sum(0)
    expected = F.normalize(trained - trained.mean(), dim=0)
    np.testing.assert_allclose(theirs[0, :-SPARE], expected, atol=1e-4)


@pytest.mark.parametrize("family", ["roberta", "distilbert", "deberta-v2", "modernbert"])
def test_word_vectors_pass_through_other_families(family):
    sizes = {"hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 2}
    config = transformers.AutoConfig.for_model(family, vocab_size=20, pad_token_id=1, **sizes)
    model = transformers.AutoModel.from_config(config)
    pass_embeddings_through(model)
    vectors = torch.randn(20, 16 - SPARE) * torch.rand(20, 1)
    vectors -= vectors.mean(1, keepdim=True)
    write_word_vectors(model, vectors)
    ids = torch.tensor([[3, 9, 9, 17]])
    found = model(ids)[0].mean(1)[:, :-SPARE]
    assert F.cosine_similarity(found, vectors[ids].mean(1)) > 0.9999


def test_domain_yaml_leaves_an_embedders_encoder_as_it_was(toy, embedder, tmp_path):
    run = kit.train(tmp_path / "run", **toy | {"config": "domain.yaml"}, init=str(embedder))
    start, ours = (SentenceTransformer(str(one), device="cpu") for one in (embedder, run / "model"))
    torch.testing.assert_close(ours[0].state_dict(), start[0].state_dict(), atol=0, rtol=0)
    change = kit.tensors(run)["tasks.safetensors:project.head.change"]
    before = start.encode_query(TEXTS, convert_to_tensor=True)
    expected = F.normalize(before + before @ change.T)
    assert change.any()
    np.testing.assert_allclose(ours.encode_query(TEXTS), expected, atol=1e-5)
    np.testing.assert_allclose(Embedder(run / "model").encode(TEXTS, "query"), expected, atol=1e-5)


def test_dev_queries_keep_the_start_where_training_harms(toy, encoder, beyond_bm25, tmp_path):
    good = kit.train(tmp_path / "good", **toy, init=str(encoder)) / "model"
    harmful = toy | {"init": str(good), "modes": "crop", "lr": 0.5}
    run = kit.train(tmp_path / "run", **harmful, score_on=str(beyond_bm25))
    assert json.loads((run / "model" / "pretraining.json").read_bytes())["blend"] == 0
    assert results(run)["test"]["gain"]["mean"] == 0
    kit.train(run, **harmful)
    assert (Embedder(run / "model").encode(TEXTS) == Embedder(good).encode(TEXTS)).all()
    again = pretrain.export(run, tmp_path / "again")
    assert (Embedder(again).encode(TEXTS) == Embedder(good).encode(TEXTS)).all()
    assert "nothing better" in (again / "README.md").read_text(encoding="utf-8")
    unblended = pretrain.export(kit.checkpoints(run)[-1], tmp_path / "unblended")
    assert "No scores" in (unblended / "README.md").read_text(encoding="utf-8")
    with pytest.raises(UserError, match="final model"):
        pretrain.export(kit.checkpoints(run)[-1], run / "model")


@pytest.mark.parametrize("task", ["pairs", "ir"])
def test_a_tasks_own_file_may_not_hold_scored_rows(toy, encoder, tmp_path, task):
    header = "query,document" if task == "pairs" else "text,label"
    rows = [f"w{n}a w{n}b ant,{kit.WORDS[n % 2]}" for n in range(60)]
    file = tmp_path / "rows.csv"
    file.write_text("\n".join([header, *rows]), encoding="utf-8")
    options = {"modes": task, f"{task}_data": str(file), "score_on": str(file)}
    with pytest.raises(UserError, match="to be scored"):
        kit.train(tmp_path / "run", **toy, init=str(encoder), **options)


def test_a_blend_reaches_the_dense_layer(toy, embedder, tmp_path):
    run = kit.train(tmp_path / "run", **toy, init=str(embedder), lr=0.05)
    start = Embedder(embedder).comparable(Embedder(embedder).encode(TEXTS))
    back = Embedder(pretrain.export(run, tmp_path / "back", blend=0)).encode(TEXTS)
    np.testing.assert_allclose(back, start, atol=1e-6)
    assert not np.allclose(Embedder(run / "model").encode(TEXTS), start, atol=1e-2)


def test_a_blend_gives_no_advice_on_training_an_mlm_head(toy, embedder, tmp_path, caplog):
    run = kit.train(tmp_path / "run", **toy, init=str(embedder))
    pretrain.export(run, tmp_path / "half", blend=0.5)
    assert "no MLM head" not in caplog.text


@pytest.mark.parametrize("start", [pytest.param("encoder", marks=pytest.mark.slow), "embedder"])
def test_a_run_resumes_exactly_and_is_extended(toy, start, request, tmp_path):
    values = toy | {"init": str(request.getfixturevalue(start)), "save_iters": 2}
    whole = kit.train(tmp_path / "whole", **values)
    branch = kit.train(tmp_path / "branch", **values, load=str(kit.checkpoints(whole)[0]))
    torch.testing.assert_close(kit.tensors(branch), kit.tensors(whole), atol=0, rtol=0)

    before = Embedder(whole / "model").encode(["query passage"])
    documents = [[f"Query passage w{n}a w{n}b ant .", f"Cat t{n % 9}a dog ."] for n in range(30)]
    more = kit.write_corpus(tmp_path / "more.txt", documents)
    model = extend(whole, train_data=more, train_tokens=1024)
    assert not np.allclose(Embedder(model).encode(["query passage"]), before, atol=1e-4)


@pytest.mark.parametrize("modes", ["ict,rank", "words"])
@pytest.mark.slow
def test_two_ranks_give_one_ranks_weights(toy, encoder, tmp_path, modes):
    values = toy | {"init": str(encoder), "modes": modes, "lr": 1e-3, "adam_eps": 1e-3}
    words = [word for key, value in values.items() for word in (f"--{key}", value)]
    forked.run(["-m", "pretrain", *words, "--save", tmp_path / "two"], tmp_path / "log", ranks=2)
    one = kit.train(tmp_path / "one", **values)
    torch.testing.assert_close(
        kit.tensors(tmp_path / "two"), kit.tensors(one), atol=1e-4, rtol=1e-3
    )


@pytest.mark.parametrize("task", ["ict", "pairs", "rank", "words", "project"])
def test_a_step_makes_a_gpu_wait_for_nothing(toy, encoder, embedder, triplets, h100, task):
    start = encoder if task == "words" else embedder
    rig = Rig.of(**toy, init=str(start), modes=task, pairs_data=triplets)
    engine = rig.engine()
    engine.train(*rig.work(0))
    h100.waits.clear()
    result = engine.train(*rig.work(1))
    assert not h100.waits and not result.not_finite


def test_a_search_run_is_scored_on_a_gpu(toy, embedder, collection, tmp_path, any_gpu):
    run = kit.train(tmp_path / "run", **toy, init=str(embedder), score_on=str(collection))
    assert results(run)["test"]["score"] > 0 and results(run)["seeds"][0]["device"] != "cpu"


def test_pooling_and_prompts_reach_the_export(toy, encoder, tmp_path):
    options = {"modes": "crop", "pooling": "cls", "prompts": {"query": "query: "}}
    run = kit.train(tmp_path / "run", **toy, init=str(encoder), **options)
    inputs = transformers.AutoTokenizer.from_pretrained(encoder)(
        ["query: ant"], return_tensors="pt"
    )
    first = transformers.AutoModel.from_pretrained(run / "model")(**inputs)[0][:, 0].detach()
    found = SentenceTransformer(str(run / "model"), device="cpu").encode_query(["ant"])
    np.testing.assert_allclose(found, F.normalize(first), atol=1e-5)


def test_e5_gets_the_prompts_that_its_files_lack(hub_model):
    from backbones.sentence import SentenceConfig, embedder_files

    files = embedder_files(hub_model("intfloat/e5-small-v2", weights=False))
    assert SentenceConfig.from_files(files).prompt("document") == "passage: "


@pytest.mark.parametrize(
    ("options", "word"),
    [
        ({"modes": "words,ict"}, "alone"),
        ({"modes": "words", "pooling": "cls"}, "mean"),
        ({"modes": "project", "init": None, "vocab_size": 200}, "init"),
        ({"modes": "pairs"}, "pairs_data"),
        ({"modes": "rank", "rank_teachers": "teacher=1"}, "no such model"),
    ],
)
def test_what_cannot_work_is_refused(toy, encoder, options, word):
    with pytest.raises(UserError, match=word):
        Rig.of(**toy | {"init": str(encoder)} | options)
