"""Settings and the command line: one name for each, and a clear word for each mistake."""

import json
import subprocess
import sys

import pytest

import pretrain
from data_utils.support.options import format_count, parse_count
from pretrain.planning.loading import make_tasks, to_yaml


@pytest.mark.parametrize(
    ("written", "count"),
    [("2M", 2 * 10**6), ("1.5B", 15 * 10**8), ("1e6", 10**6), (1e6, 10**6), ("1_000", 1000)],
)
def test_counts(written, count):
    assert parse_count(written) == count == parse_count(format_count(count))


@pytest.mark.parametrize("flags_first", [True, False])
def test_flags_beat_the_file_in_any_order(command, tmp_path, flags_first):
    (config := tmp_path / "a.yaml").write_text(
        "lr: 1e-4\nbatch_size: 8\nmodes: [mlm, so]\ntrain_tokens: 1M\n"
    )
    flags, file = (
        ["--batch_size", "16", "--always-mlm", "False", "--alternating"],
        ["--config", config],
    )
    status, out, err = command("plan", "--json", *(flags + file if flags_first else file + flags))
    (stage,) = json.loads(out)["stages"]
    assert (status, stage["lr"], stage["batch_size"], list(stage["tasks"])) == (
        0,
        1e-4,
        16,
        ["mlm", "so"],
    )
    assert str(config) in err


@pytest.mark.parametrize(
    ("content", "flags", "words"),
    [
        ("batch_sise: 4", [], ["'batch_sise'", "'batch_size'"]),
        (
            "stages: [{tasks: {so: 1M}, seq_lenght: 64}]",
            [],
            ["stages.1.seq_lenght", "'seq_length'"],
        ),
        ("lr: 1\nlr: 2", [], ["line 2", "'lr' is given twice"]),
        ("modes: tfidf\ntrain_tokens: 1M", [], ["'tfidf'", "'tf_idf'"]),
        (
            "train_tokens: 1M",
            ["--continual-learning", "--alternating"],
            ["two schedules", "alternating", "continual"],
        ),
        ("train_tokens: 1M", ["--schedule", "continul"], ["continul", "continual"]),
        ("train_tokens: 1M", ["--rg-gruop", "4"], ["--rg-gruop", "--rg-group"]),
        ("train_tokens: 1M", ["--no-always-mlm"], ["--always-mlm false"]),
        ("train_tokens: lots", [], ["train_tokens", "2M"]),
        ("train_tokens: 1M\nlr: -1", [], ["lr", "greater than 0"]),
        ("train_tokens: 1M\nloss_weights: {sso: 2}", [], ["'sso'", "'so'"]),
        ("stages: [{tasks: {so: 1M}}]", ["--modes", "rg"], ["stages and modes"]),
        ("stages: [{tasks: {so: 0}}]", [], ["stage-1 has no budget"]),
        ("modes: rg\ntrain_tokens: 1M\nbatch_size: 7", [], ["rg", "even"]),
        (
            "modes: so,cap,tf\ntrain_tokens: 1M\nepochs: 2\nincremental: true",
            [],
            ["never reach tf"],
        ),
        (
            "train_tokens: 1M",
            ["--train-data", "a", "--train-data", "b"],
            ["--train-data is given twice"],
        ),
        ("train_tokens: 1M\ntrain_data: {}", [], ["train_data"]),
        ("modes: so", [], ["train_tokens"]),
        ("- a\n- b", [], ["key: value"]),
        ("a: [", [], ["line"]),
        ("a: &a [*a]", [], ["unknown setting"]),
        ("a: " + "[" * 5000, [], ["nested"]),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_mistake_is_named_in_a_line_or_two(command, tmp_path, content, flags, words):
    (config := tmp_path / "a.yaml").write_text(content)
    status, out, err = command("plan", "--config", config, *flags)
    message = err[err.index("error:") :]
    assert (status, out) == (2, "")
    assert all(word in message for word in words) and len(message.splitlines()) <= 2, message


def test_the_resolved_config_repeats_the_run_from_any_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "wiki").mkdir()
    values = {
        "modes": "rg,so",
        "continual_learning": True,
        "train_tokens": "1M",
        "rg_group": 4,
        "add_tasks": "cap=1M",
    }
    settings = pretrain.load_settings(**values, train_data="wiki", valid_data={"wiki": "wiki"})
    (config := tmp_path / "config.yaml").write_text(to_yaml(settings, make_tasks(settings)))
    monkeypatch.chdir("/")
    again = pretrain.load_settings(
        config, add_tasks="cap=1M"
    )  # the same command again adds nothing
    shorthands = {*values} - {"rg_group"} | {"glue"}
    assert again.model_dump(exclude=shorthands) == settings.model_dump(exclude=shorthands)
    assert again.valid_data == {"wiki": [str(tmp_path / "wiki")]}


@pytest.mark.parametrize(
    "words",
    [
        ["--help"],
        ["plan", "--config", "stage.yaml"],
        ["--config", "stage.yaml", "--train-data", "absent"],
    ],
)
def test_help_plans_and_mistakes_load_no_heavy_library(words, tmp_path):
    command = [sys.executable, "-X", "importtime", "-m", "pretrain", *words]
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, check=False)
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert done.returncode == (2 if "absent" in words else 0), done.stderr[-500:]
    assert "pretrain.cli" in imported and not imported & {
        "torch",
        "transformers",
        "matplotlib",
        "scipy",
        "pyarrow",
    }
    assert list(tmp_path.iterdir()) == []


def test_yaml_values_are_what_was_typed(tmp_path):
    (file := tmp_path / "a.yaml").write_text(
        "train_tokens: 1M\nsplit: 98:1:1\nsave: 2024_03_04\n"
        "wandb_project: 2024-02-30\ncache_dir: 1.10\n"
        "valid_data: {no: a.txt}\nno_aux: yes\nseed: 1_000\nlr: 0.00002\n"
        "time_limit: 1:30:00\nglue: {seeds: [1]}\n"
    )
    read = pretrain.load_settings(file)
    assert (read.split, read.wandb_project, list(read.valid_data)) == (
        [98, 1, 1],
        "2024-02-30",
        ["no"],
    )
    assert read.save.endswith("/2024_03_04") and read.cache_dir.endswith("/1.10")
    assert (read.no_aux, read.seed, read.lr, read.time_limit, read.glue.seeds) == (
        True,
        1000,
        2e-5,
        5400,
        [1],
    )
