"""What a run that goes on to new text has gained on it, and kept of what it had gained before."""

from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from pretrain.planning.schedule import TASK_STAGE
from pretrain.planning.stages import watched_set
from pretrain.reporting import findings
from pretrain.reporting.findings import BY_SIGN, Entry, Finding, Heading, change_in_words
from pretrain.reporting.measures import Measure, validated_at
from pretrain.reporting.runs import ShownRun, one_line
from pretrain.storage.metrics import START, entries

ENOUGH_KEPT = 0.8  # of a set's gain. Below this, the verdict calls it forgotten.


class Period(NamedTuple):
    """A stage that brings in new text, with any later ones that bring in none."""

    name: str
    last_step: int
    own_set: str | None  # the held-out set of that text


class Series(NamedTuple):
    """A row of the matrix: a score at the start, and after each period."""

    name: str
    metric: str
    values: list[float | None]
    lower_is_better: bool
    digits: int

    @property
    def gains(self) -> list[float | None]:
        """Each value's gain over the start's."""
        start = self.values[0]
        sign = -1 if self.lower_is_better else 1
        return [
            None if start is None or one is None else sign * (one - start) for one in self.values
        ]

    @property
    def kept(self) -> float | None:
        """The last gain as a share of the largest earlier one."""
        *earlier, last = self.gains
        best = max(filter(None, earlier), default=0)
        return last / best if last is not None and best > 0 else None


@dataclass
class Retention:
    run: ShownRun
    periods: list[Period]
    task: str  # whose held-out scores speak for the model

    @classmethod
    def of(cls, run: ShownRun, step: int, task: str) -> "Retention | None":
        """None if, by that step, the run has not gone on to new text."""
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
        return cls(run, periods, task) if len(periods) > 1 else None

    def __post_init__(self) -> None:
        self.columns = [START, *(one_line(period.name) for period in self.periods)]
        steps = [0, *(period.last_step for period in self.periods)]
        validations = [validated_at(self.run.lines, step) for step in steps]
        if not self.run.has_own_start:
            validations[0] = {}
        self._measures: dict[str, list[Measure | None]] = {}  # by set, for each column
        for key, now in validations[-1].items():
            if key[1] == self.task:
                found = [validation.get(key) for validation in validations]
                self._measures[key[0]] = [
                    one if one and one.is_like(now) else None for one in found
                ]

    @property
    def of_sets(self) -> list[Series]:
        return [self._series(name) for name in self._measures]

    def _series(self, name: str) -> Series:
        row = self._measures[name]
        now = row[-1]
        assert now
        values = [one.value if one else None for one in row]
        return Series(one_line(name), f"{self.task} {now.metric}", values, now.lower_is_better, 3)

    @property
    def of_tasks(self) -> list[Series]:
        """The fine-tuned scores, x 100. Each is the mean over the seeds, as in the verdict."""
        ends = [0, *(period.last_step for period in self.periods)]
        *earlier, latest = (entries(self.run.results_within(*steps)) for steps in pairwise(ends))
        rows = []
        for name, whole in latest.items():
            part, entry = findings.judged_part(whole)
            if "gain" in entry:
                before = [_score_on_same_rows(each.get(name), entry) for each in earlier]
                scores = [entry["gain"]["baseline"], *before, entry["gain"]["model"]]
                values = [None if score is None else 100 * score for score in scores]
                rows.append(Series(one_line(name), f"{part} score", values, False, 1))
        return rows

    @property
    def table(self) -> tuple[list[str], list[list[str]]]:
        header = ["set or task", "metric", *self.columns, "on previous", "on start", "gain kept"]
        rows = []
        for series in (*self.of_sets, *self.of_tasks):
            start, *_, previous, now = series.values
            changes = [
                None if now is None or one is None else now - one for one in (previous, start)
            ]
            cells = [_cell(value, f".{series.digits}f") for value in series.values]
            cells += [_cell(change, f"+.{series.digits}f") for change in changes]
            kept = series.kept if series.name in self._earlier_subjects else None
            rows.append([series.name, series.metric, *cells, _cell(kept, ".0%")])
        return header, rows

    @property
    def _earlier_subjects(self) -> set[str]:
        """The sets and tasks on which there was a gain to keep."""
        sets = {one_line(name) for name in self._measures if self._had_gain(name)}
        return sets | {series.name for series in self.of_tasks}

    def _had_gain(self, name: str) -> bool:
        start, *earlier, _ = self._measures[name]
        is_earlier = any(period.own_set == name for period in self.periods[:-1])
        is_new = name == self.periods[-1].own_set and not is_earlier
        return not is_new and any(one.over(start).sign > 0 for one in earlier if one and start)

    def finding(self, name: str) -> Finding | None:
        """How a set stands against the previous period. None if only the start can be compared."""
        *_, previous, now = self._measures[name]
        if not (previous and now):
            return None
        change = now.over(previous)
        opening = f"{self.task} {now.metric} on {name}"
        text = f"{opening}, since {self.columns[-2]}: {change_in_words(now, previous)}"
        kept = self._series(name).kept
        if kept is not None and self._had_gain(name):
            best = max(filter(None, self._measures[name][1:-1]), key=lambda one: one.over(now).gain)
            is_lost = kept < ENOUGH_KEPT and now.over(best).sign < 0
            heading = Heading.FORGOTTEN if is_lost else Heading.KEPT
            return Finding(heading, f"'{name}'", f"{text}; it keeps {kept:.0%} of its gain")
        if name == self.periods[-1].own_set or not self._measures[name][0]:
            return Finding(BY_SIGN[change.sign], f"'{name}'", text)
        return None


def _score_on_same_rows(earlier: Entry | None, now: Entry) -> float | None:
    """None, if the task's training or scored rows have changed since."""
    entry = findings.judged_part(earlier)[1] if earlier else {}
    is_alike = all(entry.get(key) == now.get(key) for key in ("data", "rows"))
    return entry["gain"]["model"] if is_alike and "gain" in entry else None


def _cell(value: float | None, form: str) -> str:
    return "-" if value is None else format(value, form)
