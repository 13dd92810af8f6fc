"""`search` and the passages of `predict`: on folders that change, and against other libraries."""

import json
import os
import shutil

import numpy as np
import pytest
from pyarrow import parquet
from sentence_transformers import SentenceTransformer

import glue_eval
import kit
import pretrain
from backbones.embedder import Embedder

FILLER = " ".join(f"{word.capitalize()} {' '.join(kit.WORDS[:5])}." for word in kit.WORDS)
SCAN = "q 612 0 0 792 0 0 cm BI /W 1 /H 1 /BPC 8 /CS /G ID x EI Q"
# Each query has words that occur in one place only: its file, page and id.
PLACES = {
    "w1a w1b": ("terms.pdf", 1, None),
    "w3a w3b": ("terms.pdf", 4, None),
    "w4a w4b": ("long.txt", None, None),
    "w5a w5b": ("notes.md", None, None),
    "w7a w7b": ("rows.jsonl", None, "007"),
    "किताब": ("hindi.txt", None, None),
    "re\u0301sume\u0301": ("french.txt", None, None),
    "東京": ("japanese.txt", None, None),
}


def write(path, text):
    path.parent.mkdir(exist_ok=True)
    path.write_text(text, encoding="utf-8")


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "documents"
    write(folder / "long.txt", f"{FILLER}\n\n{FILLER}\n\n{FILLER} W4a w4b.")
    write(folder / "inner" / "notes.md", "# Notes\n\nThe cat has **w5a** w5b \x1b[2J ant.")
    rows = [{"id": f"00{number}", "text": f"Ant w{number}a w{number}b dog."} for number in (6, 7)]
    write(folder / "rows.jsonl", "\n".join(map(json.dumps, rows)))
    write(folder / "hindi.txt", "यह किताब नई है।")
    write(folder / "other.txt", "यह कातिब नया है।")  # The same consonants, with other vowels.
    write(folder / "french.txt", "Un résumé court.")
    write(folder / "japanese.txt", "東京は大きい。")
    pages = [["The ant has w1a w1b."], ["A dog has w2a w2b."], [], ["One cat has w3a w3b."]]
    (folder / "terms.pdf").write_bytes(kit.as_pdf(pages))
    return folder


@pytest.fixture
def search(command, embedder, folder, tmp_path):
    def run(query, *flags, model=embedder):
        given = ("--in", folder, "--json", "--cache-dir", tmp_path / "cache", *flags)
        status, out, run.log = command("search", model, query, *given)
        assert status == 0, run.log
        return json.loads(out)

    return run


@pytest.fixture
def encoded(monkeypatch):
    """The length of each passage that has been encoded."""
    seen, pool = [], Embedder.pool
    monkeypatch.setattr(
        Embedder, "pool", lambda self, ids: seen.extend(ids.lengths) or pool(self, ids)
    )
    return seen


def place(hit):
    return os.path.split(hit["file"])[1], hit["page"], hit["id"]


def test_a_query_finds_its_file_page_and_record_and_the_folder_stays_as_it_is(search, folder):
    before = {path: path.stat().st_mtime_ns for path in [folder, *folder.rglob("*")]}
    assert {query: place(search(query)[0]) for query in PLACES} == PLACES
    assert before == {path: path.stat().st_mtime_ns for path in [folder, *folder.rglob("*")]}


def test_the_terminal_shows_the_place_and_no_control_characters(command, embedder, folder):
    status, out, _ = command("search", embedder, "w3a w3b", "--in", folder, "--top", 99)
    assert status == 0 and out.startswith(f"1. {folder / 'terms.pdf'}, page 4 (score ")
    assert "w5b [2J" in out and "\x1b" not in out


