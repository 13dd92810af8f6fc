"""The tasks' heads and losses.

A head gets the encoder's outputs at the positions that its task reads, as (targets, k, hidden), and the labels. It
returns the sum of its targets' losses and its predictions.
"""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from backbones.encoder import Encoder
from backbones.vocabulary_loss import vocabulary_loss
from pretrain.tasks.groups import GroupHead

PROJECTION = 128


def linear(inputs: int, outputs: int) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    nn.init.normal_(layer.weight, std=0.02)
    nn.init.zeros_(layer.bias)
    return layer


def transform(inputs: int, width: int) -> nn.Sequential:
    return nn.Sequential(linear(inputs, width), nn.GELU(), nn.LayerNorm(width))


class Classifier(nn.Module):
    def __init__(
        self,
        encoder: Encoder,
        classes: int,
        reads: int = 1,
        borrowed: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        super().__init__()
        width = encoder.width
        self.layers = borrowed or nn.Sequential(
            transform(reads * width, width), linear(width, classes)
        )

    def forward(self, outputs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        logits = self.layers(outputs.flatten(1)).float()
        return F.cross_entropy(logits, labels.long(), reduction="sum"), logits.argmax(1)


class Odds(Classifier):
    """Predicts each class's probability, and starts from the classes' shares."""

    def __init__(self, encoder: Encoder, shares: Sequence[float]) -> None:
        super().__init__(encoder, len(shares))
        assert isinstance(self.layers, nn.Sequential)
        self.layers[-1].bias.data = torch.tensor(shares, dtype=torch.float32).log()

    def forward(self, outputs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        logits = self.layers(outputs[:, 0]).float()
        return F.cross_entropy(logits, labels.long(), reduction="sum"), logits.detach().softmax(1)


class Regressor(nn.Module):
    def __init__(self, encoder: Encoder, scale: float, centre: float = 0.0) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            transform(encoder.width, encoder.width), linear(encoder.width, 1)
        )
        self.scale, self.centre = scale, centre

    def forward(self, outputs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        standard = self.layers(outputs[:, 0])[:, 0].float()
        loss = F.mse_loss(standard, (labels - self.centre) / self.scale, reduction="sum")
        return loss, standard * self.scale + self.centre


class MaskedToken(nn.Module):
    """The encoder's own MLM head, run on the masked positions alone. Its weights stay the encoder's."""

    def __init__(self, encoder: Encoder) -> None:
        super().__init__()
        self.transform, self.decoder = encoder.mlm_transform, encoder.model.get_output_embeddings

    def forward(self, outputs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        decoder, ids = self.decoder(), labels[:, 0]
        return vocabulary_loss(
            self.transform(outputs[:, 0]), decoder.weight, decoder.bias, ids
        ), ids[:0]


class SpanBoundary(nn.Module):
    OFFSETS = 32  # tokens further into a span share the last vector

    def __init__(self, encoder: Encoder) -> None:
        super().__init__()
        width, self.embeddings = encoder.width, encoder.model.get_input_embeddings
        self.offsets = nn.Embedding(self.OFFSETS, width)
        self.layers = nn.Sequential(
            transform(3 * width, width), transform(width, encoder.embedding_width)
        )
        self.bias = nn.Parameter(torch.zeros(len(self.embeddings().weight)))

    def forward(self, outputs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        ids, offsets = labels.unbind(1)
        features = torch.cat(
            [outputs.flatten(1), self.offsets(offsets.clamp(max=self.OFFSETS - 1))], 1
        )
        return vocabulary_loss(
            self.layers(features), self.embeddings().weight, self.bias, ids
        ), ids[:0]


class Contrast(GroupHead):
    def __init__(self, encoder: Encoder, group: int, temperature: float) -> None:
        super().__init__(group)
        self.projection, self.temperature = linear(encoder.width, PROJECTION), temperature

    def vectors(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return F.normalize(self.projection(outputs).float(), dim=-1)

    def compare(self, vectors: Tensor) -> tuple[Tensor, Tensor]:
        groups = self.groups()
        size = len(groups[0])
        pairs = torch.arange(len(vectors), device=vectors.device)
        firsts = (pairs // size * size).clamp(max=len(vectors) - size)
        candidates = torch.stack([vectors[group.start : group.stop, 1] for group in groups])
        queries = F.pad(vectors[:, 0], (0, 0, 0, len(groups) * size - len(vectors))).view_as(
            candidates
        )
        logits = (queries @ candidates.mT).flatten(0, 1)[: len(vectors)].float() / self.temperature
        correct = (logits.argmax(1) == pairs - firsts).float()
        losses = F.cross_entropy(logits, pairs - firsts, reduction="none")
        return losses, torch.stack([correct, torch.full_like(correct, 1 / size)], 1)


class TokenContrast(Contrast):
    """Reads both rows of a pair; after the pair's number, the labels say which positions are its tokens."""

    def __init__(self, encoder: Encoder, group: int, temperature: float) -> None:
        super().__init__(encoder, group, temperature)
        self.token = linear(encoder.width, PROJECTION)

    def vectors(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """For each row its [CLS] and its partner's mean token, so that their product is a mean of cosines."""
        rows, is_token = (
            outputs.unflatten(1, (2, -1)),
            labels[:, 1:].unflatten(1, (2, -1))[..., None],
        )
        tokens = (F.normalize(self.token(rows).float(), dim=-1) * is_token).sum(2) / is_token.sum(
            2
        ).clamp(min=1)
        return torch.stack([super().vectors(rows[:, :, 0], labels), tokens.flip(1)], 2)

    def compare(self, vectors: Tensor) -> tuple[Tensor, Tensor]:
        forward, backward = super().compare(vectors[:, 0]), super().compare(vectors[:, 1])
        return (forward[0] + backward[0]) / 2, (forward[1] + backward[1]) / 2
