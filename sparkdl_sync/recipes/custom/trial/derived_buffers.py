"""Finds the buffers that a user's model derives from its weights, and that an average of the weights would spoil."""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor, nn

from sparkdl_sync.engine.buffers import unchanged_buffers
from sparkdl_sync.engine.copying import copied
from sparkdl_sync.recipes.custom.trial.probe import Probe, attempt
from sparkdl_sync.recipes.custom.trial.state import is_torchs


@torch.no_grad()
def derived_buffers(probe: Probe) -> tuple[str, ...]:
    """Name the buffers that a pass leaves the same for other rows and draws, and different for other weights."""
    model = probe.parts.model
    names = [name for name, _ in model.named_buffers() if not is_torchs(model, name)]
    if not names:
        return ()
    first_rows = range(probe.count)
    last_rows = range(probe.rows - probe.count, probe.rows)

    def left_by(model: nn.Module, rows: range, seed: int) -> list[Tensor]:
        with unchanged_buffers(probe.task.in_mode(model, training=True)):
            attempt("Training fails", lambda: probe.task.rehearse(model, replace(probe.some(rows), seed=seed)))
            return [model.get_buffer(name).clone() for name in names]

    usual = left_by(model, first_rows, 0)
    by_other_rows = left_by(model, last_rows, 1)
    by_other_weights = left_by(_disturbed(model), first_rows, 0)
    return tuple(
        name
        for name, values, of_rows, of_weights in zip(names, usual, by_other_rows, by_other_weights, strict=True)
        if torch.equal(values, of_rows) and not torch.equal(values, of_weights)
    )


def _disturbed(model: nn.Module) -> nn.Module:
    """Copy a model, and scale each trained weight by a factor of its own."""
    other = copied(model, {each: each for each in model.parameters() if not each.requires_grad})
    generator = torch.Generator().manual_seed(0)
    for parameter in other.parameters():
        if parameter.requires_grad:
            parameter.mul_(0.5 + torch.rand(parameter.shape, generator=generator))
    return other
