"""Using a classifier: accepting its answers, reviewing its labels, its verdict, and Python."""

import csv
import html
import json
import random
import re
import shutil
import subprocess
import sys

import numpy as np
import openpyxl
import pytest
from scipy.special import softmax

import kit
import pretrain
from backbones.kinds import kind_named

CLASSES = ["bill", "card", "loan"]
TOPICS = {name: [f"{name}{letter}" for letter in "abcdefg"] for name in [*CLASSES, "fraud"]}
HEADER = ["id", "message", "reason"]  # The user's label column has the name of one of ours.


def tickets(count, seed, classes=CLASSES):
    rng, rows = random.Random(seed), {}
    while len(rows) < count:
        label = classes[len(rows) % len(classes)]
        words = rng.sample(TOPICS[label], 4) + rng.sample(kit.WORDS, 2)
        rows[" ".join(rng.sample(words, 6))] = label
    return list(rows.items())


TRUE, TEST = tickets(360, 1), tickets(60, 2)
STRANGE = [(" ".join(random.Random(seed).sample(kit.WORDS, 6)), "") for seed in range(30)]
WRONG = {TRUE[0][0]: "card", TRUE[100][0]: "loan"}
UNLABELLED = [*tickets(200, 4), *tickets(12, 5, ["fraud"])]
TEXTS = [text for text, _ in TEST]
ANSWERS = dict(TRUE + UNLABELLED)


def write_csv(path, rows, header):
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([header, *rows])
    return path


def read_sheet(path):
    if path.suffix == ".xlsx":
        header, *rows = openpyxl.load_workbook(path).active.values
        return [dict(zip(header, [cell or "" for cell in row], strict=True)) for row in rows]
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(map(json.loads, file) if path.suffix == ".jsonl" else csv.DictReader(file))


def fill_in(path, column, labels):
    """Edit a sheet as a person would: `labels` has a new label by the number of its row."""
    rows = read_sheet(path)
    for number, label in labels.items():
        rows[number][column] = label
    if path.suffix == ".xlsx":
        book = openpyxl.load_workbook(path)
        for number, label in labels.items():
            book.active.cell(number + 2, list(rows[0]).index(column) + 1, label)
        book.save(path)
    elif path.suffix == ".csv":
        write_csv(path, [row.values() for row in rows], list(rows[0]))
    else:
        path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")


@pytest.fixture(scope="module")
def quick(tmp_path_factory):
    """The settings of a small run, from a random embedder."""
    import torch
    import transformers
    from sentence_transformers import SentenceTransformer

    folder = tmp_path_factory.mktemp("start")
    words = [*CLASSES, *kit.WORDS, *(word for topic in TOPICS.values() for word in topic)]
    kit.save_tokenizer("wordpiece", [words], folder)
    sizes = {"hidden_size": 64, "num_attention_heads": 2, "intermediate_size": 32}
    config = transformers.BertConfig(
        vocab_size=80, num_hidden_layers=2, max_position_embeddings=64, pad_token_id=1, **sizes
    )
    torch.manual_seed(0)
    model = transformers.BertModel(config)
    for table in (model.embeddings.position_embeddings, model.embeddings.token_type_embeddings):
        table.weight.data.zero_()  # Texts are then alike only in their words.
    model.save_pretrained(folder)
    SentenceTransformer(str(folder), device="cpu").save(str(folder / "st"), create_model_card=False)
    return {"init": str(folder / "st"), "seq_length": 48, "batch_size": 16}


@pytest.fixture(scope="module")
def run(quick, tmp_path_factory):
    folder = tmp_path_factory.mktemp("using")
    rows = [(text, WRONG.get(text, label)) for text, label in TRUE]
    rows += [(text, "") for text, _ in UNLABELLED]
    file = write_csv(folder / "t.csv", [(f"T{at}", *row) for at, row in enumerate(rows)], HEADER)
    return kit.train(folder / "run", labels=str(file), **quick)


def test_the_promise_holds_for_a_model_whose_confidence_is_misleading():
    """The model is overconfident, and one label in a hundred is wrong whatever its confidence."""
    rng = np.random.default_rng(0)
    classification = kind_named("classification")
    kind = classification(classification.new_task("task", list("abcdefgh")))

    def sample(count):
        logits = 6 * rng.standard_normal((count, 8))
        chances = 0.99 * softmax(logits, axis=1) + 0.01 / 8
        return 2 * logits, (chances.cumsum(1) < rng.random((count, 1))).sum(1)

    logits, labels = sample(20_000)
    right = logits.argmax(1) == labels
    chosen = [np.array(kind.calibrate(*sample(300)).accepted(logits, 0.9)) for _ in range(40)]
    assert right.mean() < 0.85 and sum(right[rows].mean() >= 0.9 for rows in chosen) >= 36
    assert np.mean(chosen) > 0.5


