"""What a sentence-transformers model does to the encoder's outputs, as its files say."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from backbones.folders import MODULES

# Before version 5, a pooling's config had a switch for each mode, and these were their names.
EARLIER_MODES = {"pooling_mode_cls_token": "cls", "pooling_mode_mean_tokens": "mean"}


@dataclass(frozen=True)
class SentenceConfig:
    """The defaults are what sentence-transformers does with a plain encoder."""

    pooling: str = "mean"  # several modes are joined by "+"
    normalize: bool = False  # whether the pooled vector is at once scaled to length 1
    projects: bool = False  # whether another module, such as a dense layer, follows the pooling
    prompts: Mapping[str, str] = field(default_factory=dict)  # by name, as "query" or "document"

    @classmethod
    def from_files(cls, files: Mapping[str, bytes]) -> "SentenceConfig":
        """`files` are as `folders.sentence_files` returns them."""
        if MODULES not in files:
            return cls()
        _, pooling, *later = [*json.loads(files[MODULES]), {"path": ""}]
        kinds = {module["type"].rpartition(".")[2] for module in later if "type" in module}
        pooling_config = json.loads(files.get(f"{pooling['path']}/config.json", "{}"))
        general = json.loads(files.get("config_sentence_transformers.json", "{}"))
        return cls(
            pooling=_pooling_mode(pooling_config),
            normalize=kinds == {"Normalize"},
            projects=bool(kinds - {"Normalize"}),
            prompts=general.get("prompts") or {},
        )


def _pooling_mode(config: dict[str, Any]) -> str:
    switched_on = [key for key, on in config.items() if key.startswith("pooling_mode_") and on]
    modes = config.get("pooling_mode") or [EARLIER_MODES.get(key, key) for key in switched_on]
    return modes if isinstance(modes, str) else "+".join(modes) or "mean"
