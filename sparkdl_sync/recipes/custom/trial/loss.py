"""Tries a user's model with a loss of its outputs, which is the user's own or the usual one."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch import nn

from sparkdl_sync.columns.number import NumberColumn
from sparkdl_sync.columns.number_label import NumberLabel
from sparkdl_sync.console import some
from sparkdl_sync.errors import UsageError
from sparkdl_sync.formats.model_card import ModelCall
from sparkdl_sync.recipes.custom import forward
from sparkdl_sync.recipes.custom.loss import OwnLoss
from sparkdl_sync.recipes.custom.trial import masks, meaning
from sparkdl_sync.recipes.custom.trial.loss_use import ignored_label, loss_use, untrained_outputs
from sparkdl_sync.recipes.custom.trial.probe import Fault, Finding, Probe, attempt, try_metrics
from sparkdl_sync.recipes.custom.trial.whole_batch import find_rows_that_count
from sparkdl_sync.tasks.outputs import main_output, math_of
from sparkdl_sync.tasks.spec import TaskSpec


class LossProbe(Probe):
    def first_pass(self) -> None:
        parts = self.parts
        self.note(call=forward.call_for(parts.model, self.spec.schema, has_transform=parts.transform is not None))
        self._evaluated = attempt(f"The model fails on {_given(self.spec)}", lambda: _first_outputs(self))

    def examine(self) -> Iterator[Finding]:
        trained = attempt("Training fails", lambda: self.returned(training=True))
        _learn_call(self, self._evaluated, trained)
        if self.parts.loss:
            attempt("The loss fails", lambda: find_rows_that_count(self))
        yield from meaning.note_behaviour(self)
        self.note(input_shape=tuple(getattr(self.inputs(training=True), "shape", ())[1:]))
        yield from try_metrics(self, main_output(self._evaluated))
        model = self.parts.model
        if hasattr(model, "training_step") and hasattr(model, "configure_optimizers"):
            yield (
                f"Only the forward method of {type(model).__name__} is used, and not Lightning's training_step, "
                "validation_step or configure_optimizers. Those train a LightningModule in a new run, without loss=."
            )
        if isinstance(loss := self.parts.loss, nn.Module) and any(each.requires_grad for each in loss.parameters()):
            yield Fault(
                "The loss has parameters, and only the model's are trained. "
                "Move them into the model and give a step=, or call the loss's requires_grad_(False)."
            )
        yield from untrained_outputs(self.spec.loss_use, trained)


def _given(spec: TaskSpec) -> str:
    """Describe what a model is given."""
    schema = spec.schema
    if schema.is_one_image:
        return "images"
    if schema.layout == "joined":
        sources = [source for feature in schema.features for source in feature.sources]
        return f"{sum(feature.width for feature in schema.features)} features ({some(sources, 20)})"
    described = []
    for feature in schema.features:
        shape = " x ".join(["rows", *("steps" if length is None else str(length) for length in feature.shape)])
        kind = feature.type if isinstance(feature, NumberColumn) else "int64" if feature.kind == "category" else None
        described.append(f"{feature.name} ({kind}, {shape})" if kind else feature.name)
    return some(described, 20)


def _first_outputs(probe: Probe) -> Any:
    """Apply the model. If it fails on whole numbers as float32 and has embeddings, it gets them as int64."""
    try:
        return probe.returned(training=False)
    except RuntimeError as as_floats:
        schema = probe.spec.schema
        if schema.layout != "joined" or probe.parts.transform or not forward.has_embeddings(probe.parts.model):
            raise
        if not all(isinstance(feature, NumberColumn) and feature.is_whole for feature in schema.features):
            raise UsageError(
                f"The model fails on float32 ({as_floats}), and its features have fractions, so they cannot be ids. "
                "Give a dict of features, in which each column keeps its type."
            ) from as_floats
        probe.note(call=ModelCall(takes_integers=True))
        try:
            return probe.returned(training=False)
        except RuntimeError:
            raise as_floats from None


def _learn_call(probe: Probe, evaluated: Any, trained: Any) -> None:
    """Find out what may be learnt, and how the loss is called."""
    outputs = main_output(evaluated)
    if outputs.ndim == 0 or len(outputs) != probe.count:
        raise UsageError(
            f"The model gives the shape {tuple(outputs.shape)} for {probe.count} rows. Give each row its outputs."
        )
    loss = probe.parts.loss
    ignored = ignored_label(loss, trained)
    try:
        meaning.note_shape(probe, outputs.shape[1:], ignored)
    except meaning.ShapeError as error:
        # A user's own function may compare any outputs with numbers, such as a mean and a variance.
        is_own = loss is not None and not getattr(loss, "__module__", "").startswith("torch.")
        if not (is_own and isinstance(probe.spec.schema.label, NumberLabel)):
            raise
        if probe.spec.schema.layout == "joined" and probe.parts.outputs != "values":
            raise UsageError(f'{error} To have the outputs predicted as they are, give outputs="values".') from None
        meaning.note_unexplained(probe)
    batch = probe.batch(training=False)
    labels = probe.labels(batch)
    is_mask = bool(probe.spec.schema.label and probe.spec.schema.label.is_map)
    if is_mask:
        masks.require_clear_output(evaluated)
        if loss is None or masks.takes_classes(loss, evaluated, labels):
            probe.note(outputs=probe.spec.outputs.changed(keeps_masks=True))
    math = math_of(probe.spec.outputs)
    targets = math.targets(outputs, labels)
    probe.note(loss_use=loss_use(loss, [evaluated, trained], targets, ignored))
    attempt("The loss fails in validation", lambda: probe.task.measure(probe.parts.model.eval(), batch))
    if is_mask and loss and (ignore := probe.spec.outputs.ignored) is not None:
        own = OwnLoss(loss, math, probe.spec.loss_use)
        attempt("The loss fails on ignored pixels", lambda: masks.require_ignoring(own, trained, labels, ignore))
