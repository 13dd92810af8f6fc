"""The losses on the pooled vectors of queries and passages."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from backbones.embedder import later_modules
from pretrain.tasks.groups import GroupHead, SlotTable
from pretrain.tasks.heads import Backbone, Head


class NoLoss(Head):
    """Freezes the encoder. Its one weight exists because an optimiser needs something to step."""

    def __init__(self, encoder: Backbone) -> None:
        super().__init__()
        encoder.requires_grad_(False)
        self.unused = nn.Parameter(torch.zeros(()))

    def forward(self, outputs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        return self.unused * 0, labels


class InfoNCE(GroupHead):
    """Contrastive loss in which each query's negatives are the other passages of the step.

    The labels are a group's slot, its key, and a hash of each passage. The predictions are whether
    the query ranked its own passage first, and the probability of that by chance.
    """

    def __init__(
        self, encoder: Backbone, rows_per_group: int, groups_per_row: int, temperature: float
    ) -> None:
        super().__init__(rows_per_group, groups_per_row)
        self.later = later_modules(encoder.model.side_files).requires_grad_(False)
        self.temperature = temperature

    def vectors(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return F.normalize(self.later(outputs).float(), dim=-1)

    def compare(self, table: SlotTable) -> tuple[Tensor, Tensor]:
        assert table.labels is not None
        filled, keys, hashes = table.labels[:, 0] == 1, table.labels[:, 1], table.labels[:, 2:]
        queries, passages = table.vectors[:, 0], table.vectors[:, 1:]
        # These are (queries, groups, passages per group). Each group's first is the positive.
        logits = torch.einsum("qw,gpw->qgp", queries, passages) / self.temperature
        is_answer = (hashes == hashes[:, :1, None]) | ~filled[:, None]
        is_answer[:, :, 0] |= keys == keys[:, None]
        own = logits[:, :, 0].diagonal()
        negatives = logits.masked_fill(is_answer, -torch.inf).flatten(1)
        choices = torch.cat([own[:, None], negatives], 1)
        losses = -choices.log_softmax(1)[:, 0] * filled
        is_right = own > negatives.amax(1)
        return losses, torch.stack([is_right.float(), 1 / choices.isfinite().sum(1)], 1)


class CandidateOrder(Head):
    """KL divergence between the teacher's and the student's distributions over candidates.

    The outputs are the vectors of a query and its candidate passages. The labels are the teacher's
    scores.
    """

    def __init__(self, encoder: Backbone, temperature: float) -> None:
        super().__init__()
        self.later = later_modules(encoder.model.side_files).requires_grad_(False)
        self.temperature = temperature

    def forward(self, outputs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        vectors = F.normalize(self.later(outputs).float(), dim=-1)
        logits = (vectors[:, :1] * vectors[:, 1:]).sum(2) / self.temperature
        loss = F.kl_div(logits.log_softmax(1), labels.softmax(1), reduction="sum")
        agrees = (logits.argmax(1) == labels.argmax(1)).float()
        return loss, torch.stack([agrees, torch.full_like(agrees, 1 / labels.shape[1])], 1)
