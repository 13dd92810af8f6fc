"""What a run tells as it goes: metrics.jsonl, the progress bar or plain lines, and the optional trackers."""

import json
import logging
import sys
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from data_utils.support.files import naming
from data_utils.support.options import format_count
from pretrain.planning.plan import Plan, Step
from pretrain.storage.checkpoint import Progress
from pretrain.storage.history import Line
from pretrain.training.step import StepResult

with warnings.catch_warnings(
    action="ignore"
):  # a notebook without widgets gets the plain bar, and needs no warning
    from tqdm.auto import tqdm

log = logging.getLogger(__name__)


def add_step(
    sums: dict[str, float], step: Step, result: StepResult, seconds: float, waited_s: float
) -> None:
    """Add a step to the sums that the next log line averages."""
    values: dict[str, float] = {"tokens": step.stage.step_tokens, "real_tokens": result.real_tokens}
    values |= {"seconds": seconds, "waited_s": waited_s}
    if result.not_finite:
        values["skipped"] = 1
    elif result.targets:
        values |= {"updates": 1, "grad_norm": result.grad_norm}
        values |= {f"loss/{name}": loss for name, loss in result.losses.items()}
        values |= {f"targets/{name}": count for name, count in result.targets.items()}
    for key, value in values.items():
        sums[key] = sums.get(key, 0) + value


def _losses(sums: dict[str, float]) -> dict[str, float]:
    names = [key.removeprefix("loss/") for key in sums if key.startswith("loss/")]
    return {name: sums[f"loss/{name}"] / sums[f"targets/{name}"] for name in names}


def _listed(values: dict[str, float]) -> str:
    return "  ".join(f"{name} {value:.3f}" for name, value in values.items())


class Monitor:
    """Only rank 0 has one."""

    def __init__(
        self, path: Path, plan: Plan, progress: Progress, trackers: list[Callable[[Line], object]]
    ) -> None:
        self.path, self.plan, self.progress, self.trackers = path, plan, progress, trackers
        self._began, self._first_token = time.monotonic(), progress.tokens
        self._latest: dict[str, float] = {}
        self._bar: Any = tqdm(disable=True)

    @contextmanager
    def showing(self) -> Iterator[None]:
        with tqdm(
            total=self.plan.tokens,
            initial=self.progress.tokens,
            unit=" tokens",
            unit_scale=True,
            bar_format="{desc} {percentage:3.0f}%|{bar}| {rate_fmt}, {remaining} left{postfix}",
            smoothing=0.05,
            dynamic_ncols=True,
            leave=False,
            disable=not (sys.stderr.isatty() or "ipykernel" in sys.modules),
        ) as self._bar:
            yield

    def advance(self, step: Step) -> None:
        if not self._bar.disable:
            self._latest = {} if step.done_in_stage == 1 else self._latest
            self._bar.set_description_str(step.stage.name, refresh=False)
            self._bar.set_postfix_str(_listed(self._latest), refresh=False)
            self._bar.update(step.stage.step_tokens)

    def log_training(self, step: Step) -> None:
        sums = Counter(self.progress.unlogged)
        line: Line = self._line("train") | {
            "loss": _losses(self.progress.unlogged),
            "lr": step.lr,
            "grad_norm": sums["grad_norm"] / sums["updates"] if sums["updates"] else None,
            "fill": sums["real_tokens"] / sums["tokens"],
            "skipped": sums["skipped"],
            "tokens_per_s": round(sums["tokens"] / sums["seconds"], 1),
            "data_wait": round(sums["waited_s"] / sums["seconds"], 4),
        }
        self._write(line)
        self._latest |= line["loss"]
        if not sums["updates"] and not sums["skipped"]:
            log.warning(
                "No task had a target in the steps up to %d, so they changed nothing",
                self.progress.step,
            )
        if self._bar.disable:
            left_s = (
                (time.monotonic() - self._began)
                * (self.plan.tokens - step.tokens)
                / (step.tokens - self._first_token)
            )
            log.info(
                f"{step.stage.name}  step {step.number + 1}/{self.plan.steps}  {_listed(line['loss'])}  "
                f"lr {step.lr:.2e}  fill {line['fill']:.1%}  {format_count(line['tokens_per_s'])} tokens/s  "
                f"data wait {line['data_wait']:.0%}  {tqdm.format_interval(left_s)} left"
            )

    def log_scores(
        self, split: str, name: str, losses: dict[str, float], metrics: dict[str, Any]
    ) -> None:
        extra = {
            "set": name,
            "ends_stage": self.progress.ends_stage,
            "loss": losses,
            "metrics": metrics,
        }
        self._write(self._line(split) | extra)
        scores = {f"{task} {score['metric']}": score["value"] for task, score in metrics.items()}
        log.info("%s on %s at step %d:  %s", split, name, self.progress.step, _listed(scores))

    def _line(self, split: str) -> Line:
        return {
            "split": split,
            "step": self.progress.step,
            "tokens": self.progress.tokens,
            "stage": self.progress.stage,
        }

    def _write(self, line: Line) -> None:
        with naming(self.path), self.path.open("ab") as stream:
            stream.write(json.dumps(line, ensure_ascii=False, allow_nan=False).encode() + b"\n")
        for tracker in self.trackers:
            tracker(line)
