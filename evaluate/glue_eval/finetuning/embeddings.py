"""Speed up CPU fine-tuning by training only the word embeddings that the training rows use.

The others get no gradient, yet in a small model they are most of the weights, and every step would
clip, update and average them. The result is unchanged.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import embedding

from backbones.families import FAMILIES


@contextmanager
def only_used_rows(model: Any, token_ids: np.ndarray) -> Iterator[None]:
    """Temporarily restrict the model's trainable word embeddings to these tokens."""
    # Other architectures may use their embedding table for more than look-ups.
    if model.device.type != "cpu" or model.config.model_type not in FAMILIES:
        yield
        return
    table = model.get_input_embeddings()
    used = _UsedRows(table, token_ids)
    model.set_input_embeddings(used)
    yield
    trained, decay = used.weight.detach().split(len(used.ids))
    table.weight.detach().mul_(decay).index_copy_(0, used.ids, trained)
    model.set_input_embeddings(table)


class _UsedRows(nn.Module):
    def __init__(self, table: nn.Embedding, token_ids: np.ndarray) -> None:
        super().__init__()
        self.full_table = table.weight.detach()
        self.ids = torch.from_numpy(np.unique(token_ids[token_ids != table.padding_idx])).long()
        self.places = torch.full([len(self.full_table)], -1)  # Each token's row in `weight`.
        self.places[self.ids] = torch.arange(len(self.ids))
        # No token reads the last row, so it records what weight decay does to the unused ones.
        ones = torch.ones_like(self.full_table[:1])
        self.weight = nn.Parameter(torch.cat([self.full_table[self.ids], ones]))

    def forward(self, ids: Tensor) -> Tensor:
        places = self.places[ids]
        rows = embedding(places.clamp(min=0), self.weight)
        unused = places < 0
        rows[unused] = self.full_table[ids[unused]] * self.weight[-1].detach()
        return rows
