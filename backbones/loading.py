"""Load a model with its heads, and write it to a folder.

State that must survive a checkpoint is kept on the model. Its config lists the heads that were
never trained, and its `side_files` attribute holds the other files of its folder, such as an
embedder's pooling.

These folders also load: a config with no `model_type` or named bert_config.json, which is taken as
BERT's; names that start with `module.` or `_orig_mod.`; and weights inside a training script's
dict. Tensors that have no place in the model are dropped with a warning. pytorch_model.bin is read
with torch's weights-only loader.
"""

import json
import logging
from pathlib import Path
from typing import Any

import torch
from transformers import (
    MODEL_FOR_MASKED_LM_MAPPING,
    AutoModel,
    AutoModelForMaskedLM,
    AutoModelForPreTraining,
)

from backbones.families import family_of
from backbones.folders import MODULES, TRAINING_ROWS, files_in, write_files
from backbones.pretrained import from_config, save_pretrained
from backbones.sentence import embedder_files
from backbones.weights import (
    DISCRIMINATOR,
    Loaded,
    part_of,
    read_weights,
    refuse_missing,
    warn_of_unused,
)
from backbones.weights import MLM_HEAD as MLM_HEAD
from data_utils.tokenizing.stock import USUAL_NAMES
from data_utils.tokenizing.tokenizer import Tokenizer

log = logging.getLogger("pretrain")

# DeBERTa's MLM head has two naming schemes, and transformers has a decoder only for the older one.
DEBERTA_HEAD = {
    r"^lm_predictions\.lm_head\.(dense|LayerNorm)": r"cls.predictions.transform.\1",
    r"^lm_predictions\.lm_head\.bias": "cls.predictions.bias",
}


def load_weights(
    auto_class: Any, folder: Path, config: Any, *, other_head: bool = False
) -> tuple[Any, list[str]]:
    """Load a model as `auto_class`. Return it, and the names of its newly initialised tensors.

    With `other_head`, a head tensor of the wrong shape is initialised too, and raises no error.
    """
    model, new, unused = read_weights(auto_class, folder, config, other_head=other_head)
    # Another task's head is expected to be unused, so warn only about the encoder's tensors.
    parts = tuple(f"{name}." for name, _ in model.base_model.named_children() if name != "pooler")
    prefix = f"{model.base_model_prefix}."
    warn_of_unused(folder, [name for name in unused if name.removeprefix(prefix).startswith(parts)])
    return model, new


def new_model(config: Any) -> Any:
    """Return a randomly initialised model with its pretraining heads."""
    model = from_config(_pretraining_class(config), _for_pretraining(config))
    model.config.untrained_heads = [MLM_HEAD]
    if family_of(config).has_discriminator:
        discriminator = from_config(AutoModelForPreTraining, config)
        model.discriminator_predictions = discriminator.discriminator_predictions
        model.config.untrained_heads.append(DISCRIMINATOR)
    model.side_files = {}
    return model


def load_model(folder: Path, config: Any, *, quiet: bool = False) -> Any:
    """Load a model with its pretraining heads. A head that the folder lacks is initialised."""
    model, new, unused = _read_with_heads(folder, config)
    _tie_decoder_bias(model)
    absent = _absent_heads(model, folder, set(new), was_classifier="classifier.weight" in unused)
    if not quiet:
        _log_new_heads(absent)
        warn_of_unused(folder, unused)
    untrained = {MLM_HEAD, DISCRIMINATOR}.intersection(absent).union(untrained_heads(model))
    if model.base_model is model:  # transformers has no MLM head for it.
        untrained.add(MLM_HEAD)
    model.config.untrained_heads = sorted(untrained)
    listed = [TRAINING_ROWS, *vars(model.config).pop("side_files", ())]
    model.side_files = files_in(folder, folder, listed) | embedder_files(folder)
    return model


def untrained_heads(model: Any) -> list[str]:
    return getattr(model.config, "untrained_heads", [])


def mark_trained(model: Any, head: str) -> None:
    model.config.untrained_heads = [other for other in untrained_heads(model) if other != head]


def mark_untrained(model: Any, head: str) -> None:
    model.config.untrained_heads = sorted({*untrained_heads(model), head})


def save_model(
    model: Any, tokenizer: Tokenizer, folder: Path, state: dict[str, torch.Tensor] | None = None
) -> None:
    """Write a folder that transformers can load. `state` replaces the model's weights."""
    save_pretrained(model, folder, state_dict=state and dict(state), save_original_format=False)
    tokenizer.copy_to(folder)
    side_files = getattr(model, "side_files", {})
    write_files(folder, side_files)
    _edit_config(folder, side_files=sorted(side_files) or None)


