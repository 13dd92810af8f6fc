"""A run's held-out scores, laid out by stage and task, and the noise of their differences."""

import math
import statistics
from collections.abc import Iterator
from dataclasses import dataclass, field, fields, replace
from itertools import dropwhile

from pretrain.planning.spec import PlanSummary
from pretrain.storage.metrics import Line
from pretrain.tasks import MLM

LEAST_CHANGE = 0.0005  # Scores are shown to three decimals.


@dataclass(frozen=True)
class Change:
    gain: float  # positive for the better
    noise: float | None  # half of its 95% interval, where that was measured

    @property
    def sign(self) -> int:
        """1 for better, -1 for worse, and 0 within the noise."""
        return (
            int(math.copysign(1, self.gain))
            if abs(self.gain) > max(self.noise or 0, LEAST_CHANGE)
            else 0
        )


@dataclass(frozen=True)
class Measure:
    """One task's entry in the `metrics` of a validation."""

    metric: str
    value: float
    baseline: float
    lower_is_better: bool
    note: str
    jackknife: list[float] = field(
        default_factory=list
    )  # the value without each part of the rows in turn
    yardstick: str = ""  # equal where the text, the masking and the task were

    def is_like(self, other: "Measure") -> bool:
        """Whether the two were measured in one way, and so can be compared."""
        return (self.metric, self.yardstick) == (other.metric, other.yardstick)

    def over(self, earlier: "Measure") -> Change:
        """Both saw the same rows and masks, so the noise is that of their difference, part by part."""
        gain, noise = earlier.value - self.value, None
        if (parts := len(self.jackknife)) == len(earlier.jackknife) and parts > 1:
            from scipy.special import stdtrit

            differences = [
                ours - theirs
                for ours, theirs in zip(self.jackknife, earlier.jackknife, strict=True)
            ]
            noise = float(stdtrit(parts - 1, 0.975)) * math.sqrt(
                (parts - 1) * statistics.pvariance(differences)
            )
        return Change(gain if self.lower_is_better else -gain, noise)

    def over_baseline(self) -> Change:
        return self.over(
            replace(self, value=self.baseline, jackknife=[self.baseline] * len(self.jackknife))
        )


def measures(lines: list[Line], step: int | None = None) -> Iterator[tuple[Line, str, Measure]]:
    """Each task's measure in each validation, or in those of one step."""
    known = {one.name for one in fields(Measure)}
    for line in lines:
        for task, score in line.get("metrics", {}).items() if step in (None, line["step"]) else ():
            yield line, task, Measure(**{key: score[key] for key in score.keys() & known})


@dataclass
class Track:
    """One task's metric on one held-out set, at the start and at each stage's end."""

    held_out: str
    task: str
    latest: Measure
    start: Measure | None = None
    ends: dict[str, float] = field(default_factory=dict)  # by stage

    def forgotten(self, plan: PlanSummary, pretrained: bool) -> float | None:
        """How much worse the last stage's end is than the best earlier one since the task was first trained.

        A pretrained start has been trained on MLM, and on any task at which it clearly beats the baseline.
        """
        since = dropwhile(
            lambda stage: self.task not in "+".join([*plan["always"], *stage["tasks"]]).split("+"),
            plan["stages"],
        )
        values = [self.ends[stage["name"]] for stage in since if stage["name"] in self.ends]
        start = self.start if pretrained else None
        if start and (self.task == MLM or (start.jackknife and start.over_baseline().sign > 0)):
            values = [start.value, *self.ends.values()]
        if len(values) < 2:
            return None
        return max(
            0,
            values[-1] - min(values[:-1])
            if self.latest.lower_is_better
            else max(values[:-1]) - values[-1],
        )


def tracks(lines: list[Line], kept_step: int | None = None) -> list[Track]:
    """`kept_step` is that of the final model of a run that ended early. It ends its stage, and no later step counts."""
    found: dict[tuple[str, str], Track] = {}
    for line, task, measure in measures(
        [line for line in lines if line["step"] <= (kept_step or math.inf)]
    ):
        if line["ends_stage"] or line["step"] in (0, kept_step):
            held_out = line["set"] if line["split"] == "valid" else f"{line['set']} (test)"
            track = found.setdefault((held_out, task), Track(held_out, task, measure))
            if not track.latest.is_like(measure):
                track.start, track.ends = None, {}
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
    """The header and rows of the table that shows what each task learnt, and what it forgot again."""
    found = tracks(lines, kept_step)
    names = [
        stage["name"]
        for stage in plan["stages"]
        if any(stage["name"] in track.ends for track in found)
    ]
    header = ["held-out set", "task", "metric", "baseline", "start", *names]
    header += ["forgot"] * (len(names) + pretrained > 1)
    rows = []
    for track in found:
        latest, start = track.latest, track.start and track.start.value
        values = [
            latest.baseline,
            start,
            *map(track.ends.get, names),
            track.forgotten(plan, pretrained),
        ]
        cells = ["-" if value is None else f"{value:.3f}" for value in values]
        metric = latest.metric + f" ({latest.note})" * bool(latest.note)
        rows.append([track.held_out, track.task, metric, *cells][: len(header)])
    return header, rows
