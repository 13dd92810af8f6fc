"""One self-contained HTML page about a run, or several overlaid.

The page can be written while a run is training. It is made to be shared, so it holds no local path.
"""

import math
import re
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2
import yaml

from data_utils.support import files, markdown, ownership
from data_utils.support.errors import UserError
from data_utils.support.options import format_count, read_config
from glue_eval.scoring.results import SetResult
from glue_eval.scoring.tables import class_table, percent, results_markdown
from pretrain.planning.settings import split_task_name
from pretrain.planning.sources import name_sources
from pretrain.planning.spec import without_folders
from pretrain.storage import upgrade
from pretrain.storage.run_folder import RunFolder
from pretrain.verdict import charts
from pretrain.verdict.card import plan_table
from pretrain.verdict.classifier import ACCURACY
from pretrain.verdict.judging import judge
from pretrain.verdict.measures import histories
from pretrain.verdict.retention import stage_table
from pretrain.verdict.runs import RunView
from pretrain.verdict.verdict import Verdict

HEADING = re.compile(rb"<h1>(Pretraining|Task model) report</h1>")
PACE = {"learning rate": "lr", "gradient norm": "grad_norm", "tokens per second": "tokens_per_s"}
Pictures = dict[str, str]  # Data URLs by title.


def write_report(paths: Sequence[Path], to: Path | None = None, comparison: str = "") -> Path:
    """Write the page to `to`, by default the first run's report.html, and return its path.

    `comparison` is the Markdown of the study that the runs belong to, if any.
    """
    paths = [path.expanduser().resolve() for path in paths]
    names = name_sources([(str(path),) for path in paths])
    runs, verdicts = [], {}
    for path in paths:
        folder, name = RunFolder(path), names[str(path),]
        if folder.has_started or not folder.verdict.is_file():
            runs.append(RunView(path, name))
        else:  # A task model that the harness fine-tuned has only its verdict.
            verdicts[name] = Verdict.read(folder.verdict)
    own = RunFolder(paths[0]).report
    to = _destination(to.expanduser(), own.name) if to else own
    page = _page(runs, verdicts, comparison)
    try:
        if to == own or comparison:
            if runs:
                upgrade.adopt_run(to.parent)
            ownership.write_text(to, page)
        else:
            files.write_text(to, page)
    except OSError as error:
        command = f"python -m pretrain report {shlex.join(map(str, paths))} --to FILE.html"
        raise UserError(
            f"the report could not be written to {to}: {error.strerror}. "
            f"The run is intact; `{command}` writes it elsewhere."
        ) from None
    return to


def _destination(to: Path, name: str) -> Path:
    """Return the file to write. Refuses to replace anything but an earlier report."""
    file = to / name if to.is_dir() else to
    if file.is_file() and file.stat().st_size:
        with file.open("rb") as stream:
            if not HEADING.search(stream.read(1 << 14)):
                raise UserError(
                    f"{file} exists and is not an earlier report, so it is not replaced. "
                    "Give a new .html file."
                )
    elif file.suffix.lower() not in (".html", ".htm"):
        raise UserError(
            f"the report is a web page, and {file} is not named like one. "
            "Give a name that ends in .html."
        )
    return file


def _page(runs: list[RunView], verdicts: dict[str, Verdict], comparison: str) -> str:
    loader = jinja2.FileSystemLoader(Path(__file__).parent / "templates")
    pages = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    pages.filters["markdown"] = markdown.to_html
    pages.globals |= {
        "count": format_count,
        "colour": charts.colour,
        "judge": judge,
        "verdict_pictures": _verdict_pictures,
        "results_markdown": results_markdown,
        "error_analysis": _error_analysis,
        "plan_table": plan_table,
        "stage_table": stage_table,
        "settings_of": _settings_to_share,
    }
    latest = {
        key: history[max(history)]
        for run in runs
        for key, history in histories(run.lines, math.inf).items()
    }
    return pages.get_template("report.html.jinja").render(
        runs=runs,
        verdicts=verdicts,
        comparison=comparison,
        pace={title: _chart(runs, [None], [key]) for title, key in PACE.items() if runs},
        losses=_loss_pictures(runs, {task: name for name, task in reversed(latest)}),
        metrics={
            f"{task} {score.metric} on {name}": _chart(
                runs, [name], ["metrics", task, "value"], score.baseline
            )
            for (name, task), score in latest.items()
        },
    )


