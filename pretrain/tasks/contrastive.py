"""The heads of `rg` and `fs`: InfoNCE between a passage and its continuation."""

import torch
import torch.nn.functional as F
from torch import Tensor

from backbones.backbone import Backbone
from pretrain.tasks.groups import GroupHead, SlotTable
from pretrain.tasks.heads import linear

PROJECTION_WIDTH = 128


class Contrast(GroupHead):
    """InfoNCE on a pair's two [CLS] outputs. Predictions are (is correct, chance level)."""

    shares_labels = False

    def __init__(self, encoder: Backbone, candidates: int, temperature: float) -> None:
        super().__init__(rows_per_group=2, groups_per_row=1, candidates=candidates)
        self.projection = linear(encoder.width, PROJECTION_WIDTH)
        self.temperature = temperature

    def vectors(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return F.normalize(self.projection(outputs).float(), dim=-1)

    def compare(self, table: SlotTable) -> tuple[Tensor, Tensor]:
        return self.info_nce(table.vectors)

    def info_nce(self, pairs: Tensor) -> tuple[Tensor, Tensor]:
        """Given (slots, 2, width), classify each first vector's partner within its block."""
        blocks = self.blocks()
        size = len(blocks[0])
        candidates = torch.stack([pairs[block.start : block.stop, 1] for block in blocks])
        queries = F.pad(pairs[:, 0], (0, 0, 0, len(blocks) * size - self.slots)).view_as(candidates)
        logits = (queries @ candidates.mT).flatten(0, 1)[: self.slots] / self.temperature
        slots = torch.arange(self.slots, device=pairs.device)
        answers = slots - (slots // size * size).clamp(max=self.slots - size)
        correct = (logits.argmax(1) == answers).float()
        losses = F.cross_entropy(logits, answers, reduction="none")
        return losses, torch.stack([correct, torch.full_like(correct, 1 / size)], 1)


class TokenContrast(Contrast):
    """InfoNCE between each [CLS] output and the token outputs of the pair's other passage."""

    def __init__(self, encoder: Backbone, candidates: int, temperature: float) -> None:
        super().__init__(encoder, candidates, temperature)
        self.token = linear(encoder.width, PROJECTION_WIDTH)

    def vectors(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """Return (pairs, 2, 2, width): for each row, its [CLS] and its partner's mean token."""
        rows = outputs.unflatten(1, (2, -1))
        is_token = labels[:, 1:].unflatten(1, (2, -1))[..., None]
        # The dot product with a mean of unit vectors is the mean cosine.
        tokens = F.normalize(self.token(rows).float(), dim=-1) * is_token
        means = tokens.sum(2) / is_token.sum(2).clamp(min=1)
        return torch.stack([super().vectors(rows[:, :, 0], labels), means.flip(1)], 2)

    def compare(self, table: SlotTable) -> tuple[Tensor, Tensor]:
        first_losses, first_predictions = self.info_nce(table.vectors[:, 0])
        second_losses, second_predictions = self.info_nce(table.vectors[:, 1])
        return (first_losses + second_losses) / 2, (first_predictions + second_predictions) / 2
