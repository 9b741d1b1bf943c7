"""Tries a user's step on a few rows, and finds out what it gives and whether the model predicts the label."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from sparkdl_sync.columns.schema import LABEL
from sparkdl_sync.engine.buffers import unchanged_buffers
from sparkdl_sync.errors import UsageError
from sparkdl_sync.formats.model_card import LossUse, StepUse
from sparkdl_sync.recipes.custom import forward
from sparkdl_sync.recipes.custom.lightning import lightning_warnings, training_step
from sparkdl_sync.recipes.custom.step import OwnStep, StepResult
from sparkdl_sync.recipes.custom.trial import meaning
from sparkdl_sync.recipes.custom.trial.probe import Finding, Probe, attempt, try_metrics
from sparkdl_sync.recipes.custom.trial.whole_batch import find_rows_that_count
from sparkdl_sync.recipes.custom.weighted_means import WeightedMeans
from sparkdl_sync.tasks.outputs import main_output


class StepProbe(Probe):
    @property
    def _step(self) -> OwnStep:
        assert isinstance(self.task.step, OwnStep)
        return self.task.step

    def first_pass(self) -> None:
        schema = self.spec.schema
        if schema.label and schema.layout == "named" and any(each.name == LABEL for each in schema.features):
            raise UsageError('The step gets the label as batch["label"], and a feature has that name too. Rename it.')
        unexplained = self.spec.outputs.changed(kind="unexplained", form="values", classes=())
        use = StepUse(returns_weight=not self.spec.keeps_former_defaults)
        self.note(call=forward.masks_for_step(schema), outputs=unexplained, step_use=use)
        if any(map(torch.nn.parameter.is_lazy, self.parts.model.parameters())):
            self._take_step(range(self.count), training=False)

    def examine(self) -> Iterator[Finding]:
        self._take_step(range(self.count), training=True)
        validated, _ = self._take_step(range(self.count), training=False)
        # A step may need the training's own inputs. The later checks then say that they are left out.
        with _unless_it_fails():
            find_rows_that_count(self)
        with torch.enable_grad():
            trained, means = self._take_step(self.sample, training=True)
        if not trained.loss.requires_grad:
            raise UsageError(
                "The step's loss does not depend on a parameter that is trained. "
                "Look for a detach(), an item() or a no_grad() in it."
            )
        later, _ = self._take_step(self.sample, training=False)
        paths = {module: path for path, module in self.parts.model.named_modules()}
        modules = {**validated.metrics, **later.metrics}
        if loose := [name for name, metric in modules.items() if metric not in paths]:
            raise UsageError(f"The metric that is logged as {loose[0]} is no part of the module. Make it in __init__.")
        names = dict.fromkeys([*validated.values, *later.values, *modules])
        step_use = replace(
            self.spec.step_use,
            trained=tuple(trained.values),
            validated=tuple(name for name in names if name != "loss"),
            metric_modules={name: paths[metric] for name, metric in modules.items()},
        )
        self.note(step_use=step_use, loss_use=LossUse(weighs_rows=means.may_weigh_rows))
        yield from _try_forward(self, means.ignored_label)
        if self.parts.step is training_step:
            yield from lightning_warnings(self.parts.model)

    def _take_step(self, rows: Sequence[int], *, training: bool) -> tuple[StepResult, WeightedMeans]:
        loaded = self.some(rows, training=training)
        staged = self.task.stage(loaded) if training else loaded
        batch = attempt("The transform fails", lambda: self.task.finish(staged, training=training))
        model = self.model(training=training)
        given = _described(self._step.argument(batch))
        what = f"The step fails in {'training' if training else 'validation'}, on {given}"
        with unchanged_buffers(model), WeightedMeans() as means:
            forward.spare_batch_norms(model, batch.size)
            return attempt(what, lambda: self._step.result(model, batch, training=training)), means


@contextlib.contextmanager
def _unless_it_fails() -> Iterator[None]:
    try:
        yield
    except UsageError:
        raise
    except Exception:
        return


def _described(given: Any) -> str:
    """Describe a batch by its names, types and shapes."""
    if isinstance(given, Mapping):
        return "{" + ", ".join(f"{name!r}: {_described(value)}" for name, value in given.items()) + "}"
    if isinstance(given, tuple):
        return f"({', '.join(map(_described, given))})"
    if isinstance(given, Tensor):
        return f"{str(given.dtype).removeprefix('torch.')}{list(given.shape)}"
    return type(given).__name__


def _try_forward(probe: Probe, ignored: int | None) -> Iterator[Finding]:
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
            yield from _note_meaning(probe, outputs, ignored)
    if probe.spec.outputs.are_explained:
        yield from try_metrics(probe, outputs)
    elif probe.parts.metrics:
        raise UsageError(
            "metrics= compares the model's outputs with a label, and here they do not predict one. "
            'Let the step return each value instead, as in {"loss": loss, "recall": recall}.'
        )


def _note_meaning(probe: Probe, outputs: Tensor, ignored: int | None) -> Iterator[Finding]:
    """Take the outputs for predictions if their shape suits the label, and the step treats them so."""
    try:
        meaning.note_shape(probe, outputs.shape[1:], ignored)
    except meaning.ShapeError:
        if probe.parts.outputs not in (None, "values"):
            raise
        return
    probe.note(loss_use=replace(probe.spec.loss_use, ignored_label=ignored))
    yield from meaning.note_behaviour(probe)
