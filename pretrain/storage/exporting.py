"""Turns a checkpoint into a folder for stock transformers, with a model card."""

import shutil
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from data_utils.support import options
from data_utils.support.errors import UserError, suggest
from data_utils.support.files import read_versioned, write_json, written_aside
from data_utils.tokenizing.tokenizer import Tokenizer, load_tokenizer
from pretrain.storage import checkpoint
from pretrain.storage.checkpoint import Checkpoint
from pretrain.storage.origin import starting_model
from pretrain.tasks import MLM

FORMAT_VERSION = 1
ORIGIN, CARD, CARD_BESIDE_YOURS = "pretraining.json", "README.md", "TRAINING.md"


def export_checkpoint(
    saved: Checkpoint,
    to: Path,
    card: Callable[[Checkpoint, Any], str],
    task: str | None = None,
    blend: float | None = None,
) -> Path:
    """`card` gets the checkpoint and the model, and returns the text of the model card."""
    if blend is not None and not 0 <= blend <= 1:
        raise UserError(
            f"blend is {blend:g}, but should be from 0 (the starting model) to 1 (the run's)."
        )
    earlier = read_origin(to)
    if (
        to.exists()
        and (not to.is_dir() or any(to.iterdir()))
        and (not earlier or earlier["run"] != saved.run["id"])
    ):
        raise UserError(
            f"{to} exists and is no earlier export of this run, so it is not replaced. Give a new folder."
        )

    import torch
    from safetensors import SafetensorError
    from safetensors.torch import load_file

    from backbones.loading import export_model, load_model, read_config

    folder = saved.path / checkpoint.ENCODER
    with torch.random.fork_rng([]):
        model = load_model(folder, read_config(folder))
    fold_task_vector(model, load_file(saved.path / checkpoint.TASKS), task)
    if blend is not None:
        with torch.random.fork_rng([]):
            _blend(model, saved, blend)
    with written_aside(to.resolve()) as draft:
        try:
            export_model(model, Tokenizer(folder), draft)
        except SafetensorError as error:
            raise UserError(
                f"{to} could not be written: {error}\nMake room, and run the same command again."
            ) from None
        text = card(saved, model).encode()
        edited = (
            earlier
            and (to / CARD).is_file()
            and zlib.crc32((to / CARD).read_bytes()) != earlier["card_crc"]
        )
        (draft / (CARD_BESIDE_YOURS if edited else CARD)).write_bytes(text)
        origin = {
            "run": saved.run["id"],
            "step": saved.progress.step,
            "tokens": saved.progress.tokens,
            "task": task,
        }
        origin |= {"blend": blend, "card_crc": zlib.crc32(text)}
        write_json(draft / ORIGIN, {"format_version": FORMAT_VERSION, **origin})
        for own in (
            to.iterdir() if to.exists() else ()
        ):  # what the user has put beside an earlier export stays
            if not (draft / own.name).exists():
                (shutil.copytree if own.is_dir() else shutil.copyfile)(own, draft / own.name)
    return to


def _blend(model: Any, saved: Checkpoint, share: float) -> None:
    """WiSE-FT. A head that the starting model lacked stays the run's."""
    from safetensors.torch import load_file

    from backbones.loading import load_model, load_weights, read_config
    from backbones.vocabulary import fit_vocabulary

    settings = saved.path.parents[1] / "config.yaml"
    cache_dir = options.read_config(settings).get("cache_dir") if settings.is_file() else None
    if not (folder := starting_model(saved.run, cache_dir)):
        raise UserError(
            "the run began from random weights, so there is nothing to blend it with. Leave blend out."
        )
    start = load_model(folder, read_config(folder))
    if folder.name == checkpoint.ENCODER and (tasks := folder.with_name(checkpoint.TASKS)).exists():
        fold_task_vector(start, load_file(tasks), None)
    if saved.run.get("new_vocabulary"):
        fit_vocabulary(
            start, load_tokenizer(folder, cache_dir), Tokenizer(saved.path / checkpoint.ENCODER)
        )
    theirs, absent = (
        dict(start.named_parameters()),
        load_weights(type(start), folder, read_config(folder))[1],
    )
    for name, ours in model.named_parameters():
        if name in theirs and name not in absent:
            rows = len(theirs[name])  # those of tokens that were added since have no earlier value
            ours.data[:rows] = theirs[name].data.lerp(ours.data[:rows], share)


def read_origin(folder: Path) -> dict[str, Any] | None:
    """The run and step that an export came from."""
    return read_versioned(folder / ORIGIN, FORMAT_VERSION) if (folder / ORIGIN).is_file() else None


def is_export_of(folder: Path, saved: Checkpoint) -> bool:
    origin = read_origin(folder)
    return origin is not None and (origin["run"], origin["step"]) == (
        saved.run["id"],
        saved.progress.step,
    )


def fold_task_vector(model: Any, task_state: dict[str, Any], task: str | None) -> None:
    """Every token gets one token-type row, so adding the vector to each row adds it to each token."""
    vectors = {
        key.removesuffix(".vector"): value
        for key, value in task_state.items()
        if key.split(".")[1:] == ["vector"]
    }
    if task and task not in vectors:
        advice = suggest(task, vectors) if vectors else " It was trained without task_embeddings."
        raise UserError(f"the checkpoint has no vector for the task '{task}'.{advice}")
    if (vector := vectors.get(task or MLM)) is not None:
        model.base_model.embeddings.token_type_embeddings.weight.data += vector
