"""Records what a user's parts compute in training, by which a run knows them when it is repeated."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace

import torch
from torch import Tensor

from sparkdl_sync.formats.computation import Computation, digest
from sparkdl_sync.recipes.custom.identity.plain_values import text_of
from sparkdl_sync.recipes.custom.identity.recording import folded_gradient, recorded, with_fixed_weights
from sparkdl_sync.recipes.custom.trial.optimizer import Rehearsal
from sparkdl_sync.recipes.custom.trial.probe import Probe, metric_values
from sparkdl_sync.tasks.outputs import main_output
from sparkdl_sync.tasks.spec import OwnParts
from sparkdl_sync.torch_private import tensors_in

Results = Iterator[tuple[str, Iterable[Tensor]]]
_UPDATES = 3
# Rounding may move an activation across the kink of a ReLU, and some optimizers compute in bfloat16.
_TOLERANCES = {
    "the training inputs": 1e-4,
    "the validation inputs": 1e-4,
    "the gradient": 0.05,
    "the optimizer's updates": 0.01,
}


def training_computation(probe: Probe, given: OwnParts) -> Computation:
    """The probe's own copy of the model is let go first, and it is left with the given one."""
    probe.note(own=replace(probe.parts, model=given.model))
    probe.note(own=replace(probe.parts, model=with_fixed_weights(given.model)))
    parts = probe.parts
    model = parts.model
    groups: dict[str, str | None] = {}

    def train() -> Results:
        batch = probe.task.finish(probe.task.stage(probe.some(probe.sample, training=True)), training=True)
        yield "the training inputs", tensors_in(batch.inputs)
        with torch.enable_grad():
            total, weight, _ = probe.task.step(probe.model(training=True), batch)
            yield "the loss", [total]
            yield "the loss's weight", [torch.as_tensor(batch.size if weight is None else weight)]
            gradient = folded_gradient(model, total)
        yield "the gradient", [gradient]

    def validate() -> Results:
        batch = probe.task.finish(probe.some(probe.sample), training=False)
        yield "the validation inputs", tensors_in(batch.inputs)
        returned, loss = probe.task.step.validate(probe.model(training=False), batch)
        yield "the validation loss", [loss.total]
        if returned is not None:
            yield "the outputs", [main_output(returned)]
            yield from ((f"the metric {name}", [value]) for name, value in metric_values(probe, main_output(returned)))

    def update() -> Results:
        groups.update(_groups_of(parts))
        if parts.optimizer:
            rehearsal = Rehearsal(model, parts.optimizer)
            before = [parameter.clone() for parameter in rehearsal.parameters.values()]
            rehearsal.take(range(_UPDATES))
            yield "the optimizer's updates", map(torch.sub, rehearsal.parameters.values(), before)

    named = {name: getattr(parts, name) for name in ("loss", "step", "optimizer", "transform", "val_transform")}
    named |= {f"the metric {name}": metric for name, metric in parts.metrics.items()}
    computation = recorded(model, named, train, validate, update, tolerances=_TOLERANCES)
    probe.note(own=replace(parts, model=given.model))
    outputs = probe.spec.outputs
    meaning = {
        "what the model gives": f"{outputs.kind} as {outputs.form}",
        "its classes": digest(repr(outputs.classes)),
    }
    return computation.joined(Computation(values=groups | meaning))


def _groups_of(parts: OwnParts) -> Iterator[tuple[str, str | None]]:
    if (optimizer := parts.optimizer_for(parts.model)) is None:
        return
    names = {parameter: name for name, parameter in parts.model.named_parameters()}
    groups = optimizer.param_groups
    library_class = next(kind for kind in type(optimizer).__mro__ if kind.__module__.startswith("torch."))
    yield "the optimizer's kind", library_class.__name__
    yield "the optimizer's groups", digest(repr([sorted(map(names.__getitem__, group["params"])) for group in groups]))
    for key in groups[0].keys() - {"params", "foreach", "fused"}:
        yield f"the optimizer's {key}", text_of([group.get(key) for group in groups])
