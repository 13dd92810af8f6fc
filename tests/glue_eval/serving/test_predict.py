"""`predict`, against the harness's own answers and against stock transformers."""

import csv
import datetime
import json
import random
import re
import shutil

import numpy as np
import openpyxl
import openpyxl.utils.escape
import pyarrow as pa
import pytest
import transformers
from pyarrow import parquet

import pretrain
import released
from glue_eval.scoring.cards import calibration_error
from pretrain.serving import inputs


def read_rows(path):
    if path.suffix == ".parquet":
        return parquet.read_table(path).to_pylist()
    with path.open(encoding="utf-8", newline="") as file:
        if path.suffix == ".jsonl":
            return list(map(json.loads, file))
        return list(csv.DictReader(file, delimiter="\t" if path.suffix == ".tsv" else ","))


def write(path, text):
    path.write_bytes(text.encode())
    return path


@pytest.fixture
def classifier(kept):
    return kept("classification")[0]


@pytest.mark.parametrize("kind", ["classification", "pair", "regression", "multilabel"])
def test_it_gives_the_harnesss_answers(kept, tmp_path, monkeypatch, kind):
    monkeypatch.setattr(inputs, "ROWS_AT_ONCE", 20)
    model, task = kept(kind)
    rows = read_rows(pretrain.predict(model.parents[1], task / "test.jsonl", tmp_path / "a.tsv"))
    theirs = read_rows(model.parents[1] / f"predictions/{kind}-test.tsv")
    ours, theirs = ([row["prediction"] for row in some] for some in (rows, theirs))
    assert len(set(ours)) > 1
    if kind == "regression":
        assert list(map(float, ours)) == pytest.approx(list(map(float, theirs)), rel=1e-5)
    else:
        assert ours == theirs


def test_a_tagger_gives_the_harnesss_entities_by_their_characters(kept, tmp_path):
    model, task = kept("tagging")
    results = json.loads((model.parents[1] / "results.json").read_bytes())
    assert results["extra_tasks"]["tagging"]["test"]["score"] == 1
    for row in read_rows(pretrain.predict(model, task / "test.jsonl", tmp_path / "words.jsonl")):
        assert [one["text"] for one in row["entities"]] == [row["tokens"][0], row["tokens"][-1]]

    source = write(tmp_path / "raw.txt", "Red  the a sat dog\n")
    [row] = read_rows(pretrain.predict(model, source, tmp_path / "raw.parquet"))
    found = [(one["text"], one["type"], one["start"], one["end"]) for one in row["entities"]]
    assert found == [("Red", "COLOUR", 0, 3), ("dog", "ANIMAL", 15, 18)]
    assert all(0.5 < one["confidence"] <= 1 for one in row["entities"])


def test_the_stock_pipeline_agrees_and_the_confidence_fits_dev_best(kept):
    model, task = kept("classification")
    rows = read_rows(task / "dev.jsonl")
    texts = [row["text"] for row in rows]
    ours = pretrain.load_predictor(model)(texts)
    stock = transformers.pipeline("text-classification", str(model))(texts, top_k=None)
    assert [one["prediction"] for one in ours] == [one[0]["label"] for one in stock]

    card = (model / "README.md").read_text(encoding="utf-8")
    temperature = float(re.search(r"logits by ([\d.]+)", card)[1])
    scores = np.array([[one["score"] for one in row] for row in stock])
    is_label = [
        [one["label"] == row["label"] for one in own] for own, row in zip(stock, rows, strict=True)
    ]

    def shares(divisor):
        return scores ** (1 / divisor) / (scores ** (1 / divisor)).sum(1, keepdims=True)

    confidence = [one["confidence"] for one in ours]
    assert confidence == pytest.approx(shares(temperature)[:, 0], abs=1e-3)
    losses = [-np.log(shares(temperature * factor)[is_label]).mean() for factor in (1, 0.7, 1.4)]
    assert losses[0] == min(losses)


def test_the_calibration_error_is_the_mean_gap_within_bins():
    error = calibration_error([0.9, 0.9, 0.9, 0.9, 0.5, 1.0], [True, True, True, False, True, True])
    assert error == pytest.approx((4 * 0.15 + 0.5) / 6)


