"""On a CPU, trains only the word embeddings that a task's training rows use.

The others get no gradient. Yet in a small model they are most of the weights, and each step would
clip, update and average them all. The result is the same.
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
    """Within this block, the model's parameters hold only the embeddings of these tokens."""
    # Other architectures may do more with their table than look rows up.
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
        self.whole = table.weight.detach()
        self.ids = torch.from_numpy(np.unique(token_ids[token_ids != table.padding_idx])).long()
        self.places = torch.full([len(self.whole)], -1)  # Each token's row in `weight`.
        self.places[self.ids] = torch.arange(len(self.ids))
        # No token reads the last row, so it records what weight decay does to the unused ones.
        ones = torch.ones_like(self.whole[:1])
        self.weight = nn.Parameter(torch.cat([self.whole[self.ids], ones]))

    def forward(self, ids: Tensor) -> Tensor:
        places = self.places[ids]
        rows = embedding(places.clamp(min=0), self.weight)
        unused = places < 0
        rows[unused] = self.whole[ids[unused]] * self.weight[-1].detach()
        return rows
