"""Faster CPU modules for transformers encoders, used in fine-tuning and pretraining.

torch's CPU dropout draws one random number at a time, which costs a small model as much as its
matrix products. Ours draws 16-bit words in bulk. On a GPU, and under torch.compile, every module
here falls back to torch's own kernels.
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
from data_utils.support import console

# NumPy has no bf16, so the mask is built as integers with the same bits.
BITS = {torch.float32: torch.int32, torch.bfloat16: torch.int16}
# The numbers of two of malloc's options, from glibc's malloc.h.
M_TRIM_THRESHOLD = -1
M_MMAP_MAX = -4


def speed_up(model: Any) -> None:
    """Swap in the faster modules. The weights and the saved format are unchanged."""
    first = getattr(model.base_model, "embeddings", model.base_model)
    first.register_forward_pre_hook(_tune_allocator)  # By then the model is on its device.
    for module in model.modules():
        if type(module) is nn.Linear:
            module.__class__ = Linear  # In place, because other modules may share it or its weight.
        elif type(module) is nn.Dropout:
            module.__class__ = Dropout


class Dropout(nn.Dropout):
    def forward(self, input: Tensor) -> Tensor:
        return dropout(input, self.p) if self.training and self.p else input


def dropout(values: Tensor, rate: float) -> Tensor:
    threshold = round(rate * 2**16)
    if not bulk_suits(values) or threshold == 2**16:
        return F.dropout(values, rate)
    # Seeding from torch's generator keeps seeds and activation checkpointing working.
    generator = np.random.SFC64(int(torch.randint(2**62, ())))
    words = generator.random_raw(values.numel() // 4 + 1).view(np.uint16)[: values.numel()]
    scale = torch.tensor(2**16 / (2**16 - threshold), dtype=values.dtype)
    mask_bits = (words >= threshold) * scale.view(BITS[values.dtype]).numpy()
    return values * torch.from_numpy(mask_bits).view(values.dtype).view(values.shape)


def bulk_suits(values: Tensor) -> bool:
    """Return whether our CPU kernels support this tensor."""
    return not torch.compiler.is_compiling() and values.is_cpu and values.dtype in BITS


def _tune_allocator(module: nn.Module, inputs: object) -> None:
    """Tune malloc for a model that runs on the CPU, unless the process is another program's."""
    is_ours = console.owns_process and not torch.compiler.is_compiling()
    if is_ours and next(module.parameters()).is_cpu:
        keep_freed_memory()


@cache
def keep_freed_memory() -> None:
    """Stop glibc from returning large blocks to the kernel, which each step would fault in again.

    This holds for the whole process and cannot be undone, so a library call must not do it.
    """
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None) if sys.platform == "linux" else None
    if mallopt:
        mallopt(M_TRIM_THRESHOLD, 2**31 - 1)
        mallopt(M_MMAP_MAX, 0)
