"""Estimates the host memory that a training worker needs."""

from __future__ import annotations

import math
from collections.abc import Sequence

from sparkdl_sync.config.schema import RunConfig
from sparkdl_sync.schedule import loading
from sparkdl_sync.schedule.order import window_bytes

# Python with torch and a model's weights, gradients and momentum. CUDA's libraries add to that.
_BASE_MB = 1024
_BASE_CUDA_MB = 3072
SMALL_STATE_MB = 400  # the model's part of those
# Resident memory, which YARN adds up over processes even where they share it, as the decoders mostly do.
_READER_MB = 500
_DECODER_MB = 350
# A GPU's state up to this size is copied to its host, so that training goes on while a checkpoint is written.
MOST_COPIED_MB = 4096
# What is assumed of a user's own loop.
OWN_LOOP_MB = 4096


def base_mb(*, cuda: bool) -> int:
    """Estimate what a worker takes before it reads any data."""
    return _BASE_CUDA_MB if cuda else _BASE_MB


def loader_mb(config: RunConfig, cores: int, *, cuda: bool) -> int:
    """Estimate what batches that are read ahead take, with any processes that decode them."""
    processes = loading.decoding_processes(config.loader, cores, cuda=cuda)
    if not processes or config.image.pipeline != "photo":
        return config.loader.prefetch_mb
    batch_bytes = config.micro_batch * math.prod(config.image.shape) * 3
    ring_mb = loading.ring_slots(config.loader, batch_bytes, processes) * batch_bytes / 2**20
    # Training and validation have a ring each.
    return round(config.loader.prefetch_mb + 2 * ring_mb + _READER_MB + processes * _DECODER_MB)


def table_worker_mb(config: RunConfig, *, cuda: bool) -> int:
    """Estimate the most that a worker needs, besides its model, for a table whose size is not yet known."""
    return base_mb(cuda=cuda) + config.loader.memory_mb + config.loader.prefetch_mb


def worker_mb(
    config: RunConfig, group_bytes: Sequence[int], samples: int, workers: int, cores: int, *, cuda: bool
) -> int:
    """Estimate the host memory of one worker in a gang of `workers`, besides what its recipe's model needs."""
    pixels = math.prod(config.image.shape)
    windows = min(window_bytes(group_bytes, config.lane_count, workers) / 2**20, config.loader.memory_mb)
    decoded = min(samples * pixels * 3 / 2**20, 256) if config.image.pipeline == "small" else 0
    return round(base_mb(cuda=cuda) + windows + loader_mb(config, cores, cuda=cuda) + decoded)
