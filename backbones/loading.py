"""Makes the transformers model that a run starts from: loaded from a folder, or new."""

import json
import logging
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModel

from backbones.families import FAMILIES, family_of, model_class
from data_utils.support.errors import UserError
from data_utils.tokenizing.tokenizer import Tokenizer
from glue_eval.finetuning.models import quiet_transformers
from pretrain.planning.settings import ModelSettings

log = logging.getLogger("pretrain")

SIZES = {
    "num_layers": "num_hidden_layers",
    "hidden_size": "hidden_size",
    "num_attention_heads": "num_attention_heads",
    "intermediate_size": "intermediate_size",
    "max_position_embeddings": "max_position_embeddings",
}
USUAL_LENGTH = 512


def model_config(folder: Path | None, settings: ModelSettings, tokenizer: Tokenizer, longest: int) -> Any:
    """The config of the model in `folder` or, without one, of a new model; checked against what the run asks of it."""
    config = read_config(folder) if folder else _new_config(settings, tokenizer, longest)
    family = FAMILIES[config.model_type]
    for name, key in (SIZES | {"family": "model_type"}).items():
        if (asked := getattr(settings, name)) and asked != getattr(config, key):
            raise UserError(f"{name} is {asked}, but the model has {getattr(config, key)}. Leave {name} out.")
    if settings.hidden_dropout is not None:
        config.update(dict.fromkeys(family.hidden_dropouts, settings.hidden_dropout))
    if settings.attention_dropout is not None:
        config.update({family.attention_dropout: settings.attention_dropout})
    if longest > (limit := config.max_position_embeddings - family.first_position(config)):
        raise UserError(f"a stage has seq_length {longest}, but the model holds {limit} tokens. Lower that seq_length.")
    if settings.task_embeddings and not family.has_token_types:
        raise UserError(f"task_embeddings are exported in the token-type rows, which {config.model_type} lacks.")
    return config


def read_config(folder: Path) -> Any:
    values = _read_json(folder / "config.json")
    return _config_of(values.pop("model_type", "bert"), values, folder)  # the first BERT configs name no type


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_text(encoding="utf-8-sig")))
    except (OSError, ValueError, TypeError) as error:
        raise UserError(f"{path} should be a transformers model config: {error}") from None


def _config_of(model_type: str, values: dict[str, Any], source: object) -> Any:
    family_of(model_type, source)
    if values.get("is_decoder") or values.get("position_embedding_type", "absolute") != "absolute":
        raise UserError(f"{source} is a decoder or has relative positions, so its rows cannot be packed.")
    values.pop("auto_map", None)  # no remote code, and none named in our exports
    return AutoConfig.for_model(model_type, **values)


def _new_config(settings: ModelSettings, tokenizer: Tokenizer, longest: int) -> Any:
    values = _read_json(Path(settings.bert_config_file)) if settings.bert_config_file else {}
    model_type = values.pop("model_type", settings.family or "bert")
    family, base = family_of(model_type, settings.bert_config_file), AutoConfig.for_model(model_type)
    if settings.num_layers:
        values.pop("layer_types", None)
    values |= {key: getattr(settings, name) for name, key in SIZES.items() if getattr(settings, name)}
    values |= family.special_ids(tokenizer) | {"vocab_size": tokenizer.size}
    width = values.setdefault("hidden_size", base.hidden_size)
    heads = values.setdefault("num_attention_heads", max(width // 64, 1))
    if width % heads:
        raise UserError(f"hidden_size {width} is no multiple of num_attention_heads {heads}.")
    values.setdefault("intermediate_size", width * base.intermediate_size // base.hidden_size)
    config = _config_of(model_type, values, settings.bert_config_file)
    if "max_position_embeddings" not in values:
        rows = max(longest, USUAL_LENGTH) + family.first_position(config)
        config.max_position_embeddings = max(rows, base.max_position_embeddings)
    return config


def make_model(folder: Path | None, config: Any, tokenizer: Tokenizer, seed: int) -> Any:
    torch.manual_seed(seed)
    if folder is None:
        return model_class(config).from_config(config, dtype=torch.float32)
    model = load_model(folder, config)
    if tokenizer.size > config.vocab_size:
        log.info(
            "The tokenizer adds %d tokens to the model's; their embeddings are new", tokenizer.size - config.vocab_size
        )
        with quiet_transformers():
            model.resize_token_embeddings(tokenizer.size)
    return model


def load_model(folder: Path, config: Any) -> Any:
    """Load the weights. A head that is wholly absent starts fresh; any other missing tensor is an error."""
    model, missing = _load(model_class(config), folder, config)
    if getattr(model.base_model, "pooler", True) is None:  # this class leaves it out, but an export should keep it
        trunk, absent = _load(AutoModel, folder, config)
        model.base_model.pooler = None if any("pooler" in name for name in absent) else trunk.pooler
    parts: dict[str, set[str]] = {}
    for name, _ in model.named_parameters():
        parts.setdefault(_part(name, model.base_model_prefix), set()).add(name)
    for part, names in parts.items():
        if names <= missing and part != "encoder":
            log.info("The weights hold no %s, so it is new", part)
        elif lost := sorted(names & missing):
            more = f" and {len(lost) - 1} more" if lost[1:] else ""
            raise UserError(
                f"the weights in {folder} lack {lost[0]}{more}. The file is incomplete or of another model."
            )
    return model


def _part(name: str, prefix: str) -> str:
    if "pooler" in name:
        return "pooler"
    if name.startswith(f"{prefix}."):
        return "encoder"
    return "next-sentence head" if "seq_relationship" in name else "MLM head"


def _load(auto_class: Any, folder: Path, config: Any) -> tuple[Any, set[str]]:
    try:
        with quiet_transformers():
            model, report = auto_class.from_pretrained(
                folder, config=config, dtype=torch.float32, output_loading_info=True, ignore_mismatched_sizes=True
            )
    except Exception as error:  # safetensors, pickle and zip each raise their own
        raise UserError(f"the weights in {folder} cannot be loaded: {str(error).strip().splitlines()[0]}") from None
    for name, stored, expected in report["mismatched_keys"]:
        raise UserError(
            f"{name} in {folder} has the shape {tuple(stored)}, but config.json asks for {tuple(expected)}."
        )
    return model, set(report["missing_keys"])


def save_model(model: Any, tokenizer: Tokenizer, folder: Path) -> None:
    """Write a folder that stock transformers loads."""
    with quiet_transformers():
        model.save_pretrained(folder, save_original_format=False)
    tokenizer.copy_to(folder)
