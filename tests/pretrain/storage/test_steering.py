"""Branches, patience, blends, and watching a run from Python."""

import json
import shlex
import shutil
import threading
from collections import Counter
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import kit
import pretrain
from kit import STEP
from pretrain import UserError
from pretrain.storage import checkpoint
from pretrain.text.documents import Corpus
from pretrain.training import saving

STAGES = [{"tasks": {"cap": 4 * STEP}}, {"tasks": {"cap": 4 * STEP, "tf": 8 * STEP}}]
FORK = 7


@pytest.fixture(scope="module")
def values(tiny, tmp_path_factory):
    other = kit.write_corpus(
        tmp_path_factory.mktemp("other") / "other.txt", kit.telltale_documents(70, seed=5)
    )
    logging = {"log_interval": 1, "save_iters": FORK, "keep_checkpoints": 9, "eval_rows": 2}
    return tiny | logging | {"stages": STAGES, "train_data": {tiny["train_data"]: 2, other: 1}}


@pytest.fixture(scope="module")
def parent(values, tmp_path_factory):
    return kit.train(tmp_path_factory.mktemp("runs") / "parent", **values)


def at(run, step=FORK):
    return str(run / f"checkpoints/step-{step:08d}")


def snapshot(run):
    return {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}


def record(run):
    return json.loads((run / "run.json").read_text())


def weights(folder):
    return load_file(Path(folder) / "model.safetensors")


def test_a_branch_with_nothing_changed_is_its_parent_under_a_new_id(parent, tmp_path, command):
    before = snapshot(parent)
    status, _, err = command("--load", at(parent), "--save", tmp_path)
    assert status == 0 and "nothing is changed" in err
    kit.assert_same_run(tmp_path, parent)
    assert record(tmp_path)["parent"]["id"] == record(parent)["id"] != record(tmp_path)["id"]
    assert snapshot(parent) == before


def test_a_lower_rate_meets_the_same_next_batch_and_the_refusal_gives_its_command(
    values, parent, tmp_path, command
):
    run = shutil.copytree(
        parent, tmp_path / "run", ignore=shutil.ignore_patterns("model", "step-0000001*")
    )
    status, _, err = command(
        "--config", kit.write_config(tmp_path / "a.yaml", **values), "--save", run, "--lr", 5e-4
    )
    assert status == 2
    status, _, err = command(*shlex.split(err.splitlines()[-1])[3:])
    assert status == 0 and "lr in stage 1 was 0.001, now 0.0005" in err
    ours, theirs = kit.metrics(tmp_path / "run-2", "train"), kit.metrics(parent, "train")
    assert ours[:FORK] == theirs[:FORK] and ours[FORK] == theirs[FORK] | {
        "lr": theirs[FORK]["lr"] / 2
    }
    assert ours[FORK + 1]["loss"] != theirs[FORK + 1]["loss"]


@pytest.mark.parametrize(
    "forks",
    [
        [{"batch_size": 5}],
        [{"train_tokens": 32 * STEP}],
        [{"train_tokens": 10 * STEP, "batch_size": 3}],
        [{"batch_size": 3}, {"batch_size": 6, "train_tokens": 24 * STEP}],
    ],
    ids=["batch", "longer", "shorter", "twice"],
)
def test_a_branch_repeats_no_row_skips_none_and_meets_its_budgets(
    values, tmp_path, monkeypatch, forks
):
    def visit(corpus, position, *rest):
        if corpus.start == 0:  # a training part
            visits.append((corpus.store.key, position))
        return original(corpus, position, *rest)

    visits, original = [], Corpus.visit
    monkeypatch.setattr(Corpus, "visit", visit)
    run, step, rows = kit.train(tmp_path / "0", **values), FORK, FORK * 8
    for number, changes in enumerate(forks, 1):
        del visits[rows:]
        run = kit.train(tmp_path / str(number), **values | changes, load=at(run, step))
        step, rows = step + FORK, rows + FORK * changes.get("batch_size", 8)
    for key, count in Counter(key for key, _ in visits).items():
        assert [position for one, position in visits if one == key] == list(range(count))

    total, size = changes.get("train_tokens", 16 * STEP), changes.get("batch_size", 8) * 48
    lines, trained, before = kit.metrics(run, "train"), Counter(), 0
    for line in lines:
        trained[max(line["loss"].keys() - {"mlm"})] += line["tokens"] - before
        before = line["tokens"]
    assert before == len(visits) * 48 == pytest.approx(total, abs=size)
    assert [trained["cap"], trained["tf"]] == pytest.approx([total / 2] * 2, abs=size)
    assert kit.metrics(run)[-1]["ends_stage"]

    shutil.rmtree((again := shutil.copytree(run, tmp_path / "again")) / "model")
    shutil.rmtree(kit.checkpoints(again)[-1])
    pretrain.train(pretrain.load_settings(again / "config.yaml"))
    kit.assert_same_run(again, run)


def test_a_finished_run_cools_down_over_a_longer_budget(parent, tmp_path):
    changes = {"train_tokens": 20 * STEP, "lr_decay_style": "wsd", "cooldown": 0.2}
    rates = [
        line["lr"]
        for line in kit.metrics(kit.train(tmp_path, load=str(parent), **changes), "train")[16:]
    ]
    assert rates == pytest.approx([1e-3 * (1 - (n / 4) ** 0.5) for n in range(4)], abs=1e-9)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"hidden_size": 64}, "hidden_size was 32, now 64"),
        ({"seed": 1}, "seed was"),
        ({"optimizer": "lamb"}, "optimizer was"),
        ({"seq_length": 64}, "seq_length in stage 1"),
        ({"train_tokens": 3 * STEP}, "more than this budget"),
    ],
)
def test_a_change_that_cannot_be_meant_is_refused(parent, tmp_path, change, named):
    with pytest.raises(UserError, match=named):
        kit.train(tmp_path, load=at(parent), **change)
    assert not (tmp_path / "run.json").exists()


