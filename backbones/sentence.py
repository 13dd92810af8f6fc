"""What a sentence-transformers model does to the encoder's outputs, as its files say."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from backbones.folders import MODULES, sentence_files

GENERAL = "config_sentence_transformers.json"
TRANSFORMER = "sentence_bert_config.json"
# Before version 5, a pooling's config had a switch for each mode, and these were their names.
EARLIER_MODES = {"pooling_mode_cls_token": "cls", "pooling_mode_mean_tokens": "mean"}
PROMPT_NAMES = {"query": ("query",), "document": ("document", "passage", "corpus")}
# These models were trained with prompts that their files do not name. The keys are patterns of
# their folders in the hub's cache.
UNDECLARED_PROMPTS = {
    r"models--intfloat--(multilingual-)?e5-(small|base|large)(-v2)?": {
        "query": "query: ",
        "document": "passage: ",
    },
}


@dataclass(frozen=True)
class SentenceConfig:
    """The defaults are what sentence-transformers does with a plain encoder."""

    pooling: str = "mean"  # several modes are joined by "+"
    later: tuple[tuple[str, str], ...] = ()  # the class and the folder of each module that follows
    prompts: Mapping[str, str] = field(default_factory=dict)  # by name, as "query" or "document"
    default_prompt: str = ""  # for a text that is neither
    pools_prompt: bool = True  # whether a prompt's tokens count in the mean
    max_length: int | None = None  # in tokens; the rest of a text is cut off
    lowercases: bool = False
    similarity: str = "cosine"

    @classmethod
    def from_files(cls, files: Mapping[str, bytes]) -> Self:
        """`files` are as `embedder_files` returns them."""
        if MODULES not in files:
            return cls()
        _, pooling, *later = [*json.loads(files[MODULES]), {"path": ""}]
        pooling_config = json.loads(files.get(f"{pooling['path']}/config.json", "{}"))
        general = json.loads(files.get(GENERAL, "{}"))
        transformer = json.loads(files.get(TRANSFORMER, "{}"))
        prompts = general.get("prompts") or {}
        return cls(
            pooling=_pooling_mode(pooling_config),
            later=tuple((class_of(module), module["path"]) for module in later if "type" in module),
            prompts=prompts,
            default_prompt=prompts.get(general.get("default_prompt_name"), ""),
            pools_prompt=pooling_config.get("include_prompt", True),
            max_length=transformer.get("max_seq_length"),
            lowercases=transformer.get("do_lower_case", False),
            similarity=general.get("similarity_fn_name") or "cosine",
        )

    @property
    def normalize(self) -> bool:
        """Whether the pooled vector is at once scaled to length 1."""
        return {kind for kind, _ in self.later} == {"Normalize"}

    @property
    def projects(self) -> bool:
        """Whether another module, such as a dense layer, follows the pooling."""
        return any(kind != "Normalize" for kind, _ in self.later)

    def prompt(self, role: str | None) -> str:
        """Returns what goes before a "query", a "document" or, for None, any other text."""
        found = (self.prompts.get(name) for name in PROMPT_NAMES.get(role or "", ()))
        return next(filter(None, found), self.default_prompt)


def embedder_files(folder: Path) -> dict[str, bytes]:
    """Returns the model's sentence files, with any prompts that it is known to need."""
    files = sentence_files(folder)
    general = json.loads(files.get(GENERAL, "{}"))
    if files and not any((general.get("prompts") or {}).values()):
        for pattern, prompts in UNDECLARED_PROMPTS.items():
            if re.fullmatch(pattern, folder.parent.parent.name):
                files[GENERAL] = _json(general | {"prompts": prompts})
    return files


def class_of(module: Mapping[str, Any]) -> str:
    """Returns the class of an entry in modules.json, without its package, which has moved."""
    return str(module.get("type", "")).rpartition(".")[2]


def _json(values: object) -> bytes:
    return json.dumps(values, indent=2).encode()


def _pooling_mode(config: dict[str, Any]) -> str:
    switched_on = [key for key, on in config.items() if key.startswith("pooling_mode_") and on]
    modes = config.get("pooling_mode") or [EARLIER_MODES.get(key, key) for key in switched_on]
    return modes if isinstance(modes, str) else "+".join(modes) or "mean"
