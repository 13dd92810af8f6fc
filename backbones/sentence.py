"""Read and edit the files that configure a sentence-transformers model."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path
from typing import Any, Self

import numpy as np
import safetensors.numpy

from backbones.folders import MODULES, read_config_values, sentence_files
from data_utils.support.errors import UserError

GENERAL = "config_sentence_transformers.json"
TRANSFORMER = "sentence_bert_config.json"
# Before version 5, the pooling config had a boolean for each mode, with these names.
EARLIER_MODES = {"pooling_mode_cls_token": "cls", "pooling_mode_mean_tokens": "mean"}
PACKAGE = "sentence_transformers.models"  # Every version of the library knows this name.
PROJECTION = "Projection"  # The suffix of the folder of a dense layer that we fitted.
PROMPT_NAMES = {"query": ("query",), "document": ("document", "passage", "corpus")}
# These models were trained with prompts that their files do not name.
E5 = r"(multilingual-)?e5-(small|base|large)(-v2)?"
E5_PROMPTS = {"query": "query: ", "document": "passage: "}


@dataclass(frozen=True)
class SentenceConfig:
    """An embedder's settings. The defaults are sentence-transformers' for a plain encoder."""

    pooling: str = "mean"  # Several modes are joined by "+".
    # The class and folder of each module after the pooling.
    later: tuple[tuple[str, str], ...] = ()
    # By name, such as "query" or "document".
    prompts: Mapping[str, str] = field(default_factory=dict)
    default_prompt: str = ""  # For a text with no role.
    pools_prompt: bool = True  # Whether the prompt's tokens count in the mean.
    max_length: int | None = None  # In tokens. Longer texts are truncated.
    # The limits of the roles, "query" and "document", that have one of their own.
    role_lengths: Mapping[str, int] = field(default_factory=dict)
    truncate_dim: int | None = None  # Only this many of a vector's dimensions are kept.
    lowercases: bool = False
    similarity: str = "cosine"

    @classmethod
    def from_files(cls, files: Mapping[str, bytes]) -> Self:
        """Parse the files that `embedder_files` returns."""
        if MODULES not in files:
            return cls()
        later = json.loads(files[MODULES])[2:]
        pooling_config = json.loads(files.get(_pooling_file(files), "{}"))
        general = json.loads(files.get(GENERAL, "{}"))
        transformer = json.loads(files.get(TRANSFORMER, "{}"))
        prompts = general.get("prompts") or {}
        lengths = {role: transformer.get(f"{role}_length") for role in PROMPT_NAMES}
        return cls(
            pooling=_pooling_mode(pooling_config),
            later=tuple(
                (_class_of(module), module["path"]) for module in later if "type" in module
            ),
            prompts=prompts,
            default_prompt=prompts.get(general.get("default_prompt_name"), ""),
            pools_prompt=pooling_config.get("include_prompt", True),
            max_length=transformer.get("max_seq_length"),
            role_lengths={role: length for role, length in lengths.items() if length},
            truncate_dim=general.get("truncate_dim"),
            lowercases=transformer.get("do_lower_case", False),
            similarity=general.get("similarity_fn_name") or "cosine",
        )

    @property
    def normalize(self) -> bool:
        """Whether the pooling is followed only by L2 normalisation."""
        return {kind for kind, _ in self.later} == {"Normalize"}

    @property
    def projects(self) -> bool:
        """Whether anything but normalisation, such as a dense layer, follows the pooling."""
        return bool(self.truncate_dim) or any(kind != "Normalize" for kind, _ in self.later)

    def check(self, model: str) -> None:
        """Raise an error if we do not support the embedder's pooling or similarity."""
        if self.pooling not in ("mean", "cls"):
            fault = f"pools by {self.pooling}, and only mean and cls can be run"
        elif self.pooling == "mean" and not self.pools_prompt and any(self.prompts.values()):
            fault = "leaves its prompt out of the mean, which cannot be done"
        elif self.similarity not in ("cosine", "dot"):
            fault = f"compares by {self.similarity} distance, and only cosine and dot can be run"
        else:
            return
        raise UserError(f"{model} {fault} here. Give another model.")

    def prompt(self, role: str | None) -> str:
        """Return the prompt for a "query", a "document" or, given None, any other text."""
        found = (self.prompts.get(name) for name in PROMPT_NAMES.get(role or "", ()))
        return next(filter(None, found), self.default_prompt)


