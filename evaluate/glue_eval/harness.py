"""From settings to results: read the data, plan the trials, do those not yet kept, and write what they show."""

from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

from data_utils.support.errors import UserError
from data_utils.support.files import write_json
from data_utils.support.ranks import rank
from glue_eval.config import GlueSettings
from glue_eval.reading.data import TaskData, load_data
from glue_eval.scoring import predictions, results
from glue_eval.scoring.results import Finished
from glue_eval.scoring.trials import Predictions, Record, Trial, Trials


def check(settings: GlueSettings) -> None:
    """Raise a `UserError` for any fault in the settings or the data. Needs no model."""
    load_data(settings)
    if settings.device not in ("auto", "cpu"):
        from backbones.device import choose_device

        choose_device(settings.device, 0)


def evaluate(settings: GlueSettings) -> dict[str, Any]:
    """Fine-tune and score `settings.model`, and return what is written to results.json in `settings.save`.

    Under torchrun every rank calls this. They need no process group, and ranks other than 0 return an empty dict.
    """
    if not settings.model:
        raise UserError("give --model: a pretraining run, a transformers folder or a hub name.")
    if not settings.save:
        raise UserError("give --save: the folder for the results.")
    save = Path(settings.save).expanduser()
    if save.exists() and not save.is_dir():
        raise UserError(f"{save} is a file. Give --save a folder.")
    data = load_data(settings)

    # Only now, so that a mistake in the data is reported without the seconds that torch takes to load.
    from glue_eval.finetuning.models import Candidate, find_model, fingerprint
    from glue_eval.finetuning.worker import Worker, versions

    folder = find_model(settings.model, settings.cache_dir)
    candidate, model_hash = Candidate(folder, settings.max_seq_length, settings.cache_dir), fingerprint(folder)
    if not settings.trains:
        for one in data.values():
            candidate.output_classes(one.task, settings.model_labels)
    trials = Trials(settings, model_hash, Worker(settings, candidate).do)

    first, plan = plan_trials(settings, data)
    planned = [trial for task_trials in plan for trial in task_trials]
    trials.take_part([*(trial for trial in first if trial not in planned), *planned])
    if rank() != 0:
        return {}

    outcomes = [results.choose([Finished(trial, trials.record(trial)) for trial in of_task]) for of_task in plan]
    tests = {name: values for one in outcomes for name, values in _test_predictions(trials, *one.best).items()}
    summary = results.summarise(settings, outcomes, candidate.max_length)
    summary["model"] = {"name": settings.model, "sha256": model_hash, "type": candidate.config.model_type}
    summary["versions"] = versions()
    summary["files"], notes = predictions.write(save, settings, outcomes, tests)
    summary["notes"] += notes
    write_json(save / "results.json", summary)
    return summary


def plan_trials(settings: GlueSettings, data: dict[str, TaskData]) -> tuple[list[Trial], list[list[Trial]]]:
    """The chain of trials that others start from, and the trials of each task to be scored."""
    scored = dict.fromkeys([*settings.tasks, *settings.extra_tasks])
    if not settings.trains:
        return [], [[Trial(data[name])] for name in scored]

    grid = list(product(settings.lr, settings.batch_size, settings.seeds))
    chain: dict[str, Trial] = {}
    last = None
    for name in settings.transfer_from:
        chain[name] = last = Trial(data[name], *grid[0], after=last, keeps_weights=True)

    plan = []
    for name in scored:
        if name in chain:  # its first trial is the one in the chain
            plan.append([chain[name], *(Trial(data[name], *point, after=chain[name].after) for point in grid[1:])])
        else:
            transfers = settings.transfer_to is None or name in settings.transfer_to
            plan.append([Trial(data[name], *point, after=last if transfers else None) for point in grid])
    return list(chain.values()), plan


def _test_predictions(trials: Trials, trial: Trial, record: Record) -> dict[str, Predictions]:
    """A trial's answers to the test sets. Weights are not kept, so one from before they were asked for is repeated."""
    if any(split.digest not in record.test for split in trial.data.test.values()):
        record = trials.record(replace(trial, for_tests=True, keeps_weights=False))
    return {name: record.test[split.digest] for name, split in trial.data.test.items()}
