"""A run's held-out scores, read from its log and arranged by stage and task."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import dropwhile

import numpy as np
from pydantic import Field

from data_utils.support import markdown
from glue_eval.scoring.gain import Gain, Scores, compare
from glue_eval.scoring.results import Stored
from pretrain.planning.spec import PlanSummary, StageSummary
from pretrain.storage.metrics import Line
from pretrain.tasks import MLM


class Measure(Stored):
    """One task's entry in the `metrics` of a validation."""

    metric: str
    value: float
    baseline: float  # The score of a trivial guess.
    lower_is_better: bool
    note: str
    jackknife: list[float] = []  # The value without each part of the rows.
    eval_fingerprint: str = Field("", alias="yardstick")  # Scores are comparable if this matches.
    new_head: bool = False  # Whether the task's head was untrained.
    targets: int | None = None
    passes: float = 1  # How many times the validation read the held-out text.

    def is_comparable(self, other: "Measure") -> bool:
        return (self.metric, self.eval_fingerprint) == (other.metric, other.eval_fingerprint)

    def gain_over(self, other: "Measure | None" = None) -> Gain:
        """Compare with a measure of the same rows and masks, or by default with a trivial guess.

        The gain is positive if this one is better, also for a loss.
        """
        ours = np.array([self.value, *self.jackknife])
        theirs = np.full_like(ours, self.baseline)
        if other:
            theirs = np.array([other.value, *other.jackknife])
        both = np.array([ours, theirs] if len(ours) == len(theirs) else [ours[:1], theirs[:1]])
        # A short text is read several times, so the jackknife's parts overlap and vary too little.
        repeats = max(self.passes, 1)
        both[:, 1:] = both[:, :1] + (both[:, 1:] - both[:, :1]) * math.sqrt(repeats)
        count = self.targets and round(self.targets / repeats)
        sign = -1 if self.lower_is_better else 1
        return compare(*(Scores(sign * side[None], count, unit="targets") for side in both))


def noise(gain: Gain) -> str:
    """Format half the width of a sound gain's interval. It is rounded up, and is never zero."""
    assert gain.high is not None and gain.mean is not None
    return f"{max(math.ceil(1000 * (gain.high - gain.mean)), 1) / 1000:.3f}"


def measures(lines: list[Line]) -> Iterator[tuple[Line, str, Measure]]:
    """Yield the line, the task and the measure for each task of each validation."""
    for line in lines:
        for task, score in line.get("metrics", {}).items():
            yield line, task, Measure.model_validate(score)


def validated_at(lines: list[Line], step: int) -> dict[tuple[str, str], Measure]:
    """Return a step's measures by held-out set and task. A later line replaces an earlier one."""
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
    ends: dict[str, float] = field(default_factory=dict)  # By stage.

    def forgotten(self, plan: PlanSummary, pretrained: bool) -> float | None:
        """Return how much worse the last stage's end is than the best since the task was trained.

        A pretrained start counts for MLM, and for any task at which it beats a trivial guess.
        """
        start = self.start if pretrained else None
        if start and (self.task == MLM or start.gain_over().verdict == "better"):
            values = [start.value, *self.ends.values()]
        else:
            since = dropwhile(lambda stage: self.task not in tasks_in(stage), plan["stages"])
            values = [self.ends[stage["name"]] for stage in since if stage["name"] in self.ends]
        if len(values) < 2:
            return None
        best = min(values) if self.latest.lower_is_better else max(values)
        return abs(values[-1] - best)


def tracks(lines: list[Line], kept_step: int | None = None) -> list[Track]:
    """Return the tracks, grouped by set. If a run ended early, they end at its `kept_step`."""
    found: dict[tuple[str, str], Track] = {}
    counted = [line for line in lines if line["step"] <= (kept_step or math.inf)]
    for line, task, measure in measures(counted):
        if not line["ends_stage"] and line["step"] not in (0, kept_step):
            continue
        held_out = line["set"] if line["split"] == "valid" else f"{line['set']} (test)"
        track = found.setdefault((held_out, task), Track(held_out, task, measure))
        if not track.latest.is_comparable(measure):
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
) -> str:
    """Return a Markdown table of what each task learnt in each stage, and forgot again."""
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
    return markdown.table([*header, "forgot"] if can_forget else header, rows, left=3)
