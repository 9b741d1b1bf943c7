"""The built-in optimizers."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw
from torch.optim.sgd import sgd

from sparkdl_sync.config.schema import RunConfig
from sparkdl_sync.engine.optim.layerwise import Lamb, Lars
from sparkdl_sync.engine.optim.light_optimizer import LightOptimizer

BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)
# Muon's quintic, which lifts small singular values quickly and leaves all of them near 1.
_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
_ITERATIONS = 5
_EPSILON = 1e-7


def build(
    model: nn.Module, config: RunConfig, head: str = "", *, ends_in_layer: bool = True
) -> Sgd | Lars | Lamb | AdamW:
    """Make the optimizer that the settings name.

    Batch norm gets no weight decay. Outside the layer that `head` names, the rate is multiplied by finetune.body_lr.
    Without `ends_in_layer`, the model's outputs come from parameters of its own, so its last layer is an inner one.
    """
    settings = config.optimizer
    norms = {p for module in model.modules() if isinstance(module, BATCH_NORMS) for p in module.parameters()}
    matrices = _inner_matrices(model, ends_in_layer) if settings.name == "muon" else None
    groups: dict[tuple[float, float, bool], list[nn.Parameter]] = {}
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            is_left_to_adamw = matrices is not None and parameter not in matrices
            rate = settings.adamw_lr if is_left_to_adamw else config.lr.base
            rate *= config.finetune.body_lr if head and not name.startswith(f"{head}.") else 1
            decay = 0.0 if parameter in norms else settings.weight_decay
            groups.setdefault((rate, decay, is_left_to_adamw), []).append(parameter)
    listed: list[dict[str, Any]] = [
        {"params": p, "lr": rate, "weight_decay": decay} for (rate, decay, _), p in groups.items()
    ]
    momentum = {"momentum": settings.momentum, "nesterov": settings.nesterov and settings.momentum > 0}
    if matrices is not None:
        return Muon([group | momentum if group["params"][0] in matrices else group for group in listed])
    if settings.name == "adamw":
        return AdamW(listed)
    if settings.name == "lamb":
        return Lamb(listed)
    if settings.name == "lars":
        return Lars([group | {"momentum": settings.momentum, "trust": settings.trust} for group in listed])
    return Sgd([group | momentum for group in listed])


def _inner_matrices(model: nn.Module, ends_in_layer: bool) -> set[Tensor]:
    """Give the weights of the linear and convolutional layers, but for the last. Embeddings are not among them."""
    layers = [layer for layer in model.modules() if isinstance(layer, (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d))]
    inner = layers[:-1] if ends_in_layer else layers
    # A parametrized layer would compute its `weight`.
    return {each for layer in inner for name, each in layer.named_parameters(recurse=False) if name == "weight"}


class _Fused(LightOptimizer, ABC):
    """Takes one of torch's own fused updates."""

    # GradScaler then sets `grad_scale` and `found_inf` for the kernel, where it would wait to read them.
    _step_supports_amp_scaling = True

    @torch.no_grad()
    def step(self) -> None:
        for group in self.param_groups:
            self._update(group, [parameter for parameter in group["params"] if parameter.grad is not None])

    @abstractmethod
    def _update(self, group: dict[str, Any], parameters: list[Any]) -> None: ...


class Sgd(_Fused):
    def _update(self, group: dict[str, Any], parameters: list[Any]) -> None:
        sgd(
            parameters,
            [parameter.grad for parameter in parameters],
            self._moments(parameters, "momentum_buffer"),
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


class AdamW(_Fused):
    """It has torch's defaults, and torch's names for the state."""

    def _update(self, group: dict[str, Any], parameters: list[Any]) -> None:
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


class Muon(AdamW):
    """Momentum that is made nearly orthogonal, for filters and matrices (Jordan et al., 2024).

    A group that has a `momentum` takes Muon's step, and any other AdamW's.
    """

    _step_supports_amp_scaling = False

    def _update(self, group: dict[str, Any], parameters: list[Any]) -> None:
        if "momentum" not in group:
            super()._update(group, parameters)
            return
        for weights, velocity in zip(parameters, self._moments(parameters, "momentum_buffer"), strict=True):
            velocity.mul_(group["momentum"]).add_(weights.grad)
            direction = weights.grad.add(velocity, alpha=group["momentum"]) if group["nesterov"] else velocity
            update = orthogonalised(direction.flatten(1))
            rows, columns = update.shape
            weights.mul_(1 - group["lr"] * group["weight_decay"])
            weights.sub_(update.reshape(weights.shape), alpha=group["lr"] * math.sqrt(max(1, rows / columns)))


def orthogonalised(matrix: Tensor) -> Tensor:
    """Bring a matrix's singular values near 1, by Newton-Schulz iterations."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalised(matrix.T).T
    linear, cubic, quintic = _COEFFICIENTS
    current: Tensor = matrix / (torch.linalg.matrix_norm(matrix) + _EPSILON)
    for _ in range(_ITERATIONS):
        gram = current @ current.T
        current = torch.addmm(current, torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic), current, beta=linear)
    return current
