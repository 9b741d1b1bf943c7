"""The built-in optimizers."""

from __future__ import annotations

import torch
from torch import nn
from torch.optim.adamw import adamw
from torch.optim.sgd import sgd

from sparkdl_sync.config.schema import RunConfig
from sparkdl_sync.engine.optim.layerwise import Lamb, Lars
from sparkdl_sync.engine.optim.light_optimizer import LightOptimizer

BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)


def build(model: nn.Module, config: RunConfig, head: str = "") -> Sgd | Lars | Lamb | AdamW:
    """Make the optimizer that the settings name.

    Batch norm gets no weight decay. Outside the layer that `head` names, the rate is multiplied by finetune.body_lr.
    """
    settings = config.optimizer
    norms = {p for module in model.modules() if isinstance(module, BATCH_NORMS) for p in module.parameters()}
    groups: dict[tuple[float, float], list[nn.Parameter]] = {}
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            rate = config.lr.base * (config.finetune.body_lr if head and not name.startswith(f"{head}.") else 1)
            groups.setdefault((rate, 0.0 if parameter in norms else settings.weight_decay), []).append(parameter)
    listed = [{"params": p, "lr": rate, "weight_decay": decay} for (rate, decay), p in groups.items()]
    if settings.name == "adamw":
        return AdamW(listed)
    if settings.name == "lamb":
        return Lamb(listed)
    if settings.name == "lars":
        return Lars([group | {"momentum": settings.momentum, "trust": settings.trust} for group in listed])
    momentum = {"momentum": settings.momentum, "nesterov": settings.nesterov and settings.momentum > 0}
    return Sgd([group | momentum for group in listed])


class Sgd(LightOptimizer):
    """Takes torch's own fused update."""

    # GradScaler then sets `grad_scale` and `found_inf` for the kernel, where it would wait to read them.
    _step_supports_amp_scaling = True

    @torch.no_grad()
    def step(self) -> None:
        for group in self.param_groups:
            parameters = [parameter for parameter in group["params"] if parameter.grad is not None]
            for parameter in parameters:
                if not self.state[parameter]:
                    self.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
            sgd(
                parameters,
                [parameter.grad for parameter in parameters],
                [self.state[parameter]["momentum_buffer"] for parameter in parameters],
                fused=True,
                grad_scale=getattr(self, "grad_scale", None),
                found_inf=getattr(self, "found_inf", None),
                weight_decay=group["weight_decay"],
                momentum=group["momentum"],
                lr=group["lr"],
                dampening=0,
                nesterov=group["nesterov"],
                maximize=False,
            )


class AdamW(LightOptimizer):
    """Takes torch's own fused update, with its defaults and its names for the state."""

    _step_supports_amp_scaling = True

    @torch.no_grad()
    def step(self) -> None:
        for group in self.param_groups:
            parameters = [parameter for parameter in group["params"] if parameter.grad is not None]
            states = [self.state[parameter] for parameter in parameters]
            for parameter, state in zip(parameters, states, strict=True):
                if not state:
                    state["step"] = parameter.new_zeros(())
                    state["exp_avg"] = torch.zeros_like(parameter)
                    state["exp_avg_sq"] = torch.zeros_like(parameter)
            adamw(
                parameters,
                [parameter.grad for parameter in parameters],
                [state["exp_avg"] for state in states],
                [state["exp_avg_sq"] for state in states],
                [],
                [state["step"] for state in states],
                fused=True,
                grad_scale=getattr(self, "grad_scale", None),
                found_inf=getattr(self, "found_inf", None),
                amsgrad=False,
                beta1=0.9,
                beta2=0.999,
                lr=group["lr"],
                weight_decay=group["weight_decay"],
                eps=1e-8,
                maximize=False,
            )