@pytest.mark.parametrize("kind", ["classification", "pair", "regression", "tagging", "multilabel"])
def test_the_card_has_the_labels_the_scores_and_lines_that_run(kept, capsys, kind):
    model, task = kept(kind)
    card = (model / "README.md").read_text(encoding="utf-8")
    entry = json.loads((model.parents[1] / "results.json").read_bytes())["extra_tasks"][kind]
    name, value = next(iter(entry["test"]["metrics"].items()))
    assert f"test, 48 rows: `{name}` {100 * value:.1f}" in card
    assert all(f'"{label}"' in card for label in entry["labels"] or ())
    assert str(task.parent) not in card + (model / "task.json").read_text(encoding="utf-8")
    [code] = re.findall("```python\n(.*?)```", card, re.DOTALL)
    exec(code.replace("THIS_FOLDER", model.as_posix()).replace("A text", "red the cat"))
    assert "score" in capsys.readouterr().out


@pytest.mark.parametrize("suffix", [".csv", ".jsonl", ".parquet"])
def test_the_users_rows_and_columns_stay(classifier, command, tmp_path, monkeypatch, suffix):
    monkeypatch.setattr(inputs, "ROWS_AT_ONCE", 2)
    rows = [
        {"id": "007", "Text": "blue the; cat", "prediction": "mine"},
        {"id": "1e5", "Text": "", "prediction": "=1+1"},
        {"id": "-3", "Text": 'red "a"\ncat sat here ' + "the " * 60, "prediction": "é"},
    ]
    with (tmp_path / "in.csv").open("w", encoding="utf-8", newline="") as file:
        file.write("Tickets of May\n\n")
        writer = csv.DictWriter(file, list(rows[0]), delimiter=";")
        writer.writeheader()
        writer.writerows(rows)
    to = tmp_path / f"out{suffix}"
    status, out, _ = command("predict", classifier, tmp_path / "in.csv", "--to", to)
    assert (status, out.strip()) == (0, str(to))

    written = read_rows(to)
    assert list(written[0]) == ["id", "Text", "prediction", "prediction_2", "confidence"]
    if suffix == ".csv":
        rows[1]["prediction"] = "'=1+1"
    assert [{key: row[key] for key in rows[0]} for row in written] == rows
    assert [bool(row["prediction_2"]) for row in written] == [True, False, True]


CELLS = [
    "",
    "",
    "red cat",
    "text",
    "007",
    " two  spaces",
    "+44 20 7946",
    "-1,200.50",
    "- a; b",
    'say "é"',
    "a\r\nb",
    "a\tb",
]


def save_cells(path, rows):
    header, *body = rows
    records = [dict(zip(header, row, strict=True)) for row in body]
    if path.suffix == ".xlsx":
        book = openpyxl.Workbook()
        for row in rows:
            book.active.append([cell.replace("\r", "_x000D_") for cell in row])
        book.save(path)
    elif path.suffix == ".parquet":
        parquet.write_table(pa.Table.from_pylist(records), path)
    elif path.suffix in (".json", ".jsonl"):
        write(
            path,
            json.dumps(records) if path.suffix == ".json" else "\n".join(map(json.dumps, records)),
        )
    else:
        with path.open("w", encoding="utf-8", newline="") as file:
            csv.writer(file, delimiter="\t" if path.suffix == ".tsv" else ",").writerows(rows)
    return path


def load_cells(path):
    if path.suffix == ".xlsx":
        rows = openpyxl.load_workbook(path).active.values
        return [[openpyxl.utils.escape.unescape(str(cell or "")) for cell in row] for row in rows]
    if path.suffix in (".csv", ".tsv"):
        with path.open(encoding="utf-8-sig", newline="") as file:
            return list(csv.reader(file, delimiter="\t" if path.suffix == ".tsv" else ","))
    rows = read_rows(path)
    return [list(rows[0]), *(list(row.values()) for row in rows)]


