"""Answers, for any step of a run, its stage, tasks, learning rate and position in each corpus.

A plan needs no data, and answers for step one million as fast as for step zero.
"""

import math
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

from data_utils.support.console import table
from data_utils.support.options import format_count
from pretrain.planning.sharing import interleave
from pretrain.planning.spec import RunSpec, StageSpec, summarise
from pretrain.tasks import step_task_names
from pretrain.tasks.base import Task


@dataclass(frozen=True)
class Offset:
    """How much of the run comes before a stage."""

    steps: int = 0
    tokens: int = 0
    rows: Mapping[str, int] = field(default_factory=dict)  # Of the stage's length, by corpus.


@dataclass(frozen=True)
class Step:
    number: int  # Counted from 0.
    stage: StageSpec
    tasks: tuple[str, ...]  # The tasks that shape the input.
    trained: tuple[str, ...]  # Those of them that have a loss.
    lr: float = 0.0
    offset: Offset = Offset()

    @property
    def done_in_stage(self) -> int:
        return self.number + 1 - self.offset.steps

    @property
    def tokens(self) -> int:
        """The run's total of tokens once this step is done."""
        return self.offset.tokens + self.done_in_stage * self.stage.step_tokens

    @property
    def ends_stage(self) -> bool:
        return self.done_in_stage == self.stage.step_count

    def crosses(self, interval_tokens: int) -> bool:
        """Return whether this step takes the run past a multiple of the interval."""
        before = self.tokens - self.stage.step_tokens
        return self.tokens // interval_tokens > before // interval_tokens

    def locate(self, row: int) -> tuple[str, int]:
        """Return the corpus of one of this step's rows, and how many rows it gave before."""
        row_in_stage = (self.done_in_stage - 1) * self.stage.batch_size + row
        index, earlier = interleave(list(self.stage.rows.values()), row_in_stage)
        corpus = list(self.stage.rows)[index]
        return corpus, self.offset.rows.get(corpus, 0) + earlier


class Plan:
    def __init__(self, spec: RunSpec, known: Mapping[str, Task]) -> None:
        """`known` holds at least every task that the spec's stages name."""
        self.spec = spec
        self.stages = spec.stages
        self.tasks = {name: known[name] for name in spec.tasks}
        self.always = tuple(summarise(spec.stages)["always"])
        self.steps = spec.steps
        self.tokens = sum(stage.tokens for stage in self.stages)
        self._known = known
        self._offsets: list[Offset] = []
        steps = tokens = 0
        rows_by_length: dict[int, Counter[str]] = defaultdict(Counter)
        for stage in self.stages:
            self._offsets.append(Offset(steps, tokens, dict(rows_by_length[stage.seq_length])))
            steps += stage.step_count
            tokens += stage.tokens
            rows_by_length[stage.seq_length].update(stage.rows)

    def ends_stage_at(self, steps_done: int) -> bool:
        placed = zip(self.stages, self._offsets, strict=True)
        # A branch splits a stage into pieces of the same name, and only the last one ends it.
        ends = {stage.name: offset.steps + stage.step_count for stage, offset in placed}
        return steps_done in ends.values()

    def step(self, number: int) -> Step:
        index = bisect_right(self._offsets, number, key=lambda offset: offset.steps) - 1
        stage, offset = self.stages[index], self._offsets[index]
        turn, _ = interleave(list(stage.steps.values()), number - offset.steps)
        done, cycle = self._position_in_cycle(index, number)
        if self.spec.final_mask_rate:
            change = (self.spec.final_mask_rate - stage.mask_rate) * done / cycle
            stage = stage.replace(mask_rate=stage.mask_rate + change)
        entry = list(stage.steps)[turn]
        return self._step(number, stage, offset, entry, self._lr(stage, done, cycle))

    def with_always(self, tasks: tuple[str, ...]) -> tuple[str, ...]:
        """Return these tasks together with those that join every step of the run."""
        return step_task_names(self._known[name] for name in (*self.always, *tasks))

    def step_counts(self) -> list[tuple[Step, int]]:
        """Return a sample step for each entry of each stage, with the number of such steps.

        Entries with a task that a branch has dropped are left out.
        """
        counts = [
            (self._step(offset.steps, stage, offset, entry), count)
            for stage, offset in zip(self.stages, self._offsets, strict=True)
            for entry, count in stage.steps.items()
        ]
        return [(step, count) for step, count in counts if set(step.tasks) <= self.tasks.keys()]

    def kinds_of_step(self) -> list[Step]:
        return [step for step, _ in self.step_counts()]

    def _step(
        self, number: int, stage: StageSpec, offset: Offset, entry: str, lr: float = 0.0
    ) -> Step:
        tasks = step_task_names(self._known[name] for name in (*stage.always, *entry.split("+")))
        trained = tuple(stage.always) if self.spec.no_aux else tasks
        return Step(number, stage, tasks, trained, lr, offset)

    def _position_in_cycle(self, index: int, number: int) -> tuple[int, int]:
        """Return the tokens before a step in its learning-rate cycle, and the cycle's length."""
        offset = self._offsets[index]
        placed = zip(self.stages, self._offsets, strict=True)
        warm_ups = [start.tokens for stage, start in placed if stage.rewarm]
        begin = max((tokens for tokens in warm_ups if tokens <= offset.tokens), default=0)
        end = min((tokens for tokens in warm_ups if tokens > offset.tokens), default=self.tokens)
        before = offset.tokens + (number - offset.steps) * self.stages[index].step_tokens
        return before - begin, end - begin

    def _lr(self, stage: StageSpec, done: int, cycle: int) -> float:
        """Warm-up uses the end of a step and decay its start, so that no step has a rate of 0."""
        optimizer = self.spec.optimizer
        warm = optimizer.warmup * cycle
        if done < warm:
            return stage.lr * min((done + stage.step_tokens) / warm, 1)
        progress = (done - warm) / (cycle - warm)
        into_cooldown = max(1 - (1 - done / cycle) / optimizer.cooldown, 0)
        factors = {
            "linear": 1 - progress,
            "cosine": (1 + math.cos(math.pi * progress)) / 2,
            "constant": 1,
            "wsd": 1 - math.sqrt(into_cooldown),
        }
        return stage.lr * factors[optimizer.lr_decay_style]


def format_stages(stages: list[StageSpec]) -> str:
    """Return the table that the `plan` command prints."""
    rows = [
        [
            f"{stage.name} (rewarm)" if stage.rewarm else stage.name,
            ", ".join(f"{entry} {format_count(n)}" for entry, n in stage.budgets.items()),
            f"{stage.batch_size} x {stage.seq_length}",
            f"{stage.lr:g}",
            f"{stage.step_count:,}",
            format_count(stage.tokens),
        ]
        for stage in stages
    ]
    total = summarise(stages)
    always = ", ".join(f"{task} in every step" for task in total["always"])
    rows.append(["total", always, "", "", f"{total['steps']:,}", format_count(total["tokens"])])
    return table(["stage", "tasks", "rows", "lr", "steps", "tokens"], rows, left=2)
