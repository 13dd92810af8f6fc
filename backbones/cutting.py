"""Remove layers from a model, and cache the result as an ordinary model folder."""

import re
from collections import defaultdict
from pathlib import Path
from typing import Any

from backbones.folders import TASK_FILE, TRAINING_ROWS, files_in, write_files
from backbones.model_folder import ModelFolder
from backbones.sentence import embedder_files
from data_utils.support import hub
from data_utils.support.errors import UserError
from data_utils.support.files import build_once, cache_root, digest

NUMBERED = re.compile(r"(.*?\.)(\d+)(\..*)")  # As in encoder.layer.3.output.dense.weight.
FILES_TO_COPY = (*hub.SMALL_FILES, "spm.model", TASK_FILE, TRAINING_ROWS)
NOT_BY_LAYER = ("side_files", "untrained_heads", "pos_att_type")


def cut_model(folder: Path, count: int | None, cache_dir: str | None) -> Path:
    """Return a cached copy of a model with only `count` layers, and all its other files.

    The first and the last layer are kept, with others evenly spaced between them. If no layer would
    be removed, `folder` itself is returned.
    """
    if not count:
        return folder

    model = ModelFolder(folder)
    config = model.read_config()
    depth = config.num_hidden_layers
    if count > depth:
        raise UserError(f"keep_layers is {count}, but the model has {depth} layers. Lower it.")
    # A classifier's last layer may only average the tokens. It is kept, and does not count.
    mean_layer = [depth - 1] if getattr(config, "has_mean_layer", False) else []
    last = depth - len(mean_layer) - 1
    if count > last:
        return folder
    # A model that loses its last layer takes far longer to recover.
    kept = [number * last // max(count - 1, 1) for number in range(count)] + mean_layer
    names = {*FILES_TO_COPY, *getattr(config, "side_files", ())}
    beside = files_in(folder, folder, names) | embedder_files(folder)

    def write(draft: Path) -> None:
        from safetensors.torch import save_file

        write_files(draft, beside)
        tensors = _without_other_layers(_read_tensors(model), depth, kept)
        save_file(tensors, draft / "model.safetensors", metadata={"format": "pt"})
        for key, value in config.to_dict().items():
            # Such a list has an entry per layer, for example its type of attention.
            if isinstance(value, list) and len(value) == depth and key not in NOT_BY_LAYER:
                setattr(config, key, [value[layer] for layer in kept])
        config.num_hidden_layers = len(kept)
        config.to_json_file(draft / "config.json")

    key = digest([kept, model.digest, [content.hex() for content in beside.values()]])
    target = cache_root(cache_dir) / "cut-models" / key
    build_once(target, write)
    return target


def _read_tensors(model: ModelFolder) -> dict[str, Any]:
    from transformers.modeling_utils import load_state_dict

    files = [file for file in model.weight_files if file.suffix != ".json"]
    if not files:
        raise UserError(f"{model.path} holds no weights. Save them there with save_pretrained.")
    tensors: dict[str, Any] = {}
    for file in files:
        try:
            tensors |= load_state_dict(str(file), weights_only=True)
        except Exception as error:  # safetensors, pickle and zip raise different types.
            raise UserError(
                f"the weights in {file} cannot be loaded ({type(error).__name__}). "
                "Fetch or save the model again."
            ) from None
    return tensors


def _without_other_layers(tensors: dict[str, Any], depth: int, kept: list[int]) -> dict[str, Any]:
    """Drop the other layers and renumber the rest. ALBERT's one shared layer is kept."""
    numbers = defaultdict(set)
    for numbered in filter(None, map(NUMBERED.fullmatch, tensors)):
        numbers[numbered[1]].add(int(numbered[2]))
    remaining = {}
    for name, tensor in tensors.items():
        match = NUMBERED.fullmatch(name)
        if match and numbers[match[1]] == set(range(depth)):
            if int(match[2]) not in kept:
                continue
            name = f"{match[1]}{kept.index(int(match[2]))}{match[3]}"
        # Tied tensors share their memory, which safetensors refuses.
        remaining[name] = tensor.contiguous().clone()
    return remaining
