"""The files in `save` beside the trials: results, predictions, kept models and a submission."""

import json
import logging
import math
import os
import shutil
import zipfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

from data_utils.support import files, ownership
from data_utils.support.errors import UserError
from glue_eval import upgrade
from glue_eval.config import GlueSettings
from glue_eval.kinds import TASK_FILE, kind_of
from glue_eval.kinds.base import Answers
from glue_eval.reading.splitting import SPLITS
from glue_eval.scoring import cards
from glue_eval.scoring.choosing import Outcome
from glue_eval.scoring.trials import Trials
from glue_eval.splits import TaskData
from glue_eval.tasks import STSB_RANGE, TASKS, ScoredTask

log = logging.getLogger(__name__)

RESULTS = "results.json"
SUBMISSION = "submission.zip"
PREDICTIONS = "predictions"
MODELS = "models"
TRIALS = "runs"
TASK_OF_TEST = {part.name: task for task in TASKS.values() for part in task.test}


def require_folder(save: Path) -> None:
    """Refuse a `save` in which our folders cannot be made."""
    for folder in (save / TRIALS, save / PREDICTIONS):
        nearest = next(path for path in [folder, *folder.parents] if os.path.lexists(path))
        if not nearest.is_dir():
            raise UserError(f"{nearest} is a file. Move it away, or give --save another folder.")
        if not os.access(nearest, os.W_OK):
            raise UserError(f"{nearest} cannot be written to. Give --save another folder.")


def require_room(save: Path, settings: GlueSettings, tasks: Iterable[TaskData]) -> None:
    """Refuse, before any training, a file of the user's that is where we would write."""
    upgrade.adopt_outputs(save)
    paths = [save / RESULTS]
    if settings.submission:
        paths.append(save / SUBMISSION)
    for data in tasks:
        if data.split_record:
            paths += save.glob(f"{SPLITS}/{data.task.name}/[!.]*.json*")
        if settings.keep_models:
            paths.append(save / MODELS / data.task.name)
        for role, names in (("dev", data.dev), ("test", data.test)):
            for name in names if settings.write_predictions else ():
                paths += save.glob(f"{PREDICTIONS}/{name}-{role}.*")
    ownership.require_ours(*paths)


def write_predictions(save: Path, settings: GlueSettings, outcome: Outcome) -> list[Path]:
    """Write the best seed's answers to the sets that the settings ask for. Returns the files."""
    trial, record = outcome.best
    data = trial.data
    kind = kind_of(data.task)
    if not data.train:  # A finished model's answers are written as it gave them.
        kind = replace(kind, head_labels=kind.labels)
    roles = set(settings.write_predictions)
    if roles and data.task.name not in TASKS:  # The user's own test set is predicted with any.
        roles.add("test")
    written = []
    for role, splits in (("dev", data.dev), ("test", data.test)):
        for name, split in splits.items() if role in roles else ():
            answers = record.dev[name] if role == "dev" else record.test[split.digest]
            written.append(kind.write(save / PREDICTIONS / f"{name}-{role}", split, answers))
    return written


def keep_model(save: Path, trials: Trials, outcome: Outcome) -> Path:
    """Copy a task's best model into models/, and free the disk of the others' weights."""
    best = outcome.best.trial
    weights = trials.weights(best)
    folder = save / MODELS / best.data.task.name
    # The weights of an earlier release have no task.json beside them.
    description = kind_of(best.data.task).describe(cast(int, trials.settings.max_seq_length))
    with ownership.writing_folder(folder, last="config.json") as draft:
        for file in filter(ownership.is_ours, weights.iterdir()):
            shutil.copyfile(file, draft / file.name)
        description |= _read_json(weights / TASK_FILE) | _origin(trials.model_hash, outcome)
        description["scores"] = cards.scores_of(outcome)
        files.write_json(draft / TASK_FILE, description)
        card = cards.task_card(description, cards.pipeline_usage(description))
        (draft / cards.free_name(folder)).write_bytes(card.encode())
    tried = [one.trial for seeds in [*outcome.grid, outcome.chosen] for one in seeds]
    trials.drop_weights(trial for trial in tried if trial != best)
    return folder


def remove_stale(
    save: Path, model_hash: str, outcomes: Sequence[Outcome], in_use: Sequence[Path]
) -> None:
    """Delete what we wrote in earlier commands that would pass for the present results' own.

    `in_use` are the files of these results, and the models that were scored.
    """
    used = {path.resolve() for path in in_use}
    scored = {outcome.best.trial.data.task.name: outcome for outcome in outcomes}
    stale = []
    if _read_json(save / RESULTS).get("model", {}).get("sha256") != model_hash:
        stale += [save / SUBMISSION, *save.glob(f"{PREDICTIONS}/*")]
    for model in save.glob(f"{MODELS}/*"):
        description = _read_json(model / TASK_FILE)
        is_current = description.get("start") == model_hash
        if is_current and model.name in scored:
            now = _origin(model_hash, scored[model.name])["dev_score"]
            is_current = math.isclose(description["dev_score"] or 0, now or 0)
        if not is_current:
            stale.append(model)
    for path in stale:
        if path.resolve() not in used:
            if ownership.is_ours(path / "config.json"):
                log.info("%s is of other results, and is removed. Its trial keeps a copy.", path)
            ownership.remove(path)


def _origin(model_hash: str, outcome: Outcome) -> dict[str, Any]:
    """What tells the best model of these results from that of any others."""
    trial, record = outcome.best
    task = trial.data.task
    return {"start": model_hash, "dev_score": kind_of(task).score(record.metrics[task.name])}


def _read_json(file: Path) -> dict[str, Any]:
    """The content of a file of ours, or nothing if there is none."""
    return json.loads(file.read_bytes()) if ownership.is_ours(file) else {}


def write_submission(target: Path, tests: Mapping[str, Answers]) -> list[str]:
    """Write the leaderboard's zip. Returns a note if it lacks a set: no answer is ever made up."""
    answered = {name: answers for name, answers in tests.items() if None not in answers}
    with (
        ownership.writing_file(target) as draft,
        zipfile.ZipFile(draft, "w", zipfile.ZIP_DEFLATED) as archive,
    ):
        for name, answers in answered.items():
            cells = [_as_submitted(TASK_OF_TEST[name], answer) for answer in answers]
            rows = [f"{index}\t{cell}\n" for index, cell in enumerate(cells)]
            archive.writestr(f"{name}.tsv", "index\tprediction\n" + "".join(rows))
    missing = ", ".join(name for name in TASK_OF_TEST if name not in answered)
    if not missing:
        return []
    return [f"{target.name} lacks {missing}; the leaderboard needs all eleven files."]


def _as_submitted(task: ScoredTask, answer: Any) -> str:
    if task.classes is None:
        low, high = STSB_RANGE
        return f"{min(high, max(low, answer)):.3f}"
    return str(task.classes.index(answer)) if task.numbered else answer
