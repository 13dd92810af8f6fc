"""Scores every task of the plan on held-out text: each task alone, on the same rows and masks every time."""

import logging
import math
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np

from pretrain.batching.batcher import Batcher
from pretrain.batching.corpora import Data
from pretrain.planning.plan import Mix, Plan, Step
from pretrain.tasks.base import Outcome
from pretrain.text.documents import Corpus
from pretrain.training.step import Engine

log = logging.getLogger(__name__)

HELD_OUT = ("held out",)


@dataclass
class Scores:
    split: str
    name: str
    losses: dict[str, float] = field(default_factory=dict)
    metrics: dict[str, Any] = field(default_factory=dict)


class Validator:
    """Rows have the first stage's length and masking, so that scores stay comparable as stages go by."""

    def __init__(self, plan: Plan, data: Data, engine: Engine, rows: int) -> None:
        self.plan, self.engine = plan, engine
        self.store = next(iter(data.batcher.corpora.values())).store
        self.steps = {task: self._steps(task, rows) for task in plan.tasks}
        self.sets = [
            (split, name, *self._servable(name, corpus, data))
            for split, sets in (("valid", data.valid), ("test", data.test))
            for name, corpus in sets.items()
        ]

    def _steps(self, task: str, rows: int) -> list[Step]:
        first = self.plan.stages[0]
        size = first.batch_size
        if self.plan.tasks[task].paired:  # only its own stage's size is sure to be even, and to give each rank a pair
            size = next(step.stage.batch_size for step in self.plan.kinds_of_step() if task in step.tasks)
        count = -(-rows // size)
        stage = replace(first, batch_size=size, mix=Mix((HELD_OUT,), (count * size,), (0,)))
        return [Step(number, stage, (task,), (task,)) for number in range(count)]

    def _servable(self, name: str, corpus: Corpus, data: Data) -> tuple[Batcher, list[str]]:
        batcher = replace(data.batcher, corpora={HELD_OUT: corpus}, seed=0, held_out=True)
        tasks = []
        for task in self.plan.tasks:
            if need := batcher.unmet_need(self.steps[task][0], corpus):
                log.warning("%s, so it is not scored on '%s'. Hold out more, with split or valid_data.", need, name)
            else:
                tasks.append(task)
        return batcher, tasks

    def run(self, with_test: bool, stop: Callable[[], object]) -> list[Scores] | None:
        """The scores on each set, or None if `stop`, which all ranks ask together, cut the work short."""
        found = []
        for split, name, batcher, tasks in self.sets:
            if split == "test" and not with_test:
                continue
            found.append(scores := Scores(split, name))
            for task in tasks:
                parts = []
                for step in self.steps[task]:
                    if stop():
                        return None
                    parts += self._predict(batcher, step)
                self._score(task, [part for share in self.engine.world.gather(parts) for part in share], scores)
        return found

    def _predict(self, batcher: Batcher, step: Step) -> list[tuple[float, np.ndarray, np.ndarray]]:
        world = self.engine.world
        active = self.plan.always if self.plan.no_aux else self.plan.with_always(step.tasks)
        batches = batcher.batches(step, world.rank, world.size)
        return self.engine.predict(step, active, batches, batcher.micro_batches(step, world.size))

    def _score(self, task: str, parts: list[tuple[float, np.ndarray, np.ndarray]], scores: Scores) -> None:
        losses, predictions, labels = zip(*parts, strict=True)
        if targets := sum(map(len, labels)):
            scores.losses[task] = loss = sum(losses) / targets
            if math.isfinite(loss):
                outcome = Outcome(loss, np.concatenate(predictions), np.concatenate(labels), self.store)
                score = self.plan.tasks[task].score(outcome)
                scores.metrics[task] = asdict(score) | {"value": float(score.value), "baseline": float(score.baseline)}
