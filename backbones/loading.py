"""The one loader of weights, for the trainer and the harness. It judges the tensors that it finds."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModel, AutoModelForMaskedLM, AutoModelForPreTraining
from transformers.utils import logging as transformers_log

from backbones.configs import read_config
from backbones.families import family_of
from data_utils.support.errors import UserError
from data_utils.tokenizing.tokenizer import Tokenizer

__all__ = ["load_model", "load_weights", "new_model", "quiet_transformers", "read_config", "save_model"]

log = logging.getLogger("pretrain")


def load_weights(auto_class: Any, folder: Path, config: Any, *, other_head: bool = False) -> tuple[Any, list[str]]:
    """Any model as `auto_class`, and the names of the tensors in its heads that are new. Its encoder must be whole.

    With `other_head`, a head's tensor of another shape is new too, and no error.
    """
    try:
        with quiet_transformers():
            model, report = auto_class.from_pretrained(
                folder, config=config, dtype=torch.float32, output_loading_info=True, ignore_mismatched_sizes=True
            )
    except Exception as error:  # safetensors, pickle and zip each raise their own
        cause = str(error).strip().partition("\n")[0]
        raise UserError(f"the weights in {folder} cannot be loaded: {cause}") from None
    for name, stored, expected in sorted(report["mismatched_keys"]):
        if not other_head or _part(model, name) == "encoder":
            raise UserError(
                f"{name} in {folder} has the shape {tuple(stored)}, but config.json asks for another shape, "
                f"{tuple(expected)}. Check that the config belongs to the weights."
            )
    new = sorted([*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])])
    _refuse_missing(folder, [name for name in new if _part(model, name) == "encoder"])
    return model, new


def new_model(config: Any) -> Any:
    """A model with its pretraining heads, drawn from torch's generator."""
    return _pretraining_class(config).from_config(config, dtype=torch.float32)


def load_model(folder: Path, config: Any) -> Any:
    """A model with its pretraining heads. A head that is wholly absent is new; one that is half there is an error."""
    model, new = load_weights(_pretraining_class(config), folder, config)
    if getattr(model.base_model, "pooler", True) is None:  # this class leaves it out, but an export should keep it
        trunk, absent = load_weights(AutoModel, folder, config)
        model.base_model.pooler = None if absent else trunk.pooler
    for part in dict.fromkeys(_part(model, name) for name in new):
        names = {name for name, _ in model.named_parameters() if _part(model, name) == part}
        if names <= set(new):
            log.info("The weights hold no %s, so it is new", part)
        else:
            _refuse_missing(folder, sorted(names.intersection(new)))
    return model


def save_model(model: Any, tokenizer: Tokenizer, folder: Path, state: dict[str, torch.Tensor] | None = None) -> None:
    """Write a folder that stock transformers loads. `state` is an earlier copy of the weights to write instead."""
    with quiet_transformers():
        model.save_pretrained(folder, state_dict=state and dict(state), save_original_format=False)
    tokenizer.copy_to(folder)


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """Without transformers' bars and its report on new weights, which we check ourselves."""
    verbosity, bars = transformers_log.get_verbosity(), transformers_log.is_progress_bar_enabled()
    transformers_log.set_verbosity_error()
    transformers_log.disable_progress_bar()
    try:
        yield
    finally:
        transformers_log.set_verbosity(verbosity)
        if bars:
            transformers_log.enable_progress_bar()


def _pretraining_class(config: Any) -> Any:
    return AutoModelForPreTraining if family_of(config).has_next_sentence_head else AutoModelForMaskedLM


def _part(model: Any, name: str) -> str:
    if "pooler" in name:  # models trained on MLM alone have none, so it counts as a head
        return "pooler"
    if model.base_model is model or name.startswith(f"{model.base_model_prefix}."):
        return "encoder"
    return "next-sentence head" if "seq_relationship" in name else "MLM head"


def _refuse_missing(folder: Path, lost: list[str]) -> None:
    if lost:
        more = f" and {len(lost) - 1} more" if lost[1:] else ""
        raise UserError(
            f"tensors are missing from {folder}: its weights lack {lost[0]}{more}. "
            "The file is incomplete, or belongs to another config.json."
        )
