"""How stored rows become a model's input. Training, evaluation and scoring all go through this."""

from __future__ import annotations

import contextlib
import functools
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from sparkdl_sync.config.schema import RunConfig
from sparkdl_sync.data.images.decode import decode_image
from sparkdl_sync.data.images.device_decoding import Crops
from sparkdl_sync.data.loading.processes.messages import Decoding
from sparkdl_sync.schedule import draws
from sparkdl_sync.schedule.order import MicroBatch
from sparkdl_sync.tasks.images.pipelines import Photos, crop_fraction, pipeline_for
from sparkdl_sync.tasks.subject import Subject


class Pictures(list[Image.Image]):
    """Decoded images that await a user's transform."""


@dataclass(frozen=True)
class HostRows:
    """Rows of numbers that stay on the CPU until a user's transform has run, because it may hold tensors there."""

    values: Tensor

    def __len__(self) -> int:
        return len(self.values)


class Inputs:
    """`loader` runs in threads, and `finish` in the main one, on what that gave and the device now holds."""

    def __init__(self, config: RunConfig, subject: Subject, device: torch.device) -> None:
        self._config = config
        self._subject = subject
        self._device = device
        # For a whole row of pixels, because a kernel that broadcasts three values is six times slower.
        mean, std = (
            torch.tensor(values, device=device).repeat(config.image.size or 224)
            for values in (config.image.mean, config.image.std)
        )
        self._offset = -mean / std
        self._factor = 1 / (255 * std)
        self.column = "features" if subject.table else "image"
        self.sample_bytes = subject.table.width * 4 if subject.table else (config.image.size or 224) ** 2 * 3

    def loader(self, samples: int, *, training: bool) -> Callable[[MicroBatch, list[bytes]], Any]:
        upright = self._subject.exif_orientation
        if self._subject.table:
            return functools.partial(self._load_numbers, training=training)
        if self._transform(training):
            return lambda _, rows: Pictures(Image.fromarray(decode_image(r, exif_orientation=upright)) for r in rows)
        pipeline = pipeline_for(self._config.image, self._config.seed, samples, training=training, upright=upright)
        if training and self._config.image.decoder == "device" and isinstance(pipeline, Photos):
            return pipeline.for_device
        return lambda batch, rows: torch.from_numpy(pipeline(batch, rows))

    def decoding(self, *, training: bool) -> Decoding | None:
        """Photographs are worth other processes. Small images are decoded once, and then cost next to nothing."""
        image = self._config.image
        on_device = training and image.decoder == "device"
        if self._subject.table or self._transform(training) or image.pipeline != "photo" or on_device:
            return None
        photos = pipeline_for(image, self._config.seed, 0, training=training, upright=self._subject.exif_orientation)
        size = image.size or 224
        return Decoding(self.column, photos, (self._config.micro_batch, size, size, 3))

    def of_numbers(self, values: Tensor, *, training: bool) -> Tensor | HostRows:
        """Give rows of numbers the form that `finish` takes."""
        return HostRows(values) if self._transform(training) else values

    def cut(self, loaded: Any) -> Any:
        """Decode and crop what was left for the device to decode."""
        if not isinstance(loaded, Crops):
            return loaded
        return loaded.cut(self._config.image.size or 224, self._config.image.interpolation, self._device)

    def seed_of(self, batch: MicroBatch) -> int:
        return draws.transform_seed(self._config.seed, batch.epoch, batch.number)

    def finish(self, loaded: Any, seed: int, *, training: bool) -> Tensor:
        if self._subject.parts:
            # A user's code draws from the global generators, which is why it runs here and not in a thread.
            seed_generators(seed)
        if transform := self._transform(training):
            with full_precision("cpu"):
                return _transformed(loaded, transform).to(self._device)
        inputs: Tensor = loaded.to(self._device)
        if self._subject.table:
            return inputs
        # Images cross to the device as bytes. Permuting N x H x W x C gives channels_last with no copy.
        rows = inputs.flatten(2).to(torch.float32, copy=True)
        images = torch.addcmul(self._offset, rows, self._factor, out=rows).view(inputs.shape).permute(0, 3, 1, 2)
        return images.contiguous() if self._subject.parts else images  # A user's .view() needs the usual layout.

    def describe(self) -> dict[str, Any]:
        subject = self._subject
        image = self._config.image
        if subject.table:
            return {"table": subject.table.model_dump(), "transform": bool(self._transform(False))}
        return {
            "exif_orientation": subject.exif_orientation,
            "transform": bool(self._transform(False)),
            "centre_crop_fraction": crop_fraction(image),
            "size": image.size,
            "interpolation": image.interpolation,
            "mean": image.mean,
            "std": image.std,
        }

    def _load_numbers(self, _: MicroBatch, rows: list[bytes], *, training: bool) -> Tensor | HostRows:
        values = torch.frombuffer(bytearray().join(rows), dtype=torch.float32)
        return self.of_numbers(values.view(len(rows), -1), training=training)

    def _transform(self, training: bool) -> Callable[..., Any] | None:
        parts = self._subject.parts
        if parts is None:
            return None
        return parts.transform if training else parts.val_transform or parts.transform


def _transformed(loaded: Pictures | HostRows, transform: Callable[..., Any]) -> Tensor:
    if isinstance(loaded, HostRows):
        return torch.as_tensor(transform(loaded.values))
    return torch.stack([torch.as_tensor(transform(picture)) for picture in loaded])


def full_precision(device_type: str) -> torch.autocast:
    """Leave mixed precision within the block. Of a user's code, only the model runs in it."""
    return torch.autocast(device_type, enabled=False)


def seed_generators(seed: int) -> None:
    """Seed the global generators that a user's code draws from on the CPU."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)


@contextlib.contextmanager
def kept_randomness() -> Iterator[None]:
    """For the user's own process, whose generators are not ours to seed."""
    states = random.getstate(), np.random.get_state(), torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        torch.set_rng_state(states[2])


def class_weights(class_rows: Sequence[int], device: torch.device) -> Tensor:
    """Every class that is there weighs the same in all, and the mean weight of a row is 1."""
    rows = torch.tensor(class_rows, dtype=torch.float32, device=device)
    return rows.sum() / (rows > 0).sum() / rows.clamp(min=1)
