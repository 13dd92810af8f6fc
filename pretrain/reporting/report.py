"""One self-contained HTML page about a run, or several overlaid. It only reads, so it works while a run is going."""

import os
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2

from data_utils.support import files, ownership
from data_utils.support.errors import UserError
from data_utils.support.options import format_count
from pretrain.reporting import charts
from pretrain.reporting.advice import advise
from pretrain.reporting.runs import ShownRun
from pretrain.reporting.verdict import judge
from pretrain.storage import upgrade

HEADING = b"<h1>Pretraining report</h1>"


def write_report(paths: Sequence[Path], to: Path | None = None, comparison: str = "") -> Path:
    """`comparison` is the table of the study that the runs belong to."""
    paths = [path.expanduser().resolve() for path in paths]
    parent = os.path.commonpath([path.parent for path in paths])
    runs = [ShownRun(path, os.path.relpath(path, parent)) for path in paths]
    if to:
        to = to.expanduser()
        _check_replaceable(to := to / runs[0].folder.report.name if to.is_dir() else to)
    to = to or runs[0].folder.report
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    pages = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    functions = {"count": format_count, "colour": charts.colour, "judge": judge, "advise": advise}
    page = pages.get_template("report.html.jinja").render(
        functions | _pictures(runs), runs=runs, comparison=comparison
    )
    try:
        if to.name == runs[0].folder.report.name and (comparison or to == runs[0].folder.report):
            upgrade.adopt_run(to.parent)
            ownership.write_text(to, page)
        else:
            files.write_text(to, page)
    except OSError as error:
        raise UserError(
            f"the report could not be written to {to}: {error.strerror}. The run is whole; "
            f"`python -m pretrain report {shlex.join(map(str, paths))} --to FILE.html` writes it elsewhere."
        ) from None
    return to


def _check_replaceable(to: Path) -> None:
    if to.is_file() and to.stat().st_size:
        with to.open("rb") as stream:
            if HEADING not in stream.read(1 << 14):
                raise UserError(
                    f"{to} exists and is no earlier report, so it is not replaced. Give a new .html file."
                )
    elif to.suffix.lower() not in (".html", ".htm"):
        raise UserError(
            f"the report is a web page, and {to} is not named like one. Give a name that ends in .html."
        )


def _pictures(runs: list[ShownRun]) -> dict[str, list[tuple[str, str]]]:
    """For each part of the page, its pictures' titles and data."""
    lines = [line for run in runs for line in run.lines if line["split"] != "test"]
    scores = {
        (line["set"], task): score
        for line in lines
        for task, score in line.get("metrics", {}).items()
    }
    first_sets = {task: [name] for name, task in reversed(scores)}
    distinct = [
        run
        for number, run in enumerate(runs)
        if run.plan not in [other.plan for other in runs[:number]]
    ]
    pace = {
        "learning rate": "lr",
        "gradient norm": "grad_norm",
        "tokens per second": "tokens_per_s",
    }
    return {
        "plans": [(run.name, charts.stage_plan(run.plan)) for run in distinct],
        "pace": [(title, _chart(runs, [None], [key])) for title, key in pace.items()],
        "losses": [
            (
                f"{task} loss",
                _chart(runs, [None, *first_sets.get(task.partition(".")[0], [])], ["loss", task]),
            )
            for task in dict.fromkeys(task for line in lines for task in line["loss"])
        ],
        "metrics": [
            (
                f"{task} {score['metric']} on {name}",
                _chart(runs, [name], ["metrics", task, "value"], score["baseline"]),
            )
            for (name, task), score in scores.items()
        ],
    }


def _chart(
    runs: list[ShownRun], sets: list[str | None], keys: list[str], baseline: float | None = None
) -> str:
    """The value under `keys` in the lines of each validation set; the set None is training."""
    curves = []
    for number, run in enumerate(runs):
        fork = run.parent.tokens if run.parent else None
        for name in sets:
            lines = [
                line for line in run.lines if line["split"] != "test" and line.get("set") == name
            ]
            points = [
                (line["tokens"], value)
                for line in lines
                if (value := _under(line, keys)) is not None
            ]
            curves.append(charts.Curve(points, charts.colour(number), name is not None, fork))
    return charts.curves(curves, runs[0].plan, baseline)


def _under(value: Any, keys: list[str]) -> Any:
    return _under(value.get(keys[0]), keys[1:]) if keys and value is not None else value
