"""Run DeBERTa's base model on packed rows.

Its forward pass accepts only a padding mask, and the convolution in v2 models would mix
neighbouring examples. We therefore call its modules directly.
"""

from typing import Any

import torch.nn.functional as F
from torch import Tensor
from transformers.activations import ACT2FN

from backbones.attention.dense import same_example


def run_packed(trunk: Any, owners: Tensor, inputs: dict[str, Any]) -> Tensor:
    encoder, allowed = trunk.encoder, same_example(owners)
    states = embedded = trunk.embeddings(**inputs)
    relative = {
        "relative_pos": encoder.get_rel_pos(states),
        "rel_embeddings": encoder.get_rel_embedding(),
    }
    for number, layer in enumerate(encoder.layer):
        states = layer(states, allowed, **relative)[0]
        if number == 0 and (block := encoder.conv) is not None:
            mixed = ACT2FN[block.conv_act](block.dropout(_convolve(block.conv, embedded, owners)))
            states = block.LayerNorm(states + mixed)
    return states


def _convolve(conv: Any, states: Tensor, owners: Tensor) -> Tensor:
    """Apply the convolution one tap at a time, masking the tokens of other examples."""
    (reach,), length, total = conv.padding, owners.shape[1], conv.bias[:, None]
    channels, neighbours = F.pad(states.mT, (reach, reach)), F.pad(owners, (reach, reach))
    for tap, weight in enumerate(conv.weight.split(1, 2)):
        at = slice(tap, tap + length)
        total = total + F.conv1d(
            channels[..., at] * (neighbours[:, at] == owners)[:, None], weight, groups=conv.groups
        )
    return total.mT
