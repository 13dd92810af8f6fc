"""Builds the results from finished trials, with the notes that a reader of the scores needs."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

from backbones.kinds import kind_of
from backbones.kinds.base import Reference
from data_utils.readers.messages import list_names
from glue_eval.config import GlueSettings
from glue_eval.scoring.choosing import Finished, ScoredSet, Selection, median_score, scored_sets
from glue_eval.scoring.gain import Gain, chance_score, compare, score_answers
from glue_eval.scoring.results import Results, SetResult
from glue_eval.scoring.stats import CONVENTIONS, average, median, sort_key, spread
from glue_eval.scoring.trials import TrialProgress
from glue_eval.tasks import TASKS, TITLES

STILL_RISING = 0.005  # A gain of the dev score over the last quarter of a trial.
ONE_SEED = (
    "With one seed, an interval allows only for the size of the scored set. It compares these two "
    "fine-tuned models, and another seed may give a gain outside it. To compare what they started "
    "from, use three seeds or, better, five."
)


def summarise(
    settings: GlueSettings,
    models: Sequence[Selection],
    baselines: Sequence[Selection],
    new_classes: Mapping[str, Collection[str]],
) -> Results:
    """Summarise the model's trials of each task, and the baseline's if there are any.

    `new_classes` has, for each task, the classes that either model has no output for.
    """
    glue: dict[str, SetResult] = {}
    own: dict[str, SetResult] = {}
    notes: list[str] = []
    for number, model in enumerate(models):
        trial = model.best.trial
        name = trial.data.task.name
        entries = glue if name in TASKS else own
        baseline = baselines[number] if baselines else None
        entries |= _task_results(model, baseline, new_classes[name], notes)
        notes += [note for data in [trial.data, *trial.earlier] for note in data.notes]
    notes += _selection_notes(settings, models)
    if baselines and len(settings.seeds) == 1 and any(model.best.trial.lr for model in models):
        notes.append(ONE_SEED)
    scores = {name: entry.metrics for name, entry in glue.items()}
    averages = {name: average(name, scores) for name in CONVENTIONS if scores}
    return Results(tasks=glue, extra_tasks=own, averages=averages, notes=[*dict.fromkeys(notes)])


def _task_results(
    model: Selection, baseline: Selection | None, new_classes: Collection[str], notes: list[str]
) -> dict[str, SetResult]:
    """Return the results on each dev set, with the test set's inside. Appends to `notes`."""
    data = model.best.trial.data
    references = kind_of(data.task).references(data)
    entries: dict[str, SetResult] = {}
    for scored in scored_sets(data):
        title = TITLES.get(scored.name, scored.name)
        entry = _set_result(model, scored, references)
        if new_classes:
            entry.new_classes = sorted(new_classes)
        if baseline:
            entry.baseline = _set_result(baseline, scored, references)
            entry.gain = _gain(model, baseline, scored, entry)
            notes += [f"{title}, baseline: {note}." for note in _failures(entry.baseline)]
        notes += [f"{title}: {note}." for note in _warnings(model, scored, entry)]
        dev = entries.setdefault(scored.name, entry)
        if scored.role == "test":
            dev.test = entry
            if dev.baseline:
                dev.baseline.test = entry.baseline
    return entries


def _gain(model: Selection, baseline: Selection, scored: ScoredSet, entry: SetResult) -> Gain:
    """Compare the two models on the rows whose classes both can answer."""
    assert entry.baseline
    kind, split = scored.kind, scored.split
    rows = list(range(len(split.labels)))
    if entry.new_classes:
        labels = map(kind.spell, split.labels)
        classes = [label if isinstance(label, list) else [label] for label in labels]
        rows = [row for row in rows if set(classes[row]).isdisjoint(entry.new_classes)]
    if not rows:
        return Gain(verdict="unsound", reason="no row is of a class that both models have")
    shared = split.take(rows) if entry.new_classes else split
    sides = []
    for who, side, result in (("model", model, entry), ("baseline", baseline, entry.baseline)):
        seeds = [scored.answers(seed.record) for seed in side.chosen]
        seeds = [[answers[row] for row in rows] for answers in seeds]
        scores = score_answers(kind, side.best.trial.data, shared, seeds, scored.name)
        sides.append(replace(scores, flaw=scores.flaw or _training_flaw(f"the {who}", result)))
    return replace(compare(*sides), seeds=sum(seed.seed is not None for seed in entry.seeds))


