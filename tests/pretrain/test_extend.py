"""`extend`, month after month, on three languages that share no word."""

import json
import random
import re
import shutil
import signal
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import kit
import pretrain
from data_utils.store import Store
from glue_eval import harness
from kit import STEP

LANGUAGES = {"january": kit.WORDS[:5], "february": kit.WORDS[5:10], "march": kit.WORDS[10:]}
BUDGET = 30 * STEP


def write_month(path, month, seed=0):
    rng = random.Random(seed)
    sentences = [" ".join(rng.choices(LANGUAGES[month], k=12)) + " ." for _ in range(160)]
    return kit.write_corpus(path, [sentences[first : first + 4] for first in range(0, 160, 4)])


@pytest.fixture(scope="module")
def months(tmp_path_factory):
    folder = tmp_path_factory.mktemp("months")
    return {month: write_month(folder / f"{month}.txt", month) for month in LANGUAGES}


@pytest.fixture(scope="module")
def first(tiny, months):
    return tiny | {"train_data": months["january"], "lr": 1e-2, "train_tokens": BUDGET}


@pytest.fixture(scope="module")
def january(first, tmp_path_factory):
    return kit.train(tmp_path_factory.mktemp("january") / "run", **first)


@pytest.fixture
def run(january, tmp_path):
    return shutil.copytree(january, tmp_path / "run")


def losses(run, name):
    lines = [line for line in kit.metrics(run, "valid") if line["set"] == name]
    lines.sort(key=lambda line: line["step"])
    return {line["step"]: line["loss"]["mlm"] for line in lines}


def stages(run):
    return json.loads((run / "run.json").read_bytes())["stages"]


def row_of(out, name):
    return re.search(rf"^{name} +mlm loss +(.*)$", out, re.MULTILINE)[1].split()


def test_without_replay_the_verdict_says_what_was_forgotten(run, months, command):
    words = ["--train-data", months["february"], "--train-tokens", BUDGET, "--replay", 0]
    status, out, err = command("extend", run, *words)
    assert status == 0, err
    start, learnt, now = losses(run, "january.txt").values()
    kept = (start - now) / (start - learnt)
    answer = " ".join(out.split())
    assert kept < 0.2 and answer.startswith("Did it help? In part")
    assert "forgot much of what it had gained on 'january.txt'" in answer
    assert row_of(out, "january.txt") == [
        *(f"{loss:.3f}" for loss in (start, learnt, now)),
        *(f"{now - earlier:+.3f}" for earlier in (learnt, start)),
        f"{kept:.0%}",
    ]
    assert "gain over the start on held-out text" in (run / "report.html").read_text("utf-8")
    assert "gain kept" in (run / "model/README.md").read_text("utf-8")


def test_a_late_set_has_the_scores_that_it_would_have_had_from_the_start(run, months, tmp_path):
    pretrain.extend(run, train_data=months["february"], train_tokens=4 * STEP)
    fresh = tmp_path / "fresh"
    config = shutil.copy(run / "config.yaml", tmp_path / "again.yaml")
    pretrain.train(pretrain.load_settings(config, save=str(fresh)))
    assert losses(run, "february") == losses(fresh, "february")
    assert list(losses(run, "february")) == [0, 30, 34]
    ours, theirs = kit.tensors(run), kit.tensors(fresh)
    assert all(ours[name].equal(theirs[name]) for name in theirs)


def test_earlier_months_are_replayed_though_their_file_is_overwritten_or_gone(
    first, tmp_path, command
):
    latest = tmp_path / "latest.txt"
    run = kit.train(tmp_path / "run", **first | {"train_data": write_month(latest, "january")})
    write_month(latest, "february")
    words = ["extend", run, "--train-tokens", BUDGET, "--train-data"]
    assert command(*words, latest, "--name", "february")[0] == 0
    latest.unlink()
    march = write_month(tmp_path / "march.txt", "march")
    status, out, err = command(*words, march)
    assert status == 0, err
    assert "kept what it had gained on 'latest.txt'" in " ".join(out.split())
    new, *earlier = stages(run)[-1]["rows"].values()
    assert len(earlier) == 2 and sum(earlier) / (new + sum(earlier)) == pytest.approx(0.3, abs=0.02)

    # The same command adds nothing, and neither does the same text under another name.
    weights = (run / "model/model.safetensors").read_bytes()
    assert command(*words, march)[1] == out
    assert command(*words, write_month(tmp_path / "copy.txt", "february"))[0] == 0
    assert len(stages(run)) == 3 and (run / "model/model.safetensors").read_bytes() == weights

    saved = kit.checkpoints(run)
    assert [(one / "optimizer.safetensors").exists() for one in saved] == [False, True, True]
    model = pretrain.export(run, tmp_path / "first", stage="stage-1")
    assert json.loads((model / "pretraining.json").read_bytes())["step"] == 30
    status, _, err = command("--load", saved[0], "--save", tmp_path / "branch")
    assert status == 2 and "--init" in err


