"""From settings to results: read the data, do the trials not yet kept, and write what they show.

The modules of `finetuning` are imported late, so that a mistake in the settings or the data is
reported without the seconds that torch takes to load.
"""

from dataclasses import replace
from itertools import chain, product
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from data_utils.support import ownership
from data_utils.support.errors import UserError
from data_utils.support.files import cache_root
from data_utils.support.ranks import rank
from glue_eval.config import GlueSettings, without_folders
from glue_eval.reading.data import load_data
from glue_eval.reading.seen import Seen, leave_out_pretrained
from glue_eval.reading.splitting import write_split
from glue_eval.scoring import outputs, results
from glue_eval.scoring.choosing import Outcome, choose
from glue_eval.scoring.sharing import take_part
from glue_eval.scoring.trials import BASE_WIDTH, Trial, Trials
from glue_eval.scoring.tuning import find_rates
from glue_eval.splits import TaskData
from glue_eval.tasks import TASKS

if TYPE_CHECKING:
    from glue_eval.finetuning.worker import Worker


class Side(NamedTuple):
    """The model or the baseline, ready for its trials."""

    folder: Path
    data: dict[str, TaskData]
    trials: Trials
    about: dict[str, str]  # As in results.json.


class Plan(NamedTuple):
    """The trials of one side."""

    scored: list[list[Trial]]  # For each task.
    unscored: list[Trial]  # Those that are done only for others to start from.


def check(settings: GlueSettings) -> dict[str, TaskData]:
    """Refuse whatever `evaluate` would refuse before it trains. Returns the tasks' data by name.

    `model` and `save` are checked if they are set. In place of a model that is yet to be
    pretrained, give the one that it starts from.
    """
    data = _checked_data(settings)
    if settings.model:
        _checked_worker(settings, data)
    if settings.baseline:
        _checked_worker(_of_baseline(settings), data, is_baseline=True)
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
) -> dict[str, Any]:
    """Fine-tune and score `settings.model`. Returns what is written to results.json in `save`.

    Under torchrun every rank calls this. They need no process group, and ranks other than 0 return
    an empty dict. Several evaluations share their finished trials if they are given one folder as
    `trials_in`. `baseline_name` is what the results call the baseline. Given the texts of a dev or
    test set, `seen` returns the rows that pretraining saw, and neither side is scored on those.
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
    data = _checked_data(settings)
    if seen and not settings.score_seen_rows:
        for name in settings.extra_tasks:
            leave_out_pretrained(data[name], seen)
    splits = [folder for one in data.values() if rank() == 0 for folder in write_split(save, one)]

    root = trials_in or save / outputs.TRIALS
    sides = {"model": _side(settings, data, root)}
    if settings.baseline:
        sides["baseline"] = _side(_of_baseline(settings), data, root, is_baseline=True)
    plans = {role: _plan(side) for role, side in sides.items()}
    take_part(
        [
            (sides[role].trials, trial)
            for role, plan in plans.items()
            for trial in chain(plan.unscored, *plan.scored)
        ]
    )
    if rank() != 0:
        return {}

    from glue_eval.finetuning.worker import versions

    outcomes = {
        role: [choose(side.trials, of_task) for of_task in plans[role].scored]
        for role, side in sides.items()
    }
    summary = results.summarise(settings, outcomes["model"], outcomes.get("baseline", []))
    summary |= {role: side.about for role, side in sides.items()}
    if baseline_name and settings.baseline:
        summary["baseline"]["name"] = baseline_name
    summary |= {"settings": settings.to_share(), "versions": versions()}
    written = _write_files(save, sides["model"].trials, outcomes["model"], summary["notes"])
    summary["files"] = [path.relative_to(save).as_posix() for path in written + splits]
    in_use = [*written, *(side.folder for side in sides.values())]
    outputs.remove_stale(save, sides["model"].about["sha256"], outcomes["model"], in_use)
    ownership.write_json(save / outputs.RESULTS, summary)
    return summary


def _checked_data(settings: GlueSettings) -> dict[str, TaskData]:
    """The tasks' data, once it is known that `save` can take what will be written of them."""
    save = Path(settings.save).expanduser() if settings.save else None
    if save:
        outputs.require_folder(save)
    data = load_data(settings)
    if save and rank() == 0:
        outputs.require_room(save, settings, data.values())
    return data


def _of_baseline(settings: GlueSettings) -> GlueSettings:
    return settings.model_copy(update={"model": settings.baseline, "keep_models": False})


def _checked_worker(
    settings: GlueSettings, data: dict[str, TaskData], is_baseline: bool = False
) -> "Worker":
    from glue_eval.finetuning.models import find_model
    from glue_eval.finetuning.worker import Worker

    worker = Worker(settings, find_model(str(settings.model), settings.cache_dir), is_baseline)
    for of_task in data.values():
        worker.check(of_task)
    return worker


def _side(
    settings: GlueSettings, data: dict[str, TaskData], root: Path, is_baseline: bool = False
) -> Side:
    from backbones.configs import read_config
    from glue_eval.finetuning.models import fingerprint

    worker = _checked_worker(settings, data, is_baseline)
    config = read_config(worker.folder)
    about = {
        "name": without_folders(str(settings.model)),
        "sha256": fingerprint(worker.folder),
        "type": config.model_type,
    }
    width = getattr(config, "hidden_size", BASE_WIDTH)
    # Many runs begin from one model, so a baseline's trials are worth keeping for them all.
    cache = cache_root(settings.cache_dir) / "trials" / worker.identity() if is_baseline else None
    trials = Trials(worker.settings, about["sha256"], worker.do, root, width, cache)
    return Side(worker.folder, data, trials, about)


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


def _plan(side: Side) -> Plan:
    """A model's trials. To know their rates, this rank takes part in the searches for those."""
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
    return Plan([grids[name] for name in scored], unscored)


def _grids(side: Side, starts: dict[str, Trial | None]) -> list[list[Trial]]:
    """For each task, given the trial that it starts from, a trial for each setting and seed."""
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
