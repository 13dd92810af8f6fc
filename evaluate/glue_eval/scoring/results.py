"""What the trials show: the content of results.json."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import numpy as np

from glue_eval.config import GlueSettings
from glue_eval.reading.entities import JOINER
from glue_eval.reading.splits import Split
from glue_eval.scoring.gain import Gain, gain, scores_without_rows
from glue_eval.scoring.metrics import (
    CONVENTIONS,
    average,
    median,
    score_set,
    score_types,
    set_score,
    sort_key,
    spread,
)
from glue_eval.scoring.trials import Predictions, Record, Trial, Trials
from glue_eval.tasks import ENTITY_METRICS, TASKS, TITLES

FORMAT_VERSION = 1
Entry = dict[str, Any]  # one set's part of results.json
ONE_SEED = (
    "With one seed, an interval allows only for the size of the scored set. It compares these two fine-tuned models, "
    "and another seed may give a gain outside it. To compare what they started from, use three seeds or, better, five."
)


class Finished(NamedTuple):
    trial: Trial
    record: Record


class ScoredSet(NamedTuple):
    name: str
    role: str  # dev or test
    split: Split

    def answers(self, record: Record) -> Predictions:
        return record.dev[self.name] if self.role == "dev" else record.test[self.split.digest]


@dataclass(frozen=True)
class TaskTrials:
    """The trials of one task."""

    grid: list[list[Finished]]  # a list of seeds for each setting
    chosen: list[Finished]  # the setting with the best median on the dev set
    best: Finished  # its best seed, whose predictions are written

    @property
    def sets(self) -> list[ScoredSet]:
        data = self.best.trial.data
        tests = [ScoredSet(data.task.name, "test", data.scored_test)] if data.scored_test else []
        return [*(ScoredSet(name, "dev", split) for name, split in data.dev.items()), *tests]


def choose(trials: Trials, of_task: Sequence[Trial]) -> TaskTrials:
    """Every choice is made on the dev set, before any test set is looked at."""
    by_setting: dict[object, list[Finished]] = {}
    for trial in of_task:
        by_setting.setdefault((trial.lr, trial.batch_size), []).append(
            Finished(trial, trials.record(trial))
        )
    chosen = max(by_setting.values(), key=lambda seeds: sort_key(_median_score(seeds)))
    best = max(chosen, key=lambda seed: sort_key(seed.record.score))
    answered = [
        Finished(one.trial, trials.with_tests(one.trial))
        if one is best or one.trial.data.scored_test
        else one
        for one in chosen
    ]
    return TaskTrials(list(by_setting.values()), answered, answered[chosen.index(best)])


def summarise(
    settings: GlueSettings, outcomes: Sequence[TaskTrials], baselines: Sequence[TaskTrials]
) -> dict[str, Any]:
    """The scores, with a note on all that a reader must know before comparing them with others."""
    groups: dict[str, dict[str, Entry]] = {"tasks": {}, "extra_tasks": {}}
    notes = []
    for number, outcome in enumerate(outcomes):
        data = outcome.best.trial.data
        entries = groups["tasks" if data.task.name in TASKS else "extra_tasks"]
        notes += data.notes
        for scored in outcome.sets:
            entry, title = _entry(outcome, scored), TITLES.get(scored.name, scored.name)
            notes += _warnings(title, entry)
            if baselines:
                entry["baseline"] = _entry(baselines[number], scored)
                entry["gain"] = _gain(outcome, baselines[number], scored)._asdict()
                notes += _warnings(f"{title}, baseline", entry["baseline"])
            if scored.role == "dev":
                entries[scored.name] = entry
                continue
            entries[scored.name]["test"] = entry
            if baselines:
                entries[scored.name]["baseline"]["test"] = entry["baseline"]
    # The data of a task that was only trained on first bears on the scores too.
    notes += [note for outcome in outcomes for note in _inherited_notes(outcome.best.trial)]
    notes += _choices(settings, outcomes)
    if baselines and settings.trains and len(settings.seeds) == 1:
        notes.append(ONE_SEED)
    scores = {name: entry["metrics"] for name, entry in groups["tasks"].items()}
    return {
        "format_version": FORMAT_VERSION,
        **groups,
        "averages": {convention: average(convention, scores) for convention in CONVENTIONS}
        if scores
        else {},
        "notes": list(dict.fromkeys(notes)),
        "settings": settings.model_dump(mode="json"),
    }


def _median_score(seeds: Sequence[Finished]) -> float | None:
    return median(seed.record.score for seed in seeds)


def _entry(outcome: TaskTrials, scored: ScoredSet) -> Entry:
    trial, (name, role, split) = outcome.best.trial, scored
    data = trial.data
    seeds = [_seed(finished, scored) for finished in outcome.chosen]
    by_metric = {
        metric: [seed["metrics"][metric] for seed in seeds] for metric in data.task.metrics_of(name)
    }
    metrics = {metric: median(values) for metric, values in by_metric.items()}
    entry = {
        "rows": len(split.texts),
        "metrics": metrics,
        "score": set_score(metrics),
        "spread": {metric: spread(values) for metric, values in by_metric.items()},
        "seeds": seeds,
        "best_seed": trial.seed,
        "lr": trial.lr,
        "batch_size": trial.batch_size,
        "grid": [
            {
                "lr": point[0].trial.lr,
                "batch_size": point[0].trial.batch_size,
                "score": _median_score(point),
                "seeds": [_seed(finished, scored) for finished in point],
            }
            for point in (outcome.grid if role == "dev" else [])
        ],
        "transfer_from": trial.earlier_tasks,
        "classes": data.task.classes and list(data.task.classes),
        "official_rows": next((part.rows for part in data.task.dev if part.name == name), None),
        "train_rows": data.train_rows,
        "data": {
            key: one.describe() for key, one in {"train": data.train, role: split}.items() if one
        },
    }
    if data.task.is_tagging:
        entry["by_type"] = _by_type(
            [score_types(split.labels, scored.answers(one.record)) for one in outcome.chosen]
        )
    return entry


def _by_type(seeds: Sequence[Mapping[str, Any]]) -> Entry:
    """Medians over seeds. A type that the set lacks, and only some seeds predict, scores nothing in any."""
    empty = dict.fromkeys([*ENTITY_METRICS, "mentions"], 0)
    return {
        kind: {
            metric: median(seed.get(kind, empty)[metric] for seed in seeds)
            for metric in ENTITY_METRICS
        }
        | {"mentions": seeds[0].get(kind, empty)["mentions"]}
        for kind in sorted({kind for seed in seeds for kind in seed})
    }


def _seed(finished: Finished, scored: ScoredSet) -> Entry:
    (trial, record), (name, role, split) = finished, scored
    task, answers = trial.data.task, scored.answers(record)
    metrics = (
        record.metrics[name] if role == "dev" else score_set(task, name, split.labels, answers)
    )
    given, wanted = set(answers), set(split.labels)
    if task.is_tagging and None not in given:
        given, wanted = (set(JOINER.join(sentences).split(JOINER)) for sentences in (given, wanted))
    return {
        "seed": trial.seed,
        "metrics": metrics,
        "score": set_score(metrics),
        "collapsed": len(given) == 1 and None not in given and len(wanted) > 1,
        "diverged": None in given or record.progress.stopped_by == "divergence",
        **asdict(record.progress),
        **{key: getattr(record, key) for key in ("seconds", "device", "precision", "versions")},
    }


def _gain(ours: TaskTrials, theirs: TaskTrials, scored: ScoredSet) -> Gain:
    task, seeds = ours.best.trial.data.task, sum(one.trial.seed is not None for one in ours.chosen)
    if any(_seed(one, scored)["score"] is None for one in [*ours.chosen, *theirs.chosen]):
        return Gain(seeds)

    def scores(side: TaskTrials) -> np.ndarray:
        answers = [scored.answers(one.record) for one in side.chosen]
        return np.array(
            [scores_without_rows(task, scored.name, scored.split.labels, one) for one in answers]
        )

    return gain(scores(ours), scores(theirs), seeds)


def _choices(settings: GlueSettings, outcomes: Sequence[TaskTrials]) -> list[str]:
    """What was chosen on the dev sets, and so flatters their scores."""
    notes = []
    sizes = {len(outcome.grid) for outcome in outcomes}
    if max(sizes) > 1:
        count = f"up to {max(sizes)}" if len(sizes) > 1 else max(sizes)
        notes.append(f"Each task's setting is the best of {count} on the dev set that is reported.")
    if settings.trains and settings.patience is not None:
        return [
            *notes,
            "Each run's weights are those of its best validation, on the dev set that is reported.",
        ]
    for data in (outcome.best.trial.data for outcome in outcomes if settings.trains):
        if data.scored_test or settings.of_task(data.task.name).patience is not None:
            notes.append(
                f"{data.task.title}: each run's weights are those of its best validation on the dev set."
            )
    return notes


def _warnings(title: str, entry: Entry) -> list[str]:
    notes = []
    if entry["transfer_from"]:
        earlier = ", then ".join(
            TASKS[one].title if one in TASKS else one for one in entry["transfer_from"]
        )
        notes.append(f"{title}: the model was first fine-tuned on {earlier}.")
    constant = (
        "gave every word the same tag" if "by_type" in entry else "gave every row the same answer"
    )
    for flag, what in (("collapsed", constant), ("diverged", "diverged; try a lower lr")):
        if seeds := [seed["seed"] for seed in entry["seeds"] if seed[flag]]:
            who = (
                "the model"
                if seeds == [None]
                else f"seed{'s' * (len(seeds) > 1)} {', '.join(map(str, seeds))}"
            )
            notes.append(f"{title}: {who} {what}.")
    accuracy = entry["metrics"].get("accuracy")
    if accuracy is not None and entry["rows"] >= 50 and accuracy < 0.5 / len(entry["classes"]):
        notes.append(
            f"{title}: the accuracy is far below chance. Are the labels numbered in another order?"
        )
    if absent := [kind for kind, one in entry.get("by_type", {}).items() if not one["mentions"]]:
        notes.append(
            f"{title}: the model finds {', '.join(absent):.200}, which the file lacks; each counts as wrong."
        )
    return notes


def _inherited_notes(trial: Trial) -> list[str]:
    return [*trial.after.data.notes, *_inherited_notes(trial.after)] if trial.after else []