def test_a_stage_watches_its_own_set_and_stays_ended_once_patience_ends_it(run, months):
    own = {"train_tokens": 12 * STEP, "eval_tokens": 2 * STEP, "patience": 2}
    pretrain.extend(run, train_data=months["february"], replay=0, **own)
    january = list(losses(run, "january.txt").values())[1:]
    assert min(january[1:]) > january[0] and max(losses(run, "february")) == 42

    # At this rate the model only gets worse.
    pretrain.extend(run, train_data=months["march"], lr=3, **own | {"train_tokens": 200 * STEP})
    ended = max(losses(run, "march"))
    assert ended < 242
    pretrain.extend(run, train_data=months["january"], name="again", train_tokens=STEP, lr=1e-3)
    assert [sum(stage["steps"].values()) for stage in stages(run)] == [30, 12, ended - 42, 1]


def test_the_new_text_is_held_out_even_if_the_run_had_a_validation_file(first, months, tmp_path):
    other = write_month(tmp_path / "other.txt", "january", seed=1)
    values = first | {"split": None, "valid_data": other, "train_tokens": STEP}
    run = kit.train(tmp_path / "run", **values)
    pretrain.extend(run, train_data=months["february"], passes=1)
    named = write_month(tmp_path / "named.txt", "march", seed=1)
    pretrain.extend(run, train_data=months["march"], valid_data=named, train_tokens=STEP)
    sets = {line["set"] for line in kit.metrics(run, "valid")}
    assert sets == {"valid", "february", "march"}
    tokens = len(Path(months["february"]).read_text("utf-8").split())
    assert stages(run)[1]["rows"]["february"] * 48 == pytest.approx(tokens, rel=0.4)


def test_mistakes_are_named_and_change_nothing(run, months, tmp_path, command):
    before = (run / "run.json").read_bytes()
    new = ["--train-data", months["march"]]
    for words, named in (
        ([run], "--train-data"),
        ([tmp_path, *new], "not a run"),
        ([run, "--train-data", "absent.txt"], "absent.txt"),
        ([run, *new, "--name", "stage-1"], "--name"),
        ([run, *new, "--passes", 1, "--train-tokens", 5], "budget"),
        ([run, *new, "--replay", 1], "replay"),
        ([run, *new, "--seed", 1], "--seed"),
    ):
        status, _, err = command("extend", *words)
        assert status == 2 and named in err
    assert (run / "run.json").read_bytes() == before


@pytest.mark.slow
def test_a_kill_loses_nothing(run, january, months, tmp_path, command):
    words = ["--train-data", months["february"], "--train-tokens", 2 * BUDGET, "--save-iters", 10]
    with kit.Process([*kit.PRETRAIN, "extend", run, *words], tmp_path / "log") as process:
        process.wait_until((run / "checkpoints/step-00000040").exists)
        process.child.send_signal(signal.SIGKILL)
        assert process.wait() == -signal.SIGKILL
    unbroken = shutil.copytree(january, tmp_path / "unbroken")
    assert command("extend", run, *words)[0] == command("extend", unbroken, *words)[0] == 0
    kit.assert_same_run(run, unbroken)


def share_of_trained_weights(run):
    return json.loads((run / "model/pretraining.json").read_bytes())["blend"]


