"""One self-contained HTML page about a run, or several overlaid. It only reads, so it works while a run is going."""

import os
from collections.abc import Callable, Sequence
from html import escape
from operator import itemgetter
from pathlib import Path
from typing import Any

from data_utils.support.files import write_text
from data_utils.support.options import format_count
from glue_eval.scoring.results import format_results
from pretrain.handoff import read_results
from pretrain.reporting import charts
from pretrain.storage.history import Line, read_metrics, stage_table
from pretrain.storage.run_folder import RunFolder

STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1f2937; background: #fff; max-width: 1200px; margin: auto;
       padding: 8px 16px 48px; overflow-wrap: anywhere }
h1 { margin-bottom: 4px } h2 { margin: 32px 0 4px; border-bottom: 1px solid #e5e7eb } h3 { margin: 16px 0 4px }
p { margin: 4px 0; color: #4b5563 }
.grid { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(100%, 340px), 1fr)); gap: 12px 20px }
figure { margin: 8px 0 0 } figcaption { font-weight: 600 } img { width: 100% }
.wide, pre { overflow-x: auto } pre { background: #f8fafc; padding: 12px; font-size: 13px }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; white-space: nowrap }
th, td { padding: 3px 10px; text-align: right; border-bottom: 1px solid #e5e7eb }
:is(th, td):nth-child(-n + 3) { text-align: left }
@media (max-width: 600px) { table, pre { font-size: 11px } th, td { padding: 3px 4px } }
"""


class ShownRun:
    def __init__(self, path: Path, name: str, colour: str) -> None:
        self.folder, self.name, self.colour = RunFolder(path), name, colour
        self.plan: dict[str, Any] = self.folder.record()["plan"]
        self.lines = read_metrics(self.folder.metrics)

    def curve(self, held_out: str | None, value: Callable[[Line], float | None]) -> charts.Curve:
        """A value from the training lines, or from those of a validation set."""
        lines = [line for line in self.lines if line["split"] != "test" and line.get("set") == held_out]
        points = [(line["tokens"], found) for line in lines if (found := value(line)) is not None]
        return charts.Curve(points, self.colour, held_out is not None)

    def status(self) -> str:
        done = max((line["tokens"] for line in self.lines), default=0)
        state = "finished" if done >= self.plan["tokens"] else "unfinished"
        return (
            f'<p><span style="color: {self.colour}">&#9632;</span> <b>{escape(self.name)}</b>: {state}, '
            f"{format_count(done)} of {format_count(self.plan['tokens'])} tokens</p>"
        )


def write_report(paths: Sequence[Path], to: Path | None = None) -> Path:
    paths = [path.expanduser().resolve() for path in paths]
    parent = os.path.commonpath([path.parent for path in paths])
    runs = [ShownRun(path, os.path.relpath(path, parent), charts.colour(number)) for number, path in enumerate(paths)]
    title = runs[0].name if len(runs) == 1 else f"{len(runs)} runs"
    page = [
        '<!doctype html><html lang="en"><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"<title>{escape(title)}</title><style>{STYLE}</style><h1>Pretraining report</h1>",
        *(run.status() for run in runs),
        *_plans(runs),
        *_stage_tables(runs),
        *_curves(runs),
        *_fine_tuning(runs),
        "<h2>Settings</h2>",
        *(_settings(run) for run in runs),
    ]
    to = to or runs[0].folder.report
    if to.is_dir():
        to /= runs[0].folder.report.name
    write_text(to, "\n".join(page) + "\n</html>\n")
    return to


def _grid(images: list[str]) -> str:
    return f'<div class="grid">{"".join(images)}</div>'


def _heading(run: ShownRun, runs: list[ShownRun]) -> str:
    return f"<h3>{escape(run.name)}</h3>" if len(runs) > 1 else ""


def _plans(runs: list[ShownRun]) -> list[str]:
    distinct = [run for number, run in enumerate(runs) if run.plan not in [other.plan for other in runs[:number]]]
    images = [charts.stage_plan(run.name, run.plan) for run in distinct]
    for title, key in (("learning rate", "lr"), ("tokens per second", "tokens_per_s")):
        images.append(_chart(title, runs, [None], itemgetter(key)))
    return ["<h2>Plan and pace</h2><p>A bar's thickness is its task's share of the stage's steps.</p>", _grid(images)]


def _stage_tables(runs: list[ShownRun]) -> list[str]:
    parts = [
        "<h2>Learning and forgetting</h2><p>Held-out scores at each stage's end, beside a trivial baseline. "
        '"Forgot" is the fall from the best earlier stage since the task was first trained.</p>'
    ]
    for run in runs:
        header, rows = stage_table(run.lines, run.plan)
        cells = [
            [f"<th>{escape(name)}</th>" for name in header],
            *([f"<td>{escape(c)}</td>" for c in row] for row in rows),
        ]
        body = "".join(f"<tr>{''.join(row)}</tr>" for row in cells)
        parts += [_heading(run, runs), f'<div class="wide"><table>{body}</table></div>']
    return parts


def _chart(
    title: str,
    runs: list[ShownRun],
    sets: list[str | None],
    value: Callable[[Line], Any],
    baseline: float | None = None,
) -> str:
    lines = [run.curve(held_out, value) for run in runs for held_out in sets]
    return charts.curves(title, lines, runs[0].plan["stages"], baseline)


def _curves(runs: list[ShownRun]) -> list[str]:
    lines = [line for run in runs for line in run.lines if line["split"] != "test"]
    scores = {(line["set"], task): score for line in lines for task, score in line.get("metrics", {}).items()}
    first_set = [name for name, _ in scores][:1]

    def loss(task: str) -> str:
        return _chart(f"{task} loss", runs, [None, *first_set], lambda line: line["loss"].get(task))

    def metric(name: str, task: str) -> str:
        title, baseline = f"{task} {scores[name, task]['metric']} on {name}", scores[name, task]["baseline"]
        return _chart(title, runs, [name], lambda line: line["metrics"].get(task, {}).get("value"), baseline)

    return [
        "<h2>Losses</h2><p>Lines are training; dots, the first validation set. Bands are the first run's stages.</p>",
        _grid([loss(task) for task in dict.fromkeys(task for line in lines for task in line["loss"])]),
        "<h2>Held-out metrics</h2><p>The dashed line is the baseline.</p>",
        _grid([metric(name, task) for name, task in scores]),
    ]


def _fine_tuning(runs: list[ShownRun]) -> list[str]:
    parts = [
        f"<h3>{escape(run.name)}: {escape(stage)}</h3><pre>{escape(format_results(results))}</pre>"
        for run in runs
        for stage, results in read_results(run.folder).items()
    ]
    return ["<h2>Fine-tuning</h2>", *parts] if parts else []


def _settings(run: ShownRun) -> str:
    text = run.folder.config.read_text(encoding="utf-8") if run.folder.config.exists() else ""
    return f"<details><summary>{escape(run.name)}</summary><pre>{escape(text)}</pre></details>"
