"""One self-contained HTML page about a run, or several overlaid.

It only reads, so it works while a run is going. It is made to be shared, so it holds no local path.
"""

import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import yaml

from data_utils.support import files, ownership
from data_utils.support.errors import UserError
from data_utils.support.options import format_count, read_config
from pretrain.planning.request import split_task_name
from pretrain.planning.sources import name_sources
from pretrain.planning.spec import without_folders
from pretrain.reporting import charts, smaller
from pretrain.reporting.advice import advise
from pretrain.reporting.findings import REFERENCES, Entry, judged_part
from pretrain.reporting.retention import Retention
from pretrain.reporting.runs import ShownRun
from pretrain.reporting.verdict import judge
from pretrain.storage import upgrade
from pretrain.storage.metrics import Line

HEADING = b"<h1>Pretraining report</h1>"
PACE = {"learning rate": "lr", "gradient norm": "grad_norm", "tokens per second": "tokens_per_s"}


class Picture(NamedTuple):
    title: str
    url: str


def write_report(paths: Sequence[Path], to: Path | None = None, comparison: str = "") -> Path:
    """`comparison` is the table of the study that the runs belong to."""
    paths = [path.expanduser().resolve() for path in paths]
    names = name_sources([(str(path),) for path in paths])
    runs = [ShownRun(path, names[str(path),]) for path in paths]
    own = runs[0].folder.report
    to = _destination(to.expanduser(), own.name) if to else own
    page = _page(runs, comparison)
    try:
        if to == own or comparison:
            upgrade.adopt_run(to.parent)
            ownership.write_text(to, page)
        else:
            files.write_text(to, page)
    except OSError as error:
        command = f"python -m pretrain report {shlex.join(map(str, paths))} --to FILE.html"
        raise UserError(
            f"the report could not be written to {to}: {error.strerror}. "
            f"The run is whole; `{command}` writes it elsewhere."
        ) from None
    return to


def _destination(to: Path, name: str) -> Path:
    """A report replaces only an earlier report."""
    file = to / name if to.is_dir() else to
    if file.is_file() and file.stat().st_size:
        with file.open("rb") as stream:
            if HEADING not in stream.read(1 << 14):
                raise UserError(
                    f"{file} exists and is no earlier report, so it is not replaced. "
                    "Give a new .html file."
                )
    elif file.suffix.lower() not in (".html", ".htm"):
        raise UserError(
            f"the report is a web page, and {file} is not named like one. "
            "Give a name that ends in .html."
        )
    return file


def _page(runs: list[ShownRun], comparison: str) -> str:
    loader = jinja2.FileSystemLoader(Path(__file__).parent / "templates")
    pages = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    pages.globals |= {
        "count": format_count,
        "colour": charts.colour,
        "advise": advise,
        "settings_of": _settings_to_share,
        "judged_part": judged_part,
        "tuning_picture": _tuning_picture,
        "retention_pictures": _retention_pictures,
        "smaller": smaller,
        "REFERENCES": REFERENCES,
    }
    return pages.get_template("report.html.jinja").render(
        runs=runs,
        verdicts=[judge(run) for run in runs],
        comparison=comparison,
        plans=_plan_pictures(runs),
        pace=[Picture(title, _chart(runs, [None], [key])) for title, key in PACE.items()],
        losses=_loss_pictures(runs),
        metrics=[
            Picture(
                f"{task} {score['metric']} on {name}",
                _chart(runs, [name], ["metrics", task, "value"], score["baseline"]),
            )
            for (name, task), score in _latest_scores(runs).items()
        ],
    )


def _settings_to_share(run: ShownRun) -> str:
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


def _plan_pictures(runs: list[ShownRun]) -> list[Picture]:
    """Runs that have one plan share a picture."""
    plans = [run.plan for run in runs]
    firsts = [run for number, run in enumerate(runs) if plans.index(run.plan) == number]
    return [Picture(run.name, charts.stage_plan(run.plan)) for run in firsts]


def _loss_pictures(runs: list[ShownRun]) -> list[Picture]:
    """Each loss in training, and on the first held-out set that its task is scored on."""
    first_sets = {task: name for name, task in reversed(_latest_scores(runs))}
    pictures = []
    for loss in dict.fromkeys(
        loss for run in runs for line in _lines(run) for loss in line["loss"]
    ):
        task = loss.partition(".")[0]
        sets = [None, first_sets[task]] if task in first_sets else [None]
        pictures.append(Picture(f"{loss} loss", _chart(runs, sets, ["loss", loss])))
    return pictures


def _retention_pictures(retention: Retention) -> list[Picture]:
    groups = {"held-out text": retention.of_sets, "your tasks": retention.of_tasks}
    return [
        Picture(
            f"gain over the start on {title}",
            charts.gains_by_stage(retention.columns, {row.name: row.gains for row in rows}),
        )
        for title, rows in groups.items()
        if rows
    ]


def _tuning_picture(name: str, entry: Entry) -> list[Picture]:
    """None, if the fine-tuning was not validated as it went."""
    sides = {"model": entry, "baseline": entry.get("baseline", {})}
    scores = {
        side: [(point["step"], 100 * (point["score"] or 0)) for point in own["curve"]]
        for side, own in sides.items()
        if own.get("curve")
    }
    return [Picture(f"{name}, dev score", charts.fine_tuning(scores))] if scores else []


def _lines(run: ShownRun) -> list[Line]:
    return [line for line in run.lines if line["split"] != "test"]


def _latest_scores(runs: list[ShownRun]) -> dict[tuple[str, str], dict[str, Any]]:
    """By held-out set and task."""
    return {
        (line["set"], task): score
        for run in runs
        for line in _lines(run)
        for task, score in line.get("metrics", {}).items()
    }


def _chart(
    runs: list[ShownRun], sets: Sequence[str | None], keys: list[str], guess: float | None = None
) -> str:
    """The value under `keys` in the lines of each validation set. The set None is training."""
    curves = []
    for number, run in enumerate(runs):
        fork = run.parent.tokens if run.parent else None
        for name in sets:
            lines = [line for line in _lines(run) if line.get("set") == name]
            values = [(line["tokens"], _under(line, keys)) for line in lines]
            points = [(tokens, value) for tokens, value in values if value is not None]
            curves.append(charts.Curve(points, charts.colour(number), name is not None, fork))
    return charts.curves(curves, runs[0].plan, guess)


def _under(value: Any, keys: list[str]) -> Any:
    for key in keys:
        value = None if value is None else value.get(key)
    return value