@pytest.mark.parametrize(("wrong", "cause"), [(2, "too few labels"), (40, "more consistent ones")])
def test_a_refusal_blames_the_model_only_if_it_is_below_the_accuracy(wrong, cause):
    classification = kind_named("classification")
    kind = classification(classification.new_task("task", list("ab")))
    logits = np.column_stack([np.linspace(3, 4, 80), np.zeros(80)])
    labels = np.random.default_rng(0).permutation(80) < wrong
    with pytest.raises(pretrain.UserError, match=cause):
        kind.calibrate(logits, labels.astype(int)).accepted(logits, 0.95)


def test_predict_accepts_its_own_kind_of_text_and_lists_the_next_labels(run, tmp_path, command):
    file = write_csv(tmp_path / "new.csv", [*TEST, *STRANGE, ("", "")], ["message", "true"])
    flags = ["--min-accuracy", 0.9, "--top", 5]
    assert command("predict", run, file, "--to", tmp_path / "out.jsonl", *flags)[0] == 0
    *rows, empty = read_sheet(tmp_path / "out.jsonl")
    accepted = [row for row in rows[: len(TEST)] if row["accepted"] is True]
    assert len(accepted) > 0.7 * len(TEST) and not empty["accepted"]
    assert all(row["prediction"] == row["true"] for row in accepted)
    assert np.mean([row["confidence"] for row in accepted]) > 0.9
    assert sum(row["accepted"] for row in rows[len(TEST) :]) <= 0.1 * len(STRANGE)
    for row in rows:
        labels, chances = zip(*(other.values() for other in row["alternatives"]), strict=True)
        assert sorted([row["prediction"], *labels]) == CLASSES
        assert row["confidence"] >= chances[0] >= chances[1]

    from pyarrow import parquet

    pretrain.predict(run, file, tmp_path / "out.parquet", min_accuracy=0.9, top=5)
    assert parquet.read_table(tmp_path / "out.parquet").to_pylist()[:-1] == rows
    task = (run / "model" / "task.json").read_text("utf-8")
    assert not any(word in task for word in TOPICS["card"])


def test_a_promise_that_the_labels_cannot_support_is_refused(run, tmp_path, command):
    file = write_csv(tmp_path / "new.csv", TEST, ["message", "true"])
    words = ["predict", run, file, "--to", tmp_path / "out.csv", "--min-accuracy"]
    status, _, error = command(*words, 0.999)
    assert status == 2 and not (tmp_path / "out.csv").exists()
    needed = int(re.search(r"would take about ([\d,]+)", error)[1].replace(",", ""))
    assert 0.999**needed <= 0.05  # So many rows with no error would be evidence.
    assert command(*words, re.search(r"promise --min-accuracy (0\.\d+)", error)[1])[0] == 0
    assert command(*words, 95)[0] == 2


def test_a_model_with_no_measurement_or_no_classes_promises_nothing(run, quick, tmp_path):
    model = shutil.copytree(run / "model", tmp_path / "model")
    task = json.loads((model / "task.json").read_bytes())
    (model / "task.json").write_text(json.dumps(task | {"fitted": {"temperature": 1}}))
    with pytest.raises(pretrain.UserError, match="no measurement"):
        pretrain.load_predictor(model, min_accuracy=0.5)
    with pytest.raises(pretrain.UserError, match="one class"):
        pretrain.load_predictor(quick["init"], top=1)


def test_predict_takes_a_stage(run):
    names = [stage["name"] for stage in json.loads((run / "run.json").read_bytes())["stages"]]
    first, last = (pretrain.load_predictor(run, stage=names[at])(TEXTS) for at in (0, -1))
    assert first != last == pretrain.load_predictor(run)(TEXTS)