@pytest.mark.parametrize("source", [".csv", ".tsv", ".xlsx", ".json", ".jsonl", ".parquet"])
def test_each_cell_comes_back_in_its_place(classifier, tmp_path, source):
    for seed, suffix in enumerate([".csv", ".tsv", ".xlsx", ".jsonl", ".parquet"] * 2):
        dice = random.Random(f"{source}{seed}")
        header = ["text", "note", "zip"][: seed % 3 + 1]
        dice.shuffle(header)
        rows = [
            header,
            *(dice.choices(CELLS, k=len(header)) for _ in range(20)),
            ["red"] * len(header),
        ]
        path = save_cells(tmp_path / f"in{source}", rows)
        written = load_cells(pretrain.predict(classifier, path, tmp_path / f"{seed}{suffix}"))
        assert [row[:-2] for row in written] == rows
        assert [bool(row[-2]) for row in written] == [
            bool(row[header.index("text")]) for row in rows
        ]


def test_a_workbook_comes_back_as_it_was_shown_and_no_text_becomes_a_formula(classifier, tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["zip", "pay", "text", "q", "q"])
    book.active.append([2134, 99000, "red cat", "=1+1", "@SUM(A1)"])
    book.active["A2"].number_format, book.active["D2"].data_type = "00000", "s"
    book.active.column_dimensions["B"].hidden = True
    book.save(source := tmp_path / "in.xlsx")
    header, row = load_cells(pretrain.predict(classifier, source, tmp_path / "out.csv"))
    assert (header[:4], row[:4]) == (
        ["zip", "text", "q", "q"],
        ["02134", "red cat", "'=1+1", "'@SUM(A1)"],
    )
    sheet = openpyxl.load_workbook(
        pretrain.predict(classifier, source, tmp_path / "out.xlsx")
    ).active
    assert (sheet["A2"].value, sheet["A2"].number_format) == (2134, "00000")
    assert (sheet["C2"].value, sheet["C2"].data_type) == ("=1+1", "s")
    with pytest.raises(pretrain.UserError, match="32,767 characters"):
        pretrain.predict(
            classifier, write(tmp_path / "long.txt", "red " * 9000), tmp_path / "b.xlsx"
        )


def test_offsets_fit_the_text_that_is_written_beside_them(kept, tmp_path):
    source = save_cells(tmp_path / "in.csv", [["text"], ["=red the\r\nsat dog"], ["- red a cat"]])
    for row in read_rows(pretrain.predict(kept("tagging")[0], source, tmp_path / "out.csv")):
        found = json.loads(row["entities"])
        assert found and all(
            row["text"][span["start"] : span["end"]] == span["text"] for span in found
        )


def test_a_model_trained_without_a_header_finds_the_text(classifier, tmp_path):
    model = shutil.copytree(classifier, tmp_path / "model")
    task = json.loads((model / "task.json").read_bytes())
    write(model / "task.json", json.dumps(task | {"columns": ["2"]}))
    texts = ["red the a sat cat", "blue the a ran dog"]
    source = save_cells(
        tmp_path / "in.csv", [["said", "day"], *([text, "2024-03-01"] for text in texts)]
    )
    rows = read_rows(pretrain.predict(model, source, tmp_path / "out.csv"))
    wanted = [answer["prediction"] for answer in pretrain.load_predictor(model)(texts)]
    assert [row["prediction"] for row in rows] == wanted and wanted[0] != wanted[1]


def test_typed_and_late_columns_are_kept(classifier, tmp_path, monkeypatch):
    monkeypatch.setattr(inputs, "ROWS_AT_ONCE", 1)
    table = pa.table(
        {
            "at": pa.array([1_700_000_000_123_456_789, None], pa.timestamp("ns", "UTC")),
            "day": [datetime.date(2020, 1, 2), None],
            "image": [b"\xff", None],
            "text": ["red", None],
        }
    )
    parquet.write_table(table, tmp_path / "in.parquet")
    written = pretrain.predict(classifier, tmp_path / "in.parquet", tmp_path / "out.parquet")
    assert parquet.read_table(written).select(table.column_names).equals(table)
    [first, _] = read_rows(
        pretrain.predict(classifier, tmp_path / "in.parquet", tmp_path / "a.jsonl")
    )
    assert first["day"] == "2020-01-02"

    lines = (
        '{"text": "red", "n": 1, "mixed": 1}\n{"text": "blue", "n": 2.5, "mixed": "a", "late": [1]}'
    )
    source = write(tmp_path / "in.jsonl", lines)
    rows = read_rows(pretrain.predict(classifier, source, tmp_path / "b.parquet"))
    found = [(row["n"], row["mixed"], row["late"]) for row in rows]
    assert found == [(1, "1", None), (2.5, "a", [1])]


