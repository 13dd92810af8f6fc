"""A run's held-out scores, laid out by stage and task, and the noise of their differences."""

import math
import statistics
from collections.abc import Iterator
from dataclasses import dataclass, field, fields, replace
from itertools import dropwhile

from pretrain.planning.spec import PlanSummary, StageSummary
from pretrain.storage.metrics import Line
from pretrain.tasks import MLM

LEAST_CHANGE = 0.0005  # Scores are shown to three decimals.


@dataclass(frozen=True)
class Change:
    gain: float  # It is positive for the better.
    noise: float | None  # half of its 95% interval, where that was measured

    @property
    def sign(self) -> int:
        """1 for better, -1 for worse, and 0 within the noise."""
        if abs(self.gain) <= max(self.noise or 0, LEAST_CHANGE):
            return 0
        return 1 if self.gain > 0 else -1


@dataclass(frozen=True)
class Measure:
    """One task's entry in the `metrics` of a validation."""

    metric: str
    value: float
    baseline: float  # what a trivial guess scores
    lower_is_better: bool
    note: str
    jackknife: list[float] = field(default_factory=list)  # the value without each part of the rows
    yardstick: str = ""  # It is equal where the text, the masking and the task were.
    new_head: bool = False  # The task's head was untrained.

    def is_like(self, other: "Measure") -> bool:
        """Whether the two were measured in one way, and so can be compared."""
        return (self.metric, self.yardstick) == (other.metric, other.yardstick)

    def over(self, earlier: "Measure") -> Change:
        """Both saw the same rows and masks, so the noise is that of their paired differences."""
        fall = earlier.value - self.value
        gain = fall if self.lower_is_better else -fall
        parts = len(self.jackknife)
        if parts < 2 or parts != len(earlier.jackknife):
            return Change(gain, None)

        from scipy.special import stdtrit

        pairs = zip(self.jackknife, earlier.jackknife, strict=True)
        variance = (parts - 1) * statistics.pvariance(ours - theirs for ours, theirs in pairs)
        return Change(gain, float(stdtrit(parts - 1, 0.975)) * math.sqrt(variance))

    def over_guess(self) -> Change:
        jackknife = [self.baseline] * len(self.jackknife)
        return self.over(replace(self, value=self.baseline, jackknife=jackknife))


def measures(lines: list[Line]) -> Iterator[tuple[Line, str, Measure]]:
    """Each task's measure in each of these validations."""
    known = {one.name for one in fields(Measure)}
    for line in lines:
        for task, score in line.get("metrics", {}).items():
            yield line, task, Measure(**{key: score[key] for key in score.keys() & known})


def validated_at(lines: list[Line], step: int) -> dict[tuple[str, str], Measure]:
    """The measures of one step's validation, by held-out set and task."""
    own = [line for line in lines if line["split"] == "valid" and line["step"] == step]
    return {(line["set"], task): measure for line, task, measure in measures(own)}


def tasks_in(stage: StageSummary) -> set[str]:
    return {*stage["always"], *"+".join(stage["tasks"]).split("+")}


@dataclass
class Track:
    """One task's metric on one held-out set, at the start and at each stage's end."""

    held_out: str
    task: str
    latest: Measure
    start: Measure | None = None
    ends: dict[str, float] = field(default_factory=dict)  # by stage

    def forgotten(self, plan: PlanSummary, pretrained: bool) -> float | None:
        """How much worse the last stage's end is than the best one since the task was trained."""
        if pretrained and self.start and self._start_knew_it(self.start):
            values = [self.start.value, *self.ends.values()]
        else:
            since = dropwhile(lambda stage: self.task not in tasks_in(stage), plan["stages"])
            values = [self.ends[stage["name"]] for stage in since if stage["name"] in self.ends]
        if len(values) < 2:
            return None
        *earlier, last = values
        if self.latest.lower_is_better:
            return max(last - min(earlier), 0)
        return max(max(earlier) - last, 0)

    def _start_knew_it(self, start: Measure) -> bool:
        """A pretrained model knows MLM, and any task at which it clearly beats a trivial guess."""
        return self.task == MLM or (bool(start.jackknife) and start.over_guess().sign > 0)


def tracks(lines: list[Line], kept_step: int | None = None) -> list[Track]:
    """`kept_step` is that of the model of a run that ended early. No later step counts."""
    found: dict[tuple[str, str], Track] = {}
    counted = [line for line in lines if line["step"] <= (kept_step or math.inf)]
    for line, task, measure in measures(counted):
        if not line["ends_stage"] and line["step"] not in (0, kept_step):
            continue
        held_out = line["set"] if line["split"] == "valid" else f"{line['set']} (test)"
        track = found.setdefault((held_out, task), Track(held_out, task, measure))
        if not track.latest.is_like(measure):
            track.start = None
            track.ends = {}
        track.latest = measure
        if line["step"]:
            track.ends[line["stage"]] = measure.value
        else:
            track.start = measure
    order = list(dict.fromkeys(held_out for held_out, _ in found))
    return sorted(found.values(), key=lambda track: order.index(track.held_out))


def stage_table(
    lines: list[Line], plan: PlanSummary, pretrained: bool = False, kept_step: int | None = None
) -> tuple[list[str], list[list[str]]]:
    """The header and rows of the table that shows what each task learnt, and forgot again."""
    found = tracks(lines, kept_step)
    scored = {name for track in found for name in track.ends}
    names = [stage["name"] for stage in plan["stages"] if stage["name"] in scored]
    can_forget = pretrained or len(names) > 1
    header = ["held-out set", "task", "metric", "trivial guess", "start", *names]
    rows = []
    for track in found:
        latest = track.latest
        values = [latest.baseline, track.start and track.start.value, *map(track.ends.get, names)]
        if can_forget:
            values.append(track.forgotten(plan, pretrained))
        cells = ["-" if value is None else f"{value:.3f}" for value in values]
        metric = f"{latest.metric} ({latest.note})" if latest.note else latest.metric
        rows.append([track.held_out, track.task, metric, *cells])
    return [*header, "forgot"] if can_forget else header, rows
