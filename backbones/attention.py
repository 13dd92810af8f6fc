"""Attention inside a stock model, through the function that transformers lets us register."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import eager_mask

from backbones import fast
from backbones.families import FAMILIES

NAME = "bulk_dropout"


def install(model: Any) -> None:
    """Let the model attend through our function, if its family is known to add no terms of its own to the scores."""
    if model.config.model_type in FAMILIES and not getattr(model.config, "is_decoder", False):
        model.set_attn_implementation(NAME)


def dense_mask(owners: Tensor, config: Any) -> Any:
    """Keeps packed examples apart. Always floats, since eager attention misreads booleans."""
    allowed = owners[:, None, :, None] == owners[:, None, None]
    mask = torch.where(allowed, 0.0, -torch.inf)
    if not FAMILIES[config.model_type].has_window:
        return mask
    # Given one mask for all layers, the model would drop its window.
    places = torch.arange(owners.shape[1], device=owners.device)
    near = (places[:, None] - places).abs() <= config.local_attention // 2
    return {"full_attention": mask, "sliding_attention": torch.where(near, mask, -torch.inf)}


def _attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    rate = options.get("dropout", 0.0)
    scale = options.get("scaling") or query.size(-1) ** -0.5
    if fast.bulk_suits(query) and (rate or query.dtype == torch.bfloat16):  # the CPU's fused kernel is slow in bf16
        scores = (query * scale) @ key.transpose(2, 3)
        if attention_mask is not None:
            scores += attention_mask
        weights = scores.softmax(-1)
        output = (fast.dropout(weights, rate) if rate else weights) @ value
    else:
        output = F.scaled_dot_product_attention(query, key, value, attention_mask, rate, scale=scale)
    return output.transpose(1, 2).contiguous(), None


AttentionInterface.register(NAME, _attention)
AttentionMaskInterface.register(NAME, eager_mask)