@pytest.mark.parametrize(
    ("content", "to", "cause"),
    [
        ("text\nred\n", "in.csv", "input itself"),
        ("text\nred\n", "mine.csv", "not replaced"),
        ("text\nred\n", "out.xyz", ".parquet"),
        ("id,note\n1,red\n2,blue\n", "out.csv", "--text-keys"),
        ("id,text\n" + "1,red\n" * 50 + "2\n", "out.csv", "line 52"),
        ("", "out.csv", "no rows"),
        ("id,text\n1,\n2,\n", "out.csv", "empty in every row"),
    ],
    ids=range(7),
)
def test_a_mistake_is_named_and_loses_nothing(classifier, command, tmp_path, content, to, cause):
    before = {write(tmp_path / "in.csv", content): content, write(tmp_path / "mine.csv", "a"): "a"}
    status, _, error = command("predict", classifier, tmp_path / "in.csv", "--to", tmp_path / to)
    assert status == 2 and cause in error
    assert {file: file.read_text(encoding="utf-8") for file in tmp_path.iterdir()} == before


def test_an_encoder_with_no_task_is_refused(toy_model):
    with pytest.raises(pretrain.UserError, match="score-on"):
        pretrain.load_predictor(toy_model)


def test_an_embedder_gives_the_vectors_of_stock_transformers(embedder, tmp_path):
    source = write(tmp_path / "in.csv", "text\nred the\nblue sat here\n")
    rows = read_rows(pretrain.predict(embedder, source, tmp_path / "out.parquet", role="query"))
    stock = transformers.pipeline("feature-extraction", str(embedder))
    for row in rows:
        mean = np.mean(stock(f"cat {row['text']}")[0], axis=0)
        assert row["embedding"] == pytest.approx(mean / np.linalg.norm(mean), abs=1e-5)


def test_models_of_an_earlier_release_give_its_answers(tmp_path, monkeypatch):
    folder = released.unpack("release-2", tmp_path, monkeypatch)
    with pytest.raises(pretrain.UserError, match="several"):
        pretrain.load_predictor("harness")
    # Away from its results, such a model is known only by its config.
    alone = shutil.copytree(folder / "harness/models/colour", tmp_path / "alone")
    for name, model in [("colour", None), ("heat", None), ("colour", alone)]:
        [source] = (folder / "tasks" / name).glob("test.*")
        to = pretrain.predict(model or f"harness/models/{name}", source, tmp_path / "out.tsv")
        theirs = read_rows(folder / f"harness/predictions/{name}-test.tsv")
        ours, theirs = ([row["prediction"] for row in rows] for rows in (read_rows(to), theirs))
        if name == "heat":
            ours, theirs = list(map(float, ours)), pytest.approx(list(map(float, theirs)), abs=1e-3)
        assert ours == theirs

    source = folder / "harness/predictions/names-test.conll"
    [test] = (folder / "tasks/names").glob("test.*")
    rows = read_rows(pretrain.predict("harness/models/names", test, tmp_path / "names.jsonl"))
    lines = [line.split() for line in source.read_text(encoding="utf-8").splitlines()]
    tagged = [(line[0], line[-1][2:]) for line in lines if line and line[-1] != "O"]
    assert tagged
    assert [(one["text"], one["type"]) for row in rows for one in row["entities"]] == tagged
    assert not list(folder.glob("harness/models/*/task.json"))


def test_a_gpu_gives_the_cpus_answers(any_gpu, kept, embedder):
    texts = ["red the cat", "blue a a a sat dog"]
    for model, key in ((kept("classification")[0], "confidence"), (embedder, "embedding")):
        ours, theirs = (
            pretrain.load_predictor(model, device=one)(texts) for one in ("auto", "cpu")
        )
        assert np.array([row[key] for row in ours]) == pytest.approx(
            np.array([row[key] for row in theirs]), abs=0.03
        )
        assert pretrain.load_predictor(model).device.type == "cuda"
