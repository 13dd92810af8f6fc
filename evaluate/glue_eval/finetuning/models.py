"""The model under test: load it with a task's head, and save it once it is fine-tuned."""

import errno
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import torch
from safetensors import SafetensorError

from backbones.encoding.rows import Tokenization
from backbones.families import NO_LIMIT
from backbones.kinds import TASK_FILE, Kind, read_kind
from backbones.model_folder import ModelFolder
from backbones.pretrained import quiet_transformers, save_pretrained
from backbones.task_head import load_task_model
from data_utils.support import files
from data_utils.support.errors import UserError


class ModelUnderTest:
    """A model that is known to load, with its tokenizer."""

    def __init__(self, folder: Path, max_seq_length: int | Literal["auto"] = "auto") -> None:
        self.folder = ModelFolder(folder)
        self.tokenization = Tokenization.of_model(self.folder, max_seq_length)
        with torch.random.fork_rng([]):
            self.folder.load(Kind.auto_class, self.folder.read_config())

    def as_trained(self, kind: Kind, labels: Sequence[str] | None) -> tuple[Any, Kind]:
        """Return the model with its existing head, and the task's `Kind` adapted to that head.

        `labels` names the head's outputs, in place of the names in the model's config.
        """
        model = load_task_model(self.folder, kind.auto_class)
        count = model.config.num_labels
        if labels and len(labels) != count:
            raise UserError(
                f"model_labels lists {len(labels)} classes, but the model has {count} outputs."
            )
        if (self.folder.path / TASK_FILE).is_file():
            kind = replace(kind, fitted=read_kind(self.folder.path)[0].fitted)
        names = labels or [str(model.config.id2label[number]) for number in range(count)]
        return model, kind.for_finished_model(names)

    def for_task(self, kind: Kind, dropout: float | None, weights: Path | None = None) -> Any:
        """Return the model, or the one saved in `weights`, with a new output layer."""
        config = self.folder.read_config()
        config.update(kind.head())
        for key, value in config.to_dict().items():
            if dropout is not None and "dropout" in key and type(value) in (int, float):
                setattr(config, key, dropout)
        model = load_task_model(
            ModelFolder(weights) if weights else self.folder, kind.auto_class, config
        )
        # A loaded output layer may have the right size but belong to another task.
        layer = _output_layer(model)
        torch.nn.init.normal_(layer.weight, std=getattr(config, "initializer_range", 0.02))
        if layer.bias is not None:
            torch.nn.init.zeros_(layer.bias)
        return model

    def save(self, model: Any, kind: Kind, folder: Path) -> None:
        """Write a fine-tuned model as a transformers folder, with its task.json."""
        tokenizer, max_length, limit, _, windows = self.tokenization
        if limit < NO_LIMIT:  # transformers' pipeline needs this to truncate long texts.
            tokenizer.model_max_length = min(tokenizer.model_max_length, limit)
        kind.before_saving(_output_layer(model))
        try:
            save_pretrained(model, folder)
        except SafetensorError as error:
            # The command line reports an OSError, such as a full disk, in one line.
            raise OSError(errno.EIO, f"Cannot write the model ({error})") from None
        with quiet_transformers():
            tokenizer.save_pretrained(folder)
        files.write_json(folder / TASK_FILE, kind.describe(max_length) | {"windows": windows})


def _output_layer(model: Any) -> torch.nn.Linear:
    body = set(model.base_model.modules())
    head = [layer for layer in model.modules() if layer not in body]
    return next(layer for layer in reversed(head) if isinstance(layer, torch.nn.Linear))
