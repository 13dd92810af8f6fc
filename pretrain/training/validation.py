"""Scores every task of the plan on held-out text: each alone, on the same rows and masks each time.

The rows are divided into parts that do not depend on the ranks or the micro-batches. Each metric is
also computed with one part left out at a time (the jackknife), which gives its standard error.
"""

import json
import logging
import math
import zlib
from collections.abc import Callable, Collection
from dataclasses import asdict, astuple, dataclass, field, replace
from itertools import pairwise
from typing import Any

import numpy as np

from pretrain.batching.batcher import Batcher
from pretrain.batching.data import Data
from pretrain.planning.plan import Plan, Step
from pretrain.planning.spec import StageSpec
from pretrain.tasks.base import Outcome, Score
from pretrain.text.documents import Corpus
from pretrain.training.step import Engine, Prediction

log = logging.getLogger(__name__)

HELD_OUT = "held out"  # The name of the one corpus that a held-out set's batcher reads.
JACKKNIFE_PARTS = 16
PredictionsByPart = list[tuple[int, Prediction]]


@dataclass
class SetScores:
    """The losses and metrics of one held-out set, by task."""

    split: str
    name: str
    losses: dict[str, float] = field(default_factory=dict)
    metrics: dict[str, Any] = field(default_factory=dict)


@dataclass
class HeldOutSet:
    split: str
    name: str
    batcher: Batcher
    tasks: list[str]


