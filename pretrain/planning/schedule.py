"""Expands every named schedule into stages, the only form that the rest of the code handles."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from data_utils.support.errors import UserError
from pretrain.planning.settings import AUTO, Settings, StageSettings
from pretrain.tasks import MLM, canonical
from pretrain.tasks.base import Task

FLAGS = {
    "continual_learning": "continual",
    "alternating": "alternating",
    "incremental": "incremental",
}
INSTEAD_OF_STAGES = ("modes", "model_type", "schedule", *FLAGS)
BUDGETS = ("train_tokens", "passes", "epochs", "task_data", "task_passes", "add_tasks")
SHORTHANDS = (*INSTEAD_OF_STAGES, *BUDGETS)  # Once expanded, `stages` says all that these do.
TASK_STAGE = "task-text"
PASSES, MAX_PASSES = 3, 10
SMALL_BUDGET = 3_000_000  # A small corpus gets more passes, up to this many tokens.
MAX_BUDGET = 1_000_000_000


class PassTokens(NamedTuple):
    """The budgets that make one pass over the first corpus, and over `task_data`.

    The defaults are for a plan that is shown without its corpora.
    """

    main: float = 10_000_000
    task: float = 100_000


def default_budget(one_pass: float) -> int:
    """Return the tokens to spend on a corpus, given those of one pass over it."""
    minimum = min(MAX_PASSES * one_pass, SMALL_BUDGET)
    return round(min(max(PASSES * one_pass, minimum), MAX_BUDGET))


def expand_schedule(
    settings: Settings, known: Mapping[str, Task], one_pass: PassTokens
) -> list[StageSettings]:
    """Return the run's stages, each with a name and with canonical task names."""
    stages = main_stages(settings, known, one_pass)
    if settings.task_data:
        budget = {MLM: math.ceil(settings.task_passes * one_pass.task)}
        stages.append(
            StageSettings(name=TASK_STAGE, tasks=budget, train_data=settings.task_data, rewarm=True)
        )
    names = [stage.name for stage in stages]
    for name in names:
        if names.count(name) > 1:
            raise UserError(f"two stages are named '{name}'. Give each its own name.")
    for summed, tokens in settings.add_tasks.items():
        entry = _entry(summed, known, settings.always_mlm)
        stages += _added_stage(entry, tokens, stages, settings.always_mlm)
    return stages


def main_stages(
    settings: Settings, known: Mapping[str, Task], one_pass: PassTokens
) -> list[StageSettings]:
    """Return the stages that `train_tokens` or `passes` is spent on."""
    if settings.train_tokens and settings.passes:
        raise UserError("train_tokens and passes both set the budget. Give one of them.")
    if settings.train_tokens == AUTO:
        per_epoch = default_budget(one_pass.main)
    else:
        per_epoch = int(settings.train_tokens or math.ceil((settings.passes or 0) * one_pass.main))
    total = per_epoch * settings.epochs
    given = _scaled(settings, total) if settings.given_stages else _named(settings, known, total)
    stages = []
    for number, stage in enumerate(given, 1):
        always_mlm = settings.always_mlm if stage.always_mlm is None else stage.always_mlm
        budgets: dict[str, int] = {}
        for summed, tokens in stage.tasks.items():
            entry = _entry(summed, known, always_mlm)
            budgets[entry] = budgets.get(entry, 0) + tokens
        name = stage.name or f"stage-{number}"
        stages.append(stage.model_copy(update={"name": name, "tasks": budgets}))
    return stages


def _entry(summed: str, known: Mapping[str, Task], always_mlm: bool) -> str:
    """Normalise `a+b` to canonical names. With `always_mlm`, MLM is named only when alone."""
    names = list(dict.fromkeys(canonical(name, known) for name in summed.split("+")))
    if always_mlm and MLM in names:
        names.remove(MLM)
    return "+".join(names) or MLM


