"""The head of a stock classifier or tagger, apart from its encoder."""

import copy
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn


def with_head(config: Any, head: Mapping[str, Any]) -> Any:
    """Returns a copy of an encoder's config with these values, for the keys that it has."""
    config = copy.deepcopy(config)
    config.update({key: value for key, value in head.items() if hasattr(config, key)})
    config.id2label = {int(number): label for number, label in config.id2label.items()}
    return config


class TaskHead(nn.Module):
    """Takes over a transformers model, and runs its own code on outputs that another encoder gave.

    So it suits every family, and its tensors keep their stock names below `model`.
    """

    def __init__(self, model: Any) -> None:
        super().__init__()
        setattr(model, model.base_model_prefix, _Pooler(model.base_model))
        self.model = model

    def forward(self, outputs: Tensor) -> Tensor:
        """From (targets, width), each the one output that the head reads, to (targets, labels)."""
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
    """Stands in for an encoder. It keeps only the pooler, which some classifiers read."""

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
