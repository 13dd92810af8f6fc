"""Read a model's transformers config, or build one for a new model."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from transformers import AutoConfig

from backbones.families import FAMILIES, family_of
from backbones.folders import read_config_values
from data_utils.support.errors import UserError
from data_utils.tokenizing.tokenizer import Tokenizer

USUAL_LENGTH = 512


def read_config(folder: Path) -> Any:
    """Return the config of any model that transformers knows."""
    return _config_of(read_config_values(folder), folder)


def new_config(
    family: str, file: Path | None, sizes: Mapping[str, int], tokenizer: Tokenizer, longest: int
) -> Any:
    """Return the config in `file`, or else the family's, with positions for `longest` tokens.

    `sizes` uses the keys of BERT's config. For a family in `FAMILIES`, the sizes that are not given
    are derived from those that are.
    """
    values = {"model_type": family} | (read_config_values(file) if file else {})
    kind = family_of(_config_of({"model_type": values["model_type"]}, file))
    if values["model_type"] not in FAMILIES:
        return _config_of(
            values | kind.special_ids(tokenizer) | {"vocab_size": tokenizer.size, **sizes}, file
        )
    base = _config_of({"model_type": values["model_type"], **kind.base}, file)
    # A key that a file omits takes transformers' default.
    if not file:
        values |= {key: value for key, value in kind.base.items() if not key.endswith("_size")}
    values.setdefault(kind.key("num_hidden_layers"), base.num_hidden_layers)
    if "num_hidden_layers" in sizes:
        values.pop("layer_types", None)
    values |= kind.special_ids(tokenizer) | {"vocab_size": tokenizer.size}
    values = {kind.key(key): value for key, value in [*values.items(), *sizes.items()]}
    width = values.setdefault(kind.key("hidden_size"), base.hidden_size)
    heads = values.setdefault(kind.key("num_attention_heads"), max(width // 64, 1))
    if width % heads:
        raise UserError(f"hidden_size {width} is not a multiple of num_attention_heads {heads}.")
    inner = kind.key("intermediate_size")
    values.setdefault(inner, width * getattr(base, inner) // base.hidden_size)
    if hasattr(base, "embedding_size"):
        values.setdefault("embedding_size", min(width, kind.base.get("embedding_size", width)))
    config = _config_of(values, file)
    if "max_position_embeddings" not in values:
        rows = max(longest, USUAL_LENGTH) + kind.first_position(config)
        config.max_position_embeddings = max(rows, base.max_position_embeddings)
    return config


def _config_of(values: dict[str, Any], source: Path | None) -> Any:
    values = {"model_type": "bert"} | values  # The original BERT configs have no model_type.
    values.pop("auto_map", None)  # Remote code is never run, nor named in our exports.
    try:
        config = AutoConfig.for_model(**values)
    except Exception as error:  # transformers and its validators raise many types.
        cause = str(error).strip().partition("\n")[0].partition(". Should contain one of")[0]
        raise UserError(f"{source} cannot be loaded as a transformers encoder: {cause}") from None
    config.name_or_path = source or ""
    return config