class Validator:
    """Scores `rows` rows of each of the data's tasks on each of its held-out sets."""

    def __init__(
        self,
        data: Data,
        engine: Engine,
        rows: int,
        shapes: dict[str, StageSpec],
        active: dict[str, tuple[str, ...]],
    ) -> None:
        """For each task, `shapes` gives the row format and the batch size to score with.

        `active` names the task embeddings that are added to its input.
        """
        self.engine = engine
        self._tasks = {name: task for name, task in data.batcher.tasks.items() if task.trains}
        self._active = active
        self._batcher = replace(
            data.batcher, seed=0, held_out=True, max_pass_tokens=engine.max_pass_tokens
        )
        first_corpus = next(iter(data.batcher.corpora.values()))
        self._store = first_corpus.store
        self._steps = {task: _steps_of(task, shapes[task], rows) for task in self._tasks}

        on_text = [name for name, task in self._tasks.items() if not task.own_data]
        with_own_data = [name for name, task in self._tasks.items() if task.own_data]
        sets = [self._open("valid", name, corpus, on_text) for name, corpus in data.valid.items()]
        # A task with its own data ignores the corpus, so the first serves as a placeholder.
        sets += [self._open("valid", name, first_corpus, [name]) for name in with_own_data]
        sets += [self._open("test", name, corpus, on_text) for name, corpus in data.test.items()]
        self.sets = [held_out for held_out in sets if held_out.tasks]

    @classmethod
    def of_plan(
        cls, plan: Plan, data: Data, engine: Engine, rows: int, like: StageSpec | None = None
    ) -> "Validator":
        """Create the validator of a run. It uses the first stage's row format at every stage.

        Given `like`, it uses that format and batch size instead, so that runs can be compared.
        """
        first = plan.stages[0]
        first = first.replace(mask_rate=plan.spec.final_mask_rate or first.mask_rate)
        shapes = dict.fromkeys(plan.tasks, like or first)
        for name, task in plan.tasks.items():
            if task.rows_per_group > 1 and not like:
                # Only the size of the task's own stage is sure to have a group for each rank.
                own_step = next(step for step in plan.kinds_of_step() if name in step.tasks)
                shapes[name] = first.replace(batch_size=own_step.stage.batch_size)
        active = {
            name: plan.always if plan.spec.no_aux else plan.with_always((name,))
            for name in plan.tasks
        }
        return cls(data, engine, rows, shapes, active)

    def _open(self, split: str, name: str, corpus: Corpus, tasks: list[str]) -> HeldOutSet:
        """Return the held-out set, with the tasks for which it has enough text."""
        batcher = replace(self._batcher, corpora={HELD_OUT: corpus})
        held_out = HeldOutSet(split, name, batcher, tasks=[])
        for task in tasks:
            need = batcher.unmet_need(self._steps[task][0], corpus)
            if need:
                advice = "Hold out more, with split or valid_data."
                log.warning("%s, so it is not scored on '%s'. %s", need, name, advice)
            else:
                held_out.tasks.append(task)
        return held_out

    def _sets(self, with_test: bool) -> list[HeldOutSet]:
        return [held_out for held_out in self.sets if with_test or held_out.split != "test"]

    def tokens(self, *, with_test: bool) -> int:
        """Return the number of tokens that `run` reads."""
        return sum(
            step.stage.step_tokens
            for held_out in self._sets(with_test)
            for task in held_out.tasks
            for step in self._steps[task]
        )

    def run(
        self,
        *,
        with_test: bool,
        new_heads: Collection[str] | None = None,
        before_batch: Callable[[], None] = lambda: None,
    ) -> list[SetScores]:
        """Return the scores of each set, on all ranks.

        At step 0, `new_heads` names the tasks whose heads are untrained. All ranks call
        `before_batch` at the same points, so it may raise to stop the validation.
        """
        all_scores = [self._score_set(held_out, before_batch) for held_out in self._sets(with_test)]
        for scores in all_scores:
            for task, metric in scores.metrics.items():
                if new_heads is not None:
                    metric["new_head"] = task in new_heads
        return all_scores

    def _score_set(self, held_out: HeldOutSet, before_batch: Callable[[], None]) -> SetScores:
        scores = SetScores(held_out.split, held_out.name)
        for task in held_out.tasks:
            ours = []
            for step in self._steps[task]:
                before_batch()
                ours += self._predict(held_out.batcher, step)
            by_part = [item for share in self.engine.world.gather(ours) for item in share]
            scores.losses |= _mean_losses([prediction for _, prediction in by_part])
            if math.isfinite(scores.losses.get(task, math.nan)):
                corpus = held_out.batcher.corpora[HELD_OUT]
                targets = sum(prediction.targets[task] for _, prediction in by_part)
                passes = sum(step.stage.step_tokens for step in self._steps[task]) / corpus.tokens
                if self._tasks[task].own_data:
                    passes = targets / len(self._tasks[task].held_out_rows)
                scores.metrics[task] = self._metric(task, by_part) | {
                    "yardstick": self._eval_fingerprint(task, corpus),
                    "targets": targets,
                    "passes": round(passes, 3),
                }
        return scores

    def _predict(self, batcher: Batcher, step: Step) -> PredictionsByPart:
        """Return this rank's predictions. No micro-batch spans two jackknife parts."""
        world = self.engine.world
        first_row = step.number * step.stage.batch_size
        # A part has an even number of rows, because some tasks take them in pairs.
        part_rows = 2 * math.ceil(step.stage.rows[HELD_OUT] / (2 * JACKKNIFE_PARTS))

        def cut_at_parts(rows: range) -> list[range]:
            cuts = [row for row in rows[1:] if (first_row + row) % part_rows == 0]
            return [range(*bounds) for bounds in pairwise([rows.start, *cuts, rows.stop])]

        shares = [
            [piece for rows in share for piece in cut_at_parts(rows)]
            for share in batcher.micro_batches(step, world.size)
        ]
        batches = [batcher.batch(step, rows) for rows in shares[world.rank]]
        active = self._active[step.tasks[0]]
        predictions = self.engine.score(step, active, batches, shares)
        parts = [(first_row + rows.start) // part_rows for rows in shares[world.rank]]
        return list(zip(parts, predictions, strict=True))

    def _metric(self, task: str, by_part: PredictionsByPart) -> dict[str, Any]:
        """Return the task's score with its jackknife, as the log holds them."""

        def score_without(left_out: int | None) -> Score:
            kept = [prediction for part, prediction in by_part if part != left_out]
            outcome = Outcome(
                _mean_losses(kept).get(task, 0.0),
                np.concatenate([prediction.predictions for prediction in kept]),
                np.concatenate([prediction.labels for prediction in kept]),
                self._store,
            )
            return self._tasks[task].score(outcome)

        score = score_without(None)
        parts = sorted({part for part, prediction in by_part if prediction.targets[task]})
        jackknife = []
        if len(parts) > 1:
            jackknife = [round(float(score_without(part).value), 6) for part in parts]
        return asdict(score) | {
            "value": float(score.value),
            "baseline": float(score.baseline),
            "jackknife": jackknife if all(map(math.isfinite, jackknife)) else [],
        }

    def _eval_fingerprint(self, name: str, corpus: Corpus) -> str:
        """Return a digest of the text, the masking and the task's options.

        Two scores are comparable only if their fingerprints match.
        """
        task = self._tasks[name]
        stage = self._steps[name][0].stage
        text = task.identity() if task.own_data else (corpus.store.key, corpus.tokens)
        options = task.options.model_dump_json(exclude={"data", "valid_data"})
        negatives = task.rows_per_group > 1 and stage.batch_size
        facts = (text, astuple(stage.style), negatives, options, *task.comparison_key())
        return f"{zlib.crc32(json.dumps(facts).encode()):08x}"


def _steps_of(task: str, shape: StageSpec, rows: int) -> list[Step]:
    count = math.ceil(rows / shape.batch_size)
    stage = shape.replace(rows={HELD_OUT: count * shape.batch_size})
    return [Step(number, stage, (task,), (task,)) for number in range(count)]


def _mean_losses(predictions: list[Prediction]) -> dict[str, float]:
    """Return the mean of each loss that has any targets."""
    means = {}
    for name in predictions[0].targets:
        targets = sum(prediction.targets[name] for prediction in predictions)
        if targets:
            means[name] = sum(prediction.losses[name] for prediction in predictions) / targets
    return means
