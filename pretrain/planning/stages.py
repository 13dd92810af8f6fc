"""Compiles stages: their budgets become whole steps, and their corpora's weights whole rows."""

import logging
import math
from collections import defaultdict
from collections.abc import Mapping

from data_utils.support.errors import UserError
from pretrain.planning.settings import Settings, StageSettings
from pretrain.planning.sharing import apportion, turns_before
from pretrain.planning.sources import Source, corpus_weights
from pretrain.planning.spec import StageSpec
from pretrain.tasks import MLM, alternating_steps, canonical, step_task_names
from pretrain.tasks.base import Task

log = logging.getLogger(__name__)

SHAPE_SETTINGS = ("seq_length", "batch_size", "masking", "mask_rate", "max_preds_per_seq", "lr")


class StageCompiler:
    """Rounding remainders are carried from stage to stage, so that the errors do not add up.

    An entry is a set of tasks that share a step, joined with +.
    """

    def __init__(
        self, settings: Settings, tasks: Mapping[str, Task], corpus_names: Mapping[Source, str]
    ) -> None:
        self.settings = settings
        self.tasks = tasks
        self.corpus_names = corpus_names

    def compile(self) -> list[StageSpec]:
        """Return the stages of a new run, and warn where they differ from the settings."""
        self._owed_tokens: dict[str, float] = defaultdict(float)  # By entry.
        self._owed_rows: dict[str, float] = defaultdict(float)  # By corpus.
        stages = [self._stage(given, self._steps(given)) for given in self.settings.stages or []]
        self._warn_of_unused_settings(stages)
        return stages

    def compile_after(self, done: list[StageSpec]) -> list[StageSpec]:
        """Return a branch's stages: those `done` by its parent, then the remaining budgets."""
        self._owed_tokens = defaultdict(float)
        self._owed_rows = defaultdict(float)
        stages: list[StageSpec] = []
        for given in self.settings.stages or []:
            budgets = self._budgets(given)
            for entry, tokens in budgets.items():
                self._owed_tokens[entry] += tokens
            pieces = [piece for piece in done if piece.name == given.name]
            stages += [self._stage(given, piece.steps, piece) for piece in pieces]
            if len(stages) >= len(done):
                steps = self._steps_owed(budgets, self._step_tokens(given))
                if steps:
                    stages.append(self._stage(given, steps))
        excess = -sum(self._owed_tokens.values())
        if excess > sum(stage.step_tokens for stage in stages):
            raise UserError(
                f"the checkpoint has trained {excess:,.0f} tokens more than this budget. "
                "Give a larger one."
            )
        return warm_up_once(stages)

    def _step_tokens(self, given: StageSettings) -> int:
        value = self.settings.of_stage
        return value(given, "batch_size") * value(given, "seq_length")

    def _budgets(self, given: StageSettings) -> dict[str, float]:
        """Return the tokens by entry. Summed tasks that cannot share a step split their budget."""
        budgets: dict[str, float] = defaultdict(float)
        for summed, tokens in given.tasks.items():
            if tokens:
                entries = alternating_steps(self.tasks[name] for name in summed.split("+"))
                for entry in entries:
                    budgets["+".join(entry)] += tokens / len(entries)
        if not budgets:
            raise UserError(
                f"{given.name} has no budget. Give one of its tasks some tokens, or remove it."
            )
        return budgets

    def _steps(self, given: StageSettings) -> dict[str, int]:
        step_tokens = self._step_tokens(given)
        steps = {}
        for entry, tokens in self._budgets(given).items():
            if entry in self.tasks and not self.tasks[entry].trains:
                tokens = step_tokens
            exact = tokens / step_tokens
            if exact < 1:
                log.warning(
                    f"{entry} has {tokens:,.0f} tokens in {given.name}, under one step of "
                    f"{step_tokens:,}; it gets one step."
                )
            self._owed_tokens[entry] += tokens
            owed = round(self._owed_tokens[entry] / step_tokens)
            steps[entry] = max(min(owed, math.ceil(exact)), math.floor(exact), 1)
        for entry in (entry for entry, tokens in given.tasks.items() if not tokens):
            log.warning(f"{entry} has a budget of 0 in {given.name}, so that stage skips it.")
        return steps

    def _steps_owed(self, budgets: dict[str, float], step_tokens: int) -> dict[str, int]:
        """Return the steps from a branch point to a stage's end, by each entry's remainder."""
        remaining = {
            entry: tokens
            for entry, tokens in self._owed_tokens.items()
            if tokens > (0 if entry in budgets else step_tokens)
        }
        count = round(sum(self._owed_tokens.values()) / step_tokens)
        if not remaining or count <= 0:
            return {}
        return {entry: steps for entry, steps in apportion(count, remaining).items() if steps}

    def _stage(
        self, given: StageSettings, steps: dict[str, int], done: StageSpec | None = None
    ) -> StageSpec:
        """Build a stage with these steps. One that is `done` keeps its batch size and rows."""
        settings = self.settings
        shape = {name: settings.of_stage(given, name) for name in SHAPE_SETTINGS}
        weights = {
            self.corpus_names[source]: weight
            for source, weight in corpus_weights(settings, given).items()
        }
        if done:
            shape["batch_size"] = done.batch_size
            rows = done.rows | {name: 0 for name in weights if name not in done.rows}
        else:
            rows = self._rows(weights, sum(steps.values()) * shape["batch_size"])
        always = [MLM] if settings.of_stage(given, "always_mlm") else []
        if settings.no_aux and not always:
            raise UserError("no_aux keeps only MLM's loss, so it needs always_mlm.")
        names = {*always, *"+".join(steps).split("+")}
        for name in sorted(names):
            _check_batch_size(self.tasks[name], shape["batch_size"], str(given.name))
        limits = filter(None, (given.micro_batch_size, settings.micro_batch_size))
        stage = StageSpec(
            name=str(given.name),
            steps=steps,
            rows=rows,
            always=always,
            loss_weights={
                name: weight
                for name, weight in self._loss_weights(given).items()
                if name in names and weight != 1
            },
            rewarm=given.rewarm,
            micro_batch_size=min(limits, default=None),
            **shape,
        )
        for entry, tokens in stage.budgets.items():
            self._owed_tokens[entry] -= tokens
        return stage

    def _loss_weights(self, given: StageSettings) -> dict[str, float]:
        weights = self.settings.loss_weights | (given.loss_weights or {})
        return {canonical(name, self.tasks): weight for name, weight in weights.items()}

    def _rows(self, weights: dict[str, float], count: int) -> dict[str, int]:
        for name, weight in weights.items():
            self._owed_rows[name] += count * weight / sum(weights.values())
        remaining = {name: max(self._owed_rows[name], 0) for name in weights}
        rows = apportion(count, remaining if any(remaining.values()) else weights)
        for name, taken in rows.items():
            self._owed_rows[name] -= taken
        return rows

    def _warn_of_unused_settings(self, stages: list[StageSpec]) -> None:
        settings = self.settings
        trained = tasks_of(stages, self.tasks, no_aux=settings.no_aux)
        for name in sorted(settings.loss_weights.keys() - trained.keys()):
            log.warning(f"loss_weights names {name}, which no stage trains.")
        for name in (*SHAPE_SETTINGS, "train_data"):
            own = [getattr(stage, name) for stage in settings.stages or []]
            default = Settings.model_fields[name].default
            if all(own) and getattr(settings, name) not in (default, *own):
                log.warning(f"{name} has no effect, because every stage sets its own.")


