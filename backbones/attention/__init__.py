"""Attention for transformers models, either `dense` (with a mask) or `unpadded` (with offsets).

We register one attention function with transformers. The path is chosen for each forward pass from
the device, the precision and the row length, and is passed down as a keyword argument.
"""

import logging
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import eager_mask

from backbones.attention import dense, few_queries
from backbones.attention.check import Layers, find_fault
from backbones.attention.unpadded import KERNELS, flash_supports
from backbones.families import FAMILIES
from backbones.layers import layers_of
from backbones.offsets import example_offsets
from backbones.vocabulary_loss import compute_dtype
from data_utils.support.errors import UserError

log = logging.getLogger("pretrain")

NAME = "dense_or_unpadded"
LONGEST_DENSE_ON_CPU = 256  # In tokens per row, as measured by benchmarks/long_rows.py.


class Attention:
    """Chooses a model's attention path, and builds the forward arguments that select it."""

    def __init__(self, model: Any, setting: str = "auto") -> None:
        config = model.config
        self.family = FAMILIES[config.model_type]
        self.setting = setting
        self.path = "dense"  # The path of the latest forward pass.
        self.layers = Layers(
            config.num_attention_heads,
            config.hidden_size // config.num_attention_heads,
            self.family.dropout(config)[1],
            config.local_attention // 2 if self.family.has_window else None,
        )
        self._usable: dict[tuple[torch.device, torch.dtype], bool] = {}
        if not self.family.has_relative_positions:
            model.set_attn_implementation(NAME)
            for module in layers_of(model)[-1].modules():
                vars(module)["runs_last"] = not self.family.shares_layers
        elif setting == "unpadded":
            raise UserError(
                f"attention is unpadded, but {config.model_type} adds relative positions to its "
                "scores, which only the dense path can. Leave attention out."
            )

    def for_packed(self, owners: Tensor, offsets: Tensor | None) -> dict[str, Any]:
        """Return the base model's arguments for packed rows."""
        length = owners.shape[1]
        _log_once(self._choose(owners.device, length))
        if self.path == "unpadded":
            if offsets is None:
                offsets = torch.from_numpy(example_offsets(owners.cpu().numpy())).to(owners.device)
            return self._unpadded(offsets)
        allowed = dense.same_example(owners)
        dtype = compute_dtype(owners.device)
        mask = window_mask = dense.as_mask(allowed, dtype)
        if self.layers.window is not None:
            near = dense.near(length, self.layers.window, owners.device)
            window_mask = dense.as_mask(allowed & near, dtype)
        return self._masks(mask, window_mask)

    def for_padded(self, _: nn.Module, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        """Select the path for padded rows. This is a forward pre-hook on the base model."""
        real = options.get("attention_mask")
        if real is None or real.ndim != 2 or self._choose(real.device, real.shape[1]) == "dense":
            return None
        rows, length = real.shape
        starts = torch.arange(rows + 1, device=real.device) * length
        starts_and_ends = torch.stack([starts[:-1], starts[:-1] + real.sum(1)], 1)
        offsets = torch.cat([starts_and_ends.flatten(), starts[-1:]])
        return arguments, options | self._unpadded(offsets)

    def _unpadded(self, offsets: Tensor) -> dict[str, Any]:
        # A 4-D mask stops the model from building its own. It is NaN, so that a model that fails to
        # pass the offsets on gives NaN outputs and not silently wrong ones.
        unused = torch.full((1, 1, 1, 1), torch.nan, device=offsets.device)
        offsets = offsets.int()
        # One compiled graph then serves any number of examples.
        torch._dynamo.maybe_mark_dynamic(offsets, 0)
        return self._masks(unused, unused) | {"example_offsets": offsets}

    def _masks(self, mask: Tensor, window_mask: Tensor) -> dict[str, Any]:
        """Return the mask argument. A sliding-window model needs a mask for each type of layer."""
        by_layer = {"full_attention": mask, "sliding_attention": window_mask}
        return {"attention_mask": by_layer if self.family.has_window else mask}

    def _choose(self, device: torch.device, length: int) -> str:
        dtype = compute_dtype(device)
        pays = self.setting == "auto" and self._unpadded_pays(device, dtype, length)
        wanted = pays or self.setting == "unpadded"
        if wanted and (device, dtype) not in self._usable:
            self._usable[device, dtype] = self._passes_check(device, dtype)
        self.path = "unpadded" if wanted and self._usable[device, dtype] else "dense"
        return self.path

    def _unpadded_pays(self, device: torch.device, dtype: torch.dtype, length: int) -> bool:
        if self.family.has_relative_positions:
            return False
        if device.type == "cuda":
            return flash_supports(device, dtype, self.layers.head_width)
        return device.type == "cpu" and length > LONGEST_DENSE_ON_CPU

    def _passes_check(self, device: torch.device, dtype: torch.dtype) -> bool:
        kernel = KERNELS.get(device.type)
        fault = find_fault(kernel, self.layers, device, dtype) if kernel else "it has no kernel"
        if fault and self.setting == "unpadded":
            raise UserError(
                f"attention is unpadded, which fails on {device} in {dtype}: {fault}\n"
                "Leave attention out."
            )
        if fault:
            message = "Attention takes the dense path, because the unpadded one fails on %s: %s"
            log.warning(message, device, fault)
        return not fault


def install(model: Any, setting: str = "auto") -> None:
    """Install our attention in a model that is called on padded rows, if its family is known."""
    if model.config.model_type in FAMILIES and not getattr(model.config, "is_decoder", False):
        hook = Attention(model, setting).for_padded
        model.base_model.register_forward_pre_hook(hook, with_kwargs=True)


@cache
def _log_once(path: str) -> None:
    log.info("Attention: %s", path)


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    **options: Any,
) -> tuple[Tensor, None]:
    """Compute attention, from (rows, heads, tokens, width) to (rows, tokens, heads, width)."""
    inputs = (query, key, value)
    rate = options.get("dropout", 0.0)
    scale = options.get("scaling") or query.size(-1) ** -0.5
    offsets = options.get("example_offsets")
    # transformers' window counts the token itself.
    window = options["sliding_window"] - 1 if options.get("sliding_window") else None
    few = few_queries.suits(query, options) and getattr(module, "runs_last", False)
    if few and offsets is None and attention_mask is not None:
        return few_queries.in_rows(*inputs, attention_mask, options["reads"], rate, scale), None
    if few and offsets is not None and window is None:
        return few_queries.in_examples(*inputs, offsets, options["reads"], rate, scale), None
    if offsets is None:
        return dense.attend(*inputs, attention_mask, rate, scale).transpose(1, 2).contiguous(), None
    rows, _, length, _ = query.shape
    query, key, value = (each.transpose(1, 2).flatten(0, 1) for each in inputs)
    output = KERNELS[query.device.type](query, key, value, offsets, length, rate, scale, window)
    return output.unflatten(0, (rows, length)), None


def _padding_mask(**options: Any) -> Tensor:
    """Always build the mask, because checking whether it is needed would wait for the device."""
    return eager_mask(**options | {"allow_is_bidirectional_skip": False})


AttentionInterface.register(NAME, _attend)
AttentionMaskInterface.register(NAME, _padding_mask)
