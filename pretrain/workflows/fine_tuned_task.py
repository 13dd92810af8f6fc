"""A run with `--labels` on any task but single texts with one class each."""

from pathlib import Path
from typing import Any

from backbones.folders import files_in, write_files
from backbones.kinds import kind_of
from data_utils.labelled.splits import TaskData
from data_utils.support import ownership
from data_utils.support.errors import UserError
from data_utils.support.ranks import rank
from glue_eval import harness
from glue_eval.config import GlueSettings
from glue_eval.reading.data import load_data
from glue_eval.reading.training_rows import leave_out_training_rows
from glue_eval.scoring.outputs import MODELS
from pretrain.planning.settings import AUTO, Settings
from pretrain.storage.run_folder import RunFolder
from pretrain.verdict.classifier import Measurement, task_verdict
from pretrain.workflows.classifier_inputs import harness_settings


def fine_tune(settings: Settings, folder: RunFolder) -> Path:
    """Fine-tune with the harness, and ship the model that it keeps."""
    from pretrain.serving.comparison import answers_of
    from pretrain.serving.predictor import predictor_for

    for name in ("train_data", "time_limit", "freeze_layers", "keep_layers"):
        if getattr(settings, name):
            raise UserError(
                f"{name} applies only if each row has one text and one class. This task is "
                f"fine-tuned on its labels alone, so leave {name} out."
            )
    if folder.has_started:
        raise UserError(f"{folder.path} holds another run. Give a new save folder.")
    ownership.require_ours(folder.model / "config.json", folder.verdict)
    save = folder.path / "fine-tuning"
    own = {"lr": settings.lr, "batch_size": settings.batch_size}
    values: dict[str, Any] = {name: [value] for name, value in own.items() if value != AUTO}
    values |= {"seeds": [settings.seed], "precision": settings.precision}
    values |= {"max_seq_length": settings.seq_length}
    if settings.glue:
        values |= settings.glue.model_dump(
            include=set(GlueSettings.model_fields), exclude_unset=True
        )
    values |= {"model": settings.init, "save": str(save), "keep_models": True}
    glue = harness_settings(settings, **values)
    harness.evaluate(glue)
    if rank():
        return folder.model

    [data] = load_data(glue).values()
    kept = save / MODELS / data.task.name
    with ownership.writing_folder(folder.model, last="config.json") as draft:
        files = files_in(kept, kept)
        write_files(draft, {name: files[name] for name in files if name != ownership.RECORD})
    leave_out_training_rows(data, kept)
    split = (data.scored_test or data.dev[data.task.name]).scored
    answers = answers_of(predictor_for(kept, settings.device), data, split)
    methods = kind_of(data.task).references(data)
    references = {name: method(split, answers) for name, method in methods.items()}
    rows = "test rows" if data.scored_test else "dev rows, which also chose its settings"
    found = Measurement.of(data, split, answers, references)
    verdict = task_verdict(found, 0, "model", rows, [_trained_on(data), *data.notes])
    ownership.write_json(folder.verdict, verdict.model_dump(mode="json"))
    return folder.model


def _trained_on(data: TaskData) -> str:
    return (
        f"It was fine-tuned on {data.train_rows:,} labelled rows. For this kind of task, the dev "
        "rows and unlabelled text do not train the model."
    )
