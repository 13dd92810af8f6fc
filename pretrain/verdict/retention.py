"""Measures what a run has forgotten: from stage to stage, and from one new text to the next."""

import math
from itertools import pairwise
from typing import NamedTuple

from data_utils.support import markdown
from glue_eval.scoring.results import SetResult
from pretrain.planning.schedule import TASK_STAGE
from pretrain.planning.stages import early_stopping_set
from pretrain.storage.metrics import START
from pretrain.tasks import MLM
from pretrain.verdict import findings
from pretrain.verdict.measures import History, Measure, histories
from pretrain.verdict.runs import RunView, tasks_in
from pretrain.verdict.verdict import Finding, Heading, Retention, Series

ENOUGH_KEPT = 0.8  # A set that keeps less of its gain than this is called forgotten.


class Track(NamedTuple):
    """One task's metric on one held-out set, at the start and at each stage's end."""

    held_out: str
    task: str
    latest: Measure
    start: Measure | None
    ends: dict[str, float]  # By stage.
    forgotten: float | None  # How much worse the last of them is than the best that counts.


def tracks(run: RunView) -> list[Track]:
    """Return a run's tracks, grouped by set. If it ended early, they end at its best validation.

    Forgetting counts from the stage that first trained the task. A pretrained start counts too, for
    MLM and for any task at which it beats a trivial guess.
    """
    last = run.kept_step or math.inf
    stages = run.stages_until(run.kept_step or run.plan["steps"])
    steps = {stage["name"]: int(min(run.stage_ends[stage["name"]], last)) for stage in stages}
    tests = histories(run.lines, last, "test").items()
    every = histories(run.lines, last) | {(f"{key[0]} (test)", key[1]): test for key, test in tests}
    found = []
    for (name, task), history in every.items():
        start = history.get(0)
        ends = {stage: history[step].value for stage, step in steps.items() if step in history}
        first = next((n for n, stage in enumerate(stages) if task in tasks_in(stage)), len(stages))
        values = [ends[stage["name"]] for stage in stages[first:] if stage["name"] in ends]
        is_pretrained = run.spec.model.init and run.has_own_start
        if start and is_pretrained and (task == MLM or start.gain_over().verdict == "better"):
            values = [start.value, *ends.values()]
        latest = history[max(history)]
        best = min if latest.lower_is_better else max
        forgotten = abs(values[-1] - best(values)) if len(values) > 1 else None
        found.append(Track(name, task, latest, start, ends, forgotten))
    order = [name for name, _ in every]
    return sorted(found, key=lambda track: order.index(track.held_out))


def stage_table(run: RunView) -> str:
    """Return a Markdown table of what each task learnt in each stage, and forgot again."""
    found = tracks(run)
    names = [name for name in run.stage_ends if any(name in track.ends for track in found)]
    can_forget = len(names) > 1 or bool(run.spec.model.init and run.has_own_start)
    rows = []
    for held_out, task, latest, start, ends, forgotten in found:
        values = [latest.baseline, start and start.value, *map(ends.get, names)]
        values += [forgotten] if can_forget else []
        cells = ["-" if value is None else f"{value:.3f}" for value in values]
        metric = f"{latest.metric} ({latest.note})" if latest.note else latest.metric
        rows.append([held_out, task, metric, *cells])
    header = ["held-out set", "task", "metric", "trivial guess", "start", *names]
    return markdown.table([*header, "forgot"] if can_forget else header, rows, left=3)


class Period(NamedTuple):
    """A stage that brings new text, together with any later stages that bring none."""

    name: str
    last_step: int
    own_set: str | None  # The held-out set of that text.


def measure_retention(
    run: RunView, step: int, by_set: dict[str, History], task: str
) -> tuple[Retention | None, dict[str, Finding]]:
    """Follow `task`'s history on each set, and the fine-tuned scores, through the periods.

    Returns:
        The scores, or None if the run has had only one period. And a finding for each set that is
        better compared with the previous period than with the start.
    """
    periods = _periods(run, step, list(by_set))
    if len(periods) < 2:
        return None, {}
    steps = [0, *(period.last_step for period in periods)]
    earlier_sets = {period.own_set for period in periods[:-1]}
    rows, found = [], {}
    for name, history in by_set.items():
        scores = [history.get(at) if at or run.has_own_start else None for at in steps]
        start, earlier, now = scores[0], scores[1:-1], history[step]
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


def _periods(run: RunView, step: int, sets: list[str]) -> list[Period]:
    periods: list[Period] = []
    seen: set[str] = set()
    for stage in run.stages_until(step):
        name, corpus = stage["name"], stage["data"][0]
        end = min(run.stage_ends[name], step)
        if periods and (corpus in seen or name == TASK_STAGE):
            periods[-1] = periods[-1]._replace(last_step=end)
        else:
            periods.append(Period(name, end, early_stopping_set(name, corpus, sets)))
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
    # A period's last scored weights are not its final ones if `patience` or a dev set chose others.
    scored = ([at for at in run.results_at if after < at <= end] for after, end in pairwise(steps))
    *earlier, latest = (run.results_at[max(ats)].entries if ats else {} for ats in scored)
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
