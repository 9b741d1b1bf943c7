"""The two ways in which stored images become a uint8 batch, N x size x size x 3."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import torch

from sparkdl_sync.config.schema import Image
from sparkdl_sync.images import augment
from sparkdl_sync.images.decode import Picture, Pixels
from sparkdl_sync.images.device_decoding import Crop, Crops
from sparkdl_sync.images.distortions import distorted
from sparkdl_sync.schedule import draws
from sparkdl_sync.schedule.order import MicroBatch

_DECODED_CACHE_BYTES = 256 * 2**20


def size_of(settings: Image) -> int:
    """Give the side of the model's input."""
    return settings.size or 224


def crop_fraction(settings: Image) -> float:
    """Give the part of the shorter side that evaluation keeps. For photographs it is by default 224 of 256."""
    return settings.crop_fraction or {"photo": 0.875, "small": 1.0}[settings.pipeline]


def centre_crop(stored: bytes, settings: Image, *, upright: bool) -> Pixels:
    """Decode an image as evaluation sees it."""
    picture = Picture(stored, upright=upright)
    box = augment.centre_box(picture.height, picture.width, crop_fraction(settings))
    return augment.cut(picture, box, size_of(settings), mode=settings.interpolation)


def _augments(settings: Image, batch: MicroBatch, *, training: bool) -> bool:
    return training and settings.augment and batch.epoch >= settings.plain_epochs


class Photos:
    """Crops and resizes each image by itself, because their sizes differ."""

    def __init__(self, settings: Image, seed: int, *, training: bool, upright: bool) -> None:
        self._settings = settings
        self._seed = seed
        self._training = training
        self._upright = upright

    def __call__(self, batch: MicroBatch, images: list[bytes]) -> Pixels:
        size = size_of(self._settings)
        result = np.empty((len(images), size, size, 3), np.uint8)
        for slot, (picture, box, flip) in enumerate(self._choices(batch, images)):
            result[slot] = augment.cut(picture, box, size, flip=flip, mode=self._settings.interpolation)
        if not _augments(self._settings, batch, training=self._training):
            return result
        return distorted(result, batch, self._settings, self._seed)

    def for_device(self, batch: MicroBatch, images: list[bytes]) -> Crops:
        """Choose the same crops, and leave them to be decoded and cut."""
        crops = Crops()
        for stored, (picture, box, flip) in zip(images, self._choices(batch, images), strict=True):
            image = np.frombuffer(stored, np.uint8) if picture.is_plain_jpeg else picture.pixels()
            crops.append(Crop(torch.tensor(image), box, flip))
        return crops

    def _choices(self, batch: MicroBatch, images: list[bytes]) -> Iterator[tuple[Picture, augment.Box, bool]]:
        is_augmented = _augments(self._settings, batch, training=self._training)
        stream = draws.stream_seed(self._seed, "augment", batch.epoch)
        numbers = draws.uniform(stream, batch.samples, 1 + augment.CROP_DRAWS).tolist()
        for stored, (mirror, *crop) in zip(images, numbers, strict=True):
            picture = Picture(stored, upright=self._upright)
            if is_augmented:
                box = augment.random_box(picture.height, picture.width, crop)
            else:
                box = augment.centre_box(picture.height, picture.width, crop_fraction(self._settings))
            yield picture, box, is_augmented and self._settings.flip and mirror < 0.5


class SmallImages:
    """Brings images to one size and keeps them decoded, as far as they fit. A batch is augmented at once."""

    def __init__(self, settings: Image, seed: int, samples: int, *, training: bool, upright: bool) -> None:
        self._settings = settings
        self._seed = seed
        self._training = training
        self._upright = upright
        size = size_of(settings)
        room = min(samples, _DECODED_CACHE_BYTES // (size * size * 3))
        self._decoded = np.empty((room, size, size, 3), np.uint8)
        self._is_decoded = np.zeros(room, bool)

    def __call__(self, batch: MicroBatch, images: list[bytes]) -> Pixels:
        samples = batch.samples
        if samples.max() < len(self._is_decoded) and self._is_decoded[samples].all():
            plain = self._decoded[samples]
        else:
            plain = np.stack(list(map(self._plain, samples.tolist(), images)))
        if not _augments(self._settings, batch, training=self._training):
            return plain
        numbers = draws.uniform(draws.stream_seed(self._seed, "augment", batch.epoch), batch.samples, 3)
        shifted = augment.shift_and_flip(plain, numbers, self._settings.shift, flip=self._settings.flip)
        return distorted(shifted, batch, self._settings, self._seed)

    def _plain(self, sample: int, stored: bytes) -> Pixels:
        has_room = sample < len(self._is_decoded)
        if has_room and self._is_decoded[sample]:
            return np.asarray(self._decoded[sample])
        pixels = centre_crop(stored, self._settings, upright=self._upright)
        if has_room:
            self._decoded[sample] = pixels
            self._is_decoded[sample] = True
        return pixels
