"""The optimiser, with its state kept by parameter name so that heads can come and go between runs."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from backbones import apex
from pretrain.planning.settings import OptimiserSettings


class Optimizer:
    """Updates the parameters that have a gradient. An idle head gets no step, no decay and no count."""

    def __init__(self, parameters: dict[str, nn.Parameter], trunk: set[str], settings: OptimiserSettings) -> None:
        # apex counts steps per group, so whatever can sit idle on its own has a group of its own.
        groups: dict[str, dict[str, Any]] = {}
        for name, parameter in parameters.items():
            decay = settings.weight_decay if parameter.ndim > 1 else 0.0
            key = f"trunk.{'matrices' if parameter.ndim > 1 else 'vectors'}" if name in trunk else name
            groups.setdefault(key, {"name": key, "params": [], "weight_decay": decay})["params"].append(parameter)
        options: dict[str, Any] = {
            "lr": settings.lr,
            "betas": (settings.adam_beta1, settings.adam_beta2),
            "eps": settings.adam_eps,
        }
        self.parameters, self.steps_begun = parameters, 0
        self.inner: torch.optim.Optimizer
        if settings.optimizer == "adamw":
            self.inner = torch.optim.AdamW(list(groups.values()), fused=True, **options)
        elif settings.optimizer == "lamb":
            self.inner = Lamb(list(groups.values()), **options)
        else:
            self.inner = apex.optimizer(settings.optimizer, list(groups.values()), **options)

    def step(self, lr: float) -> None:
        self.steps_begun += 1
        # apex counts for a group with no gradients too. It pairs the groups with others by position, so all must stay.
        groups = self.inner.param_groups
        idle = [(group, group.get("step")) for group in groups if all(p.grad is None for p in group["params"])]
        for group in groups:
            group["lr"] = lr
        self.inner.step()
        for group, count in idle:
            group.pop("step", None)
            group.update({"step": count} if count else {})

    def state(self) -> dict[str, Tensor]:
        state = {
            f"{name}/{key}": value
            for name, parameter in self.parameters.items()
            for key, value in self.inner.state.get(parameter, {}).items()
        }
        counted = [group for group in self.inner.param_groups if "step" in group]
        return state | {f"{group['name']}/group_step": torch.as_tensor(group["step"]) for group in counted}

    def load_state(self, state: dict[str, Tensor]) -> None:
        groups = {group["name"]: group for group in self.inner.param_groups}
        for full_name, value in state.items():
            name, key = full_name.rsplit("/", 1)
            if key == "group_step" and name in groups:
                groups[name]["step"] = int(value)
            elif name in self.parameters:
                self.inner.state[self.parameters[name]][key] = value.to(self.parameters[name].device, copy=True)


class Lamb(torch.optim.Optimizer):
    """LAMB (You et al., 2020): AdamW's update, scaled to each tensor's norm. As in apex, only where there is decay."""

    def __init__(self, params: Iterable[dict[str, Any]], lr: float, betas: tuple[float, float], eps: float) -> None:
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            beta1, beta2 = group["betas"]
            for weight in (weight for weight in group["params"] if weight.grad is not None):
                if not (state := self.state[weight]):
                    state["step"] = weight.new_zeros(())
                    state["exp_avg"], state["exp_avg_sq"] = torch.zeros_like(weight), torch.zeros_like(weight)
                count = state["step"].add_(1)
                mean = state["exp_avg"].lerp_(weight.grad, 1 - beta1) / (1 - beta1**count)
                square = state["exp_avg_sq"].lerp_(weight.grad.square(), 1 - beta2) / (1 - beta2**count)
                update = mean.div_(square.sqrt_().add_(group["eps"]))
                if group["weight_decay"]:
                    update.add_(weight, alpha=group["weight_decay"])
                    own, its = weight.norm(), update.norm()
                    update *= torch.where((own > 0) & (its > 0), own / its, 1.0)
                weight.sub_(update, alpha=group["lr"])
