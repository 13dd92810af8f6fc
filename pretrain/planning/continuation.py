"""Checks new settings against an existing run, for a resume, an extension or a branch.

A resume may append stages, and change only what the weights do not depend on. A branch may change
more, as long as its weights, its optimiser's state and its place in each corpus keep their meaning.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from pydantic import BaseModel

from data_utils.support.errors import UserError
from pretrain.planning.loading import absolute
from pretrain.planning.settings import MayChange
from pretrain.planning.spec import KEY_DIGITS, Parent, RunSpec, StageSpec, without_folders
from pretrain.planning.stages import StageCompiler, first_steps

MAX_LISTED = 3
PASSES_TOLERANCE = 1e-3  # A budget in passes is rounded to whole steps.


@dataclass(frozen=True)
class Past:
    """An existing run, and the checkpoint from which training would continue."""

    spec: RunSpec
    checkpoint: Path | None = None
    step: int = 0
    tokens: int = 0
    is_parent: bool = False  # Whether the new run is a branch of it, in another folder.
    ended_early: bool = False  # Whether `patience` stopped it at this step.


class Difference(NamedTuple):
    text: str
    allowed_in_branch: bool


class NeedsBranch(UserError):
    """Raised when a resume changes settings that only a branch may change."""

    def __init__(self, cause: str, checkpoint: Path) -> None:
        super().__init__(
            f"{cause}\nUndo that to resume, append stages to train on, or branch from it, with "
            f"load set to {checkpoint} and a new save folder."
        )
        self.cause = cause
        self.checkpoint = checkpoint


def continue_from(
    past: Past, requested: RunSpec, compiler: StageCompiler, *, counts_passes: bool = False
) -> RunSpec:
    """Return the spec to continue with, or raise if `requested` changes too much.

    `compiler` distributes what is left of a branch's budgets. With `counts_passes`, budgets may
    differ by rounding.
    """
    stored = past.spec
    stages = _with_appended_marked(stored.asked_stages, requested.stages)
    requested = requested.replace(stages=stages)
    if requested.model.init == stored.pinned_init:  # As in the run's own config.yaml.
        requested = requested.replace(
            model=requested.model.model_copy(update={"init": stored.model.init})
        )
    differences = list(_differences(past, requested, PASSES_TOLERANCE if counts_passes else 0))
    spec = requested.replace(start=stored.start, automatic=stored.automatic | requested.automatic)

    fixed = [difference for difference in differences if not difference.allowed_in_branch]
    where = f"{past.checkpoint} cannot go on" if past.is_parent else "this is a different run"
    new_run = "begin a new run in another save folder; --init can name this one for its weights."
    if fixed or (differences and not past.checkpoint):
        raise UserError(f"{where}: {_listed(fixed or differences)}.\nUndo that, or {new_run}")
    if differences and past.checkpoint:
        # This comes first, so that no branch is offered that would be refused.
        spec = _replanned(past, spec, compiler)
        if not past.is_parent:
            raise NeedsBranch(f"{where}: {_listed(differences)}.", past.checkpoint)
    else:
        spec = _extended(past, spec)

    if not (past.is_parent and past.checkpoint):
        return spec.replace(id=stored.id, parent=stored.parent)
    parent = Parent(
        id=stored.id,
        name=past.checkpoint.parents[1].name,
        step=past.step,
        tokens=past.tokens,
        changes=[difference.text for difference in differences],
    )
    return spec.replace(parent=parent)


def _with_appended_marked(stored: list[StageSpec], requested: list[StageSpec]) -> list[StageSpec]:
    """Set `rewarm` on the first stage that this command, or an earlier one, appended."""
    appended = {index for index, stage in enumerate(stored) if stage.appended} | {len(stored)}
    return [
        stage.replace(rewarm=True, appended=True) if index in appended else stage
        for index, stage in enumerate(requested)
    ]


def _extended(past: Past, spec: RunSpec) -> RunSpec:
    """Append new stages to the stored ones, at the step where `patience` stopped, if it did."""
    stored = past.spec
    added = spec.stages[len(stored.asked_stages) :]
    if added and past.ended_early:
        done = first_steps(stored.stages, past.step)
        stored = stored.replace(stages=done, asked=stored.asked_stages)
    limits = {stage.name: stage.micro_batch_size for stage in spec.stages}
    stages = [stage.replace(micro_batch_size=limits[stage.name]) for stage in stored.stages]
    asked = [*stored.asked, *added] if stored.asked else None
    return spec.replace(stages=[*stages, *added], asked=asked)


def _replanned(past: Past, spec: RunSpec, compiler: StageCompiler) -> RunSpec:
    """Plan a branch: the steps that its parent has taken, then the rest of its own budgets."""
    done = first_steps(past.spec.stages, past.step)
    begun = zip(past.spec.stages[: len(done)], spec.stages, strict=False)
    if len(spec.stages) >= len(done) and all(_same_steps(*pair) for pair in begun):
        # The steps are those that the parent would have taken, and they keep their order.
        return spec
    appended = {stage.name for stage in spec.stages if stage.appended}
    stages = compiler.compile_after(done)
    for index, stage in enumerate(stages):
        if stage.name in appended:
            stages[index] = stage.replace(rewarm=True, appended=True)
            appended.remove(stage.name)
    return spec.replace(stages=stages, asked=spec.stages)


def _same_steps(first: StageSpec, second: StageSpec) -> bool:
    def steps(stage: StageSpec) -> object:
        return stage.name, stage.batch_size, list(stage.steps.items()), list(stage.rows.items())

    return steps(first) == steps(second)


def _differences(past: Past, requested: RunSpec, tolerance: float) -> Iterator[Difference]:
    stored = past.spec
    for section in ("model", "vocabulary", "optimizer"):
        for name, rule, old, new in _changed(getattr(stored, section), getattr(requested, section)):
            if not (rule is MayChange.BY_MOVING and _only_moved(name, old, new, stored, requested)):
                yield _difference(name, old, new, rule is MayChange.IN_A_BRANCH)
    for name, fits in (("eval_rows", False), ("no_aux", True), ("final_mask_rate", True)):
        if getattr(stored, name) != getattr(requested, name):
            yield _difference(name, getattr(stored, name), getattr(requested, name), fits)
    yield from _data_differences(stored, requested)
    yield from _task_differences(stored, requested)
    begun = {stage.name for stage in first_steps(stored.stages, past.step)}
    for number, old in enumerate(stored.asked_stages, 1):
        if number > len(requested.stages):
            yield _difference(f"stage {number}", old.name, "absent", old.name not in begun)
            continue
        new = requested.stages[number - 1]
        for name, was, now, fits in _stage_differences(old, new, stored, requested, tolerance):
            yield _difference(f"{name} in stage {number}", was, now, fits or old.name not in begun)


def _changed(old: BaseModel, new: BaseModel) -> Iterator[tuple[str, MayChange, object, object]]:
    """Yield the name, the rule and both values of each restricted field that differs."""
    for name, field in type(old).model_fields.items():
        rules = [note for note in field.metadata if isinstance(note, MayChange)]
        rule = rules[0] if rules else MayChange.NEVER
        if rule is not MayChange.ANY_TIME and getattr(old, name) != getattr(new, name):
            yield name, rule, getattr(old, name), getattr(new, name)


def _only_moved(name: str, old: object, new: object, stored: RunSpec, requested: RunSpec) -> bool:
    """Return whether a file only moved or was deleted. A resume does not read it again."""
    digest = requested.start.digests.get(name)
    if digest and digest == stored.start.digests.get(name):
        return True
    return new is not None and old == absolute(str(new))  # A path that is gone stays relative.


def _data_differences(stored: RunSpec, requested: RunSpec) -> Iterator[Difference]:
    old, new = (
        [round(share / sum(spec.data.split), 12) for share in spec.data.split]
        for spec in (stored, requested)
    )
    if old != new:
        yield _difference("split", old, new, allowed_in_branch=False)
    for name in stored.data.train.keys() & requested.data.train.keys():
        was, now = (spec.data.train[name].split for spec in (stored, requested))
        if was != now:
            yield _difference(f"the split of {name}", was, now, allowed_in_branch=False)
    for kind in ("valid", "test"):
        # Sets are identified by their content, so they may be moved, renamed or added.
        keys = {corpus.key[:KEY_DIGITS] for corpus in getattr(requested.data, kind).values()}
        for name, corpus in getattr(stored.data, kind).items():
            if corpus.key[:KEY_DIGITS] not in keys:
                yield Difference(f"the set '{name}' of {kind}_data has changed or is gone", True)


def _task_differences(stored: RunSpec, requested: RunSpec) -> Iterator[Difference]:
    """Compare the tasks of both specs. An added or removed task is reported with its stage."""
    for name in stored.tasks.keys() & requested.tasks.keys():
        old, new = stored.tasks[name], requested.tasks[name]
        for option in sorted(old.options.keys() & new.options.keys()):
            if old.options[option] != new.options[option]:
                values = old.options[option], new.options[option]
                yield _difference(f"{name}_{option}", *values, allowed_in_branch=True)
        if old.digest and old.digest != new.digest:
            yield Difference(f"the data of {name}, or its teacher, has changed", True)


def _stage_differences(
    old: StageSpec, new: StageSpec, stored: RunSpec, requested: RunSpec, tolerance: float
) -> Iterator[tuple[str, object, object, bool]]:
    """Yield each difference as its name, both values, and whether a branch may make it."""
    for name, rule, was, now in _changed(old, new):
        if name not in ("steps", "rows"):
            yield name, was, now, rule is MayChange.IN_A_BRANCH

    def texts(stage: StageSpec, spec: RunSpec) -> list[str]:
        return [f"{name} ({spec.data.train[name].key[:KEY_DIGITS]})" for name in stage.rows]

    old_texts, new_texts = texts(old, stored), texts(new, requested)
    slack = 1 + tolerance * old.step_count if tolerance else 0
    if old_texts != new_texts:
        only_adds = new_texts[: len(old_texts)] == old_texts
        yield "train_data", ", ".join(old_texts), ", ".join(new_texts), only_adds
    elif old.step_tokens != new.step_tokens:
        return  # The steps and the rows follow from the shape, and say nothing new.
    elif not _close(old.steps, new.steps, slack):
        yield "tasks", old.budgets, new.budgets, True
    elif not _close(old.rows, new.rows, len(old.rows) + slack * old.batch_size):
        yield "the share of each corpus's rows", old.rows, new.rows, True


def _close(old: dict[str, int], new: dict[str, int], slack: float) -> bool:
    same_order = list(old) == list(new)
    return same_order and all(math.isclose(old[key], new[key], abs_tol=slack) for key in old)


def _difference(name: str, old: object, new: object, allowed_in_branch: bool) -> Difference:
    was, now = without_folders(str(old)), without_folders(str(new))
    if was != now:
        return Difference(f"{name} was {was}, now {now}", allowed_in_branch)
    if allowed_in_branch:  # A branch's changes are shown in its report, which holds no local path.
        return Difference(f"{name} is another {now}", allowed_in_branch)
    return Difference(f"{name} was {old}, now {new}", allowed_in_branch)


def _listed(differences: list[Difference]) -> str:
    texts = [difference.text for difference in differences[:MAX_LISTED]]
    if len(differences) > MAX_LISTED:
        texts.append(f"and {len(differences) - MAX_LISTED} more")
    return "; ".join(texts)
