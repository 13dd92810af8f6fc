"""Attention inside a stock model, on one of two paths: `dense`, with a mask, or `unpadded`, on offsets.

transformers calls one function that we register. Which path that takes is decided for each forward pass, from the
device, the precision and the row's length, and travels with the call as a keyword argument.
"""

import logging
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import eager_mask

from backbones.attention import dense, few_queries
from backbones.attention.check import Layers, find_fault
from backbones.attention.unpadded import KERNELS, flash_supports
from backbones.families import FAMILIES
from backbones.offsets import example_offsets
from data_utils.support.errors import UserError

log = logging.getLogger("pretrain")

NAME = "dense_or_unpadded"
LONGEST_DENSE_ON_CPU = 256  # tokens in a row; benchmarks/long_rows.py shows which path is quicker


class Attention:
    """Chooses a model's path, and makes the arguments that send a forward pass along it."""

    def __init__(self, model: Any, setting: str = "auto") -> None:
        config = model.config
        self.family, self.setting = FAMILIES[config.model_type], setting
        self.path = "dense"  # of the latest forward pass
        self.layers = Layers(
            config.num_attention_heads,
            config.hidden_size // config.num_attention_heads,
            getattr(config, self.family.attention_dropout),
            config.local_attention // 2 if self.family.has_window else None,
        )
        self._usable: dict[tuple[torch.device, torch.dtype], bool] = {}
        if not self.family.has_relative_positions:
            model.set_attn_implementation(NAME)
            for module in model.base_model.get_submodule(self.family.layers)[-1].modules():
                module.runs_last = not self.family.shares_layers
        elif setting == "unpadded":
            raise UserError(
                f"attention is unpadded, but {config.model_type} adds relative positions to its scores, which only the "
                "dense path can. Leave attention out."
            )

    def for_packed(self, owners: Tensor, offsets: Tensor | None) -> dict[str, Any]:
        """The base model's arguments for packed rows. Without `offsets`, the unpadded path has to read `owners`."""
        if self._choose(owners) == "unpadded":
            if offsets is None:
                offsets = torch.from_numpy(example_offsets(owners.cpu().numpy())).to(owners.device)
            return self._unpadded(offsets, owners.shape[1])
        allowed, dtype = dense.same_example(owners), _layers_dtype(owners.device)
        mask = near = dense.as_mask(allowed, dtype)
        if self.layers.window is not None:
            near = dense.as_mask(
                allowed & dense.near(owners.shape[1], self.layers.window, owners.device), dtype
            )
        return self._masks(mask, near)

    def for_padded(self, _: nn.Module, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        """A hook on the base model, for rows that each hold one example and then padding."""
        real = options.get("attention_mask")
        if real is None or real.ndim != 2 or self._choose(real) == "dense":
            return None
        rows, length = real.shape
        starts = torch.arange(rows + 1, device=real.device) * length
        offsets = torch.cat(
            [torch.stack([starts[:-1], starts[:-1] + real.sum(1)], 1).flatten(), starts[-1:]]
        )
        return arguments, options | self._unpadded(offsets, length)

    def _unpadded(self, offsets: Tensor, length: int) -> dict[str, Any]:
        # Any mask of four dimensions keeps the model from building one. This one would spoil every output if it were
        # used, as it would be by a model that did not pass the offsets on.
        unused = torch.full((1, 1, 1, 1), torch.nan, device=offsets.device)
        offsets = offsets.int()
        torch._dynamo.maybe_mark_dynamic(
            offsets, 0
        )  # one compiled graph for any number of examples
        return self._masks(unused, unused) | {"example_offsets": offsets}

    def _masks(self, mask: Tensor, near: Tensor) -> dict[str, Any]:
        """Given one mask for all layers, a model would drop its window."""
        return {
            "attention_mask": {"full_attention": mask, "sliding_attention": near}
            if self.family.has_window
            else mask
        }

    def _choose(self, rows: Tensor) -> str:
        device, dtype = rows.device, _layers_dtype(rows.device)
        suits = self._unpadded_pays(device, dtype, rows.shape[1])
        wanted = self.setting == "unpadded" or (self.setting == "auto" and suits)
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
        fault = (
            find_fault(kernel, self.layers, device, dtype)
            if kernel
            else "there is no kernel for it"
        )
        if fault and self.setting == "unpadded":
            raise UserError(
                f"attention is unpadded, which fails on {device} in {dtype}: {fault}\nLeave attention out."
            )
        if fault:
            log.warning(
                "Attention takes the dense path, because the unpadded one fails on %s: %s",
                device,
                fault,
            )
        return not fault


def install(model: Any, setting: str = "auto") -> None:
    """For a model that is called as usual, on rows padded at their end. One outside the table is left as it is."""
    if model.config.model_type in FAMILIES and not getattr(model.config, "is_decoder", False):
        model.base_model.register_forward_pre_hook(
            Attention(model, setting).for_padded, with_kwargs=True
        )


def _layers_dtype(device: torch.device) -> torch.dtype:
    return (
        torch.get_autocast_dtype(device.type)
        if torch.is_autocast_enabled(device.type)
        else torch.float32
    )


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    **options: Any,
) -> tuple[Tensor, None]:
    """From (rows, heads, tokens, width) to (rows, tokens, heads, width). `reads` says which final outputs matter."""
    rate, scale = options.get("dropout", 0.0), options.get("scaling") or query.size(-1) ** -0.5
    offsets = options.get("example_offsets")
    if few_queries.suits(query, options) and getattr(module, "runs_last", False):
        if offsets is None and attention_mask is not None:
            return few_queries.in_rows(
                query, key, value, attention_mask, options["reads"], rate, scale
            ), None
        if offsets is not None and not options.get("sliding_window"):
            return few_queries.in_examples(
                query, key, value, offsets, options["reads"], rate, scale
            ), None
    if offsets is None:
        return dense.attend(query, key, value, attention_mask, rate, scale).transpose(
            1, 2
        ).contiguous(), None
    rows, _, length, _ = query.shape
    window = (
        options["sliding_window"] - 1 if options.get("sliding_window") else None
    )  # it counts the token itself
    query, key, value = (each.transpose(1, 2).flatten(0, 1) for each in (query, key, value))
    output = KERNELS[query.device.type](query, key, value, offsets, length, rate, scale, window)
    return output.unflatten(0, (rows, length)), None


def _padding_mask(**options: Any) -> Tensor:
    """Always made: to see whether it could be left out, the host would wait for the device."""
    return eager_mask(**options | {"allow_is_bidirectional_skip": False})


AttentionInterface.register(NAME, _attend)
AttentionMaskInterface.register(NAME, _padding_mask)
