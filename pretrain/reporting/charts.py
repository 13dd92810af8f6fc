"""The report's pictures, drawn by matplotlib. Each is returned as a data URL of an SVG."""

import base64
import io
import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, FormatStrFormatter, MaxNLocator

from pretrain.planning.spec import PlanSummary
from pretrain.reporting.runs import one_line

COLOURS = ["#2563eb", "#dc2626", "#059669", "#d97706", "#7c3aed", "#0891b2", "#db2777", "#57534e"]
GREY = "#6b7280"
MOST_POINTS = 400
LONGEST_LABEL = 16
Point = tuple[float, float]
STYLE: Any = {
    "font.size": 9,
    "svg.fonttype": "none",  # The browser sets the text, in any script.
    "text.parse_math": False,  # A $ in a user's name is a $.
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#9ca3af",
    "legend.frameon": False,
}


@dataclass(frozen=True)
class Curve:
    points: Sequence[Point]  # tokens and value
    colour: str
    held_out: bool = False
    fork: int | None = None  # the tokens at which its run branched off


def colour(number: int) -> str:
    return COLOURS[number % len(COLOURS)]


def picture(draw: Callable[[Axes], None], height: float = 2.5) -> str:
    # matplotlib warns of the glyphs that its fonts lack, though the browser draws them.
    with matplotlib.rc_context(STYLE), warnings.catch_warnings(action="ignore"):
        figure = Figure(figsize=(4.4, height), layout="constrained")
        draw(figure.subplots())
        svg = io.BytesIO()
        figure.savefig(svg, format="svg", metadata={"Date": None, "Creator": None})
    return f"data:image/svg+xml;base64,{base64.b64encode(svg.getvalue()).decode()}"


def curves(lines: Sequence[Curve], plan: PlanSummary, guess: float | None = None) -> str:
    """Values over a run's tokens, with a dashed line at a trivial guess's."""

    def draw(axes: Axes) -> None:
        _lay_out_tokens(axes, plan)
        for line in (line for line in lines if line.points):
            tokens, values = zip(*_thinned(line.points), strict=True)
            style: dict[str, Any] = {"alpha": 0.65}
            if line.held_out or len(tokens) == 1:
                style = {"marker": "o", "markersize": 3.5}
            axes.plot(tokens, values, color=line.colour, linewidth=1.2, clip_on=False, **style)
            if line.fork is not None:
                axes.axvline(line.fork, color=line.colour, linestyle=":", linewidth=1.2, gid="fork")
        if guess is not None:
            axes.axhline(guess, color=GREY, linestyle="--", linewidth=0.9)
        axes.yaxis.set_major_formatter(FormatStrFormatter("%g"))

    return picture(draw)


def stage_plan(plan: PlanSummary) -> str:
    """A lane for each task. A bar's thickness is the task's share of the stage's steps."""
    stages = plan["stages"]
    entries = [entry for stage in stages for entry in (*stage["always"], *stage["tasks"])]
    tasks = list(dict.fromkeys("+".join(entries).split("+")))

    def draw(axes: Axes) -> None:
        _lay_out_tokens(axes, plan)
        start = 0
        middles = []
        for stage in stages:
            tokens = stage["tokens"]
            for lane, task in enumerate(tasks):
                own = sum(n for entry, n in stage["tasks"].items() if task in entry.split("+"))
                share = 1 if task in stage["always"] else own / tokens
                if share:
                    axes.barh(lane, tokens, 0.8 * share, start, color=colour(lane), ec="white")
            middles.append(start + tokens / 2)
            start += tokens
        axes.set_yticks(range(len(tasks)), tasks)
        axes.set_ylim(len(tasks) - 0.5, -0.5)
        top = axes.secondary_xaxis("top")
        names = [_label(stage["name"]) for stage in stages]
        top.set_xticks(middles, names, rotation=0 if len(stages) < 5 else 90)
        top.tick_params(length=0)

    return picture(draw, height=1.1 + 0.32 * len(tasks))


def gains_by_stage(columns: Sequence[str], gains: Mapping[str, Sequence[float | None]]) -> str:
    """A line for each set or task, of its gain over the start after each stage."""

    def draw(axes: Axes) -> None:
        lines = []
        for number, values in enumerate(gains.values()):
            known = [(place, value) for place, value in enumerate(values) if value is not None]
            places, heights = zip(*known or [(0, math.nan)], strict=True)
            lines += axes.plot(places, heights, color=colour(number), marker="o")
        axes.axhline(0, color=GREY, linestyle="--", linewidth=0.9)
        axes.set_xticks(range(len(columns)), list(map(_label, columns)))
        axes.legend(lines, list(map(_label, gains)))

    return picture(draw)


def fine_tuning(scores: Mapping[str, Sequence[Point]]) -> str:
    """The dev score of each model, by the steps of its fine-tuning."""

    def draw(axes: Axes) -> None:
        for number, (name, points) in enumerate(scores.items()):
            steps, values = zip(*points, strict=True)
            axes.plot(steps, values, color=colour(number), marker="o", markersize=3.5, label=name)
        axes.set_xlabel("steps")
        axes.legend()

    return picture(draw)


def _label(name: str) -> str:
    return one_line(name)[:LONGEST_LABEL]


def _lay_out_tokens(axes: Axes, plan: PlanSummary) -> None:
    """An axis of the run's tokens, with a band for every other stage."""
    start = 0
    for number, stage in enumerate(plan["stages"]):
        end = start + stage["tokens"]
        axes.axvspan(start, end, color="#eef1f5" if number % 2 else "white", zorder=0)
        start = end
    axes.xaxis.set_major_locator(MaxNLocator(5))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.set_xlabel("tokens")
    axes.margins(x=0)


def _thinned(points: Sequence[Point]) -> Sequence[Point]:
    """Both ends, and the lowest and highest point of each stretch, so that every spike stays."""
    size = 2 * len(points) // MOST_POINTS + 1
    stretches = [points[start : start + size] for start in range(0, len(points), size)]
    lows = [min(stretch, key=itemgetter(1)) for stretch in stretches]
    highs = [max(stretch, key=itemgetter(1)) for stretch in stretches]
    return sorted({points[0], *lows, *highs, points[-1]})
