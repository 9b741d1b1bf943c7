"""Training on blends of two samples: mixup (Zhang et al., arXiv 1710.09412) and CutMix (Yun et al., 1905.04899)."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from sparkdl_sync.engine.batch import Batch
from sparkdl_sync.engine.task import Loss, Step
from sparkdl_sync.tasks.losses import LossStep


class Mixup(Step):
    """Blends each sample with its neighbour. A micro-batch is in random order, so those are random pairs."""

    def __init__(self, plain: LossStep, alpha: float) -> None:
        self._plain = plain
        self._alpha = alpha
        self.weighs_rows = plain.weighs_rows

    def draw(self, batch: Batch) -> Batch:
        """Draw the share of each blend that is the sample's own."""
        share = np.random.RandomState(batch.seed).beta(self._alpha, self._alpha)
        return replace(batch, drawn=torch.full((), share, device=batch.targets.device))

    def __call__(self, model: nn.Module, batch: Batch) -> Loss:
        if batch.drawn is None:  # as in a rehearsal
            return self._plain(model, batch)
        shares = self._shares(batch.drawn, batch.inputs)
        outputs = self._plain.forward(model, batch.inputs.lerp(batch.inputs.roll(1, 0), 1 - shares))
        own = self._plain.training(outputs, batch.targets)
        neighbours = self._plain.training(outputs, batch.targets.roll(1, 0))
        share = shares.mean()
        return Loss(share * own.total + (1 - share) * neighbours.total, own.weight)

    def validate(self, model: nn.Module, batch: Batch) -> tuple[Any, Loss]:
        return self._plain.validate(model, batch)

    def _shares(self, drawn: Tensor, inputs: Tensor) -> Tensor:
        """Say how much of each sample is its own: as one number, or as one for each pixel."""
        return drawn


class CutMix(Mixup):
    """Gives each image a rectangle of its neighbour. With `mixup`, half of the micro-batches are blended instead."""

    def __init__(self, plain: LossStep, alpha: float, mixup: float) -> None:
        super().__init__(plain, alpha)
        self._mixup = mixup

    def draw(self, batch: Batch) -> Batch:
        """Draw the share that is kept outside a rectangle, and its edges as parts of the sides."""
        generator = np.random.RandomState(batch.seed)
        numbers = [1.0, 0.0, 0.0, 0.0, 0.0]
        if self._mixup and generator.random() < 0.5:
            numbers[0] = generator.beta(self._mixup, self._mixup)
        else:
            half = np.sqrt(1 - generator.beta(self._alpha, self._alpha)) / 2
            down, across = generator.random(2)
            numbers[1:] = [down - half, down + half, across - half, across + half]
        # Filling a tensor does not make the host wait for a GPU, as copying one would.
        drawn = torch.stack([torch.full((), number, device=batch.targets.device) for number in numbers]).float()
        return replace(batch, drawn=drawn)

    def _shares(self, drawn: Tensor, inputs: Tensor) -> Tensor:
        kept, top, bottom, left, right = drawn
        rows, columns = ((torch.arange(n, device=drawn.device) + 0.5) / n for n in inputs.shape[2:])
        is_inside = ((rows >= top) & (rows < bottom))[:, None] & ((columns >= left) & (columns < right))
        return torch.mul(kept, ~is_inside)
