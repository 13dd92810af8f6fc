"""Reports the progress of a run: metrics.jsonl, and a progress bar or log lines."""

import json
import logging
import sys
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from data_utils.support.console import PROGRESS
from data_utils.support.files import errors_naming
from data_utils.support.options import format_count
from pretrain.planning.plan import Plan, Step
from pretrain.storage.checkpoint import Progress
from pretrain.storage.metrics import Line
from pretrain.training.validation import SetScores

# A notebook without widgets gets the plain bar, and needs no warning about that.
with warnings.catch_warnings(action="ignore"):
    from tqdm.auto import tqdm

log = logging.getLogger(__name__)

LONGEST_SILENCE_S = 30.0  # Without a progress bar, a line is logged at least this often.


class Monitor:
    """Writes the metrics on rank 0, and passes every line to each of the `trackers`."""

    def __init__(
        self,
        path: Path,
        plan: Plan,
        progress: Progress,
        trackers: Sequence[Callable[[Line], object]],
    ) -> None:
        self.path = path
        self.plan = plan
        self.progress = progress
        self.trackers = trackers
        self._bar: Any = tqdm(disable=True)
        self._latest_losses: dict[str, float] = {}
        self._last_line_at = time.monotonic()
        self._first_step: tuple[float, int] | None = None  # When it ended, and the tokens by then.

    @contextmanager
    def progress_bar(self) -> Iterator[None]:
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

    def after_step(self, step: Step, *, write_line: bool) -> None:
        """Show the progress. With `write_line`, also log the averages of `progress.unlogged`."""
        self._first_step = self._first_step or (time.monotonic(), step.tokens)
        if step.done_in_stage == 1:
            self._latest_losses = {}
        status = f"{step.stage.name}  step {step.number + 1}/{self.plan.steps}"
        values = self._log_training(step) if write_line else ""
        shown = write_line and log.isEnabledFor(logging.INFO)
        summary = f"  {values}" if shown else ""
        if not self._bar.disable:
            self._bar.set_description_str(status, refresh=False)
            self._bar.set_postfix_str(_format_values(self._latest_losses), refresh=False)
            self._bar.update(step.tokens - self._bar.n)
        elif shown or time.monotonic() - self._last_line_at >= LONGEST_SILENCE_S:
            began, tokens = self._first_step
            if step.tokens > tokens:  # The first step includes warm-up, so it is not timed.
                seconds_per_token = (time.monotonic() - began) / (step.tokens - tokens)
                left_s = seconds_per_token * (self.plan.tokens - step.tokens)
                summary += f"  {tqdm.format_interval(left_s)} left"
            logging.getLogger(PROGRESS).info("%s", status + summary)
            self._last_line_at = time.monotonic()

    def _log_training(self, step: Step) -> str:
        """Write a training line to the metrics, and return its summary for the terminal."""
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
        return (
            f"{_format_values(line['loss'])}  lr {step.lr:.2e}  fill {line['fill']:.1%}  "
            f"{format_count(line['tokens_per_s'])} tokens/s  data wait {line['data_wait']:.0%}"
        )

    def log_scores(self, scores: SetScores, **fields: Any) -> None:
        """Write the scores of a held-out set, with any further `fields`, and print them."""
        line = self._new_line(scores.split) | {
            "set": scores.name,
            "ends_stage": self.progress.ends_stage,
            "loss": scores.losses,
            "metrics": scores.metrics,
            **fields,
        }
        self._write(line)
        values = {
            f"{task} {score['metric']}": score["value"] for task, score in scores.metrics.items()
        }
        where = f"{scores.split} on {scores.name} at step {line['step']}"
        if line.get("blend") is not None:
            where += f", blend {line['blend']:g}"
        log.info("%s:  %s", where, _format_values(values))

    def _new_line(self, split: str) -> Line:
        return {
            "split": split,
            "step": self.progress.step,
            "tokens": self.progress.tokens,
            "stage": self.progress.stage,
        }

    def _write(self, line: Line) -> None:
        with errors_naming(self.path), self.path.open("ab") as stream:
            stream.write(json.dumps(line, ensure_ascii=False, allow_nan=False).encode() + b"\n")
        for tracker in self.trackers:
            tracker(line)


def _format_values(values: dict[str, float]) -> str:
    return "  ".join(f"{name} {value:.3f}" for name, value in values.items())