def _scaled(settings: Settings, total: int) -> list[StageSettings]:
    """Return the explicit stages, with their budgets scaled to `total` unless that is 0."""
    stages = settings.given_stages or []
    for name in INSTEAD_OF_STAGES:
        if getattr(settings, name):
            raise UserError(
                f"stages and {name} both set the schedule. Drop {name}, or pass --stages null."
            )
    if not total:
        if settings.epochs > 1:
            raise UserError(
                "epochs multiplies train_tokens or passes. Give one of those too, or drop epochs."
            )
        return stages
    factor = total / max(sum(sum(stage.tasks.values()) for stage in stages), 1)

    def scale(tokens: int) -> int:
        return max(round(tokens * factor), 1) if tokens else 0

    return [
        stage.model_copy(update={"tasks": {key: scale(n) for key, n in stage.tasks.items()}})
        for stage in stages
    ]


def _named(settings: Settings, known: Mapping[str, Task], total: int) -> list[StageSettings]:
    asked = {name for flag, name in FLAGS.items() if getattr(settings, flag)}
    if settings.schedule:
        asked.add(settings.schedule)
    given = settings.modes or [MLM, *(settings.model_type or MLM).split(",")]
    entries = dict.fromkeys(_entry(mode, known, settings.always_mlm) for mode in given)
    modes = [mode for mode in entries if not (settings.always_mlm and mode == MLM)] or [MLM]
    if len(asked) > 1 and asked != {"incremental", "alternating"}:
        raise UserError(f"two schedules at once: {' and '.join(sorted(asked))}. Choose one.")
    if not total:
        raise UserError(
            "the run has no budget. Give train_tokens (as in --train-tokens 10M), passes or stages."
        )

    def stage(tasks: list[str], tokens: int) -> StageSettings:
        if "alternating" in asked:
            return StageSettings(tasks=dict.fromkeys(tasks, _share(tokens, len(tasks))))
        return StageSettings(tasks={"+".join(tasks): tokens})

    if "continual" in asked:
        unit = _share(total, len(modes) * (len(modes) + 1))
        return [
            StageSettings(tasks=dict.fromkeys(modes[:index], unit) | {new: (index + 2) * unit})
            for index, new in enumerate(modes)
        ]
    if "sequential" in asked:
        return [StageSettings(tasks={mode: _share(total, len(modes))}) for mode in modes]
    if "incremental" in asked:
        count = settings.epochs if settings.epochs > 1 else len(modes)
        if count < len(modes):
            raise UserError(
                f"incremental adds one task per epoch, so {count} epochs never reach "
                f"{modes[count]}. Set epochs to 1, or to {len(modes)} or more."
            )
        return [stage(modes[: index + 1], _share(total, count)) for index in range(count)]
    return [stage(modes, total)]


def _added_stage(
    new: str, tokens: int, stages: list[StageSettings], always_mlm: bool
) -> list[StageSettings]:
    """Return the stage that `add_tasks` asks for, unless the same command has already added it.

    It has the proportions of `continual`: as the i-th task, the new one gets i + 1 units, and each
    earlier one gets one.
    """
    name = f"add-{new}"
    added = [stage for stage in stages if f"{stage.name}-".startswith(f"{name}-")]
    if any(abs(sum(stage.tasks.values()) - tokens) <= 2 * len(stage.tasks) for stage in added):
        return []
    if added:
        name += f"-{len(added) + 1}"
    trained = dict.fromkeys(entry for stage in stages for entry, n in stage.tasks.items() if n)
    earlier = [entry for entry in trained if entry != new and not (always_mlm and entry == MLM)]
    unit = _share(tokens, 2 * (len(earlier) + 1))
    budgets = dict.fromkeys(earlier, unit) | {new: tokens - unit * len(earlier)}
    return [stages[-1].model_copy(update={"name": name, "tasks": budgets, "rewarm": True})]


def _share(tokens: int, parts: int) -> int:
    """Divide a budget. The result is never 0, which would skip the task."""
    return max(tokens // parts, 1)
