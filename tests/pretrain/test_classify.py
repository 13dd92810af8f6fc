"""Runs with `--labels`, on toy tickets whose class shows in two words of their topic."""

import csv
import itertools
import json
import random
import shutil
import signal
from importlib.util import find_spec

import numpy as np
import pytest

import kit
import pretrain
from forked import Forked

CLASSES = ["bill", "card", "loan"]
TOPICS = {name: [f"{name}{letter}" for letter in "abcdef"] for name in [*CLASSES, "fees"]}
QUICK = {"seq_length": 48, "batch_size": 8}


def tickets(count, seed, classes=CLASSES):
    rng = random.Random(seed)
    rows = []
    for number in range(count):
        label = classes[number % len(classes)]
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


def version(run, number=-1):
    return read(run, "classifier.json")["versions"][number]


def stored_rows(run, name):
    return list(map(json.loads, (run / "rows" / f"{name}.jsonl").read_bytes().splitlines()))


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
    words = [*TOPICS, *kit.WORDS, *(word for topic in TOPICS.values() for word in topic)]
    kit.save_tokenizer("wordpiece", [words], folder)
    sizes = {"hidden_size": 32, "num_attention_heads": 2, "intermediate_size": 32}
    config = transformers.BertConfig(
        vocab_size=72, num_hidden_layers=2, max_position_embeddings=64, pad_token_id=1, **sizes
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
    monkeypatch.setattr("pretrain.workflows.classifier_plan.TOKEN_DROPOUT", 0.0)
    return seen


def assert_wilson_interval_with_room_above(verdict, labels):
    """The final model trained on more labels than the scored one, so it may make fewer errors."""
    from scipy.stats import binomtest

    rows = verdict["rows"]
    low, high = binomtest(round(rows * verdict["score"]), rows).proportion_ci(method="wilson")
    assert verdict["low"] == pytest.approx(low, abs=1e-4)
    assert 1 - verdict["high"] == pytest.approx((1 - high) * (1 - rows / labels) ** 2, abs=1e-4)


def test_one_sheet_gives_a_classifier_and_says_which_model_was_scored(run):
    verdict = read(run, "verdict.json")
    assert accuracy(run) > 0.9
    assert [stage["name"] for stage in read(run, "run.json")["stages"]] == [
        *("tickets-labels", "tickets-self-training", "tickets-all-labels", "tickets")
    ]
    assert (verdict["measured_on"], verdict["rows"]) == ("tickets-self-training", 6)
    assert {"frozen", "tfidf"} <= verdict["references"].keys()
    assert_wilson_interval_with_room_above(verdict, labels=30)
    card = (run / "model" / "README.md").read_text(encoding="utf-8")
    assert "no score of its own" in card and "SentenceTransformer(" in card


def test_sentence_transformers_gives_our_answers(run):
    from scipy.special import softmax
    from sentence_transformers import SentenceTransformer

    texts = [text for text, _ in TEST] + [" ".join(text for text, _ in TEST)]
    logits = SentenceTransformer(str(run / "model"), device="cpu").encode(texts)
    task, ours = read(run, "model/task.json"), pretrain.load_predictor(run)(texts)
    assert [task["labels"][best] for best in logits.argmax(1)] == [a["prediction"] for a in ours]
    logits = np.pad(logits, [(0, 0), (0, 1)], constant_values=task["fitted"]["unknown_logit"])
    confidence = softmax(logits / task["fitted"]["temperature"], axis=1)[:, :-1].max(1)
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
    assert not held_out & (seen["task-labels"] | seen["task-self-training"])
    assert held_out | labelled <= seen["task-all-labels"] & seen["task"]
    assert len(seen["task"] & set(UNLABELLED)) > 0.7 * len(UNLABELLED)
    verdict = read(run, "verdict.json")
    assert (verdict["measured_on"], verdict["rows"]) == ("model", len(TEST))
    assert verdict["score"] == pytest.approx(accuracy(run))


@pytest.mark.parametrize(
    "stage", [pytest.param("tickets-labels", marks=pytest.mark.slow), "tickets"]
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


@pytest.mark.slow
def test_rows_in_memory_give_the_same_run(run, sheet, tmp_path):
    values = sheet | {"labels": LABELLED, "train_data": UNLABELLED[::-1]}
    ours, theirs = kit.tensors(run), kit.tensors(kit.train(tmp_path / "run", **values))
    assert all(ours[name].equal(theirs[name]) for name in ours)


def test_an_encoder_keeps_mlm_and_the_text_is_sampled_to_its_budget(sheet, encoder, tmp_path):
    run = kit.train(tmp_path / "run", **sheet | {"init": encoder, "unlabelled_tokens": 600})
    assert all(line["loss"].keys() == {"mlm", "labels"} for line in kit.metrics(run, "train"))
    assert 50 <= version(run)["unlabelled"] <= 600 // 7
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
    assert version(run)["uses_tfidf"]
    assert verdict["references"]["tfidf"] == 1 and verdict["high"] < 0.9
    assert_wilson_interval_with_room_above(verdict, labels=200)
    assert "scores below TF-IDF" in verdict["answer"]
    assert "learnt from TF-IDF" in " ".join(verdict["details"])


@pytest.mark.slow
def test_a_teachers_vectors_change_the_pseudo_labels(run, sheet, encoder, tmp_path):
    with pytest.raises(pretrain.UserError, match="absent"):
        kit.train(tmp_path / "run", **sheet, teacher=str(tmp_path / "absent"))
    taught = kit.train(tmp_path / "run", **sheet, teacher=encoder)
    assert accuracy(taught) > 0.8

    def weights(run, stage):
        folder = pretrain.export(run, tmp_path / f"{stage}-{run == taught}", stage=stage)
        return (folder / "model.safetensors").read_bytes()

    assert weights(taught, "tickets-labels") == weights(run, "tickets-labels")
    assert weights(taught, "tickets") != weights(run, "tickets")


@pytest.mark.slow
def test_the_model_stays_unsure_of_unlabelled_text_that_fits_no_class(sheet, tmp_path):
    rng = random.Random(0)
    others = sorted({" ".join(rng.sample(kit.WORDS, 5)) for _ in range(600)})
    run = kit.train(tmp_path / "run", **sheet, train_data=others, lr=4e-3)
    predict = pretrain.load_predictor(run)
    strange, familiar = (
        [answer["confidence"] for answer in predict(texts)]
        for texts in (others, [text for text, _ in TEST])
    )
    assert accuracy(run) > 0.9
    assert np.quantile(strange, 0.9) < np.quantile(familiar, 0.2)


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


def test_changed_labels_are_refused_and_the_run_is_kept(run, sheet, tmp_path, command):
    copy = shutil.copytree(run, tmp_path / "run")
    changed = write_csv(tmp_path / "tickets.csv", [(SHEET[0][0], "loan"), *SHEET[1:]])
    status, _, error = command("--config", copy / "config.yaml", "--labels", changed)
    assert status == 2 and "this is a different run" in error
    assert read(copy, "classifier.json") == read(run, "classifier.json")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--config classify.yaml --save RUN", "--labels tickets.xlsx"),
        ("--labels absent.csv --save RUN", "no file or folder 'absent.csv'"),
        ("--labels FILE --train-data absent/ --save RUN", "absent"),
        ("--labels FILE --config domain.yaml --save RUN", "does not go with labels"),
        ("--labels FILE --patience 2 --save RUN", "patience does not go with labels"),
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


@pytest.fixture
def january(run, tmp_path):
    return shutil.copytree(run, tmp_path / "run")


def model_files(run):
    return {file.name: file.read_bytes() for file in (run / "model").iterdir() if file.is_file()}


FEBRUARY = tickets(30, 6, ["fees", "card"])
FEBRUARY_SHEET = [*FEBRUARY, *((text, "") for text, _ in tickets(60, 7, ["fees"]))]


def test_extend_adds_a_class_and_corrects_a_label(run, january, tmp_path, command, monkeypatch):
    first = [row for row in stored_rows(january, "tickets") if row["label"]]
    corrected = (first[0]["text"].upper(), "LOAN")
    file = write_csv(tmp_path / "February.csv", [*FEBRUARY_SHEET, corrected])
    seen = rows_read(monkeypatch)
    status, _, error = command("extend", january, "--labels", file)
    assert status == 0, error

    rows = [row for row in stored_rows(january, "February") if row["label"]]
    assert len(rows) == 60 and corrected[0] in [
        row["text"] for row in rows if row["label"] == "loan"
    ]
    held_out = {row["text"].lower(): row["label"] for row in rows if row["role"] == "held_out"}
    assert {row["text"] for row in first if row["role"] == "held_out"} < held_out.keys()
    assert not held_out.keys() & (seen["February-labels"] | seen["February-self-training"])
    assert {row["text"].lower() for row in rows} <= seen["February"]
    assert accuracy(january, tickets(60, 8, [*CLASSES, "fees"])) > 0.9

    # The comparison is between the two models that never trained on the held-out rows.
    rows = list(held_out.items())
    old, new = (
        np.array(answers(pretrain.export(january, tmp_path / stage, stage=stage), rows))
        == list(held_out.values())
        for stage in ("tickets-self-training", "February-self-training")
    )
    promotion = version(january)["promotion"]
    assert promotion["promoted"] and promotion["new_classes"] == ["fees"]
    assert (promotion["new_labels"], promotion["corrected_labels"]) == (30, 1)
    assert promotion["previous"] == pytest.approx(old.mean())
    assert (promotion["broken"], promotion["fixed"]) == ((old > new).sum(), (new > old).sum())
    kept = pretrain.export(january, tmp_path / "kept", stage="tickets")
    for name in ("model.safetensors", "task.json"):
        assert (kept / name).read_bytes() == (run / "model" / name).read_bytes()

    before = model_files(january)
    assert command("extend", january, "--labels", file)[0] == 0
    assert model_files(january) == before and version(january)["name"] == "February"


@pytest.mark.parametrize(
    "wrong",
    [
        [(text, CLASSES[CLASSES.index(label) - 1]) for text, label in tickets(30, 9)],
        pytest.param(
            [(text, random.Random(text).choice(CLASSES)) for text, _ in tickets(60, 9)],
            marks=pytest.mark.slow,
        ),
    ],
    ids=["shifted", "random"],
)
def test_corrupted_labels_are_not_promoted_or_kept(run, january, tmp_path, wrong):
    pretrain.extend(january, labels=wrong, name="bad")
    assert not version(january)["promotion"]["promoted"]
    assert model_files(january) == model_files(run)
    exported = pretrain.export(january, tmp_path / "exported")
    assert (exported / "model.safetensors").read_bytes() == model_files(run)["model.safetensors"]

    pretrain.extend(january, labels=FEBRUARY_SHEET, name="good")
    assert version(january)["promotion"]["previous_name"] == "tickets"
    assert version(january)["promotion"]["promoted"] and version(january)["labels"] == 60


@pytest.mark.slow
def test_an_interrupted_extension_resumes_to_the_same_weights(run, january, tmp_path, monkeypatch):
    from pretrain.training.step import Engine

    whole = shutil.copytree(run, tmp_path / "whole")
    pretrain.extend(whole, labels=FEBRUARY_SHEET)
    update, steps = Engine.update, itertools.count(1)

    def interrupted(*arguments):
        if next(steps) in (3, 25):
            signal.raise_signal(signal.SIGINT)
        return update(*arguments)

    monkeypatch.setattr(Engine, "update", interrupted)
    for _ in range(2):
        with pytest.raises(pretrain.Stopped):
            pretrain.extend(january, labels=FEBRUARY_SHEET)
        assert model_files(january) == model_files(run)
    with pytest.raises(pretrain.UserError, match="unfinished"):
        pretrain.extend(january, labels=FEBRUARY)
    pretrain.extend(january)
    assert model_files(january) == model_files(whole)


KILL_AT_A_RENAME = """
import itertools, os, signal, sys
from pretrain.cli import main

renames = itertools.count()

def kill(event, arguments):
    if event == "os.rename" and "model" in str(arguments[1]).split(os.sep):
        if next(renames) == int(sys.argv[1]):
            os.kill(os.getpid(), signal.SIGKILL)

sys.addaudithook(kill)
sys.exit(main(sys.argv[2:]))
"""


@pytest.mark.slow
def test_a_kill_during_promotion_leaves_a_whole_model(run, january, tmp_path):
    (tmp_path / "kill.py").write_text(KILL_AT_A_RENAME, encoding="utf-8")
    (january / "model" / "notes.txt").write_text("mine", encoding="utf-8")
    old = model_files(january)
    words = ["extend", january, "--labels", write_csv(tmp_path / "february.csv", FEBRUARY_SHEET)]
    states = []
    for rename in itertools.count(0, 7):
        arguments = list(map(str, [tmp_path / "kill.py", rename, *words]))
        with Forked(arguments, tmp_path / "log") as job:
            [status] = job.wait()
        states.append(model_files(january))
        if status != -signal.SIGKILL:
            break
    assert status == 0 and len(states) > 3 and states[-1]["notes.txt"] == b"mine"
    assert states[-1]["task.json"] != old["task.json"]
    for state in states:
        whole = old if state["task.json"] == old["task.json"] else states[-1]
        assert all(
            state[name] == whole[name] for name in whole.keys() - {"README.md", ".written.json"}
        )


def test_a_test_file_may_have_a_class_with_no_label(sheet, tmp_path):
    write_csv(tmp_path / "task" / "train.csv", LABELLED[:6])
    write_csv(tmp_path / "task" / "test.csv", rows := [*TEST, *FEBRUARY])
    run = kit.train(tmp_path / "run", **sheet | {"labels": str(tmp_path / "task")})
    assert read(run, "model/task.json")["labels"] == CLASSES
    assert read(run, "verdict.json")["score"] == pytest.approx(accuracy(run, rows))


@pytest.mark.slow
def test_the_old_file_does_not_undo_a_correction(sheet, tmp_path):
    text, label = LABELLED[0]
    wrong = [(text, "loan"), *LABELLED[1:], (UNLABELLED[0], "")]
    file = write_csv(tmp_path / "t.csv", wrong)
    run = kit.train(tmp_path / "run", **sheet | {"labels": file})
    # One unlabelled row is too few to move the thresholds.
    assert len(set(read(run, "model/task.json")["fitted"]["acceptance"]["thresholds"])) > 1
    pretrain.extend(run, labels=[(text, label)], name="corrected")
    pretrain.extend(run, labels=write_csv(tmp_path / "t.csv", wrong + FEBRUARY), name="grown")
    assert [row["label"] for row in stored_rows(run, "grown") if row["text"] == text] == [label]
    assert version(run)["promotion"]["corrected_labels"] == 0


@pytest.mark.slow
def test_other_labels_may_follow_a_command_that_failed_before_training(
    sheet, tmp_path, monkeypatch
):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("pretrain.training.step.Engine.__init__", lambda *_: 1 / 0)
        kit.train(tmp_path / "run", **sheet)
    run = kit.train(tmp_path / "run", **sheet | {"labels": LABELLED})
    assert [each["name"] for each in read(run, "classifier.json")["versions"]] == ["labels"]
