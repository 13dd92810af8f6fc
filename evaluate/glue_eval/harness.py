"""Runs an evaluation: reads the data, runs the unfinished trials, and writes the results.

The modules of `finetuning` are imported late, so that a mistake in the settings or the data is
reported without the seconds that torch takes to load.
"""

from dataclasses import replace
from itertools import chain, product
from pathlib import Path
from typing import Any, NamedTuple

from backbones.model_folder import ModelFolder
from data_utils.labelled.seen import Seen, leave_out_pretrained
from data_utils.labelled.splits import TaskData
from data_utils.labelled.splitting import write_split
from data_utils.support import ownership
from data_utils.support.errors import UserError
from data_utils.support.files import cache_root
from data_utils.support.ranks import rank
from glue_eval.config import GlueSettings, without_folders
from glue_eval.reading.data import load_data
from glue_eval.scoring import outputs
from glue_eval.scoring.choosing import Selection, choose, median_score
from glue_eval.scoring.results import FORMAT_VERSION, RESULTS
from glue_eval.scoring.sharing import run_trials
from glue_eval.scoring.stats import mean, sort_key
from glue_eval.scoring.summary import summarise
from glue_eval.scoring.trials import Trial, Trials, began_in_fp32
from glue_eval.scoring.tuning import find_rates
from glue_eval.tasks import TASKS


class Side(NamedTuple):
    """The model or the baseline, ready for its trials."""

    data: dict[str, TaskData]
    trials: Trials
    about: dict[str, str]  # As in results.json.
    missing_classes: dict[str, list[str]]  # For each task, those that the model has no output for.


def check(settings: GlueSettings) -> dict[str, TaskData]:
    """Refuse whatever `evaluate` would refuse before it trains. Returns the tasks' data by name.

    `model` and `save` are checked if they are set. In place of a model that is yet to be
    pretrained, give the one that it starts from.
    """
    data = _checked_data(settings)
    if settings.model:
        _side(settings, data, Path())
    if settings.baseline:
        _side(settings, data, Path(), is_baseline=True)
    if settings.device not in ("auto", "cpu") or settings.precision != "auto":
        from backbones.device import choose_device, choose_precision

        choose_precision(settings.precision, choose_device(settings.device, 0))
    return data


def evaluate(
    settings: GlueSettings,
    trials_in: Path | None = None,
    *,
    baseline_name: str | None = None,
    seen: Seen | None = None,
    stage: str | None = None,
) -> dict[str, Any]:
    """Fine-tune and score `settings.model`. Returns what is written to results.json in `save`.

    Under torchrun every rank calls this. They need no process group, and ranks other than 0 return
    an empty dict.

    Args:
        settings: The result of `load_settings`.
        trials_in: A folder for the trials, through which several evaluations can share them.
        baseline_name: The baseline's name in the results.
        seen: Given the texts of a dev or test set, returns the rows that pretraining saw. Neither
            model is scored on those.
        stage: The pretraining stage that produced the model. A kept model is archived under it.
    """
    if not settings.model:
        raise UserError("give --model: a pretraining run, a transformers folder or a hub name.")
    if not settings.save:
        raise UserError("give --save: the folder for the results.")
    if settings.baseline == "start" and not Path("start").exists():
        raise UserError(
            "baseline: start is for a run's glue block. Here, give the model that it started from."
        )
    save = Path(settings.save).expanduser()
    data = _checked_data(settings, seen)
    splits = [path for task in data.values() if rank() == 0 for path in write_split(save, task)]

    root = trials_in or save / outputs.TRIALS
    sides = {"model": _side(settings, data, root)}
    if settings.baseline:
        sides["baseline"] = _side(settings, data, root, is_baseline=True)
    selections = _run_and_select(*sides.values())
    if rank() != 0:
        return {}

    from glue_eval.finetuning.worker import versions

    model, baseline = selections[0], selections[1] if settings.baseline else []
    new_classes = {
        task: {name for side in sides.values() for name in side.missing_classes[task]}
        for task in data
    }
    results = summarise(settings, model, baseline, new_classes)
    written = _write_files(save, sides["model"].trials, model, results.notes, stage)
    outputs.remove_stale_predictions(save, sides["model"].about["sha256"], written)
    content: dict[str, Any] = {
        "format_version": FORMAT_VERSION,
        **results.model_dump(exclude_unset=True),
        **{role: side.about for role, side in sides.items()},
        "settings": settings.to_share(),
        "versions": versions(),
        "files": [path.relative_to(save).as_posix() for path in written + splits],
    }
    if baseline_name and settings.baseline:
        content["baseline"]["name"] = baseline_name
    ownership.write_json(save / RESULTS, content)
    return content


def dev_score(settings: GlueSettings, *, seen: Seen | None = None) -> float:
    """Return the mean dev score of `settings.model` over the tasks, or -inf if it is undefined.

    Call it on rank 0. It stores only the trials' records, which a later `evaluate` reuses.
    """
    settings = settings.model_copy(update={"keep_models": False})
    root = Path(str(settings.save)).expanduser() / outputs.TRIALS
    [selections] = _run_and_select(_side(settings, _checked_data(settings, seen), root))
    return sort_key(mean(median_score(selection.chosen) for selection in selections))


