"""The docs against the code, and the code against the design page."""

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
from pretrain.commands.usage import COMMON_FLAGS
from pretrain.tasks import REGISTRY

ROOT = Path(__file__).parents[1]
PAGES = {
    path: path.read_text(encoding="utf-8")
    for path in [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
}


def page(name):
    return PAGES[ROOT / "docs" / name]


def blocks(language, pages=PAGES):
    return re.findall(f"```{language}\n(.*?)```", "".join(map(PAGES.get, pages)), re.DOTALL)


def commands(module):
    """Return those of the reference pages. test_guides.py runs all the others."""
    script = "\n".join(blocks("sh", [path for path in PAGES if path not in kit.guides()]))
    return re.findall(f"-m {module} (.*)", script.replace("\\\n", " "))


def test_the_settings_page_is_up_to_date():
    assert page("settings.md") == settings_page.page(), "run python tests/settings_page.py"


@pytest.mark.parametrize("line", commands("pretrain"))
def test_every_command_has_its_flags_and_a_new_run_plans(
    line, command, capsys, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    words = shlex.split(line, comments=True)
    name = [] if words[0].startswith("-") else [words.pop(0)]
    study = ["--config", "study.yaml"] if name == ["compare"] else []
    with pytest.raises(SystemExit):
        command(*name, *study, "--help-all" if (name or [""])[0] in COMMON_FLAGS else "--help")
    known = re.findall(r"--[\w-]+", capsys.readouterr().out)
    assert [word for word in words if word.startswith("--") and word not in known] == []

    reads_a_run = "--load" in words or "/config.yaml" in line
    reads_labels = "--labels" in words  # Its stages depend on the data.
    if name in ([], ["plan"], ["check"]) and not (reads_a_run or reads_labels):
        status, out, err = command("plan", *words)
        assert status == 0 and "stage" in out, err


@pytest.mark.parametrize("line", commands("glue_eval"))
def test_every_harness_command_parses(line):
    settings = glue_eval.load_settings(**parse_flags(shlex.split(line, comments=True)))
    assert settings.model and settings.save


@pytest.mark.parametrize("block", blocks("yaml"))
def test_every_config_loads(block):
    values = yaml.safe_load(block)
    if "train_data" in values:
        budget = {} if "stages" in values else {"train_tokens": "1M"}
        assert pretrain.plan(pretrain.load_settings(**values, **budget))["steps"] > 0
    else:
        values = values.get("glue", values)
        values.pop("each_stage", None)
        settings = glue_eval.load_settings(**values)
        assert settings.tasks or settings.extra_tasks


@pytest.mark.parametrize("path", sorted(ROOT.glob("configs/*.yaml")), ids=lambda path: path.name)
def test_every_recipe_plans_and_is_described(path):
    rows = re.findall(rf"^\| `{path.name}`.*", page("from-scratch.md"), re.MULTILINE)
    assert rows or f"--config {path.name}" in "".join(blocks("sh", kit.guides()))
    for row in rows:
        tokens = pretrain.plan(pretrain.load_settings(path.name))["tokens"]
        assert row.endswith(f"| {format_count(tokens)} |")


def test_every_packaged_harness_config_is_described():
    names = [path.name for path in (ROOT / "evaluate/config").iterdir()]
    assert names and [name for name in names if f"`{name}`" not in page("finetune.md")] == []


def test_the_papers_recipes_keep_the_papers_figures():
    bert, losses, ernie = (
        pretrain.plan(pretrain.load_settings(name)) for name in ("bert", "on-losses", "ernie2")
    )
    assert [(one["steps"], one["batch_size"], one["seq_length"]) for one in bert["stages"]] == [
        (900_000, 256, 128),
        (100_000, 256, 512),
    ]
    assert losses["steps"] == pytest.approx(10**10 / 128**2, abs=2)
    for stage in ernie["stages"]:
        assert (stage["batch_size"] * stage["seq_length"], stage["lr"]) == (393_216, 5e-5)


def test_the_documented_sentence_task_trains(tiny, tmp_path):
    (source,) = [block for block in blocks("python") if "class Repeated" in block]
    module = tmp_path / "repeated_task.py"
    module.write_text(source, encoding="utf-8")
    schedule = {"modes": "repeated", "always_mlm": False, "train_tokens": 2 * kit.STEP}
    run = kit.train(tmp_path / "run", **tiny, **schedule, task_modules=str(module))
    first, *_, last = kit.metrics(run, "valid")
    assert 0.5 <= last["metrics"]["repeated"]["baseline"] < 1  # Both classes occur.
    assert last["loss"]["repeated"] != first["loss"]["repeated"]


def test_every_snippet_is_python():
    snippets = blocks("python")
    assert snippets
    for snippet in snippets:
        compile(snippet, "<docs>", "exec")


def test_the_public_api_and_the_tasks_are_documented():
    for package in (pretrain, glue_eval):
        documented = set(re.findall(rf"`{package.__name__}\.(\w+)", page("api.md")))
        assert documented == set(package.__all__)
    built_in = [name for name, task in REGISTRY.items() if task.__module__.startswith("pretrain.")]
    assert [name for name in built_in if f"`{name}`" not in page("pretraining-tasks.md")] == []


def test_the_design_page_names_each_folder_and_nothing_that_is_gone():
    named = set(re.findall(r"`([\w/]+(?:/|\.py))`", page("design.md")))
    sources = [
        path
        for top in ("pretrain", "evaluate", "backbones", "data_utils")
        for path in ROOT.glob(f"{top}/**/*.py")
    ]
    folders = {f"{path.parent.name}/" for path in sources}
    assert [folder for folder in folders if not any(name.endswith(folder) for name in named)] == []
    paths = [*ROOT.iterdir(), *ROOT.glob("[!.]*/**/*")]
    present = [f"{path}/" if path.is_dir() else str(path) for path in paths]
    assert [name for name in named if not any(path.endswith(f"/{name}") for path in present)] == []


def anchors(text):
    headings = re.findall(r"^#+ (.*)", text, re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_links_lead_somewhere():
    broken = []
    for path, text in PAGES.items():
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
            target = (path.parent / file).resolve() if file else path
            if not target.exists() or (anchor and anchor not in anchors(PAGES[target])):
                broken.append(f"{path.name}: {file}#{anchor}")
    assert broken == []


def test_the_readme_lists_every_page_and_the_recipes_name_none_that_is_gone():
    pages = {f"docs/{path.name}" for path in ROOT.glob("docs/*.md")}
    assert set(re.findall(r"\]\((docs/[\w-]+\.md)\)", PAGES[ROOT / "README.md"])) == pages
    for path in [*ROOT.glob("configs/*.yaml"), *ROOT.glob("examples/*.*")]:
        assert set(re.findall(r"docs/[\w-]+\.md", path.read_text("utf-8"))) <= pages, path
