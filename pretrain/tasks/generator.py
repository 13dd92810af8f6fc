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
DEFAULT_MAX_LENGTH = 8192  # The generator's maximum length, if the encoder has no limit.
BLOCK = 128  # `sample` splits the vocabulary into blocks of this size.
# The number of masked positions that are sampled at once.
CPU_CHUNK = 128
GPU_CHUNK = 4096


def narrow_generator(encoder: Backbone, fraction: float) -> Backbone:
    """Return ELECTRA's generator: as deep as the encoder, and with the same embeddings."""
    config = encoder.model.config
    heads = max(round(fraction * encoder.width) // HEAD_WIDTH, 1)
    width = max(round(fraction * encoder.width / heads / 8), 1) * 8 * heads
    generator = encoder.companion(
        ElectraConfig(
            vocab_size=config.vocab_size,
            embedding_size=encoder.embedding_width,
            hidden_size=width,
            intermediate_size=4 * width,
            num_attention_heads=heads,
            num_hidden_layers=config.num_hidden_layers,
            max_position_embeddings=getattr(config, "max_position_embeddings", DEFAULT_MAX_LENGTH),
            pad_token_id=getattr(config, "pad_token_id", None),
        )
    )
    embeddings = getattr(encoder.model.base_model, "embeddings", None)
    positions = getattr(embeddings, "position_embeddings", None)
    # An embedding with a padding row numbers positions from an offset, so it is not shared.
    same_width = positions is not None and positions.weight.shape[1] == encoder.embedding_width
    if positions is not None and same_width and positions.padding_idx is None:
        generator.model.base_model.embeddings.position_embeddings = positions
    return _tie_word_embeddings(encoder, generator)


def shallow_generator(encoder: Backbone, fraction: float) -> Backbone:
    """Return DeBERTa-v3's generator: like the encoder, with fewer layers."""
    config = copy.deepcopy(encoder.model.config)
    config.num_hidden_layers = max(round(fraction * config.num_hidden_layers), 1)
    if getattr(config, "layer_types", None):
        config.layer_types = config.layer_types[: config.num_hidden_layers]
    return _tie_word_embeddings(encoder, encoder.companion(config))


def pretrained_generator(encoder: Backbone, source: str) -> Backbone:
    """Return a trained generator, which keeps its own embeddings."""
    generator = encoder.companion(source)
    generator_size = generator.model.config.vocab_size
    encoder_size = encoder.model.config.vocab_size
    if generator_size != encoder_size:
        raise UserError(
            f"rtd_generator {source} has {generator_size:,} tokens, and the encoder "
            f"{encoder_size:,}. Give one with the encoder's vocabulary, or omit it for a new one."
        )
    return generator


def _tie_word_embeddings(encoder: Backbone, generator: Backbone) -> Backbone:
    words = encoder.model.get_input_embeddings()
    generator.model.set_input_embeddings(words)
    generator.model.get_output_embeddings().weight = words.weight
    return generator


class Detector(Head):
    """ELECTRA's discriminator head.

    It fills the masks with the generator before the encoder runs.
    """

    logit_mask: Tensor  # Added to the generator's logits: -inf for special tokens, and 0 otherwise.

    def __init__(self, encoder: Backbone, generator: Backbone, is_text: np.ndarray) -> None:
        super().__init__()
        self.generator = generator
        self.layers = encoder.replaced_token_head() or nn.Sequential(
            linear(encoder.width, encoder.width), nn.GELU(), linear(encoder.width, 1)
        )
        logit_mask = torch.full((generator.model.config.vocab_size,), -torch.inf)
        logit_mask[np.flatnonzero(is_text)] = 0
        self.register_buffer("logit_mask", logit_mask, persistent=False)

    def before(self, inputs: Inputs) -> dict[str, Tensor]:
        return self.fill(inputs, self.generator.model.get_output_embeddings().weight, None)

    def fill(self, inputs: Inputs, table: Tensor, embeddings: Tensor | None) -> dict[str, Tensor]:
        """Sample the masked tokens, label the replaced ones, and return the generator's MLM loss.

        `table` is the generator's output embeddings. `embeddings`, if given, replaces its input
        embeddings.
        """
        # `nonzero` would force a host sync, although the count is already known.
        unmasked = inputs.labels[:, 0].isnan().int()
        masked = unmasked.argsort(stable=True)[: inputs.counts["generator"]]
        at = inputs.reads[masked, 0]
        originals = inputs.labels[masked, 0].long()
        draws = inputs.labels[masked, 1:]

        rows = (inputs.ids, inputs.types, inputs.positions, inputs.owners)
        reads = F.pad(at, (1, 0))  # An encoder needs at least one position to read.
        outputs = self.generator(*rows, reads, embeddings=embeddings, offsets=inputs.offsets)
        features = self.generator.mlm_transform(outputs[1:])
        bias = self.generator.model.get_output_embeddings().bias
        masked_bias = self.logit_mask if bias is None else bias + self.logit_mask
        samples = sample(features, table, masked_bias, draws)

        inputs.ids = inputs.ids.flatten().index_copy(0, at, samples).view_as(inputs.ids)
        replaced = (samples != originals).float()
        inputs.labels = draws.new_zeros(len(inputs.labels)).index_copy(0, masked, replaced)
        return {"generator": vocabulary_loss(features, table, bias, originals)}

    def forward(self, outputs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        logits = self.layers(outputs[:, 0]).flatten().float()
        return F.binary_cross_entropy_with_logits(logits, labels, reduction="sum"), logits


class Disentangled(Detector):
    """DeBERTa-v3's gradient-disentangled embedding sharing.

    The encoder's embeddings are the generator's, detached, plus a learnt difference. The encoder's
    table always holds that sum, so other tasks, checkpoints and exports need no special handling.
    The generator's table is the encoder's minus the difference, and each update to the difference
    is added to the encoder's table.
    """

    after_skipped_steps = True  # A skipped step leaves the difference unchanged, so it adds zero.

    def __init__(self, encoder: Backbone, generator: Backbone, is_text: np.ndarray) -> None:
        super().__init__(encoder, generator, is_text)
        words = encoder.model.get_input_embeddings().weight
        self.difference = nn.Parameter(torch.zeros_like(words), words.requires_grad)
        self.added: Tensor | None = None  # The difference already included in the encoder's table.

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
    """Return a token for each row of `features`, sampled at temperature 1.

    Each has two `draws` in (0, 1]: one picks a block of the vocabulary, and one a token within it.
    That costs far less than a running sum over all tokens, and rounding seldom tips a choice.
    """
    padding = -len(table) % BLOCK
    table = F.pad(table.to(compute_dtype(features.device)), (0, 0, 0, padding))
    bias = F.pad(bias, (0, padding), value=-torch.inf)
    size = CPU_CHUNK if features.is_cpu else GPU_CHUNK
    samples = []
    for chunk, drawn in zip(features.split(size), draws.split(size), strict=True):
        blocks = (F.linear(chunk, table) + bias).softmax(1).unflatten(1, (-1, BLOCK))
        block = _pick(blocks.sum(2), drawn[:, :1])
        within = blocks[torch.arange(len(block), device=block.device), block]
        samples.append(block * BLOCK + _pick(within, drawn[:, 1:]))
    return torch.cat(samples)


def _pick(weights: Tensor, draws: Tensor) -> Tensor:
    """Sample by inverse CDF. Non-finite weights give index 0, and the step is skipped later."""
    sums = weights.cumsum(1)
    return (sums < draws * sums[:, -1:]).sum(1)
