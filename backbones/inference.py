"""The inference loop, shared by validation, prediction, embedding and reranking."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from backbones.device import autocast, to_device
from backbones.rows import TokenRows

# Tokens in one forward pass, padding included. A CPU is fastest while they fit in its cache.
CPU_BATCH_TOKENS = 1024
GPU_BATCH_TOKENS = 16384
CPU_BF16_MULTIPLE = 8  # Widths are padded to this, because oneDNN builds kernels for each shape.
GPU_SMALLEST_WIDTH = 16


@torch.no_grad()
def infer(
    model: Callable[..., Any],
    ids: TokenRows,
    device: torch.device,
    precision: str = "fp32",
    batch_size: int | None = None,
) -> np.ndarray:
    """Run a model on every row, in batches of similar length, and return its outputs in fp32.

    `model` is called with the fields of `ids` and `attention_mask` as keywords, and returns a
    tensor or an object with `logits`. The result is in the order of the rows: (rows, outputs) or,
    if the model has an output for each token, (tokens, outputs) with no padding.

    All batches are queued before any is read back, so the host waits for the device only once.
    """
    outputs, places, queued = [], np.empty(len(ids), int), 0
    for rows, multiple in _batches(ids, device, precision, batch_size):
        inputs = batch_to_device(ids.batch(rows, multiple), device)
        with autocast(device, precision):
            output = model(**inputs)
        output = getattr(output, "logits", output)
        outputs.append(output.flatten(0, -2).float())
        places[rows] = queued + np.arange(len(rows)) * (len(outputs[-1]) // len(rows))
        queued += len(outputs[-1])
    if output.ndim == 3:  # So far, `places` has only the first token of each row.
        places = np.repeat(places - ids.starts, ids.lengths) + np.arange(ids.lengths.sum())
    return torch.cat(outputs).cpu().numpy()[places]


def batch_to_device(batch: dict[str, np.ndarray], device: torch.device) -> dict[str, torch.Tensor]:
    """Send a batch's inputs to the device in one copy."""
    tensors = to_device(np.stack(list(batch.values()), dtype=np.int64), device)
    return dict(zip(batch, tensors, strict=True))


def width_multiple(device: torch.device, precision: str) -> int:
    """Return the number that the width of a batch should be a multiple of."""
    return CPU_BF16_MULTIPLE if (device.type, precision) == ("cpu", "bf16") else 1


def _batches(
    ids: TokenRows, device: torch.device, precision: str, batch_size: int | None
) -> Iterator[tuple[np.ndarray, int]]:
    """Yield the rows of each batch, longest first, and the multiple to pad its width to.

    On a GPU, masked attention may build a graph for each new shape, which takes far longer than
    the batch. So widths are 16, 32, 48, 64, 96, 128 and so on, and the last batch repeats rows to
    reach a power of two.
    """
    waiting = np.argsort(-ids.lengths, kind="stable")
    while len(waiting):
        longest = int(ids.lengths[waiting[0]])
        if device.type == "cpu":
            multiple = width_multiple(device, precision)
            count = min(batch_size or max(CPU_BATCH_TOKENS // longest, 1), len(waiting))
        else:
            multiple = max(_next_power_of_two(longest) // 4, GPU_SMALLEST_WIDTH)
            fitting = max(GPU_BATCH_TOKENS // (longest + -longest % multiple), 1)
            count = min(batch_size or fitting, _next_power_of_two(len(waiting)))
        yield np.resize(waiting[:count], count), multiple
        waiting = waiting[count:]


def _next_power_of_two(number: int) -> int:
    return 1 << (number - 1).bit_length()
