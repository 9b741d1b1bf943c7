"""Tries a user's step on a few rows, and finds out what it gives and whether the model predicts the label."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from sparkdl_sync.columns.schema import LABEL
from sparkdl_sync.engine.buffers import unchanged_buffers
from sparkdl_sync.errors import UsageError
from sparkdl_sync.formats.model_card import LossUse, StepUse
from sparkdl_sync.recipes.custom import forward
from sparkdl_sync.recipes.custom.step import OwnStep, StepResult
from sparkdl_sync.recipes.custom.trial.probe import Probe, attempt, try_metrics
from sparkdl_sync.tasks.outputs import main_output

_OF_CLASSES = (functional.cross_entropy, functional.nll_loss)
_KNOWN_LOSSES = (
    *_OF_CLASSES,
    functional.binary_cross_entropy,
    functional.binary_cross_entropy_with_logits,
    functional.huber_loss,
    functional.l1_loss,
    functional.mse_loss,
    functional.smooth_l1_loss,
)
_USUAL_IGNORED = -100


class _Call(NamedTuple):
    """A call of one of torch's losses."""

    function: Callable[..., Any]
    outputs: Tensor
    targets: Tensor
    options: dict[str, Any]
    value: Tensor


class _LossCalls(TorchFunctionMode):
    """Within the block, notes the calls of torch's own losses."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[_Call] = []

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        value = function(*args, **(kwargs or {}))
        if function in _KNOWN_LOSSES:
            self.calls.append(_Call(function, args[0], args[1], kwargs or {}, value))
        return value


class StepProbe(Probe):
    @property
    def _step(self) -> OwnStep:
        assert isinstance(self.task.step, OwnStep)
        return self.task.step

    def first_pass(self) -> None:
        schema = self.spec.schema
        if schema.label and schema.layout == "named" and any(each.name == LABEL for each in schema.features):
            raise UsageError('The step gets the label as batch["label"], and a feature has that name too. Rename it.')
        unexplained = self.spec.outputs.changed(kind="unexplained", classes=())
        self.note(call=forward.masks_for_step(schema), outputs=unexplained)
        if any(map(torch.nn.parameter.is_lazy, self.parts.model.parameters())):
            self._take_step(training=False)

    def examine(self) -> Iterator[str]:
        with torch.enable_grad():
            trained, _ = self._take_step(training=True)
        if not trained.loss.requires_grad:
            raise UsageError(
                "The step's loss does not depend on a parameter that is trained. "
                "Look for a detach(), an item() or a no_grad() in it."
            )
        validated, calls = self._take_step(training=False)
        in_a_row = _targets_in_a_row(validated, calls, self)
        self.note(step_use=StepUse(tuple(trained.values), tuple(validated.values), in_a_row))
        yield from _try_forward(self, calls)
        yield from self._step.warnings(self.parts.model)

    def _take_step(self, *, training: bool) -> tuple[StepResult, list[_Call]]:
        batch = attempt("The transform fails", lambda: self.finished(training=training))
        model = self.model(training=training)
        given = _described(self._step.argument(batch))
        what = f"The step fails in {'training' if training else 'validation'}, on {given}"
        with unchanged_buffers(model), _LossCalls() as watch:
            forward.spare_batch_norms(model, batch.size)
            return attempt(what, lambda: self._step.result(model, batch, training=training)), watch.calls


def _described(given: Any) -> str:
    """Describe a batch by its names, types and shapes."""
    if isinstance(given, Mapping):
        return "{" + ", ".join(f"{name!r}: {_described(value)}" for name, value in given.items()) + "}"
    if isinstance(given, tuple):
        return f"({', '.join(map(_described, given))})"
    if isinstance(given, Tensor):
        return f"{str(given.dtype).removeprefix('torch.')}{list(given.shape)}"
    return type(given).__name__


def _targets_in_a_row(result: StepResult, calls: list[_Call], probe: Probe) -> float | None:
    """Tell whether the loss is one mean over targets that may weigh unevenly, and about how many a row has."""
    if len(calls) != 1 or calls[0].function not in _OF_CLASSES:
        return None
    _, _, targets, options, value = calls[0]
    if targets.is_floating_point() or options["reduction"] != "mean" or not torch.equal(value.float(), result.loss):
        return None
    may_ignore = options["ignore_index"] != _USUAL_IGNORED or bool((targets == _USUAL_IGNORED).any())
    if targets.numel() <= probe.count and options["weight"] is None and not may_ignore:
        return None
    return 2.0 ** round(math.log2(targets.numel() / probe.count))  # A power of two divides without rounding.


def _try_forward(probe: Probe, calls: list[_Call]) -> Iterator[str]:
    """Find out how the model scores rows by itself, and what its outputs mean."""
    inputs = probe.inputs(training=False)
    if isinstance(inputs, Mapping):
        probe.note(call=forward.with_part_of_batch(probe.parts.model, probe.spec.call, list(inputs)))
    try:
        outputs = main_output(probe.returned(training=False))
        if outputs.ndim == 0 or len(outputs) != probe.count:
            raise ValueError(f"it gives the shape {tuple(outputs.shape)} for {probe.count} rows")
    except Exception as error:  # Whatever fails, the step can still train the model.
        fault = f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
        probe.note(call=replace(probe.spec.call, fault=fault))
        yield f"The model's forward method does not work on the features, so the run cannot score rows ({fault})."
    else:
        if probe.spec.has_label:
            _note_meaning(probe, outputs, calls)
    if probe.spec.outputs.are_explained:
        yield from try_metrics(probe, outputs)
    elif probe.parts.metrics:
        raise UsageError(
            "metrics= compares the model's outputs with a label, and here they do not predict one. "
            'Let the step return each value instead, as in {"loss": loss, "recall": recall}.'
        )


def _note_meaning(probe: Probe, outputs: Tensor, calls: list[_Call]) -> None:
    """Take the outputs for predictions if they suit a label of names, or if a known loss compares them with it."""
    labels = probe.finished(training=False).targets
    compared = (
        call for call in calls if _hold_the_same(call.outputs, outputs) and _hold_the_same(call.targets, labels)
    )
    call = next(compared, None)
    label = probe.spec.schema.label
    if call is None and not probe.spec.classes and not (label and label.is_map):
        return
    name = call.function.__name__ if call else None
    ignored = call.options.get("ignore_index") if call else None
    with contextlib.suppress(UsageError):
        probe.note_outputs(outputs.shape[1:], name, ignored)
        probe.note(loss_use=LossUse(ignored_label=ignored))


def _hold_the_same(one: Tensor, other: Tensor) -> bool:
    """Compare two tensors' values, whatever their shapes. A step may also take the log of the softmax itself."""
    if one.numel() != other.numel():
        return False
    forms = [other, other.log_softmax(1)] if other.is_floating_point() and other.ndim > 1 else [other]
    return any(torch.allclose(one.flatten().float(), form.flatten().float(), atol=1e-6) for form in forms)
