"""What the trials show: the content of results.json, and its table for the terminal."""

import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

from data_utils.support.console import table
from glue_eval.config import GlueSettings
from glue_eval.scoring.metrics import CONVENTIONS, average, mean, median, sort_key, spread
from glue_eval.scoring.trials import Record, Trial
from glue_eval.tasks import TASKS, TITLES

FORMAT_VERSION = 1


class Finished(NamedTuple):
    trial: Trial
    record: Record


@dataclass(frozen=True)
class TaskTrials:
    """The trials of one task."""

    grid: list[list[Finished]]  # a list of seeds for each setting
    chosen: list[Finished]  # the setting with the best median on the dev set
    best: Finished  # its best seed, whose predictions are written


def choose(finished: Sequence[Finished]) -> TaskTrials:
    by_setting: dict[object, list[Finished]] = {}
    for one in finished:
        by_setting.setdefault((one.trial.lr, one.trial.batch_size), []).append(one)
    chosen = max(by_setting.values(), key=lambda seeds: sort_key(_median_score(seeds)))
    return TaskTrials(list(by_setting.values()), chosen, max(chosen, key=lambda seed: sort_key(seed.record.score)))


def summarise(settings: GlueSettings, outcomes: Sequence[TaskTrials], max_length: int) -> dict[str, Any]:
    """The scores, with a note on all that a reader must know before comparing them with others."""
    groups: dict[str, dict[str, Any]] = {"tasks": {}, "extra_tasks": {}}
    notes = []
    for outcome in outcomes:
        data = outcome.best.trial.data
        entries = {name: _entry(outcome, name) for name in data.dev}
        groups["tasks" if data.task.name in TASKS else "extra_tasks"] |= entries
        notes += data.notes + [note for name, entry in entries.items() for note in _warnings(name, entry)]
    # The data of a task that was only trained on first bears on the scores too.
    notes += [note for outcome in outcomes for note in _inherited_notes(outcome.best.trial)]

    if len(outcomes[0].grid) > 1:
        notes.append(f"Each task's setting is the best of {len(outcomes[0].grid)} on the dev set that is reported.")
    if settings.trains and settings.patience is not None:
        notes.append("Each run's weights are those of its best validation, on the dev set that is reported.")
    if max_length < settings.max_seq_length:
        notes.append(f"Examples were cut to {max_length} tokens, the most that the model takes.")
    scores = {name: entry["metrics"] for name, entry in groups["tasks"].items()}
    return {
        "format_version": FORMAT_VERSION,
        **groups,
        "averages": {convention: average(convention, scores) for convention in CONVENTIONS} if scores else {},
        "notes": list(dict.fromkeys(notes)),
        "settings": settings.model_dump(mode="json"),
    }


def _median_score(seeds: Sequence[Finished]) -> float | None:
    return median(seed.record.score for seed in seeds)


def _entry(outcome: TaskTrials, name: str) -> dict[str, Any]:
    trial = outcome.best.trial
    data, split = trial.data, trial.data.dev[name]
    seeds = [_seed(finished, name) for finished in outcome.chosen]
    by_metric = {metric: [seed["metrics"][metric] for seed in seeds] for metric in data.task.metrics_of(name)}
    metrics = {metric: median(values) for metric, values in by_metric.items()}
    return {
        "rows": len(split.texts),
        "metrics": metrics,
        "score": mean(metrics.values()),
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
                "seeds": [_seed(finished, name) for finished in point],
            }
            for point in outcome.grid
        ],
        "transfer_from": trial.earlier_tasks,
        "classes": data.task.classes and list(data.task.classes),
        "official_rows": next((part.rows for part in data.task.dev if part.name == name), None),
        "train_rows": data.train_rows,
        "data": {key: one.describe() for key, one in {"train": data.train, "dev": split}.items() if one},
    }


