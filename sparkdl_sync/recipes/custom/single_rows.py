"""Lets a model or a loss that needs two rows, as after `squeeze()`, take the one with which a split may end."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from torch import nn

from sparkdl_sync.engine.batch import Batch, twice
from sparkdl_sync.engine.task import Loss, Step
from sparkdl_sync.recipes.custom.forward import spare_batch_norms
from sparkdl_sync.tasks.outputs import main_output
from sparkdl_sync.torch_private import map_tensors


class DoublingStep(Step):
    """Gives a step a single row twice, and halves its sums."""

    def __init__(self, step: Step) -> None:
        self._step = step
        self.weighs_rows = step.weighs_rows
        self.logged = step.logged
        self.validated = step.validated
        vars(self).update(draw=step.draw, validated_whole=step.validated_whole)

    def __call__(self, model: nn.Module, batch: Batch) -> Loss:
        if batch.size > 1:
            return self._step(model, batch)
        spare_batch_norms(model, batch.size)
        return _halved(self._step(model, _doubled(batch)))

    def validate(self, model: nn.Module, batch: Batch) -> tuple[Any, Loss]:
        if batch.size > 1:
            return self._step.validate(model, batch)
        returned, loss = self._step.validate(model, _doubled(batch))
        return None if returned is None else main_output(returned)[:1], _halved(loss)


def _doubled(batch: Batch) -> Batch:
    return replace(batch, inputs=twice(batch.inputs), targets=twice(batch.targets), size=2)


def _halved(loss: Loss) -> Loss:
    return Loss(*map_tensors(lambda tensor: tensor / 2, tuple(loss)))
