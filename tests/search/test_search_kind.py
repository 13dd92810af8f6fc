"""The harness's search task, against trec_eval, sentence-transformers and published scores."""

import csv
import json
import shutil

import numpy as np
import pytest
import pytrec_eval

import glue_eval
from backbones.kinds import kind_of
from backbones.kinds.search import Search
from data_utils.labelled import collection as collections
from data_utils.readers.paths import find_files
from data_utils.support.errors import UserError
from glue_eval import harness

MEASURES = {"ndcg@10": "ndcg_cut_10", "recall@100": "recall_100", "mrr@10": "recip_rank"}


def records(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def trec_eval(gold, scores, ids):
    qrels = {str(row): {name: int(one[name]) for name in one} for row, one in enumerate(gold)}
    run = {str(row): dict(zip(ids, one.tolist(), strict=True)) for row, one in enumerate(scores)}
    evaluator = pytrec_eval.RelevanceEvaluator(qrels, {"ndcg_cut.10", "recall.100", "recip_rank"})
    by_query = evaluator.evaluate(run).values()
    for one in by_query:
        one["recip_rank"] *= one["recip_rank"] >= 0.1
    return {ours: np.mean([one[theirs] for one in by_query]) for ours, theirs in MEASURES.items()}


def read(task, **settings):
    tasks = {"task": str(task)}
    return harness.check(glue_eval.load_settings(tasks=[], extra_tasks=tasks, **settings))["task"]


def score(model, task, save, **settings):
    given = {"model": str(model), "save": str(save), "extra_tasks": {"task": str(task)}}
    results = glue_eval.evaluate(glue_eval.load_settings(tasks=[], **given, **settings))
    return results["extra_tasks"]["task"]


def write_table(path, *rows):
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows(rows)
    return path


@pytest.mark.parametrize("seed", range(3))
def test_metrics_equal_trec_evals_on_runs_with_grades(seed):
    rng = np.random.default_rng(seed)
    ids = list(map(str, rng.permutation(300)))
    scores = rng.random((40, 300))
    gold = [
        {str(name): int(rng.integers(1, 4)) for name in rng.choice(320, rng.integers(1, 40))}
        for _ in scores
    ]
    answers = [{"fused": [ids[at] for at in np.argsort(-row)[:100]]} for row in scores]
    ours = Search(Search.new_task("task", None)).measure(gold, answers)
    assert ours == pytest.approx(trec_eval(gold, scores, ids))


def test_the_dense_score_is_that_of_sentence_transformers_vectors(
    collection, embedder, encoder, tmp_path
):
    from sentence_transformers import SentenceTransformer

    entry = score(embedder, collection, tmp_path, baseline=str(encoder))["test"]
    corpus = records(collection / "corpus.jsonl")
    test = read(collection).scored_test
    model = SentenceTransformer(str(embedder), device="cpu")
    documents = model.encode_document([f"{one['title']} {one['text']}" for one in corpus])
    cosines = model.similarity(model.encode_query([text for (text,) in test.texts]), documents)
    expected = trec_eval(test.labels, cosines.numpy(), [one["_id"] for one in corpus])
    assert entry["references"]["dense"] == pytest.approx(expected["ndcg@10"])
    assert (entry["kind"], entry["rows"], entry["score"]) == (
        "search",
        36,
        entry["metrics"]["ndcg@10"],
    )
    assert entry["references"]["dense"] < entry["score"] == entry["references"]["fused"]
    assert (
        entry["gain"]["low"] < entry["score"] - entry["baseline"]["score"] < entry["gain"]["high"]
    )


def test_a_long_document_is_found_by_its_end(encoder, tmp_path):
    filler = "ant " * 62 * 3
    rows = [(f"w{number}a w{number}b", f"{filler}w{number}a w{number}b") for number in range(8)]
    table = write_table(tmp_path / "long.csv", ("Query", "Document"), *rows)
    assert score(encoder, table, tmp_path / "out")["score"] == 1


def test_a_document_that_only_shares_a_querys_id_is_retrieved(encoder, tmp_path):
    (tmp_path / "task" / "qrels").mkdir(parents=True)
    documents = [(1, "w1b w1a w1a"), (2, "w1a cat cat cat"), (3, "dog")]
    write_table(tmp_path / "task" / "corpus.csv", ("_id", "text"), *documents)
    write_table(tmp_path / "task" / "queries.csv", ("_id", "text"), (1, "w1a w1b"))
    write_table(tmp_path / "task/qrels/test.csv", ("query-id", "corpus-id", "score"), (1, 2, 1))
    entry = score(encoder, tmp_path / "task", tmp_path / "out")
    assert entry["references"]["bm25"] == pytest.approx(1 / np.log2(3)) and entry["score"] < 1


def test_another_corpus_is_scored_afresh(collection, encoder, tmp_path):
    task = shutil.copytree(collection, tmp_path / "task")
    before = score(encoder, task, tmp_path / "out")
    queries = (task / "queries.jsonl").read_text(encoding="utf-8")
    with (task / "corpus.jsonl").open("a", encoding="utf-8") as file:
        file.write(queries)
    assert score(encoder, task, tmp_path / "out")["score"] < before["score"]


def test_a_table_names_its_documents_by_their_text_or_by_their_id(collection, tmp_path):
    shutil.copy(collection / "corpus.jsonl", tmp_path)
    first = records(collection / "corpus.jsonl")[0]
    rows = [("a", f"{first['title']} {first['text']}", 2), ("a", "d5", 1), ("b", "d6", 0)]
    write_table(tmp_path / "test.csv", ("query", "document", "grade"), *rows)
    dev = read(tmp_path).dev["task"]
    assert (dev.texts, dev.labels, dev.skipped) == ([("a",)], [{"d0": 2, "d5": 1}], 1)
    assert len(dev.source.ids) == 72
    assert find_files([str(tmp_path)]) == [tmp_path / "corpus.jsonl"]
    with pytest.raises(UserError, match="corpus"):
        read(tmp_path / "test.csv")


def test_short_answers_to_questions_are_classes(tmp_path):
    rows = [(f"is {number} one of the odd ones", ["no", "yes"][number % 2]) for number in range(60)]
    table = write_table(tmp_path / "odd.csv", ("question", "answer"), *rows)
    assert read(table, label_key="answer").task.kind == "classification"
    assert not collections.is_search_table(table, glue_eval.config.ExtraTask(train=str(table)))


@pytest.mark.parametrize(
    ("name", "text", "word"),
    [
        ("qrels/dev.tsv", "query-id\tcorpus-id\tscore\nq0\td0\thigh\n", "grade"),
        ("qrels/dev.tsv", "query-id\tcorpus-id\tscore\nq99\td0\t1\n", "lacks"),
        ("qrels/dev.tsv", "query-id\tcorpus-id\tscore\nq0\t0\t1\n", "ids"),
        ("qrels/dev.tsv", "q0\td0\t1\nq1\td1\t1\n", "header"),
        ("corpus.jsonl", '{"_id": "d0", "text": "ant"}\n' * 2, "one id"),
        ("corpus.jsonl", '{"text": "ant"}\n' * 2, "_id"),
    ],
)
def test_a_faulty_collection_is_refused(collection, tmp_path, name, text, word):
    task = shutil.copytree(collection, tmp_path / "task")
    (task / name).write_text(text, encoding="utf-8")
    with pytest.raises(UserError, match=word):
        read(task)


@pytest.mark.slow
def test_scifacts_published_scores(real_data, hub_model, tmp_path):
    data = read(real_data / "search" / "scifact")
    kind, test = kind_of(data.task), data.scored_test
    bm25 = kind.references(data)["bm25"](test, [])
    assert kind.rate(test, bm25) == pytest.approx(0.679, abs=0.01)
    model = hub_model("sentence-transformers/all-MiniLM-L6-v2")
    entry = score(model, real_data / "search" / "scifact", tmp_path)
    assert entry["test"]["references"]["dense"] == pytest.approx(0.645, abs=0.025)
    assert entry["test"]["score"] > 0.7
