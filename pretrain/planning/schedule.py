"""Compiles every named schedule to the one form that the rest of the code knows: a list of stages with budgets."""

import math
import re
from collections.abc import Mapping
from typing import NamedTuple

from data_utils.support.errors import UserError
from pretrain.planning.settings import ScheduleSettings, StageSettings
from pretrain.tasks import MLM, canonical
from pretrain.tasks.base import Task

FLAGS = {
    "continual_learning": "continual",
    "alternating": "alternating",
    "incremental": "incremental",
}
INSTEAD_OF_STAGES = ("modes", "model_type", "schedule", *FLAGS)
SHORTHANDS = (*INSTEAD_OF_STAGES, "train_tokens", "epochs", "add_tasks")
BY_CORPUS = ("passes", "task_data", "task_passes")  # shorthands that wait for the corpora's sizes
TASK_STAGE = "task-text"


class PassTokens(NamedTuple):
    """The budget that makes one pass over the first corpus, and over `task_data`."""

    main: float = 10_000_000  # these stand in until the corpora are measured
    task: float = 100_000


def explicit_stages(
    settings: ScheduleSettings, known: Mapping[str, Task], one_pass: PassTokens
) -> list[StageSettings]:
    """The run's stages, each with a name and with its tasks under their main names."""
    if settings.train_tokens and settings.passes:
        raise UserError("train_tokens and passes both set the budget. Give one of them.")
    total = (
        settings.train_tokens or math.ceil((settings.passes or 0) * one_pass.main)
    ) * settings.epochs

    def entry(key: str) -> str:
        names = list(dict.fromkeys(canonical(name, known) for name in key.split("+")))
        return "+".join(name for name in names if not (settings.always_mlm and name == MLM)) or MLM

    if settings.stages:
        fields = ScheduleSettings.model_fields
        if extra := [
            name for name in INSTEAD_OF_STAGES if getattr(settings, name) != fields[name].default
        ]:
            raise UserError(
                f"stages and {extra[0]} both set the schedule. Drop {extra[0]}, or pass --stages null."
            )
        if settings.epochs > 1 and not total:
            raise UserError(
                "epochs multiplies train_tokens or passes. Give one of those too, or drop epochs."
            )
        given = _scaled(settings.stages, total) if total else list(settings.stages)
    else:
        modes = [
            entry(mode)
            for mode in settings.modes or [MLM, *(settings.model_type or MLM).split(",")]
        ]
        modes = [
            mode for mode in dict.fromkeys(modes) if not (settings.always_mlm and mode == MLM)
        ] or [MLM]
        given = [
            StageSettings(tasks=budgets) for budgets in _named_schedule(settings, modes, total)
        ]
    if settings.task_data:
        budget = {MLM: math.ceil(settings.task_passes * one_pass.task)}
        given.append(
            StageSettings(name=TASK_STAGE, tasks=budget, train_data=settings.task_data, rewarm=True)
        )

    stages: list[StageSettings] = []
    for number, stage in enumerate(given, 1):
        budgets: dict[str, int] = {}
        for key, tokens in stage.tasks.items():
            budgets[entry(key)] = budgets.get(entry(key), 0) + tokens
        name = stage.name or f"stage-{number}"
        if name in [earlier.name for earlier in stages]:
            raise UserError(f"two stages are named '{name}'. Give each its own name.")
        stages.append(stage.model_copy(update={"name": name, "tasks": budgets}))

    for key, tokens in settings.add_tasks.items():
        added = _with_replay(entry(key), tokens, stages, settings.always_mlm)
        earlier = [
            stage
            for stage in stages
            if re.fullmatch(rf"{re.escape(str(added.name))}(-\d+)?", str(stage.name))
        ]
        # A stage of this size is the same command's, given again to resume.
        if not any(
            abs(sum(stage.tasks.values()) - tokens) <= 2 * len(stage.tasks) for stage in earlier
        ):
            stages.append(
                added.model_copy(update={"name": f"{added.name}-{len(earlier) + 1}"})
                if earlier
                else added
            )
    return stages


def _scaled(stages: list[StageSettings], total: int) -> list[StageSettings]:
    factor = total / (sum(tokens for stage in stages for tokens in stage.tasks.values()) or 1)
    return [
        stage.model_copy(
            update={
                "tasks": {key: n and max(round(n * factor), 1) for key, n in stage.tasks.items()}
            }
        )
        for stage in stages
    ]


def _named_schedule(
    settings: ScheduleSettings, modes: list[str], total: int
) -> list[dict[str, int]]:
    asked = {schedule for flag, schedule in FLAGS.items() if getattr(settings, flag)}
    asked |= {settings.schedule} if settings.schedule else set()
    if len(asked) > 1 and asked != {"incremental", "alternating"}:
        raise UserError(f"two schedules at once: {' and '.join(sorted(asked))}. Choose one.")
    if not total:
        raise UserError(
            "the run has no budget. Give train_tokens (as in --train-tokens 10M), passes or stages."
        )
    count = len(modes)

    def stage(tasks: list[str], tokens: int) -> dict[str, int]:
        return (
            dict.fromkeys(tasks, _share(tokens, len(tasks)))
            if "alternating" in asked
            else {"+".join(tasks): tokens}
        )

    if "continual" in asked:
        unit = _share(total, count * (count + 1))
        return [
            dict.fromkeys(modes[:i], unit) | {new: (i + 2) * unit} for i, new in enumerate(modes)
        ]
    if "sequential" in asked:
        return [{mode: _share(total, count)} for mode in modes]
    if "incremental" in asked:
        stages = settings.epochs if settings.epochs > 1 else count
        if stages < count:
            raise UserError(
                f"incremental adds one task per epoch, so {stages} epochs never reach {modes[stages]}. "
                f"Set epochs to 1, or to {count} or more."
            )
        return [stage(modes[: i + 1], _share(total, stages)) for i in range(stages)]
    return [stage(modes, total)]


def _with_replay(
    new: str, tokens: int, stages: list[StageSettings], always_mlm: bool
) -> StageSettings:
    """A stage in the proportions of `continual`: as the i-th task, the new one gets i + 1 units and each other one."""
    trained = dict.fromkeys(
        key for stage in stages for key, budget in stage.tasks.items() if budget
    )
    earlier = [key for key in trained if key != new and not (always_mlm and key == MLM)]
    unit = _share(tokens, 2 * (len(earlier) + 1))
    budgets = dict.fromkeys(earlier, unit) | {new: tokens - unit * len(earlier)}
    return stages[-1].model_copy(update={"name": f"add-{new}", "tasks": budgets, "rewarm": True})


def _share(tokens: int, parts: int) -> int:
    return max(tokens // parts, 1)  # never zero, which would mean that the task sits out
