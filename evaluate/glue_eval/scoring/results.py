"""What the trials show: the content of results.json."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import numpy as np

from glue_eval.config import GlueSettings
from glue_eval.kinds import Kind, kind_of
from glue_eval.kinds.base import Answers
from glue_eval.scoring.averages import CONVENTIONS, average
from glue_eval.scoring.stats import (
    Gain,
    gain,
    median,
    scores_without_rows,
    sort_key,
    spread,
    task_score,
)
from glue_eval.scoring.trials import Record, Trial, Trials
from glue_eval.splits import Split, TaskData
from glue_eval.tasks import TASKS, TITLES

FORMAT_VERSION = 1
Entry = dict[str, Any]  # One set's part of results.json.
ONE_SEED = (
    "With one seed, an interval allows only for the size of the scored set. It compares these two "
    "fine-tuned models, and another seed may give a gain outside it. To compare what they started "
    "from, use three seeds or, better, five."
)


class Finished(NamedTuple):
    trial: Trial
    record: Record

    @property
    def score(self) -> float | None:
        return task_score(kind_of(self.trial.data.task), self.record.metrics)


class ScoredSet(NamedTuple):
    kind: Kind
    name: str
    role: str  # dev or test
    split: Split

    def answers(self, record: Record) -> Answers:
        return record.dev[self.name] if self.role == "dev" else record.test[self.split.digest]


@dataclass(frozen=True)
class Outcome:
    """One model's trials of one task."""

    grid: list[list[Finished]]  # A list of seeds for each setting.
    chosen: list[Finished]  # The setting with the best median on the dev set.
    best: Finished  # Its best seed, whose predictions are written and whose model is kept.


def choose(trials: Trials, of_task: Sequence[Trial]) -> Outcome:
    """Every choice is made on the dev set, before any test set is looked at."""
    by_setting: dict[object, list[Finished]] = {}
    for trial in of_task:
        finished = Finished(trial, trials.record(trial))
        by_setting.setdefault((trial.lr, trial.batch_size), []).append(finished)
    seeds = max(by_setting.values(), key=lambda seeds: sort_key(_median_score(seeds)))
    best = max(range(len(seeds)), key=lambda number: sort_key(seeds[number].score))
    chosen = []
    for number, (trial, record) in enumerate(seeds):
        # If the best trial must be repeated for its weights, the scores are those of the repeat.
        if number == best and trials.settings.keep_models and trial.data.train:
            trial = trials.with_weights(trial)
        if number == best or trial.data.scored_test:
            record = trials.with_tests(trial)
        chosen.append(Finished(trial, record))
    return Outcome(list(by_setting.values()), chosen, chosen[best])


def summarise(
    settings: GlueSettings, outcomes: Sequence[Outcome], baselines: Sequence[Outcome]
) -> dict[str, Any]:
    """The scores, with a note on all that a reader must know before comparing them with others."""
    glue: dict[str, Entry] = {}
    own: dict[str, Entry] = {}
    notes = []
    for number, outcome in enumerate(outcomes):
        trial = outcome.best.trial
        entries = glue if trial.data.task.name in TASKS else own
        entries |= _entries(outcome, baselines[number] if baselines else None, notes)
        notes += [note for data in [trial.data, *trial.earlier] for note in data.notes]
    notes += _choices(settings, outcomes)
    if baselines and len(settings.seeds) == 1 and any(one.best.trial.lr for one in outcomes):
        notes.append(ONE_SEED)
    scores = {name: entry["metrics"] for name, entry in glue.items()}
    return {
        "format_version": FORMAT_VERSION,
        "tasks": glue,
        "extra_tasks": own,
        "averages": {name: average(name, scores) for name in CONVENTIONS if scores},
        "notes": list(dict.fromkeys(notes)),
    }


def scored_sets(data: TaskData) -> list[ScoredSet]:
    kind = kind_of(data.task)
    sets = [ScoredSet(kind, name, "dev", split) for name, split in data.dev.items()]
    if data.scored_test:
        sets.append(ScoredSet(kind, data.task.name, "test", data.scored_test))
    return sets


def _entries(ours: Outcome, theirs: Outcome | None, notes: list[str]) -> dict[str, Entry]:
    """The entry of each of a task's dev sets, with its test set's inside. Adds to `notes`."""
    data = ours.best.trial.data
    references = kind_of(data.task).references(data)
    entries: dict[str, Entry] = {}
    for scored in scored_sets(data):
        kind, name, role, split = scored
        entry = _entry(ours, scored)
        answers = scored.answers(ours.best.record)
        entry["references"] = {
            method: kind.score(kind.measure(split.labels, answer(split, answers), name))
            for method, answer in references.items()
        }
        notes += _warnings(TITLES.get(name, name), entry)
        if theirs:
            entry["baseline"] = _entry(theirs, scored)
            entry["gain"] = _gain(ours, theirs, scored)._asdict()
            notes += _warnings(f"{TITLES.get(name, name)}, baseline", entry["baseline"])
        if role == "dev":
            entries[name] = entry
            continue
        entries[name]["test"] = entry
        if theirs:
            entries[name]["baseline"]["test"] = entry["baseline"]
    return entries


