"""The plan of a run: for any step, its stage, tasks, shape, learning rate and place in each corpus.

A plan needs no data, and answers for step one million as fast as for step zero.
"""

import logging
import math
from bisect import bisect_right
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from data_utils.support.console import table
from data_utils.support.errors import UserError
from data_utils.support.options import format_count
from pretrain.planning.config import make_tasks
from pretrain.planning.settings import Settings, StageSettings
from pretrain.tasks import MLM, together, turns
from pretrain.tasks.base import Task
from pretrain.text.example import RowFormat

log = logging.getLogger(__name__)

Source = tuple[str, ...]  # the paths that make one corpus


def interleave(counts: Sequence[int], position: int) -> tuple[int, int]:
    """Spread runs of these sizes evenly through each other: whose turn is `position`, and how many has it had?"""
    if len(counts) == 1:
        return 0, position
    half = len(counts) // 2
    left, total = sum(counts[:half]), sum(counts)
    before, after = ((2 * at * left + total) // (2 * total) for at in (position, position + 1))
    if after > before:
        return interleave(counts[:half], before)
    which, earlier = interleave(counts[half:], position - before)
    return half + which, earlier


def weighted_sources(data: list[str] | dict[str, float]) -> dict[Source, float]:
    return {(path,): weight for path, weight in data.items()} if isinstance(data, dict) else {tuple(data): 1.0}


def source_name(source: Source) -> str:
    """A corpus's short name, which gives away no folder of the machine."""
    return "+".join(Path(path).name for path in source[:2]) + (f"+{len(source) - 2}" if source[2:] else "")


@dataclass(frozen=True)
class Mix:
    """How a stage's rows are shared among corpora."""

    sources: tuple[Source, ...]
    rows: tuple[int, ...]
    read_before: tuple[int, ...]  # windows of this length that earlier stages took

    def place(self, row: int) -> tuple[Source, int]:
        which, earlier = interleave(self.rows, row)
        return self.sources[which], self.read_before[which] + earlier


@dataclass(frozen=True)
class Stage:
    name: str
    first_step: int
    first_token: int
    entries: dict[tuple[str, ...], int]  # steps for each set of tasks that is trained together
    style: RowFormat
    batch_size: int
    micro_batch_size: int | None
    mix: Mix
    lr: float
    rewarm: bool

    @property
    def steps(self) -> int:
        return sum(self.entries.values())

    @property
    def step_tokens(self) -> int:
        return self.batch_size * self.style.seq_length

    @property
    def tokens(self) -> int:
        return self.steps * self.step_tokens

    def budgets(self) -> dict[str, int]:
        return {"+".join(tasks): steps * self.step_tokens for tasks, steps in self.entries.items()}


@dataclass(frozen=True)
class Step:
    number: int  # from 0
    stage: Stage
    tasks: tuple[str, ...]  # these shape the input
    trained: tuple[str, ...]  # these have a loss
    lr: float = 0.0

    @property
    def done_in_stage(self) -> int:
        return self.number + 1 - self.stage.first_step

    @property
    def tokens(self) -> int:
        """The run's tokens once this step is done."""
        return self.stage.first_token + self.done_in_stage * self.stage.step_tokens

    @property
    def ends_stage(self) -> bool:
        return self.done_in_stage == self.stage.steps

    def passes(self, interval_tokens: int) -> bool:
        """Whether this step takes the run past a multiple of the interval."""
        return self.tokens // interval_tokens > (self.tokens - self.stage.step_tokens) // interval_tokens


class Plan:
    """The stages of a run, with every budget turned into steps."""

    def __init__(self, settings: Settings) -> None:
        if settings.no_aux and not settings.always_mlm:
            raise UserError("no_aux keeps only MLM's loss, so it needs always_mlm.")
        self.always = (MLM,) if settings.always_mlm else ()
        self.no_aux, self.warmup, self.decay = settings.no_aux, settings.warmup, settings.lr_decay_style
        self.cooldown, self.final_mask_rate = settings.cooldown, settings.final_mask_rate
        self.stages: list[Stage] = []
        self.notes: list[str] = []  # where the plan departs from what was asked
        self._owed: dict[tuple[str, ...], float] = {}
        known = make_tasks(settings)
        for stage in settings.stages or []:
            self.stages.append(self._compile(stage, settings, known))
        names = [name for stage in self.stages for tasks in stage.entries for name in tasks]
        self._named = {name: known[name] for name in (*self.always, *names)}
        used = {name for step in self.kinds_of_step() for name in step.tasks} | set(self.always * self.no_aux)
        self.tasks = {name: task for name, task in self._named.items() if name in used}  # one may stand in for another
        self._note_unused(settings)

    @property
    def steps(self) -> int:
        return sum(stage.steps for stage in self.stages)

    @property
    def tokens(self) -> int:
        return sum(stage.tokens for stage in self.stages)

    @property
    def validation_format(self) -> RowFormat:
        """The first stage's, at one mask rate, so that all of a run's scores can be compared."""
        style = self.stages[0].style
        return replace(style, mask_rate=self.final_mask_rate or style.mask_rate)

    def step(self, number: int) -> Step:
        index = bisect_right(self.stages, number, key=lambda stage: stage.first_step) - 1
        stage = self.stages[index]
        which, _ = interleave(list(stage.entries.values()), number - stage.first_step)
        tasks = self.with_always(list(stage.entries)[which])
        done, cycle = self._place_in_cycle(index, number)
        if self.final_mask_rate:
            rate = stage.style.mask_rate + (self.final_mask_rate - stage.style.mask_rate) * done / cycle
            stage = replace(stage, style=replace(stage.style, mask_rate=rate))
        return Step(number, stage, tasks, self.always if self.no_aux else tasks, self._lr(stage, done, cycle))

    def with_always(self, tasks: tuple[str, ...]) -> tuple[str, ...]:
        return together(self._named[name] for name in (*self.always, *tasks))

    def kinds_of_step(self) -> list[Step]:
        """A step for each entry of each stage."""
        steps = []
        for stage in self.stages:
            for entry in stage.entries:
                tasks = self.with_always(entry)
                steps.append(Step(stage.first_step, stage, tasks, tasks))
        return steps

    def _place_in_cycle(self, index: int, number: int) -> tuple[int, int]:
        """The tokens of its learning-rate cycle that come before a step, and those of the whole cycle."""
        stage = self.stages[index]
        begin = max((s.first_token for s in self.stages[: index + 1] if s.rewarm), default=0)
        end = min((s.first_token for s in self.stages[index + 1 :] if s.rewarm), default=self.tokens)
        return stage.first_token + (number - stage.first_step) * stage.step_tokens - begin, end - begin

    def _lr(self, stage: Stage, done: int, cycle: int) -> float:
        """Warm-up counts the step's end and decay its start, so that no step has a rate of zero."""
        warm = self.warmup * cycle
        if done < warm:
            return stage.lr * min((done + stage.step_tokens) / warm, 1)
        progress = (done - warm) / (cycle - warm)
        factor = {
            "linear": 1 - progress,
            "cosine": (1 + math.cos(math.pi * progress)) / 2,
            "constant": 1,
            "wsd": 1 - math.sqrt(max(1 - (1 - done / cycle) / self.cooldown, 0)),
        }
        return stage.lr * factor[self.decay]

    def _compile(self, given: StageSettings, settings: Settings, known: Mapping[str, Task]) -> Stage:
        def value(name: str) -> Any:
            return getattr(given, name) or getattr(settings, name)

        style = RowFormat(*map(value, ("seq_length", "masking", "mask_rate", "max_preds_per_seq")))
        batch_size = value("batch_size")
        entries = self._steps(given, batch_size * style.seq_length, known)
        for name in (name for tasks in entries for name in tasks if known[name].paired):
            if batch_size % 2 or batch_size < 4:
                raise UserError(
                    f"{name} takes rows in twos, so batch_size should be even and 4 or more in {given.name}."
                )
        mix = self._mix(weighted_sources(value("train_data")), sum(entries.values()) * batch_size, style.seq_length)
        return Stage(
            str(given.name),
            self.steps,
            self.tokens,
            entries,
            style,
            batch_size,
            min(filter(None, (given.micro_batch_size, settings.micro_batch_size)), default=None),
            mix,
            value("lr"),
            given.rewarm,
        )

    def _steps(self, given: StageSettings, step_tokens: int, known: Mapping[str, Task]) -> dict[tuple[str, ...], int]:
        budgets: dict[tuple[str, ...], float] = {}
        for key, tokens in given.tasks.items():
            if not tokens:
                self.notes.append(f"{key} has a budget of 0 in {given.name}, so it sits that stage out.")
                continue
            parts = turns(known[name] for name in key.split("+"))
            for tasks in parts:
                budgets[tasks] = budgets.get(tasks, 0) + tokens / len(parts)
        if not budgets:
            raise UserError(f"{given.name} has no budget. Give one of its tasks some tokens, or remove it.")
        entries = {}
        for tasks, budget in budgets.items():
            if (exact := budget / step_tokens) < 1:
                self.notes.append(
                    f"{'+'.join(tasks)} has {budget:,.0f} tokens in {given.name}, under one step of {step_tokens:,}; "
                    "it gets one step."
                )
            # Round towards what earlier stages left owing, so that errors do not add up over a run.
            owed = self._owed.get(tasks, 0) + budget
            entries[tasks] = max(min(round(owed / step_tokens), math.ceil(exact)), math.floor(exact), 1)
            self._owed[tasks] = owed - entries[tasks] * step_tokens
        return entries

    def _mix(self, weights: dict[Source, float], rows: int, seq_length: int) -> Mix:
        read: Counter[Source] = Counter()
        for stage in self.stages:
            if stage.style.seq_length == seq_length:
                read.update(dict(zip(stage.mix.sources, stage.mix.rows, strict=True)))
        shares = list(weights.values())
        bounds = [round(rows * sum(shares[:i]) / sum(shares)) for i in range(len(shares) + 1)]
        counts = tuple(bounds[i + 1] - bounds[i] for i in range(len(shares)))
        return Mix(tuple(weights), counts, tuple(read[source] for source in weights))

    def _note_unused(self, settings: Settings) -> None:
        for name in sorted(settings.loss_weights.keys() - self.tasks.keys()):
            self.notes.append(f"loss_weights names {name}, which no stage trains.")
        for name in ("seq_length", "batch_size", "train_data", "masking", "mask_rate", "max_preds_per_seq", "lr"):
            own = [getattr(stage, name) for stage in settings.stages or []]
            if all(own) and getattr(settings, name) not in (Settings.model_fields[name].default, *own):
                self.notes.append(f"{name} has no effect, because every stage sets its own.")

    def warn(self) -> None:
        for note in self.notes:
            log.warning(note)

    def to_json(self) -> dict[str, Any]:
        """What `plan --json` prints."""
        stages = [
            {
                "name": stage.name,
                "steps": stage.steps,
                "tasks": stage.budgets(),
                "tokens": stage.tokens,
                "batch_size": stage.batch_size,
                "seq_length": stage.style.seq_length,
                "lr": stage.lr,
                "rewarm": stage.rewarm,
                "data": [source_name(source) for source in stage.mix.sources],
            }
            for stage in self.stages
        ]
        return {"stages": stages, "steps": self.steps, "tokens": self.tokens, "always": list(self.always)}

    def __str__(self) -> str:
        rows = [
            [
                stage.name + (" (rewarm)" if stage.rewarm else ""),
                ", ".join(f"{key} {format_count(tokens)}" for key, tokens in stage.budgets().items()),
                f"{stage.batch_size} x {stage.style.seq_length}",
                f"{stage.lr:g}",
                f"{stage.steps:,}",
                format_count(stage.tokens),
            ]
            for stage in self.stages
        ]
        always = f"{MLM} in every step" if self.always else ""
        rows.append(["total", always, "", "", f"{self.steps:,}", format_count(self.tokens)])
        return table(["stage", "tasks", "rows", "lr", "steps", "tokens"], rows, left=2)


def plan(settings: Settings) -> dict[str, Any]:
    """A run's stages, budgets and steps, as `python -m pretrain plan --json` prints them."""
    return Plan(settings).to_json()
