"""The learning rate, as a function of the samples seen (Goyal et al., arXiv 1706.02677)."""

from __future__ import annotations

import math

from sparkdl_sync.config.schema import RunConfig
from sparkdl_sync.schedule.steps import Geometry, Step


def peak_rate(config: RunConfig, batch_size: int | None = None) -> float:
    """Give the rate after the warmup, scaled to the batch size."""
    ratio = (batch_size or config.batch_size) / config.lr.base_batch
    return config.lr.base * {"linear": ratio, "sqrt": math.sqrt(ratio), "none": 1.0}[config.lr.scaling]


def decay_points(config: RunConfig) -> list[float]:
    """List the epochs at which the rate drops."""
    return sorted([*config.lr.decay_epochs, *(part * config.epochs for part in config.lr.decay_fractions)])


def rate_of_step(config: RunConfig, geometry: Geometry, step: Step) -> float:
    """Give a step's rate, whether the warmup is counted in epochs or in steps."""
    epochs_done = step.samples_before / geometry.samples
    warmup_steps = config.lr.warmup_steps
    batch_size = _followed_batch(config, geometry, step)
    if not warmup_steps or config.lr.warmup == "none":
        return learning_rate(config, epochs_done, batch_size)
    rate = peak_rate(config, batch_size) * min(1, (step.number - 1) / warmup_steps)
    return _decayed(config, rate, epochs_done, geometry.epochs_after(warmup_steps))


def _followed_batch(config: RunConfig, geometry: Geometry, step: Step) -> int:
    """Give the batch size to which a step's rate is scaled. Growth after the decay has begun would undo that decay."""
    sizes = [
        size
        for after, size in geometry.growth
        if after < step.number and geometry.epochs_after(after) < _start_of_decay(config, geometry)
    ]
    return max(sizes, default=geometry.batch_size)


def _start_of_decay(config: RunConfig, geometry: Geometry) -> float:
    lr = config.lr
    if lr.decay == "steps":
        return min(decay_points(config), default=math.inf)
    if lr.warmup == "none":
        return 0
    return geometry.epochs_after(lr.warmup_steps) if lr.warmup_steps else lr.warmup_epochs


def learning_rate(config: RunConfig, epochs_done: float, batch_size: int | None = None) -> float:
    """Give the rate of the step that starts after `epochs_done` passes over the data."""
    lr = config.lr
    rate = peak_rate(config, batch_size)
    start = min(rate, lr.base if lr.warmup_from is None else lr.warmup_from)
    # A batch that grows may come to need the warmup, and the decay must not begin before that.
    may_rise = rate > start or config.growth.enabled
    warmup = lr.warmup_epochs if may_rise and lr.warmup != "none" else 0
    if epochs_done < warmup:
        rate = start + (rate - start) * epochs_done / warmup if lr.warmup == "gradual" else start
    return _decayed(config, rate, epochs_done, warmup)


def _decayed(config: RunConfig, rate: float, epochs_done: float, warmup: float) -> float:
    lr = config.lr
    if lr.decay == "steps":
        drops = [point for point in decay_points(config) if point <= epochs_done]
        return rate * lr.decay_factor ** len(drops)
    # A smooth decay runs from the end of the warmup to zero.
    part = (epochs_done - warmup) / (config.epochs - warmup) if epochs_done > warmup else 0
    if lr.decay == "cosine":
        return rate * ((1 + math.cos(math.pi * part)) / 2)
    return rate * math.pow(1 - part, lr.power)


def same_so_far(old: RunConfig, new: RunConfig, epochs_done: float) -> bool:
    """Tell whether a run under `old` has so far decayed exactly where one under `new` would have."""
    if old.lr.decay != "steps":
        return old.epochs == new.epochs
    passed = [[point for point in decay_points(config) if point < epochs_done] for config in (old, new)]
    return passed[0] == passed[1]
