"""Blends a learning-rate cycle's last weights with its first, so that the model forgets less.

Near the first weights, the loss on the text that a model knew grows as the square of the distance,
while the loss on the new text is nearly flat around the last. So going part of the way back undoes
much of the forgetting for little of the gain (WiSE-FT; Wortsman et al., 2022).
"""

from collections.abc import Callable

import torch
from torch import Tensor

from pretrain.training.model import Model

SHARES = (0.5, 0.6, 0.7, 0.8, 0.9)  # of the last weights, in the order in which they are tried


def encoder_weights(model: Model) -> dict[str, Tensor]:
    """Return a copy, on the host, of the encoder's trained weights."""
    named = model.encoder.named_parameters()
    return {name: one.detach().to("cpu", copy=True) for name, one in named if one.requires_grad}


def blend_back(
    model: Model, first: dict[str, Tensor], cost: float, held_out_loss: Callable[[], float]
) -> float:
    """Go as far back to `first` as gives up at most the share `cost` of the held-out gain.

    Returns the share of the last weights in the blend. If it is interrupted, those stay.
    """
    last = encoder_weights(model)

    def set_share(share: float) -> None:
        for name in first.keys() & last.keys():
            blend = first[name].lerp(last[name], share)
            with torch.no_grad():
                model.encoder.get_parameter(name).copy_(blend)

    def loss_at(share: float) -> float:
        set_share(share)
        return held_out_loss()

    chosen = 1.0
    try:
        unblended = held_out_loss()
        highest = unblended + cost * max(loss_at(0) - unblended, 0)
        chosen = next((share for share in SHARES if loss_at(share) <= highest), 1.0)
    finally:
        set_share(chosen)
    return chosen
