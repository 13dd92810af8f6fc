"""Give an embedder a stock classifier's head that reads its sentence vector.

transformers' classifiers read the first token through a random head, which discards most of what a
mean-pooled embedder knows. Everything here only sets weights, so the result is still a stock model.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import nn

from backbones.families import FAMILIES
from backbones.layers import layers_of

MEAN_WEIGHT = 128.0  # Of the mean, beside the first token's own state on the residual path.
DENSE_GAIN = 0.25  # Keeps a head's tanh nearly linear.
LOGIT_SCALE = 15.0  # A class's initial logit is about this times a cosine.


def append_mean_layer(model: Any) -> None:
    """Append a frozen layer that outputs the normalised mean of the tokens at every position.

    Its queries and keys are zero, so it attends to all tokens equally, and its feed-forward block
    adds nothing. A model whose layers are not like BERT's is left unchanged.
    """
    family = FAMILIES.get(model.config.model_type)
    if not family or not family.has_bert_layers:
        return
    layers = layers_of(model)
    layer: Any = type(layers[-1])(model.config).requires_grad_(False).train(model.training)
    for module in layer.modules():
        if isinstance(module, nn.Linear):
            _set_to_identity(module, 0)
    _set_to_identity(layer.attention.self.value, 1)
    _set_to_identity(layer.attention.output.dense, MEAN_WEIGHT)
    layers.append(layer)
    model.config.update({"num_hidden_layers": len(layers), "has_mean_layer": True})


def head_layers(model: Any) -> list[nn.Linear]:
    """Return the linear layers between a task model's encoder and its outputs, in order."""
    body = set(model.base_model.modules())
    pooler = getattr(model.base_model, "pooler", None) or nn.Identity()
    modules = [*pooler.modules(), *(module for module in model.modules() if module not in body)]
    return [module for module in modules if isinstance(module, nn.Linear)]


def pass_vector_through(model: Any) -> None:
    """Make the hidden layers of a classifier's head pass the encoder's output on."""
    for layer in head_layers(model)[:-1]:
        _set_to_identity(layer, DENSE_GAIN)


@contextmanager
def returning_features(model: Any) -> Iterator[None]:
    """Temporarily make a task model return the inputs of its output layer as its logits."""
    with head_layers(model)[-1].register_forward_hook(lambda _, inputs, __: inputs[0]):
        yield


def start_from_class_means(model: Any, features: np.ndarray, members: np.ndarray) -> None:
    """Set the output layer so that it compares its input with the mean of each class.

    Args:
        model: A classifier.
        features: What the output layer reads of some examples, as (examples, width).
        members: Whether each example has each class, as (examples, classes).
    """
    centre = features.mean(0)
    radius = np.linalg.norm(features - centre, axis=1).mean()
    sums = members.T.astype(np.float32) @ (features - centre)
    weight = LOGIT_SCALE * nn.functional.normalize(torch.from_numpy(sums)) / max(radius, 1e-3)
    layer = head_layers(model)[-1]
    layer.weight.detach().copy_(weight)
    if layer.bias is not None:
        layer.bias.detach().copy_(-weight @ torch.from_numpy(centre))


def _set_to_identity(layer: nn.Linear, gain: float) -> None:
    nn.init.eye_(layer.weight).detach().mul_(gain)
    if layer.bias is not None:
        nn.init.zeros_(layer.bias)