def _entry(outcome: Outcome, scored: ScoredSet) -> Entry:
    trial, record = outcome.best
    kind, name, role, split = scored
    data = trial.data
    seeds = [_seed(finished, scored) for finished in outcome.chosen]
    by_metric = {
        metric: [seed["metrics"][metric] for seed in seeds] for metric in data.task.metrics_of(name)
    }
    metrics = {metric: median(values) for metric, values in by_metric.items()}
    best_first = sorted(outcome.chosen, key=lambda one: one is not outcome.best)
    answers = [scored.answers(one.record) for one in best_first]
    grid = [
        {
            "lr": point[0].trial.lr,
            "batch_size": point[0].trial.batch_size,
            "score": _median_score(point),
            "seeds": [_seed(finished, scored) for finished in point],
        }
        for point in (outcome.grid if role == "dev" else [])
    ]
    return {
        "kind": kind.name,
        "rows": len(split.texts),
        "cut": record.cut.get(split.digest),
        "metrics": metrics,
        "score": kind.score(metrics),
        "spread": {metric: spread(values) for metric, values in by_metric.items()},
        "seeds": seeds,
        "best_seed": trial.seed,
        "lr": trial.lr,
        "batch_size": trial.batch_size,
        "grid": grid,
        "transfer_from": [earlier.task.name for earlier in trial.earlier],
        "labels": data.task.classes and list(data.task.classes),
        "classes": data.task.classes and list(data.task.classes),
        "official_rows": next((part.rows for part in data.task.dev if part.name == name), None),
        "train_rows": data.train_rows,
        "data": {key: one.describe() for key, one in (("train", data.train), (role, split)) if one},
        **kind.details(split, answers, record.confidence.get(split.digest)),
    }


def _seed(finished: Finished, scored: ScoredSet) -> Entry:
    trial, record = finished
    kind, name, _, split = scored
    answers = scored.answers(record)
    metrics = kind.measure(split.labels, answers, name)
    has_gaps = None in answers
    return {
        "seed": trial.seed,
        "metrics": metrics,
        "score": kind.score(metrics),
        "collapsed": not has_gaps and kind.is_constant(answers) > kind.is_constant(split.labels),
        "diverged": has_gaps or record.progress.stopped_by == "divergence",
        **asdict(record.progress),
        **{key: getattr(record, key) for key in ("seconds", "device", "precision", "versions")},
    }


def _median_score(seeds: Sequence[Finished]) -> float | None:
    return median(seed.score for seed in seeds)


def _gain(ours: Outcome, theirs: Outcome, scored: ScoredSet) -> Gain:
    kind, name, _, split = scored
    seeds = sum(one.trial.seed is not None for one in ours.chosen)
    if any(_seed(one, scored)["score"] is None for one in [*ours.chosen, *theirs.chosen]):
        return Gain(seeds)

    def scores(side: Outcome) -> np.ndarray:
        answers = [scored.answers(one.record) for one in side.chosen]
        return np.array([scores_without_rows(kind, split.labels, one, name) for one in answers])

    return gain(scores(ours), scores(theirs), seeds)


def _choices(settings: GlueSettings, outcomes: Sequence[Outcome]) -> list[str]:
    """Notes on what was chosen on the dev sets, and so flatters their scores."""
    notes = []
    sizes = {len(outcome.grid) for outcome in outcomes}
    if max(sizes) > 1:
        count = f"up to {max(sizes)}" if len(sizes) > 1 else max(sizes)
        notes.append(f"Each task's setting is the best of {count} on the dev set that is reported.")
    titles = [
        data.task.title
        for data in (outcome.best.trial.data for outcome in outcomes)
        if data.train
        and (data.scored_test or settings.of_task(data.task.name).patience is not None)
    ]
    if titles:
        notes.append(
            f"{', '.join(titles)}: each run's weights are those of its best validation on the "
            "dev set."
        )
    return notes


def _warnings(title: str, entry: Entry) -> list[str]:
    notes = []
    if entry["transfer_from"]:
        titles = [TASKS[one].title if one in TASKS else one for one in entry["transfer_from"]]
        notes.append(f"the model was first fine-tuned on {', then '.join(titles)}")
    failures = {"collapsed": "gave every row the same answer", "diverged": "diverged"}
    for flag, what in failures.items():
        seeds = [str(seed["seed"]) for seed in entry["seeds"] if seed[flag]]
        who = f"seeds {', '.join(seeds)}" if len(seeds) > 1 else f"seed {''.join(seeds)}"
        if seeds:
            notes.append(f"{who if entry['lr'] else 'the model'} {what}")
    accuracy = entry["metrics"].get("accuracy")
    if accuracy is not None and entry["rows"] >= 50 and accuracy < 0.5 / len(entry["labels"]):
        notes.append("the accuracy is far below chance; check the order of the labels' numbers")
    absent = [name for name, one in entry.get("by_type", {}).items() if not one["mentions"]]
    if absent:
        notes.append(
            f"the model finds {', '.join(absent):.200}, which the file lacks; each counts as wrong"
        )
    return [f"{title}: {note}." for note in notes]
