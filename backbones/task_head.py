"""Stock classifiers and taggers: load one, make a new one, or run its head without its encoder."""

import copy
from collections.abc import Mapping
from typing import Any, NamedTuple

import transformers
from torch import Tensor, nn

from backbones import attention
from backbones.embedder import Embedder
from backbones.fast import speed_up
from backbones.kinds import read_kind
from backbones.last_layer import first_token, skip_unread
from backbones.model_folder import ModelFolder
from backbones.pooled_head import append_mean_layer
from backbones.pretrained import from_config


def load_task_model(
    folder: ModelFolder, auto_class: str, config: Any = None, *, adds_mean_layer: bool = False
) -> Any:
    """Load a classifier or a tagger as `ModelFolder.load` does, and install our faster kernels."""
    if config is None and folder.has_pooled_head:
        return PooledClassifier(folder)
    model = folder.load(auto_class, config)
    if adds_mean_layer:
        append_mean_layer(model)
    speed_up(model)
    attention.install(model)
    if auto_class == "AutoModelForSequenceClassification":
        skip_unread(model, first_token)
    return model


class PooledClassifier(nn.Module):
    """A classifier in sentence-transformers' format, which is called as a stock classifier is."""

    def __init__(self, folder: ModelFolder) -> None:
        super().__init__()
        self.network = Embedder(folder.path).network
        self.config = folder.read_config()
        self.config.id2label = dict(enumerate(read_kind(folder.path)[0].labels))

    @property
    def device(self) -> Any:
        return next(self.parameters()).device

    def forward(self, input_ids: Tensor, attention_mask: Tensor, **_: Tensor) -> Tensor:
        return self.network(input_ids, attention_mask)


def new_task_model(config: Any, auto_class: str, head: Mapping[str, Any]) -> Any:
    """Return a randomly initialised model with an encoder's config and a task head.

    `auto_class` names a transformers class. Of the values in `head`, the config takes those that it
    has a key for.
    """
    config = copy.deepcopy(config)
    config.update({key: value for key, value in head.items() if hasattr(config, key)})
    config.id2label = {int(number): label for number, label in config.id2label.items()}
    vars(config).pop("untrained_heads", None)
    return from_config(getattr(transformers, auto_class), config)


class TaskHead(nn.Module):
    """The head of a transformers model, applied to the outputs of another encoder.

    It replaces the model's encoder and runs the model's own forward pass, so it works for every
    family, and its tensors keep their stock names under `model`.
    """

    def __init__(self, model: Any) -> None:
        super().__init__()
        setattr(model, model.base_model_prefix, _Pooler(model.base_model))
        self.model = model

    def forward(self, outputs: Tensor) -> Tensor:
        """Map encoder outputs of shape (targets, width) to logits of shape (targets, labels)."""
        mask = outputs.new_ones(len(outputs), 1)
        logits = self.model(inputs_embeds=outputs[:, None], attention_mask=mask).logits
        return logits.flatten(1).float()


class _EncoderOutputs(NamedTuple):
    last_hidden_state: Tensor
    pooler_output: Tensor | None
    hidden_states: None = None
    attentions: None = None
    global_attentions: None = None


class _Pooler(nn.Module):
    """Replaces an encoder, and keeps only its pooler, which some classifiers read."""

    def __init__(self, encoder: nn.Module) -> None:
        super().__init__()
        self.pooler: Any = getattr(encoder, "pooler", None)
        self.pooler_activation: Any = getattr(encoder, "pooler_activation", None)

    def forward(self, *_: Any, inputs_embeds: Tensor, **__: Any) -> _EncoderOutputs:
        if self.pooler is None:
            return _EncoderOutputs(inputs_embeds, None)
        if self.pooler_activation is None:
            return _EncoderOutputs(inputs_embeds, self.pooler(inputs_embeds))
        # ALBERT's pooler is a bare linear layer.
        pooled = self.pooler_activation(self.pooler(inputs_embeds[:, 0]))
        return _EncoderOutputs(inputs_embeds, pooled)
