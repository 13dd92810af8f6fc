"""`lr: auto`: a search for the learning rate by short trials, in two rounds.

Three rates train briefly, and the better two train three times as long. They are compared by their
loss on a sample of the dev set, which moves long before a score does.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from data_utils.labelled.splits import TaskData
from glue_eval.scoring.sharing import run_trials
from glue_eval.scoring.trials import Trial, Trials

RATES = (3e-6, 1e-5, 3e-5, 1e-4, 3e-4, 1e-3, 3e-3, 1e-2)
RATES_TRIED = 3
RATE_TIMES_WIDTH = 0.5  # Adam's best rate falls with a model's width, and is below this bound.
MIN_STEPS, MAX_STEPS = 20, 150  # Of the first round, which otherwise takes a third of an epoch.
DEV_ROWS = 1000
# A run until dev stops improving is longer than these trials, and its rate does not decay.
SHARE_FOR_LONG_RUNS = 0.3


def find_rates(trials: Trials, untuned: Sequence[Trial]) -> list[float]:
    """Return a learning rate for each of the `untuned` trials."""
    rates = [rate for rate in RATES if rate * trials.width <= RATE_TIMES_WIDTH][-RATES_TRIED:]
    searches = []
    for trial in untuned:
        assert trial.batch_size
        third = math.ceil(trial.data.train_rows / trial.batch_size / 3)
        steps = min(max(third, MIN_STEPS), MAX_STEPS)
        short = replace(trial, data=_with_sampled_dev(trial.data), seed=0, steps=steps)
        searches.append([replace(short, lr=rate) for rate in rates])

    searches = _ranked(trials, searches)
    longer = [
        [replace(trial, steps=3 * (trial.steps or 0)) for trial in search[:2]]
        for search in searches
    ]
    found = []
    for best, *_ in _ranked(trials, longer):
        is_long = trials.settings.of_task(best.data.task.name).max_epochs == "auto"
        rate = (best.lr or 0) * (SHARE_FOR_LONG_RUNS if is_long else 1)
        found.append(float(f"{rate:.2g}"))
    return found


def _ranked(trials: Trials, searches: list[list[Trial]]) -> list[list[Trial]]:
    """Run a round of every search on all ranks, and return each search's trials, best first."""

    def loss(trial: Trial) -> float:
        record = trials.record(trial)
        has_failed = record.loss is None or record.progress.stopped_by == "divergence"
        return math.inf if has_failed else record.loss or 0.0

    run_trials([(trials, trial) for search in searches for trial in search])
    return [sorted(search, key=loss) for search in searches]


def _with_sampled_dev(data: TaskData) -> TaskData:
    dev = data.dev[data.task.name].scored
    rows = np.random.default_rng(0).permutation(len(dev.texts))[:DEV_ROWS]
    return TaskData(data.task, data.train, {data.task.name: dev.take(sorted(rows))})
