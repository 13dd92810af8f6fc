"""Faster parts for a transformers encoder on the CPU, shared by fine-tuning and pretraining.

torch's CPU dropout draws one random number at a time, which costs a small model as much as its matrix products. Ours
draws 16-bit words in bulk. On a GPU, and under torch.compile, every part here defers to torch's own kernels.
"""

import ctypes
import sys
from functools import cache
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from backbones.products import Linear

BITS = {
    torch.float32: torch.int32,
    torch.bfloat16: torch.int16,
}  # numpy has no bf16, so it writes the bits


def speed_up(model: Any) -> None:
    """Swap the faster parts in. The weights, and what `save_pretrained` writes, stay as they were."""
    first = getattr(model.base_model, "embeddings", model.base_model)
    first.register_forward_pre_hook(_tune_allocator)  # by then, the model is on its device
    for module in model.modules():
        if type(module) is nn.Linear:
            module.__class__ = Linear  # in place, since others may hold it, or share its weight
        for name, child in module.named_children():
            if type(child) is nn.Dropout:
                setattr(module, name, Dropout(child.p).train(child.training))


class Dropout(nn.Dropout):
    def forward(self, input: Tensor) -> Tensor:
        return dropout(input, self.p) if self.training and self.p else input


def dropout(values: Tensor, rate: float) -> Tensor:
    threshold = round(rate * 2**16)
    if not bulk_suits(values) or threshold == 2**16:
        return F.dropout(values, rate)
    # Seeded from torch's generator, so that torch.manual_seed and activation checkpointing govern it as usual.
    generator = np.random.SFC64(int(torch.randint(2**62, ())))
    words = generator.random_raw(values.numel() // 4 + 1).view(np.uint16)[: values.numel()]
    kept = (
        torch.tensor(2**16 / (2**16 - threshold), dtype=values.dtype)
        .view(BITS[values.dtype])
        .numpy()
    )
    return values * torch.from_numpy((words >= threshold) * kept).view(values.dtype).view(
        values.shape
    )


def bulk_suits(values: Tensor) -> bool:
    if torch.compiler.is_compiling() or not values.is_cpu:
        return False
    return values.dtype in BITS


def _tune_allocator(module: nn.Module, inputs: object) -> None:
    if not torch.compiler.is_compiling() and next(module.parameters()).is_cpu:
        _keep_freed_memory()


@cache
def _keep_freed_memory() -> None:
    """glibc hands large blocks back to the kernel at once, so each step would fault its activations in afresh."""
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "mallopt"):
        trim_threshold, mmap_max = -1, -4
        libc.mallopt(trim_threshold, 2**31 - 1)
        libc.mallopt(mmap_max, 0)
