"""Trains a LightningModule through its own methods, with no Trainer. Lightning itself is never imported here."""

from __future__ import annotations

import dis
import inspect
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from sparkdl_sync.console import some
from sparkdl_sync.errors import UsageError

_PACKAGES = ("lightning", "pytorch_lightning", "lightning_fabric")
_HONOURED = ("training_step", "validation_step", "configure_optimizers")
# A Trainer's `fit` would not call these either.
_NOT_IN_FIT = ("test_", "predict_", "on_test_", "on_predict_", "to_", "load_from_checkpoint")
_OF_DATA = ("prepare_data", "train_dataloader", "val_dataloader")
# Without a Trainer these raise, or stay at 0 for the whole run.
_OF_A_TRAINER = ("trainer", "current_epoch", "global_step", "logger", "optimizers", "lr_schedulers", "all_gather")


class LightningStep:
    """Calls `training_step` or `validation_step`, and gives a dict of the loss and of what they log."""

    def __call__(self, model: Any, batch: Any, number: int, *, training: bool) -> dict[str, Any]:
        logged: dict[str, Any] = {}
        validates = not training and "validation_step" in _overridden(type(model))
        method = model.validation_step if validates else model.training_step
        loss = _loss_in(_with_logging(model, method, batch, number, logged))
        if validates:
            # What validation_step returns need not be a loss.
            loss = next((logged[name] for name in ("val_loss", "val/loss", "loss") if name in logged), loss)
            if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
                loss = _loss_in(_with_logging(model, model.training_step, batch, number, {}))
        return logged | {"loss": loss}


def _loss_in(returned: Any) -> Any:
    return returned.get("loss") if isinstance(returned, Mapping) else returned


def _with_logging(model: Any, method: Any, batch: Any, number: int, logged: dict[str, Any]) -> Any:
    """Call a step, and put what it logs into `logged`."""

    def log(name: str, value: Any, *_: Any, reduce_fx: Any = "mean", **__: Any) -> None:
        if getattr(reduce_fx, "__name__", reduce_fx) not in ("mean", "default"):
            raise UsageError(f"{name} is logged with reduce_fx={reduce_fx!r}, and only means are logged. Leave it out.")
        # A metric's own `compute` is wrapped in an exchange with the other workers.
        logged[name] = type(value).compute(value) if _is_metric(value) else value

    def log_dict(values: Mapping[str, Any], *_: Any, **options: Any) -> None:
        for name, value in values.items():
            log(name, value, **options)

    vars(model).update(log=log, log_dict=log_dict)
    try:
        return method(batch, number) if len(inspect.signature(method).parameters) > 1 else method(batch)
    finally:
        del model.log, model.log_dict
        for metric in filter(_is_metric, model.modules()):
            metric.reset()


def has_training_step(model: object) -> bool:
    """Tell whether a module, or its class, is Lightning's and says how it is trained."""
    return "training_step" in _overridden(model if isinstance(model, type) else type(model))


def configured_optimizer(model: Any) -> torch.optim.Optimizer:
    """Give the one optimizer of `configure_optimizers`."""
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
    words = _words_reached(kind)
    faults += [f"self.{name}" for name in _OF_A_TRAINER if name in words]
    if faults:
        raise UsageError(
            f"{kind.__name__} has {some(faults, 20)}, which only Lightning's Trainer can honour. fit uses "
            f"{', '.join(_HONOURED)} and self.log. Remove the rest, or run your Trainer with sds.run."
        )


def lightning_warnings(model: Any) -> Iterator[str]:
    """Name what is done otherwise than by a Trainer."""
    if loaders := [name for name in _OF_DATA if name in _overridden(type(model))]:
        yield f"{some(loaders)} is not used, because the rows come from data=."
    if metrics := [name for name, module in model.named_modules() if _is_metric(module)]:
        yield (
            f"The torchmetrics in {some(metrics)} are computed on each micro-batch, and then averaged. That is wrong "
            'for one such as AUC or F1, which metrics=["auc", "f1"] computes on the whole split.'
        )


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


def _words_reached(kind: type) -> set[str]:
    """Collect the attributes that the honoured methods name, and those of the methods that they name in turn."""
    methods = {
        name: inspect.unwrap(member) for name, member in _own_members(kind).items() if inspect.isfunction(member)
    }
    words = {*_HONOURED, "forward"}
    while reached := [methods.pop(name) for name in words & methods.keys()]:
        for method in reached:
            words |= _attributes_of_self(method)
    return words


def _attributes_of_self(method: Any) -> set[str]:
    pairs = itertools.pairwise(dis.get_instructions(method))
    # From Python 3.13, one instruction may load two variables.
    after_self = (then for first, then in pairs if first.argrepr.rpartition(" ")[2] == "self")
    return {each.argval for each in after_self if each.opname in ("LOAD_ATTR", "LOAD_METHOD")}


def _flattened(configured: Any) -> Iterator[Any]:
    if isinstance(configured, Mapping | list | tuple):
        for item in configured.values() if isinstance(configured, Mapping) else configured:
            yield from _flattened(item)
    else:
        yield configured
