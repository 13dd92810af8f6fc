"""Turns each stage's budgets into whole steps, and its corpora's weights into whole rows."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from data_utils.support.errors import UserError
from pretrain.planning.settings import Settings, StageSettings
from pretrain.planning.sharing import Piece, apportion, interleave
from pretrain.tasks import canonical, turns
from pretrain.tasks.base import Task
from pretrain.text.example import RowFormat

Entry = tuple[str, ...]  # the tasks that share a step
Source = tuple[str, ...]  # the paths that make one corpus


def weighted_sources(data: list[str] | dict[str, float]) -> dict[Source, float]:
    return (
        {(path,): weight for path, weight in data.items()}
        if isinstance(data, dict)
        else {tuple(data): 1.0}
    )


def source_name(source: Source, among: Iterable[Source] = ()) -> str:
    """A corpus's short name: no more of the machine's folders than it takes to tell it from the others."""

    def name(paths: Source, depth: int) -> str:
        ends = ("/".join(Path(path).parts[-depth:]) for path in paths[:2])
        return "+".join(ends) + (f"+{len(paths) - 2}" if paths[2:] else "")

    others = set(among) - {source}
    distinct = (
        depth
        for depth in range(1, 9)
        if all(name(one, depth) != name(source, depth) for one in others)
    )
    return name(source, next(distinct, 1))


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

    def piece(self) -> Piece:
        steps = {"+".join(tasks): count for tasks, count in self.entries.items()}
        return {
            "name": self.name,
            "steps": steps,
            "batch_size": self.batch_size,
            "rows": list(self.mix.rows),
        }


class Compiler:
    """Makes `stages`. What rounding leaves owing is carried from each to the next, so that errors do not add up."""

    def __init__(
        self, settings: Settings, known: Mapping[str, Task], done: Sequence[Piece] = ()
    ) -> None:
        self.settings, self.known = settings, known
        self.stages: list[Stage] = []
        self.notes: list[str] = []
        self._owed_tokens: dict[Entry, float] = defaultdict(float)
        self._owed_rows: dict[Source, float] = defaultdict(float)
        for given in settings.stages or []:
            step_tokens = self._value(given, "batch_size") * self._value(given, "seq_length")
            budgets = self._budgets(given)
            if not done:
                self._add(given, self._steps(given, budgets, step_tokens))
                continue
            for tasks, budget in budgets.items():
                self._owed_tokens[tasks] += budget
            for piece in (piece for piece in done if piece["name"] == given.name):
                entries = {
                    tuple(canonical(n, known) for n in key.split("+")): s
                    for key, s in piece["steps"].items()
                }
                self._add(given, entries, piece)
            if len(self.stages) >= len(done) and (
                entries := self._steps_owed(budgets, step_tokens)
            ):
                self._add(given, entries)
        if done and (over := -sum(self._owed_tokens.values())) > sum(
            one.step_tokens for one in self.stages
        ):
            raise UserError(
                f"the checkpoint has trained {over:,.0f} tokens more than this budget. Give a larger one."
            )

    def _value(self, given: StageSettings, name: str) -> Any:
        return getattr(given, name) or getattr(self.settings, name)

    def _budgets(self, given: StageSettings) -> dict[Entry, float]:
        budgets: dict[Entry, float] = defaultdict(float)
        for key, tokens in given.tasks.items():
            if not tokens:
                self.notes.append(
                    f"{key} has a budget of 0 in {given.name}, so it sits that stage out."
                )
                continue
            for tasks in (parts := turns(self.known[name] for name in key.split("+"))):
                budgets[tasks] += tokens / len(parts)
        if not budgets:
            raise UserError(
                f"{given.name} has no budget. Give one of its tasks some tokens, or remove it."
            )
        return budgets

    def _steps(
        self, given: StageSettings, budgets: dict[Entry, float], step_tokens: int
    ) -> dict[Entry, int]:
        entries = {}
        for tasks, budget in budgets.items():
            if (exact := budget / step_tokens) < 1:
                self.notes.append(
                    f"{'+'.join(tasks)} has {budget:,.0f} tokens in {given.name}, under one step of {step_tokens:,}; "
                    "it gets one step."
                )
            self._owed_tokens[tasks] += budget
            owed = round(self._owed_tokens[tasks] / step_tokens)
            entries[tasks] = max(min(owed, math.ceil(exact)), math.floor(exact), 1)
        return entries

    def _steps_owed(self, budgets: dict[Entry, float], step_tokens: int) -> dict[Entry, int]:
        """In a branch: the steps that bring the run up to this stage's end, shared by what each entry still lacks."""
        owed = self._owed_tokens
        lacking = {
            tasks: tokens
            for tasks, tokens in owed.items()
            if tokens > (0 if tasks in budgets else step_tokens)
        }
        steps = round(sum(owed.values()) / step_tokens)
        return (
            {tasks: n for tasks, n in apportion(steps, lacking).items() if n}
            if lacking and steps > 0
            else {}
        )

    def _add(
        self, given: StageSettings, entries: dict[Entry, int], done: Piece | None = None
    ) -> None:
        style = RowFormat(
            *(
                self._value(given, n)
                for n in ("seq_length", "masking", "mask_rate", "max_preds_per_seq")
            )
        )
        batch_size = done["batch_size"] if done else self._value(given, "batch_size")
        for name in (name for tasks in entries for name in tasks if self.known[name].paired):
            if batch_size % 2 or batch_size < 4:
                raise UserError(
                    f"{name} takes rows in twos, so batch_size should be even and 4 or more in {given.name}."
                )
        for tasks, steps in entries.items():
            self._owed_tokens[tasks] -= steps * batch_size * style.seq_length
        weights = self._weights(given)
        rows = (
            [*done["rows"], *[0] * len(weights)]
            if done
            else self._rows(weights, sum(entries.values()) * batch_size)
        )
        read: Counter[Source] = Counter()
        for stage in self.stages:
            if stage.style.seq_length == style.seq_length:
                read.update(dict(zip(stage.mix.sources, stage.mix.rows, strict=True)))
        stage = Stage(
            name=str(given.name),
            first_step=sum(stage.steps for stage in self.stages),
            first_token=sum(stage.tokens for stage in self.stages),
            entries=entries,
            style=style,
            batch_size=batch_size,
            micro_batch_size=min(
                filter(None, (given.micro_batch_size, self.settings.micro_batch_size)), default=None
            ),
            mix=Mix(
                tuple(weights),
                tuple(rows[: len(weights)]),
                tuple(read[source] for source in weights),
            ),
            lr=self._value(given, "lr"),
            rewarm=given.rewarm and given.name not in [stage.name for stage in self.stages],
        )
        self.stages.append(stage)

    def _weights(self, given: StageSettings) -> dict[Source, float]:
        weights = weighted_sources(self._value(given, "train_data"))
        if replay := tuple(self.settings.replay_data):
            share = self.settings.replay_share
            weights[replay] = weights.get(replay, 0) + sum(weights.values()) * share / (1 - share)
        return weights

    def _rows(self, weights: dict[Source, float], rows: int) -> list[int]:
        if self.settings.task_edition == 1:  # which rounded each stage by itself
            return list(apportion(rows, weights).values())
        for source, weight in weights.items():
            self._owed_rows[source] += rows * weight / sum(weights.values())
        lacking = {source: max(self._owed_rows[source], 0) for source in weights}
        counts = apportion(rows, lacking if any(lacking.values()) else weights)
        for source, count in counts.items():
            self._owed_rows[source] -= count
        return list(counts.values())
