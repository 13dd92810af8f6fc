"""What a head is, and the heads that most tasks share."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from backbones.backbone import Backbone as Backbone
from backbones.vocabulary_loss import vocabulary_loss
from pretrain.tasks.inputs import Inputs


class Head(nn.Module):
    """A task's trained part. Any torch module with such a `forward` will do as well."""

    # If set, `after_step` also follows an update that was skipped, and the host need not wait for
    # the device to learn whether it was.
    after_skipped_steps = False

    def before(self, inputs: Inputs) -> dict[str, Tensor]:
        """Runs before the encoder, and may alter `inputs`. Returns any further summed losses."""
        return {}

    def forward(self, outputs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the summed loss and the predictions, given outputs of (targets, k, width)."""
        raise NotImplementedError

    def after_step(self) -> None:
        """Runs without gradient after each update that trained the task."""


def linear(inputs: int, outputs: int) -> nn.Linear:
    """Returns a layer with BERT's initial weights."""
    layer = nn.Linear(inputs, outputs)
    nn.init.normal_(layer.weight, std=0.02)
    nn.init.zeros_(layer.bias)
    return layer


def hidden_layer(inputs: int, width: int) -> nn.Sequential:
    return nn.Sequential(linear(inputs, width), nn.GELU(), nn.LayerNorm(width))


def mlp(inputs: int, width: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(hidden_layer(inputs, width), linear(width, outputs))


class Classifier(Head):
    """Predicts a class from `reads` outputs, through a small network or the given `layers`."""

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
    """Predicts each class's probability, and starts from the classes' shares."""

    def __init__(self, encoder: Backbone, shares: Sequence[float]) -> None:
        super().__init__()
        self.layers = mlp(encoder.width, encoder.width, len(shares))
        self.layers[-1].bias.data = torch.tensor(shares, dtype=torch.float32).log()

    def forward(self, outputs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        logits = self.layers(outputs[:, 0]).float()
        return F.cross_entropy(logits, labels.long(), reduction="sum"), logits.detach().softmax(1)


class Regressor(Head):
    """Predicts a number. Its squared error is taken in units of `scale`, around `centre`."""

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
    """The encoder's own MLM head, run on the masked positions alone. It keeps no predictions."""

    def __init__(self, encoder: Backbone) -> None:
        super().__init__()
        self.loss = encoder.mlm_loss  # a method, so that the weights stay the encoder's

    def forward(self, outputs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        ids = labels[:, 0]
        return self.loss(outputs[:, 0], ids), ids[:0]


class SpanBoundary(Head):
    """SpanBERT's head. Its labels are a token's id, and its offset within its span."""

    OFFSETS = 32  # tokens further into a span share the last vector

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
