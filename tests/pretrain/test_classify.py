"""Runs with `--labels`, on toy tickets whose class shows in two words of their topic."""

import csv
import json
import random
import shutil
import signal
from importlib.util import find_spec

import numpy as np
import pytest

import kit
import pretrain

CLASSES = ["bill", "card", "loan"]
TOPICS = {name: [f"{name}{letter}" for letter in "abcdef"] for name in CLASSES}
QUICK = {"seq_length": 48, "batch_size": 8}


def tickets(count, seed):
    rng = random.Random(seed)
    rows = []
    for number in range(count):
        label = CLASSES[number % 3]
        words = rng.sample(TOPICS[label], 3) + rng.sample(kit.WORDS, 2)
        rows.append((" ".join(rng.sample(words, 5)), label))
    return rows


LABELLED, TEST = tickets(30, 1), tickets(45, 2)
UNLABELLED = [text for text, _ in tickets(150, 3)]
SHEET = [*LABELLED, *((text, "") for text in UNLABELLED)]


def write_csv(path, rows, header=("text", "label")):
    path.parent.mkdir(exist_ok=True)
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([header, *rows])
    return str(path)


def read(run, name):
    return json.loads((run / name).read_bytes())


def answers(model, rows=TEST):
    found = pretrain.load_predictor(model)([text for text, _ in rows])
    return [answer["prediction"] for answer in found]


def accuracy(model, rows=TEST):
    return np.mean(np.array(answers(model, rows)) == [label for _, label in rows])


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    """A random BERT with an MLM head."""
    import torch
    import transformers

    folder = tmp_path_factory.mktemp("encoder")
    words = [*CLASSES, *kit.WORDS, *(word for topic in TOPICS.values() for word in topic)]
    kit.save_tokenizer("wordpiece", [words], folder)
    sizes = {"hidden_size": 32, "num_attention_heads": 2, "intermediate_size": 32}
    config = transformers.BertConfig(
        vocab_size=64, num_hidden_layers=2, max_position_embeddings=64, pad_token_id=1, **sizes
    )
    torch.manual_seed(0)
    transformers.BertForPreTraining(config).save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def embedder(encoder, tmp_path_factory):
    from sentence_transformers import SentenceTransformer

    folder = tmp_path_factory.mktemp("embedder")
    SentenceTransformer(encoder, device="cpu").save(str(folder), create_model_card=False)
    return str(folder)


@pytest.fixture(scope="module")
def sheet(embedder, tmp_path_factory):
    """The settings of a run on one file, in which most rows have no label."""
    file = write_csv(tmp_path_factory.mktemp("sheet") / "tickets.csv", SHEET)
    return {"labels": file, "init": embedder, **QUICK}


@pytest.fixture(scope="module")
def run(sheet, tmp_path_factory):
    return kit.train(tmp_path_factory.mktemp("runs") / "run", **sheet)


def rows_read(monkeypatch):
    """Collect the texts of every packed row of a run, by stage."""
    from pretrain.batching.batcher import Batcher

    seen, batch = {}, Batcher.batch

    def recording(self, step, rows):
        built = batch(self, step, rows)
        decode = self.vocabulary.tokenizer.decode
        for ids, owners in zip(built.ids, built.owners, strict=True):
            texts = (decode(ids[owners == owner][1:-1]) for owner in range(1, owners.max() + 1))
            seen.setdefault(step.stage.name, set()).update(texts)
        return built

    monkeypatch.setattr(Batcher, "batch", recording)
    monkeypatch.setattr("pretrain.workflows.self_training.TOKEN_DROPOUT", 0.0)
    return seen


def test_one_sheet_gives_a_classifier_and_says_which_model_was_scored(run):
    verdict = read(run, "verdict.json")
    assert accuracy(run) > 0.9
    assert [stage["name"] for stage in read(run, "run.json")["stages"]] == [
        *("labels", "self-training", "all-labels", "final-self-training")
    ]
    assert (verdict["measured_on"], verdict["rows"]) == ("self-training", 6)
    assert {"frozen", "tfidf"} <= verdict["references"].keys()
    from scipy.stats import binomtest

    wilson = binomtest(round(6 * verdict["score"]), 6).proportion_ci(method="wilson")
    assert (verdict["low"], verdict["high"]) == pytest.approx(wilson, abs=1e-4)
    card = (run / "model" / "README.md").read_text(encoding="utf-8")
    assert "no score of its own" in card and "SentenceTransformer(" in card


