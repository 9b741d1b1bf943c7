"""AdamW, with torch's own fused update, its defaults and its names for the state."""

from __future__ import annotations

from typing import Any

import torch
from torch.optim.adamw import adamw

from sparkdl_sync.engine.optim.light_optimizer import LightOptimizer


class AdamW(LightOptimizer):
    # GradScaler then sets `grad_scale` and `found_inf` for the kernel, where it would wait to read them.
    _step_supports_amp_scaling = True

    @torch.no_grad()
    def step(self) -> None:
        for group in self.param_groups:
            self._update(group, [parameter for parameter in group["params"] if parameter.grad is not None])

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
