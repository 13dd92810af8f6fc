"""The modules of replaced-token detection: a generator that fills the masks, and a detector."""

import copy

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import ElectraConfig

from backbones.backbone import Backbone
from backbones.vocabulary_loss import compute_dtype, vocabulary_loss
from data_utils.support.errors import UserError
from pretrain.tasks.heads import Head, linear
from pretrain.tasks.inputs import Inputs

HEAD_WIDTH = 64
LONGEST_ROW = 8192  # of the generator for an encoder that has no limit
BLOCK = 128  # tokens of the vocabulary
# The masked positions that are sampled at once.
CPU_CHUNK = 128
GPU_CHUNK = 4096


def narrower(encoder: Backbone, share: float) -> Backbone:
    """Returns ELECTRA's generator: as deep as the encoder, and with the same embeddings."""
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
            max_position_embeddings=getattr(config, "max_position_embeddings", LONGEST_ROW),
            pad_token_id=getattr(config, "pad_token_id", None),
        )
    )
    embeddings = getattr(encoder.model.base_model, "embeddings", None)
    positions = getattr(embeddings, "position_embeddings", None)
    # A table with a padding row counts positions from another place, so it is not shared.
    is_alike = positions is not None and positions.weight.shape[1] == encoder.embedding_width
    if positions is not None and is_alike and positions.padding_idx is None:
        generator.model.base_model.embeddings.position_embeddings = positions
    return _sharing_words(encoder, generator)


def shallower(encoder: Backbone, share: float) -> Backbone:
    """Returns DeBERTa-v3's generator: like the encoder, with fewer layers."""
    config = copy.deepcopy(encoder.model.config)
    config.num_hidden_layers = max(round(share * config.num_hidden_layers), 1)
    if getattr(config, "layer_types", None):
        config.layer_types = config.layer_types[: config.num_hidden_layers]
    return _sharing_words(encoder, encoder.companion(config))


def pretrained(encoder: Backbone, source: str) -> Backbone:
    """Returns a trained generator, which keeps its own embeddings."""
    generator = encoder.companion(source)
    its_size = generator.model.config.vocab_size
    our_size = encoder.model.config.vocab_size
    if its_size != our_size:
        raise UserError(
            f"rtd_generator {source} has {its_size:,} tokens, and the encoder {our_size:,}. "
            "Give one with the encoder's vocabulary, or leave it out for a new one."
        )
    return generator


def _sharing_words(encoder: Backbone, generator: Backbone) -> Backbone:
    words = encoder.model.get_input_embeddings()
    generator.model.set_input_embeddings(words)
    generator.model.get_output_embeddings().weight = words.weight
    return generator


class Detector(Head):
    """Has the generator fill the masks, and tells from each output whether it was replaced."""

    barred: Tensor  # added to the generator's logits, so that special tokens are never sampled

    def __init__(self, encoder: Backbone, generator: Backbone, is_text: np.ndarray) -> None:
        super().__init__()
        self.generator = generator
        self.layers = encoder.replaced_token_head() or nn.Sequential(
            linear(encoder.width, encoder.width), nn.GELU(), linear(encoder.width, 1)
        )
        barred = torch.full((generator.model.config.vocab_size,), -torch.inf)
        barred[np.flatnonzero(is_text)] = 0
        self.register_buffer("barred", barred, persistent=False)

    def before(self, inputs: Inputs) -> dict[str, Tensor]:
        return self.fill(inputs, self.generator.model.get_output_embeddings().weight, None)

    def fill(self, inputs: Inputs, table: Tensor, embeddings: Tensor | None) -> dict[str, Tensor]:
        """Puts samples at the masked positions, labels the replaced ones, and returns MLM's loss.

        `table` is the generator's output embeddings, and `embeddings` its input, if not its own.
        """
        # `nonzero` would make the host wait for a count that it already has.
        unmasked = inputs.labels[:, 0].isnan().int()
        masked = unmasked.argsort(stable=True)[: inputs.counts["generator"]]
        at = inputs.reads[masked, 0]
        originals = inputs.labels[masked, 0].long()
        draws = inputs.labels[masked, 1:]

        rows = (inputs.ids, inputs.types, inputs.positions, inputs.owners)
        reads = F.pad(at, (1, 0))  # an encoder cannot run on no positions at all
        outputs = self.generator(*rows, reads, embeddings=embeddings, offsets=inputs.offsets)
        features = self.generator.mlm_transform(outputs[1:])
        bias = self.generator.model.get_output_embeddings().bias
        barring_bias = self.barred if bias is None else bias + self.barred
        samples = sample(features, table, barring_bias, draws)

        inputs.ids = inputs.ids.flatten().index_copy(0, at, samples).view_as(inputs.ids)
        replaced = (samples != originals).float()
        inputs.labels = draws.new_zeros(len(inputs.labels)).index_copy(0, masked, replaced)
        return {"generator": vocabulary_loss(features, table, bias, originals)}

    def forward(self, outputs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        logits = self.layers(outputs[:, 0]).flatten().float()
        return F.binary_cross_entropy_with_logits(logits, labels, reduction="sum"), logits


class Disentangled(Detector):
    """DeBERTa-v3's sharing: the encoder embeds as the generator does, detached, plus a difference.

    The encoder's table always holds that sum, so other tasks, checkpoints and exports need know
    nothing of this. The generator's table is the encoder's less the difference, and each update to
    the difference is added to the encoder's.
    """

    after_skipped_steps = True  # the difference has not moved then, so nothing is added

    def __init__(self, encoder: Backbone, generator: Backbone, is_text: np.ndarray) -> None:
        super().__init__(encoder, generator, is_text)
        words = encoder.model.get_input_embeddings().weight
        self.difference = nn.Parameter(torch.zeros_like(words), words.requires_grad)
        self.added: Tensor | None = None  # the difference that the encoder's table holds

    def before(self, inputs: Inputs) -> dict[str, Tensor]:
        if self.added is None:
            self.added = self.difference.detach().clone()
        table = self.generator.model.get_input_embeddings().weight - self.added
        losses = self.fill(inputs, table, F.embedding(inputs.ids, table))
        shared = F.embedding(inputs.ids, table.detach())
        inputs.embeddings = shared + F.embedding(inputs.ids, self.difference)
        return losses

    def after_step(self) -> None:
        if self.added is not None:
            self.generator.model.get_input_embeddings().weight.add_(self.difference - self.added)
        self.added = None


@torch.no_grad()
def sample(features: Tensor, table: Tensor, bias: Tensor, draws: Tensor) -> Tensor:
    """Returns a token for each row of `features`, sampled at temperature 1.

    Each has two `draws` in (0, 1]: one picks a block of the vocabulary, and one a token within it.
    That costs far less than a running sum over all tokens, and rounding seldom tips a choice.
    """
    spare = -len(table) % BLOCK
    table = F.pad(table.to(compute_dtype(features.device)), (0, 0, 0, spare))
    bias = F.pad(bias, (0, spare), value=-torch.inf)
    size = CPU_CHUNK if features.is_cpu else GPU_CHUNK
    samples = []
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
