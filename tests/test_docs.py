"""The docs against the code, and the code against the architecture page."""

import ast
import re
import shlex
from pathlib import Path

import pytest
import yaml

import glue_eval
import kit
import pretrain
import settings_page
from glue_eval.cli import parse_flags
from pretrain import cli, study
from pretrain.handoff import glue_settings
from pretrain.planning import config
from pretrain.tasks import REGISTRY

ROOT = Path(__file__).parents[1]
PAGES = {path: path.read_text(encoding="utf-8") for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}


def page(name):
    return PAGES[ROOT / "docs" / name]


def blocks(language):
    return [block for text in PAGES.values() for block in re.findall(f"```{language}\n(.*?)```", text, re.DOTALL)]


def commands(module):
    return re.findall(f"-m {module} (.*)", "\n".join(blocks("sh")).replace("\\\n", " "))


def test_the_settings_page_is_up_to_date():
    assert page("settings.md") == settings_page.page(), "run python tests/settings_page.py"


@pytest.mark.parametrize("command", commands("pretrain"))
def test_every_command_plans_or_parses(command, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    for run in ("wiki", "demo"):
        (tmp_path / "runs" / run).mkdir(parents=True)
        (tmp_path / "runs" / run / "config.yaml").write_text("stages: [{tasks: {so: 1M}}]")
    words = shlex.split(command, comments=True)
    if words[0] in ("export", "report", "compare"):  # which get as far as missing their files
        assert cli.main(words) == 2 and re.search("run's folder|corpus/enwiki", capsys.readouterr().err)
    elif words[0] in ("prepare", "examples") and "--config" not in words:
        assert cli.main(words) == 2 and "corpus/wiki" in capsys.readouterr().err
    else:
        assert cli.main(words if words[0] in cli.COMMANDS else ["plan", *words]) == 0, capsys.readouterr().err


def test_every_harness_command_parses():
    for command in commands("glue_eval"):
        assert glue_eval.load_settings(**parse_flags(shlex.split(command, comments=True))).model


@pytest.mark.parametrize("block", [block for block in blocks("yaml") if "train_data" in block or "glue:" in block])
def test_every_config_plans(block):
    values = yaml.safe_load(block)
    settings = pretrain.load_settings(**values if "stages" in values else values | {"train_tokens": "1M"})
    assert pretrain.plan(settings)["steps"] > 0
    assert settings.glue is None or glue_settings(settings.glue, None)[1].tasks


@pytest.mark.parametrize("path", sorted(config.PACKAGED.iterdir()), ids=lambda path: path.name)
def test_every_recipe_plans_and_is_described(path):
    base = study.read_study(path.name).base_values() if path.name == "study.yaml" else config.read_file(path.name)
    steps = pretrain.plan(pretrain.load_settings(**base))["steps"]
    published = {"bert.yaml": 1_000_000, "on-losses.yaml": 10**10 / 128**2}
    assert steps > 100 and steps == pytest.approx(published.get(path.name, steps), abs=2)
    assert f"`{path.name}`" in page("schedules.md")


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
        assert example.column("repeated")[0] == (example.segments[0].start == example.segments[1].start)
    assert rig.engine().train(*rig.work(0)).losses["repeated"] > 0


def test_the_public_api_and_the_tasks_are_documented():
    for package in (pretrain, glue_eval):
        documented = set(re.findall(rf"`{package.__name__}\.(\w+)", page("api.md")))
        assert documented == set(package.__all__)
    built_in = [name for name, task in REGISTRY.items() if task.__module__.startswith("pretrain.")]
    assert [name for name in built_in if f"`{name}`" not in page("tasks.md")] == []
    modules = [path.stem for path in ROOT.glob("pretrain/[!_]*.py")]
    assert [name for name in modules if f"`{name}`" not in page("architecture.md")] == []


def test_links_lead_somewhere():
    for path, text in PAGES.items():
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
            target = (path.parent / file).resolve() if file else path
            assert target.exists(), (path.name, file)
            headings = re.findall(r"^#+ (.*)", PAGES.get(target, ""), re.MULTILINE)
            assert not anchor or anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings], (
                anchor
            )


@pytest.mark.parametrize(
    ("folder", "forbidden"), [("data_utils", {"pretrain", "glue_eval", "torch"}), ("evaluate", {"pretrain"})]
)
def test_imports_point_one_way(folder, forbidden):
    for path in (ROOT / folder).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import | ast.ImportFrom):
                names = [node.module] if isinstance(node, ast.ImportFrom) else [alias.name for alias in node.names]
                assert not {name.split(".")[0] for name in names} & forbidden, path
