"""The modules of replaced-token detection: a generator that fills the masks, and a head that tells its samples."""

import copy

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import ElectraConfig

from backbones.encoder import Encoder
from backbones.vocabulary_loss import vocabulary_loss
from data_utils.support.errors import UserError
from pretrain.tasks.base import Inputs
from pretrain.tasks.heads import linear

HEAD_WIDTH = 64
BLOCK = 128  # tokens of the vocabulary
CPU_CHUNK, GPU_CHUNK = 128, 4096  # masked positions that are sampled at once


def narrower(encoder: Encoder, share: float) -> Encoder:
    """ELECTRA's generator: as deep as the encoder, with its token embeddings and, if they are plain, its positions."""
    config = encoder.model.config
    heads = max(round(share * encoder.width) // HEAD_WIDTH, 1)
    width = max(round(share * encoder.width / heads / 8), 1) * 8 * heads
    generator = encoder.companion(
        ElectraConfig(
            vocab_size=config.vocab_size,
            embedding_size=encoder.embedding_width,
            hidden_size=width,
            intermediate_size=4 * width,
            num_attention_heads=heads,
            num_hidden_layers=config.num_hidden_layers,
            max_position_embeddings=config.max_position_embeddings,
            pad_token_id=config.pad_token_id,
        )
    )
    positions = getattr(encoder.model.base_model.embeddings, "position_embeddings", None)
    if (
        positions is not None and positions.padding_idx is None
    ):  # with a padding row, they count from another place
        generator.model.base_model.embeddings.position_embeddings = positions
    return _sharing_words(encoder, generator)


def shallower(encoder: Encoder, share: float) -> Encoder:
    """DeBERTa-v3's generator: like the encoder, with fewer layers."""
    config = copy.deepcopy(encoder.model.config)
    config.num_hidden_layers = max(round(share * config.num_hidden_layers), 1)
    if getattr(config, "layer_types", None):
        config.layer_types = config.layer_types[: config.num_hidden_layers]
    return _sharing_words(encoder, encoder.companion(config))


def pretrained(encoder: Encoder, source: str) -> Encoder:
    """It keeps the embeddings that it was trained with."""
    generator = encoder.companion(source)
    if (its := generator.model.config.vocab_size) != (ours := encoder.model.config.vocab_size):
        raise UserError(
            f"rtd_generator {source} has {its:,} tokens, and the encoder {ours:,}. Give one with the encoder's "
            "vocabulary, or leave it out for a new one."
        )
    return generator


def _sharing_words(encoder: Encoder, generator: Encoder) -> Encoder:
    words = encoder.model.get_input_embeddings()
    generator.model.set_input_embeddings(words)
    generator.model.get_output_embeddings().weight = words.weight
    return generator


class Detector(nn.Module):
    barred: Tensor  # added to the logits: special tokens are never sampled

    def __init__(self, encoder: Encoder, generator: Encoder, is_text: np.ndarray) -> None:
        super().__init__()
        self.generator, width = generator, encoder.width
        self.layers = encoder.replaced_token_head() or nn.Sequential(
            linear(width, width), nn.GELU(), linear(width, 1)
        )
        barred = torch.full((generator.model.config.vocab_size,), -torch.inf)
        barred[np.flatnonzero(is_text)] = 0
        self.register_buffer("barred", barred, persistent=False)

    def before(self, inputs: Inputs) -> dict[str, Tensor]:
        return self.fill(inputs, self.generator.model.get_output_embeddings().weight, None)

    def fill(self, inputs: Inputs, table: Tensor, embeddings: Tensor | None) -> dict[str, Tensor]:
        """Put the generator's samples at the masked positions, and label the ones that differ from the original."""
        # `nonzero` would make the host wait for a count that it already has.
        unmasked = inputs.labels[:, 0].isnan().int()
        masked = unmasked.argsort(stable=True)[: inputs.counts["generator"]]
        at, original, draws = (
            inputs.reads[masked, 0],
            inputs.labels[masked, 0].long(),
            inputs.labels[masked, 1:],
        )
        reads = F.pad(at, (1, 0))  # an encoder cannot run on no positions at all
        outputs = self.generator(
            inputs.ids, inputs.types, inputs.positions, inputs.owners, reads, embeddings=embeddings
        )
        features, bias = (
            self.generator.mlm_transform(outputs[1:]),
            self.generator.model.get_output_embeddings().bias,
        )
        samples = sample(
            features, table, self.barred if bias is None else bias + self.barred, draws
        )
        inputs.ids = inputs.ids.flatten().index_copy(0, at, samples).view_as(inputs.ids)
        inputs.labels = draws.new_zeros(len(inputs.labels)).index_copy(
            0, masked, (samples != original).float()
        )
        return {"generator": vocabulary_loss(features, table, bias, original)}

    def forward(self, outputs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        logits = self.layers(outputs[:, 0]).flatten().float()
        return F.binary_cross_entropy_with_logits(logits, labels, reduction="sum"), logits


class Disentangled(Detector):
    """DeBERTa-v3's sharing: the encoder's embeddings are the generator's, detached, plus a difference.

    The encoder's table always holds that sum, so other tasks, checkpoints and exports need know nothing of this. The
    generator's table is the encoder's less the difference, and each update to the difference is added to the encoder's.
    """

    after_skipped_steps = True  # the difference has not moved then, so nothing is added

    def __init__(self, encoder: Encoder, generator: Encoder, is_text: np.ndarray) -> None:
        super().__init__(encoder, generator, is_text)
        words = encoder.model.get_input_embeddings().weight
        self.difference = nn.Parameter(torch.zeros_like(words), words.requires_grad)
        self.added: Tensor | None = None  # the difference that the encoder's table holds

    def before(self, inputs: Inputs) -> dict[str, Tensor]:
        words = self.generator.model.get_input_embeddings().weight
        if self.added is None:
            self.added = self.difference.detach().clone()
        table = words - self.added
        losses = self.fill(inputs, table, F.embedding(inputs.ids, table))
        inputs.embeddings = F.embedding(inputs.ids, table.detach()) + F.embedding(
            inputs.ids, self.difference
        )
        return losses

    def after_step(self) -> None:
        if self.added is not None:
            self.generator.model.get_input_embeddings().weight.add_(self.difference - self.added)
        self.added = None


@torch.no_grad()
def sample(features: Tensor, table: Tensor, bias: Tensor, draws: Tensor) -> Tensor:
    """Tokens at temperature 1, from two numbers in (0, 1] each: one picks a block, and one a token within it.

    That costs far less than a running sum over the whole vocabulary, and rounding seldom tips a choice.
    """
    device, spare = features.device.type, -len(table) % BLOCK
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else table.dtype
    table, bias = (
        F.pad(table.to(dtype), (0, 0, 0, spare)),
        F.pad(bias, (0, spare), value=-torch.inf),
    )
    samples, size = [], CPU_CHUNK if device == "cpu" else GPU_CHUNK
    for chunk, drawn in zip(features.split(size), draws.split(size), strict=True):
        blocks = (F.linear(chunk, table) + bias).softmax(1).unflatten(1, (-1, BLOCK))
        block = _pick(blocks.sum(2), drawn[:, :1])
        within = blocks[torch.arange(len(block), device=block.device), block]
        samples.append(block * BLOCK + _pick(within, drawn[:, 1:]))
    return torch.cat(samples)


def _pick(weights: Tensor, draws: Tensor) -> Tensor:
    """Weights that are not finite give 0, so that such a step is skipped like any other."""
    sums = weights.cumsum(1)
    return (sums < draws * sums[:, -1:]).sum(1)
