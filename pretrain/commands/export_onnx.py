"""`export --format onnx`: a model for onnxruntime, with what that costs and saves."""

import logging
import tempfile
from itertools import islice
from pathlib import Path

from data_utils.readers.builtin import python_docs
from data_utils.support import ownership
from data_utils.support.errors import UserError
from glue_eval.config import load_settings
from glue_eval.reading.data import load_data
from glue_eval.scoring import cards
from glue_eval.scoring.outputs import MODELS
from glue_eval.serving import comparison, onnx_export
from glue_eval.serving.finding import ONNX_FILE, find_served
from glue_eval.serving.predictor import predictor_for
from glue_eval.splits import TaskData
from pretrain.commands import arguments
from pretrain.commands.finetune import glue_block, glue_settings
from pretrain.storage.run_folder import RunFolder

log = logging.getLogger(__name__)


def export_onnx(model: str | Path, to: Path, *, int8: bool, score_on: str | Path | None) -> str:
    """Write the export, and return the table that compares it with the model in torch."""
    folder = find_served(model)
    onnx_export.check_exportable(folder, to)
    data = _given_task(folder, score_on) if score_on else _task_of_its_run(folder)
    source = predictor_for(folder, "cpu")
    if data:
        comparison.answering_kind(source, data)
    texts = [text for _, text in islice(python_docs(), comparison.SAMPLE_ROWS)]
    card_name = cards.free_name(to)

    with (
        tempfile.TemporaryDirectory() as scratch,
        ownership.writing_folder(to, last=ONNX_FILE) as draft,
    ):
        fp32 = Path(scratch) if int8 else draft
        export = onnx_export.write_onnx(source, fp32, texts)
        forms = {"torch": source, "ONNX": export}
        if int8:
            export = forms["ONNX in int8"] = onnx_export.write_int8(source, fp32, draft, texts)
        log.info("Scoring and timing each form")
        table = comparison.format_comparison(comparison.compare(forms, data, texts))
        (draft / card_name).write_bytes(onnx_export.onnx_card(export, table).encode())
    if not data:
        table += "\nThose texts are built in. To score on your own labelled rows, give --score-on."
    return table


def _given_task(folder: Path, task: str | Path) -> TaskData:
    """A task in one file is split as it was for the model, where that split is still there."""
    save = folder.parent.parent if folder.parent.name == MODELS else None
    [data] = load_data(load_settings(tasks=[], extra_tasks=[task], save=save)).values()
    return data


def _task_of_its_run(folder: Path) -> TaskData | None:
    """The task that the model's run scored it on, if it lies in a run and the files are there."""
    is_kept = folder.parent.name == MODELS
    run = RunFolder(folder.absolute().parents[2] if is_kept else folder.parent)
    if not run.has_begun or not run.config.is_file():
        return None
    try:
        settings = arguments.load_settings(run.config)
        block = glue_block(settings)
        if not block:
            return None
        _, glue = glue_settings(block, settings)
        tasks = load_data(glue.model_copy(update={"save": str(run.glue)}))
        if is_kept:
            return tasks.get(folder.name)
        data = next(iter(tasks.values()))
        comparison.answering_kind(predictor_for(folder, "cpu"), data)
    except UserError as error:
        log.info("The run's task cannot be scored: %s", error)
        return None
    return data
