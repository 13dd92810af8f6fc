"""The report's pictures, drawn by matplotlib as SVG."""

import base64
import io
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, FormatStrFormatter, MaxNLocator

from pretrain.planning.spec import PlanSummary
from pretrain.reporting.runs import one_line

COLOURS = [
    "#2563eb",
    "#dc2626",
    "#059669",
    "#d97706",
    "#7c3aed",
    "#0891b2",
    "#db2777",
    "#65a30d",
    "#57534e",
]
MOST_POINTS = 400
Point = tuple[float, float]  # tokens, value
STYLE: Any = {
    "font.size": 9,
    "svg.fonttype": "none",  # the browser sets the text, in any script
    "text.parse_math": False,  # a $ in a user's name is a $
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#9ca3af",
}


@dataclass(frozen=True)
class Curve:
    points: Sequence[Point]
    colour: str
    held_out: bool = False
    fork: int | None = None  # the tokens at which its run branched off


def colour(number: int) -> str:
    return COLOURS[number % len(COLOURS)]


def thinned(points: Sequence[Point]) -> Sequence[Point]:
    """Both ends, and the lowest and the highest point of each stretch between them, so that every spike stays."""
    size = 2 * len(points) // MOST_POINTS + 1
    stretches = (points[start : start + size] for start in range(0, len(points), size))
    extremes = {
        pick(stretch, key=lambda point: point[1]) for stretch in stretches for pick in (min, max)
    }
    return sorted({points[0], *extremes, points[-1]})


def _picture(plan: PlanSummary, height: float, draw: Callable[[Axes], None]) -> str:
    """A data URL of axes over the run's tokens, with a band for every other stage."""
    with (
        matplotlib.rc_context(STYLE),
        warnings.catch_warnings(action="ignore"),
    ):  # of glyphs that we never draw
        figure = Figure(figsize=(4.4, height), layout="constrained")
        axes, start = figure.subplots(), 0
        for number, stage in enumerate(plan["stages"]):
            axes.axvspan(
                start,
                start := start + stage["tokens"],
                color="#eef1f5" if number % 2 else "white",
                zorder=0,
            )
        axes.xaxis.set_major_locator(MaxNLocator(5))
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.set_xlabel("tokens")
        axes.margins(x=0)
        draw(axes)
        figure.savefig(svg := io.BytesIO(), format="svg", metadata={"Date": None, "Creator": None})
    return f"data:image/svg+xml;base64,{base64.b64encode(svg.getvalue()).decode()}"


def curves(lines: Sequence[Curve], plan: PlanSummary, baseline: float | None = None) -> str:
    def draw(axes: Axes) -> None:
        for line in filter(lambda line: line.points, lines):
            tokens, values = zip(*thinned(line.points), strict=True)
            dotted = line.held_out or len(tokens) == 1
            style: dict[str, Any] = (
                {"marker": "o", "markersize": 3.5} if dotted else {"alpha": 0.65}
            )
            axes.plot(tokens, values, color=line.colour, linewidth=1.2, clip_on=False, **style)
            if line.fork is not None:
                axes.axvline(line.fork, color=line.colour, linestyle=":", linewidth=1.2, gid="fork")
        if baseline is not None:
            axes.axhline(baseline, color="#6b7280", linestyle="--", linewidth=0.9)
        axes.yaxis.set_major_formatter(FormatStrFormatter("%g"))

    return _picture(plan, 2.5, draw)


def stage_plan(plan: PlanSummary) -> str:
    """A lane for each task; a bar's thickness is the task's share of the stage's steps."""
    stages = plan["stages"]
    tasks = list(
        dict.fromkeys(
            [*plan["always"], *(t for s in stages for key in s["tasks"] for t in key.split("+"))]
        )
    )

    def draw(axes: Axes) -> None:
        start, middles = 0, []
        for stage in stages:
            for lane, task in enumerate(tasks):
                own = sum(
                    tokens for key, tokens in stage["tasks"].items() if task in key.split("+")
                )
                if share := 1 if task in plan["always"] else own / stage["tokens"]:
                    axes.barh(
                        lane,
                        stage["tokens"],
                        0.8 * share,
                        start,
                        color=colour(lane),
                        edgecolor="white",
                    )
            middles.append(start + stage["tokens"] / 2)
            start += stage["tokens"]
        axes.set_yticks(range(len(tasks)), tasks)
        axes.set_ylim(len(tasks) - 0.5, -0.5)
        top = axes.secondary_xaxis("top")
        names = [one_line(stage["name"])[:16] for stage in stages]
        top.set_xticks(middles, names, rotation=0 if len(stages) < 5 else 90)
        top.tick_params(length=0)

    return _picture(plan, 1.1 + 0.32 * len(tasks), draw)