def declared_files(folder: Path) -> dict[str, bytes]:
    """Return the sentence files as they are stored, plus the prompts of an e5 model from the hub.

    A model's digest covers these, so they must not change between releases.
    """
    files = sentence_files(folder)
    is_e5 = re.fullmatch(f"models--intfloat--{E5}", folder.parent.parent.name)
    return _with_e5_prompts(files) if files and is_e5 else files


def embedder_files(folder: Path) -> dict[str, bytes]:
    """Return an embedder's sentence files, or {} for any other model, such as a cross-encoder.

    What the files leave implicit is spelled out, in the form that Text Embeddings Inference and
    every version of sentence-transformers read alike. Checkpoints and exports inherit that form.
    """
    files = declared_files(folder)
    model_type = json.loads(files.get(GENERAL, "{}")).get("model_type", "SentenceTransformer")
    if not files or model_type != "SentenceTransformer":
        return {}
    card = folder / "README.md"
    has_e5_card = card.is_file() and re.search(
        rf"(?m)^- name: {E5}\s*$".encode(), card.read_bytes()
    )
    if has_e5_card or re.search(f"{E5}$", folder.name):
        files = _with_e5_prompts(files)
    config = SentenceConfig.from_files(files)
    if any(config.prompt(role) != config.prompts.get(role, "") for role in PROMPT_NAMES):
        files = _with_prompts(files, {})
    return _with_earlier_keys(files, folder)


def as_embedder(
    files: Mapping[str, bytes],
    width: int,
    max_length: int,
    pooling: str | None = None,
    prompts: Mapping[str, str] = {},
) -> dict[str, bytes]:
    """Return an embedder's files with this pooling and these prompts, creating them if needed."""
    files = dict(files)
    if MODULES not in files:
        files[MODULES] = _json([_module(0, "Transformer", "")])
        files[TRANSFORMER] = _json({"max_seq_length": max_length, "do_lower_case": False})
        files = _with_module(_with_module(files, "Pooling"), "Normalize")
        pooling = pooling or "mean"
    if pooling:
        files[_pooling_file(files)] = _json(_pooling_config(width, pooling))
    return _with_prompts(files, prompts) if prompts else files


def with_projection(files: Mapping[str, bytes], matrix: np.ndarray) -> dict[str, bytes]:
    """Return an embedder's files with a final linear layer, replacing any that we added before."""
    files = _with_module(without_projection(files), "Dense", PROJECTION)
    path = _projection_path(files)
    config = {
        "in_features": matrix.shape[1],
        "out_features": matrix.shape[0],
        "bias": False,
        "activation_function": "torch.nn.modules.linear.Identity",
    }
    files[f"{path}/config.json"] = _json(config)
    files[f"{path}/model.safetensors"] = safetensors.numpy.save({"linear.weight": matrix})
    is_cosine = SentenceConfig.from_files(files).similarity == "cosine"
    return _with_module(files, "Normalize") if is_cosine else files


def without_projection(files: Mapping[str, bytes]) -> dict[str, bytes]:
    """Return the files as they were before `with_projection`."""
    path = _projection_path(files)
    if not path:
        return dict(files)
    modules = list(takewhile(lambda module: module["path"] != path, json.loads(files[MODULES])))
    kept = {name: content for name, content in files.items() if not name.startswith(f"{path}/")}
    return kept | {MODULES: _json(modules)}


def projection_in(files: Mapping[str, bytes]) -> np.ndarray | None:
    """Return the matrix that `with_projection` added, or None."""
    weights = files.get(f"{_projection_path(files)}/model.safetensors")
    return safetensors.numpy.load(weights)["linear.weight"] if weights else None


