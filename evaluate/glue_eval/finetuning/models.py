"""The model under test: finding it, loading it with a task's head, and saving it."""

import errno
import hashlib
import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import torch
import transformers
from safetensors import SafetensorError

from backbones import attention
from backbones.configs import read_config
from backbones.fast import speed_up
from backbones.folders import has_config, model_folder
from backbones.last_layer import first_token, skip_unread
from backbones.loading import load_weights
from backbones.pretrained import quiet_transformers, save_pretrained
from backbones.sentence import embedder_files
from data_utils.support import files, hub
from data_utils.support.errors import UserError
from data_utils.tokenizing.stock import TokenizerFiles, stock_tokenizer
from glue_eval.encoding.rows import Tokenization
from glue_eval.kinds import TASK_FILE, Kind, read_kind

NO_LIMIT = 2**31  # The length that a model with no table of positions takes.
LONGEST_ROW = 8192
UNEXPORTED = {"run.json": "a run that has not finished", "checkpoint.json": "a training checkpoint"}


def find_model(name: str, cache_dir: str | None) -> Path:
    """The transformers folder behind a pretraining run, a folder or a hub name."""
    root = hub.fetch(name, cache_dir)
    for folder in (model_folder(root), model_folder(root / "model")):
        if has_config(folder):
            return folder
    for marker, what in UNEXPORTED.items():
        if (root / marker).is_file():
            raise UserError(
                f"{name} is {what}. Export it with `python -m pretrain export {name} --to DIR`, "
                "then give DIR instead."
            )
    raise UserError(
        f"{name} is no folder with a config.json. Give a run, a transformers folder or a hub name."
    )


def fingerprint(folder: Path) -> str:
    """A hash of a model's config, tokenizer, weights and any pooling, wherever they lie."""

    def matching(patterns: Sequence[str]) -> list[Path]:
        return [file for pattern in patterns for file in folder.glob(pattern)]

    weights: list[Path] = next(filter(None, map(matching, hub.WEIGHT_FILES)), [])
    digest = hashlib.sha256()
    for file in sorted(matching(hub.SMALL_FILES) + weights):
        with file.open("rb") as stream:
            digest.update(file.name.encode() + hashlib.file_digest(stream, "sha256").digest())
    overrides = TokenizerFiles(folder, str(folder)).overrides()
    if overrides:
        digest.update(json.dumps(overrides, sort_keys=True).encode())
    for name, content in sorted(embedder_files(folder).items()):
        digest.update(name.encode() + content)
    return digest.hexdigest()


class Candidate:
    """A model folder that is known to load, with its tokenizer."""

    def __init__(self, folder: Path, max_seq_length: int | Literal["auto"] = "auto") -> None:
        self.folder = folder
        self.config = read_config(folder)
        tokenizer = stock_tokenizer(folder, split_special_tokens=True)
        with torch.random.fork_rng([]):
            model, _ = _load(folder, self.config, Kind.auto_class)
        if tokenizer.pad_token_id is None:
            raise UserError(
                f"{folder} holds no tokenizer with a padding token. Save the model's own there."
            )
        rows = len(model.get_input_embeddings().weight)
        if len(tokenizer) > rows:
            raise UserError(
                f"the tokenizer in {folder} has {len(tokenizer):,} tokens, but the model only "
                f"{rows:,}. Save the model's own tokenizer there."
            )
        limit = _longest_input(model)
        has_segments = getattr(self.config, "type_vocab_size", 0) > 1
        segments = has_segments and "token_type_ids" in tokenizer.model_input_names
        # Batches are padded only to their longest row, so a bound that no row reaches is free.
        wanted = LONGEST_ROW if max_seq_length == "auto" else max_seq_length
        self.tokenization = Tokenization(
            tokenizer, min(wanted, limit), limit, segments, windows=max_seq_length == "auto"
        )

    def as_trained(self, kind: Kind, labels: Sequence[str] | None) -> tuple[Any, Kind]:
        """The model with the head that it came with, and the task as that head answers it.

        `labels` name the head's outputs, in place of the names in its config.
        """
        model = self.finished(kind)
        count = self.config.num_labels
        if labels and len(labels) != count:
            raise UserError(
                f"model_labels lists {len(labels)} classes, but the model has {count} outputs."
            )
        if (self.folder / TASK_FILE).is_file():
            kind = replace(kind, fitted=read_kind(self.folder)[0].fitted)
        names = labels or [str(self.config.id2label[number]) for number in range(count)]
        return model, kind.for_finished_model(names)

    def finished(self, kind: Kind) -> Any:
        """The model with the head that it came with."""
        model, new_weights = _load(self.folder, self.config, kind.auto_class)
        if new_weights:
            raise UserError(
                f"{self.folder} has no fine-tuned head (it lacks {new_weights[0]}). Give a "
                "fine-tuned model, or let it train, with max_epochs above 0."
            )
        return _faster(model, kind)

    def for_task(self, kind: Kind, dropout: float | None, weights: Path | None = None) -> Any:
        """The model, or later `weights` of it, with an output layer from torch's generator."""
        config = type(self.config).from_dict(self.config.to_dict())
        config.update(kind.head())
        for key, value in config.to_dict().items():
            if dropout is not None and "dropout" in key and type(value) in (int, float):
                setattr(config, key, dropout)
        model, _ = _load(weights or self.folder, config, kind.auto_class)
        # A loaded output layer of the right size may still number its classes for another task.
        layer = _output_layer(model)
        torch.nn.init.normal_(layer.weight, std=getattr(config, "initializer_range", 0.02))
        if layer.bias is not None:
            torch.nn.init.zeros_(layer.bias)
        return _faster(model, kind)

    def save(self, model: Any, kind: Kind, folder: Path) -> None:
        """Write a fine-tuned model as a transformers folder, with its task.json."""
        tokenizer, max_length, limit, _, windows = self.tokenization
        if limit < NO_LIMIT:  # A pipeline must know where to cut a long text.
            tokenizer.model_max_length = min(tokenizer.model_max_length, limit)
        kind.before_saving(_output_layer(model))
        try:
            save_pretrained(model, folder)
        except SafetensorError as error:
            # As an OSError, a full disk is reported in a line that names the folder.
            raise OSError(errno.EIO, f"Cannot write the model ({error})") from None
        with quiet_transformers():
            tokenizer.save_pretrained(folder)
        files.write_json(folder / TASK_FILE, kind.describe(max_length) | {"windows": windows})


def _load(folder: Path, config: Any, auto_class: str) -> tuple[Any, list[str]]:
    """A model with a head, and the names of the weights in that head that the folder lacks."""
    return load_weights(getattr(transformers, auto_class), folder, config, other_head=True)


def _output_layer(model: Any) -> torch.nn.Linear:
    body = set(model.base_model.modules())
    head = [layer for layer in model.modules() if layer not in body]
    return next(layer for layer in reversed(head) if isinstance(layer, torch.nn.Linear))


def _faster(model: Any, kind: Kind) -> Any:
    speed_up(model)
    attention.install(model)
    if kind.auto_class == "AutoModelForSequenceClassification":
        skip_unread(model, first_token)
    return model


def _longest_input(model: Any) -> int:
    rows = getattr(model.config, "max_position_embeddings", 0)
    if rows <= 0:
        return NO_LIMIT
    positions = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    padding = getattr(positions, "padding_idx", None)  # RoBERTa's positions start after it.
    return rows if padding is None else rows - padding - 1
