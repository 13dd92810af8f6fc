"""The interface of a task head, and the heads that most tasks share."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from backbones.backbone import Backbone as Backbone
from backbones.vocabulary_loss import vocabulary_loss
from pretrain.tasks.inputs import Inputs


class Head(nn.Module):
    """A task's trainable module. Any torch module with the same `forward` also works."""

    # If true, `after_step` also runs after a skipped update, which avoids a host sync.
    after_skipped_steps = False

    def before(self, inputs: Inputs) -> dict[str, Tensor]:
        """Run before the encoder, optionally changing `inputs`. Return any extra summed losses."""
        return {}

    def forward(self, outputs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Return the summed loss and the predictions, given outputs of (targets, k, width)."""
        raise NotImplementedError

    def after_step(self) -> None:
        """Run without gradient after each update that trained the task."""


def linear(inputs: int, outputs: int) -> nn.Linear:
    """Return a layer with BERT's initial weights."""
    layer = nn.Linear(inputs, outputs)
    nn.init.normal_(layer.weight, std=0.02)
    nn.init.zeros_(layer.bias)
    return layer


def hidden_layer(inputs: int, width: int) -> nn.Sequential:
    return nn.Sequential(linear(inputs, width), nn.GELU(), nn.LayerNorm(width))


def mlp(inputs: int, width: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(hidden_layer(inputs, width), linear(width, outputs))


class Classifier(Head):
    """Predict a class from `reads` outputs, through a small network or the given `layers`."""

    def __init__(
        self,
        encoder: Backbone,
        classes: int,
        reads: int = 1,
        layers: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        super().__init__()
        self.layers = layers or mlp(reads * encoder.width, encoder.width, classes)

    def forward(self, outputs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        logits = self.layers(outputs.flatten(1)).float()
        return F.cross_entropy(logits, labels.long(), reduction="sum"), logits.argmax(1)


class SkewedClassifier(Head):
    """Predict class probabilities. The bias is initialised to the log of the priors, `shares`."""

    def __init__(self, encoder: Backbone, shares: Sequence[float]) -> None:
        super().__init__()
        self.layers = mlp(encoder.width, encoder.width, len(shares))
        self.layers[-1].bias.data = torch.tensor(shares, dtype=torch.float32).log()

    def forward(self, outputs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        logits = self.layers(outputs[:, 0]).float()
        return F.cross_entropy(logits, labels.long(), reduction="sum"), logits.detach().softmax(1)


class Regressor(Head):
    """Predict a number. The loss is the squared error of (label - centre) / scale."""

    def __init__(self, encoder: Backbone, scale: float, centre: float = 0.0) -> None:
        super().__init__()
        self.layers = mlp(encoder.width, encoder.width, 1)
        self.scale = scale
        self.centre = centre

    def forward(self, outputs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        standard = self.layers(outputs[:, 0])[:, 0].float()
        loss = F.mse_loss(standard, (labels - self.centre) / self.scale, reduction="sum")
        return loss, standard * self.scale + self.centre


class MaskedToken(Head):
    """The encoder's own MLM head, run only on the masked positions. It returns no predictions."""

    def __init__(self, encoder: Backbone) -> None:
        super().__init__()
        self.loss = encoder.mlm_loss  # A bound method, so the weights are not registered twice.

    def forward(self, outputs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        ids = labels[:, 0]
        return self.loss(outputs[:, 0], ids), ids[:0]


class SpanBoundaryHead(Head):
    """SpanBERT's head. Its labels are a token's id, and its offset within its span."""

    OFFSETS = 32  # Tokens further into a span share the last embedding.

    def __init__(self, encoder: Backbone) -> None:
        super().__init__()
        width = encoder.width
        self.embeddings = encoder.model.get_input_embeddings
        self.offsets = nn.Embedding(self.OFFSETS, width)
        self.layers = nn.Sequential(
            hidden_layer(3 * width, width), hidden_layer(width, encoder.embedding_width)
        )
        self.bias = nn.Parameter(torch.zeros(len(self.embeddings().weight)))

    def forward(self, outputs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        ids, offsets = labels.unbind(1)
        offset_vectors = self.offsets(offsets.clamp(max=self.OFFSETS - 1))
        features = self.layers(torch.cat([outputs.flatten(1), offset_vectors], 1))
        return vocabulary_loss(features, self.embeddings().weight, self.bias, ids), ids[:0]
