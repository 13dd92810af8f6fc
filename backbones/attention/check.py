"""Tries an unpadded kernel on the device at hand, against the dense path, before any training relies on it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from backbones.attention import dense
from backbones.attention.unpadded import Kernel
from backbones.offsets import example_offsets

# Two rows: with one token, with padding, across a kernel's tiles, and long enough for a window to matter.
OWNERS = np.repeat([1, 2, 3, 0, 1], [1, 37, 150, 12, 200]).reshape(2, -1)
TOLERANCE = {
    torch.float32: 1e-3,
    torch.float16: 0.02,
    torch.bfloat16: 0.05,
}  # of a token's usual size
NO_DRAWS = 1e-9  # a rate that takes a kernel's way for dropout, and drops nothing


@dataclass(frozen=True)
class Layers:
    """What a model's layers ask of a kernel."""

    heads: int
    head_width: int
    rate: float
    window: int | None  # of those layers that have one


def find_fault(
    kernel: Kernel, layers: Layers, device: torch.device, dtype: torch.dtype
) -> str | None:
    """What is wrong with the kernel, if anything. The caller's random numbers are left as they were."""
    with (
        torch.random.fork_rng([device] if device.type == "cuda" else []),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast(device.type, enabled=False),
    ):
        try:
            faults = (
                _faults(kernel, layers, window, device, dtype)
                for window in dict.fromkeys([None, layers.window])
            )
            return next((fault for found in faults for fault in found), None)
        except (
            RuntimeError,
            ImportError,
            AttributeError,
            TypeError,
        ) as error:  # absent, or not for this device
            return "its kernel does not run here: " + str(error).strip().partition("\n")[0][:200]


def _faults(
    kernel: Kernel, layers: Layers, window: int | None, device: torch.device, dtype: torch.dtype
) -> Iterator[str]:
    rows, length = OWNERS.shape
    shape, scale = (4, rows * length, layers.heads, layers.head_width), layers.head_width**-0.5
    *inputs, upstream = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(
        device, dtype
    )
    offsets = torch.from_numpy(example_offsets(OWNERS)).to(device)
    allowed = dense.same_example(torch.from_numpy(OWNERS).to(device))
    mask = dense.as_mask(
        allowed if window is None else allowed & dense.near(length, window, device), torch.float32
    )

    def results(attend: Callable[..., Tensor]) -> list[Tensor]:
        leaves = [each.clone().requires_grad_() for each in inputs]
        output = attend(*leaves)
        return [
            each.float()
            for each in (output.detach(), *torch.autograd.grad(output, leaves, upstream.to(output)))
        ]

    def masked(*leaves: Tensor) -> Tensor:
        query, key, value = (
            each.float().unflatten(0, (rows, length)).transpose(1, 2) for each in leaves
        )
        return dense.attend(query, key, value, mask, 0, scale).transpose(1, 2).flatten(0, 1)

    def unpadded(rate: float) -> list[Tensor]:
        return results(
            lambda query, key, value: kernel(
                query, key, value, offsets, length, rate, scale, window
            )
        )

    expected = results(masked)
    for rate in (0, NO_DRAWS) if layers.rate else (0,):
        for what, ours, theirs in zip(
            ["outputs", *["gradients"] * 3], unpadded(rate), expected, strict=True
        ):
            sizes = theirs.flatten(1).norm(dim=1)
            if not (
                (ours - theirs).flatten(1).norm(dim=1) <= TOLERANCE[dtype] * (sizes + sizes.mean())
            ).all():
                yield f"its {what} differ from the dense path's"
    if layers.rate:
        # Draws cannot be compared. But at a rate of a half the outputs must move and keep their mean, and since they
        # are linear in the values, the values' gradient shows whether the backward pass dropped the same weights.
        output, *_, to_values = unpadded(0.5)
        moved = (output - expected[0]).norm() / expected[0].norm()
        kept = (output * expected[0]).sum() / expected[0].square().sum()
        forward, backward = output * upstream, to_values * inputs[2]
        apart = (forward - backward).unflatten(0, (rows, length)).sum(
            (1, 3)
        ).abs().max() / forward.norm()
        if not (moved > 0.3 and abs(kept - 1) < 0.3 and apart < TOLERANCE[dtype]):
            yield "its dropout is wrong"