def test_only_new_text_is_encoded(search, folder, encoded, encoder, tmp_path):
    everything = len(search("ant", "--top", 999))
    assert len(encoded) == everything
    encoded.clear()
    (folder / "long.txt").rename(folder / "inner" / "moved.txt")
    (folder / "terms.pdf").unlink()
    write(folder / "inner" / "notes.md", "The cat has w8a w8b now.")
    write(folder / "added.txt", "A dog has w9a w9b.")
    hits = search("w4a w4b", "--top", 999)
    assert len(encoded) == 2 and place(hits[0])[0] == "moved.txt"
    texts = " ".join(hit["text"] for hit in hits)
    assert "w8a" in texts and "w9a" in texts and "w5a" not in texts and "w1a" not in texts

    for file in (tmp_path / "cache" / "search").rglob("*.*"):
        file.write_bytes(file.read_bytes()[:20])
    assert search("w4a w4b", "--top", 999) == hits

    other = tmp_path / "other"
    SentenceTransformer(str(encoder), device="cpu").save(str(other), create_model_card=False)
    encoded.clear()
    assert len(search("ant", "--top", 999, model=other)) == len(encoded)


def test_an_interrupted_index_is_completed(search, command, embedder, folder, encoded, tmp_path):
    pool = Embedder.pool

    def interrupt(self, ids):
        if len(encoded) > 3:
            raise KeyboardInterrupt
        return pool(self, ids)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Embedder, "pool", interrupt)
        flags = ("--in", folder, "--cache-dir", tmp_path / "cache")
        assert command("search", embedder, "ant", *flags)[0] == 130
    assert len(search("ant", "--top", 999)) == len(encoded)


def test_a_scan_is_named_by_every_search_and_keeps_the_page_numbers(search, folder):
    (folder / "mixed.pdf").write_bytes(kit.as_pdf([SCAN, ["The dog has w9a w9b."]]))
    write(folder / "broken.docx", "no Word file")
    for _ in range(2):
        assert place(search("w9a w9b")[0]) == ("mixed.pdf", 2, None)
        assert "mixed.pdf" in search.log and "page 1" in search.log and "broken.docx" in search.log


def test_passages_hold_all_the_text_and_rank_in_lancedb_as_our_vectors_do(
    search, embedder, folder, tmp_path
):
    import lancedb

    table = parquet.read_table(pretrain.predict(embedder, folder, tmp_path / "passages.parquet"))
    rows = table.to_pylist()
    assert table.column_names == ["file", "page", "id", "text", "embedding"]
    hits = search("ant", "--top", 999)
    assert sorted((*place(row), row["text"]) for row in rows) == sorted(
        (*place(hit), hit["text"]) for hit in hits
    )
    long = [row["text"] for row in rows if row["file"].endswith("long.txt")]
    assert " ".join(long).split() == (folder / "long.txt").read_text(encoding="utf-8").split()
    assert len(long) > 3 and all(text.endswith(".") for text in long)

    model = SentenceTransformer(str(embedder), device="cpu")
    texts = [row["text"] for row in rows]
    assert max(map(len, model.tokenizer([f"passage: {text}" for text in texts]).input_ids)) <= 64
    theirs = model.encode_document(texts, normalize_embeddings=True)
    np.testing.assert_allclose([row["embedding"] for row in rows], theirs, atol=1e-5)
    query = model.encode_query("w3a cat", normalize_embeddings=True)
    store = lancedb.connect(tmp_path / "store").create_table("passages", table)
    found = store.search(query).distance_type("cosine").limit(5).to_list()
    assert [row["text"] for row in found] == [texts[at] for at in np.argsort(-theirs @ query)[:5]]


def test_the_scored_ranking_is_that_of_search(search, embedder, folder, tmp_path):
    task = tmp_path / "task"
    write(task / "dev.csv", "query,document\nw5a cat,inner/notes.md\nw3b ant dog,terms.pdf\n")
    shutil.copytree(folder, task / "corpus")
    given = {"model": str(embedder), "save": str(tmp_path / "out"), "extra_tasks": [str(task)]}
    glue_eval.evaluate(glue_eval.load_settings(tasks=[], **given))
    lines = (tmp_path / "out" / "predictions" / "task-dev.tsv").read_text(encoding="utf-8")
    scored = [line.split("\t") for line in lines.splitlines()]
    for query in ("w5a cat", "w3b ant dog"):
        hits = search(query, "--top", 999)
        names = [hit["id"] or os.path.relpath(hit["file"], folder) for hit in hits]
        assert [row[3] for row in scored if row[1] == query] == list(dict.fromkeys(names))[:10]


