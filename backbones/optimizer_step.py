"""The optimiser step of both pretraining and fine-tuning. The host never waits for the device."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn


def clip_gradients(parameters: Iterable[Tensor], max_norm: float | None) -> Tensor:
    """Scale the gradients down to `max_norm`, if it is set, and return their norm from before."""
    gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
    norm = nn.utils.get_total_norm(gradients)
    if max_norm and gradients:
        torch._foreach_mul_(gradients, torch.where(norm > max_norm, max_norm / (norm + 1e-6), 1.0))
    return norm


def step_unless(skip: Tensor | None, optimizer: Any, *, takes_found_inf: bool = True) -> None:
    """Update the weights unless `skip`, a boolean on the device, is true.

    A fused optimiser reads the flag on the device, as `found_inf`. Those of mps and apex cannot,
    so for them the host has to wait and read it.
    """
    if skip is not None and takes_found_inf and skip.device.type != "mps":
        optimizer.found_inf = skip.float()
    elif skip:
        return
    optimizer.step()
