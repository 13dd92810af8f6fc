"""The one loader of weights, for the trainer and the harness, and the writer of a model's folder.

What must outlast a checkpoint rides on the model: its config lists the heads that were never trained, and
`sentence_files` holds what makes it a sentence encoder.
"""

import json
import logging
import pickle
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModel, AutoModelForMaskedLM, AutoModelForPreTraining

from backbones.configs import read_config
from backbones.families import family_of
from backbones.folders import sentence_files
from backbones.pretrained import from_config, from_pretrained, quiet_transformers, save_pretrained
from data_utils.support.errors import UserError
from data_utils.tokenizing.tokenizer import Tokenizer

__all__ = [
    "export_model",
    "load_model",
    "load_weights",
    "new_model",
    "quiet_transformers",
    "read_config",
    "save_model",
]

log = logging.getLogger("pretrain")

MLM_HEAD, DISCRIMINATOR = "mlm", "discriminator"  # as a checkpoint's config lists them
TITLES = {
    MLM_HEAD: "MLM head",
    DISCRIMINATOR: "discriminator head",
    "next_sentence": "next-sentence head",
}
WRAPPERS = r"^(?:module\.|_orig_mod\.)+"  # what DataParallel and torch.compile add to the names of a saved state
# DeBERTa's MLM head has two sets of names, and transformers has a decoder only under the older, "legacy" ones.
DEBERTA_HEAD = {
    r"^lm_predictions\.lm_head\.(dense|LayerNorm)": r"cls.predictions.transform.\1",
    r"^lm_predictions\.lm_head\.bias": "cls.predictions.bias",
}
LFS_POINTER = b"version https://git-lfs"


@dataclass
class _Loaded:
    model: Any
    new: list[str]  # tensors of the model that the folder lacks
    unused: list[str]  # and the other way round


def load_weights(
    auto_class: Any, folder: Path, config: Any, *, other_head: bool = False
) -> tuple[Any, list[str]]:
    """Any model as `auto_class`, and the names of the tensors in its heads that are new. Its encoder must be whole.

    With `other_head`, a head's tensor of another shape is new too, and no error.
    """
    loaded = _load(auto_class, folder, config, other_head)
    own = tuple(f"{name}." for name, _ in loaded.model.base_model.named_children())
    inner = (
        name
        for name in loaded.unused
        if name.removeprefix(f"{loaded.model.base_model_prefix}.").startswith(own)
    )
    _name_unused(folder, [name for name in inner if "pooler" not in name])
    return loaded.model, loaded.new


def new_model(config: Any) -> Any:
    """A model with its pretraining heads, drawn from torch's generator."""
    model = from_config(_pretraining_class(config), _for_pretraining(config))
    model.config.untrained_heads = [MLM_HEAD]
    if family_of(config).has_discriminator:
        model.discriminator_predictions = from_config(
            AutoModelForPreTraining, config
        ).discriminator_predictions
        model.config.untrained_heads = [MLM_HEAD, DISCRIMINATOR]
    return model


def load_model(folder: Path, config: Any) -> Any:
    """A model with its pretraining heads. A head that is wholly absent is new; one that is half there is an error."""
    renames = {} if getattr(config, "legacy", True) else DEBERTA_HEAD
    loaded = _load(_pretraining_class(config), folder, _for_pretraining(config), renames=renames)
    model, new, unused = loaded.model, set(loaded.new), set(loaded.unused)
    if (
        getattr(model.base_model, "pooler", True) is None
    ):  # this class leaves it out, but an export should keep it
        trunk = _load(AutoModel, folder, config)
        for name, part in () if trunk.new else trunk.model.named_children():
            if name.startswith("pooler"):
                setattr(model.base_model, name, part)
                unused = {name for name in unused if "pooler" not in name}
    if family_of(config).has_discriminator:
        other = _load(AutoModelForPreTraining, folder, config)
        model.discriminator_predictions = other.model.discriminator_predictions
        new, unused = new.union(other.new), unused.intersection(other.unused)

    _tie_decoder_bias(model)
    absent = _absent_heads(model, folder, new, was_classifier="classifier.weight" in unused)
    for part in absent:
        if part == MLM_HEAD:
            log.warning(
                "The weights hold no MLM head, so it is new. The loss starts high, and its first gradients can undo "
                "what the encoder has learnt: use a low lr and a long warmup."
            )
        elif part != DISCRIMINATOR:
            log.info("The weights hold no %s, so it is new", TITLES.get(part, part))
    _name_unused(folder, sorted(unused))
    model.config.untrained_heads = sorted(
        {*untrained_heads(model), *{MLM_HEAD, DISCRIMINATOR}.intersection(absent)}
    )
    model.sentence_files = sentence_files(folder)
    return model


def untrained_heads(model: Any) -> list[str]:
    return getattr(model.config, "untrained_heads", [])


def mark_trained(model: Any, head: str) -> None:
    if head in untrained_heads(model):
        model.config.untrained_heads = [other for other in untrained_heads(model) if other != head]


def save_model(
    model: Any, tokenizer: Tokenizer, folder: Path, state: dict[str, torch.Tensor] | None = None
) -> None:
    """Write a folder that stock transformers loads. `state` is an earlier copy of the weights to write instead."""
    save_pretrained(model, folder, state_dict=state and dict(state), save_original_format=False)
    tokenizer.copy_to(folder)
    for name, content in getattr(model, "sentence_files", {}).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def export_model(model: Any, tokenizer: Tokenizer, folder: Path) -> None:
    """As `save_model`, but the folder neither holds nor claims a head that was never trained."""
    untrained = untrained_heads(model)
    state = {
        name: value
        for name, value in model.state_dict().items()
        if _part(model, name) not in untrained
    }
    save_model(model, tokenizer, folder, state)
    config = json.loads((folder / "config.json").read_bytes())
    config.pop("untrained_heads", None)
    if MLM_HEAD in untrained:
        bare = type(model.base_model).__name__
        discriminates = family_of(model.config).has_discriminator and DISCRIMINATOR not in untrained
        config["architectures"] = [
            bare.removesuffix("Model") + "ForPreTraining" if discriminates else bare
        ]
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")


