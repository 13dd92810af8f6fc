"""Load a folder's weights into a model, with clear errors for those that do not fit."""

import logging
import pickle
import re
import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import torch

from backbones.folders import trainer_checkpoint_advice
from backbones.pretrained import from_pretrained
from data_utils.support.errors import UserError

log = logging.getLogger("pretrain")

# The parts of a model. A checkpoint's config lists its untrained heads by these names.
ENCODER = "encoder"
POOLER = "pooler"
MLM_HEAD = "mlm"
DISCRIMINATOR = "discriminator"
NEXT_SENTENCE_HEAD = "next-sentence head"

# The prefixes that DataParallel and torch.compile add to the names in a state dict.
WRAPPER_PREFIXES = r"^(?:module\.|_orig_mod\.)+"
LFS_POINTER = b"version https://git-lfs"


class Loaded(NamedTuple):
    model: Any
    new: list[str]  # The model's tensors that the folder lacks.
    unused: list[str]  # The folder's tensors that the model lacks.


def read_weights(
    auto_class: Any,
    folder: Path,
    config: Any,
    *,
    other_head: bool = False,
    renames: dict[str, str] | None = None,
) -> Loaded:
    """Load a model, and raise if any encoder tensor is missing or has the wrong shape.

    `renames` maps patterns of tensor names to new names. With `other_head`, a head tensor of the
    wrong shape is newly initialised, and raises no error.
    """
    renames = renames or {}
    model, report = _load(auto_class, folder, config, renames)
    if any(re.search(WRAPPER_PREFIXES, name) for name in report["unexpected_keys"]):
        renames = {WRAPPER_PREFIXES: ""} | renames
        model, report = _load(auto_class, folder, config, renames)
    if renames:
        model._weight_conversions = []  # Otherwise saving would restore the old names.
    for name, stored, expected in sorted(report["mismatched_keys"]):
        if not other_head or part_of(model, name) == ENCODER:
            raise UserError(
                f"{name} in {folder} has the shape {tuple(stored)}, but config.json asks for "
                f"another shape, {tuple(expected)}. Check that the config belongs to the weights."
            )
    new = sorted([*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])])
    unused = sorted(report["unexpected_keys"])
    refuse_missing(folder, [name for name in new if part_of(model, name) == ENCODER], unused)
    return Loaded(model, new, unused)


def part_of(model: Any, name: str) -> str:
    """Return the part of the model that the tensor of that name belongs to."""
    if "pooler" in name:  # A model trained on MLM alone has no pooler, so it counts as a head.
        return POOLER
    if model.base_model is model or name.startswith(f"{model.base_model_prefix}."):
        return ENCODER
    if name.startswith("discriminator_predictions."):
        return DISCRIMINATOR
    return NEXT_SENTENCE_HEAD if "seq_relationship" in name else MLM_HEAD


def refuse_missing(folder: Path, missing: list[str], unused: list[str]) -> None:
    if not missing:
        return
    inner_name = missing[0].partition(".")[2]
    alike = [name for name in unused if name.endswith(inner_name)]
    advice = (
        f"They hold {alike[0]} instead. Save the transformers model itself, with save_pretrained."
        if alike
        else "The file is incomplete, or belongs to another config.json."
    )
    raise UserError(
        f"tensors are missing from {folder}: its weights lack {_some(missing, 1)}. {advice}"
    )


def warn_of_unused(folder: Path, unused: Iterable[str]) -> None:
    """Warn of tensors that were not loaded, listed by layer or head."""
    old_buffers = ("position_ids", "token_type_ids")
    names = sorted(name for name in unused if not name.endswith(old_buffers))
    parts = [re.sub(r"(?<=\.\d)(\d*)\..*|\.(weight|bias)$", r"\1", name) for name in names]
    if parts:
        message = "%d tensors in %s have no place in the model, and are left out: %s"
        log.warning(message, len(names), folder, _some(list(dict.fromkeys(parts)), 6))


def _load(auto_class: Any, folder: Path, config: Any, renames: dict[str, str]) -> Any:
    """Return the model and transformers' loading report."""
    options: dict[str, Any] = {"output_loading_info": True, "ignore_mismatched_sizes": True}
    options["key_mapping"] = renames or None
    try:
        state = _wrapped_state(folder)
        if state:
            # An auto class cannot load a state dict without a folder.
            model_class = getattr(auto_class, "_model_mapping", {}).get(type(config), auto_class)
            options |= {"state_dict": state}
            return from_pretrained(model_class, None, config, **options)
        return from_pretrained(auto_class, folder, config, **options)
    except UserError:
        raise
    except Exception as error:  # safetensors, pickle and zip raise different types.
        cause = _why_unreadable(folder, error)
        raise UserError(f"the weights in {folder} cannot be loaded: {cause}") from None


def _wrapped_state(folder: Path) -> dict[str, torch.Tensor] | None:
    """Return the state dict if a training script nested it, as in {"model": weights}."""
    file = folder / "pytorch_model.bin"
    if not file.is_file() or any(folder.glob("model*.safetensors")):
        return None
    saved = torch.load(file, "cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
    keys = [key for key, value in saved.items() if isinstance(value, dict) and value]
    states = [key for key in keys if all(map(torch.is_tensor, saved[key].values()))]
    if len(states) > 1:
        raise UserError(
            f"{file} holds several sets of weights: {', '.join(states)}. "
            "Save the one to start from with save_pretrained."
        )
    return saved[states[0]] if states else None


def _why_unreadable(folder: Path, error: Exception) -> str:
    if isinstance(error, OSError) and (advice := trainer_checkpoint_advice(folder)):
        return advice
    for file in filter(Path.is_file, [*folder.glob("*.safetensors"), *folder.glob("*.bin")]):
        if file.stat().st_size < 1024 and file.read_bytes().startswith(LFS_POINTER):
            return f"{file.name} is only a Git LFS pointer to them. Run `git lfs pull` there."
    # This error's own message would advise running the file's code.
    if isinstance(error, pickle.UnpicklingError):
        return (
            "the file is damaged, or holds more than tensors. "
            "Save the model again with save_pretrained."
        )
    return str(error).strip().partition("\n")[0]


def _some(names: list[str], most: int) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if names[most:] else "")
