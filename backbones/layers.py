"""Find a model's stack of layers, and freeze, skip, checkpoint or compile them."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from data_utils.support.errors import UserError

ABOVE_THE_LAYERS = ("pooler", "final_norm", "norm")
MOST_GRAPHS = 64


def layers_of(model: Any) -> nn.ModuleList:
    """Return the list of modules that holds most of the encoder's weights."""
    lists = [each for each in model.base_model.modules() if isinstance(each, nn.ModuleList)]
    return max(lists, key=lambda each: sum(weight.numel() for weight in each.parameters()))


def freeze(model: Any, count: int) -> None:
    """Freeze the embeddings, a decoder that is tied to them, and the lowest `count` layers.

    Tables of relative positions feed every layer, so they count as embeddings.
    """
    depth = model.config.num_hidden_layers
    layers = layers_of(model)  # Fewer than `depth` if layers are shared.
    _check_one_stack(model, layers)
    if count > depth:
        raise UserError(
            f"freeze_layers is {count}, but the model has {depth} layers. Lower freeze_layers."
        )
    choices = [each for each in range(depth + 1) if each * len(layers) % depth == 0]
    if count not in choices:
        raise UserError(
            f"freeze_layers is {count}, but the layers of this {model.config.model_type} share "
            "their weights, so the lowest cannot stay while the others learn. Choose from "
            f"{', '.join(map(str, choices))}; 0 freezes the embeddings alone."
        )
    model.base_model.requires_grad_(False)
    layers[count * len(layers) // depth :].requires_grad_(True)
    for name, part in model.base_model.named_children():
        if name in ABOVE_THE_LAYERS:
            part.requires_grad_(True)


def _check_one_stack(model: Any, layers: nn.ModuleList) -> None:
    """Refuse a model whose layers are in several lists, as XLM's and Funnel's are."""
    within = set(layers.modules())
    lists = [each for each in model.base_model.modules() if isinstance(each, nn.ModuleList)]
    has_others = any(each not in within and len(each) == len(layers) for each in lists)
    if has_others or isinstance(layers[0], nn.ModuleList):
        raise UserError(
            f"the layers of {model.config.model_type} are not one stack, so the lowest cannot be "
            "told apart. Leave freeze_layers out."
        )


@contextmanager
def only_layers(model: Any, kept: slice, states: Tensor | None = None) -> Iterator[None]:
    """Make a model run only these layers, on `states` in place of its embeddings if given.

    Its family must have a plain stack.
    """
    stack = layers_of(model)
    modules = stack._modules
    hook = model.base_model.embeddings.register_forward_hook(lambda *_: states)
    stack._modules = stack[kept]._modules
    try:
        yield
    finally:
        stack._modules = modules
        hook.remove()


def checkpoint_activations(model: Any) -> None:
    """Make each layer store only its input, and recompute the rest in the backward pass."""
    if not model.supports_gradient_checkpointing:
        for layer in layers_of(model):
            layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
        return
    # Later versions of transformers rename the method.
    enable = getattr(model, "activation_checkpointing_enable", None)
    (enable or model.gradient_checkpointing_enable)({"use_reentrant": False})
    # Enabling it makes the input require a gradient, which would run backward through frozen
    # layers.
    model.disable_input_require_grads()


def compile_each(model: Any) -> None:
    # All layers of a class share dynamo's limit of 8 graphs, past which they run uncompiled. Each
    # kind of layer needs a graph for each row length, in training and again in validation.
    dynamo = torch._dynamo.config
    dynamo.recompile_limit = max(dynamo.recompile_limit, MOST_GRAPHS)
    for layer in layers_of(model):
        layer.compile()
