"""The built-in optimizers."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.sgd import sgd

from sparkdl_sync.config.schema import RunConfig
from sparkdl_sync.engine.optim.adamw import AdamW
from sparkdl_sync.engine.optim.layerwise import Lamb, Lars
from sparkdl_sync.engine.optim.light_optimizer import LightOptimizer
from sparkdl_sync.engine.optim.muon import Muon

BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)


def build(model: nn.Module, config: RunConfig, head: str = "") -> Sgd | Lars | Lamb | AdamW:
    """Make the optimizer that the settings name.

    Batch norm gets no weight decay. Outside the layer that `head` names, the rate is multiplied by finetune.body_lr.
    """
    settings = config.optimizer
    norms = {p for module in model.modules() if isinstance(module, BATCH_NORMS) for p in module.parameters()}
    matrices = _inner_matrices(model) if settings.name == "muon" else None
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


def _inner_matrices(model: nn.Module) -> set[Tensor]:
    """Give the weights of the linear and convolutional layers, but for the last. Embeddings are not among them."""
    layers = [layer for layer in model.modules() if isinstance(layer, (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d))]
    return {layer.weight for layer in layers[:-1]}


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
