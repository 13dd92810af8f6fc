"""Skip unread tokens after the last attention, where tokens no longer affect each other."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from backbones.families import FAMILIES
from backbones.layers import layers_of

# Selects the states that are read. Its input and its result are (rows, tokens, width).
Keep = Callable[[Tensor], Tensor]


def skip_unread(model: Any, keep: Keep | None = None) -> bool:
    """Make the model output only the states that `keep` selects. Return whether it supports that.

    A call of the model may pass its own `keep`.
    """
    family = FAMILIES.get(model.config.model_type)
    if not family or not family.has_bert_layers:
        return False
    block: Any = layers_of(model)[-1].attention
    block.forward = partial(_attend, block, keep=keep)
    return True


def first_token(states: Tensor) -> Tensor:
    """Return the first token's state, which is all that a BERT-style classifier reads."""
    return states[:, :1]


def _attend(
    block: Any, states: Tensor, mask: Tensor | None, keep: Keep | None, **options: Any
) -> tuple[Tensor, Any]:
    mixed, weights = block.self(states, attention_mask=mask, **options)
    if keep:
        return block.output(keep(mixed), keep(states)), weights
    return block.output(mixed, states), weights
