"""A distillation from the command to its verdict, whose figures are worked out again here."""

import json
import random
import re
import shutil

import pytest
import transformers
from sklearn.metrics import accuracy_score, f1_score

import glue_eval
import kit
import pretrain
from kit import STEP

TUNING = {"lr": 5e-3, "batch_size": 16, "max_epochs": 5, "seeds": 1}


@pytest.fixture(scope="module")
def encoder(tiny, tmp_path_factory):
    # With the usual small weights, its layers would do so little that none were missed.
    config = kit.write_config(tmp_path_factory.mktemp("bert") / "a.json", initializer_range=0.1)
    run = tmp_path_factory.mktemp("encoder")
    return kit.train(run, **tiny, bert_config_file=config, train_tokens=STEP)


@pytest.fixture(scope="module")
def task(tmp_path_factory):
    choose = random.Random(0)
    rows = []
    for _ in range(300):
        name, *words = choose.choice(kit.NAMES), *choose.choices(kit.WORDS, k=7)
        rows.append(json.dumps({"text": " ".join([name, *words]), "label": name}) + "\n")
    file = tmp_path_factory.mktemp("task") / "cities.jsonl"
    file.write_text("".join(rows), encoding="utf-8")
    return file


@pytest.fixture(scope="module")
def classifier(encoder, task, tmp_path_factory):
    save = tmp_path_factory.mktemp("tuned")
    places = {"model": encoder, "extra_tasks": [task], "save": save}
    glue_eval.evaluate(glue_eval.load_settings(**places, **TUNING, keep_models=True))
    return save / "models/cities"


@pytest.fixture
def shrink(command, task, tmp_path):
    def run(teacher, *flags):
        words = ["--config", "smaller.yaml", "--teacher", teacher, "--keep-layers", 1]
        words += ["--train-data", task, "--seq-length", 48, "--train-tokens", 20 * STEP]
        return command(*words, "--lr", 3e-3, "--eval-rows", 8, "--save", tmp_path / "run", *flags)

    return run


@pytest.fixture
def without_onnx(monkeypatch):
    monkeypatch.setattr("pretrain.workflows.students.has_onnx", lambda: False)


def table_in(output):
    """Each form's score, interval, rows a second and megabytes."""
    rows = re.findall(
        r"^(teacher\D*?|student.*?)  +([\d.]+) +(\S+) to (\S+) +(\S+) +(\S+)$", output, re.M
    )
    return {name: [float(cell.replace(",", "")) for cell in cells] for name, *cells in rows}


def stock_score(model, file):
    rows = list(map(json.loads, file.read_text(encoding="utf-8").splitlines()))
    answers = transformers.pipeline("text-classification", str(model))(
        [row["text"] for row in rows]
    )
    gold, found = ([one["label"] for one in some] for some in (rows, answers))
    return 50 * (
        accuracy_score(gold, found)
        + f1_score(gold, found, labels=sorted(set(gold)), average="macro")
    )


@pytest.mark.usefixtures("without_onnx")
def test_a_classifiers_student_is_scored_as_it_is(shrink, classifier, task, tmp_path):
    # Under another name and in another order, the file must still give the teacher's test rows.
    lines = task.read_text(encoding="utf-8").splitlines(keepends=True)
    (tmp_path / "sorted.jsonl").write_text("".join(sorted(lines)), encoding="utf-8")
    status, out, _ = shrink(classifier, "--score-on", tmp_path / "sorted.jsonl")
    assert status == 0 and "the student keeps" in out
    table, run = table_in(out), tmp_path / "run"
    assert list(table) == ["teacher", "teacher, cut", "student"]
    assert not (run / "glue/models").exists()

    test = classifier.parents[1] / "splits/cities/test.jsonl"
    [stored] = json.loads((run / "smaller.json").read_bytes())["comparisons"]
    assert f"{len(test.read_bytes().splitlines())} test rows of cities" in stored["measure"]
    scores = {form["name"]: form["score"] for form in stored["forms"]}
    assert ("below TF-IDF" in " ".join(out.split())) == (
        stored["references"]["tfidf"] > scores["student"]
    )
    for form, model in zip(stored["forms"][::2], (classifier, run / "model"), strict=True):
        assert table[form["name"]][0] == pytest.approx(stock_score(model, test), abs=0.06)
        assert form["megabytes"] == (model / "model.safetensors").stat().st_size / 1e6
    card = (run / "model/README.md").read_text(encoding="utf-8")
    assert all(f"| {name} | {cells[0]:.1f} |" in card for name, cells in table.items())
    assert "Score, speed and size" in (run / "report.html").read_text(encoding="utf-8")
    assert pretrain.load_predictor(run)(["Rome" + " ant bee" * 3])[0]["prediction"] == "Rome"
    assert "scores" not in json.loads((run / "model/task.json").read_bytes())


@pytest.mark.usefixtures("without_onnx")
def test_to_match_a_teacher_that_only_guesses_is_no_success(shrink, classifier, task, tmp_path):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(classifier)
    model.classifier.weight.data.zero_()
    model.save_pretrained(shutil.copytree(classifier, tmp_path / "constant"))
    status, out, _ = shrink(tmp_path / "constant", "--score-on", task, "--train-tokens", STEP)
    assert status == 0 and "cannot be told" in out and "keeps" not in out


def test_a_task_that_the_teacher_does_not_do_is_refused(shrink, classifier, task, tmp_path):
    other = tmp_path / "other.jsonl"
    other.write_text(task.read_text("utf-8").replace('"label": "', '"label": "x'), encoding="utf-8")
    status, _, error = shrink(classifier, "--score-on", other)
    assert status == 2 and "classes" in error
    assert not kit.checkpoints(tmp_path / "run")


@pytest.mark.usefixtures("without_onnx")
def test_a_runs_own_model_is_judged_by_agreement_and_then_by_fine_tuning(
    shrink, encoder, task, tmp_path
):
    status, out, _ = shrink(encoder, "--split", "80,20")
    assert status == 0 and "has not been measured" in " ".join(out.split())
    assert table_in(out)["teacher"][0] == 100 > table_in(out)["student"][0]

    glue = json.dumps(TUNING | {"score_seen_rows": True})
    status, out, _ = shrink(encoder, "--split", "80,20", "--score-on", task, "--glue", glue)
    assert status == 0 and list(table_in(out)) == ["teacher", "teacher, cut", "student"]
    results = json.loads((tmp_path / "run/glue/results.json").read_bytes())
    score = 100 * results["extra_tasks"]["cities"]["test"]["score"]
    assert table_in(out)["student"][0] == pytest.approx(score, abs=0.06)


@pytest.mark.slow
def test_the_student_in_int8_is_left_ready_to_serve(command, shrink, classifier, task, tmp_path):
    pytest.importorskip("onnxruntime")
    _, out, _ = shrink(classifier, "--score-on", task, "--distil-drop-unused-tokens")
    assert table_in(out)["student in int8"][0] == pytest.approx(table_in(out)["student"][0], abs=5)
    [answer] = pretrain.load_predictor(tmp_path / "run/smaller/int8")(["Rome" + " ant bee" * 3])
    assert answer["prediction"] == "Rome"

    # An export of a run's model is scored on the run's task, unasked.
    _, out, _ = command("export", tmp_path / "run", "--to", tmp_path / "served", "--format", "onnx")
    assert "test rows of cities" in " ".join(out.split())
