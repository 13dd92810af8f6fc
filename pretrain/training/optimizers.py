"""The optimisers. State is kept by parameter name, so that heads can come and go between runs.

Each optimiser takes a `found_inf` tensor, as torch's fused AdamW does. If it is 1 the step changes
nothing, so a non-finite step is skipped without a host synchronisation.
"""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from backbones import apex
from backbones.optimizer_step import step_unless
from pretrain.planning.settings import OptimiserSettings
from pretrain.training.model import Model

ParameterGroup = dict[str, Any]

MUON_GROUP = "layers"
MUON_MOMENTUM = 0.95
# These are the coefficients of a quintic that drives singular values towards 1 in few rounds.
NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
NEWTON_SCHULZ_ROUNDS = 5


class Optimizer:
    """Updates the parameters that have a gradient. Inactive heads are left unchanged."""

    def __init__(self, model: Model, settings: OptimiserSettings, precision: str) -> None:
        self.parameters = model.trained_parameters()
        self.steps_begun = 0
        self._for_muon = model.layer_matrices() if settings.optimizer == "muon" else set()
        self._is_apex = settings.optimizer.startswith("apex")

        groups: dict[str, ParameterGroup] = {}
        trunk = model.trunk()
        for name, parameter in self.parameters.items():
            if self._is_apex and name not in trunk:
                key = name  # apex counts steps per group, so each head's tensor needs its own.
            elif name in self._for_muon:
                key = MUON_GROUP
            else:
                key = "trunk.matrices" if parameter.ndim > 1 else "trunk.vectors"
            decay = settings.weight_decay if parameter.ndim > 1 else 0.0
            group = groups.setdefault(key, {"name": key, "params": [], "weight_decay": decay})
            group["params"].append(parameter)
        self.param_groups = list(groups.values())  # GradScaler reads only this attribute.

        self._optimizers: list[Any] = []
        if MUON_GROUP in groups:
            dtype = torch.bfloat16 if precision == "bf16" else torch.float32
            self._optimizers.append(Muon([groups.pop(MUON_GROUP)], float(settings.lr), dtype))
        self._optimizers.append(_main_optimizer(list(groups.values()), settings))

    def step(self, lr: float, skip: Tensor | None = None) -> None:
        """Update the weights, unless `skip`, a boolean on the device, is true."""
        self.steps_begun += 1
        # apex counts a step even for a group with no gradients, so we put that count back. Such
        # a group cannot be left out, because apex pairs its groups with others by position.
        idle = [(group, group.get("step")) for group in self.param_groups if not _active(group)]
        for optimizer in self._optimizers:
            for group in optimizer.param_groups:
                group["lr"] = lr
            step_unless(skip, optimizer, takes_found_inf=not self._is_apex)
        for group, count in idle:
            if count:
                group["step"] = count
            else:
                group.pop("step", None)

    def state(self) -> dict[str, Tensor]:
        """Return the state under names such as `PARAMETER/exp_avg` and `GROUP/group_step`."""
        state = {
            f"{name}/{key}": value
            for name, parameter in self.parameters.items()
            for key, value in self._optimizer_of(name).state.get(parameter, {}).items()
        }
        for group in self.param_groups:
            if "step" in group:
                state[f"{group['name']}/group_step"] = torch.as_tensor(group["step"])
        return state

    def load_state(self, state: dict[str, Tensor]) -> None:
        """Load the state of the trained parameters, and ignore any other entries."""
        groups = {group["name"]: group for group in self.param_groups}
        for full_name, value in state.items():
            name, key = full_name.rsplit("/", 1)
            if key == "group_step" and name in groups:
                groups[name]["step"] = int(value)
            elif name in self.parameters:
                parameter = self.parameters[name]
                own_state = self._optimizer_of(name).state[parameter]
                own_state[key] = value.to(parameter.device, copy=True)

    def _optimizer_of(self, name: str) -> Any:
        return self._optimizers[0 if name in self._for_muon else -1]


def _main_optimizer(
    groups: list[ParameterGroup], settings: OptimiserSettings
) -> torch.optim.Optimizer:
    options: dict[str, Any] = {
        "lr": float(settings.lr),
        "betas": (settings.adam_beta1, settings.adam_beta2),
        "eps": settings.adam_eps,
    }
    if settings.optimizer.startswith("apex"):
        return apex.optimizer(settings.optimizer, groups, **options)
    if settings.optimizer == "lamb":
        return Lamb(groups, **options)
    return torch.optim.AdamW(groups, fused=True, **options)


