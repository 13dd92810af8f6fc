"""A model with fewer layers than it was trained with, as a folder like any other."""

import hashlib
import json
import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from backbones.sentence import embedder_files
from data_utils.support import hub
from data_utils.support.errors import UserError
from data_utils.support.files import build_once, cache_root

NUMBERED = re.compile(r"(.*?\.)(\d+)(\..*)")  # as in encoder.layer.3.output.dense.weight
NOT_BY_LAYER = ("side_files", "untrained_heads", "pos_att_type")


def kept_layers(depth: int, count: int) -> list[int]:
    """Returns the numbers of the layers that stay: the first, the last, and others evenly spaced.

    The last layer shapes the outputs. Without it they take far longer to repair.
    """
    return [number * (depth - 1) // max(count - 1, 1) for number in range(count)]


def cut_model(folder: Path, count: int | None, cache_dir: str | None) -> Path:
    """Returns a folder in the cache with `count` of the model's layers, and all else that it has.

    Where no layer would go, it is the model's own folder.
    """
    if not count:
        return folder

    from backbones.configs import read_config

    config = read_config(folder)
    depth = config.num_hidden_layers
    if count > depth:
        raise UserError(f"keep_layers is {count}, but the model has {depth} layers. Lower it.")
    if count == depth:
        return folder
    kept = kept_layers(depth, count)
    beside = _files_beside(folder, config)

    def write(draft: Path) -> None:
        from safetensors.torch import save_file

        for name, content in beside.items():
            (draft / name).parent.mkdir(parents=True, exist_ok=True)
            (draft / name).write_bytes(content)
        tensors = _without_other_layers(_read_tensors(_weight_files(folder)), depth, kept)
        save_file(tensors, draft / "model.safetensors", metadata={"format": "pt"})
        for key, value in config.to_dict().items():
            # Such a list says something of each layer, as which of them attend only nearby.
            if isinstance(value, list) and len(value) == depth and key not in NOT_BY_LAYER:
                setattr(config, key, [value[layer] for layer in kept])
        config.num_hidden_layers = count
        config.to_json_file(draft / "config.json")

    digest = hashlib.sha256(json.dumps([kept, weights_hash(folder)]).encode())
    for content in beside.values():
        digest.update(content)
    target = cache_root(cache_dir) / "cut-models" / digest.hexdigest()[:32]
    build_once(target, write)
    return target


def weights_hash(folder: Path) -> str:
    """Returns a hash of a model's weights, which is the same wherever they lie."""
    digest = hashlib.sha256()
    for file in _weight_files(folder):
        with file.open("rb") as stream:
            digest.update(hashlib.file_digest(stream, "sha256").digest())
    return digest.hexdigest()


def _weight_files(folder: Path) -> list[Path]:
    for patterns in hub.WEIGHT_FILES:
        files = [file for pattern in patterns for file in sorted(folder.glob(pattern))]
        if files:
            return [file for file in files if file.suffix != ".json"]
    raise UserError(f"{folder} holds no weights. Save the model there with save_pretrained.")


def _files_beside(folder: Path, config: Any) -> dict[str, bytes]:
    """The tokenizer, a task's description, an embedder's modules and a checkpoint's side files."""
    names = {*hub.SMALL_FILES, "spm.model", "task.json", *getattr(config, "side_files", ())}
    found = [file for file in folder.rglob("*") if file.is_file()]
    by_name = {file.relative_to(folder).as_posix(): file for file in sorted(found)}
    own = {name: file.read_bytes() for name, file in by_name.items() if name in names}
    return own | embedder_files(folder)


def _read_tensors(files: Iterable[Path]) -> dict[str, Any]:
    from transformers.modeling_utils import load_state_dict

    tensors: dict[str, Any] = {}
    for file in files:
        try:
            tensors |= load_state_dict(str(file), weights_only=True)
        except Exception as error:  # safetensors, pickle and zip each raise their own.
            raise UserError(
                f"the weights in {file} cannot be loaded ({type(error).__name__}). "
                "Fetch or save the model again."
            ) from None
    return tensors


def _without_other_layers(tensors: dict[str, Any], depth: int, kept: list[int]) -> dict[str, Any]:
    """The kept layers are numbered anew. A model that shares one layer, as ALBERT, loses none."""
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
