"""From settings to results: read the data, do the trials not yet kept, and write what they show.

The modules of `finetuning` are imported late, so that a mistake in the settings or the data is
reported without the seconds that torch takes to load.
"""

from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from data_utils.support import ownership
from data_utils.support.errors import UserError
from data_utils.support.ranks import rank
from glue_eval.config import GlueSettings, without_folders
from glue_eval.reading.data import load_data
from glue_eval.scoring import outputs, results
from glue_eval.scoring.results import Outcome
from glue_eval.scoring.trials import Trial, Trials
from glue_eval.splits import TaskData
from glue_eval.tasks import TASKS


class Side(NamedTuple):
    """The model or the baseline, ready for its trials."""

    folder: Path
    trials: Trials
    about: dict[str, str]  # As in results.json.


def check(settings: GlueSettings) -> dict[str, TaskData]:
    """Refuse any fault in the settings, the data or the baseline's name, and return the data."""
    data = load_data(settings)
    if settings.baseline:
        from glue_eval.finetuning.models import find_model

        find_model(settings.baseline, settings.cache_dir)
    if settings.device not in ("auto", "cpu"):
        from backbones.device import choose_device

        choose_device(settings.device, 0)
    return data


def evaluate(
    settings: GlueSettings, trials_in: Path | None = None, *, baseline_name: str | None = None
) -> dict[str, Any]:
    """Fine-tune and score `settings.model`. Returns what is written to results.json in `save`.

    Under torchrun every rank calls this. They need no process group, and ranks other than 0 return
    an empty dict. Several evaluations share their finished trials if they are given one folder as
    `trials_in`. `baseline_name` is what the results call the baseline.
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
    if save.exists() and not save.is_dir():
        raise UserError(f"{save} is a file. Give --save a folder.")
    data = load_data(settings)
    if rank() == 0:
        outputs.require_room(save, settings, data.values())

    root = trials_in or save / "runs"
    sides = {"model": _side(settings, data, root)}
    if settings.baseline:
        theirs = settings.model_copy(update={"model": settings.baseline, "keep_models": False})
        sides["baseline"] = _side(theirs, data, root, "Baseline, ")
    first, plan = plan_trials(settings, data)
    planned = [trial for of_task in plan for trial in of_task]
    for side in sides.values():
        side.trials.take_part(list(dict.fromkeys([*first, *planned])))
    if rank() != 0:
        return {}

    from glue_eval.finetuning.worker import versions

    outcomes = {
        role: [results.choose(side.trials, of_task) for of_task in plan]
        for role, side in sides.items()
    }
    summary = results.summarise(settings, outcomes["model"], outcomes.get("baseline", []))
    summary |= {role: side.about for role, side in sides.items()}
    if baseline_name and settings.baseline:
        summary["baseline"]["name"] = baseline_name
    summary |= {"settings": settings.to_share(), "versions": versions()}
    written = _write_files(save, sides["model"].trials, outcomes["model"], summary["notes"])
    summary["files"] = [path.relative_to(save).as_posix() for path in written]
    in_use = [*written, *(side.folder for side in sides.values())]
    outputs.remove_stale(save, sides["model"].about["sha256"], outcomes["model"], in_use)
    ownership.write_json(save / outputs.RESULTS, summary)
    return summary


def _side(settings: GlueSettings, data: dict[str, TaskData], root: Path, prefix: str = "") -> Side:
    from backbones.configs import read_config
    from glue_eval.finetuning.models import find_model, fingerprint
    from glue_eval.finetuning.worker import Worker

    folder = find_model(str(settings.model), settings.cache_dir)
    worker = Worker(settings, folder, prefix)
    for of_task in data.values():
        worker.check(of_task)
    about = {
        "name": without_folders(str(settings.model)),
        "sha256": fingerprint(folder),
        "type": read_config(folder).model_type,
    }
    return Side(folder, Trials(worker.settings, about["sha256"], worker.do, root), about)


def _write_files(
    save: Path, trials: Trials, outcomes: list[Outcome], notes: list[str]
) -> list[Path]:
    """Write the predictions, the submission and the kept models. Returns their paths."""
    settings = trials.settings
    written = []
    for outcome in outcomes:
        written += outputs.write_predictions(save, settings, outcome)
    if settings.submission:
        tests = {
            name: record.test[split.digest]
            for trial, record in (outcome.best for outcome in outcomes)
            for name, split in trial.data.test.items()
            if trial.data.task.name in TASKS
        }
        written.append(save / outputs.SUBMISSION)
        notes += outputs.write_submission(written[-1], tests)
    for outcome in outcomes:
        if settings.keep_models and outcome.best.trial.data.train:
            written.append(outputs.keep_model(save, trials, outcome))
    return written


def plan_trials(
    settings: GlueSettings, data: dict[str, TaskData]
) -> tuple[list[Trial], list[list[Trial]]]:
    """The chain of trials that others start from, and the trials of each task to be scored."""

    def grid(name: str, after: Trial | None) -> list[Trial]:
        if not data[name].train:
            return [Trial(data[name])]
        own = settings.of_task(name)
        points = product(own.lr, own.batch_size, settings.seeds)
        return [Trial(data[name], *point, after=after) for point in points]

    chain: dict[str, Trial] = {}
    last = None
    for name in settings.transfer_from:
        chain[name] = last = replace(grid(name, last)[0], keeps_weights=True)

    plan = []
    for name in dict.fromkeys([*settings.tasks, *settings.extra_tasks]):
        if name in chain:  # Its first trial is the one in the chain.
            plan.append([chain[name], *grid(name, chain[name].after)[1:]])
        else:
            transfers = settings.transfer_to is None or name in settings.transfer_to
            plan.append(grid(name, last if transfers else None))
    return list(chain.values()), plan
