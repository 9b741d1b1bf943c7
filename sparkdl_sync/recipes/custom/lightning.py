"""Trains a LightningModule through its own methods, with no Trainer. Lightning itself is never imported here."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from sparkdl_sync.columns.schema import LABEL
from sparkdl_sync.console import some
from sparkdl_sync.engine.batch import Batch
from sparkdl_sync.errors import UsageError
from sparkdl_sync.recipes.custom.loss import read_weight
from sparkdl_sync.recipes.custom.step import OwnStep, StepResult, logged_means, plain_name
from sparkdl_sync.tasks.spec import TaskSpec
from sparkdl_sync.torch_private import map_tensors

_PACKAGES = ("lightning", "pytorch_lightning", "lightning_fabric")
_HONOURED = ("training_step", "validation_step", "configure_optimizers")
# A Trainer's `fit` would not call these either.
_NOT_IN_FIT = ("test_", "predict_", "on_test_", "on_predict_", "to_", "load_from_checkpoint")
_OF_DATA = ("prepare_data", "train_dataloader", "val_dataloader")
_ONLY_A_TRAINER = (
    f"which only Lightning's Trainer can honour. fit uses {', '.join(_HONOURED)} and self.log. "
    "Remove the rest, or run your Trainer with sds.run."
)


def training_step(model: Any, batch: Any, index: int) -> Any:
    """This is the `step` of a LightningModule."""
    return _called(model.training_step, batch, index)


def own_step(spec: TaskSpec, step: Callable[..., Any], device: torch.device) -> OwnStep:
    """Adapt a LightningModule's steps, or else a user's function."""
    return (LightningStep if step is training_step else OwnStep)(spec, step, device)


class LightningStep(OwnStep):
    """Calls `training_step` or `validation_step`, and takes what they log."""

    def argument(self, batch: Batch) -> Any:
        """Without a dict of features, it gets what a DataLoader would give: a tensor, or a pair."""
        named = super().argument(batch)
        if isinstance(batch.inputs, Mapping):
            return named
        return (batch.inputs, named[LABEL]) if self._spec.has_label else batch.inputs

    def validated_whole(self, model: nn.Module, gather: Callable[[Tensor], list[Tensor]]) -> dict[str, float]:
        """Compute each metric of torchmetrics that is logged, from the states of all the workers."""
        values = {}
        for name, path in self._spec.step_use.metric_modules.items():
            metric: Any = model.get_submodule(path)
            with metric.sync_context(lambda state, group: gather(state), distributed_available=lambda: True):
                values[name] = float(_computed(metric).float().mean())
        _reset_metrics(model)
        return values

    def _result(self, model: Any, batch: Batch, *, training: bool) -> StepResult:
        index = batch.number // self._spec.step_use.micro_batches_in_a_batch
        given = self.argument(batch)
        if training or "validation_step" not in _overridden(type(model)):
            return self._trained(model, given, index, training=training)
        with _without_trainer(model, log := _Log(computes_metrics=False)):
            returned = _called(model.validation_step, given, index)
        # What validation_step returns need not be a loss.
        loss = log.values.get("loss", returned.get("loss") if isinstance(returned, Mapping) else returned)
        if isinstance(loss, (int, float)) or getattr(loss, "shape", None) in ((), (1,)):
            mean = torch.as_tensor(loss, device=self._device).float().mean()
            weight = log.counts.get("loss", returned.get("weight") if isinstance(returned, Mapping) else None)
            return log.result(*read_weight(mean, weight))
        with _kept_metrics(model):
            return log.result(*self._trained(model, given, index, training=False)[:2])

    def _trained(self, model: Any, given: Any, index: int, *, training: bool) -> StepResult:
        with _without_trainer(model, log := _Log(computes_metrics=training)):
            returned = self._step(model, given, index)
        if training:
            _reset_metrics(model)
        if isinstance(returned, Mapping):
            returned = {name: returned[name] for name in ("loss", "weight") if name in returned}
        return log.result(*self._read(returned)[:2])


@dataclass
class _Log:
    """What a step has logged. A metric that is not computed goes on adding up its batches."""

    computes_metrics: bool
    values: dict[str, Any] = field(default_factory=dict)
    counts: dict[str, int] = field(default_factory=dict)
    metrics: dict[str, nn.Module] = field(default_factory=dict)

    def result(self, loss: Tensor, weight: Tensor | None) -> StepResult:
        return StepResult(loss, weight, logged_means(self.values), self.counts, self.metrics)

    def log(self, name: str, value: Any, *_: Any, reduce_fx: Any = "mean", batch_size: Any = None, **__: Any) -> None:
        if getattr(reduce_fx, "__name__", reduce_fx) not in ("mean", "default"):
            raise UsageError(f"{name} is logged with reduce_fx={reduce_fx!r}, and only means are logged. Leave it out.")
        name = plain_name(name)
        if not _is_metric(value):
            self.values[name] = value
            self.counts |= {} if batch_size is None else {name: int(batch_size)}
        elif self.computes_metrics:
            self.values[name] = _computed(value)
        else:
            self.metrics[name] = value

    def log_dict(self, values: Mapping[str, Any], *_: Any, **options: Any) -> None:
        for name, value in values.items():
            self.log(name, value, **options)


class _NoTrainer:
    """Without this, `current_epoch` and `global_step` would stay at 0 for the whole run."""

    def __getattr__(self, name: str) -> Any:
        raise UsageError(f"The module asks its Trainer for {name}, {_ONLY_A_TRAINER}")


@contextlib.contextmanager
def _without_trainer(model: Any, log: _Log) -> Iterator[None]:
    model.trainer = _NoTrainer()
    vars(model).update(log=log.log, log_dict=log.log_dict)
    try:
        yield
    finally:
        model.trainer = None
        del model.log, model.log_dict


@contextlib.contextmanager
def _kept_metrics(model: nn.Module) -> Iterator[None]:
    """Keep a `training_step` that only stands in for the loss from adding to the validation's metrics."""
    metrics: list[Any] = list(filter(_is_metric, model.modules()))
    states = [(metric, map_tensors(Tensor.clone, metric.metric_state)) for metric in metrics]
    yield
    for metric, state in states:
        vars(metric).update(state)


