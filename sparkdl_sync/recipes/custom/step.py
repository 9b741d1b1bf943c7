"""The objective of a user's step, which applies the model to a batch itself and returns the loss."""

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
from sparkdl_sync.config import metric_names
from sparkdl_sync.console import some
from sparkdl_sync.engine.batch import Batch
from sparkdl_sync.engine.device import full_precision
from sparkdl_sync.engine.task import Loss, Measurement, Metric, Objective
from sparkdl_sync.errors import UsageError
from sparkdl_sync.recipes.custom.forward import apply_model, spare_batch_norms
from sparkdl_sync.recipes.custom.held_tensors import on_device
from sparkdl_sync.recipes.custom.lightning import LightningStep
from sparkdl_sync.recipes.custom.loss import in_float32
from sparkdl_sync.recipes.custom.weighted_means import WeightedMeans
from sparkdl_sync.tasks.outputs import in_own_type
from sparkdl_sync.tasks.spec import TaskSpec
from sparkdl_sync.tasks.supervised import Supervised


class StepResult(NamedTuple):
    """The means over a batch that a step has returned."""

    loss: Tensor
    values: dict[str, Tensor]


def left_to_the_step(model: nn.Module, inputs: Any) -> nn.Module:
    """Stand in for a task's forward pass. The objective then gets the model in place of its outputs."""
    return model


class StepObjective(Objective):
    """Measures what the step returns. If the model's outputs predict the label, `supervised` adds its metrics."""

    def __init__(
        self,
        spec: TaskSpec,
        device: torch.device,
        supervised: Supervised | None,
        best: str | None,
    ) -> None:
        assert spec.own is not None
        assert spec.own.step is not None
        self._spec = spec
        self._step = on_device(spec.own.step, device)
        self._supervised = supervised
        self.weighs_rows = spec.step_use.targets_in_a_row is not None
        self.logged = spec.step_use.trained
        self.means = list(dict.fromkeys(["loss", *spec.step_use.validated, *(supervised.means if supervised else ())]))
        self.goal = [Metric(best, metric_names.higher_is_better(best)) if best else Metric("loss")]
        if supervised:
            self.kept = supervised.kept
            self.summaries = [name for name in supervised.summaries if name not in self.means]

    def loss(self, outputs: nn.Module, batch: Batch) -> Loss:
        spare_batch_norms(outputs, batch.size)
        (total, weight, _), values = self._summed(outputs, batch, training=True)
        pairs = [torch.stack(pair) for pair in _sums(values, self.logged, batch.size, total).values()]
        return Loss(total, weight, torch.stack(pairs) if pairs else None)

    def measure(self, outputs: nn.Module, batch: Batch) -> Measurement:
        measured = Measurement({})
        if self._supervised:  # It goes first, because the step may change its batch in place.
            returned = apply_model(self._spec.call, outputs, batch.inputs)
            measured = self._supervised.measure(returned, replace(batch, targets=batch.targets.clone()))
        (total, weight, _), values = self._summed(outputs, batch, training=False)
        means = dict(measured.means) | _sums(values, self._spec.step_use.validated, batch.size, total)
        return Measurement(means | {"loss": (total, batch.size if weight is None else weight)}, measured.kept)

    def derive(self, means: Mapping[str, float]) -> Mapping[str, float]:
        return self._supervised.derive(means) if self._supervised else {}

    def summarise(self, kept: Mapping[str, Tensor]) -> Mapping[str, Tensor | float]:
        return self._supervised.summarise(kept) if self._supervised else {}

    def argument(self, batch: Batch) -> Any:
        """Give a finished batch in the form that the step takes."""
        labels = in_own_type(batch.targets) if self._spec.has_label else None
        is_named = isinstance(batch.inputs, Mapping)
        if isinstance(self._step, LightningStep) and not is_named:
            return batch.inputs if labels is None else (batch.inputs, labels)
        named = dict(batch.inputs) if is_named else {self._spec.name_of_input: batch.inputs}
        return named if labels is None else named | {LABEL: labels}

    def call(self, model: nn.Module, batch: Batch, *, training: bool) -> StepResult:
        """Run the step on a finished batch."""
        with _BceInFloat32() if torch.is_autocast_enabled("cuda") else contextlib.nullcontext():
            if isinstance(self._step, LightningStep):
                return _read(self._step(model, self.argument(batch), batch.number, training=training))
            return _read(self._step(model, self.argument(batch)))

    def _summed(self, model: nn.Module, batch: Batch, *, training: bool) -> tuple[Loss, dict[str, Tensor]]:
        unit = self._spec.step_use.targets_in_a_row
        means = WeightedMeans()
        with means if unit else contextlib.nullcontext():
            loss, values = self.call(model, batch, training=training)
        if unit and means.divisor is not None and means.weight is not None:
            return Loss(loss * means.divisor / unit, means.weight / unit), values
        return Loss(loss * batch.size), values


class _BceInFloat32(TorchFunctionMode):
    """CUDA's autocast computes torch's other losses in float32, and refuses this one. The trial's CPU allows it."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if function is not functional.binary_cross_entropy:
            return function(*args, **(kwargs or {}))
        with full_precision("cuda"):
            return function(*in_float32(args), **in_float32(kwargs or {}))


def _sums(values: dict[str, Tensor], names: Sequence[str], rows: int, like: Tensor) -> dict[str, tuple[Tensor, Tensor]]:
    """Give each value's sum over the rows, and their number. Both are 0 for a value that this batch lacks."""
    if unknown := [name for name in values if name not in names]:
        warnings.warn(f"{some(unknown)} is not logged, because the step did not give it in its trial.", stacklevel=1)
    zero = like.new_zeros(())
    return {name: (values[name].to(zero) * rows, zero + rows) if name in values else (zero, zero) for name in names}


def _read(returned: Any) -> StepResult:
    """Take a loss, a dict with a `loss`, a loss and a dict, or the output of a Hugging Face model."""
    loss = returned
    named: Mapping[str, Any] = {}
    if hasattr(returned, "loss"):
        loss = returned.loss
    elif isinstance(returned, Mapping) and "loss" in returned:
        loss = returned["loss"]
        named = returned
    elif isinstance(returned, tuple) and len(returned) == 2 and isinstance(returned[1], Mapping):
        loss, named = returned
    if not isinstance(loss, Tensor):
        raise UsageError(
            f"The step gave a {type(loss).__name__} as its loss. Return a tensor, or a dict of it and other values, "
            'as in {"loss": loss, "recall": recall}.'
        )
    values = {plain_name(name): _mean(name, value) for name, value in named.items()}
    values.pop("loss", None)
    if "count" in values:
        raise UsageError("The step gives a value called count, and val_count is the number of rows. Rename it.")
    return StepResult(loss.float().mean(), values)


def plain_name(name: str) -> str:
    """Take a split's name off a value's. A run puts `train_` or `val_` before it."""
    return re.sub(r"^(train|training|val|valid|validation)[_/]", "", str(name)).replace("/", "_")


def _mean(name: str, value: Any) -> Tensor:
    try:
        return torch.as_tensor(value).detach().float().mean()
    except (TypeError, ValueError, RuntimeError):
        raise UsageError(f"The step gave a {type(value).__name__} as {name}, and only numbers are logged.") from None
