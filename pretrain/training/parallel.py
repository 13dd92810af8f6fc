"""DDP, set up so that an idle head gets no gradient and the host never waits for the device."""

import inspect
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch._dynamo
from torch import nn
from torch.nn.parallel import DistributedDataParallel


class Parallel(DistributedDataParallel):
    def __init__(self, model: nn.Module) -> None:
        # Ranks make unequal numbers of forward passes, so those must not synchronise buffers.
        # torch 2.13 renames the switch.
        renamed = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
        options: dict[str, Any] = {
            "forward_sync_buffers" if renamed else "broadcast_buffers": False
        }
        super().__init__(
            model, find_unused_parameters=True, gradient_as_bucket_view=True, **options
        )
        self._idle_by_kind: dict[Hashable, list[nn.Parameter]] = {}

    @contextmanager
    def step(self, kind: Hashable | None) -> Iterator[None]:
        """Surround a step's passes. Steps of one `kind`, if not None, use the same parameters.

        Where a parameter has no gradient, DDP waits for the device to learn whether another rank
        has one. So after the first step of a kind, its idle parameters are given zeros for the
        length of the step.
        """
        idle = self._idle_by_kind.get(kind, [])
        if idle:
            torch.autograd.backward(idle, [torch.zeros_like(parameter) for parameter in idle])
        # Layers are compiled one by one, so DDP already overlaps its work with theirs. dynamo
        # would cut each layer again at DDP's buckets.
        with torch._dynamo.config.patch(optimize_ddp=False):
            yield
        for parameter in idle:
            parameter.grad = None
        if kind is not None and kind not in self._idle_by_kind:
            self._idle_by_kind[kind] = [
                parameter
                for parameter in self.module.parameters()
                if parameter.requires_grad and parameter.grad is None
            ]
