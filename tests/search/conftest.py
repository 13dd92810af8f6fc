"""A toy collection in BEIR's layout, and toy models that read it."""

import json
import random
import shutil

import pytest

import kit

TOPICS = 12


@pytest.fixture(scope="session")
def collection(tmp_path_factory):
    """Each document has four words of its topic and two of its own. A query has three of them."""
    rng = random.Random(0)
    folder = tmp_path_factory.mktemp("toy") / "toy"
    (folder / "qrels").mkdir(parents=True)
    corpus, queries, qrels = [], [], {"dev": [], "test": []}
    for number in range(72):
        topic = [f"t{number % TOPICS}{letter}" for letter in "abcd"]
        own = [f"w{number}{letter}" for letter in "ab"]
        sentences = [" ".join(rng.choices(topic + own + kit.WORDS, k=9)) + " ." for _ in range(3)]
        text = " ".join(map(str.capitalize, sentences))
        corpus.append({"_id": f"d{number}", "title": " ".join(own) + " .", "text": text})
        queries.append({"_id": f"q{number}", "text": " ".join([own[0], *rng.sample(topic, 2)])})
        judged = [(number, 2), ((number + TOPICS) % 72, 1), ((number + 1) % 72, 0)]
        lines = [f"q{number}\td{document}\t{grade}\n" for document, grade in judged]
        qrels["dev" if number < 36 else "test"] += lines
    for name, records in (("corpus", corpus), ("queries", queries)):
        lines = [json.dumps(record) + "\n" for record in records]
        (folder / f"{name}.jsonl").write_text("".join(lines), encoding="utf-8")
    for name, lines in qrels.items():
        text = "query-id\tcorpus-id\tscore\n" + "".join(lines)
        (folder / "qrels" / f"{name}.tsv").write_text(text, encoding="utf-8")
    return folder


@pytest.fixture(scope="session")
def beyond_bm25(collection, tmp_path_factory):
    """The same, with queries that only the vectors match: to BM25, `w1a_t1b` is one word."""
    folder = shutil.copytree(collection, tmp_path_factory.mktemp("hard") / "toy")
    lines = (folder / "queries.jsonl").read_text(encoding="utf-8").splitlines()
    queries = [row | {"text": row["text"].replace(" ", "_")} for row in map(json.loads, lines)]
    (folder / "queries.jsonl").write_text("\n".join(map(json.dumps, queries)), encoding="utf-8")
    return folder


@pytest.fixture(scope="session")
def encoder(collection):
    """A random BERT, which is no embedder."""
    import torch
    import transformers

    lines = (collection / "corpus.jsonl").read_text(encoding="utf-8").splitlines()
    documents = [[record["title"], record["text"]] for record in map(json.loads, lines)]
    folder = collection.parent / "encoder"
    kit.save_tokenizer("wordpiece", [*documents, ["query passage :"]], folder)
    sizes = {"hidden_size": 32, "num_attention_heads": 2, "intermediate_size": 32}
    config = transformers.BertConfig(
        vocab_size=230, num_hidden_layers=1, max_position_embeddings=64, pad_token_id=1, **sizes
    )
    torch.manual_seed(0)
    transformers.BertForPreTraining(config).save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def embedder(encoder):
    """The same, saved by sentence-transformers with prompts and a dense layer."""
    import torch
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    torch.manual_seed(0)
    parts = [modules.Transformer(str(encoder)), modules.Pooling(32), modules.Dense(32, 24)]
    prompts = {"query": "query: ", "document": "passage: "}
    folder = encoder.parent / "embedder"
    model = SentenceTransformer(modules=parts, prompts=prompts, device="cpu")
    model.save(str(folder), create_model_card=False)
    return folder


@pytest.fixture
def toy(collection):
    """The settings of a short run of search.yaml on the collection."""
    shape = {"batch_size": 8, "seq_length": 64, "eval_rows": 8, "split": "90,10"}
    return {"config": "search.yaml", "train_data": str(collection), "train_tokens": 2048, **shape}
