"""Groups a worker's micro-batches into forward passes.

Where a model treats each row by itself, one pass over many micro-batches gives their summed gradient, up to rounding.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from sparkdl_sync.config.schema import RunConfig
from sparkdl_sync.schedule.order import MicroBatch
from sparkdl_sync.schedule.steps import Step


def measures_noise(config: RunConfig, step: Step) -> bool:
    """Tell whether a step compares its micro-batches' gradients with its own."""
    interval = config.noise_interval
    return interval > 0 and step.number % interval == 0 and step.samples == step.batch_size


def passes(config: RunConfig, step: Step, share: Sequence[int], most: int) -> list[Sequence[int]]:
    """Cut a worker's share of a step into passes of at most so many micro-batches.

    To measure the noise, the step's first micro-batch has a pass of its own. It stands for all the others.
    """
    if measures_noise(config, step) and step.micro_batches[0] in share:
        return [share[:1], *passes(config, step, share[1:], most)]
    return [share[start : start + most] for start in range(0, len(share), most)]


def merged(parts: Sequence[MicroBatch]) -> MicroBatch:
    """Join micro-batches end to end. The result has the first one's number."""
    first = parts[0]
    if len(parts) == 1:
        return first
    samples = np.concatenate([part.samples for part in parts])
    return MicroBatch(first.epoch, first.number, first.lane, samples, first.window, tuple(parts))
