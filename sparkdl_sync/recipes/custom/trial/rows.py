"""Tries a user's model, loss, metrics and transforms on a few rows of the data."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from sparkdl_sync.columns.number import NumberColumn
from sparkdl_sync.config.schema import RunConfig
from sparkdl_sync.console import some
from sparkdl_sync.dataset.manifest import Manifest
from sparkdl_sync.engine.randomness import kept_randomness
from sparkdl_sync.errors import UsageError
from sparkdl_sync.formats.model_card import ModelCall
from sparkdl_sync.recipes.custom import forward
from sparkdl_sync.recipes.custom.loss import name_of
from sparkdl_sync.recipes.custom.signature import scoring_code
from sparkdl_sync.recipes.custom.trial.derived_buffers import derived_buffers
from sparkdl_sync.recipes.custom.trial.loss_use import ignored_label, loss_use, loss_warnings
from sparkdl_sync.recipes.custom.trial.meaning import PROBABILITY_LOSSES, with_meaning
from sparkdl_sync.recipes.custom.trial.merging import merged_rows
from sparkdl_sync.recipes.custom.trial.optimizer import optimizer_warnings
from sparkdl_sync.recipes.custom.trial.probe import Probe, alignment_warnings, attempt, try_metrics, validation_warnings
from sparkdl_sync.recipes.custom.trial.state import state_warnings
from sparkdl_sync.recipes.custom.trial.step import tried_step
from sparkdl_sync.storage import Location
from sparkdl_sync.tasks.outputs import main_output, outputs_of
from sparkdl_sync.tasks.spec import TaskSpec


def tried(config: RunConfig, spec: TaskSpec, dataset: Location, manifest: Manifest) -> TaskSpec:
    """Complete the spec of a run with a user's parts, with what is found out about them and what to warn of."""
    parts = spec.own
    assert parts is not None
    if parts.step:
        return tried_step(config, spec, dataset, manifest)
    spec = replace(spec, call=forward.call_for(parts.model, spec.schema, has_transform=parts.transform is not None))
    probe = Probe(config, spec, dataset, manifest)
    with kept_randomness(), torch.no_grad():
        # Lazy layers take their shapes, and draw their weights, here. All else is tried on copies.
        evaluated = attempt(f"The model fails on {_given(spec)}", lambda: _first_outputs(probe))
        copies = replace(parts, model=copy.deepcopy(parts.model), loss=copy.deepcopy(parts.loss))
        probe.spec = replace(probe.spec, own=copies)
        trained = attempt("Training fails", lambda: probe.returned(training=True))
        _understand(probe, evaluated, trained)
        warnings = [
            *try_metrics(probe, main_output(evaluated), manifest.splits["val"].rows),
            *validation_warnings(probe),
            *attempt("Training fails", lambda: list(_training_warnings(probe))),
            *loss_warnings(config, probe.spec, trained, probe.many_labels()),
            *optimizer_warnings(parts),
            *alignment_warnings(config, probe.spec),
            *forward.padding_warnings(spec.schema, spec.call),
        ]
        if config.ema:
            probe.spec = replace(probe.spec, derived_buffers=derived_buffers(probe))
        input_shape = tuple(getattr(probe.inputs(training=True), "shape", ())[1:])
        # What was warned of may depend on the size of a batch.
        merged = 0 if warnings or not config.may_merge else merged_rows(probe)
    code = scoring_code(parts.model, parts.scoring_transform)
    return replace(
        probe.spec, own=parts, input_shape=input_shape, warnings=tuple(warnings), code=code, merged_rows=merged
    )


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
        probe.spec = replace(probe.spec, call=ModelCall(takes_integers=True))
        try:
            return probe.returned(training=False)
        except RuntimeError:
            raise as_floats from None


def _understand(probe: Probe, evaluated: Any, trained: Any) -> None:
    """Find out what is learnt, and how the loss is called."""
    outputs = main_output(evaluated)
    if outputs.ndim == 0 or len(outputs) != probe.count:
        raise UsageError(
            f"The model gives the shape {tuple(outputs.shape)} for {probe.count} rows. Give each row its outputs."
        )
    loss = probe.parts.loss
    ignored = ignored_label(loss, trained)
    probe.spec = with_meaning(probe.spec, outputs.shape[1:], None if loss is None else name_of(loss), ignored)
    batch = probe.batch(training=False)
    targets = outputs_of(probe.spec.output_kind).targets(outputs, probe.labels(batch))
    use = loss_use(loss, [evaluated, trained], targets, ignored)
    probe.spec = replace(probe.spec, loss_use=use, gives_probabilities=name_of(loss) in PROBABILITY_LOSSES)
    attempt("The loss fails in validation", lambda: probe.task.measure(probe.parts.model.eval(), batch))


def _training_warnings(probe: Probe) -> Iterator[str]:
    task = probe.task
    model = probe.model(training=True)
    if hasattr(model, "training_step") and hasattr(model, "configure_optimizers"):
        yield (
            f"Only the forward method of {type(model).__name__} is used, and not Lightning's training_step, "
            "validation_step or configure_optimizers. Those train a LightningModule in a new run, without loss=."
        )
    yield from state_warnings(probe.parts, lambda: task.loss(model, probe.batch(training=True)).total)
