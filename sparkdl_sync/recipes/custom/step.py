"""Adapts a user's step, which applies the model to a batch itself and returns the loss."""

from __future__ import annotations

import contextlib
import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from sparkdl_sync.columns.schema import LABEL
from sparkdl_sync.console import some
from sparkdl_sync.dataset.loader import by_name
from sparkdl_sync.engine.batch import Batch
from sparkdl_sync.engine.device import full_precision
from sparkdl_sync.engine.task import Loss, Step
from sparkdl_sync.errors import UsageError
from sparkdl_sync.recipes.custom.forward import apply_model, spare_batch_norms
from sparkdl_sync.recipes.custom.held_tensors import on_device
from sparkdl_sync.recipes.custom.loss import in_float32, read_weight, summed
from sparkdl_sync.recipes.custom.weighted_means import WeightedMeans
from sparkdl_sync.tasks.outputs import in_own_type
from sparkdl_sync.tasks.spec import TaskSpec
from sparkdl_sync.torch_private import map_tensors


class StepResult(NamedTuple):
    """The means over a batch that a step has returned."""

    loss: Tensor
    weight: Tensor | None  # what the loss is a mean over, if the step says
    values: dict[str, Tensor]
    counts: Mapping[str, int] = {}  # of the values that are no means over the rows
    metrics: Mapping[str, nn.Module] = {}  # those that add up a whole validation themselves


class OwnStep(Step):
    """Calls a user's step with a dict, and turns the means that it returns into sums."""

    weighs_rows = True  # Any step may skip a batch.

    def __init__(self, spec: TaskSpec, step: Callable[..., Any], device: torch.device) -> None:
        self._spec = spec
        self._step = on_device(step, device)
        self._device = device
        self.logged = spec.step_use.trained
        self.validated = spec.step_use.validated

    def __call__(self, model: nn.Module, batch: Batch) -> Loss:
        spare_batch_norms(model, batch.size)
        return self._summed(model, batch, training=True)

    def validate(self, model: nn.Module, batch: Batch) -> tuple[Any, Loss]:
        """The step may change its batch in place. So it goes after the model, and gets a copy of the labels."""
        returned = apply_model(self._spec.call, model, batch.inputs) if self._spec.outputs.are_explained else None
        copied = replace(batch, targets=map_tensors(Tensor.clone, batch.targets))
        return returned, self._summed(model, copied, training=False)

    def argument(self, batch: Batch) -> Any:
        """Give a finished batch in the form that the step takes."""
        named = by_name(self._spec.schema, batch.inputs)
        return named | {LABEL: in_own_type(batch.targets, self._spec.outputs)} if self._spec.has_label else named

    def result(self, model: nn.Module, batch: Batch, *, training: bool) -> StepResult:
        """Run the step on a finished batch."""
        with _BceInFloat32() if torch.is_autocast_enabled("cuda") else contextlib.nullcontext():
            return self._result(model, batch, training=training)

    def _result(self, model: nn.Module, batch: Batch, *, training: bool) -> StepResult:
        return self._read(self._step(model, self.argument(batch)))

    def _read(self, returned: Any) -> StepResult:
        """Take a loss, a dict with a `loss`, a loss and a dict, the output of a Hugging Face model, or None."""
        if returned is None:
            zero = torch.zeros((), device=self._device)
            return StepResult(zero, zero, {})
        loss = returned
        named: dict[str, Any] = {}
        if hasattr(returned, "loss"):
            loss = returned.loss
        elif isinstance(returned, Mapping) and "loss" in returned:
            loss = returned["loss"]
            named = dict(returned)
        elif isinstance(returned, tuple) and len(returned) == 2 and isinstance(returned[1], Mapping):
            loss, named = returned[0], dict(returned[1])
        if not isinstance(loss, Tensor):
            raise UsageError(
                f"The step gave a {type(loss).__name__} as its loss. Return a tensor, or a dict of it and other "
                'values, as in {"loss": loss, "recall": recall}.'
            )
        weight = named.pop("weight", None) if self._spec.step_use.returns_weight else None
        return StepResult(*read_weight(loss.float().mean(), weight), logged_means(named))

    def _summed(self, model: nn.Module, batch: Batch, *, training: bool) -> Loss:
        use = self._spec.loss_use
        means = WeightedMeans()
        with means if use.weighs_rows else contextlib.nullcontext():
            result = self.result(model, batch, training=training)
        weight = means.weight if result.weight is None else result.weight
        logs = _logs(result, self.logged if training else self.validated, batch.size, weight)
        return summed(result.loss, weight, batch.size, use)._replace(logs=logs)


class _BceInFloat32(TorchFunctionMode):
    """CUDA's autocast computes torch's other losses in float32, and refuses this one. The trial's CPU allows it."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if function is not functional.binary_cross_entropy:
            return function(*args, **(kwargs or {}))
        with full_precision("cuda"):
            return function(*in_float32(args), **in_float32(kwargs or {}))


def _logs(result: StepResult, names: Sequence[str], rows: int, weight: Tensor | None) -> Tensor | None:
    """Give each value's sum, and what that is divided by. Both are 0 for a value that this batch lacks."""
    if unknown := [name for name in result.values if name not in names]:
        warnings.warn(f"{some(unknown)} is not logged, because the step did not give it in its trial.", stacklevel=1)
    zero = result.loss.new_zeros(())
    pairs = []
    for name in names:
        count = result.counts.get(name, rows) if name in result.values else 0
        pairs.append(torch.stack([result.values[name].to(zero) * count if count else zero, zero + count]))
    if not pairs:
        return None
    logs = torch.stack(pairs)
    # Where everything is masked, a value is often 0 / 0.
    return logs if weight is None else logs.masked_fill((weight == 0) & logs[:, :1].isnan(), 0)


def logged_means(named: Mapping[str, Any]) -> dict[str, Tensor]:
    """Give the values besides the loss, by their plain names."""
    values = {plain_name(name): _mean(name, value) for name, value in named.items()}
    values.pop("loss", None)
    if "count" in values:
        raise UsageError("The step gives a value called count, and val_count is the number of rows. Rename it.")
    return values


def plain_name(name: str) -> str:
    """Take a split's name off a value's. A run puts `train_` or `val_` before it."""
    return re.sub(r"^(train|training|val|valid|validation)[_/]", "", str(name)).replace("/", "_")


def _mean(name: str, value: Any) -> Tensor:
    try:
        return torch.as_tensor(value).detach().float().mean()
    except (TypeError, ValueError, RuntimeError):
        raise UsageError(f"The step gave a {type(value).__name__} as {name}, and only numbers are logged.") from None
