"""A study's table: means and spreads over seeds, and which differences stand out from the noise."""

import statistics
import textwrap
import warnings
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from data_utils.support.console import table
from pretrain.reporting.measures import LEAST_CHANGE, tracks
from pretrain.reporting.runs import FINAL, ShownRun, one_line
from pretrain.storage.metrics import Results, entries

START = "(starting model)"
APART = " (as in "
SIGNIFICANCE = 0.05
Samples = dict[str, dict[str, list[float]]]  # by variant and column, a value for each seed


@dataclass
class Variant:
    runs: list[
        ShownRun
    ]  # one for each seed, with lines that were scored as all other variants' were
    apart: dict[str, str] = field(
        default_factory=dict
    )  # tasks that it measures in another way, and who did so first


def collect(variants: dict[str, Variant], start_results: Results) -> Samples:
    samples: Samples = {name: defaultdict(list) for name in (START, *variants)}
    every = [run for variant in variants.values() for run in variant.runs]
    several_sets = (
        len({track.held_out for run in every for track in tracks(run.lines, run.kept_step)}) > 1
    )
    for name, variant in variants.items():
        known_at_start = set(
            samples[START]
        )  # the first variant that has a task speaks for the starting model
        for run in variant.runs:
            for track in tracks(run.lines, run.kept_step):
                task = f"{track.held_out}: " * several_sets + track.task
                task += (
                    f"{APART}{variant.apart[track.task]})" if track.task in variant.apart else ""
                )
                column = f"{task} {track.latest.metric}"
                _add(samples[name], column, next(reversed(track.ends.values()), None))
                _add(samples[name], f"{task} forgot", track.forgotten(run.plan, run.pretrained))
                if track.start and run.has_own_start and column not in known_at_start:
                    _add(samples[START], column, track.start.value)
            for task, entry in _scored(run.results.get(FINAL, {})).items():
                _add(samples[name], f"{task} score", entry["score"])
    for task, entry in _scored(start_results).items():
        for seed in entry["seeds"]:
            _add(samples[START], f"{task} score", seed["score"])
    return samples


def _scored(results: Results) -> dict[str, dict[str, Any]]:
    found = entries(results)
    return found | {
        f"{task} test": entry["test"] for task, entry in found.items() if "test" in entry
    }


def _add(columns: dict[str, list[float]], column: str, value: float | None) -> None:
    if value is not None:
        columns[column].append(value)


def beyond_noise(a: list[float], b: list[float]) -> bool:
    """Welch's t-test. One seed shows no spread, so nothing can be told from it."""
    from scipy import stats

    if abs(statistics.mean(a) - statistics.mean(b)) <= LEAST_CHANGE:
        return False
    with warnings.catch_warnings(action="ignore"):  # a column with no spread at all
        return min(len(a), len(b)) > 1 and bool(
            stats.ttest_ind(a, b, equal_var=False).pvalue < SIGNIFICANCE
        )


def format_comparison(samples: Samples, how_scored: str = "") -> str:
    variants = [name for name in samples if name != START]
    columns = list(dict.fromkeys(column for name in variants for column in samples[name]))
    columns.sort(key=lambda column: {"forgot": 1, "score": 2}.get(column.split()[-1], 0))
    references = {
        column: next(name for name in variants if column in samples[name]) for column in columns
    }
    rows, verdicts = [], []
    for name, own in samples.items():
        compared = [column for column in columns if column in own and references[column] != name]
        clear = [
            column
            for column in compared
            if beyond_noise(own[column], samples[references[column]][column])
        ]
        rows.append(
            [
                name,
                *(_cell(own.get(column)) + ("*" if column in clear else " ") for column in columns),
            ]
        )
        if noise := [column for column in compared if column not in clear]:
            verdicts.append(f"{name}: within the noise on {', '.join(noise)}.")
    if all(len(values) < 2 for name in variants for values in samples[name].values()):
        verdicts = [
            "With one seed the noise is unknown, so no difference here can be told from it. Add seeds."
        ]
    note = (
        "Means ± standard deviations over seeds. A * marks a difference from the first variant in that column that is "
        f"beyond the noise (Welch's t-test, p < {SIGNIFICANCE}); one comparison in twenty gets it by chance."
    )
    apart = (
        f"Columns with{APART}...) were measured with that variant's tokenizer or task options. They cannot be compared "
        "with the other columns; fine-tuning scores can."
    ) * any(APART in column for column in columns)
    notes = [
        textwrap.fill(text, 120, subsequent_indent="  ")
        for text in (note, how_scored, apart, *verdicts)
        if text
    ]
    return "\n".join(
        [table(["variant", *(f"{one_line(column)} " for column in columns)], rows), "", *notes]
    )


def _cell(values: list[float] | None) -> str:
    if not values:
        return "-"
    return f"{statistics.mean(values):.3f}" + (
        f" ± {statistics.stdev(values):.3f}" if len(values) > 1 else ""
    )
