"""A study's table: means and spreads over seeds, and which differences stand out from the noise."""

import statistics
import textwrap
import warnings
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from data_utils.support.console import table
from pretrain.reporting import smaller
from pretrain.reporting.measures import LEAST_CHANGE, Track, tracks
from pretrain.reporting.runs import FINAL, ShownRun, one_line
from pretrain.storage.metrics import Results, entries

START = "(starting model)"
GUESS = "(trivial guess)"
APART = " (as in "
SIGNIFICANCE = 0.05
Columns = dict[str, list[float]]  # a value for each seed
Samples = dict[str, Columns]  # by variant
LAST_COLUMNS = {"forgot": 1, "score": 2}  # by the last word of their names

LEGEND = (
    "Means ± standard deviations over seeds. A * marks a difference from the first variant in that "
    f"column that is beyond the noise (Welch's t-test, p < {SIGNIFICANCE}); one comparison in "
    "twenty gets it by chance. The trivial guess is the commonest answer, the mean or, for masked "
    "tokens, their frequencies."
)
APART_LEGEND = (
    f"Columns with{APART}...) were measured with that variant's tokenizer or task options. They "
    "cannot be compared with the other columns; fine-tuning scores can."
)
ONE_SEED = "With one seed the noise is unknown, so no difference can be told from it. Add seeds."


@dataclass
class Variant:
    runs: list[ShownRun]  # There is one for each seed, scored as all other variants' were.
    # The tasks that it measures in another way than the reference, and the first variant to do so.
    apart: dict[str, str] = field(default_factory=dict)


def collect(variants: dict[str, Variant], start_results: Results) -> Samples:
    samples: Samples = {name: defaultdict(list) for name in (GUESS, START, *variants)}
    every = [run for variant in variants.values() for run in variant.runs]
    sets = {track.held_out for run in every for track in tracks(run.lines, run.kept_step)}
    for name, variant in variants.items():
        # The first variant that has a task speaks for the starting model.
        known_at_start = set(samples[START])
        for run in variant.runs:
            for track in tracks(run.lines, run.kept_step):
                task = _name_of(track, variant, with_set=len(sets) > 1)
                column = f"{task} {track.latest.metric}"
                samples[GUESS].setdefault(column, [track.latest.baseline])
                _add(samples[name], column, next(reversed(track.ends.values()), None))
                _add(samples[name], f"{task} forgot", track.forgotten(run.plan, run.pretrained))
                if track.start and run.has_own_start and column not in known_at_start:
                    _add(samples[START], column, track.start.value)
            for column, entry in _scored(run.results.get(FINAL, {})).items():
                _add(samples[name], column, entry["score"])
                if "majority" in entry.get("references", {}):
                    samples[GUESS].setdefault(column, [entry["references"]["majority"]])
            # A student that does its task already is not fine-tuned, and has no such results.
            for forms in [] if run.results else smaller.comparisons_of(run):
                column = f"{forms['task']} {'test score' if forms['part'] == 'test' else 'score'}"
                scores = {form["name"]: form["score"] for form in forms["forms"]}
                _add(samples[name], column, scores[smaller.STUDENT] if forms["task"] else None)
    for column, entry in _scored(start_results).items():
        for seed in entry["seeds"]:
            _add(samples[START], column, seed["score"])
    return samples


def _name_of(track: Track, variant: Variant, *, with_set: bool) -> str:
    name = f"{track.held_out}: {track.task}" if with_set else track.task
    return f"{name}{APART}{variant.apart[track.task]})" if track.task in variant.apart else name


def _scored(results: Results) -> dict[str, dict[str, Any]]:
    """The entry of each dev and test set, by its column."""
    found = entries(results)
    tests = {f"{task} test score": one["test"] for task, one in found.items() if "test" in one}
    return {f"{task} score": entry for task, entry in found.items()} | tests


def _add(columns: Columns, column: str, value: float | None) -> None:
    if value is not None:
        columns[column].append(value)


def _is_beyond_noise(ours: list[float], theirs: list[float]) -> bool:
    """Welch's t-test. One seed shows no spread, so nothing can be told from it."""
    from scipy import stats

    difference = statistics.mean(ours) - statistics.mean(theirs)
    if abs(difference) <= LEAST_CHANGE or min(len(ours), len(theirs)) < 2:
        return False
    with warnings.catch_warnings(action="ignore"):  # A column may have no spread at all.
        return bool(stats.ttest_ind(ours, theirs, equal_var=False).pvalue < SIGNIFICANCE)


def format_comparison(samples: Samples, how_scored: str = "") -> str:
    variants = [name for name in samples if name not in (GUESS, START)]
    references: dict[str, str] = {}  # the first variant that has each column
    for name in variants:
        references |= {column: name for column in samples[name] if column not in references}
    columns = sorted(references, key=lambda column: LAST_COLUMNS.get(column.split()[-1], 0))

    rows = []
    verdicts = []
    for name, own in samples.items():
        compared = [one for one in columns if one in own and name not in (GUESS, references[one])]
        noisy = [
            column
            for column in compared
            if not _is_beyond_noise(own[column], samples[references[column]][column])
        ]
        marks = {column: "*" for column in compared if column not in noisy}
        rows.append([name, *(_cell(own.get(one)) + marks.get(one, " ") for one in columns)])
        if noisy:
            verdicts.append(f"{name}: within the noise on {', '.join(noisy)}.")
    if all(len(values) < 2 for name in variants for values in samples[name].values()):
        verdicts = [ONE_SEED]

    apart = APART_LEGEND if any(APART in column for column in columns) else ""
    notes = filter(None, [LEGEND, how_scored, apart, *verdicts])
    header = ["variant", *(f"{one_line(column)} " for column in columns)]
    wrapped = [textwrap.fill(note, 120, subsequent_indent="  ") for note in notes]
    return "\n".join([table(header, rows), "", *wrapped])


def _cell(values: list[float] | None) -> str:
    if not values:
        return "-"
    mean = f"{statistics.mean(values):.3f}"
    return f"{mean} ± {statistics.stdev(values):.3f}" if len(values) > 1 else mean
