"""NVIDIA apex's fused parts, where it is installed. It is no dependency: the PyPI package of that name is unrelated."""

import importlib
from typing import Any

import torch
from torch import nn

from data_utils.support.errors import UserError


def _require(module: str, name: str, instead: str) -> Any:
    try:
        return getattr(importlib.import_module(f"apex.{module}"), name)
    except (ImportError, AttributeError):
        raise _missing(name, instead) from None


def _missing(name: str, instead: str) -> UserError:
    return UserError(
        f"{name} needs NVIDIA apex with its CUDA extensions. Build it from NVIDIA's apex repository, or install "
        f"conda-forge's nvidia-apex; `pip install apex` is another project.\nMeanwhile, {instead}."
    )


def fuse_layer_norms(model: nn.Module) -> None:
    instead = "leave apex_layer_norm out"
    fused_class = _require("normalization", "FusedLayerNorm", instead)
    for module in list(model.modules()):
        for name, norm in module.named_children():
            if (
                isinstance(norm, nn.LayerNorm) and norm.bias is not None
            ):  # apex has no form without a bias
                try:
                    fused = fused_class(norm.normalized_shape, eps=norm.eps)
                except (ImportError, RuntimeError):  # installed without its extensions
                    raise _missing("FusedLayerNorm", instead) from None
                fused.weight, fused.bias = norm.weight, norm.bias
                setattr(module, name, fused)


def optimizer(kind: str, groups: list[dict[str, Any]], **options: Any) -> torch.optim.Optimizer:
    name, instead = ("FusedLAMB", "lamb") if kind == "apex_lamb" else ("FusedAdam", "adamw")
    instead = f"`optimizer: {instead}` makes the same updates"
    if name == "FusedLAMB":
        options["max_grad_norm"] = torch.finfo().max  # we clip; it cannot be told not to
    try:
        made: torch.optim.Optimizer = _require("optimizers", name, instead)(groups, **options)
    except (
        ImportError,
        RuntimeError,
        AssertionError,
    ):  # installed without its extensions, or no GPU
        raise _missing(name, instead) from None
    return made
