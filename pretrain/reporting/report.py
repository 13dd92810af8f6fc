"""One self-contained HTML page about a run, or several overlaid. It only reads, so it works while a run is going."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2

from data_utils.support.files import write_text
from data_utils.support.options import format_count
from pretrain.reporting import charts
from pretrain.reporting.runs import ShownRun


def write_report(paths: Sequence[Path], to: Path | None = None) -> Path:
    paths = [path.expanduser().resolve() for path in paths]
    parent = os.path.commonpath([path.parent for path in paths])
    runs = [ShownRun(path, os.path.relpath(path, parent)) for path in paths]
    to = to or runs[0].folder.report
    if to.is_dir():
        to /= runs[0].folder.report.name
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    pages = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    template = pages.get_template("report.html.jinja", globals={"count": format_count, "colour": charts.colour})
    write_text(to, template.render(runs=runs, **_pictures(runs)))
    return to


def _pictures(runs: list[ShownRun]) -> dict[str, list[tuple[str, str]]]:
    """For each part of the page, its pictures' titles and data."""
    lines = [line for run in runs for line in run.lines if line["split"] != "test"]
    scores = {(line["set"], task): score for line in lines for task, score in line.get("metrics", {}).items()}
    first_set = [name for name, _ in scores][:1]
    distinct = [run for number, run in enumerate(runs) if run.plan not in [other.plan for other in runs[:number]]]
    pace = {"learning rate": "lr", "tokens per second": "tokens_per_s"}
    return {
        "plans": [(run.name, charts.stage_plan(run.plan)) for run in distinct],
        "pace": [(title, _chart(runs, [None], [key])) for title, key in pace.items()],
        "losses": [
            (f"{task} loss", _chart(runs, [None, *first_set], ["loss", task]))
            for task in dict.fromkeys(task for line in lines for task in line["loss"])
        ],
        "metrics": [
            (f"{task} {score['metric']} on {name}", _chart(runs, [name], ["metrics", task, "value"], score["baseline"]))
            for (name, task), score in scores.items()
        ],
    }


def _chart(runs: list[ShownRun], sets: list[str | None], keys: list[str], baseline: float | None = None) -> str:
    """The value under `keys` in the lines of each validation set; the set None is training."""
    curves = []
    for number, run in enumerate(runs):
        for name in sets:
            lines = [line for line in run.lines if line["split"] != "test" and line.get("set") == name]
            points = [(line["tokens"], value) for line in lines if (value := _under(line, keys)) is not None]
            curves.append(charts.Curve(points, charts.colour(number), name is not None))
    return charts.curves(curves, runs[0].plan, baseline)


def _under(value: Any, keys: list[str]) -> Any:
    return _under(value.get(keys[0]), keys[1:]) if keys and value is not None else value
