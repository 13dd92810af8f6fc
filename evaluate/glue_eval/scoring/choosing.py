"""Selects the setting and the seed to report for a task, on its dev set only."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from backbones.kinds import Kind, kind_of
from backbones.kinds.base import Answers
from data_utils.labelled.splits import Split, TaskData
from glue_eval.scoring.stats import median, sort_key
from glue_eval.scoring.trials import Trial, TrialRecord, Trials


class ScoredSet(NamedTuple):
    """A dev or test set with labels."""

    kind: Kind
    name: str
    role: str  # dev or test
    unfiltered: Split  # It includes the rows that are left out of the score.

    @property
    def split(self) -> Split:
        """The rows that are scored."""
        return self.unfiltered.scored

    def answers(self, record: TrialRecord) -> Answers:
        """Return a trial's answers to the rows that are scored."""
        answers = (
            record.dev[self.name] if self.role == "dev" else record.test[self.unfiltered.digest]
        )
        return self.unfiltered.of_scored(answers)

    def score(self, answers: Answers) -> float | None:
        return self.kind.score(self.kind.measure(self.split.labels, answers, self.name))

    def has_collapsed(self, record: TrialRecord) -> bool:
        """Return whether a trial gave every row the same answer, although the labels differ."""
        answers = self.answers(record)
        is_constant = None not in answers and self.kind.is_constant(answers)
        return is_constant and not self.kind.is_constant(self.split.labels)

    def has_diverged(self, record: TrialRecord) -> bool:
        return None in self.answers(record) or record.progress.stopped_by == "divergence"


def scored_sets(data: TaskData) -> list[ScoredSet]:
    """Return a task's labelled sets. The first is its main dev set."""
    kind = kind_of(data.task)
    sets = [ScoredSet(kind, name, "dev", split) for name, split in data.dev.items()]
    if data.scored_test:
        sets.append(ScoredSet(kind, data.task.name, "test", data.scored_test))
    return sets


class Finished(NamedTuple):
    """A trial with its record."""

    trial: Trial
    record: TrialRecord

    @property
    def score(self) -> float | None:
        return self.trial.dev_score(self.record)


@dataclass(frozen=True)
class Selection:
    """One model's trials of one task, and those that were selected from them."""

    grid: list[list[Finished]]  # A list of seeds for each setting.
    chosen: list[Finished]  # The setting with the best median on the dev set.
    best: Finished  # Its best seed, whose predictions are written and whose model is kept.


def choose(trials: Trials, of_task: Sequence[Trial]) -> Selection:
    """Select the best setting and its best seed on dev, and then predict on the test set."""
    by_setting: dict[object, list[Finished]] = {}
    for trial in of_task:
        finished = Finished(trial, trials.record(trial))
        by_setting.setdefault((trial.lr, trial.batch_size), []).append(finished)
    seeds = max(by_setting.values(), key=lambda seeds: sort_key(median_score(seeds)))
    seeds = [_retried_if_failed(trials, seed) for seed in seeds]
    best = max(range(len(seeds)), key=lambda number: sort_key(seeds[number].score))
    chosen = []
    for number, (trial, record) in enumerate(seeds):
        # If the best trial must be repeated for its weights, the scores are those of the repeat.
        if number == best and trials.settings.keep_models and trial.data.train:
            trial = trials.with_weights(trial)
        if number == best or trial.data.scored_test:
            record = trials.with_tests(trial)
        chosen.append(Finished(trial, record))
    return Selection(list(by_setting.values()), chosen, chosen[best])


def median_score(seeds: Sequence[Finished]) -> float | None:
    return median(seed.score for seed in seeds)


def _retried_if_failed(trials: Trials, first: Finished) -> Finished:
    """Retry a seed that collapsed or diverged with other random numbers, and keep the better.

    With a fixed rate and length and no baseline there is no retry, as in published protocols.
    """
    trial, record = first
    settings = trials.settings.of_task(trial.data.task.name)
    if not trial.lr or not (settings.baseline or "auto" in (settings.lr, settings.max_epochs)):
        return first
    dev = scored_sets(trial.data)[0]
    if not (dev.has_collapsed(record) or dev.has_diverged(record)):
        return first
    lr = trial.lr / 3 if settings.lr == "auto" else trial.lr
    again = replace(trial, lr=lr, is_retry=True, keeps_weights=False)
    second = Finished(again, trials.record(again))
    return second if sort_key(second.score) > sort_key(first.score) else first
