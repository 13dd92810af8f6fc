"""Reads what a run has measured: its metrics, laid out by stage and task, and its fine-tuning results."""

import json
from dataclasses import dataclass, field
from itertools import accumulate, dropwhile
from pathlib import Path
from typing import Any, TypedDict

from data_utils.support.files import Damaged

FINAL, RESULTS = "the final model", "results.json"
Line = dict[str, Any]  # of metrics.jsonl, as users get it
Results = dict[str, Any]  # the harness's results.json


class StoredStage(TypedDict):
    name: str
    steps: int
    tokens: int
    tasks: dict[str, int]  # tokens, by the tasks that share a step, joined with +


class StoredPlan(TypedDict):
    stages: list[StoredStage]
    steps: int
    tokens: int
    always: list[str]


def read_metrics(path: Path) -> list[Line]:
    """The complete lines; a run that is going may be in the middle of the last."""
    try:
        return [json.loads(line) for line in path.read_bytes().split(b"\n")[:-1]] if path.exists() else []
    except ValueError as error:
        raise Damaged(f"{path} has a line that is no JSON ({error}).") from None


def stage_end_folder(glue: Path, step: int) -> Path:
    return glue / f"step-{step:08d}"


def read_results(glue: Path, plan: StoredPlan) -> dict[str, Results]:
    """The results that there are in a run's `glue` folder, by the stage at whose end they were scored."""
    ends = zip(plan["stages"], accumulate(stage["steps"] for stage in plan["stages"]), strict=True)
    paths = {stage["name"]: stage_end_folder(glue, step) / RESULTS for stage, step in ends} | {FINAL: glue / RESULTS}
    return {name: json.loads(path.read_bytes()) for name, path in paths.items() if path.is_file()}


def entries(results: Results) -> dict[str, dict[str, Any]]:
    return {**results.get("tasks", {}), **results.get("extra_tasks", {})}


@dataclass
class Track:
    """One task's metric on one held-out set, at the start and at each stage's end."""

    held_out: str
    task: str
    metric: str = ""
    note: str = ""
    baseline: float = 0.0
    lower_is_better: bool = False
    start: float | None = None
    ends: dict[str, float] = field(default_factory=dict)  # by stage

    @property
    def last(self) -> float | None:
        return next(reversed(self.ends.values()), None)

    def forgotten(self, plan: StoredPlan) -> float | None:
        """How much worse the last stage's end is than the best earlier end since the task was first trained."""
        since = dropwhile(
            lambda stage: self.task not in "+".join([*plan["always"], *stage["tasks"]]).split("+"), plan["stages"]
        )
        values = [self.ends[stage["name"]] for stage in since if stage["name"] in self.ends]
        if len(values) < 2:
            return None
        return max(0, values[-1] - min(values[:-1]) if self.lower_is_better else max(values[:-1]) - values[-1])


def tracks(lines: list[Line]) -> list[Track]:
    found: dict[tuple[str, str], Track] = {}
    for line in lines:
        if line["split"] == "train" or not (line["step"] == 0 or line["ends_stage"]):
            continue
        held_out = line["set"] if line["split"] == "valid" else f"{line['set']} (test)"
        for task, score in line["metrics"].items():
            track = found.setdefault((held_out, task), Track(held_out, task))
            track.metric, track.baseline = score["metric"], score["baseline"]
            track.lower_is_better, track.note = score["lower_is_better"], score["note"]
            if line["step"]:
                track.ends[line["stage"]] = score["value"]
            else:
                track.start = score["value"]
    order = list(dict.fromkeys(held_out for held_out, _ in found))
    return sorted(found.values(), key=lambda track: order.index(track.held_out))


def stage_table(lines: list[Line], plan: StoredPlan) -> tuple[list[str], list[list[str]]]:
    """The header and rows of the table that shows what each task learnt, and what it forgot again."""
    found = tracks(lines)
    names = [stage["name"] for stage in plan["stages"] if any(stage["name"] in track.ends for track in found)]
    header = ["held-out set", "task", "metric", "baseline", "start", *names, *["forgot"] * (len(names) > 1)]
    rows = []
    for track in found:
        values = [track.baseline, track.start, *map(track.ends.get, names), track.forgotten(plan)]
        cells = ["-" if value is None else f"{value:.3f}" for value in values]
        rows.append(
            [track.held_out, track.task, track.metric + f" ({track.note})" * bool(track.note), *cells][: len(header)]
        )
    return header, rows
