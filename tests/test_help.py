"""`--help` lists the common flags, `--help-all` every flag, and `sample` overwrites nothing."""

import re
from pathlib import Path

import pytest

import glue_eval.cli
import pretrain.cli

PROGRAMS = {name: (pretrain.cli.main, [name]) for name in ("train", *pretrain.cli.COMMANDS)}
PROGRAMS["glue_eval"] = glue_eval.cli.main, []


def listed_flags(capsys, main, *words):
    with pytest.raises(SystemExit) as stopped:
        main(list(words))
    assert stopped.value.code == 0
    return set(re.findall(r"^  (--[\w-]+)", capsys.readouterr().out, re.MULTILINE))


@pytest.mark.parametrize("name", PROGRAMS)
def test_help_is_short_and_help_all_has_the_rest(name, capsys):
    main, words = PROGRAMS[name]
    short = listed_flags(capsys, main, *words, "--help")
    assert len(short) <= 16
    if "--help-all" in short:
        assert {"--help-all"} < short < listed_flags(capsys, main, *words, "--help-all")


@pytest.mark.parametrize(
    ("name", "package"), [("train", pretrain), ("glue_eval", glue_eval)], ids=["train", "glue_eval"]
)
def test_help_all_lists_every_setting(name, package, capsys):
    main, words = PROGRAMS[name]
    settings = package.load_settings("stage.yaml" if package is pretrain else "glue.yaml")
    expected = {f"--{name.replace('_', '-')}" for name in type(settings).model_fields}
    assert expected - listed_flags(capsys, main, *words, "--help-all") <= {"--local-rank"}


def test_sample_keeps_a_file_of_the_users(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert command("sample")[0] == command("sample")[0] == 0
    Path("tickets.csv").write_text("mine", "utf-8")
    status, _, err = command("sample")
    assert status == 2 and "tickets.csv" in err
    assert Path("tickets.csv").read_text("utf-8") == "mine"
