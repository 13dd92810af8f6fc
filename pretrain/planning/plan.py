"""The plan of a run: for any step, its stage, tasks, shape, learning rate and place in each corpus.

A plan needs no data, and answers for step one million as fast as for step zero.
"""

import logging
import math
from bisect import bisect_right
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from data_utils.support.console import table
from data_utils.support.errors import UserError
from data_utils.support.options import format_count
from pretrain.planning.config import make_tasks
from pretrain.planning.settings import Settings
from pretrain.planning.sharing import Piece, interleave
from pretrain.planning.stages import Compiler, Source, Stage, source_name
from pretrain.planning.stages import Mix as Mix
from pretrain.tasks import MLM, together
from pretrain.text.example import RowFormat

log = logging.getLogger(__name__)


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
        return (
            self.tokens // interval_tokens
            > (self.tokens - self.stage.step_tokens) // interval_tokens
        )


class Plan:
    """The stages of a run, with every budget turned into steps."""

    def __init__(self, settings: Settings, done: Sequence[Piece] = ()) -> None:
        """`done` is what a branch's parent trained, in other steps than these settings would have."""
        if settings.no_aux and not settings.always_mlm:
            raise UserError("no_aux keeps only MLM's loss, so it needs always_mlm.")
        self.always = (MLM,) if settings.always_mlm else ()
        self.no_aux, self.warmup, self.decay = (
            settings.no_aux,
            settings.warmup,
            settings.lr_decay_style,
        )
        self.cooldown, self.final_mask_rate = settings.cooldown, settings.final_mask_rate
        known = make_tasks(settings)
        asked = Compiler(settings, known)
        self.asked = (
            asked.stages
        )  # as the settings have them, which is what a resume is checked against
        self.stages = Compiler(settings, known, done).stages if done else self.asked
        self.done, self._edition = done, settings.task_edition
        self.notes = asked.notes  # where the plan departs from what was asked
        names = [name for stage in self.stages for tasks in stage.entries for name in tasks]
        self._named = {name: known[name] for name in (*self.always, *names)}
        used = {name for step in self.kinds_of_step() for name in step.tasks} | set(
            self.always * self.no_aux
        )
        self.tasks = {
            name: task for name, task in self._named.items() if name in used
        }  # one may stand in for another
        self._note_unused(settings)

    @property
    def steps(self) -> int:
        return self.stages[-1].first_step + self.stages[-1].steps

    @property
    def tokens(self) -> int:
        return self.stages[-1].first_token + self.stages[-1].tokens

    @property
    def sources(self) -> list[Source]:
        """The training corpora, the first one first."""
        return list(dict.fromkeys(source for stage in self.asked for source in stage.mix.sources))

    def name_of(self, source: Source) -> str:
        """Told from the corpora up to the next warm-up only, so that appending a stage renames nothing in the log."""
        among: list[Source] = []
        for stage in self.asked if self._edition > 1 else ():
            if stage.rewarm and source in among:
                break
            among += stage.mix.sources
        return source_name(source, among)

    def ends_stage_at(self, steps_done: int) -> bool:
        return (
            steps_done
            in {stage.name: stage.first_step + stage.steps for stage in self.stages}.values()
        )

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
            rate = (
                stage.style.mask_rate
                + (self.final_mask_rate - stage.style.mask_rate) * done / cycle
            )
            stage = replace(stage, style=replace(stage.style, mask_rate=rate))
        return Step(
            number,
            stage,
            tasks,
            self.always if self.no_aux else tasks,
            self._lr(stage, done, cycle),
        )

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
        end = min(
            (s.first_token for s in self.stages[index + 1 :] if s.rewarm), default=self.tokens
        )
        return stage.first_token + (
            number - stage.first_step
        ) * stage.step_tokens - begin, end - begin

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

    def _note_unused(self, settings: Settings) -> None:
        for name in sorted(settings.loss_weights.keys() - self.tasks.keys()):
            self.notes.append(f"loss_weights names {name}, which no stage trains.")
        for name in (
            "seq_length",
            "batch_size",
            "train_data",
            "masking",
            "mask_rate",
            "max_preds_per_seq",
            "lr",
        ):
            own = [getattr(stage, name) for stage in settings.stages or []]
            if all(own) and getattr(settings, name) not in (
                Settings.model_fields[name].default,
                *own,
            ):
                self.notes.append(f"{name} has no effect, because every stage sets its own.")

    def warn(self) -> None:
        for note in self.notes:
            log.warning(note)

    def to_json(self) -> dict[str, Any]:
        """What `plan --json` prints."""
        stages: dict[str, dict[str, Any]] = {}
        for stage in self.stages:  # a stage in which a branch began is in pieces
            before = stages.get(
                stage.name, {"steps": 0, "tokens": 0, "tasks": {}, "rewarm": stage.rewarm}
            )
            stages[stage.name] = {
                "name": stage.name,
                "steps": before["steps"] + stage.steps,
                "tasks": dict(Counter(before["tasks"]) + Counter(stage.budgets())),
                "tokens": before["tokens"] + stage.tokens,
                "batch_size": stage.batch_size,
                "seq_length": stage.style.seq_length,
                "lr": stage.lr,
                "rewarm": before["rewarm"],
                "data": [self.name_of(source) for source in stage.mix.sources],
            }
        return {
            "stages": list(stages.values()),
            "steps": self.steps,
            "tokens": self.tokens,
            "always": list(self.always),
        }

    def __str__(self) -> str:
        rows = [
            [
                stage.name + (" (rewarm)" if stage.rewarm else ""),
                ", ".join(
                    f"{key} {format_count(tokens)}" for key, tokens in stage.budgets().items()
                ),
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
