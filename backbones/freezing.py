"""Leaves the lower part of an encoder out of training, and so out of the backward pass."""

from typing import Any

from backbones.families import family_of
from data_utils.support.errors import UserError

ABOVE_THE_LAYERS = ("pooler", "final_norm")


def freeze(model: Any, count: int) -> None:
    """The embeddings, with a decoder that is tied to them, and the lowest `count` layers.

    Tables of relative positions feed every layer, so they count as embeddings.
    """
    config, trunk, family = model.config, model.base_model, family_of(model.config)
    depth, layers = config.num_hidden_layers, trunk.get_submodule(family.layers)
    if count > depth:
        raise UserError(
            f"freeze_layers is {count}, but the model has {depth} layers. Lower freeze_layers."
        )
    if count * len(layers) % depth:
        choices = ", ".join(str(n) for n in range(depth + 1) if n * len(layers) % depth == 0)
        raise UserError(
            f"freeze_layers is {count}, but the layers of this {config.model_type} share their weights, so the lowest "
            f"cannot stay while the others learn. Choose from {choices}; 0 freezes the embeddings alone."
        )
    trunk.requires_grad_(False)
    frozen = count * len(layers) // depth
    for part in [*layers[frozen:], *(getattr(trunk, name, None) for name in ABOVE_THE_LAYERS)]:
        if part is not None:
            part.requires_grad_(True)
