"""Compute large fp32 matrix products with oneDNN on CPUs where it beats torch's default.

torch uses MKL, which is slower than oneDNN on an AMD CPU with AVX-512. The choice depends on the
CPU's name and the shapes, never on a timing, so that a resumed run makes the same choice.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_CPU: dict[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()
ONEDNN_IS_FASTER = (
    "AMD" in _CPU.get("cpu_name", "")
    and _CPU.get("avx512_f")
    and torch.backends.mkldnn.is_available()
)
FEWEST_MULTIPLICATIONS = 2**22  # Below this, the overhead of a call outweighs the gain.


def _suits(left: Tensor, columns: int) -> bool:
    return (
        bool(ONEDNN_IS_FASTER)
        and not torch.compiler.is_compiling()
        and left.is_cpu
        and left.dtype == torch.float32
        and left.numel() * columns >= FEWEST_MULTIPLICATIONS
        and not torch.is_autocast_enabled("cpu")
    )


def product(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return `left @ right + bias`, with no gradient."""
    if not _suits(left, right.shape[1]):
        return F.linear(left, right.T, bias)
    if bias is None and left.stride(-1) != 1 and right.numel() < left.numel():
        # oneDNN would copy the larger matrix, to transpose it.
        return product(right.T.contiguous(), left.T).T
    return torch.ops.mkldnn._linear_pointwise(left, right.T, bias, "none", [], "")


class Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        if not _suits(input, self.out_features):
            return super().forward(input)
        output: Tensor = _Linear.apply(input.reshape(-1, self.in_features), self.weight, self.bias)
        return output.unflatten(0, input.shape[:-1])


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(input if ctx.needs_input_grad[1] else None, weight)
        return product(input, weight.T, bias)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        input, weight = ctx.saved_tensors
        gradient = upstream[0].contiguous()
        for_input, for_weight, for_bias = ctx.needs_input_grad
        return (
            product(gradient, weight) if for_input else None,
            product(gradient.T, input) if for_weight else None,
            gradient.sum(0) if for_bias else None,
        )
