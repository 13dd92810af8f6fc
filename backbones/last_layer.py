"""After the last attention no token affects another, so the rest can skip what nothing reads."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from backbones.families import FAMILIES
from backbones.layers import layers_of

# From the states of all tokens to those that are read. Both are (rows, tokens, width).
Keep = Callable[[Tensor], Tensor]


def skip_unread(model: Any, keep: Keep | None = None) -> bool:
    """Has the model give only the outputs that `keep` picks, and returns whether it can.

    A call of the model may pass its own `keep`.
    """
    family = FAMILIES.get(model.config.model_type)
    if not family or not family.has_bert_layers:
        return False
    block: Any = layers_of(model)[-1].attention
    block.forward = partial(_attend, block, keep=keep)
    return True


def first_token(states: Tensor) -> Tensor:
    """Returns all that the sequence classifiers of the families with BERT's layers read."""
    return states[:, :1]


def _attend(
    block: Any, states: Tensor, mask: Tensor | None, keep: Keep | None, **options: Any
) -> tuple[Tensor, Any]:
    mixed, weights = block.self(states, attention_mask=mask, **options)
    if keep:
        return block.output(keep(mixed), keep(states)), weights
    return block.output(mixed, states), weights
