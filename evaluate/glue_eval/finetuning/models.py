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
from backbones.pooled_head import head_layers, pass_vector_through
from backbones.pretrained import quiet_transformers, save_pretrained
from backbones.sentence import SentenceConfig, embedder_files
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

    def for_task(
        self,
        kind: Kind,
        dropout: float | None,
        weights: Path | None = None,
        *,
        pooled: bool = False,
        keeps_head: bool = False,
    ) -> Any:
        """Return the model, ready to be fine-tuned.

        Args:
            kind: The task.
            dropout: Replaces every dropout rate.
            weights: The folder of a fine-tuned model to load instead.
            pooled: Whether the head should read the embedder's sentence vector.
            keeps_head: Whether to train the loaded output layer on, instead of a new one.
        """
        folder = ModelFolder(weights) if weights else self.folder
        config = folder.read_config()
        config.update(kind.head())
        for key, value in config.to_dict().items():
            if dropout is not None and "dropout" in key and type(value) in (int, float):
                setattr(config, key, dropout)
        mean = pooled and SentenceConfig.from_files(embedder_files(folder.path)).pooling == "mean"
        model = load_task_model(folder, kind.auto_class, config, adds_mean_layer=mean)
        if pooled:
            pass_vector_through(model)
        layer = head_layers(model)[-1]
        if keeps_head:
            offset, factor = kind.task.scale or (0, 1)  # `save` folded these into the layer.
            layer.weight.detach().div_(factor)
            layer.bias.detach().sub_(offset).div_(factor)
            return model
        # A loaded output layer may have the right size but belong to another task.
        torch.nn.init.normal_(layer.weight, std=getattr(config, "initializer_range", 0.02))
        if layer.bias is not None:
            torch.nn.init.zeros_(layer.bias)
        return model

    def save(self, model: Any, kind: Kind, folder: Path) -> None:
        """Write a fine-tuned model as a transformers folder, with its task.json."""
        tokenizer, max_length, limit, _, windows = self.tokenization
        if limit < NO_LIMIT:  # transformers' pipeline needs this to truncate long texts.
            tokenizer.model_max_length = min(tokenizer.model_max_length, limit)
        kind.before_saving(head_layers(model)[-1])
        try:
            save_pretrained(model, folder)
        except SafetensorError as error:
            # The command line reports an OSError, such as a full disk, in one line.
            raise OSError(errno.EIO, f"Cannot write the model ({error})") from None
        with quiet_transformers():
            tokenizer.save_pretrained(folder)
        files.write_json(folder / TASK_FILE, kind.describe(max_length) | {"windows": windows})
