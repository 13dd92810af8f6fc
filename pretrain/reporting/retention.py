"""Measures what a run that was extended with new text has kept of its earlier gains."""

from itertools import pairwise
from typing import NamedTuple

from glue_eval.scoring.results import SetResult
from pretrain.planning.schedule import TASK_STAGE
from pretrain.planning.stages import watched_set
from pretrain.reporting import findings
from pretrain.reporting.measures import Measure, validated_at
from pretrain.reporting.runs import RunView
from pretrain.reporting.verdict import Finding, Heading, Retention, Series
from pretrain.storage.metrics import START

ENOUGH_KEPT = 0.8  # A set that keeps less of its gain than this is called forgotten.


class Period(NamedTuple):
    """A stage that brings new text, together with any later stages that bring none."""

    name: str
    last_step: int
    own_set: str | None  # The held-out set of that text.


def measure_retention(
    run: RunView, step: int, task: str
) -> tuple[Retention | None, dict[str, Finding]]:
    """Follow `task`'s held-out scores, and the fine-tuned scores, through the periods up to `step`.

    Returns:
        The scores, or None if the run has had only one period. And a finding for each set that is
        better compared with the previous period than with the start.
    """
    periods = _periods(run, step)
    if len(periods) < 2:
        return None, {}
    steps = [0, *(period.last_step for period in periods)]
    validations = [validated_at(run.lines, at) if at or run.has_own_start else {} for at in steps]
    earlier_sets = {period.own_set for period in periods[:-1]}
    rows, found = [], {}
    for (name, scored_task), now in validations[-1].items():
        if scored_task != task:
            continue
        scores = [validation.get((name, task)) for validation in validations]
        start, *earlier, _ = scores = [
            score if score and score.is_comparable(now) else None for score in scores
        ]
        is_own = name == periods[-1].own_set
        had_gain = any(old.gain_over(start).verdict == "better" for old in earlier if old and start)
        series = Series(
            name=name,
            metric=f"{task} {now.metric}",
            values=[score.value if score else None for score in scores],
            lower_is_better=now.lower_is_better,
            has_earlier_gain=had_gain and (name in earlier_sets or not is_own),
        )
        rows.append(series)
        if earlier[-1] and (series.kept is not None or is_own or not start):
            found[name] = _finding(series, periods[-2].name, now, list(filter(None, earlier)))
    columns = [START, *(period.name for period in periods)]
    return Retention(columns=columns, sets=rows, tasks=_task_series(run, steps)), found


def _periods(run: RunView, step: int) -> list[Period]:
    sets = list(dict.fromkeys(name for name, _ in validated_at(run.lines, step)))
    periods: list[Period] = []
    seen: set[str] = set()
    for stage in run.stages_until(step):
        name, corpus = stage["name"], stage["data"][0]
        end = min(run.stage_ends[name], step)
        if periods and (corpus in seen or name == TASK_STAGE):
            periods[-1] = periods[-1]._replace(last_step=end)
        else:
            periods.append(Period(name, end, watched_set(name, corpus, sets)))
        seen.add(corpus)
    return periods


def _finding(series: Series, since: str, now: Measure, earlier: list[Measure]) -> Finding:
    opening = f"{series.metric} on {series.name}, since {since}"
    finding = findings.of_change(series.name, opening, now, earlier[-1])
    if series.kept is not None and finding.heading != Heading.UNSOUND:
        best = (min if now.lower_is_better else max)(earlier, key=lambda measure: measure.value)
        is_lost = series.kept < ENOUGH_KEPT and now.gain_over(best).verdict == "worse"
        finding.heading = Heading.FORGOTTEN if is_lost else Heading.KEPT
        finding.text += f"; it keeps {series.kept:.0%} of its gain"
    return finding


def _task_series(run: RunView, steps: list[int]) -> list[Series]:
    *earlier, latest = (run.results_within(*bounds).entries for bounds in pairwise(steps))
    rows = []
    for name, dev in latest.items():
        role, entry = dev.judged
        if entry.gain:
            before = [_score_on_same_rows(entries.get(name), entry) for entries in earlier]
            scores = [entry.gain.baseline, *before, entry.gain.model]
            values = [None if score is None else 100 * score for score in scores]
            rows.append(Series(name=name, metric=f"{role} score", values=values))
    return rows


def _score_on_same_rows(earlier: SetResult | None, now: SetResult) -> float | None:
    """Return the earlier score, or None if the task's training or scored rows have changed."""
    entry = earlier.judged[1] if earlier else None
    if entry and entry.gain and (entry.data, entry.rows) == (now.data, now.rows):
        return entry.gain.model
    return None
