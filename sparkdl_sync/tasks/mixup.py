"""Mixup: training on blends of two samples (Zhang et al., arXiv 1710.09412)."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from sparkdl_sync.engine.batch import Batch
from sparkdl_sync.engine.task import Loss, Mixing, Objective


class Mixup(Mixing):
    """Blends each sample with its neighbour. A micro-batch is in random order, so those are random pairs."""

    def __init__(self, alpha: float) -> None:
        self._alpha = alpha

    def draw(self, batch: Batch) -> Batch:
        """Add to the labels the share of each blend that is the sample's own."""
        share = np.random.RandomState(batch.seed).beta(self._alpha, self._alpha)
        return replace(batch, targets=(batch.targets, torch.full((), share, device=batch.targets.device)))

    def loss(self, apply: Callable[[Any], Any], objective: Objective, batch: Batch) -> Loss:
        labels, share = batch.targets
        outputs = apply(batch.inputs.lerp(batch.inputs.roll(1, 0), 1 - share))
        own = objective.loss(outputs, replace(batch, targets=labels))
        neighbours = objective.loss(outputs, replace(batch, targets=labels.roll(1, 0)))
        return Loss(share * own.total + (1 - share) * neighbours.total, own.weight)
