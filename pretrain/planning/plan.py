"""A run's spec, step by step: each step's stage, tasks, learning rate and place in each corpus.

A plan needs no data, and answers for step one million as fast as for step zero.
"""

import math
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from data_utils.support.console import table
from data_utils.support.options import format_count
from pretrain.planning.sharing import interleave
from pretrain.planning.spec import RunSpec, StageSpec, summarise
from pretrain.tasks import together
from pretrain.tasks.base import Task
from pretrain.text.example import RowFormat


@dataclass(frozen=True)
class Mix:
    """How a stage's rows are shared among corpora."""

    corpora: tuple[str, ...]
    rows: tuple[int, ...]
    read_before: tuple[int, ...]  # the windows of this length that earlier stages took

    def place(self, row: int) -> tuple[str, int]:
        """The corpus of one of the stage's rows, and how many windows were read of it before."""
        which, earlier = interleave(self.rows, row)
        return self.corpora[which], self.read_before[which] + earlier


@dataclass(frozen=True)
class Stage:
    """A stage of the spec, in its place in the run."""

    name: str
    first_step: int
    first_token: int
    entries: dict[tuple[str, ...], int]  # steps for each set of tasks that is trained together
    style: RowFormat
    batch_size: int
    micro_batch_size: int | None
    mix: Mix
    lr: float = 0.0
    rewarm: bool = False
    always: tuple[str, ...] = ()
    loss_weights: dict[str, float] = field(default_factory=dict)

    @property
    def steps(self) -> int:
        return sum(self.entries.values())

    @property
    def step_tokens(self) -> int:
        return self.batch_size * self.style.seq_length

    @property
    def tokens(self) -> int:
        return self.steps * self.step_tokens


@dataclass(frozen=True)
class Step:
    number: int  # from 0
    stage: Stage
    tasks: tuple[str, ...]  # These shape the input.
    trained: tuple[str, ...]  # These have a loss.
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
        before = self.tokens - self.stage.step_tokens
        return self.tokens // interval_tokens > before // interval_tokens


class Plan:
    def __init__(self, spec: RunSpec, known: Mapping[str, Task]) -> None:
        """`known` holds at least every task that the spec's stages name."""
        self.spec = spec
        self.stages = _placed(spec.stages)
        self.tasks = {name: known[name] for name in spec.tasks}
        self.no_aux = spec.no_aux
        self.always = tuple(summarise(spec.stages)["always"])
        self.steps = spec.steps
        self.tokens = sum(stage.tokens for stage in self.stages)
        self._known = known

    def ends_stage_at(self, steps_done: int) -> bool:
        ends = {stage.name: stage.first_step + stage.steps for stage in self.stages}
        return steps_done in ends.values()

    @property
    def validation_format(self) -> RowFormat:
        """The first stage's, at one mask rate, so that all of a run's scores can be compared."""
        style = self.stages[0].style
        return replace(style, mask_rate=self.spec.final_mask_rate or style.mask_rate)

    def step(self, number: int) -> Step:
        index = bisect_right(self.stages, number, key=lambda stage: stage.first_step) - 1
        stage = self.stages[index]
        which, _ = interleave(list(stage.entries.values()), number - stage.first_step)
        done, cycle = self._place_in_cycle(index, number)
        if self.spec.final_mask_rate:
            first = stage.style.mask_rate
            rate = first + (self.spec.final_mask_rate - first) * done / cycle
            stage = replace(stage, style=replace(stage.style, mask_rate=rate))
        return self._step(number, stage, list(stage.entries)[which], self._lr(stage, done, cycle))

    def with_always(self, tasks: tuple[str, ...]) -> tuple[str, ...]:
        """These tasks, with those that join every step of the run."""
        return together(self._known[name] for name in (*self.always, *tasks))

    def step_counts(self) -> list[tuple[Step, int]]:
        """A step for each entry of each stage, and how many such steps the stage has.

        The steps of a parent's task that a branch has dropped are left out.
        """
        counts = [
            (self._step(stage.first_step, stage, entry), count)
            for stage in self.stages
            for entry, count in stage.entries.items()
        ]
        return [(step, count) for step, count in counts if set(step.tasks) <= self.tasks.keys()]

    def kinds_of_step(self) -> list[Step]:
        return [step for step, _ in self.step_counts()]

    def _step(self, number: int, stage: Stage, entry: tuple[str, ...], lr: float = 0.0) -> Step:
        tasks = together(self._known[name] for name in (*stage.always, *entry))
        return Step(number, stage, tasks, stage.always if self.no_aux else tasks, lr)

    def _place_in_cycle(self, index: int, number: int) -> tuple[int, int]:
        """The tokens of a step's learning-rate cycle that come before it, and all of them."""
        stage = self.stages[index]
        earlier = [one.first_token for one in self.stages[: index + 1] if one.rewarm]
        later = [one.first_token for one in self.stages[index + 1 :] if one.rewarm]
        begin = max(earlier, default=0)
        end = min(later, default=self.tokens)
        before = stage.first_token + (number - stage.first_step) * stage.step_tokens
        return before - begin, end - begin

    def _lr(self, stage: Stage, done: int, cycle: int) -> float:
        """Warm-up counts a step's end and decay its start, so that no step has a rate of zero."""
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


def _placed(specs: list[StageSpec]) -> list[Stage]:
    stages = []
    step = 0
    token = 0
    read: dict[int, Counter[str]] = defaultdict(Counter)  # rows, by their length and corpus
    for spec in specs:
        read_before = tuple(read[spec.seq_length][name] for name in spec.rows)
        stages.append(
            Stage(
                name=spec.name,
                first_step=step,
                first_token=token,
                entries={tuple(entry.split("+")): count for entry, count in spec.steps.items()},
                style=spec.style,
                batch_size=spec.batch_size,
                micro_batch_size=spec.micro_batch_size,
                mix=Mix(tuple(spec.rows), tuple(spec.rows.values()), read_before),
                lr=spec.lr,
                rewarm=spec.rewarm,
                always=tuple(spec.always),
                loss_weights=spec.loss_weights,
            )
        )
        step += spec.step_count
        token += spec.tokens
        read[spec.seq_length].update(spec.rows)
    return stages


def format_stages(stages: list[StageSpec]) -> str:
    """The table that `plan` prints."""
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
