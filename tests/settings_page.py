"""Writes docs/settings.md from the settings' own descriptions. A test checks that the page is up to date."""

from pathlib import Path

import yaml

from pretrain.planning import config
from pretrain.planning.settings import SECTIONS
from pretrain.tasks import registered

PAGE = Path(__file__).parents[1] / "docs" / "settings.md"
INTRODUCTION = """\
# Settings

Each setting is a YAML key and a flag: `always_mlm` is `--always-mlm` or `--always_mlm`. The defaults come first, then
the `--config` file, then flags, in whatever order they are typed. Relative paths start from the current folder.

| Kind | Written as |
|---|---|
| Count | `2M`, `1.5B`, `1e6`, `1_000_000` |
| Boolean flag | `--no-aux`, `--always-mlm False` |
| List flag | `--modes mlm,so`; paths are parted by spaces: `--train-data a b` |
| Mapping flag | `--loss-weights so=0.5,rg=2`, or any YAML: `--train-data '{wiki: 3, books: 1}'` |
| No value | `null` |

Where the default is empty, the meaning's brackets give it. The harness has [its own settings](glue.md#settings).
"""


def page():
    own = tuple(
        f"{name}_" for name, task in registered().items() if task.__module__.startswith("pretrain.")
    )
    parts = [INTRODUCTION]
    for section in (*SECTIONS, config.task_options_section()):
        rows = [f"## {section.__doc__}\n", "| Setting | Default | Meaning |", "|---|---|---|"]
        for name, field in section.model_fields.items():
            if section in SECTIONS or name.startswith(own):
                default = yaml.safe_dump(field.default, default_flow_style=True, width=999).split(
                    "\n"
                )[0]
                shown = "" if field.default in (None, [], {}) else f"`{default}`"
                rows.append(f"| `{name}` | {shown} | {field.description} |")
        parts.append("\n".join(rows) + "\n")
    return "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
