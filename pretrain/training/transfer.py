"""Move a step's micro-batches to the device in a single asynchronous copy."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten

from backbones.offsets import example_offsets
from pretrain.batching.batcher import Batch

ALIGNMENT_BYTES = 64


@dataclass
class DeviceBatch:
    """The arrays of `host`, as tensors on the device."""

    host: Batch
    ids: Tensor
    types: Tensor
    positions: Tensor
    owners: Tensor
    reads: Tensor
    offsets: Tensor  # The flat positions at which the examples begin.
    places: dict[str, Tensor]  # By task: where its targets' positions are in `reads`.
    labels: dict[str, Tensor]  # By task.


def to_device(batches: Sequence[Batch], device: torch.device) -> list[DeviceBatch]:
    fields = [
        {
            "ids": batch.ids,
            "types": batch.types,
            "positions": batch.positions,
            "owners": batch.owners,
            "reads": batch.reads,
            "offsets": example_offsets(batch.owners),
            "places": {task: targets.reads for task, targets in batch.targets.items()},
            "labels": {task: targets.labels for task, targets in batch.targets.items()},
        }
        for batch in batches
    ]
    arrays, structure = tree_flatten(fields)
    moved = tree_unflatten(_copy_at_once(arrays, device), structure)
    return [DeviceBatch(batch, **tensors) for batch, tensors in zip(batches, moved, strict=True)]


def _copy_at_once(arrays: list[np.ndarray], device: torch.device) -> list[Tensor]:
    """Return the arrays as views of one buffer on the device."""
    if device.type == "mps":  # It has no float64.
        arrays = [each.astype(np.float32) if each.dtype == np.float64 else each for each in arrays]
    padded_sizes = [array.nbytes + -array.nbytes % ALIGNMENT_BYTES for array in arrays]
    *starts, size = np.cumsum([0, *padded_sizes]).tolist()
    spans = [slice(at, at + array.nbytes) for at, array in zip(starts, arrays, strict=True)]

    # An asynchronous copy is safe only from pinned memory.
    is_pinned = device.type == "cuda"
    staged = torch.empty(size, dtype=torch.uint8, pin_memory=is_pinned)
    for array, span in zip(arrays, spans, strict=True):
        staged.numpy()[span].view(array.dtype)[:] = array.ravel()
    moved = staged.to(device, non_blocking=is_pinned)

    # Without `.data`, autograd would take a head's write to one tensor for a write to all.
    return [
        moved[span].view(_torch_dtype(array)).view(array.shape).data
        for array, span in zip(arrays, spans, strict=True)
    ]


def _torch_dtype(array: np.ndarray) -> torch.dtype:
    return torch.from_numpy(np.empty(0, array.dtype)).dtype