def test_a_blend_keeps_most_of_the_gain_and_is_what_is_scored_and_exported(
    january, first, months, tmp_path
):
    values = {key: first[key] for key in ("batch_size", "seq_length", "eval_rows", "split", "lr")}
    values |= {"init": str(january / "model"), "train_data": months["february"]}
    values |= {"train_tokens": BUDGET, "valid_data": {"old": months["january"]}, "save_iters": 20}
    plain = kit.train(tmp_path / "plain", **values)
    blended = kit.train(tmp_path / "blended", **values, blend_cost=0.3)
    (start, whole), (_, part) = (losses(run, "february.txt").values() for run in (plain, blended))
    assert 0.7 <= (start - part) / (start - whole) < 1
    assert losses(blended, "old")[30] < losses(plain, "old")[30]

    share = share_of_trained_weights(blended)
    before, after, ours = (
        load_file(run / "model/model.safetensors") for run in (january, plain, blended)
    )
    for name, weight in ours.items():
        torch.testing.assert_close(weight, (1 - share) * before[name] + share * after[name])

    # The checkpoint keeps the trained weights, and the same command adds nothing to the log.
    trained, saved = kit.tensors(plain), kit.tensors(blended)
    assert all(saved[name].equal(trained[name]) for name in trained)
    log = kit.metrics(blended)
    assert [line.get("blend") for line in log[-4:]] == [None, None, share, share]
    pretrain.train(pretrain.load_settings(blended / "config.yaml"))
    assert kit.metrics(blended) == log
    exported = load_file(pretrain.export(blended, tmp_path / "again") / "model.safetensors")
    assert all(exported[name].equal(ours[name]) for name in ours)


@pytest.mark.parametrize("winner", [0, 1], ids=["the blend", "the trained weights"])
def test_the_dev_set_of_a_task_chooses_between_the_blend_and_the_trained_weights(
    january, first, months, tmp_path, monkeypatch, winner
):
    rng = random.Random(0)
    rows = {" ".join(rng.choices(LANGUAGES[month], k=6)): month for month in 60 * list(LANGUAGES)}
    task = tmp_path / "months.csv"
    task.write_text("text,label\n" + "".join(f"{a},{b}\n" for a, b in rows.items()), "utf-8")
    scored = []

    def dev_score(settings, **options):
        """The real trials, with a bonus that decides the winner."""
        score = real_dev_score(settings, **options)
        scored.append(load_file(Path(settings.model, "model.safetensors")))
        return score + 2 * (len(scored) - 1 == winner)

    real_dev_score = harness.dev_score
    monkeypatch.setattr(harness, "dev_score", dev_score)
    values = {key: first[key] for key in ("batch_size", "seq_length", "eval_rows", "split", "lr")}
    values |= {"init": str(january / "model"), "train_data": months["february"], "blend_cost": 0.3}
    values |= {"score_on": str(task), "glue": {"lr": 1e-3, "max_epochs": 1, "seeds": [1]}}
    run = kit.train(tmp_path / "run", **values, train_tokens=BUDGET)

    exported = load_file(run / "model/model.safetensors")
    assert [all(exported[name].equal(each[name]) for name in each) for each in scored] == [
        winner == 0,
        winner == 1,
    ]
    assert kit.metrics(run)[-1].get("blend") == share_of_trained_weights(run)
    # Two candidates and the starting model. The winner's trial is repeated only for its weights.
    trials = [json.loads(file.read_bytes()) for file in run.glob("glue/runs/*/result.json")]
    repeats = [trial["inputs"]["is_retry"] or trial["inputs"]["keeps_weights"] for trial in trials]
    assert sum(not is_repeat for is_repeat in repeats) == 3
    pretrain.train(pretrain.load_settings(run / "config.yaml"))
    assert len(scored) == 2


def test_the_stage_on_the_tasks_text_shares_one_blend_with_the_stage_before(
    january, first, months, tmp_path
):
    values = {key: first[key] for key in ("batch_size", "seq_length", "eval_rows", "split", "lr")}
    values |= {"init": str(january / "model"), "train_data": months["february"]}
    values |= {"train_tokens": BUDGET, "task_data": months["march"], "task_passes": 1}
    plain = kit.train(tmp_path / "plain", **values)
    blended = kit.train(tmp_path / "blended", **values, blend_cost=0.5)
    share = share_of_trained_weights(blended)
    before, after, ours = (
        load_file(run / "model/model.safetensors") for run in (january, plain, blended)
    )
    for name, weight in ours.items():
        torch.testing.assert_close(weight, (1 - share) * before[name] + share * after[name])


