"""The optimiser, with its state kept by parameter name so that heads can come and go between runs.

Whether a step counts is known on the device only. So each optimiser here takes `found_inf`, as torch's fused AdamW
does: where that tensor is 1, its step changes nothing, and the host has not waited to find out.
"""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from backbones import apex
from pretrain.planning.settings import OptimiserSettings
from pretrain.training.model import Model

MUON_MOMENTUM = 0.95
NEWTON_SCHULZ = (
    3.4445,
    -4.7750,
    2.0315,
)  # a quintic that drives singular values towards 1 in few rounds
NEWTON_SCHULZ_ROUNDS = 5


class Optimizer:
    """Updates the parameters that have a gradient. An idle head gets no step, no decay and no count."""

    def __init__(self, model: Model, settings: OptimiserSettings, precision: str) -> None:
        self.parameters, trunk = model.trained_parameters(), model.trunk()
        self._for_muon = model.layer_matrices() if settings.optimizer == "muon" else set()
        self.steps_begun = 0
        self._is_apex = settings.optimizer.startswith("apex")
        groups: dict[str, dict[str, Any]] = {}
        for name, parameter in self.parameters.items():
            key = "trunk.matrices" if parameter.ndim > 1 else "trunk.vectors"
            if self._is_apex and name not in trunk:
                key = name  # apex counts steps per group, so whatever can sit idle on its own has a group of its own
            elif name in self._for_muon:
                key = "layers"
            decay = settings.weight_decay if parameter.ndim > 1 else 0.0
            groups.setdefault(key, {"name": key, "params": [], "weight_decay": decay})[
                "params"
            ].append(parameter)
        self.param_groups = list(groups.values())  # all that a GradScaler asks of an optimiser
        self._parts: list[Any] = []
        if layers := groups.pop("layers", None):
            self._parts.append(
                Muon(
                    [layers], settings.lr, torch.bfloat16 if precision == "bf16" else torch.float32
                )
            )
        options: dict[str, Any] = {
            "lr": settings.lr,
            "betas": (settings.adam_beta1, settings.adam_beta2),
            "eps": settings.adam_eps,
        }
        if self._is_apex:
            self._parts.append(apex.optimizer(settings.optimizer, list(groups.values()), **options))
        elif settings.optimizer == "lamb":
            self._parts.append(Lamb(groups.values(), **options))
        else:
            self._parts.append(torch.optim.AdamW(groups.values(), fused=True, **options))

    def step(self, lr: float, skip: Tensor | None = None) -> None:
        """`skip` is a boolean on the device."""
        self.steps_begun += 1
        if self._is_apex and skip:  # apex counts its steps on the host
            return
        # apex counts for a group with no gradients too. It pairs the groups with others by position, so all must stay.
        idle = [(group, group.get("step")) for group in self.param_groups if not _active(group)]
        for part in self._parts:
            if skip is not None:
                part.found_inf = skip.float()
            for group in part.param_groups:
                group["lr"] = lr
            part.step()
        for group, count in idle:
            group.pop("step", None)
            group.update({"step": count} if count else {})

    def state(self) -> dict[str, Tensor]:
        state = {
            f"{name}/{key}": value
            for name, parameter in self.parameters.items()
            for key, value in self._owner(name).state.get(parameter, {}).items()
        }
        counted = [group for group in self.param_groups if "step" in group]
        return state | {
            f"{group['name']}/group_step": torch.as_tensor(group["step"]) for group in counted
        }

    def load_state(self, state: dict[str, Tensor]) -> None:
        """Take what `state` holds for our parameters."""
        groups = {group["name"]: group for group in self.param_groups}
        for full_name, value in state.items():
            name, key = full_name.rsplit("/", 1)
            if key == "group_step" and name in groups:
                groups[name]["step"] = int(value)
            elif (parameter := self.parameters.get(name)) is not None:
                self._owner(name).state[parameter][key] = value.to(parameter.device, copy=True)

    def _owner(self, name: str) -> Any:
        return self._parts[0 if name in self._for_muon else -1]


def _active(group: dict[str, Any]) -> list[Any]:
    return [parameter for parameter in group["params"] if parameter.grad is not None]


