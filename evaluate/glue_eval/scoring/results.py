"""What the trials show: the content of results.json."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from glue_eval.config import GlueSettings
from glue_eval.kinds import kind_of
from glue_eval.kinds.base import Reference
from glue_eval.scoring.averages import CONVENTIONS, average
from glue_eval.scoring.choosing import Finished, Outcome, ScoredSet, median_score, scored_sets
from glue_eval.scoring.stats import median, sort_key, spread
from glue_eval.scoring.verdict import has_converged, has_learnt, measure_gain
from glue_eval.splits import TaskData
from glue_eval.tasks import TASKS, TITLES

FORMAT_VERSION = 1
Entry = dict[str, Any]  # One set's part of results.json.
ONE_SEED = (
    "With one seed, an interval allows only for the size of the scored set. It compares these two "
    "fine-tuned models, and another seed may give a gain outside it. To compare what they started "
    "from, use three seeds or, better, five."
)


def summarise(
    settings: GlueSettings, outcomes: Sequence[Outcome], baselines: Sequence[Outcome]
) -> dict[str, Any]:
    """The scores, with a note on all that a reader must know before comparing them with others."""
    glue: dict[str, Entry] = {}
    own: dict[str, Entry] = {}
    notes: list[str] = []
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


def _entries(ours: Outcome, theirs: Outcome | None, notes: list[str]) -> dict[str, Entry]:
    """The entry of each of a task's dev sets, with its test set's inside. Adds to `notes`."""
    data = ours.best.trial.data
    references = kind_of(data.task).references(data)
    entries: dict[str, Entry] = {}
    for scored in scored_sets(data):
        name, role = scored.name, scored.role
        bars = _scores_of(references, ours, scored)
        entry = _entry(ours, scored, bars)
        notes += _warnings(TITLES.get(name, name), role, entry)
        if theirs:
            if not scored.kind.fine_tunes:  # A fusion with BM25 is each model's own.
                bars = _scores_of(references, theirs, scored)
            entry["baseline"] = _entry(theirs, scored, bars)
            learnt = [entry["learnt"], entry["baseline"]["learnt"]]
            entry["gain"] = measure_gain(ours, theirs, scored, learnt)._asdict()
            notes += _failures(f"{TITLES.get(name, name)}, baseline", entry["baseline"])
        if role == "dev":
            entries[name] = entry
            continue
        entries[name]["test"] = entry
        if theirs:
            entries[name]["baseline"]["test"] = entry["baseline"]
    return entries


def _scores_of(
    references: dict[str, Reference], outcome: Outcome, scored: ScoredSet
) -> dict[str, float]:
    """A constant has no correlation with anything, which counts as 0 here."""
    answers = scored.answers(outcome.best.record)
    return {
        method: scored.score(answer(scored.split, answers)) or 0.0
        for method, answer in references.items()
    }


def _entry(outcome: Outcome, scored: ScoredSet, references: dict[str, float]) -> Entry:
    trial, record = outcome.best
    kind, name, role, whole = scored
    data = trial.data
    seeds = [_seed(finished, scored) for finished in outcome.chosen]
    by_metric = {
        metric: [seed["metrics"][metric] for seed in seeds] for metric in data.task.metrics_of(name)
    }
    metrics = {metric: median(values) for metric, values in by_metric.items()}
    score = kind.score(metrics)
    confidence = record.confidence.get(whole.digest)
    best_first = sorted(outcome.chosen, key=lambda one: one is not outcome.best)
    answers = [scored.answers(one.record) for one in best_first]
    grid = [
        {
            "lr": point[0].trial.lr,
            "batch_size": point[0].trial.batch_size,
            "score": median_score(point),
            "seeds": [_seed(finished, scored) for finished in point],
        }
        for point in (outcome.grid if role == "dev" else [])
    ]
    return {
        "kind": kind.name,
        "rows": len(scored.split.texts),
        "left_out": len(whole.left_out),
        "cut": record.cut.get(whole.digest),
        "metrics": metrics,
        "score": score,
        "references": references,
        "beaten_by": [method for method, bar in references.items() if bar > sort_key(score)],
        "learnt": has_learnt(outcome, scored, score, references),
        "converged": has_converged(record.progress),
        "curve": record.progress.validations,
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
        "data": {key: one.describe() for key, one in (("train", data.train), (role, whole)) if one},
        **kind.details(scored.split, answers, confidence and whole.of_scored(confidence)),
    }


def _seed(finished: Finished, scored: ScoredSet) -> Entry:
    trial, record = finished
    metrics = scored.kind.measure(scored.split.labels, scored.answers(record), scored.name)
    return {
        "seed": trial.seed,
        "lr": trial.lr,
        "retried": trial.is_retry,
        "metrics": metrics,
        "score": scored.kind.score(metrics),
        "collapsed": scored.has_collapsed(record),
        "diverged": scored.has_diverged(record),
        **asdict(record.progress),
        **{key: getattr(record, key) for key in ("seconds", "device", "precision", "versions")},
    }


def _choices(settings: GlueSettings, outcomes: Sequence[Outcome]) -> list[str]:
    """Notes on what was chosen on the dev sets, and so flatters their scores."""
    notes = []
    sizes = {len(outcome.grid) for outcome in outcomes}
    if max(sizes) > 1:
        count = f"up to {max(sizes)}" if len(sizes) > 1 else max(sizes)
        notes.append(f"Each task's setting is the best of {count} on the dev set that is reported.")
    trained = [outcome.best.trial for outcome in outcomes if outcome.best.trial.lr]
    if any(settings.of_task(trial.data.task.name).lr == "auto" for trial in trained):
        notes.append("The rates were chosen on the dev sets, in short trials.")
    titles = [
        trial.data.task.title
        for trial, record in (outcome.best for outcome in outcomes)
        if record.progress.validations and _keeps_best(settings, trial.data)
    ]
    if titles:
        notes.append(
            f"{', '.join(titles)}: each trial's weights are those of its best validation on the "
            "dev set."
        )
    return notes


def _keeps_best(settings: GlueSettings, data: TaskData) -> bool:
    own = settings.of_task(data.task.name)
    return bool(data.scored_test) or own.patience is not None or own.max_epochs == "auto"


def _warnings(title: str, role: str, entry: Entry) -> list[str]:
    """Notes on the model's entry for one set."""
    notes = []
    if entry["transfer_from"]:
        titles = [TASKS[one].title if one in TASKS else one for one in entry["transfer_from"]]
        notes.append(f"the model was first fine-tuned on {', then '.join(titles)}")
    if entry["beaten_by"]:
        methods = " and ".join(entry["beaten_by"])
        notes.append(f"on the {role} set, the model scores below a simple method: {methods}")
    if entry["cut"]:
        notes.append(f"{entry['cut']:.1%} of the {role} set's rows were cut to fit")
    if entry["converged"] is False:
        notes.append("the dev score was still rising when training ended")
    accuracy = entry["metrics"].get("accuracy")
    if accuracy is not None and entry["rows"] >= 50 and accuracy < 0.5 / len(entry["labels"]):
        notes.append("the accuracy is far below chance; check the order of the labels' numbers")
    absent = [name for name, one in entry.get("by_type", {}).items() if not one["mentions"]]
    if absent:
        notes.append(
            f"the model finds {', '.join(absent):.200}, which the file lacks; each counts as wrong"
        )
    return [f"{title}: {note}." for note in notes] + _failures(title, entry)


def _failures(title: str, entry: Entry) -> list[str]:
    notes = []
    for flag, what in (("collapsed", "gave every row the same answer"), ("diverged", "diverged")):
        seeds = [str(seed["seed"]) for seed in entry["seeds"] if seed[flag]]
        who = f"seeds {', '.join(seeds)}" if len(seeds) > 1 else f"seed {''.join(seeds)}"
        if seeds:
            notes.append(f"{title}: {who if entry['lr'] else 'the model'} {what}.")
    return notes
