"""docs/glue.md against the code."""

import re
import shlex
from pathlib import Path

import pytest
import yaml

from glue_eval import load_settings
from glue_eval.cli import parse_flags
from glue_eval.config import PACKAGED, ExtraTask, GlueSettings

PAGE = (Path(__file__).parents[2] / "docs" / "glue.md").read_text(encoding="utf-8")
OURS = re.sub(r"\n## [^\n]*pretraining.*?(?=\n## |\Z)", "", PAGE, flags=re.DOTALL | re.IGNORECASE)


@pytest.mark.parametrize(
    ("heading", "section"), [("## Settings", GlueSettings), ("## Your own tasks", ExtraTask)]
)
def test_the_table_gives_every_setting_with_its_default_and_help(heading, section):
    text = PAGE.split(f"\n{heading}\n")[1].split("\n## ")[0]
    rows = re.findall(r"^\| `(\w+)` \| (?:`(.*?)`)? ?\| (.*) \|$", text, re.MULTILINE)
    assert {name: (yaml.safe_load(default), meaning) for name, default, meaning in rows} == {
        name: (None if field.is_required() else field.default, field.description)
        for name, field in section.model_fields.items()
    }


def test_the_commands_and_configs_load():
    commands = re.findall(
        r"^(?:python|torchrun) .*-m glue_eval (.*)$", OURS.replace("\\\n", " "), re.MULTILINE
    )
    configs = re.findall(r"```yaml\n(.*?)```", OURS, re.DOTALL)
    assert commands and configs
    for command in commands:
        assert load_settings(**parse_flags(shlex.split(command))).save
    for config in configs:
        load_settings(**yaml.safe_load(config))


def test_every_packaged_config_is_described():
    assert [file.name for file in PACKAGED.iterdir() if f"`{file.name}`" not in PAGE] == []
