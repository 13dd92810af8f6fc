"""The docs against the code, and the code against the architecture page."""

import re
import shlex
from pathlib import Path

import pytest
import yaml

import glue_eval
import kit
import pretrain
import settings_page
from data_utils.support.options import format_count
from glue_eval.cli import parse_flags
from pretrain import cli, study
from pretrain.handoff import glue_settings
from pretrain.planning import config
from pretrain.tasks import REGISTRY

ROOT = Path(__file__).parents[1]
PAGES = {
    path: path.read_text(encoding="utf-8")
    for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
}


def page(name):
    return PAGES[ROOT / "docs" / name]


def blocks(language):
    return [
        block
        for text in PAGES.values()
        for block in re.findall(f"```{language}\n(.*?)```", text, re.DOTALL)
    ]


def commands(module):
    return re.findall(f"-m {module} (.*)", "\n".join(blocks("sh")).replace("\\\n", " "))


def test_the_settings_page_is_up_to_date():
    assert page("settings.md") == settings_page.page(), "run python tests/settings_page.py"


# Where each command's work begins, once its words are parsed and checked. The others are planned.
WORK = {
    "prepare": "pretrain.cli.check_paths",
    "examples": "pretrain.cli.check_paths",
    "export": "pretrain.cli.export",
    "evaluate": "pretrain.evaluation._settings",
    "report": "pretrain.reporting.report.write_report",
    "compare": "pretrain.study.compare",
}


@pytest.mark.parametrize("command", commands("pretrain"))
def test_every_command_plans_or_parses(command, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    for run in ("wiki", "demo"):
        (tmp_path / "runs" / run).mkdir(parents=True)
        (tmp_path / "runs" / run / "config.yaml").write_text("stages: [{tasks: {so: 1M}}]")
    words, got = shlex.split(command, comments=True), []
    name = words.pop(0) if words[0] in cli.COMMANDS else None
    if name not in WORK:
        assert (
            cli.main(["plan", *(word for word in words if name == "plan" or word != "--json")]) == 0
        )
        assert "stage" in capsys.readouterr().out
        return

    def work(*arguments, **options):
        got.append(repr((arguments, options)))
        raise SystemExit

    monkeypatch.setattr(WORK[name], work)
    with pytest.raises(SystemExit):
        cli.main([name, *words])
    assert [word for word in words if "/" in word and word not in got[0]] == []


def test_every_harness_command_parses():
    for command in commands("glue_eval"):
        assert glue_eval.load_settings(**parse_flags(shlex.split(command, comments=True))).model


@pytest.mark.parametrize(
    "block", [block for block in blocks("yaml") if "train_data" in block or "glue:" in block]
)
def test_every_config_plans(block):
    values = yaml.safe_load(block)
    settings = pretrain.load_settings(
        **values if "stages" in values else values | {"train_tokens": "1M"}
    )
    assert pretrain.plan(settings)["steps"] > 0
    assert settings.glue is None or glue_settings(settings.glue, None)[1].tasks


@pytest.mark.parametrize("path", sorted(config.PACKAGED.glob("*.yaml")), ids=lambda path: path.name)
def test_every_recipe_plans_and_is_described(path):
    base = (
        study.read_study(path.name).base_values()
        if path.name == "study.yaml"
        else config.read_file(path.name)
    )
    plan = pretrain.plan(pretrain.load_settings(**base))
    (row,) = [
        line for line in page("schedules.md").splitlines() if line.startswith(f"| `{path.name}`")
    ]
    assert row.endswith(f"| {format_count(plan['tokens'])} |")


def test_the_papers_recipes_keep_the_papers_figures():
    bert, losses, ernie = (
        pretrain.plan(pretrain.load_settings(name)) for name in ("bert", "on-losses", "ernie2")
    )
    assert [(one["steps"], one["batch_size"], one["seq_length"]) for one in bert["stages"]] == [
        (900_000, 256, 128),
        (100_000, 256, 512),
    ]
    assert losses["steps"] == pytest.approx(10**10 / 128**2, abs=2)
    assert {(one["batch_size"] * one["seq_length"], one["lr"]) for one in ernie["stages"]} == {
        (393_216, 5e-5)
    }


def test_the_documented_sentence_task_trains(tmp_path):
    (module := tmp_path / "repeated_task.py").write_text(
        next(block for block in blocks("python") if "Repeated" in block)
    )
    text = kit.write_corpus(tmp_path / "a.txt", kit.telltale_documents())
    values = kit.TINY | {
        "train_data": text,
        "presplit_sentences": True,
        "task_modules": str(module),
        "modes": "repeated",
    }
    rig = kit.Rig.of(**values)
    for example in rig.examples(3):
        assert example.column("repeated")[0] == (
            example.segments[0].start == example.segments[1].start
        )
    assert rig.engine().train(*rig.work(0)).losses["repeated"] > 0


def test_the_public_api_and_the_tasks_are_documented():
    for package in (pretrain, glue_eval):
        documented = set(re.findall(rf"`{package.__name__}\.(\w+)", page("api.md")))
        assert documented == set(package.__all__)
    built_in = [name for name, task in REGISTRY.items() if task.__module__.startswith("pretrain.")]
    assert [name for name in built_in if f"`{name}`" not in page("tasks.md")] == []


def test_the_architecture_page_names_each_folder_and_nothing_that_is_gone():
    named = set(re.findall(r"`([\w/]+(?:/|\.py))`", page("architecture.md")))
    sources = [
        path
        for top in ("pretrain", "evaluate", "backbones", "data_utils")
        for path in ROOT.glob(f"{top}/**/*.py")
    ]
    folders = {f"{path.parent.name}/" for path in sources}
    assert [folder for folder in folders if not any(name.endswith(folder) for name in named)] == []
    present = [path.as_posix() + "/" * path.is_dir() for path in ROOT.glob("[!.]*/**/*")]
    present += [f"/{path.name}/" for path in ROOT.iterdir()]
    assert [name for name in named if not any(path.endswith(f"/{name}") for path in present)] == []


def test_links_lead_somewhere():
    for path, text in PAGES.items():
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
            target = (path.parent / file).resolve() if file else path
            assert target.exists(), (path.name, file)
            headings = re.findall(r"^#+ (.*)", PAGES.get(target, ""), re.MULTILINE)
            assert not anchor or anchor in [
                re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings
            ], anchor
