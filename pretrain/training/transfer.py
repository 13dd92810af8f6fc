"""A step's micro-batches, taken to the device in one copy that the host does not wait for."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from backbones.offsets import example_offsets
from pretrain.batching.batcher import Batch

ALIGNMENT_BYTES = 64


@dataclass
class DeviceBatch:
    """The arrays of `host`, as tensors."""

    host: Batch
    ids: Tensor
    types: Tensor
    positions: Tensor
    owners: Tensor
    reads: Tensor
    offsets: Tensor  # where the examples begin
    places: dict[str, Tensor]  # by task: its targets' `reads`
    labels: dict[str, Tensor]


def to_device(batches: Sequence[Batch], device: torch.device) -> list[DeviceBatch]:
    arrays = []
    for batch in batches:
        arrays += [
            batch.ids,
            batch.types,
            batch.positions,
            batch.owners,
            batch.reads,
            example_offsets(batch.owners),
        ]
        arrays += [targets.reads for targets in batch.targets.values()]
        arrays += [targets.labels for targets in batch.targets.values()]
    tensors, moved = iter(_copy(arrays, device)), []
    for batch in batches:
        ids, types, positions, owners, reads, offsets = (next(tensors) for _ in range(6))
        places, labels = ({name: next(tensors) for name in batch.targets} for _ in range(2))
        moved.append(
            DeviceBatch(batch, ids, types, positions, owners, reads, offsets, places, labels)
        )
    return moved


def _copy(arrays: list[np.ndarray], device: torch.device) -> list[Tensor]:
    starts = np.cumsum(
        [0, *(array.nbytes + -array.nbytes % ALIGNMENT_BYTES for array in arrays)]
    ).tolist()
    staged = torch.empty(starts.pop(), dtype=torch.uint8, pin_memory=device.type == "cuda")
    for array, start in zip(arrays, starts, strict=True):
        staged.numpy()[start : start + array.nbytes].view(array.dtype).reshape(array.shape)[...] = (
            array
        )
    moved, tensors = staged.to(device, non_blocking=True, copy=True), []
    for array, start in zip(arrays, starts, strict=True):
        dtype = torch.from_numpy(np.empty(0, array.dtype)).dtype
        # Without `.data`, autograd would take a head's write to one of them for a write to all.
        tensors.append(moved[start : start + array.nbytes].view(dtype).view(array.shape).data)
    return tensors
