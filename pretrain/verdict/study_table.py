"""A study's table: the means over seeds, and which differences are beyond the noise."""

import statistics
from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np

from data_utils.support import markdown
from glue_eval.scoring.gain import Gain, Scores, compare
from glue_eval.scoring.results import Results, SetResult
from pretrain.verdict.retention import tracks
from pretrain.verdict.runs import FINAL, STUDENT, RunView

START = "(starting model)"
GUESS = "(trivial guess)"
APART = " (as in "
SeedValues = dict[str, list[float]]  # By column.
Samples = dict[str, SeedValues]  # By variant.
LAST_COLUMNS = {"forgot": 1, "score": 2}  # By the last word of their names.

LEGEND = (
    "Means ± standard deviations over seeds. A * marks a difference from the first variant in that "
    "column whose 95% interval, over the paired seeds, excludes zero; one comparison in "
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
    runs: list[RunView]  # One for each seed, scored in the same way as the other variants.
    # The tasks that it measures in another way than the reference, and the first variant to do so.
    apart: dict[str, str] = field(default_factory=dict)


def collect(variants: dict[str, Variant], start_results: Results) -> Samples:
    """Gather each seed's value in each column, for the variants, the start and a trivial guess."""
    samples: Samples = {name: defaultdict(list) for name in (GUESS, START, *variants)}
    every = [run for variant in variants.values() for run in variant.runs]
    sets = {track.held_out for run in every for track in tracks(run)}
    for name, variant in variants.items():
        # The first variant that has a task provides the starting model's score on it.
        known_at_start = set(samples[START])
        for run in variant.runs:
            for track in tracks(run):
                task = f"{track.held_out}: {track.task}" if len(sets) > 1 else track.task
                if track.task in variant.apart:
                    task += f"{APART}{variant.apart[track.task]})"
                column = f"{task} {track.latest.metric}"
                samples[GUESS].setdefault(column, [track.latest.baseline])
                _add(samples[name], column, next(reversed(track.ends.values()), None))
                _add(samples[name], f"{task} forgot", track.forgotten)
                if track.start and run.has_own_start and column not in known_at_start:
                    _add(samples[START], column, track.start.value)
            for column, entry in _scored(run.results.get(FINAL, Results())).items():
                _add(samples[name], column, entry.score)
                if "majority" in entry.references:
                    samples[GUESS].setdefault(column, [entry.references["majority"]])
            # A student that already does its task is not fine-tuned, and has no such results.
            for found in [] if run.results else run.student_comparisons(run.exported_step):
                student = next(form for form in found.forms if form.name == STUDENT)
                score = student.score if found.task else None
                _add(samples[name], _column(str(found.task), found.part), score)
    for column, entry in _scored(start_results).items():
        for seed in entry.seeds:
            _add(samples[START], column, seed.score)
    return samples


def _column(task: str, role: str) -> str:
    return f"{task} test score" if role == "test" else f"{task} score"


def _scored(results: Results) -> dict[str, SetResult]:
    return {_column(name, role): entry for name, role, entry in results.sets()}


def _add(columns: SeedValues, column: str, value: float | None) -> None:
    if value is not None:
        columns[column].append(value)


def _gain(ours: list[float], theirs: list[float]) -> Gain:
    """Pair the values by seed. The start may have been fine-tuned with more or fewer seeds."""
    seeds = min(len(ours), len(theirs))
    return compare(*(Scores(np.array(side[:seeds])[:, None]) for side in (ours, theirs)))


def study_markdown(samples: Samples, how_scored: str = "") -> str:
    """Return the table with its legend. `how_scored` is a note on how the runs were validated."""
    variants = [name for name in samples if name not in (GUESS, START)]
    references: dict[str, str] = {}  # The first variant that has each column.
    for name in variants:
        references |= {column: name for column in samples[name] if column not in references}
    columns = sorted(references, key=lambda column: LAST_COLUMNS.get(column.split()[-1], 0))

    rows, notes = [], []
    for name, own in samples.items():
        verdicts = {
            column: _gain(own[column], samples[references[column]][column]).verdict
            for column in columns
            if column in own and name not in (GUESS, references[column])
        }
        marks = {column: "*" for column in verdicts if verdicts[column] in ("better", "worse")}
        rows.append([name, *(_cell(own.get(key)) + marks.get(key, "") for key in columns)])
        if noisy := [column for column in verdicts if column not in marks]:
            notes.append(f"{name}: within the noise on {', '.join(noisy)}.")
    if all(len(values) < 2 for name in variants for values in samples[name].values()):
        notes = [ONE_SEED]

    apart = APART_LEGEND if any(APART in column for column in columns) else ""
    table = markdown.table(["variant", *columns], rows, left=1 + len(columns))
    return markdown.join(table, *map(markdown.escape, [LEGEND, how_scored, apart, *notes]))


def _cell(values: list[float] | None) -> str:
    if not values:
        return "-"
    mean = f"{statistics.mean(values):.3f}"
    return f"{mean} ± {statistics.stdev(values):.3f}" if len(values) > 1 else mean
