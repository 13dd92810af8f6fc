"""Gradients averaged over the ranks by DDP, such that an idle head keeps none and the host waits for nothing."""

import inspect
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel


class Parallel(DistributedDataParallel):
    def __init__(self, model: nn.Module) -> None:
        options: dict[str, Any] = {"find_unused_parameters": True, "gradient_as_bucket_view": True}
        # Ranks make unequal numbers of forward passes, so those must not sync. Later torch renames the switch.
        renamed = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
        options["forward_sync_buffers" if renamed else "broadcast_buffers"] = False
        super().__init__(model, **options)
        self._idle: dict[Hashable, list[nn.Parameter]] = {}

    @contextmanager
    def step(self, kind: Hashable | None) -> Iterator[None]:
        """Surrounds a step's passes. Steps of one `kind` leave the same parameters idle; None promises nothing.

        Where a parameter has no gradient, DDP reads back from the device whether another rank has one. So after the
        first step of a kind, its idle parameters get zeros, which DDP does not question, and lose them again after.
        """
        idle = self._idle.get(kind, [])
        if idle:
            torch.autograd.backward(idle, [torch.zeros_like(parameter) for parameter in idle])
        yield
        for parameter in idle:
            parameter.grad = None
        if kind is not None and kind not in self._idle:
            self._idle[kind] = [
                p for p in self.module.parameters() if p.requires_grad and p.grad is None
            ]
