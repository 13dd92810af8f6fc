"""What to try next. Each step follows from a finding, and its command works as it is typed."""

import json
import shlex
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from data_utils.support.errors import UserError
from data_utils.support.options import read_config
from pretrain.reporting.findings import Heading, subjects
from pretrain.reporting.runs import ShownRun, as_typed
from pretrain.reporting.verdict import Verdict
from pretrain.storage import checkpoint
from pretrain.storage.metrics import START, entries

PRETRAIN = "python -m pretrain"
ENOUGH_SEEDS = 5


@dataclass(frozen=True)
class Advice:
    text: str
    command: str  # A name in capitals is for the user to fill in.


def advise(run: ShownRun, verdict: Verdict) -> list[Advice]:
    try:
        config = read_config(run.folder.config)
    except (OSError, UserError):  # No command would work without it.
        return []
    path = run.folder.path

    def export(suffix: str, flags: str) -> str:
        to = as_typed(Path(f"{path}-{suffix}"))
        return f"{PRETRAIN} export {as_typed(path)} --to {to} {flags}"

    steps = []
    if subjects([*verdict.tuned, *verdict.held_out], Heading.WORSE, Heading.FORGOTTEN):
        saved = checkpoint.whole(run.folder.checkpoints)
        best = checkpoint.best_of(saved)
        # A blend gives up some of that loss on purpose, and forgets less for it.
        is_blend = any(one.progress.blend for one in saved if one.progress.step == verdict.step)
        if best and best.progress.step != verdict.step and not is_blend:
            text = "Take the checkpoint with the lowest held-out loss."
            steps.append(Advice(text, export("best", "--best")))
        if run.spec.model.init:
            text = "Win back some of what it lost by blending it with the starting weights."
            steps.append(Advice(text, export("blend", "--blend 0.5")))
    again = f"{PRETRAIN} --config {as_typed(run.folder.config)}"
    return steps + _to_measure(run, verdict, config, lambda flags: f"{again} {flags}")


def _to_measure(
    run: ShownRun, verdict: Verdict, config: dict[str, Any], again: Callable[[str], str]
) -> list[Advice]:
    block = config.get("glue") or {}

    def with_block(**changes: object) -> str:
        text = json.dumps(block | changes, ensure_ascii=False, default=str)
        return again(f"--glue {shlex.quote(text)}")

    scored = entries(run.results_at(verdict.step))
    gains = [entry["gain"] for entry in scored.values() if "gain" in entry]
    has_tasks = config.get("score_on") or (block and not block.get("demo_task"))
    if not has_tasks:
        task = "queries with their relevant documents" if verdict.is_embedder else "labelled rows"
        text = f"Measure the gain on a task of yours: a file or a folder of {task}."
        flags = "--score-on MY_TASK --glue null" if block else "--score-on MY_TASK"
        return [Advice(text, again(flags))]
    if not gains and verdict.of_student:
        return []
    if not gains:
        text = "Fine-tune the starting model too, to measure the gain."
        return [Advice(text, with_block(baseline=START))]
    seeds = max(gain["seeds"] for gain in gains)
    if seeds == 1 or (0 < seeds < ENOUGH_SEEDS and subjects(verdict.tuned, Heading.NOISE)):
        more = list(range(1, ENOUGH_SEEDS + 1))
        return [Advice("Narrow the interval with more seeds.", with_block(seeds=more))]
    return []
