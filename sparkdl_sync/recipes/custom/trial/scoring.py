"""Tries how a user's model scores rows by itself."""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from sparkdl_sync.engine.buffers import unchanged_buffers
from sparkdl_sync.engine.randomness import seed_generators
from sparkdl_sync.errors import UsageError
from sparkdl_sync.recipes.custom.identity.recording import rounding_of
from sparkdl_sync.recipes.custom.recipe import CustomRecipe
from sparkdl_sync.recipes.custom.step import OwnStep
from sparkdl_sync.recipes.custom.trial.meaning import note_unexplained
from sparkdl_sync.recipes.custom.trial.probe import Fault, Finding, Probe, next_draws
from sparkdl_sync.tasks.outputs import main_output
from sparkdl_sync.torch_private import tensors_in


def scoring_findings(probe: Probe) -> Iterator[Finding]:
    """Find what would keep a row from having one score, which is the one that training meant.

    A transform that may leave these few rows alone still draws a random number to decide that.
    """
    seed_generators(0)
    untouched = next_draws()
    probe.inputs(training=False)
    if next_draws() != untouched:
        name = "val_transform" if probe.parts.val_transform else "transform"
        yield Fault(
            f"The {name} draws random numbers, and is used for validation and scoring, so those would be random too. "
            "Give a val_transform that draws none."
        )
    if probe.spec.call.fault:
        return
    yield from _draws_of_the_model(probe)
    if not probe.spec.call.is_random:
        yield from _mixing_of_rows(probe)
    if probe.parts.step and not probe.spec.call.fault:
        yield from _preparing_in_the_step(probe)


def _draws_of_the_model(probe: Probe) -> Iterator[Finding]:
    outputs = []
    for seed in (1, 2):
        inputs = probe.inputs(training=False)
        seed_generators(seed)
        outputs.append(_scored(probe, inputs))
    if not torch.allclose(outputs[0], outputs[1], equal_nan=True):
        probe.note(call=replace(probe.spec.call, is_random=True))
        yield (
            "The model draws random numbers in evaluation mode, so each row is scored by itself, with the same seed. "
            "That is slow. Unless the draws are meant, pass training=self.training to functional dropout."
        )


def _mixing_of_rows(probe: Probe) -> Iterator[Finding]:
    """Score the longest row beside itself and beside another, which pads it alike."""
    other, row = probe.sample[0], probe.sample[-1]
    try:
        alone, beside = (_scored(probe, probe.plain_batch([row, second]).inputs)[0] for second in (row, other))
    except Exception:  # Scoring will say so.
        return
    tolerance = max(1e-3, rounding_of(probe.parts.model)) * beside.abs().max()
    if not beside.isfinite().all() or (alone - beside).abs().max() <= tolerance or "row_mixing" in probe.parts.allow:
        return
    reason = "a row's outputs depend on the other rows of its batch"
    if probe.parts.step:
        yield _unscorable(probe, reason)
    else:
        yield Fault(
            f"In evaluation mode {reason}. Look for a missing batch_first=True, a wrong dim=, or statistics of the "
            "batch in the model or its transform.",
            "row_mixing",
        )


def _preparing_in_the_step(probe: Probe) -> Iterator[Finding]:
    """Compare what the model's first layer gets in scoring with what it gets from the step, whatever that draws."""
    model = probe.model(training=False)
    seen: list[tuple[nn.Module, Tensor]] = []

    def received(action: Callable[[], Any], seed: int = 0) -> list[tuple[nn.Module, Tensor]]:
        seen.clear()
        seed_generators(seed)
        with unchanged_buffers(model):
            action()
        return list(seen)

    def note(layer: nn.Module, arguments: tuple[Any, ...]) -> None:
        seen.extend(
            (layer, each.to_dense().flatten().clone()) for each in tensors_in(arguments)[:1] if not each.is_nested
        )

    step = probe.plain_task().step
    with contextlib.ExitStack() as hooks:
        for layer in model.modules():
            if next(layer.parameters(), None) is not None and next(layer.children(), None) is None:
                hooks.enter_context(layer.register_forward_pre_hook(note))
        inputs = probe.inputs(training=False)
        scored = received(lambda: _scored(probe, inputs))[:1]
        assert isinstance(step, OwnStep)
        batches = [probe.finished(training=False) for _ in range(2)]
        stepped = [
            received(functools.partial(step.result, model, batch, training=False), seed)
            for seed, batch in enumerate(batches)
        ]
    for first, raw in scored:
        one, two = (
            [values for layer, values in each if layer is first and values.shape == raw.shape] for each in stepped
        )
        is_fixed = bool(one) and all(map(torch.equal, one, two))
        if raw.is_floating_point() and is_fixed and not any(torch.allclose(raw, each.to(raw)) for each in one):
            yield _unscorable(
                probe, "the step changes the inputs before the model gets them, which forward or transform= should do"
            )


def _unscorable(probe: Probe, reason: str) -> str:
    """The step can still train the model. Stored runs are measured as they were."""
    probe.note(call=replace(probe.spec.call, fault=reason))
    if not probe.spec.keeps_former_defaults:
        if probe.parts.metrics:
            raise UsageError(f"metrics= cannot be measured, because {reason}.")
        note_unexplained(probe)
    return f"The run cannot score rows, and has no built-in metrics, because {reason}."


def _scored(probe: Probe, inputs: Any) -> Tensor:
    with unchanged_buffers(model := probe.model(training=False)):
        return main_output(CustomRecipe().forward(probe.spec)(model, inputs))


def note_single_rows(probe: Probe) -> None:
    """Find out whether the parts can take a batch of one row."""
    row = probe.sample[-1:]
    try:
        with unchanged_buffers(probe.parts.model), warnings.catch_warnings():
            warnings.filterwarnings("error", "Using a target size")
            probe.task.loss(probe.model(training=True), probe.task.stage(probe.some(row, training=True)))
            probe.task.measure(probe.model(training=False), probe.some(row))
            takes_one = bool(probe.spec.call.fault) or len(_scored(probe, probe.plain_batch(row).inputs)) == 1
    except Exception:
        takes_one = False
    probe.note(call=replace(probe.spec.call, needs_two_rows=not takes_one))
