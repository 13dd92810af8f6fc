"""NVIDIA apex's fused parts, where it is installed. The PyPI package of that name is unrelated."""

import importlib
from typing import Any

import torch
from torch import nn

from data_utils.support.errors import UserError


def fuse_layer_norms(model: nn.Module) -> None:
    """Swaps apex's LayerNorm in, wherever there is a bias: it has no form without one."""
    advice = "leave apex_layer_norm out"
    _make("normalization.FusedLayerNorm", advice, 1)  # so that any model is told if apex is absent
    for path, norm in list(model.named_modules()):
        if isinstance(norm, nn.LayerNorm) and norm.bias is not None:
            fused = _make(
                "normalization.FusedLayerNorm", advice, norm.normalized_shape, eps=norm.eps
            )
            fused.weight = norm.weight
            fused.bias = norm.bias
            model.set_submodule(path, fused)


def optimizer(kind: str, groups: list[dict[str, Any]], **options: Any) -> torch.optim.Optimizer:
    advice = "`optimizer: {}` makes the same updates"
    if kind == "apex_lamb":
        options["max_grad_norm"] = torch.finfo().max  # we clip, and it cannot be told not to
        return _make("optimizers.FusedLAMB", advice.format("lamb"), groups, **options)
    return _make("optimizers.FusedAdam", advice.format("adamw"), groups, **options)


def _make(path: str, advice: str, *arguments: Any, **options: Any) -> Any:
    """Without its extensions or a GPU, apex imports and then fails when a class is called."""
    module, _, name = path.partition(".")
    try:
        return getattr(importlib.import_module(f"apex.{module}"), name)(*arguments, **options)
    except (ImportError, AttributeError, RuntimeError, AssertionError):
        raise UserError(
            f"{name} needs NVIDIA apex with its CUDA extensions. Build it from NVIDIA's apex "
            "repository, or install conda-forge's nvidia-apex; `pip install apex` is another "
            f"project.\nMeanwhile, {advice}."
        ) from None