def _error_analysis(dev: SetResult) -> str:
    """Return Markdown on where a task's model goes wrong."""
    _, entry = dev.judged
    blocks = []
    if entry.left_out:
        blocks.append(f"{entry.left_out} row(s) are not scored, because training saw them.")
    for side, result in (("model", dev), ("baseline", dev.baseline)):
        if result and result.converged is not None:
            state = "had stopped rising" if result.converged else "was still rising"
            blocks.append(f"The {side}'s dev score {state} when fine-tuning ended.")
    confusions = [[item["label"], item["prediction"], item["rows"]] for item in entry.confusions]
    errors = [
        [item["text"], item["label"], item["prediction"], percent(item["confidence"], "-")]
        for item in entry.worst_errors
    ]
    tables = {
        "The classes, weakest first. Precision is the share of a class's answers that are right, "
        "recall the share of its labels that are found, and F1 their harmonic mean.": class_table(
            "class", entry
        ),
        "The commonest confusions.": markdown.table(
            ["label", "answer", "rows"], confusions, left=2
        ),
        "The worst errors. The most confident ones are often wrong labels.": markdown.table(
            ["text", "label", "answer", "confidence"], errors, left=3
        ),
    }
    return markdown.join(*blocks, *(f"{key}\n\n{table}" for key, table in tables.items() if table))


def _settings_to_share(run: RunView) -> str:
    """Return the run's config as YAML, with each path cut to its last part."""

    def shared(value: Any) -> Any:
        if isinstance(value, dict):
            return {shared(key): shared(inner) for key, inner in value.items()}
        if isinstance(value, list):
            return list(map(shared, value))
        if not isinstance(value, str):
            return value
        name, path = split_task_name(value)
        return name + without_folders(path)

    values = shared(read_config(run.folder.config))
    return yaml.safe_dump(values, sort_keys=False, allow_unicode=True, default_flow_style=None)


def _loss_pictures(runs: list[RunView], first_sets: dict[str, str]) -> Pictures:
    """Plot each loss in training, and on the first validation set that its task is scored on."""
    pictures = {}
    for loss in dict.fromkeys(loss for run in runs for line in run.lines for loss in line["loss"]):
        task = loss.partition(".")[0]
        sets = [None, first_sets[task]] if task in first_sets else [None]
        pictures[f"{loss} loss"] = _chart(runs, sets, ["loss", loss])
    return pictures


def _verdict_pictures(verdict: Verdict) -> Pictures:
    pictures = {
        f"Score, speed and size on {found.task or 'held-out text'}": charts.score_against_speed(
            found.forms
        )
        for found in verdict.students
    }
    if points := verdict.accuracy_by_share:
        chart = charts.accuracy_against_share(points, ACCURACY)
        pictures["Accuracy against the share accepted"] = chart
    if retention := verdict.retention:
        for title, rows in (("held-out text", retention.sets), ("your tasks", retention.tasks)):
            if gains := {row.name: row.gains for row in rows}:
                chart = charts.gains_by_stage(retention.columns, gains)
                pictures[f"gain over the start on {title}"] = chart
    return pictures


def _chart(
    runs: list[RunView], sets: Sequence[str | None], keys: list[str], guess: float | None = None
) -> str:
    """Plot the value at the path `keys` of each set's log lines. The set None means training."""
    curves = []
    for number, run in enumerate(runs):
        fork = run.parent.tokens if run.parent else None
        for name in sets:
            lines = [
                line for line in run.lines if line.get("set") == name and line["split"] != "test"
            ]
            values = [(line["tokens"], _under(line, keys)) for line in lines]
            points = [(tokens, value) for tokens, value in values if value is not None]
            curves.append(charts.Curve(points, charts.colour(number), name is not None, fork))
    return charts.curves(curves, runs[0].plan, guess)


def _under(value: Any, keys: list[str]) -> Any:
    for key in keys:
        value = None if value is None else value.get(key)
    return value
