"""What to try next, given the verdict. Each command works as it is typed, once a name in capitals is filled in."""

import json
import shlex
from dataclasses import dataclass
from typing import Any

from data_utils.support.errors import UserError
from data_utils.support.options import format_count, read_config
from pretrain.reporting.runs import ShownRun
from pretrain.reporting.verdict import Kind, Verdict, subjects
from pretrain.storage import checkpoint
from pretrain.storage.metrics import START, entries

PRETRAIN = "python -m pretrain"
ENOUGH_SEEDS = 5
LONGER, SLOWER = 4, 3


@dataclass(frozen=True)
class Advice:
    text: str
    command: str = ""


def advise(run: ShownRun, verdict: Verdict) -> list[Advice]:
    try:
        config = read_config(run.folder.config)
    except (OSError, UserError):  # then no command would work
        return []
    again = f"{PRETRAIN} --config {run.typed('/config.yaml')}"
    rose, fell = subjects(verdict.main, Kind.WORSE), subjects(verdict.main, Kind.BETTER)
    harmed = subjects(verdict.tuned, Kind.WORSE) or (rose and not fell)
    steps = []
    if harmed:
        rate = min(stage["lr"] for stage in run.plan["stages"]) / SLOWER
        command = f"{again} --save {run.typed('-slower')} --lr {rate:.2g}"
        if any("lr" in stage for stage in config.get("stages") or []):
            steps.append(Advice("Lower each stage's learning rate."))
        else:
            steps.append(Advice("Lower the learning rate.", command))
        if _has_better_checkpoint(run, verdict.step):
            command = f"{PRETRAIN} export {run.typed()} --to {run.typed('-best')} --best"
            steps.append(Advice("Take the checkpoint with the lowest held-out loss.", command))
    if rose:
        steps.append(
            Advice(f"If it should stay good at {rose}, add more text of that kind to train_data.")
        )
    if (rose or harmed) and run.spec.model.init:
        command = f"{PRETRAIN} export {run.typed()} --to {run.typed('-blend')} --blend 0.5"
        steps.append(
            Advice("Win back what it forgot by blending it with the starting weights.", command)
        )
    steps += _to_measure(run, verdict, config.get("glue"), again)
    if not harmed and run.state == "finished" and verdict.main:
        command = f"{again} --save {run.typed('-longer')} --train-tokens {format_count(LONGER * run.plan['tokens'])}"
        steps.append(
            Advice("Pretrain for longer, on more text or on the task's own text.", command)
        )
    return steps


def _has_better_checkpoint(run: ShownRun, step: int) -> bool:
    losses = {
        one.progress.step: one.progress.valid_loss
        for one in checkpoint.whole(run.folder.checkpoints)
    }
    return any(loss < (losses.get(step) or 0) for loss in losses.values() if loss is not None)


def _to_measure(
    run: ShownRun, verdict: Verdict, block: dict[str, Any] | None, again: str
) -> list[Advice]:
    def scoring(text: str, values: dict[str, Any]) -> list[Advice]:
        return [
            Advice(
                text,
                f"{again} --glue {shlex.quote(json.dumps(values, ensure_ascii=False, default=str))}",
            )
        ]

    gains = [
        entry["gain"] for entry in entries(run.results_at(verdict.step)).values() if "gain" in entry
    ]
    if not gains and (block is None or block.get("demo_task")):
        text = "Measure the gain on a task of yours: a folder with its train and dev files."
        return scoring(text, {"extra_tasks": ["MY_TASK"], "baseline": START})
    if block is None:
        return []
    if not gains:
        return scoring(
            "Fine-tune the starting model too, to measure the gain.", block | {"baseline": START}
        )
    seeds = gains[0]["seeds"]
    if seeds == 1 or (0 < seeds < ENOUGH_SEEDS and subjects(verdict.tuned, Kind.NOISE)):
        return scoring(
            "Narrow the interval with more seeds.",
            block | {"seeds": list(range(1, ENOUGH_SEEDS + 1))},
        )
    return []