def _active(group: ParameterGroup) -> list[Any]:
    return [parameter for parameter in group["params"] if parameter.grad is not None]


class Lamb(torch.optim.Optimizer):
    """LAMB (You et al., 2020): AdamW's update, scaled to each tensor's norm.

    As in apex, tensors without weight decay are not scaled.
    """

    found_inf: Tensor | None = None

    def __init__(
        self, params: Iterable[ParameterGroup], lr: float, betas: tuple[float, float], eps: float
    ) -> None:
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in filter(_active, self.param_groups):
            weights = _active(group)
            updates = self._adam_directions(weights, group)
            if group["weight_decay"]:
                torch._foreach_add_(updates, weights, alpha=group["weight_decay"])
                norms = torch.stack(torch._foreach_norm(weights + updates))
                weight_norms, update_norms = norms.chunk(2)
                is_defined = (weight_norms > 0) & (update_norms > 0)
                trust_ratios = torch.where(is_defined, weight_norms / update_norms, 1.0)
                if self.found_inf is not None:
                    trust_ratios *= 1 - self.found_inf
                torch._foreach_mul_(updates, trust_ratios.unbind())
            torch._foreach_sub_(weights, updates, alpha=group["lr"])

    def _adam_directions(self, weights: list[Any], group: ParameterGroup) -> list[Tensor]:
        """Return Adam's update directions, by applying its fused step to zeros at a rate of -1."""
        for weight in weights:
            if not self.state[weight]:
                self.state[weight] = {
                    "exp_avg": torch.zeros_like(weight),
                    "exp_avg_sq": torch.zeros_like(weight),
                    "step": weight.new_zeros(()),
                }
        directions = [torch.empty_like(weight) for weight in weights]
        torch._foreach_zero_(directions)
        adamw(
            params=directions,
            grads=[weight.grad for weight in weights],
            exp_avgs=[self.state[weight]["exp_avg"] for weight in weights],
            exp_avg_sqs=[self.state[weight]["exp_avg_sq"] for weight in weights],
            max_exp_avg_sqs=[],
            state_steps=[self.state[weight]["step"] for weight in weights],
            lr=-1.0,
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            eps=group["eps"],
            weight_decay=0.0,
            found_inf=self.found_inf,
            fused=True,
            amsgrad=False,
            maximize=False,
        )
        return directions


class Muon(torch.optim.Optimizer):
    """Muon (Jordan et al., 2024), as `torch.optim.Muon` with `adjust_lr_fn="match_rms_adamw"`.

    So it shares AdamW's rate. Unlike torch's, it takes all matrices of one shape at once, and it
    iterates in `dtype`, because most CPUs are slow in bf16.
    """

    found_inf: Tensor | None = None

    def __init__(self, params: Iterable[ParameterGroup], lr: float, dtype: torch.dtype) -> None:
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
        found_inf = weights[0].new_zeros(()) if self.found_inf is None else self.found_inf
        is_finite = found_inf == 0
        buffers = [self.state[weight]["momentum_buffer"] for weight in weights]
        gradients = torch.stack([weight.grad for weight in weights])
        momenta = torch.stack(buffers)
        momenta = torch.where(is_finite, momenta.lerp(gradients, 1 - MUON_MOMENTUM), momenta)
        torch._foreach_copy_(buffers, momenta.unbind())

        nesterov = gradients.lerp_(momenta, MUON_MOMENTUM)
        updates = _orthogonalise(nesterov.to(self.dtype))
        updates = torch.where(is_finite, updates, 0.0).to(momenta.dtype).contiguous()
        rate = lr * 0.2 * math.sqrt(max(weights[0].shape))  # This gives AdamW's usual RMS.
        torch._foreach_mul_(weights, torch.where(is_finite, 1 - lr * decay, 1.0))
        torch._foreach_sub_(weights, updates.unbind(), alpha=rate)


def _orthogonalise(matrices: Tensor) -> Tensor:
    """Return the matrices (count, rows, columns) with their singular values brought close to 1."""
    if matrices.shape[1] > matrices.shape[2]:  # The Gram matrix of the shorter side is smaller.
        return _orthogonalise(matrices.mT).mT
    a, b, c = NEWTON_SCHULZ
    matrices = matrices / torch.linalg.matrix_norm(matrices, keepdim=True).clamp(min=1e-7)
    for _ in range(NEWTON_SCHULZ_ROUNDS):
        gram = matrices @ matrices.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        matrices = torch.baddbmm(matrices, polynomial, matrices, beta=a)
    return matrices
