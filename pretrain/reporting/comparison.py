"""A study's table: means and spreads over seeds, and which differences stand out from the noise."""

import statistics
import textwrap
import warnings
from collections import defaultdict
from pathlib import Path

from data_utils.support.console import table
from pretrain.reporting.runs import ShownRun
from pretrain.storage.history import FINAL, Results, entries, tracks

START = "(starting model)"
SIGNIFICANCE = 0.05
Samples = dict[str, dict[str, list[float]]]  # by variant and column, a value for each seed


def collect(folders: dict[str, list[Path]], start_results: Results) -> Samples:
    samples: Samples = {name: defaultdict(list) for name in (START, *folders)}
    for name, paths in folders.items():
        known_at_start = set(samples[START])  # the first variant that has a task speaks for the starting model
        for run in map(ShownRun, paths):
            found = tracks(run.lines)
            several_sets = len({track.held_out for track in found}) > 1
            for track in found:
                task = f"{track.held_out}: " * several_sets + track.task
                column = f"{task} {track.metric}"
                _add(samples[name], column, track.last)
                _add(samples[name], f"{task} forgot", track.forgotten(run.plan))
                _add(samples[START], column, None if column in known_at_start else track.start)
            for task, entry in entries(run.results.get(FINAL, {})).items():
                _add(samples[name], f"{task} score", entry["score"])
    for task, entry in entries(start_results).items():
        for seed in entry["seeds"]:
            _add(samples[START], f"{task} score", seed["score"])
    return samples


def _add(columns: dict[str, list[float]], column: str, value: float | None) -> None:
    if value is not None:
        columns[column].append(value)


def beyond_noise(a: list[float], b: list[float]) -> bool:
    """Welch's t-test. One seed shows no spread, so nothing can be told from it."""
    from scipy import stats

    with warnings.catch_warnings(action="ignore"):  # a column with no spread at all
        return min(len(a), len(b)) > 1 and bool(stats.ttest_ind(a, b, equal_var=False).pvalue < SIGNIFICANCE)


def format_comparison(samples: Samples) -> str:
    variants = [name for name in samples if name != START]
    columns = list(dict.fromkeys(column for name in variants for column in samples[name]))
    columns.sort(key=lambda column: {"forgot": 1, "score": 2}.get(column.split()[-1], 0))
    references = {column: next(name for name in variants if column in samples[name]) for column in columns}
    rows, verdicts = [], []
    for name, own in samples.items():
        compared = [column for column in columns if column in own and references[column] != name]
        clear = [column for column in compared if beyond_noise(own[column], samples[references[column]][column])]
        rows.append([name, *(_cell(own.get(column)) + ("*" if column in clear else " ") for column in columns)])
        if noise := [column for column in compared if column not in clear]:
            verdicts.append(f"{name}: within the noise on {', '.join(noise)}.")
    if all(len(values) < 2 for name in variants for values in samples[name].values()):
        verdicts = ["With one seed the noise is unknown, so no difference here can be told from it. Add seeds."]
    note = (
        "Means ± standard deviations over seeds. A * marks a difference from the first variant in that column that is "
        f"beyond the noise (Welch's t-test, p < {SIGNIFICANCE}); one comparison in twenty gets it by chance."
    )
    notes = [textwrap.fill(text, 120, subsequent_indent="  ") for text in (note, *verdicts)]
    return "\n".join([table(["variant", *(f"{column} " for column in columns)], rows), "", *notes])


def _cell(values: list[float] | None) -> str:
    if not values:
        return "-"
    return f"{statistics.mean(values):.3f}" + (f" ± {statistics.stdev(values):.3f}" if len(values) > 1 else "")
