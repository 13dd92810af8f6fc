"""Writes the tables of docs/settings.md from the settings' own descriptions, and keeps its prose.

A test checks that the page is up to date.
"""

import re
from pathlib import Path

import yaml

from data_utils.readers.options import TaskReading
from glue_eval.config import ExtraTask, GlueSettings
from pretrain.planning.loading import task_options_section
from pretrain.planning.settings import SECTIONS
from pretrain.tasks import registered

PAGE = Path(__file__).parents[1] / "docs" / "settings.md"
HEADER = "| Setting | Default | Meaning |\n|---|---|---|\n"
READING = TaskReading.model_fields.keys() - {"split"}  # The run's `split` is another setting.


def fields_by_heading():
    """The fields that belong under each of the page's headings."""
    fields = {section.__doc__: section.model_fields for section in SECTIONS}
    # Tests register tasks of their own, whose options are not for the page.
    built_in = tuple(
        f"{name}_" for name, task in registered().items() if task.__module__.startswith("pretrain.")
    )
    options = task_options_section().model_fields
    fields["Task options"] = {name: options[name] for name in options if name.startswith(built_in)}
    fields["Fine-tuning"] = GlueSettings.model_fields
    fields["A task of your own"] = {
        name: field
        for name, field in ExtraTask.model_fields.items()
        if name not in GlueSettings.model_fields
    }
    return fields


def rows(fields, described):
    """Yield the table's rows. Settings with the same default and description share one.

    The options for reading files recur. Those that are `described` already are only named.
    """
    names = {}
    for name, field in fields.items():
        default = ""
        if not field.is_required() and field.default not in (None, [], {}):
            text = yaml.safe_dump(field.default, default_flow_style=True, width=999)
            default = f"`{text.splitlines()[0]}`"
        cells = f"{default} | {field.description}"
        if re.sub("^(ir|pairs)_", "", name) in described & READING:
            cells = " | As under [Labels](#labels) and [Data](#data)"
        names.setdefault(cells, []).append(f"`{name}`")
    for cells, shared in names.items():
        yield f"| {', '.join(shared)} | {cells} |\n"


def page():
    text = PAGE.read_text(encoding="utf-8")
    described = set()
    for heading, fields in fields_by_heading().items():
        start = text.index(HEADER, text.index(f"# {heading}\n")) + len(HEADER)
        end = text.index("\n\n", start - 1) + 1
        text = text[:start] + "".join(rows(fields, described)) + text[end:]
        described |= fields.keys()
    return text


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