def test_sentence_transformers_gives_our_answers(run):
    from scipy.special import softmax
    from sentence_transformers import SentenceTransformer

    texts = [text for text, _ in TEST] + [" ".join(text for text, _ in TEST)]
    logits = SentenceTransformer(str(run / "model"), device="cpu").encode(texts)
    task, ours = read(run, "model/task.json"), pretrain.load_predictor(run)(texts)
    assert [task["labels"][best] for best in logits.argmax(1)] == [a["prediction"] for a in ours]
    confidence = softmax(logits / task["fitted"]["temperature"], axis=1).max(1)
    assert confidence == pytest.approx([answer["confidence"] for answer in ours], abs=1e-4)


def test_every_label_trains_and_no_scored_row_does(embedder, tmp_path, monkeypatch):
    leaked = [text for text, _ in TEST]
    write_csv(tmp_path / "task" / "train.csv", [*LABELLED, *((text, "") for text in leaked[:20])])
    write_csv(tmp_path / "task" / "dev.csv", dev := tickets(12, 4))
    write_csv(tmp_path / "task" / "test.csv", [*TEST, dev[0], LABELLED[0]])
    more = [*UNLABELLED, *(text.upper() + "!" for text in leaked), *(text for text, _ in dev)]
    text = write_csv(tmp_path / "more.csv", [[text] for text in more], ["text"])
    seen = rows_read(monkeypatch)
    values = {"labels": str(tmp_path / "task"), "train_data": text, "init": embedder, **QUICK}
    run = kit.train(tmp_path / "run", **values, freeze_layers=2)
    assert read(run, "run.json")["model"]["freeze_layers"] == 2

    held_out, labelled = ({text for text, _ in rows} for rows in (dev, LABELLED))
    assert set().union(*seen.values()) <= {*CLASSES, *labelled, *held_out, *UNLABELLED}
    assert not set().union(*seen.values()) & set(leaked)
    assert not held_out & (seen["labels"] | seen["self-training"])
    assert held_out | labelled <= seen["all-labels"] & seen["final-self-training"]
    assert len(seen["final-self-training"] & set(UNLABELLED)) > 0.7 * len(UNLABELLED)
    verdict = read(run, "verdict.json")
    assert (verdict["measured_on"], verdict["rows"]) == ("model", len(TEST))
    assert verdict["score"] == pytest.approx(accuracy(run))


@pytest.mark.parametrize(
    "stage", [pytest.param("labels", marks=pytest.mark.slow), "final-self-training"]
)
def test_an_interrupted_run_resumes_to_the_same_weights(run, sheet, tmp_path, stage):
    sent = []

    def interrupt(line):
        if line["stage"] == stage and not sent:
            sent.append(line)
            signal.raise_signal(signal.SIGINT)

    with pytest.raises(pretrain.Stopped):
        pretrain.train(pretrain.load_settings(save=str(tmp_path), **sheet), on_log=interrupt)
    pretrain.train(pretrain.load_settings(tmp_path / "config.yaml"))
    kit.assert_same_run(run, tmp_path)
    for name in ("verdict.json", "model/task.json"):
        assert read(run, name) == read(tmp_path, name)


@pytest.mark.slow
def test_a_run_that_stops_before_its_first_step_resumes(run, sheet, tmp_path):
    with pytest.raises(pretrain.Stopped):
        kit.train(tmp_path, **sheet, time_limit=1e-6)
    kit.assert_same_run(run, kit.train(tmp_path, **sheet))


def test_the_harness_scores_the_export_as_predict_does(run, tmp_path):
    import glue_eval

    model = pretrain.export(run, tmp_path / "model")
    rows = [*TEST, *((text, "loan") for text in UNLABELLED[:9])]
    task = {"task": write_csv(tmp_path / "test.csv", rows)}
    values = {"tasks": [], "extra_tasks": task, "max_epochs": 0, "save": tmp_path / "scores"}
    results = glue_eval.evaluate(glue_eval.load_settings(model=model, **values))
    found = results["extra_tasks"]["task"]["metrics"]["accuracy"]
    assert found == pytest.approx(accuracy(run, rows))


