"""Budgets in passes, scaled stages, `auto`, and names and paths among the settings."""

import pickle
from pathlib import Path

import pytest
import yaml

import kit
import pretrain
from kit import STEP, Rig
from pretrain.training.setup import compile_stages


def test_passes_fit_each_corpus_and_are_resolved_once(tiny, tmp_path):
    general, task = (
        kit.write_corpus(tmp_path / name, kit.telltale_documents(count, (3, 9), count))
        for name, count in (("general.txt", 40), ("task.txt", 25))
    )
    values = tiny | {
        "passes": 0.5,
        "task_data": task,
        "task_passes": 2,
        "replay_data": general,
        "replay_share": 0.25,
    }
    run = kit.train(tmp_path / "run", **values)
    saved = yaml.safe_load((run / "config.yaml").read_text())
    assert "passes" not in saved and [stage["name"] for stage in saved["stages"]] == [
        "stage-1",
        "task-text",
    ]
    rig = Rig.of(**saved)
    for stage, passes in zip(rig.plan.stages, (0.5, 2), strict=True):
        own, replayed = stage.rows.values()
        assert own == pytest.approx(
            passes * rig.data.batcher.corpora[next(iter(stage.rows))].tokens / 46, abs=8
        )
        assert replayed == pytest.approx(own / 3, abs=1)
    assert pretrain.plan(pretrain.load_settings(**values)) == pretrain.plan(rig.settings)
    before = kit.metrics(run)
    assert kit.metrics(kit.train(run, **values)) == before


def test_a_budget_in_either_unit_replaces_the_files(tmp_path):
    file = kit.write_config(tmp_path / "a.yaml", passes=3)
    assert pretrain.plan(pretrain.load_settings(file, train_tokens="4096k"))["tokens"] == 4_096_000
    with pytest.raises(pretrain.UserError, match="both set the budget"):
        pretrain.load_settings(passes=1, train_tokens="1M")


def test_very_many_passes_are_warned_of_before_step_0(tiny, tmp_path, command):
    flags = [
        "--config",
        kit.write_config(tmp_path / "a.yaml", **tiny),
        "--save",
        tmp_path / "run",
        "--time-limit",
        1e-3,
    ]
    status, _, err = command(*flags, "--train-tokens", "1M", "--epochs", 3)
    assert status == 0 and "--passes" in err and "saved at step 0" in err


def test_train_tokens_scales_a_recipes_stages():
    whole, scaled = (
        pretrain.load_settings("ernie2.yaml", **more).stages
        for more in ({}, {"train_tokens": "1M"})
    )
    factor = 1e6 / sum(sum(stage.tasks.values()) for stage in whole)
    for ours, theirs in zip(scaled, whole, strict=True):
        assert ours.tasks == pytest.approx(
            {key: factor * tokens for key, tokens in theirs.tasks.items()}, abs=1
        )


def test_the_same_added_task_with_a_new_budget_is_a_further_stage():
    stages = [{"tasks": {"so": 10 * STEP}}]
    for budget, names in [
        (4, ["add-cap"]),
        (4, ["add-cap"]),
        (6, ["add-cap", "add-cap-2"]),
        (6, ["add-cap", "add-cap-2"]),
    ]:
        stages = pretrain.load_settings(stages=stages, add_tasks={"cap": budget * STEP}).stages
        assert [stage.name for stage in stages[1:]] == names


def test_a_rare_corpus_gets_its_rows_over_many_stages():
    settings = pretrain.load_settings(
        train_data={"big": 1, "rare": 0.00002}, stages=[{"tasks": {"mlm": "2M"}}] * 50
    )
    assert sum(stage.rows["rare"] for stage in compile_stages(settings)) in (15, 16)


def test_corpora_of_one_name_are_told_apart():
    plan = pretrain.plan(
        pretrain.load_settings(
            train_data={"c0/train": 1, "c1/train": 1, "c2/x": 1}, train_tokens="1M"
        )
    )
    assert plan["stages"][0]["data"] == ["c0/train", "c1/train", "x"]