def _run_and_select(*sides: Side) -> list[list[Selection]]:
    """Run all trials. Rank 0 returns each side's selection for each task."""
    plans = [(side.trials, *_plan(side)) for side in sides]
    run_trials(
        [(trials, trial) for trials, scored, other in plans for trial in chain(other, *scored)]
    )
    if rank() != 0:
        return []
    return [[choose(trials, of_task) for of_task in scored] for trials, scored, _ in plans]


def _checked_data(settings: GlueSettings, seen: Seen | None = None) -> dict[str, TaskData]:
    """Read the tasks, and check that their outputs can be written to `save`."""
    save = Path(settings.save).expanduser() if settings.save else None
    if save:
        outputs.require_folder(save)
    data = load_data(settings)
    if save and rank() == 0:
        outputs.require_room(save, settings, data.values())
    if seen and not settings.score_seen_rows:
        for name in settings.extra_tasks:
            leave_out_pretrained(data[name], seen)
    return data


def _side(
    settings: GlueSettings, data: dict[str, TaskData], root: Path, is_baseline: bool = False
) -> Side:
    """Open the model or the baseline, and refuse it if it cannot do the tasks."""
    from glue_eval.finetuning.worker import Worker

    if is_baseline:
        settings = settings.model_copy(update={"model": settings.baseline, "keep_models": False})
    model = ModelFolder.open(str(settings.model), settings.cache_dir)
    worker = Worker(settings, model.path, is_baseline)
    if worker.trains_in_cpu_bf16 and began_in_fp32(root, model.digest):
        worker.keep_to_fp32()
    missing_classes = {name: worker.check(task).missing_classes for name, task in data.items()}
    name = without_folders(str(settings.model))
    about = {"name": name, "sha256": model.digest, "type": model.read_config().model_type}
    # Many runs start from one model, so they share a baseline's trials through the cache.
    cache = cache_root(settings.cache_dir) / "trials" / worker.identity() if is_baseline else None
    is_embedder = model.kind == "embedder"
    trials = Trials(
        worker.settings, model.digest, worker.do, root, worker.width, cache, is_embedder
    )
    return Side(data, trials, about, missing_classes)


def _write_files(
    save: Path, trials: Trials, selections: list[Selection], notes: list[str], stage: str | None
) -> list[Path]:
    """Write the predictions, the submission and the kept models. Returns their paths."""
    settings = trials.settings
    written = []
    for selection in selections:
        written += outputs.write_predictions(save, settings, selection)
    if settings.submission:
        tests = {
            name: record.test[split.digest]
            for trial, record in (selection.best for selection in selections)
            for name, split in trial.data.test.items()
            if trial.data.task.name in TASKS
        }
        written.append(save / outputs.SUBMISSION)
        notes += outputs.write_submission(written[-1], tests)
    for selection in selections:
        if settings.keep_models and selection.best.trial.data.train:
            written.append(outputs.keep_model(save, trials, selection, stage))
    return written


def _plan(side: Side) -> tuple[list[list[Trial]], list[Trial]]:
    """Return each task's trials, and the trials that run only for others to start from.

    This runs the search for any learning rate that is `auto`.
    """
    settings = side.trials.settings
    earlier: dict[str, list[Trial]] = {}
    last = None
    for name in settings.transfer_from:
        # The first trial of each of these tasks is the one from which the next task starts.
        [[first, *others]] = _grids(side, {name: last})
        last = replace(first, keeps_weights=True)
        earlier[name] = [last, *others]

    scored = list(dict.fromkeys([*settings.tasks, *settings.extra_tasks]))
    targets = scored if settings.transfer_to is None else settings.transfer_to
    starts = {name: last if name in targets else None for name in scored if name not in earlier}
    grids = earlier | dict(zip(starts, _grids(side, starts), strict=True))
    unscored = [trials[0] for name, trials in earlier.items() if name not in scored]
    return [grids[name] for name in scored], unscored


def _grids(side: Side, starts: dict[str, Trial | None]) -> list[list[Trial]]:
    """Return each task's trial for each setting and seed. `starts` has what it transfers from."""
    settings = side.trials.settings
    untuned = [
        Trial(side.data[name], batch_size=size, after=after)
        for name, after in starts.items()
        for size in settings.of_task(name).batch_size
        if side.data[name].train and settings.of_task(name).lr == "auto"
    ]
    rates = find_rates(side.trials, untuned)
    tuned = [replace(trial, lr=lr) for trial, lr in zip(untuned, rates, strict=True)]

    def grid(name: str) -> list[Trial]:
        data, own = side.data[name], settings.of_task(name)
        if not data.train:
            return [Trial(data)]
        points = [trial for trial in tuned if trial.data is data]
        if own.lr != "auto":
            pairs = product(own.lr, own.batch_size)
            points = [Trial(data, lr, size, after=starts[name]) for lr, size in pairs]
        return [replace(point, seed=seed) for point in points for seed in settings.seeds]

    return [grid(name) for name in starts]