def _with_prompts(files: Mapping[str, bytes], prompts: Mapping[str, str]) -> dict[str, bytes]:
    """Name both roles' prompts. `encode_document` reads neither "passage" nor the default."""
    own = SentenceConfig.from_files(files)
    both = {role: prompts.get(role, own.prompt(role)) for role in PROMPT_NAMES}
    synonyms = {name: both["document"] for name in PROMPT_NAMES["document"] if name in own.prompts}
    return _updated(files, GENERAL, {"prompts": {**own.prompts, **synonyms, **both}})


def _with_e5_prompts(files: dict[str, bytes]) -> dict[str, bytes]:
    has_prompts = any(SentenceConfig.from_files(files).prompts.values())
    return files if has_prompts else _updated(files, GENERAL, {"prompts": E5_PROMPTS})


def _with_earlier_keys(files: dict[str, bytes], folder: Path) -> dict[str, bytes]:
    """Convert the files that sentence-transformers 6 saves, which other servers cannot read."""
    config = SentenceConfig.from_files(files)
    tokenizer = folder / "tokenizer_config.json"
    if not config.max_length and tokenizer.is_file():
        limit = json.loads(tokenizer.read_bytes()).get("model_max_length")
        if limit and limit <= read_config_values(folder).get("max_position_embeddings", 0):
            files = _updated(files, TRANSFORMER, {"max_seq_length": limit})
    pooling = json.loads(files.get(_pooling_file(files), "{}"))
    if "embedding_dimension" in pooling and config.pooling in EARLIER_MODES.values():
        earlier = _pooling_config(pooling["embedding_dimension"], config.pooling)
        files[_pooling_file(files)] = _json(earlier | {"include_prompt": config.pools_prompt})
    modules = json.loads(files[MODULES])
    for module in modules:
        if module.get("type", "").startswith("sentence_transformers."):
            module["type"] = f"{PACKAGE}.{_class_of(module)}"
    return files | {MODULES: _json(modules)}


def _updated(files: Mapping[str, bytes], name: str, values: dict[str, Any]) -> dict[str, bytes]:
    return {**files, name: _json(json.loads(files.get(name, "{}")) | values)}


def _pooling_file(files: Mapping[str, bytes]) -> str:
    modules = [*json.loads(files[MODULES]), {"path": ""}]
    return f"{modules[1]['path']}/config.json"


def _pooling_config(width: int, pooling: str) -> dict[str, Any]:
    switches = {key: mode == pooling for key, mode in EARLIER_MODES.items()}
    return {"word_embedding_dimension": width, **switches}


def _projection_path(files: Mapping[str, bytes]) -> str | None:
    paths = [module["path"] for module in json.loads(files.get(MODULES, "[]"))]
    return next((path for path in paths if path.endswith(f"_{PROJECTION}")), None)


def _with_module(files: Mapping[str, bytes], kind: str, name: str = "") -> dict[str, bytes]:
    modules = json.loads(files[MODULES])
    added = _module(len(modules), kind, f"{len(modules)}_{name or kind}")
    return {**files, MODULES: _json([*modules, added])}


def _module(number: int, kind: str, path: str) -> dict[str, Any]:
    return {"idx": number, "name": str(number), "path": path, "type": f"{PACKAGE}.{kind}"}


def _class_of(module: Mapping[str, Any]) -> str:
    """Return the class of an entry in modules.json, without its package, which has moved."""
    return str(module.get("type", "")).rpartition(".")[2]


def _json(values: object) -> bytes:
    return json.dumps(values, indent=2).encode()


def _pooling_mode(config: dict[str, Any]) -> str:
    switched_on = [key for key, on in config.items() if key.startswith("pooling_mode_") and on]
    modes = config.get("pooling_mode") or [EARLIER_MODES.get(key, key) for key in switched_on]
    return modes if isinstance(modes, str) else "+".join(modes) or "mean"