@pytest.mark.slow
def test_an_onnx_export_searches_as_its_model_does(search, embedder, tmp_path):
    export = pretrain.export(embedder, tmp_path / "onnx", format="onnx")
    ours, theirs = search("w3a cat", model=export), search("w3a cat")
    assert [hit["score"] for hit in ours] == pytest.approx([hit["score"] for hit in theirs], 1e-3)
    assert ours[0]["text"] == theirs[0]["text"]


def test_mistakes_are_refused(command, embedder, encoder, folder, tmp_path):
    scans = tmp_path / "scans"
    scans.mkdir()
    (scans / "scan.pdf").write_bytes(kit.as_pdf([SCAN]))
    shutil.copy(scans / "scan.pdf", folder)
    for words, cause in [
        (("search", embedder, " \u200b", "--in", folder), "empty"),
        (("search", embedder, "ant", "--in", folder, "--top", 0), "top"),
        (("search", embedder, "ant"), "--in"),
        (("search", embedder, "ant", "--in", tmp_path / "absent"), "absent"),
        (("search", embedder, "ant", "--in", scans), "OCR"),
        (("search", encoder, "ant", "--in", folder), "not an embedder"),
        (("predict", embedder, folder, "--to", folder / "out.jsonl"), "another folder"),
        (("predict", embedder, folder, "--to", tmp_path / "out.jsonl"), "skip_bad_records"),
    ]:
        status, out, err = command(*words)
        assert (status, out) == (2, "") and cause in err


def test_a_search_on_a_gpu_gives_the_cpus_first_hit(search, any_gpu):
    assert place(search("w3a w3b", "--device", "cuda")[0]) == PLACES["w3a w3b"]


@pytest.mark.slow
def test_a_clause_is_found_on_its_page_of_a_real_contract(command, real_data, hub_model):
    import pypdfium2

    model = hub_model("sentence-transformers/all-MiniLM-L6-v2")
    flags = ("--in", real_data / "documents", "--json", "--top", 2)
    hits = json.loads(command("search", model, "governing law", *flags)[1])
    hit = next(hit for hit in hits if hit["page"])
    page = pypdfium2.PdfDocument(hit["file"])[hit["page"] - 1]
    assert "governing law" in page.get_textpage().get_text_bounded().lower()


def test_a_run_from_an_embedder_trains_nothing_and_searches_its_documents(
    command, embedder, collection, folder, tmp_path
):
    run, more = tmp_path / "run", tmp_path / "more"
    given = ("--config", "search.yaml", "--init", embedder, "--train-data", folder, "--save", run)
    status, out, log = command(*given, "--score-on", collection)
    test = json.loads((run / "glue/results.json").read_bytes())["extra_tasks"]["toy"]["test"]
    assert status == 0 and "Nothing was trained" in out and f"{100 * test['score']:.1f}" in out, log
    assert command(*given, "--score-on", collection)[0] == 0
    write(more / "new.txt", "The dog has w9a w9b.")
    write(folder / "late.txt", "The cat has w8a w8b.")
    pretrain.extend(run, train_data=str(more))
    assert max(line["step"] for line in pretrain.metrics(run)) == 2
    assert (Embedder(run / "model").encode([FILLER]) == Embedder(embedder).encode([FILLER])).all()
    for query, name in (("w3a w3b", "terms.pdf"), ("w8a", "late.txt"), ("w9a w9b", "new.txt")):
        assert place(pretrain.open_run(run).search(query)[0])[0] == name

    moved = folder.rename(tmp_path / "moved")
    status, _, err = command("search", run, "w3a")
    assert status == 2 and str(folder) in err and "--in" in err
    assert "terms.pdf, page 4" in command("search", run, "w3a w3b", "--in", moved, "--top", 1)[1]


@pytest.mark.parametrize("flags", [("--modes", "project"), ("--train-tokens", "2M")])
def test_a_named_task_or_a_budget_trains_an_embedder(command, embedder, collection, flags):
    given = ("--config", "search.yaml", "--init", embedder, "--train-data", collection, "--json")
    [stage] = json.loads(command("plan", *given, *flags)[1])["stages"]
    assert stage["tasks"] == {"project": pytest.approx(2e6, rel=0.01)} and stage["lr"] == 1e-3
