"""Turns a checkpoint into a folder for stock transformers, optionally blended with the start."""

import json
import os
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from backbones.folders import TASK_FILE
from backbones.model_folder import ModelFolder
from backbones.sentence import projection_in, with_projection
from data_utils.support import ownership
from data_utils.support.errors import UserError, suggest
from data_utils.support.files import json_text, read_versioned
from data_utils.support.options import read_config
from data_utils.tokenizing.tokenizer import Tokenizer, load_tokenizer
from pretrain.storage import checkpoint, upgrade
from pretrain.storage.checkpoint import Checkpoint
from pretrain.storage.origin import starting_model
from pretrain.storage.student import finish_student
from pretrain.tasks import MLM
from pretrain.tasks.distil import Distillation

FORMAT_VERSION = 1
ORIGIN = "pretraining.json"


class Choice(NamedTuple):
    """The weights that were chosen as a run's model."""

    step: int
    blend: float | None  # The checkpoint's share in a blend with the starting model.
    last_step: int  # The run's final step when the choice was made.
    dev: str  # A digest of the dev sets that chose, or "" if the held-out MLM loss did.


def export_checkpoint(
    saved: Checkpoint,
    to: Path,
    task: str | None = None,
    share: float | None = None,
    choice: Choice | None = None,
    fitted: dict[str, Any] | None = None,
) -> Path:
    """Write a checkpoint's model to the folder `to`, without a model card, and return `to`.

    Args:
        task: The task whose embedding is folded into the model. By default it is MLM's.
        share: The checkpoint's share in a blend with the starting model.
        choice: How these weights were chosen, if they are the run's own model.
        fitted: A classifier's calibration, for its task.json.
    """
    if share is not None and not 0 <= share <= 1:
        raise UserError(
            f"blend is {share:g}, but should be from 0 (the starting model) to 1 (the run's)."
        )
    check_destination(to, saved.spec.id)

    import torch
    from safetensors import SafetensorError

    from backbones.loading import export_model

    with torch.random.fork_rng([]):
        model = ModelFolder(saved.encoder).load()
        fold_task_vector(model, saved.tensors(checkpoint.TASKS), task)
        if share is not None:
            blend(load_start(saved), model, share)
    origin = {
        "format_version": FORMAT_VERSION,
        "run": saved.spec.id,
        "step": saved.progress.step,
        "tokens": saved.progress.tokens,
        "task": task,
        "blend": share,
    }
    if choice:
        origin["choice"] = choice._asdict()
    with ownership.writing_folder(to, last=ORIGIN) as draft:
        try:
            export_model(model, Tokenizer(saved.encoder), draft)
            is_student = Distillation.name in saved.spec.tasks or saved.spec.is_classifier
            finish_student(draft, model, saved.tensors(checkpoint.TASKS), is_student=is_student)
        except SafetensorError as error:
            raise UserError(
                f"{to} could not be written: {error}\nMake room, and run the same command again."
            ) from None
        if fitted:
            described = json.loads((draft / TASK_FILE).read_bytes()) | {"fitted": fitted}
            (draft / TASK_FILE).write_bytes(json_text(described).encode())
        (draft / ORIGIN).write_bytes(json_text(origin).encode())
    return to


def check_destination(to: Path, run_id: str) -> None:
    """Refuse a `to` that is not empty, an export of the same run, or an interrupted export."""
    earlier = read_origin(to)
    if earlier and earlier["run"] == run_id:
        upgrade.adopt_export(to, earlier)
        return
    is_empty = to.is_dir() and not any(to.glob("[!.]*"))
    was_interrupted = not earlier and ownership.was_written(to / ORIGIN)
    if os.path.lexists(to) and not is_empty and not was_interrupted:
        raise UserError(
            f"{to} exists and is not an earlier export of this run, so it is not replaced. "
            "Give a new folder."
        )


def read_origin(folder: Path) -> dict[str, Any] | None:
    """Return an export's pretraining.json, which names its run and step, if it has one."""
    path = folder / ORIGIN
    return read_versioned(path, FORMAT_VERSION) if path.is_file() else None


def read_choice(folder: Path) -> Choice | None:
    choice = (read_origin(folder) or {}).get("choice")
    return Choice(**choice) if choice else None


def exported_step(folder: Path) -> int | None:
    """Return the step whose weights an export holds, or None if the export altered them."""
    origin = read_origin(folder)
    if origin and "choice" in origin:  # This blend is the run's own model, which it has scored.
        return origin["step"]
    if not origin or origin.get("blend") not in (None, 1) or origin["task"] not in (None, MLM):
        return None
    return origin["step"]


def is_export_of(folder: Path, saved: Checkpoint) -> bool:
    origin = read_origin(folder) or {}
    return origin.get("run") == saved.spec.id and exported_step(folder) == saved.progress.step


def fold_task_vector(model: Any, task_state: dict[str, Any], task: str | None) -> None:
    """Add a task's vector to every token-type embedding, and thereby to every token."""
    vectors = {
        key.removesuffix(".vector"): value
        for key, value in task_state.items()
        if key.split(".")[1:] == ["vector"]
    }
    if task and task not in vectors:
        advice = suggest(task, vectors) if vectors else " It was trained without task_embeddings."
        raise UserError(f"the checkpoint has no vector for the task '{task}'.{advice}")
    if (task or MLM) in vectors:
        model.base_model.embeddings.token_type_embeddings.weight.data += vectors[task or MLM]


class StartingWeights(NamedTuple):
    parameters: dict[str, Any]  # Without any head that the starting model lacked.
    projection: np.ndarray | None  # An embedder's dense layer.


def blend(start: StartingWeights, model: Any, share: float) -> None:
    """Set the model's weights to `share` x themselves + (1 - `share`) x the starting weights."""
    matrix = projection_in(model.side_files)
    if matrix is not None:
        first = start.projection
        if first is None:
            first = np.eye(len(matrix), dtype=matrix.dtype)
        model.side_files = with_projection(model.side_files, first + share * (matrix - first))
    for name, parameter in model.named_parameters():
        if name in start.parameters:
            initial = start.parameters[name].data
            rows = len(initial)  # Tokens that were added since have no initial value.
            parameter.data[:rows] = initial.lerp(parameter.data[:rows], share)


def load_start(saved: Checkpoint) -> StartingWeights:
    """Load the weights that the checkpoint's run started from, in the run's vocabulary."""
    from backbones.loading import load_weights
    from backbones.vocabulary import fit_vocabulary

    config = saved.path.parents[1] / "config.yaml"
    cache_dir = read_config(config).get("cache_dir") if config.is_file() else None
    folder = starting_model(saved.spec, cache_dir)
    if not folder:
        raise UserError(
            "the run began from random weights, so there is nothing to blend it with. "
            "Leave blend out."
        )
    start = ModelFolder(folder).load()
    _, absent = load_weights(type(start), folder, start.config)
    if folder.name == checkpoint.ENCODER and checkpoint.is_ours(folder.parent):
        fold_task_vector(start, Checkpoint(folder.parent).tensors(checkpoint.TASKS), None)
    if saved.spec.start.new_vocabulary:
        fit_vocabulary(start, load_tokenizer(folder, cache_dir), Tokenizer(saved.encoder))
    parameters = {name: value for name, value in start.named_parameters() if name not in absent}
    return StartingWeights(parameters, projection_in(start.side_files))