@pytest.mark.parametrize("suffix", [".xlsx", ".csv", ".jsonl"])
def test_review_lists_wrong_labels_and_a_new_class(run, tmp_path, command, suffix):
    sheet = tmp_path / f"review{suffix}"
    assert command("review", run, "--to", sheet, "--rows", 12)[:2] == (0, f"{sheet}\n")
    rows = read_sheet(sheet)
    assert list(rows[0]) == [*HEADER, "reason_2", "suggestion", "confidence"] and len(rows) == 12
    checks, others = rows[:2], rows[2:]
    assert {row["message"]: row["reason"] for row in checks} == WRONG
    assert all(row["suggestion"] == ANSWERS[row["message"]] for row in checks)
    assert [row["reason_2"] for row in rows] == ["check"] * 2 + ["label"] * 10
    assert all(not row["reason"] and row["suggestion"] in CLASSES for row in others)
    assert "fraud" in [ANSWERS[row["message"]] for row in others]
    if suffix == ".xlsx":
        column = openpyxl.load_workbook(sheet).active.column_dimensions[
            "ABC"[HEADER.index("message")]
        ]
        assert column.width > max(len(row["message"]) for row in rows)

    # A suggestion is not a label, and a filled-in sheet is neither ambiguous nor overwritten.
    from data_utils.labelled.task import read_task
    from data_utils.readers.options import ExtraTask

    fill_in(sheet, "reason", {0: "bill", 1: "bill", 2: "fraud", 3: "fraud"})
    task = read_task({"train": sheet}, ExtraTask(train=sheet))
    labels = [task.classes[label] for label in task.splits["train"].labels]
    assert (task.text_keys, labels) == (["message"], ["bill", "bill", "fraud", "fraud"])
    assert command("review", run, "--to", sheet)[0] == 2


@pytest.mark.slow
def test_a_filled_in_sheet_extends_the_run_and_the_verdict_compares(run, tmp_path, command):
    copy, sheet = shutil.copytree(run, tmp_path / "run"), tmp_path / "review.xlsx"
    rows = read_sheet(pretrain.review(copy, sheet, rows=20))
    fill_in(sheet, "reason", {at: ANSWERS[row["message"]] for at, row in enumerate(rows[:15])})
    status, out, _ = command("extend", copy, "--labels", sheet)
    verdict, out = pretrain.open_run(copy).verdict, " ".join(out.split())
    assert status == 0 and verdict["promoted"] and f"right {verdict['previous']:.0%} of" in out
    assert "It adds 13 labels and corrects 2." in out and "were right and are now wrong" in out
    again = read_sheet(pretrain.review(copy, tmp_path / "again.csv", rows=20))
    assert list(again[0]) == list(rows[0])
    assert not {row["message"] for row in again} & WRONG.keys()


def test_review_picks_the_first_rows_and_they_train_quietly(quick, tmp_path, command):
    texts = [text for text, _ in [*tickets(150, 6, ["bill"]), *UNLABELLED[:30]]]
    file = write_csv(tmp_path / "text.csv", [*enumerate(texts * 2), (9, " ")], ["id", "message"])
    sheet = tmp_path / "first.csv"
    assert command("review", file, "--to", sheet, "--rows", 30, "--init", quick["init"])[0] == 0
    rows = read_sheet(sheet)
    assert len({row["message"] for row in rows}) == 30 and not any(row["label"] for row in rows)
    assert all((texts * 2)[int(row["id"])] == row["message"] for row in rows)
    labels = [ANSWERS.get(row["message"], "bill") for row in rows]
    assert set(labels) == set(CLASSES)

    fill_in(sheet, "label", dict(enumerate(labels)))
    flags = [f"--{name}={value}" for name, value in quick.items()]
    words = ["--labels", sheet, "--save", tmp_path / "run", *flags]
    status, out, err = command(*words)
    assert status == 0 and out.count("How good is it?") == 1 and "loss" not in out + err
    assert "too few labels" in " ".join(out.split()) and "--labels MORE.csv" in out
    assert "about 120 held-out rows, and there are 5" in " ".join(out.split())
    assert "text: message; label: label" in err and len(err.splitlines()) < 10
    assert "interval of the gain" not in out and "It trained on all 30" not in out
    assert "It trained on all 30" in command(*words, "--verbose")[1]


@pytest.mark.parametrize(
    ("source", "to", "message"),
    [
        ("RUN", "a.txt", "should end in"),
        (".", "a.csv", "not a finished run"),
        ("x", "a.csv", "'x'"),
    ],
)
def test_review_refuses_mistakes(run, tmp_path, monkeypatch, command, source, to, message):
    monkeypatch.chdir(tmp_path)
    status, _, error = command("review", run if source == "RUN" else source, "--to", to)
    assert status == 2 and message in error and not list(tmp_path.iterdir())