def _set_result(model: Selection, scored: ScoredSet, methods: Mapping[str, Reference]) -> SetResult:
    trial, record = model.best
    kind, name, role, unfiltered = scored
    data, split = trial.data, scored.split
    seeds = [_seed_result(finished, scored) for finished in model.chosen]
    by_metric = {
        metric: [seed["metrics"][metric] for seed in seeds] for metric in data.task.metrics_of(name)
    }
    metrics = {metric: median(values) for metric, values in by_metric.items()}
    score = kind.score(metrics)
    best_first = sorted(model.chosen, key=lambda seed: seed is not model.best)
    answers = [scored.answers(seed.record) for seed in best_first]
    # A constant has no correlation with anything, which counts as 0 here.
    references = {
        method: scored.score(answer(split, answers[0])) or 0.0 for method, answer in methods.items()
    }
    learnt = None
    if data.train:
        guesses = chance_score(kind, split, answers[0], name), references.get("majority")
        learnt = sort_key(score) > max(map(sort_key, guesses))
    grid = [
        {
            "lr": setting[0].trial.lr,
            "batch_size": setting[0].trial.batch_size,
            "score": median_score(setting),
            "seeds": [_seed_result(finished, scored) for finished in setting],
        }
        for setting in (model.grid if role == "dev" else [])
    ]
    confidence = record.confidence.get(unfiltered.digest)
    sets = {"train": data.train, role: unfiltered}
    fields = {
        "kind": kind.name,
        "rows": len(split.texts),
        "left_out": len(unfiltered.left_out),
        "cut": record.cut.get(unfiltered.digest),
        "metrics": metrics,
        "score": score,
        "references": references,
        "beaten_by": [method for method, bar in references.items() if bar > sort_key(score)],
        "learnt": learnt,
        "converged": _has_converged(record.progress),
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
        "data": {key: rows.describe() for key, rows in sets.items() if rows},
    }
    details = kind.details(split, answers, confidence and unfiltered.of_scored(confidence))
    return SetResult.model_validate(fields | details)


def _seed_result(finished: Finished, scored: ScoredSet) -> dict[str, Any]:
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


def _has_converged(progress: TrialProgress) -> bool | None:
    """Return whether the dev score had stopped rising, or None if it was not tracked."""
    scores = [point["score"] or 0.0 for point in progress.validations]
    if len(scores) < 2:
        return None
    if progress.stopped_by:
        return progress.stopped_by != "divergence"
    return max(scores) - max(scores[: len(scores) * 3 // 4]) < STILL_RISING


def _selection_notes(settings: GlueSettings, models: Sequence[Selection]) -> list[str]:
    """Disclose what was chosen on the dev sets, since that inflates their scores."""
    notes = []
    sizes = {len(model.grid) for model in models}
    if max(sizes) > 1:
        count = f"up to {max(sizes)}" if len(sizes) > 1 else max(sizes)
        notes.append(f"Each task's setting is the best of {count} on the dev set that is reported.")
    titles = []
    for trial, record in (model.best for model in models):
        own = settings.of_task(trial.data.task.name)
        if trial.lr and own.lr == "auto":
            notes.append("The rates were chosen on the dev sets, in short trials.")
        keeps_best = trial.data.scored_test or own.patience is not None or own.max_epochs == "auto"
        if record.progress.validations and keeps_best:
            titles.append(trial.data.task.title)
    if titles:
        notes.append(
            f"{', '.join(titles)}: each trial's weights are those of its best validation on the "
            "dev set."
        )
    return notes


def _warnings(model: Selection, scored: ScoredSet, entry: SetResult) -> list[str]:
    notes = []
    earlier = [data.task.title for data in model.best.trial.earlier]
    if earlier:
        notes.append(f"the model was first fine-tuned on {', then '.join(earlier)}")
    if entry.beaten_by:
        methods = " and ".join(entry.beaten_by)
        notes.append(f"on the {scored.role} set, the model scores below a simple method: {methods}")
    if entry.cut:
        notes.append(f"{entry.cut:.1%} of the {scored.role} set's rows were cut to fit")
    if entry.converged is False:
        notes.append("the dev score was still rising when training ended")
    accuracy = entry.metrics.get("accuracy")
    if accuracy is not None and entry.rows >= 50 and accuracy < 0.5 / len(scored.kind.labels):
        notes.append("the accuracy is far below chance; check the order of the labels' numbers")
    absent = [name for name, scores in entry.by_type.items() if not scores["mentions"]]
    if absent:
        notes.append(
            f"the model finds {list_names(absent)}, which the file lacks; each counts as wrong"
        )
    if entry.new_classes:
        who = "one of the models" if entry.baseline else "the model"
        note = (
            f"{who} lacks the classes {list_names(entry.new_classes)}, so it gets their rows wrong"
        )
        notes.append(f"{note}; the gain leaves those rows out" if entry.baseline else note)
    return notes + _failures(entry)


def _failures(entry: SetResult) -> list[str]:
    """Say which seeds collapsed or diverged."""
    notes = []
    for flag, what in (("collapsed", "gave every row the same answer"), ("diverged", "diverged")):
        seeds = [str(seed.seed) for seed in entry.seeds if getattr(seed, flag)]
        who = f"seeds {', '.join(seeds)}" if len(seeds) > 1 else f"seed {''.join(seeds)}"
        if seeds:
            notes.append(f"{who if entry.lr else 'the model'} {what}")
    return notes


def _training_flaw(who: str, entry: SetResult) -> str | None:
    """Return why a comparison with this model would show nothing, if it would."""
    for seed in entry.seeds:
        when = "" if seed.seed is None else f" with seed {seed.seed}"
        if seed.diverged or seed.collapsed:
            return (
                f"{who} {'diverged' if seed.diverged else 'gave every row the same answer'}{when}"
            )
    if entry.learnt is False:
        return f"{who} has not learnt the task: it does no better than a guess"
    return None
