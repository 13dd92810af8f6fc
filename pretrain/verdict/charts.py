"""The report's charts. Each function returns an SVG from matplotlib, as a data URL."""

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
from matplotlib.ticker import EngFormatter, FormatStrFormatter, MaxNLocator, PercentFormatter

from data_utils.support.markdown import one_line
from pretrain.planning.spec import PlanSummary
from pretrain.serving.forms import Form

COLOURS = ["#2563eb", "#dc2626", "#059669", "#d97706", "#7c3aed", "#0891b2", "#db2777", "#57534e"]
GREY = "#6b7280"
MAX_POINTS = 400
MAX_LABEL_LENGTH = 16
Point = tuple[float, float]
STYLE: Any = {
    "font.size": 9,
    "svg.fonttype": "none",  # The browser renders the text, in any script.
    "text.parse_math": False,  # A $ in a user's name is a $.
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#9ca3af",
    "legend.frameon": False,
}


@dataclass(frozen=True)
class Curve:
    points: Sequence[Point]  # (tokens, value)
    colour: str
    held_out: bool = False
    fork: int | None = None  # The token count at which its run branched off.


def colour(number: int) -> str:
    return COLOURS[number % len(COLOURS)]


def _render(draw: Callable[[Axes], None], height: float = 2.5) -> str:
    # matplotlib warns of the glyphs that its fonts lack, though the browser draws them.
    with matplotlib.rc_context(STYLE), warnings.catch_warnings(action="ignore"):
        figure = Figure(figsize=(4.4, height), layout="constrained")
        draw(figure.subplots())
        svg = io.BytesIO()
        figure.savefig(svg, format="svg", metadata={"Date": None, "Creator": None})
    return f"data:image/svg+xml;base64,{base64.b64encode(svg.getvalue()).decode()}"


def curves(lines: Sequence[Curve], plan: PlanSummary, guess: float | None = None) -> str:
    """Plot values against tokens, with a dashed line at the score of a trivial guess."""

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

    return _render(draw)


def gains_by_stage(columns: Sequence[str], gains: Mapping[str, Sequence[float | None]]) -> str:
    """Plot each set's or task's gain over the start, after each stage."""

    def draw(axes: Axes) -> None:
        lines = []
        for number, values in enumerate(gains.values()):
            known = [(place, value) for place, value in enumerate(values) if value is not None]
            places, heights = zip(*known or [(0, math.nan)], strict=True)
            lines += axes.plot(places, heights, color=colour(number), marker="o")
        axes.axhline(0, color=GREY, linestyle="--", linewidth=0.9)
        axes.set_xticks(range(len(columns)), list(map(_label, columns)))
        axes.legend(lines, list(map(_label, gains)))

    return _render(draw)


def score_against_speed(forms: Sequence[Form]) -> str:
    """Plot each form of a model as a dot whose area shows its size."""
    largest = max(form.megabytes for form in forms)

    def draw(axes: Axes) -> None:
        for number, form in enumerate(forms):
            style: dict[str, Any] = {
                "alpha": 0.7,
                "label": f"{form.name}: {form.megabytes:,.1f} MB",
            }
            area = 120 * form.megabytes / largest
            axes.scatter(form.rows_per_s, 100 * form.score, area, colour(number), **style)
            axes.vlines(form.rows_per_s, 100 * form.low, 100 * form.high, colour(number))
        axes.set(xlabel="rows a second", ylabel="score, with its 95% interval")
        axes.set_xlim(0, 1.1 * max(form.rows_per_s for form in forms))
        axes.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2)

    return _render(draw, height=3)


def accuracy_against_share(points: Sequence[tuple[float, float, float]], target: float) -> str:
    """Plot (share accepted, accuracy, its lower bound), with a dashed line at the `target`."""
    shares, accuracies, lows = zip(*points, strict=True)

    def draw(axes: Axes) -> None:
        axes.plot(shares, accuracies, color=colour(0), label="likely")
        axes.fill_between(shares, lows, accuracies, color=colour(0), alpha=0.15, linewidth=0)
        axes.plot(shares, lows, color=colour(0), linewidth=0.8, linestyle=":", label="promised")
        axes.axhline(target, color=GREY, linestyle="--", linewidth=0.9)
        axes.set(xlabel="share of the rows that is accepted", ylabel="accuracy of those rows")
        axes.set(xlim=(0, 1), ylim=(min(lows[-1], *accuracies, target) - 0.03, 1))
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_formatter(PercentFormatter(1))
        axes.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2)

    return _render(draw, height=3)


def _label(name: str) -> str:
    return one_line(name)[:MAX_LABEL_LENGTH]


def _lay_out_tokens(axes: Axes, plan: PlanSummary) -> None:
    """Label the x axis in tokens, and shade every other stage."""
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
    """Downsample to the ends and each stretch's minimum and maximum, so that spikes remain."""
    size = 2 * len(points) // MAX_POINTS + 1
    stretches = [points[start : start + size] for start in range(0, len(points), size)]
    lows = [min(stretch, key=itemgetter(1)) for stretch in stretches]
    highs = [max(stretch, key=itemgetter(1)) for stretch in stretches]
    return sorted({points[0], *lows, *highs, points[-1]})
