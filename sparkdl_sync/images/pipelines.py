"""The two ways in which stored images become a uint8 batch, N x height x width x 3, and how their maps follow."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from sparkdl_sync.config.schema import Image
from sparkdl_sync.images import augment
from sparkdl_sync.images.augment import Box, Size
from sparkdl_sync.images.decode import Picture, Pixels
from sparkdl_sync.images.device_decoding import Crop, Crops
from sparkdl_sync.images.distortions import distorted
from sparkdl_sync.schedule import draws
from sparkdl_sync.schedule.order import MicroBatch

_DECODED_CACHE_BYTES = 256 * 2**20


@dataclass(frozen=True)
class View:
    """Decides where each sample's pixels go, from its draws and its size alone. An image and its maps share it."""

    settings: Image
    seed: int
    training: bool

    def plain_box(self, height: int, width: int) -> Box:
        """Give the part of an image that evaluation sees."""
        if not self.settings.centre_crop:
            return Box(0, 0, height, width)
        return augment.centre_box(height, width, self.settings.centre_fraction, self.settings.shape)

    def crop_draws(self, batch: MicroBatch) -> list[list[float] | None]:
        """Give what `crop` needs for each sample, which is None unless it is cropped at random."""
        if self.settings.pipeline == "photo" and self._augments(batch):
            return list(self._draws(batch, 1 + augment.CROP_DRAWS).tolist())
        return [None] * len(batch.samples)

    def crop(self, height: int, width: int, numbers: list[float] | None) -> tuple[Box, bool]:
        """Give the box to cut from an image, and whether to mirror it."""
        if numbers is None:
            return self.plain_box(height, width), False
        mirror, *of_box = numbers
        aspect = self.settings.shape[1] / self.settings.shape[0]
        return augment.random_box(height, width, of_box, aspect), self.settings.flip and mirror < 0.5

    def augmented(self, batch: MicroBatch, crops: NDArray[Any], *, only_moves: bool = False) -> NDArray[Any]:
        """Shift and distort a batch that has been cut. What moves into view is 0."""
        settings = self.settings
        if not self._augments(batch):
            return crops
        if settings.pipeline == "small":
            crops = augment.shift_and_flip(crops, self._draws(batch, 3), settings.shift, flip=settings.flip)
        return distorted(crops, batch, settings, self.seed, only_moves=only_moves)

    def of_maps(self, batch: MicroBatch, maps: Sequence[tuple[NDArray[Any], Size]], fill: int) -> NDArray[np.int64]:
        """Move maps of whole numbers as their images move. Each comes with its image's size."""
        crops = []
        for (values, size), numbers in zip(maps, self.crop_draws(batch), strict=True):
            box, flip = self.crop(*size, numbers)
            crops.append(augment.cut_nearest(values, size, box, self.settings.shape, flip=flip))
        # With `fill` taken off, the zeros that move into view stand for it.
        planes = np.stack(crops).astype(np.int64)[..., None] - fill
        return np.asarray(self.augmented(batch, planes, only_moves=True)[..., 0] + fill)

    def _augments(self, batch: MicroBatch) -> bool:
        return self.training and self.settings.augment and batch.epoch >= self.settings.plain_epochs

    def _draws(self, batch: MicroBatch, count: int) -> NDArray[np.float64]:
        return draws.uniform(draws.stream_seed(self.seed, "augment", batch.epoch), batch.samples, count)


class Photos:
    """Crops and resizes each image by itself, because their sizes differ."""

    def __init__(self, settings: Image, seed: int, *, training: bool, upright: bool) -> None:
        self._settings = settings
        self._view = View(settings, seed, training)
        self._upright = upright

    def __call__(self, batch: MicroBatch, images: list[bytes]) -> Pixels:
        size = self._settings.shape
        result = np.empty((len(images), *size, 3), np.uint8)
        for slot, (picture, box, flip) in enumerate(self._choices(batch, images)):
            result[slot] = augment.cut(picture, box, size, flip=flip, mode=self._settings.interpolation)
        return self._view.augmented(batch, result)

    def for_device(self, batch: MicroBatch, images: list[bytes]) -> Crops:
        """Choose the same crops, and leave them to be decoded and cut."""
        crops = Crops()
        for stored, (picture, box, flip) in zip(images, self._choices(batch, images), strict=True):
            image = np.frombuffer(stored, np.uint8) if picture.is_plain_jpeg else picture.pixels()
            crops.append(Crop(torch.tensor(image), box, flip))
        return crops

    def _choices(self, batch: MicroBatch, images: list[bytes]) -> Iterator[tuple[Picture, Box, bool]]:
        for stored, numbers in zip(images, self._view.crop_draws(batch), strict=True):
            picture = Picture(stored, upright=self._upright)
            yield picture, *self._view.crop(picture.height, picture.width, numbers)


class SmallImages:
    """Brings images to one size and keeps them decoded, as far as they fit. A batch is augmented at once."""

    def __init__(self, settings: Image, seed: int, samples: int, *, training: bool, upright: bool) -> None:
        self._settings = settings
        self._view = View(settings, seed, training)
        self._upright = upright
        room = min(samples, _DECODED_CACHE_BYTES // (math.prod(settings.shape) * 3))
        self._decoded = np.empty((room, *settings.shape, 3), np.uint8)
        self._is_decoded = np.zeros(room, bool)

    def __call__(self, batch: MicroBatch, images: list[bytes]) -> Pixels:
        samples = batch.samples
        if samples.max() < len(self._is_decoded) and self._is_decoded[samples].all():
            plain = self._decoded[samples]
        else:
            plain = np.stack(list(map(self._plain, samples.tolist(), images)))
        return self._view.augmented(batch, plain)

    def _plain(self, sample: int, stored: bytes) -> Pixels:
        has_room = sample < len(self._is_decoded)
        if has_room and self._is_decoded[sample]:
            return np.asarray(self._decoded[sample])
        picture = Picture(stored, upright=self._upright)
        box = self._view.plain_box(picture.height, picture.width)
        pixels = augment.cut(picture, box, self._settings.shape, mode=self._settings.interpolation)
        if has_room:
            self._decoded[sample] = pixels
            self._is_decoded[sample] = True
        return pixels