def test_rows_in_memory_give_the_same_run(run, sheet, tmp_path):
    values = sheet | {"labels": LABELLED, "train_data": UNLABELLED[::-1]}
    kit.assert_same_run(run, kit.train(tmp_path / "run", **values))


def test_an_encoder_keeps_mlm_and_the_text_is_sampled_to_its_budget(sheet, encoder, tmp_path):
    run = kit.train(tmp_path / "run", **sheet | {"init": encoder, "unlabelled_tokens": 600})
    assert all(line["loss"].keys() == {"mlm", "labels"} for line in kit.metrics(run, "train"))
    assert 50 <= read(run, "classifier.json")["unlabelled"] <= 600 // 7
    assert accuracy(run) > 0.8


@pytest.mark.slow
def test_tfidf_teaches_where_it_beats_the_encoder(embedder, tmp_path):
    """The class is in a word that the tokenizer does not know, so no encoder can learn it."""
    rng = random.Random(0)
    rows = [
        (" ".join([*rng.sample(kit.WORDS, 6), f"zz{'xy'[number % 2] * 3}"]), "ab"[number % 2])
        for number in range(260)
    ]
    file = write_csv(tmp_path / "t.csv", rows[:200] + [(text, "") for text, _ in rows[200:]])
    run = kit.train(tmp_path / "run", labels=file, init=embedder, seq_length=64, batch_size=2)
    verdict = read(run, "verdict.json")
    assert "tfidf" in read(run, "classifier.json")["teacher"]
    assert verdict["references"]["tfidf"] == 1 and verdict["high"] < 0.9
    assert "scores below TF-IDF" in verdict["answer"]
    assert "last round learnt from TF-IDF" in verdict["notes"][0]


@pytest.mark.slow
def test_text_that_fits_no_class_is_not_self_trained_on(sheet, tmp_path, monkeypatch):
    rng = random.Random(0)
    others = {" ".join(rng.sample(kit.WORDS, 5)) for _ in range(600)}
    seen = rows_read(monkeypatch)
    kit.train(tmp_path / "run", **sheet, train_data=sorted(others))
    trained = seen["final-self-training"]
    assert len(trained & others) < 0.25 * len(others)
    assert len(trained & set(UNLABELLED)) > 0.5 * len(UNLABELLED)


def test_smaller_yaml_takes_the_classifier(run, tmp_path):
    text = write_csv(tmp_path / "text.csv", [[text] for text in UNLABELLED], ["text"])
    values = {"teacher": str(run), "keep_layers": 1, "train_data": text, "train_tokens": 8000}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("pretrain.workflows.students.has_onnx", lambda: False)
        small = kit.train(tmp_path / "small", config="smaller.yaml", eval_rows=8, **values, **QUICK)
    assert read(small, "model/config.json")["num_hidden_layers"] == 1
    assert np.mean(np.array(answers(small)) == answers(run)) > 0.9


@pytest.mark.slow
def test_it_runs_on_a_gpu(sheet, tmp_path, any_gpu):
    assert accuracy(kit.train(tmp_path / "run", **sheet)) > 0.9


@pytest.mark.slow
def test_data_workers_build_the_same_rows(run, sheet, tmp_path):
    kit.assert_same_run(run, kit.train(tmp_path / "run", **sheet, num_workers=1))


def test_its_own_labels_are_never_scored_again(run, sheet, tmp_path, command):
    flags = ["--labels", sheet["labels"], "--init", run, "--save", tmp_path / "again"]
    status, _, error = command(*flags)
    assert status == 2 and "trained or chose this model" in error


@pytest.mark.slow
@pytest.mark.skipif(not find_spec("onnxruntime"), reason="needs the onnx extra")
def test_the_onnx_export_gives_our_answers(run, tmp_path):
    test = write_csv(tmp_path / "test.csv", TEST)
    assert answers(
        pretrain.export(run, tmp_path / "onnx", format="onnx", score_on=test)
    ) == answers(run)


