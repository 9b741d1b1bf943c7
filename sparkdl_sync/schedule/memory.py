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
# Resident memory, which YARN adds up over processes even where they share it, as the decoders mostly do.
_READER_MB = 500
_DECODER_MB = 350
# What a float32 forward pass keeps for the backward pass, for one image of 224 pixels.
_ACTIVATION_MB = {
    "small-resnet": 20,
    "small-convnet": 14,
    "resnet18": 22,
    "resnet34": 32,
    "resnet50": 83,
    "resnet101": 122,
    "resnet152": 171,
}
# An encoder of the size of BERT, with its moments, its best weights, a checkpoint in flight and a forward pass.
_TEXT_MB = 4096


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
    """Estimate the most that a worker needs for a table whose size is not yet known."""
    model = _TEXT_MB if config.domain == "text" else 0
    return base_mb(cuda=cuda) + config.loader.memory_mb + config.loader.prefetch_mb + model


def worker_mb(
    config: RunConfig, group_bytes: Sequence[int], samples: int, workers: int, cores: int, *, cuda: bool
) -> int:
    """Estimate all the host memory of one worker in a gang of `workers`."""
    pixels = math.prod(config.image.shape)
    windows = min(window_bytes(group_bytes, config.lane_count, workers) / 2**20, config.loader.memory_mb)
    decoded = min(samples * pixels * 3 / 2**20, 256) if config.image.pipeline == "small" else 0
    image_mb = _ACTIVATION_MB.get(config.model, _ACTIVATION_MB["resnet50"])
    activations = 0 if cuda else image_mb * config.micro_batch * pixels / 224**2
    if config.domain == "text":
        activations = _TEXT_MB
    return round(base_mb(cuda=cuda) + windows + loader_mb(config, cores, cuda=cuda) + decoded + activations)
