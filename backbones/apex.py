"""NVIDIA apex's fused optimisers and LayerNorm. The PyPI package named apex is unrelated."""

import importlib
from typing import Any

import torch
from torch import nn

from data_utils.support.errors import UserError


def fuse_layer_norms(model: nn.Module) -> None:
    """Replace each LayerNorm that has a bias with apex's, which requires one."""
    advice = "leave apex_layer_norm out"
    _make("normalization.FusedLayerNorm", advice, 1)  # Fail early if apex is missing.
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
        # We clip ourselves. FusedLAMB's clipping cannot be turned off, so we set its limit out of
        # reach.
        options["max_grad_norm"] = torch.finfo().max
        return _make("optimizers.FusedLAMB", advice.format("lamb"), groups, **options)
    return _make("optimizers.FusedAdam", advice.format("adamw"), groups, **options)


def _make(path: str, advice: str, *arguments: Any, **options: Any) -> Any:
    """Construct an apex class. Without CUDA, apex imports but fails at construction."""
    module, _, name = path.partition(".")
    try:
        return getattr(importlib.import_module(f"apex.{module}"), name)(*arguments, **options)
    except (ImportError, AttributeError, RuntimeError, AssertionError):
        raise UserError(
            f"{name} needs NVIDIA apex with its CUDA extensions. Build it from NVIDIA's apex "
            "repository, or install conda-forge's nvidia-apex; `pip install apex` is another "
            f"project.\nMeanwhile, {advice}."
        ) from None
