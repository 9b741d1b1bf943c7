"""Training on blends of two samples: mixup (Zhang et al., arXiv 1710.09412) and CutMix (Yun et al., 1905.04899)."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sparkdl_sync.engine.batch import Batch
from sparkdl_sync.engine.task import Loss, Mixing, Objective


class Mixup(Mixing):
    """Blends each sample with its neighbour. A micro-batch is in random order, so those are random pairs."""

    def __init__(self, alpha: float) -> None:
        self._alpha = alpha

    def draw(self, batch: Batch) -> Batch:
        """Draw the share of each blend that is the sample's own."""
        share = np.random.RandomState(batch.seed).beta(self._alpha, self._alpha)
        return replace(batch, drawn=torch.full((), share, device=batch.targets.device))

    def loss(self, apply: Callable[[Any], Any], objective: Objective, batch: Batch) -> Loss:
        assert batch.drawn is not None
        return _blended_loss(apply, objective, batch, batch.drawn)


class CutMix(Mixing):
    """Gives each image a rectangle of its neighbour. With `mixup`, half of the micro-batches are blended instead."""

    def __init__(self, alpha: float, mixup: float) -> None:
        self._alpha = alpha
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

    def loss(self, apply: Callable[[Any], Any], objective: Objective, batch: Batch) -> Loss:
        assert batch.drawn is not None
        kept, top, bottom, left, right = batch.drawn
        rows, columns = ((torch.arange(n, device=kept.device) + 0.5) / n for n in batch.inputs.shape[2:])
        is_inside = ((rows >= top) & (rows < bottom))[:, None] & ((columns >= left) & (columns < right))
        return _blended_loss(apply, objective, batch, kept * ~is_inside)


def _blended_loss(apply: Callable[[Any], Any], objective: Objective, batch: Batch, shares: Tensor) -> Loss:
    """`shares` says how much of each sample is its own: as one number, or as one for each pixel."""
    outputs = apply(batch.inputs.lerp(batch.inputs.roll(1, 0), 1 - shares))
    own = objective.loss(outputs, batch)
    neighbours = objective.loss(outputs, replace(batch, targets=batch.targets.roll(1, 0)))
    share = shares.mean()
    return Loss(share * own.total + (1 - share) * neighbours.total, own.weight)