def _check_batch_size(task: Task, batch_size: int, stage: str) -> None:
    """Check that a batch holds at least two complete groups of a contrastive task's rows."""
    rows = task.rows_per_group
    if rows > 1 and (batch_size % rows or batch_size < 2 * rows):
        multiple = "even" if rows == 2 else f"a multiple of {rows}"
        raise UserError(
            f"{task.name} takes {rows} rows at a time, so batch_size should be {multiple} and "
            f"{2 * rows} or more in {stage}."
        )


def tasks_of(
    stages: list[StageSpec], known: Mapping[str, Task], *, no_aux: bool
) -> dict[str, Task]:
    """Return the tasks that the stages use, without any that another task always replaces."""
    used = {MLM: known[MLM]} if no_aux else {}
    for stage in stages:
        for entry in stage.steps:
            names = step_task_names(known[name] for name in [*stage.always, *entry.split("+")])
            used |= {name: known[name] for name in names}
    for name, task in used.items():
        if task.alone and len(used) > 1:
            others = ", ".join(other for other in used if other != name)
            raise UserError(
                f"{name} trains alone, and this run has {others} too. Name its tasks with modes "
                "and always_mlm, or train them in a run of their own, with this one as init."
            )
    return used


def early_stopping_set(stage: str, corpus: str, sets: list[str]) -> str | None:
    """Return the validation set that selects a stage's best checkpoint.

    It is the one with the stage's name, or else that of its main corpus, or else the first.
    """
    return next((name for name in (stage, corpus, *sets) if name in sets), None)


def first_steps(stages: list[StageSpec], count: int) -> list[StageSpec]:
    """Return the stages of the first `count` steps, with the last one truncated."""
    done = []
    for stage in stages:
        taken = min(count, stage.step_count)
        if not taken:
            break
        steps = turns_before(list(stage.steps.values()), taken)
        rows = turns_before(list(stage.rows.values()), taken * stage.batch_size)
        done.append(
            stage.replace(
                steps={entry: n for entry, n in zip(stage.steps, steps, strict=True) if n},
                rows=dict(zip(stage.rows, rows, strict=True)),
            )
        )
        count -= taken
    return done


def warm_up_once(pieces: list[StageSpec]) -> list[StageSpec]:
    """Clear `rewarm` on all but the first piece of each stage."""
    firsts = {piece.name: piece for piece in reversed(pieces)}
    return [
        piece if piece is firsts[piece.name] else piece.replace(rewarm=False) for piece in pieces
    ]
