"""Finds a model and the task to score it on, and exports it to ONNX."""

import logging
from pathlib import Path

from backbones.model_folder import ModelFolder
from data_utils.labelled.splits import TaskData
from data_utils.support import markdown
from data_utils.support.errors import UserError
from data_utils.support.options import read_config, validate
from glue_eval.config import load_settings
from glue_eval.reading.data import load_data
from glue_eval.reading.training_rows import leave_out_training_rows
from glue_eval.scoring.outputs import MODELS
from pretrain.planning.settings import Settings
from pretrain.serving import comparison, onnx_export
from pretrain.serving.finding import reuse_training_split
from pretrain.serving.predictor import Predictor, predictor_for
from pretrain.storage.classifier_rows import read_rows
from pretrain.storage.run_folder import RunFolder
from pretrain.verdict.classifier_record import ClassifierRecord
from pretrain.workflows.finetune import SHARED_SETTINGS, harness_settings

log = logging.getLogger(__name__)

TASK_SETTINGS = {"score_on", "teacher", "glue", *SHARED_SETTINGS}


def export_onnx(model: str | Path, to: Path, *, int8: bool, score_on: str | Path | None) -> str:
    """Write the export, and return the table that compares it with the model in torch."""
    folder = ModelFolder.open(model, for_prediction=True).path
    onnx_export.check_exportable(folder, to)
    source = predictor_for(folder, "cpu")
    data = _given_task(source, score_on) if score_on else _task_of_its_run(source)
    texts = _texts_of_its_run(folder)
    found = onnx_export.export_onnx(source, to, data, texts, int8=int8)
    table = markdown.to_text(found.to_markdown())
    if not data:
        origin = "the run's" if texts else "built in"
        table += f"\nThose texts are {origin}. To score on your own labelled rows, give --score-on."
    return table


def _texts_of_its_run(model: Path) -> list[str]:
    """Return the texts of a classifier's run, if the model is in one."""
    run = model.absolute().parent
    record = ClassifierRecord.current(run)
    return [row.text for row in read_rows(run, record.name)] if record else []


def _given_task(source: Predictor, task: str | Path) -> TaskData:
    """Read a task without splitting it, and leave out the rows that the model has seen."""
    settings = load_settings(tasks=[], extra_tasks=[task], max_epochs=0)
    [data] = load_data(reuse_training_split(source.folder, settings)).values()
    comparison.answering_kind(source, data)
    leave_out_training_rows(data, source.folder)
    return data


def _task_of_its_run(source: Predictor) -> TaskData | None:
    """Return the task that the model's run scored it on, if it has a run and the files exist."""
    folder = source.folder.absolute()
    is_kept = folder.parent.name == MODELS
    run = RunFolder(folder.parent.parent.parent if is_kept else folder.parent)
    if not run.has_started or not run.config.is_file():
        return None
    try:
        # The other settings are left unread, since `task_modules` would import the run's code.
        stored = read_config(run.config)
        settings = validate(Settings, {key: stored[key] for key in stored.keys() & TASK_SETTINGS})
        glue = harness_settings(settings)
        if not glue or (is_kept and folder.name not in [*glue.tasks, *glue.extra_tasks]):
            return None
        tasks = load_data(glue.model_copy(update={"save": str(run.glue)}))
        data = tasks.get(folder.name) or next(iter(tasks.values()))
        comparison.answering_kind(source, data)
        if not glue.score_seen_rows:
            leave_out_training_rows(data, source.folder)
    except UserError as error:
        log.info("The run's task cannot be scored: %s", error)
        return None
    return data
