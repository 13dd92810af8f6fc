"""Compare an unpadded kernel with dense attention on the real device, before it is used."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from backbones.attention import dense
from backbones.attention.unpadded import Kernel
from backbones.device import forked_rng
from backbones.offsets import example_offsets

# The test rows: a single token, padding, and examples longer than a kernel tile or a window.
OWNERS = np.repeat([1, 2, 3, 0, 1], [1, 37, 150, 12, 200]).reshape(2, -1)
# The allowed error, relative to the typical norm of a token's output.
TOLERANCE = {torch.float32: 1e-3, torch.float16: 0.02, torch.bfloat16: 0.05}
NO_DRAWS = 1e-9  # A dropout rate that takes the kernel's dropout branch but drops nothing.


@dataclass(frozen=True)
class Layers:
    """The shape, dropout rate and window of a model's attention layers."""

    heads: int
    head_width: int
    rate: float
    window: int | None  # The sliding window of the layers that have one.


def find_fault(
    kernel: Kernel, layers: Layers, device: torch.device, dtype: torch.dtype
) -> str | None:
    """Return what is wrong with the kernel, or None. The global random state is unchanged."""
    with (
        forked_rng(device),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast(device.type, enabled=False),
    ):
        try:
            for window in dict.fromkeys([None, layers.window]):
                for fault in _faults(kernel, layers, window, device, dtype):
                    return fault
        except (RuntimeError, AttributeError, TypeError) as error:
            return "its kernel does not run here: " + str(error).strip().partition("\n")[0][:200]
    return None


def _faults(
    kernel: Kernel, layers: Layers, window: int | None, device: torch.device, dtype: torch.dtype
) -> Iterator[str]:
    rows, length = OWNERS.shape
    scale = layers.head_width**-0.5
    shape = (4, rows * length, layers.heads, layers.head_width)
    drawn = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    *inputs, upstream = drawn.to(device, dtype)
    offsets = torch.from_numpy(example_offsets(OWNERS)).to(device)
    allowed = dense.same_example(torch.from_numpy(OWNERS).to(device))
    mask = dense.as_mask(
        allowed & dense.near(length, length if window is None else window, device), torch.float32
    )

    def results(attend: Callable[..., Tensor], *options: object) -> list[Tensor]:
        """Return the output, and the gradients of the query, the key and the value."""
        leaves = [each.clone().requires_grad_() for each in inputs]
        output = attend(*leaves, *options)
        gradients = torch.autograd.grad(output, leaves, upstream.to(output))
        return [each.float() for each in (output.detach(), *gradients)]

    def with_mask(*leaves: Tensor) -> Tensor:
        query, key, value = (x.float().unflatten(0, (rows, length)).transpose(1, 2) for x in leaves)
        return dense.attend(query, key, value, mask, 0, scale).transpose(1, 2).flatten(0, 1)

    expected = results(with_mask)
    for rate in (0, NO_DRAWS) if layers.rate else (0,):
        found = results(kernel, offsets, length, rate, scale, window)
        for number, (ours, theirs) in enumerate(zip(found, expected, strict=True)):
            sizes = theirs.flatten(1).norm(dim=1)
            errors = (ours - theirs).flatten(1).norm(dim=1)
            if not (errors <= TOLERANCE[dtype] * (sizes + sizes.mean())).all():
                yield f"its {'gradients' if number else 'outputs'} differ from the dense path's"
    if layers.rate:
        # Dropout masks cannot be compared. But at a rate of 0.5 the outputs must change and keep
        # their mean. They are also linear in the values, so the values' gradient shows whether the
        # backward pass used the same mask.
        output, *_, to_values = results(kernel, offsets, length, 0.5, scale, window)
        moved = (output - expected[0]).norm() / expected[0].norm()
        kept = (output * expected[0]).sum() / expected[0].square().sum()
        forward = output * upstream
        gaps = (forward - to_values * inputs[2]).unflatten(0, (rows, length)).sum((1, 3))
        same_draws = gaps.abs().max() < TOLERANCE[dtype] * forward.norm()
        if not (moved > 0.3 and abs(kept - 1) < 0.3 and same_draws):
            yield "its dropout is wrong"