def _called(method: Callable[..., Any], batch: Any, index: int) -> Any:
    return method(batch, index) if len(inspect.signature(method).parameters) > 1 else method(batch)


def _computed(metric: Any) -> Any:
    """An instance's own `compute` is wrapped in an exchange through torch.distributed."""
    return type(metric).compute(metric)


def _reset_metrics(model: Any) -> None:
    for metric in filter(_is_metric, model.modules()):
        metric.reset()


def has_training_step(model: object) -> bool:
    """Tell whether a module, or its class, is Lightning's and says how it is trained."""
    return "training_step" in _overridden(model if isinstance(model, type) else type(model))


def configured_optimizer(model: Any) -> torch.optim.Optimizer:
    """Give the one optimizer of `configure_optimizers`."""
    with _without_trainer(model, _Log(computes_metrics=False)):
        configured = model.configure_optimizers()
    name = f"{type(model).__name__}.configure_optimizers"
    things = list(_flattened(configured))
    optimizers = [thing for thing in things if isinstance(thing, torch.optim.Optimizer)]
    if len(optimizers) != 1:
        raise UsageError(f"{name} gives {len(optimizers)} optimizers. Give one, with a group for each part.")
    if schedulers := [type(thing).__name__ for thing in things if hasattr(thing, "optimizer")]:
        raise UsageError(
            f"{name} gives the scheduler {some(schedulers)}, which cannot be honoured. Return the optimizer alone, "
            'and give the schedule as settings, such as lr={"decay": "cosine", "warmup_steps": 100}.'
        )
    return optimizers[0]


def require_honoured(model: Any) -> None:
    """Refuse a module that counts on more of a Trainer than its steps and its optimizer."""
    kind = type(model)
    faults = [name for name in _overridden(kind) if not name.startswith((*_HONOURED, *_NOT_IN_FIT, *_OF_DATA))]
    faults += [] if model.automatic_optimization else ["automatic_optimization=False"]
    if faults:
        raise UsageError(f"{kind.__name__} has {some(faults, 20)}, {_ONLY_A_TRAINER}")


def lightning_warnings(model: Any) -> Iterator[str]:
    """Name what is done otherwise than by a Trainer."""
    if loaders := [name for name in _OF_DATA if name in _overridden(type(model))]:
        yield f"{some(loaders)} is not used, because the rows come from data=."


def _is_lightnings(kind: type) -> bool:
    return kind.__module__.partition(".")[0] in _PACKAGES


def _is_metric(value: object) -> bool:
    return any(base.__name__ == "Metric" and base.__module__.startswith("torchmetrics") for base in type(value).__mro__)


def _own_members(kind: type) -> dict[str, Any]:
    """Give what a user's classes define above Lightning's."""
    own = [base for base in reversed(kind.__mro__) if not _is_lightnings(base) and base not in nn.Module.__mro__]
    return {name: member for base in own for name, member in vars(base).items()}


def _overridden(kind: type) -> list[str]:
    """Name the methods of Lightning's that a user's class replaces."""
    theirs = {name for base in kind.__mro__ if _is_lightnings(base) for name in vars(base)}
    methods = [name for name, member in _own_members(kind).items() if inspect.isfunction(member)]
    return [name for name in methods if name in theirs and not name.startswith("_") and not hasattr(nn.Module, name)]


def _flattened(configured: Any) -> Iterator[Any]:
    if isinstance(configured, Mapping | list | tuple):
        for item in configured.values() if isinstance(configured, Mapping) else configured:
            yield from _flattened(item)
    else:
        yield configured