def export_model(model: Any, tokenizer: Tokenizer, folder: Path) -> None:
    """Save the model as `save_model` does, but without the heads that were never trained."""
    untrained = untrained_heads(model)
    tensors = model.state_dict().items()
    state = {name: value for name, value in tensors if part_of(model, name) not in untrained}
    save_model(model, tokenizer, folder, state)
    if MLM_HEAD not in untrained:
        architecture = type(model).__name__
    elif family_of(model.config).has_discriminator and DISCRIMINATOR not in untrained:
        architecture = type(model).__name__.replace("ForMaskedLM", "ForPreTraining")
    else:
        architecture = type(model.base_model).__name__
    _edit_config(folder, architectures=[architecture], untrained_heads=None, side_files=None)
    write_earlier_keys(folder)


def write_earlier_keys(folder: Path) -> None:
    """Add to an export what transformers 4 wrote, which servers such as TEI and fastembed read."""
    config = json.loads((folder / "config.json").read_bytes())
    if config["model_type"] == "modernbert":
        layers = {"global_rope_theta": "full_attention", "local_rope_theta": "sliding_attention"}
        rope = config["rope_parameters"]
        _edit_config(folder, **{key: rope[layer]["rope_theta"] for key, layer in layers.items()})
    if (folder / MODULES).is_file():
        values = json.loads((folder / "tokenizer_config.json").read_bytes())
        tokens = {role: values[role] for role in USUAL_NAMES if values.get(role)}
        (folder / "special_tokens_map.json").write_bytes(json.dumps(tokens, indent=2).encode())


def _edit_config(folder: Path, **changes: Any) -> None:
    """Update config.json. A value of None removes the key."""
    config = json.loads((folder / "config.json").read_bytes()) | changes
    kept = {key: value for key, value in config.items() if value is not None or key not in changes}
    (folder / "config.json").write_bytes(json.dumps(kept, indent=2).encode() + b"\n")


def _read_with_heads(folder: Path, config: Any) -> Loaded:
    """Load all pretraining heads. No single transformers class has them all, so we combine them."""
    renames = {} if getattr(config, "legacy", True) else DEBERTA_HEAD
    auto_class = _pretraining_class(config)
    model, new, unused = read_weights(auto_class, folder, _for_pretraining(config), renames=renames)
    if getattr(model.base_model, "pooler", True) is None:
        bare = read_weights(AutoModel, folder, config)
        for name, part in bare.model.named_children():
            if name.startswith("pooler") and not bare.new:
                setattr(model.base_model, name, part)
                unused = [each for each in unused if "pooler" not in each]
    if family_of(config).has_discriminator:
        other = read_weights(AutoModelForPreTraining, folder, config)
        model.discriminator_predictions = other.model.discriminator_predictions
        new += other.new
        unused = [name for name in unused if name in other.unused]
    return Loaded(model, new, unused)


def _pretraining_class(config: Any) -> Any:
    if family_of(config).has_next_sentence_head:
        return AutoModelForPreTraining
    return AutoModelForMaskedLM if type(config) in MODEL_FOR_MASKED_LM_MAPPING else AutoModel


def _for_pretraining(config: Any) -> Any:
    """Remove a classifier's settings from the config, in place, and return it."""
    config.id2label = config.label2id = config.problem_type = None
    config.num_labels = 2  # transformers' value for a model with no labels.
    vars(config).pop("finetuning_task", None)
    vars(config).pop("_num_labels", None)
    if hasattr(config, "legacy"):
        config.legacy = True
    return config


def _tie_decoder_bias(model: Any) -> None:
    """Tie the decoder's bias. ALBERT's files hold zeros under that name, and the bias elsewhere."""
    decoder = model.get_output_embeddings()
    ties = getattr(model.config, "tie_word_embeddings", False) and model._tied_weights_keys
    for name, other in (ties or {}).items():
        if name.endswith("decoder.bias") and not decoder.bias.any():
            decoder.bias = model.get_parameter(other)


def _absent_heads(model: Any, folder: Path, new: set[str], was_classifier: bool) -> list[str]:
    """Return the heads that the folder lacks. A partly missing head is an error."""
    words = model.get_input_embeddings().weight  # These may be listed under the decoder's name.
    own = [name for name, value in model.named_parameters() if value is not words]
    absent = []
    for part in sorted({part_of(model, name) for name in new}):
        names = {name for name in own if part_of(model, name) == part}
        # ModernBERT's classifier shares some names with its MLM head.
        if names <= new or (part == MLM_HEAD and was_classifier):
            absent.append(part)
        else:
            refuse_missing(folder, sorted(names & new), [])
    return absent


def _log_new_heads(absent: list[str]) -> None:
    for part in absent:
        if part == MLM_HEAD:
            log.warning(
                "The weights hold no MLM head, so it is new. The loss starts high, and its first "
                "gradients can undo what the encoder has learnt: use a low lr and a long warmup."
            )
        elif part != DISCRIMINATOR:
            log.info("The weights hold no %s, so it is new", part)