def pipeline_tag(model: Any) -> str:
    """What the export is good for, in the words of a model card."""
    if getattr(model, "sentence_files", None):
        return "sentence-similarity"
    return "feature-extraction" if MLM_HEAD in untrained_heads(model) else "fill-mask"


def _load(
    auto_class: Any,
    folder: Path,
    config: Any,
    other_head: bool = False,
    renames: dict[str, str] | None = None,
) -> _Loaded:
    options = {
        "output_loading_info": True,
        "ignore_mismatched_sizes": True,
    }
    try:
        model, report = from_pretrained(
            auto_class, folder, config, key_mapping=renames or None, **options
        )
    except UserError:
        raise
    except Exception as error:  # safetensors, pickle and zip each raise their own
        raise UserError(
            f"the weights in {folder} cannot be loaded: {_why_unreadable(folder, error)}"
        ) from None
    unused, renames = sorted(report["unexpected_keys"]), renames or {}
    if WRAPPERS not in renames and any(re.search(WRAPPERS, name) for name in unused):
        return _load(auto_class, folder, config, other_head, {WRAPPERS: ""} | renames)
    if renames:
        model._weight_conversions = []  # or saving would put the old names back
    for name, stored, expected in sorted(report["mismatched_keys"]):
        if not other_head or _part(model, name) == "encoder":
            raise UserError(
                f"{name} in {folder} has the shape {tuple(stored)}, but config.json asks for another shape, "
                f"{tuple(expected)}. Check that the config belongs to the weights."
            )
    new = sorted([*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])])
    _refuse_missing(folder, [name for name in new if _part(model, name) == "encoder"], unused)
    return _Loaded(model, new, unused)


def _why_unreadable(folder: Path, error: Exception) -> str:
    for file in [*folder.glob("*.safetensors"), *folder.glob("*.bin")]:
        if (
            file.is_file()
            and file.stat().st_size < 1024
            and file.read_bytes().startswith(LFS_POINTER)
        ):
            return (
                f"{file.name} is only a Git LFS pointer to them. Run `git lfs pull` in that folder."
            )
    if isinstance(
        error, pickle.UnpicklingError
    ):  # whose own message advises running the file's code
        return "the file is damaged, or holds more than tensors. Save the model again with save_pretrained."
    return str(error).strip().partition("\n")[0]


def _pretraining_class(config: Any) -> Any:
    return (
        AutoModelForPreTraining
        if family_of(config).has_next_sentence_head
        else AutoModelForMaskedLM
    )


def _for_pretraining(config: Any) -> Any:
    """The config, with nothing left of a classifier that the model may have been."""
    config.id2label = config.label2id = config.problem_type = None
    config.num_labels = 2  # which transformers takes for none
    vars(config).pop("finetuning_task", None)
    vars(config).pop("_num_labels", None)
    if hasattr(config, "legacy"):
        config.legacy = True
    return config


def _tie_decoder_bias(model: Any) -> None:
    """ALBERT's files hold the trained bias, and zeros under its second name. transformers would use the zeros."""
    decoder = model.get_output_embeddings()
    for name, other in model._tied_weights_keys.items() if model.config.tie_word_embeddings else ():
        if name.endswith("decoder.bias") and not decoder.bias.any():
            decoder.bias = model.get_parameter(other)


def _part(model: Any, name: str) -> str:
    if "pooler" in name:  # models trained on MLM alone have none, so it counts as a head
        return "pooler"
    if model.base_model is model or name.startswith(f"{model.base_model_prefix}."):
        return "encoder"
    if name.startswith("discriminator_predictions."):
        return DISCRIMINATOR
    return "next_sentence" if "seq_relationship" in name else MLM_HEAD


def _absent_heads(model: Any, folder: Path, new: set[str], was_classifier: bool) -> list[str]:
    absent, words = [], model.get_input_embeddings().weight  # which may go by the decoder's name
    for part in sorted({_part(model, name) for name in new}):
        names = {
            name
            for name, value in model.named_parameters()
            if value is not words and _part(model, name) == part
        }
        if names <= new or (
            part == MLM_HEAD and was_classifier
        ):  # ModernBERT's two heads share some names
            absent.append(part)
        else:
            _refuse_missing(folder, sorted(names & new), [])
    return absent


def _refuse_missing(folder: Path, lost: list[str], unused: list[str]) -> None:
    if not lost:
        return
    inner = lost[0].partition(".")[2]
    if found := next((name for name in unused if name.endswith(inner)), None):
        advice = (
            f"They hold {found} instead. Save the transformers model itself, with save_pretrained."
        )
    else:
        advice = "The file is incomplete, or belongs to another config.json."
    raise UserError(
        f"tensors are missing from {folder}: its weights lack {_some(lost, 1)}. {advice}"
    )


def _name_unused(folder: Path, names: list[str]) -> None:
    """By layer or head, since each has many tensors."""
    names = [
        name for name in names if not name.endswith(("position_ids", "token_type_ids"))
    ]  # old buffers
    parts = [re.sub(r"(?<=\.\d)(\d*)\..*|\.(weight|bias)$", r"\1", name) for name in names]
    if parts:
        log.warning(
            "%d tensors in %s have no place in the model, and are left out: %s",
            len(names),
            folder,
            _some(list(dict.fromkeys(parts)), 6),
        )


def _some(names: list[str], most: int) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if names[most:] else "")