@pytest.mark.slow
def test_two_ranks_branch_and_run_out_of_patience_together(values, overfitting, tmp_path):
    def launch(*flags):
        kit.run([*kit.torchrun(2), "-m", "pretrain", *flags], tmp_path / "log")

    launch(
        "--config",
        kit.write_config(tmp_path / "a.yaml", **values),
        "--save",
        two := tmp_path / "two",
    )
    launch("--load", at(two), "--save", tmp_path / "same")
    kit.assert_same_run(tmp_path / "same", two)
    launch("--load", at(two), "--save", tmp_path / "other", "--batch-size", 6)
    assert kit.metrics(tmp_path / "other")[-1]["tokens"] == 16 * STEP
    launch(
        "--config",
        kit.write_config(tmp_path / "b.yaml", **overfitting),
        "--save",
        tmp_path / "early",
    )
    assert checkpoint.find(tmp_path / "early").progress.ended_early


@pytest.fixture
def overfitting(tiny, tmp_path):
    few = kit.write_corpus(tmp_path / "few.txt", kit.telltale_documents(2, (5, 5)))
    held_out = {
        name: kit.write_corpus(tmp_path / f"{name}.txt", kit.telltale_documents(9, seed=seed))
        for seed, name in enumerate(["valid_data", "test_data"], 1)
    }
    schedule = {
        "train_tokens": 300 * STEP,
        "eval_tokens": 3 * STEP,
        "patience": 3,
        "lr": 3e-3,
        "keep_checkpoints": 1,
    }
    return tiny | held_out | schedule | {"train_data": few, "split": "1"}


def test_patience_ends_a_run_and_its_best_is_exported_even_after_a_kill(overfitting, tmp_path):
    run = kit.train(tmp_path / "run", **overfitting | {"keep_checkpoints": 99, "save_iters": 4})
    losses = {line["step"]: line["loss"]["mlm"] for line in kit.metrics(run, "valid")}
    best = min(losses, key=losses.get)
    assert 0 < best == max(losses) - 9 < 200
    assert [line["step"] for line in kit.metrics(run, "test")] == [best]

    killed = shutil.copytree(run, tmp_path / "killed", ignore=shutil.ignore_patterns("model"))
    for later in kit.checkpoints(killed):
        if int(later.name[5:]) > best + 6:
            shutil.rmtree(later)
    for _ in range(2):
        kit.assert_same_run(kit.train(killed, **overfitting), run)
    for folder in (killed / "model", pretrain.export(killed, tmp_path / "best", best=True)):
        torch.testing.assert_close(
            weights(folder), weights(Path(at(run, best), "encoder")), atol=0, rtol=0
        )
    assert (
        checkpoint.find(kit.train(killed, **overfitting | {"patience": 4})).progress.step
        == best + 12
    )


def test_patience_needs_held_out_text(tiny, tmp_path):
    with pytest.raises(UserError, match="nothing is held out"):
        kit.train(tmp_path, **tiny | {"split": "1", "patience": 1, "train_tokens": STEP})


@pytest.mark.parametrize("new_words", [None, 2])
def test_a_blend_lies_between_the_start_and_the_run(values, parent, tmp_path, command, new_words):
    start = shutil.copytree(parent / "model", tmp_path / "start")
    changes = {
        "init": str(start),
        "tokenizer": None,
        "lr": 0.01,
        "new_words": new_words,
        "train_tokens": 3 * STEP,
    }
    run = kit.train(tmp_path / "run", **values | changes)
    assert command("export", run, "--to", tmp_path / "out", "--blend", 0.25)[0] == 0
    before, after = weights(start), weights(run / "model")
    for name, value in weights(tmp_path / "out").items():
        rows = len(before[name])
        torch.testing.assert_close(value[:rows], 0.25 * after[name][:rows] + 0.75 * before[name])
    (start / "config.json").write_text("{}")
    for source, share, named in [
        (run, 0.5, "has changed"),
        (parent, 0.5, "random weights"),
        (run, 2, "from 0"),
    ]:
        with pytest.raises(UserError, match=named):
            pretrain.export(source, tmp_path / "refused", blend=share)


def test_on_log_gets_every_line_and_metrics_returns_them(values, tmp_path):
    seen = []
    pretrain.train(
        pretrain.load_settings(**values | {"train_tokens": 3 * STEP}, save=str(tmp_path)),
        on_log=seen.append,
    )
    assert (
        seen == pretrain.metrics(tmp_path) == kit.metrics(tmp_path, timing=True) and len(seen) > 3
    )
    with pytest.raises(UserError, match="not a run folder"):
        pretrain.metrics(tmp_path / "model")


def test_training_goes_on_during_a_save_which_still_holds_its_own_step(
    values, parent, tmp_path, monkeypatch
):
    trained_on, write = threading.Event(), saving.Saver._write

    def held_back(self, progress, state):
        assert progress.step != FORK or trained_on.wait(120)
        write(self, progress, state)

    monkeypatch.setattr(saving.Saver, "_write", held_back)
    settings = pretrain.load_settings(**values, save=str(tmp_path))
    pretrain.train(settings, on_log=lambda line: line["step"] > FORK + 2 and trained_on.set())
    for file in Path(at(parent)).rglob("*.safetensors"):
        assert (tmp_path / file.relative_to(parent)).read_bytes() == file.read_bytes()
