"""Writes the predictions, the kept models and the submission into the `save` folder."""

import json
import logging
import os
import re
import shutil
import zipfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import chain, count
from pathlib import Path
from typing import Any, cast

from backbones.kinds import TASK_FILE, kind_of
from backbones.kinds.base import Answers
from data_utils.labelled.scored_task import ScoredTask
from data_utils.labelled.splits import TaskData
from data_utils.labelled.splitting import SPLITS
from data_utils.support import files, ownership
from data_utils.support.errors import UserError
from glue_eval import upgrade
from glue_eval.config import GlueSettings
from glue_eval.reading.training_rows import record_training_rows
from glue_eval.scoring import cards
from glue_eval.scoring.choosing import Selection
from glue_eval.scoring.results import RESULTS
from glue_eval.scoring.trials import Trials
from glue_eval.tasks import STSB_RANGE, TASKS

log = logging.getLogger(__name__)

SUBMISSION = "submission.zip"
PREDICTIONS = "predictions"
MODELS = "models"
EARLIER_MODELS = "earlier-models"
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
    """Refuse, before any training, to overwrite a file of the user's."""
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


def write_predictions(save: Path, settings: GlueSettings, selection: Selection) -> list[Path]:
    """Write the best seed's answers to the sets that the settings ask for. Returns the files."""
    trial, record = selection.best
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


def keep_model(save: Path, trials: Trials, selection: Selection, stage: str | None) -> Path:
    """Copy a task's best model into models/, and delete the weights of its other trials.

    `stage` names the pretraining stage that the encoder comes from, if it comes from a run.
    """
    best = selection.best.trial
    weights = trials.weights(best)
    folder = save / MODELS / best.data.task.name
    # The weights of an earlier release have no task.json beside them.
    description = kind_of(best.data.task).describe(cast(int, trials.settings.max_seq_length))
    description |= _read_json(weights / TASK_FILE)
    description |= {"stage": stage, "scores": cards.kept_model_scores(selection)}
    _archive(folder, weights, save / EARLIER_MODELS)
    with ownership.writing_folder(folder, last="config.json") as draft:
        for file in filter(ownership.is_ours, weights.iterdir()):
            shutil.copyfile(file, draft / file.name)
        files.write_json(draft / TASK_FILE, description)
        record_training_rows(draft, best.data, start=draft)  # An earlier release's trial has none.
    cards.write_card(folder, description)
    tried = [seed.trial for seeds in [*selection.grid, selection.chosen] for seed in seeds]
    trials.drop_weights(trial for trial in tried if trial != best)
    return folder


def _archive(model: Path, replacement: Path, archive: Path) -> None:
    """Copy a kept model into `archive`, unless its replacement or a copy has the same weights."""
    if not (model / "config.json").is_file():  # There is none, or its replacement was interrupted.
        return
    if any(upgrade.have_same_weights(model, other) for other in [replacement, *archive.glob("*")]):
        return
    stage = re.sub(r"[^\w.-]+", "-", _read_json(model / TASK_FILE).get("stage") or "")[:80]
    stem = f"{model.name}-{stage}" if stage else model.name
    names = chain([stem] if stage else [], (f"{stem}-{n}" for n in count(2 if stage else 1)))
    copy = next(archive / name for name in names if not os.path.lexists(archive / name))
    with ownership.writing_folder(copy) as draft:
        for file in filter(ownership.was_written, model.iterdir()):
            shutil.copyfile(file, draft / file.name)
    log.info("%s gets a new model. The earlier one is now in %s", model, copy)


def remove_stale_predictions(save: Path, model_hash: str, current: Sequence[Path]) -> None:
    """Delete the predictions that another model made, which could be mistaken for this one's."""
    if _read_json(save / RESULTS).get("model", {}).get("sha256") != model_hash:
        for path in {save / SUBMISSION, *save.glob(f"{PREDICTIONS}/*")}.difference(current):
            ownership.remove(path)


def _read_json(file: Path) -> dict[str, Any]:
    """Read a file that we wrote. Returns an empty dict if there is none."""
    return json.loads(file.read_bytes()) if ownership.is_ours(file) else {}


def write_submission(target: Path, tests: Mapping[str, Answers]) -> list[str]:
    """Write the leaderboard's zip. Returns a note if a set is missing from it."""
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
