"""From settings to results: read the data, plan the trials, do those not yet kept, and write what they show."""

import shutil
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from data_utils.support.errors import UserError
from data_utils.support.files import write_json, written_aside
from data_utils.support.ranks import rank
from glue_eval.config import GlueSettings
from glue_eval.reading.data import load_data
from glue_eval.reading.splits import TaskData
from glue_eval.scoring import predictions, results
from glue_eval.scoring.results import TaskTrials
from glue_eval.scoring.trials import Trial, Trials


class Contender(NamedTuple):
    """The model or the baseline, ready for its trials."""

    trials: Trials
    about: dict[str, str]  # as in results.json
    max_length: int


def check(settings: GlueSettings) -> None:
    """Raise a `UserError` for any fault in the settings, the data or the baseline's name. Needs no model."""
    load_data(settings)
    if settings.baseline:
        from glue_eval.finetuning.models import find_model

        find_model(settings.baseline, settings.cache_dir)
    if settings.device not in ("auto", "cpu"):
        from backbones.device import choose_device

        choose_device(settings.device, 0)


def evaluate(settings: GlueSettings, trials_in: Path | None = None) -> dict[str, Any]:
    """Fine-tune and score `settings.model`, and return what is written to results.json in `settings.save`.

    Under torchrun every rank calls this. They need no process group, and ranks other than 0 return an empty dict.
    Several evaluations share their finished trials if they are given one folder as `trials_in`.
    """
    if not settings.model:
        raise UserError("give --model: a pretraining run, a transformers folder or a hub name.")
    if not settings.save:
        raise UserError("give --save: the folder for the results.")
    if settings.baseline == "start" and not Path("start").exists():
        raise UserError(
            "baseline: start is for a run's glue block. Here, give the model that the run started from."
        )
    save = Path(settings.save).expanduser()
    if save.exists() and not save.is_dir():
        raise UserError(f"{save} is a file. Give --save a folder.")
    data = load_data(settings)

    contenders = [_contender(settings, data, trials_in)]
    if settings.baseline:
        theirs = settings.model_copy(update={"model": settings.baseline, "keep_models": False})
        contenders.append(_contender(theirs, data, trials_in, "Baseline, "))
    first, plan = plan_trials(settings, data)
    planned = [trial for of_task in plan for trial in of_task]
    for one in contenders:
        one.trials.take_part([*(trial for trial in first if trial not in planned), *planned])
    if rank() != 0:
        return {}

    from glue_eval.finetuning.worker import versions

    outcomes, *others = (
        [results.choose(one.trials, of_task) for of_task in plan] for one in contenders
    )
    summary = results.summarise(settings, outcomes, others[0] if others else [])
    for key, one in zip(("model", "baseline"), contenders, strict=False):
        summary[key] = one.about
        if one.max_length < settings.max_seq_length and not all(
            each.task.is_tagging for each in data.values()
        ):
            summary["notes"].append(
                f"Examples were cut to {one.max_length} tokens, the most that the {key} takes."
            )
    summary["versions"] = versions()
    summary["files"], notes = predictions.write(save, settings, outcomes)
    summary["notes"] += notes
    if settings.keep_models:
        summary["files"] += [
            _keep_model(contenders[0].trials, outcome, save) for outcome in outcomes
        ]
    write_json(save / "results.json", summary)
    return summary


def _contender(
    settings: GlueSettings, data: dict[str, TaskData], root: Path | None, prefix: str = ""
) -> Contender:
    # Only now, so that a mistake in the data is reported without the seconds that torch takes to load.
    from glue_eval.finetuning.models import Candidate, find_model, fingerprint
    from glue_eval.finetuning.worker import Worker

    folder = find_model(str(settings.model), settings.cache_dir)
    tags = all(one.task.is_tagging for one in data.values())
    candidate, model_hash = (
        Candidate(folder, settings.max_seq_length, tags=tags),
        fingerprint(folder),
    )
    if not settings.trains:
        for one in data.values():
            candidate.output_classes(one.task, settings.model_labels)
    worker = Worker(settings, candidate, prefix)
    about = {"name": str(settings.model), "sha256": model_hash, "type": candidate.config.model_type}
    return Contender(
        Trials(worker.settings, model_hash, worker.do, root), about, candidate.max_length
    )


def _keep_model(trials: Trials, outcome: TaskTrials, save: Path) -> str:
    best = outcome.best.trial
    name, weights = f"models/{best.data.task.name}", trials.weights(best)
    with written_aside(save / name) as draft:
        shutil.copytree(weights, draft)
    trials.drop_weights(one.trial for point in outcome.grid for one in point if one.trial != best)
    return name


def plan_trials(
    settings: GlueSettings, data: dict[str, TaskData]
) -> tuple[list[Trial], list[list[Trial]]]:
    """The chain of trials that others start from, and the trials of each task to be scored."""
    scored = dict.fromkeys([*settings.tasks, *settings.extra_tasks])
    if not settings.trains:
        return [], [[Trial(data[name])] for name in scored]

    def grid(name: str) -> list[tuple[float, int, int]]:
        own = settings.of_task(name)
        return list(product(own.lr, own.batch_size, settings.seeds))

    chain: dict[str, Trial] = {}
    last = None
    for name in settings.transfer_from:
        chain[name] = last = Trial(data[name], *grid(name)[0], after=last, keeps_weights=True)

    plan = []
    for name in scored:
        if name in chain:  # its first trial is the one in the chain
            others = [
                Trial(data[name], *point, after=chain[name].after) for point in grid(name)[1:]
            ]
            plan.append([chain[name], *others])
        else:
            transfers = settings.transfer_to is None or name in settings.transfer_to
            plan.append(
                [
                    Trial(data[name], *point, after=last if transfers else None)
                    for point in grid(name)
                ]
            )
    return list(chain.values()), plan
