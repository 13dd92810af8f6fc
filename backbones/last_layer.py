"""After the last attention no token affects another, so the rest of that layer can skip what nothing reads."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from backbones.families import FAMILIES

Keep = Callable[
    [Tensor], Tensor
]  # from the states of all tokens to those that are read, both (rows, tokens, width)


def skip_unread(model: Any, keep: Keep | None = None) -> bool:
    """Whether the model now gives only the outputs that `keep` picks. A call of the model may pass its own `keep`."""
    family = FAMILIES.get(model.config.model_type)
    if not family or not family.has_bert_layers:
        return False
    block = model.base_model.get_submodule(family.layers)[-1].attention
    block.forward = partial(_attend, block, keep=keep)
    return True


def first_token(states: Tensor) -> Tensor:
    """All that the sequence classifiers of the families with BERT's layers read."""
    return states[:, :1]


def _attend(
    block: Any, states: Tensor, mask: Tensor | None, keep: Keep | None, **options: Any
) -> tuple[Tensor, Any]:
    mixed, weights = block.self(states, attention_mask=mask, **options)
    return block.output(keep(mixed), keep(states)) if keep else block.output(mixed, states), weights