class Lamb(torch.optim.Optimizer):
    """LAMB (You et al., 2020): AdamW's update, scaled to each tensor's norm. As in apex, only where there is decay."""

    found_inf: Tensor | None = None

    def __init__(
        self, params: Iterable[dict[str, Any]], lr: float, betas: tuple[float, float], eps: float
    ) -> None:
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            if not (weights := _active(group)):
                continue
            for weight in weights:
                if not self.state[weight]:
                    moments = {key: torch.zeros_like(weight) for key in ("exp_avg", "exp_avg_sq")}
                    self.state[weight] = moments | {"step": weight.new_zeros(())}
            updates = self._directions(weights, group)
            if group["weight_decay"]:
                torch._foreach_add_(updates, weights, alpha=group["weight_decay"])
                own, its = torch.stack(torch._foreach_norm(weights + updates)).chunk(2)
                trust = torch.where((own > 0) & (its > 0), own / its, 1.0)
                torch._foreach_mul_(
                    updates,
                    (trust if self.found_inf is None else trust * (1 - self.found_inf)).unbind(),
                )
            torch._foreach_sub_(weights, updates, alpha=group["lr"])

    def _directions(self, weights: list[Tensor], group: dict[str, Any]) -> list[Tensor]:
        """Adam's directions, in one call: where its fused kernel takes zeros at a rate of -1."""
        updates = [torch.empty_like(weight) for weight in weights]
        torch._foreach_zero_(updates)
        means, squares, counts = (
            [self.state[w][key] for w in weights] for key in ("exp_avg", "exp_avg_sq", "step")
        )
        gradients: list[Any] = [weight.grad for weight in weights]
        beta1, beta2 = group["betas"]
        options = {"beta1": beta1, "beta2": beta2, "eps": group["eps"], "found_inf": self.found_inf}
        options |= {
            "lr": -1.0,
            "weight_decay": 0.0,
            "fused": True,
            "amsgrad": False,
            "maximize": False,
        }
        adamw(updates, gradients, means, squares, [], counts, **options)
        return updates


class Muon(torch.optim.Optimizer):
    """Muon (Jordan et al., 2024), as `torch.optim.Muon` with `adjust_lr_fn="match_rms_adamw"`, so at AdamW's rate.

    Unlike torch's, it takes all matrices of one shape at once, and iterates in `dtype`: most CPUs are slow in bf16.
    """

    found_inf: Tensor | None = None

    def __init__(self, params: Iterable[dict[str, Any]], lr: float, dtype: torch.dtype) -> None:
        super().__init__(params, {"lr": lr})
        self.dtype = dtype

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            by_shape = defaultdict(list)
            for weight in _active(group):
                by_shape[weight.shape].append(weight)
                if not self.state[weight]:
                    self.state[weight]["momentum_buffer"] = torch.zeros_like(weight)
            for weights in by_shape.values():
                self._update(weights, group["lr"], group["weight_decay"])

    def _update(self, weights: list[Any], lr: float, decay: float) -> None:
        counts = (
            weights[0].new_ones((), dtype=torch.bool)
            if self.found_inf is None
            else self.found_inf == 0
        )
        buffers = [self.state[weight]["momentum_buffer"] for weight in weights]
        gradients, momenta = torch.stack([weight.grad for weight in weights]), torch.stack(buffers)
        momenta = torch.where(counts, momenta.lerp(gradients, 1 - MUON_MOMENTUM), momenta)
        torch._foreach_copy_(buffers, momenta.unbind())
        updates = _orthogonalised(gradients.lerp_(momenta, MUON_MOMENTUM).to(self.dtype))
        updates = torch.where(counts, updates, 0.0).to(momenta.dtype).contiguous()
        torch._foreach_mul_(weights, torch.where(counts, 1 - lr * decay, 1.0))
        torch._foreach_sub_(
            weights, updates.unbind(), alpha=lr * 0.2 * math.sqrt(max(weights[0].shape))
        )


def _orthogonalised(matrices: Tensor) -> Tensor:
    if matrices.shape[1] > matrices.shape[2]:  # the products are square in the shorter side
        return _orthogonalised(matrices.mT).mT
    a, b, c = NEWTON_SCHULZ
    matrices = matrices / torch.linalg.matrix_norm(matrices, keepdim=True).clamp(min=1e-7)
    for _ in range(NEWTON_SCHULZ_ROUNDS):
        gram = matrices @ matrices.mT
        matrices = torch.baddbmm(
            matrices, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), matrices, beta=a
        )
    return matrices