def test_auto_follows_the_model_and_the_corpus_and_a_resume_keeps_it(tiny, tmp_path, monkeypatch):
    automatic = dict.fromkeys(["lr", "batch_size", "seq_length", "train_tokens"], "auto")
    values = tiny | automatic | {"max_position_embeddings": 64}

    def first_stage(**changes):
        return pretrain.plan(pretrain.load_settings(**values | changes))["stages"][0]

    small, base = first_stage(), first_stage(hidden_size=768, max_position_embeddings=512)
    assert (small["lr"], small["seq_length"], small["batch_size"]) == (1e-3, 64, 8)
    assert (base["lr"], base["seq_length"]) == (5e-5, 256)
    ten_passes = first_stage(train_tokens=None, passes=10, batch_size=8)
    assert small["tokens"] == ten_passes["tokens"]

    with pytest.raises(pretrain.Stopped):
        kit.train(tmp_path, **values, time_limit=1e-3)
    monkeypatch.setattr("pretrain.planning.resolving.TINY_LR", 0.5)
    with pytest.raises(pretrain.Stopped):
        kit.train(tmp_path, **values, time_limit=1e-3)
    assert pretrain.load_settings(tmp_path / "config.yaml").lr == 1e-3


def test_auto_stays_auto_until_the_model_and_the_corpus_are_known():
    settings = pretrain.load_settings("domain.yaml", init="some/model")
    assert (settings.lr, settings.batch_size, settings.train_tokens) == ("auto", "auto", "auto")
    assert pickle.loads(pickle.dumps(settings)).lr == "auto"
    with pytest.raises(pretrain.UserError, match="lr is -1, but should be greater than 0"):
        pretrain.load_settings("domain.yaml", lr=-1)


def test_only_paths_are_made_absolute(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("docs", "rows.csv"):
        (tmp_path / name).touch()
    task, glue = (
        {"data": "rows.csv", "text_keys": ["docs"]},
        {"train": "rows.csv", "text_keys": ["docs"]},
    )
    read = pretrain.load_settings(
        train_tokens=1, labelled_tasks={"my_data": task}, glue={"extra_tasks": {"t": glue}}
    )
    assert (read.labelled_tasks["my_data"].data, read.labelled_tasks["my_data"].text_keys) == (
        str(tmp_path / "rows.csv"),
        ["docs"],
    )
    assert read.glue.extra_tasks["t"].model_dump(exclude_unset=True) == glue | {
        "train": str(tmp_path / "rows.csv")
    }


def test_settings_can_be_pickled():
    settings = pretrain.load_settings(passes=2, modes="rg", rg_group=4)
    assert pickle.loads(pickle.dumps(settings)) == settings


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("--learning_rate", "--lr"),
        ("--output_dir", "--save"),
        ("--train_file", "--train-data"),
        ("--max_steps", "--train-tokens"),
        ("--gradient-accumulation-steps", "--micro-batch-size"),
        ("--mlm_probability", "--mask-rate"),
    ],
)
def test_a_flag_of_run_mlm_is_answered_with_ours(command, theirs, ours):
    status, _, err = command("plan", theirs, 1)
    assert status == 2 and f"'{ours}'" in err


def test_modes_wins_over_model_type():
    assert list(
        pretrain.load_settings(model_type="my-name", modes="mlm,so", train_tokens=1).stages[0].tasks
    ) == ["so"]


def test_a_tagged_file_as_task_data_gives_only_its_words(tiny, tmp_path, command):
    words = Path(tiny["train_data"]).read_text(encoding="utf-8").split()[:2000]
    lines = [
        f"{word}\t{'O' if at % 5 else 'B-X'}\n" + "\n" * (at % 20 == 19)
        for at, word in enumerate(words)
    ]
    (tagged := tmp_path / "train.tsv").write_text("".join(lines), encoding="utf-8")
    values = tiny | {
        "train_tokens": kit.STEP,
        "task_data": tagged,
        "task_passes": 1,
        "save": tmp_path / "run",
    }
    status, _, err = command("--config", kit.write_config(tmp_path / "a.yaml", **values))
    assert status == 0 and err.count("only the words of column 1") == 1, err
