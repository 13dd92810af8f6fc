"""Scores every task of the plan on held-out text: each task alone, on the same rows and masks every time.

The rows fall into parts that do not depend on the ranks or micro-batches. A metric is also computed without each part
in turn (the jackknife), which lets a reader of two validations tell a change from the noise.
"""

import json
import logging
import math
import zlib
from collections.abc import Callable
from dataclasses import asdict, astuple, dataclass, field, replace
from itertools import pairwise
from typing import Any

import numpy as np

from pretrain.batching.batcher import Batcher
from pretrain.batching.corpora import Data
from pretrain.planning.plan import Plan, Step
from pretrain.planning.stages import Mix, Stage
from pretrain.tasks.base import Outcome, Score
from pretrain.text.documents import Corpus
from pretrain.training.step import Engine, Prediction

log = logging.getLogger(__name__)

HELD_OUT = ("held out",)
PARTS = 16
InParts = list[tuple[int, Prediction]]  # each with the number of its part


@dataclass
class Scores:
    split: str
    name: str
    losses: dict[str, float] = field(default_factory=dict)
    metrics: dict[str, Any] = field(default_factory=dict)


@dataclass
class HeldOut:
    split: str
    name: str
    batcher: Batcher
    tasks: list[str]


class Validator:
    """Rows have the first stage's length and masking, so that scores stay comparable as stages go by.

    Given `like`, they have that stage's format and batch size instead, so that different runs can be compared.
    """

    def __init__(
        self, plan: Plan, data: Data, engine: Engine, rows: int, like: Stage | None = None
    ) -> None:
        self.plan, self.engine = plan, engine
        main = next(iter(data.batcher.corpora.values()))
        self.store = main.store
        self.steps = {task: self._steps(task, rows, like) for task in plan.tasks}
        on_text = [name for name, task in plan.tasks.items() if not task.own_data]
        sets = [
            *(("valid", name, corpus, on_text) for name, corpus in data.valid.items()),
            *(
                ("valid", name, main, [name]) for name in plan.tasks if name not in on_text
            ),  # these read no corpus
            *(("test", name, corpus, on_text) for name, corpus in data.test.items()),
        ]
        self.sets = [one for given in sets if (one := self._servable(data, *given)).tasks]

    def _steps(self, task: str, rows: int, like: Stage | None) -> list[Step]:
        stage = like or replace(self.plan.stages[0], style=self.plan.validation_format)
        size = stage.batch_size
        if self.plan.tasks[task].paired and not like:
            # Only its own stage's size is sure to be even, and to give each rank a pair.
            size = next(
                step.stage.batch_size for step in self.plan.kinds_of_step() if task in step.tasks
            )
        count = -(-rows // size)
        stage = replace(stage, batch_size=size, mix=Mix((HELD_OUT,), (count * size,), (0,)))
        return [Step(number, stage, (task,), (task,)) for number in range(count)]

    def _servable(
        self, data: Data, split: str, name: str, corpus: Corpus, tasks: list[str]
    ) -> HeldOut:
        held_out = HeldOut(
            split,
            name,
            replace(data.batcher, corpora={HELD_OUT: corpus}, seed=0, held_out=True),
            [],
        )
        for task in tasks:
            if need := held_out.batcher.unmet_need(self.steps[task][0], corpus):
                log.warning(
                    "%s, so it is not scored on '%s'. Hold out more, with split or valid_data.",
                    need,
                    name,
                )
            else:
                held_out.tasks.append(task)
        return held_out

    def run(self, with_test: bool, stop: Callable[[], object] = bool) -> list[Scores] | None:
        """The scores on each set, or None if `stop`, which all ranks ask together, cut the work short."""
        found = []
        for held_out in self.sets:
            if held_out.split == "test" and not with_test:
                continue
            found.append(scores := Scores(held_out.split, held_out.name))
            for task in held_out.tasks:
                ours = []
                for step in self.steps[task]:
                    if stop():
                        return None
                    ours += self._predict(held_out.batcher, step)
                self._score(
                    task, [one for share in self.engine.world.gather(ours) for one in share], scores
                )
                if task in scores.metrics:
                    scores.metrics[task]["yardstick"] = self._yardstick(
                        task, held_out.batcher.corpora[HELD_OUT]
                    )
        return found

    def _yardstick(self, name: str, corpus: Corpus) -> str:
        """A digest of what makes the task easier or harder, since a branch may change that."""
        task, stage = self.plan.tasks[name], self.steps[name][0].stage
        text = task.identity() if task.own_data else (corpus.store.key, corpus.tokens)
        options = task.options.model_dump_json(exclude={"data", "valid_data"})
        facts = text, astuple(stage.style), task.paired and stage.batch_size, options
        return f"{zlib.crc32(json.dumps(facts).encode()):08x}"

    def _predict(self, batcher: Batcher, step: Step) -> InParts:
        """No forward pass reaches across two parts."""
        world, first = self.engine.world, step.number * step.stage.batch_size
        part = 2 * -(
            -step.stage.mix.rows[0] // (2 * PARTS)
        )  # rows; an even number, as some tasks take them in twos

        def cut(rows: range) -> list[range]:
            bounds = [
                rows.start,
                *(row for row in rows[1:] if (first + row) % part == 0),
                rows.stop,
            ]
            return [range(start, stop) for start, stop in pairwise(bounds)]

        shares = [
            [piece for rows in own for piece in cut(rows)]
            for own in batcher.micro_batches(step, world.size)
        ]
        batches = [batcher.batch(step, rows) for rows in shares[world.rank]]
        active = self.plan.always if self.plan.no_aux else self.plan.with_always(step.tasks)
        predictions = self.engine.score(step, active, batches, shares)
        return [
            ((first + batch.rows.start) // part, one)
            for batch, one in zip(batches, predictions, strict=True)
        ]

    def _score(self, task: str, found: InParts, scores: Scores) -> None:
        every = [one for _, one in found]
        for name in every[0].targets:
            if (loss := _mean_loss(name, every)) is not None:
                scores.losses[name] = loss
        if math.isfinite(scores.losses.get(task, math.nan)):
            score = self._metric(task, every)
            parts = sorted({part for part, one in found if one.targets[task]})
            rests = [
                [one for part, one in found if part != left_out] for left_out in parts if parts[1:]
            ]
            jackknife = [round(float(self._metric(task, rest).value), 6) for rest in rests]
            scores.metrics[task] = asdict(score) | {
                "value": float(score.value),
                "baseline": float(score.baseline),
                "jackknife": jackknife if all(map(math.isfinite, jackknife)) else [],
            }

    def _metric(self, task: str, found: list[Prediction]) -> Score:
        predictions = np.concatenate([one.predictions for one in found])
        labels = np.concatenate([one.labels for one in found])
        return self.plan.tasks[task].score(
            Outcome(_mean_loss(task, found) or 0.0, predictions, labels, self.store)
        )


def _mean_loss(name: str, found: list[Prediction]) -> float | None:
    targets = sum(one.targets[name] for one in found)
    return sum(one.losses[name] for one in found) / targets if targets else None