def test_the_verdict_and_the_page_lead_with_use(run):
    opened = pretrain.open_run(run)
    verdict = opened.verdict
    assert verdict == json.loads((run / "verdict.json").read_bytes())
    assert opened.model == run / "model" and opened.metrics == pretrain.metrics(run)
    assert verdict["answer"].startswith(f"It is right about {verdict['score']:.0%} of the time")
    page = html.unescape((run / "report.html").read_text("utf-8"))
    marks = [verdict["answer"], "accepted without review", "against the share accepted", "Losses"]
    assert sorted(marks, key=page.index) == marks and len(verdict["next_steps"]) == 1
    with pytest.raises(pretrain.UserError, match="not a run folder"):
        pretrain.open_run(run.parent)


def test_a_tables_rows_are_answered_by_the_models_column(run):
    opened = pretrain.open_run(run)
    rows = [{"id": "card", "message": text} for text in TEXTS]
    assert opened.predict(rows, top=1) == pretrain.load_predictor(run, top=1)(TEXTS)
    with pytest.raises(pretrain.UserError, match="no column message"):
        opened.predict([{"id": 1}])


@pytest.mark.slow
@pytest.mark.parametrize("library", ["pandas", "datasets"])
def test_a_data_frame_or_a_dataset_trains_and_is_answered(run, quick, tmp_path, library):
    module = pytest.importorskip(library)
    rows = read_sheet(run.parent / "t.csv")
    rows = [{key: cell or None for key, cell in row.items()} for row in rows]
    asked = [{"id": 1, "message": TEXTS[0]}, {"id": 2, "message": None}]
    if library == "pandas":
        table, asked = (module.DataFrame(part).convert_dtypes() for part in (rows, asked))
    else:
        table, asked = (module.Dataset.from_list(part) for part in (rows, asked))
    opened = pretrain.open_run(kit.train(tmp_path / "run", labels=table, **quick))
    wanted = [*pretrain.load_predictor(run)(TEXTS[:1]), {}]
    assert opened.predict(asked) == opened.predict(asked["message"]) == wanted


@pytest.mark.slow
def test_an_onnx_export_accepts_the_same_rows_without_torch(run, tmp_path):
    pytest.importorskip("onnxruntime")
    export = pretrain.export(run, tmp_path / "onnx", format="onnx")
    texts = [*TEXTS, " ".join(TEXTS), "[SEP] [MASK]", *(text for text, _ in STRANGE)]
    file = write_csv(tmp_path / "new.csv", [[text] for text in texts], ["message"])
    words = ["predict", export, file, "--to", tmp_path / "out.jsonl", "--min-accuracy", 0.9]
    code = (
        "import sys; sys.modules |= dict.fromkeys(['torch', 'transformers', 'scipy', 'pyarrow'])\n"
        "from pretrain.cli import main; sys.exit(main())"
    )
    subprocess.run([sys.executable, "-c", code, *map(str, words)], check=True)
    wanted = pretrain.load_predictor(run, min_accuracy=0.9)(texts)
    assert read_sheet(tmp_path / "out.jsonl") == [
        row | {"message": text, "confidence": pytest.approx(row["confidence"], abs=1e-4)}
        for text, row in zip(texts, wanted, strict=True)
    ]


@pytest.mark.slow
def test_a_student_promises_only_what_was_measured_on_it(run, tmp_path, monkeypatch):
    monkeypatch.setattr("pretrain.workflows.students.has_onnx", lambda: False)
    text = write_csv(tmp_path / "text.csv", [row[:1] for row in UNLABELLED], ["text"])
    values = {"teacher": str(run), "keep_layers": 1, "train_data": str(text), "eval_rows": 8}
    values |= {"config": "smaller.yaml", "train_tokens": 8000, "seq_length": 48, "batch_size": 8}
    small = kit.train(tmp_path / "small", **values)
    with pytest.raises(pretrain.UserError, match="--score-on"):
        pretrain.load_predictor(small, min_accuracy=0.9)
    task = write_csv(tmp_path / "task.csv", tickets(240, 7), ["text", "label"])
    kit.train(small, **values, score_on=str(task))
    answers = pretrain.load_predictor(small, min_accuracy=0.9)(TEXTS)
    assert np.mean([answer["accepted"] for answer in answers]) > 0.6