@pytest.mark.slow
def test_two_ranks_train_the_same_model(run, sheet, tmp_path):
    values = sheet | {"save": tmp_path / "two"}
    flags = [f"--{name}={value}" for name, value in values.items()]
    kit.run(kit.torchrun(2, "-m", "pretrain", *flags), tmp_path / "log")
    ours, theirs = kit.tensors(run), kit.tensors(tmp_path / "two")
    for name in ours:
        assert ours[name].allclose(theirs[name], atol=2e-3), name


def test_another_kind_of_task_is_fine_tuned(encoder, tmp_path, command):
    rows = [
        (text, CLASSES.index(label) + number / 500)
        for number, (text, label) in enumerate(tickets(200, 5))
    ]
    file = write_csv(tmp_path / "hours.csv", rows, ["text", "hours"])
    flags = [
        "--labels",
        file,
        "--label-key",
        "hours",
        "--init",
        encoder,
        "--save",
        tmp_path / "run",
    ]
    status, printed, _ = command(*flags, "--lr", "3e-3", "--glue", "{max_epochs: 6}")
    assert status == 0 and "How good is it?" in printed
    from scipy.stats import pearsonr, spearmanr

    lines = (tmp_path / "run/fine-tuning/splits/hours/test.jsonl").read_text("utf-8").splitlines()
    test = [(row["text"], float(row["hours"])) for row in map(json.loads, lines)]
    pair = answers(tmp_path / "run", test), [hours for _, hours in test]
    verdict = read(tmp_path / "run", "verdict.json")
    assert verdict["score"] == pytest.approx(
        (pearsonr(*pair)[0] + spearmanr(*pair)[0]) / 2, abs=1e-3
    )
    assert verdict["low"] < verdict["score"] <= verdict["high"] and "tfidf" in verdict["references"]


def test_changed_labels_are_refused_and_the_run_is_kept(run, sheet, tmp_path, command):
    copy = shutil.copytree(run, tmp_path / "run")
    changed = write_csv(tmp_path / "tickets.csv", [(SHEET[0][0], "loan"), *SHEET[1:]])
    status, _, error = command("--config", copy / "config.yaml", "--labels", changed)
    assert status == 2 and "this is a different run" in error
    assert read(copy, "classifier.json") == read(run, "classifier.json")
    status, _, error = command("extend", copy, "--train-data", changed)
    assert status == 2 and "cannot be extended" in error


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--config classify.yaml --save RUN", "--labels tickets.xlsx"),
        ("--labels absent.csv --save RUN", "no file or folder 'absent.csv'"),
        ("--labels FILE --train-data absent/ --save RUN", "absent"),
        ("--labels FILE --config domain.yaml --save RUN", "does not go with labels"),
        ("--labels FILE --teacher other --save RUN", "teacher does not go with labels"),
        *(
            (f"{name} --labels FILE", "only the training command")
            for name in ("plan", "check", "examples")
        ),
    ],
)
def test_mistakes_are_refused_before_any_work(sheet, tmp_path, command, words, message):
    names = {"FILE": sheet["labels"], "RUN": tmp_path / "run"}
    status, _, error = command(*(names.get(word, word) for word in words.split()))
    assert status == 2 and message in error
    assert not (tmp_path / "run").exists()


def test_domain_yaml_does_not_compare_an_embedder_with_itself(sheet, embedder, tmp_path, command):
    flags = ["--init", embedder, "--train-data", sheet["labels"], "--score-on", sheet["labels"]]
    shape = ["--seq-length", "48", "--save", tmp_path / "run"]
    status, _, error = command("--config", "domain.yaml", *flags, *shape)
    assert status == 2 and "--config classify.yaml" in error


@pytest.mark.parametrize(
    ("text", "model"),
    [
        ("I have not got my card yet, and it is number", "all-MiniLM"),
        ("Ich habe meine Karte noch nicht, was ist mit Nummer", "multilingual"),
        ("我的卡还没有到 the", "multilingual"),
    ],
)
def test_the_starting_model_suits_the_language(tmp_path, monkeypatch, text, model):
    def fetch(name, *_, **__):
        raise pretrain.UserError(name)

    monkeypatch.setattr("data_utils.support.hub.fetch_model", fetch)
    rows = [(f"{number} {text} {number}", "ab"[number % 2]) for number in range(20)]
    with pytest.raises(pretrain.UserError, match=model):
        kit.train(tmp_path / "run", labels=rows)