def _seed(finished: Finished, name: str) -> dict[str, Any]:
    trial, record = finished
    answers = set(record.dev[name])
    return {
        "seed": trial.seed,
        "metrics": record.metrics[name],
        "score": mean(record.metrics[name].values()),
        "collapsed": len(answers) == 1 and None not in answers and len(set(trial.data.dev[name].labels)) > 1,
        "diverged": None in answers or record.progress.stopped_by == "divergence",
        **asdict(record.progress),
        **{key: getattr(record, key) for key in ("seconds", "device", "precision", "versions")},
    }


def _warnings(name: str, entry: Mapping[str, Any]) -> list[str]:
    title, notes = TITLES.get(name, name), []
    if entry["transfer_from"]:
        earlier = ", then ".join(TASKS[one].title if one in TASKS else one for one in entry["transfer_from"])
        notes.append(f"{title}: the model was first fine-tuned on {earlier}.")
    for flag, what in (("collapsed", "gave every row the same answer"), ("diverged", "diverged; try a lower lr")):
        if seeds := [seed["seed"] for seed in entry["seeds"] if seed[flag]]:
            who = "the model" if seeds == [None] else f"seed{'s' * (len(seeds) > 1)} {', '.join(map(str, seeds))}"
            notes.append(f"{title}: {who} {what}.")
    accuracy = entry["metrics"].get("accuracy")
    if accuracy is not None and entry["rows"] >= 50 and accuracy < 0.5 / len(entry["classes"]):
        notes.append(f"{title}: the accuracy is far below chance. Are the labels numbered in another order?")
    return notes


def _inherited_notes(trial: Trial) -> list[str]:
    return [*trial.after.data.notes, *_inherited_notes(trial.after)] if trial.after else []


def percent(value: float | None) -> str:
    return "undefined" if value is None else f"{100 * value:.1f}"


def format_results(results: Mapping[str, Any]) -> str:
    """The tables of scores, the averages and the notes."""
    blocks = []
    for group, heading in (("tasks", "GLUE dev set"), ("extra_tasks", "Your task")):
        if results[group]:
            blocks.append(_table(heading, results[group]))
        if group == "tasks" and (averages := [one for one in results["averages"].items() if one[1]["over"]]):
            blocks.append("\n".join(_average_line(name, one, results["tasks"]) for name, one in averages))
    if results["notes"]:
        wrap = textwrap.TextWrapper(120, initial_indent="- ", subsequent_indent="  ", break_on_hyphens=False)
        wrap.break_long_words = False
        blocks.append("\n".join(map(wrap.fill, results["notes"])))
    return "\n\n".join(blocks)


def _table(heading: str, entries: Mapping[str, Any]) -> str:
    some = next(iter(entries.values()))
    seeds = [f"seed {seed['seed']}" for seed in some["seeds"]]
    header = [heading, "metric", "rows", *(["median", "std", *seeds] if len(seeds) > 1 else ["score"])]
    header += ["lr", "batch"] if some["lr"] else []
    rows = []
    for name, entry in entries.items():
        for number, (metric, value) in enumerate(entry["metrics"].items()):
            each = [percent(s["metrics"][metric]) + "!" * (s["collapsed"] or s["diverged"]) for s in entry["seeds"]]
            scores = [percent(value), percent(entry["spread"][metric]["std"]), *each] if len(seeds) > 1 else each
            if number == 0:
                setting = [f"{entry['lr']:g}", entry["batch_size"]] if some["lr"] else []
                rows.append([TITLES.get(name, name), metric, f"{entry['rows']:,}", *scores, *setting])
            else:
                rows.append(["", metric, "", *scores, *["", ""] * bool(some["lr"])])
    return table(header, rows, left=2)


def _average_line(convention: str, one: Mapping[str, Any], entries: Mapping[str, Any]) -> str:
    whose = {"leaderboard": "the leaderboard's", "bert_paper": "the BERT paper's"}[convention]
    line = f"Average by {whose} convention: {percent(one['score'])}"
    if one["missing"]:
        line += f" (over only {len(one['over'])} of its {len(one['over']) + len(one['missing'])} columns)"
    if any(entry["rows"] != entry["official_rows"] for entry in entries.values()):
        line += " (not on the official dev sets)"
    return line