def test_of_a_folder_that_has_grown_only_the_new_documents_are_new(first, tmp_path, command):
    folder = tmp_path / "docs"
    folder.mkdir()
    write_month(folder / "a.txt", "january")
    run = kit.train(tmp_path / "run", **first | {"train_data": str(folder)})
    write_month(folder / "b.txt", "march")
    status, out, err = command("extend", run, "--train-data", folder, "--train-tokens", BUDGET)
    assert status == 0 and "got better on the held-out text 'docs-2'" in " ".join(out.split()), err
    store = Store(json.loads((run / "run.json").read_bytes())["data"]["train"]["docs-2"]["store"])
    assert set(map(store.tokenizer.piece, store.tokens.tolist())) == {*LANGUAGES["march"], "."}
    assert store.manifest.documents == 40
    assert command("extend", run, "--train-data", folder, "--train-tokens", BUDGET)[1] == out


def test_a_run_is_extended_after_its_task_has_grown_and_the_cache_is_cleared(
    first, months, tmp_path, command
):
    """The passages that were left out of January's text depended on the task's old dev rows."""
    sentences = Path(months["january"]).read_text("utf-8").split("\n")
    rows = [f"{text},{'ant' in text[:20]}\n" for text in dict.fromkeys(filter(None, sentences))]
    task, cache = tmp_path / "task.csv", tmp_path / "cache"
    task.write_text("text,label\n" + "".join(rows[:60]), "utf-8")
    glue = {"lr": 1e-3, "max_epochs": 1, "seeds": [1]}
    values = first | {"train_tokens": 2 * STEP, "cache_dir": str(cache), "glue": glue}
    run = kit.train(tmp_path / "run", **values, score_on=str(task))
    before = json.loads((run / "run.json").read_bytes())["data"]["train"]["january.txt"]
    trained_on = Store(before["store"]).tokens.tolist()
    assert before["whole_key"]

    task.write_text("text,label\n" + "".join(rows), "utf-8")
    shutil.rmtree(cache)
    new = ["--train-data", months["february"], "--train-tokens", 2 * STEP]
    status, _, err = command("extend", run, *new)
    assert status == 0, err
    after = json.loads((run / "run.json").read_bytes())["data"]["train"]["january.txt"]
    assert Store(after["store"]).tokens.tolist() == trained_on


@pytest.mark.parametrize("fate", ["deleted", "overwritten"])
def test_without_replay_an_extension_needs_neither_the_old_text_nor_its_store(
    first, tmp_path, command, fate
):
    old, cache = tmp_path / "latest.txt", tmp_path / "cache"
    values = {"train_data": write_month(old, "january"), "cache_dir": str(cache)}
    run = kit.train(tmp_path / "run", **first | values | {"train_tokens": 2 * STEP})
    shutil.rmtree(cache)
    old.unlink()
    new = write_month(old if fate == "overwritten" else tmp_path / "new.txt", "february")
    words = ["extend", run, "--train-data", new, "--name", "february", "--train-tokens", 2 * STEP]

    status, _, err = command(*words)
    assert status == 2 and "--replay 0" in err and len(stages(run)) == 1
    for _ in range(2):
        status, _, err = command(*words, "--replay", 0)
        assert status == 0, err
    assert list(losses(run, "february")) == [0, 2, 4]


def test_after_an_extension_each_export_is_described_by_its_own_scores(
    january, first, months, tmp_path
):
    values = {key: first[key] for key in ("batch_size", "seq_length", "eval_rows", "split", "lr")}
    values |= {"init": str(january / "model"), "train_data": months["february"]}
    run = kit.train(tmp_path / "run", **values, train_tokens=BUDGET, blend_cost=0.3)
    share = share_of_trained_weights(run)
    trained, blended = (line["loss"]["mlm"] for line in kit.metrics(run, "valid")[-2:])
    pretrain.extend(run, train_data=months["march"], train_tokens=2 * STEP)

    # The new text is compared with what was exported before, like the old text.
    at_the_join = {line["set"]: line for line in kit.metrics(run, "valid") if line["step"] == 30}
    assert {name: line["blend"] for name, line in at_the_join.items()} == {
        "february.txt": share,
        "march": share,
    }
    card = (pretrain.export(run, tmp_path / "old", stage="stage-1") / "README.md").read_text(
        "utf-8"
    )
    assert f"{trained:.3f}" in card and f"{blended:.3f}" not in card
