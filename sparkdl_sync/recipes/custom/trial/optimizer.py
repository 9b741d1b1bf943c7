"""Checks that a user's optimizer can be driven by the training loop, and resumed."""

from __future__ import annotations

import contextlib
import inspect
import warnings
from collections.abc import Callable, Container, Iterator
from typing import Any

import torch
from torch import nn

from sparkdl_sync.engine import nests
from sparkdl_sync.engine.copying import copy_attributes
from sparkdl_sync.engine.optim.optimizer_state import OptimizerState
from sparkdl_sync.engine.randomness import kept_randomness, seed_generators
from sparkdl_sync.errors import UsageError
from sparkdl_sync.recipes.custom.trial.probe import Fault, Finding
from sparkdl_sync.tasks.spec import OwnParts

_STEPS = 3
# The rehearsal is on parameters of at most this length in each dimension, so a large model costs no more.
_LONGEST = 4


def own_rate(parts: OwnParts) -> float | None:
    """Give the learning rate of a user's optimizer. One that the loop cannot drive is refused."""
    if parts.optimizer is None and parts.model_optimizer is None:
        return None
    # Making an optimizer does not change its parameters.
    optimizer = parts.optimizer_for(parts.model)
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise UsageError("optimizer must make an optimizer, as does: lambda p: torch.optim.AdamW(p, lr=1e-3)")
    name = type(optimizer).__name__
    if not {p for group in optimizer.param_groups for p in group["params"]} <= set(parts.model.parameters()):
        raise UsageError(
            f"{name} was made for other parameters than those that the function was given, so it would not train the "
            "workers' model. Make it from the argument, as does: lambda p: torch.optim.AdamW(p, lr=1e-3)"
        )
    closure = inspect.signature(optimizer.step).parameters.get("closure")
    if closure and closure.default is inspect.Parameter.empty:
        raise UsageError(f"{name} needs a closure, to compute the loss several times in a step. Use another optimizer.")
    if any(group.get("lr") is None for group in optimizer.param_groups):
        raise UsageError(f"{name} has no learning rate for the schedule to scale. Make it with one, such as lr=1e-3.")
    return float(optimizer.param_groups[0]["lr"])


def optimizer_findings(parts: OwnParts) -> Iterator[Finding]:
    """Take a few steps on made-up gradients, with a resume and without, and name what goes wrong."""
    if parts.optimizer is None:
        return
    try:
        with kept_randomness(), warnings.catch_warnings(action="ignore"):
            whole = Rehearsal(parts.model, parts.optimizer)
            whole.take(range(_STEPS))
            resumed = whole.resumed()
            for rehearsal in (whole, resumed):
                rehearsal.take(range(_STEPS, 2 * _STEPS))
    except Exception as error:  # It may need a GPU, or the real shapes.
        yield f"Your optimizer could not be tried on the driver, so its resume is unchecked ({error})."
        return
    name = type(whole.optimizer).__name__
    if whole.sets_own_rate:
        yield Fault(f"{name} changes its own lr, which the lr settings would replace. Use those alone.")
    pairs = zip(whole.parameters.values(), resumed.parameters.values(), strict=True)
    if not all(torch.allclose(one, other, rtol=0, atol=0, equal_nan=True) for one, other in pairs):
        yield Fault(
            f"{name} has state that its state_dict() leaves out, or that is not made of tensors and plain values. "
            "A resume would change the result. Keep it in the optimizer's state or its groups.",
            "state",
        )


def obstacle_to_sharding(parts: OwnParts) -> str | None:
    """Name a user's optimizer unless it updates each tensor by itself, which lets owners divide its work."""
    if (optimizer := parts.optimizer_for(parts.model)) is None or type(optimizer).__module__.startswith("torch.optim."):
        return None
    with contextlib.suppress(Exception), kept_randomness(), warnings.catch_warnings(action="ignore"):
        if parts.optimizer and _works_in_halves(parts.model, parts.optimizer):
            return None
    return (
        f"the optimizer {type(optimizer).__name__}, which would have to update each tensor by itself, "
        "pass over those whose grad is None, and draw no random numbers"
    )


def _works_in_halves(model: nn.Module, make: Callable[..., Any]) -> bool:
    whole = Rehearsal(model, make)
    whole.take(range(2 * _STEPS))
    names = list(whole.parameters)
    for own in (names[::2], names[1::2]):
        half = Rehearsal(model, make)
        others = {half.parameters[name] for name in names if name not in own}
        for parameter in others:
            half.optimizer.state.pop(parameter, None)
        half.take(range(2 * _STEPS), without=others)
        if any(map(half.optimizer.state.get, others)) or half.optimizer.state_dict().keys() != {
            "state",
            "param_groups",
        }:
            return False
        if not all(torch.equal(half.parameters[name], whole.parameters[name]) for name in own):
            return False
    return True


class Rehearsal:
    """An optimizer on small parameters that stand for a model's."""

    def __init__(self, model: nn.Module, make: Callable[..., Any]) -> None:
        self._model = model
        self._make = make
        seed_generators(0)
        self.parameters = {
            name: nn.Parameter(torch.randn([min(length, _LONGEST) for length in real.shape]), real.requires_grad)
            for name, real in model.named_parameters()
        }
        for name, real in model.named_parameters():
            copy_attributes(real, self.parameters[name])
        self.optimizer = make(iter(self.parameters.values()))
        self._rates = self._current_rates()
        self.sets_own_rate = False

    def take(self, steps: range, without: Container[nn.Parameter] = frozenset()) -> None:
        for step in steps:
            seed_generators(step)
            for parameter in self.parameters.values():
                parameter.grad = torch.randn_like(parameter) if parameter.requires_grad else None
                if parameter.grad is not None and isinstance(self.optimizer, torch.optim.SparseAdam):
                    parameter.grad = parameter.grad.to_sparse(1)
                if parameter in without:
                    parameter.grad = None
            for group, rate in zip(self.optimizer.param_groups, self._rates, strict=True):
                group["lr"] = rate
            self.optimizer.step()
            self.sets_own_rate |= self._current_rates() != self._rates

    def resumed(self) -> Rehearsal:
        """Do what a new worker does: make an optimizer, then load the weights and the optimizer's state."""
        other = Rehearsal(self._model, self._make)
        for name, parameter in other.parameters.items():
            parameter.data.copy_(self.parameters[name])
        tensors: dict[str, torch.Tensor] = {}
        described = nests.pack(OptimizerState(self.optimizer, self.parameters.items()).state_dict(), "", tensors)
        state = nests.unpack(described, tensors, torch.device("cpu"))
        OptimizerState(other.optimizer, other.parameters.items()).load_state_dict(state)
        return other

    def _current_rates(self) -> list[float]:
        return [float(group["lr"]) for group in self.optimizer.param_groups]
