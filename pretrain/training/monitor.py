"""What a run tells as it goes: metrics.jsonl, the time left, and a progress bar or plain lines."""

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
from pretrain.storage.metrics import Line

# A notebook without widgets gets the plain bar, and needs no warning about that.
with warnings.catch_warnings(action="ignore"):
    from tqdm.auto import tqdm

log = logging.getLogger(__name__)

LONGEST_SILENCE_S = 30.0  # Without a bar, a line of progress follows after so long.
FORECAST_AFTER_S = 5.0  # The time is foretold once the speed has been measured for so long.
TRAINING_OVER_SCORING = 3  # A backward pass costs about two forward passes.


def format_duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours} h {minutes} min" if hours else f"{minutes} min {seconds} s"


class Speed:
    """The speed of a series of passes. The first pays for warming up, and counts only if alone."""

    def __init__(self) -> None:
        self.passes = 0
        self._tokens = 0.0
        self._began = self._latest = time.monotonic()

    def add_pass(self, tokens: float) -> None:
        self.passes += 1
        if self.passes == 2:
            self._began, self._tokens = self._latest, 0.0
        self._tokens += tokens
        self._latest = time.monotonic()

    @property
    def is_measured(self) -> bool:
        return self.passes > 1 and self._latest - self._began >= FORECAST_AFTER_S

    def seconds_for(self, tokens: float) -> float:
        return tokens * (self._latest - self._began) / max(self._tokens, 1)


class Monitor:
    """Only rank 0 has one. Each of the `trackers` is called with every line of the metrics."""

    def __init__(
        self, path: Path, plan: Plan, progress: Progress, trackers: list[Callable[[Line], object]]
    ) -> None:
        self.path = path
        self.plan = plan
        self.progress = progress
        self.trackers = trackers
        self._bar: Any = tqdm(disable=True)
        self._latest_losses: dict[str, float] = {}
        self._last_line_at = time.monotonic()
        self._forecasts_told: set[str] = set()
        self._training = Speed()
        self._validation: Speed | None = None  # This is set during a validation.
        self._validation_tokens = 0
        self._tokens_done = 0.0  # These are of the step or the validation under way.

    @contextmanager
    def showing(self) -> Iterator[None]:
        """Show a progress bar, in a terminal or a notebook."""
        with tqdm(
            total=self.plan.tokens,
            initial=self.progress.tokens,
            unit=" tokens",
            unit_scale=True,
            bar_format="{desc} {percentage:3.0f}%|{bar}| {rate_fmt}, {remaining} left{postfix}",
            smoothing=0.05,
            miniters=0,
            dynamic_ncols=True,
            leave=False,
            disable=not (sys.stderr.isatty() or "ipykernel" in sys.modules),
        ) as self._bar:
            yield

    def begin_validation(self, tokens: int) -> None:
        self._validation = Speed()
        self._validation_tokens = tokens

    def end_validation(self) -> None:
        self._validation = None
        self._tokens_done = 0
        if not self._training.passes:
            self._training = Speed()  # Its clock starts with the first step.

    def after_pass(self, tokens: float) -> None:
        """Show how far the step or the validation has come, and foretell the time once known."""
        speed = self._validation or self._training
        speed.add_pass(tokens)
        self._tokens_done += tokens
        if speed.is_measured:
            self._tell_forecast()
        if self._validation:
            share = self._tokens_done / self._validation_tokens
            self._show(f"validating at step {self.progress.step}: {share:.0%}", trained=0)
        else:
            stage = self.plan.step(self.progress.step).stage
            share = self._tokens_done / stage.step_tokens
            where = f"{stage.name}  step {self.progress.step + 1}/{self.plan.steps}"
            self._show(f"{where} ({share:.0%})" if share < 1 else where, trained=self._tokens_done)

    def _show(self, status: str, trained: float) -> None:
        if not self._bar.disable:
            self._bar.set_description_str(status, refresh=False)
            self._bar.set_postfix_str(_listed(self._latest_losses), refresh=False)
            self._bar.update(self.progress.tokens + int(trained) - self._bar.n)
        elif time.monotonic() - self._last_line_at >= LONGEST_SILENCE_S:
            self._say(f"{status}  {tqdm.format_interval(self._seconds_left())} left")

    def _seconds_left(self) -> float:
        tokens = self.plan.tokens - self.progress.tokens
        if not self._validation:
            return self._training.seconds_for(max(tokens - self._tokens_done, 0))
        unscored = max(self._validation_tokens - self._tokens_done, 0)
        if self._training.passes:
            return self._validation.seconds_for(unscored) + self._training.seconds_for(tokens)
        return self._validation.seconds_for(unscored + TRAINING_OVER_SCORING * tokens)

    def _tell_forecast(self) -> None:
        basis = "the first steps" if self._training.passes else "the first validation"
        if basis not in self._forecasts_told and self.progress.step < self.plan.steps:
            self._forecasts_told.add(basis)
            duration = format_duration(self._seconds_left())
            self._say(f"At the speed of {basis}, training will take about {duration}")

    def after_step(self, step: Step, *, write_line: bool) -> None:
        """With `write_line`, log the averages of `progress.unlogged`."""
        self._tokens_done = 0
        if step.done_in_stage == 1:
            self._latest_losses = {}
        if write_line:
            self._log_training(step)

    def _log_training(self, step: Step) -> None:
        sums = Counter(self.progress.unlogged)
        names = [key.removeprefix("loss/") for key in sums if key.startswith("loss/")]
        line: Line = self._new_line("train") | {
            "loss": {name: sums[f"loss/{name}"] / sums[f"targets/{name}"] for name in names},
            "lr": step.lr,
            "grad_norm": sums["grad_norm"] / sums["updates"] if sums["updates"] else None,
            "fill": sums["real_tokens"] / sums["tokens"],
            "skipped": sums["skipped"],
            "tokens_per_s": round(sums["tokens"] / sums["seconds"], 1),
            "data_wait": round(sums["waited_s"] / sums["seconds"], 4),
        }
        self._write(line)
        self._latest_losses |= line["loss"]
        if not sums["updates"] and not sums["skipped"]:
            log.warning(
                "No task had a target in the steps up to %d, so they changed nothing", line["step"]
            )
        if self._training.passes > 1:
            self._tell_forecast()
        if self._bar.disable:
            self._say(
                f"{step.stage.name}  step {line['step']}/{self.plan.steps}  "
                f"{_listed(line['loss'])}  lr {step.lr:.2e}  fill {line['fill']:.1%}  "
                f"{format_count(line['tokens_per_s'])} tokens/s  "
                f"data wait {line['data_wait']:.0%}  "
                f"{tqdm.format_interval(self._seconds_left())} left"
            )

    def log_scores(
        self, split: str, name: str, losses: dict[str, float], metrics: dict[str, Any]
    ) -> None:
        line = self._new_line(split) | {
            "set": name,
            "ends_stage": self.progress.ends_stage,
            "loss": losses,
            "metrics": metrics,
        }
        self._write(line)
        scores = {f"{task} {score['metric']}": score["value"] for task, score in metrics.items()}
        self._say(f"{split} on {name} at step {line['step']}:  {_listed(scores)}")

    def _new_line(self, split: str) -> Line:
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

    def _say(self, text: str) -> None:
        log.info("%s", text)
        self._last_line_at = time.monotonic()


def _listed(values: dict[str, float]) -> str:
    return "  ".join(f"{name} {value:.3f}" for name, value in values.items())
