"""Groups a worker's micro-batches into forward passes.

Where a model treats each row by itself, one pass over many micro-batches gives their summed gradient, up to rounding.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from sparkdl_sync.arithmetic import ceil_div
from sparkdl_sync.config.schema import RunConfig
from sparkdl_sync.schedule.order import EpochOrder, MicroBatch
from sparkdl_sync.schedule.steps import Step

USUAL_MICRO_BATCH = 32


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


def usual_micro_batch(batch_size: int) -> int:
    """Give the smallest size that divides a batch and is no smaller than usual, unless the batch itself is."""
    sizes = range(min(batch_size, USUAL_MICRO_BATCH), batch_size + 1)
    return next(size for size in sizes if batch_size % size == 0)


def merged(parts: Sequence[MicroBatch]) -> MicroBatch:
    """Join micro-batches end to end. The result has the first one's number."""
    first = parts[0]
    if len(parts) == 1:
        return first
    samples = np.concatenate([part.samples for part in parts])
    return MicroBatch(first.epoch, first.number, first.lane, samples, first.window, tuple(parts))


def even_share(rows: int, rank: int, workers: int) -> range:
    """Give a worker's part of a step's rows. The first workers get any that are left over."""
    each, over = divmod(rows, workers)
    return range(rank * each + min(rank, over), (rank + 1) * each + min(rank + 1, over))


def rows_of(order: EpochOrder, step: Step, micro_batch: int, rows: range) -> MicroBatch:
    """Give some of a step's rows as one batch, from only the lanes that they lie in."""
    parts = []
    for place in range(rows.start // micro_batch, ceil_div(rows.stop, micro_batch)):
        part = order.micro_batch(step.micro_batches[place])
        start = rows.start - place * micro_batch
        is_cut = start > 0 or start + len(rows) < len(part.samples)
        parts.append(replace(part, samples=part.samples[max(start, 0) : start + len(rows)]) if is_cut else part)
    return merged(parts)
