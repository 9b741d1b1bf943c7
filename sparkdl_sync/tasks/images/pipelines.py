"""The two ways in which stored images become a uint8 batch, N x size x size x 3."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import torch

from sparkdl_sync.config.schema import Image
from sparkdl_sync.data.images import augment
from sparkdl_sync.data.images.decode import Picture, Pixels
from sparkdl_sync.data.images.device_decoding import Crop, Crops
from sparkdl_sync.schedule import draws
from sparkdl_sync.schedule.order import MicroBatch

_DECODED_CACHE_BYTES = 256 * 2**20


def crop_fraction(settings: Image) -> float:
    """The part of the shorter side that evaluation keeps: by default 224 of 256 for photographs."""
    return settings.crop_fraction or {"photo": 0.875, "small": 1.0}[settings.pipeline]


def pipeline_for(settings: Image, seed: int, samples: int, *, training: bool, upright: bool) -> Photos | SmallImages:
    size = settings.size or 224
    augmented = training and settings.augment
    if settings.pipeline == "photo":
        return Photos(settings, size, seed, augmented=augmented, upright=upright)
    return SmallImages(settings, size, seed, samples, augmented=augmented, upright=upright)


class Photos:
    """Each image is cropped and resized by itself, because sizes differ."""

    def __init__(self, settings: Image, size: int, seed: int, *, augmented: bool, upright: bool) -> None:
        self._upright = upright
        self._settings = settings
        self._size = size
        self._seed = seed
        self._augmented = augmented

    def __call__(self, batch: MicroBatch, images: list[bytes]) -> Pixels:
        result = np.empty((len(images), self._size, self._size, 3), np.uint8)
        for slot, (picture, box, flip) in enumerate(self._choices(batch, images)):
            result[slot] = augment.cut(picture, box, self._size, flip=flip, mode=self._settings.interpolation)
        return result

    def for_device(self, batch: MicroBatch, images: list[bytes]) -> Crops:
        """The same crops, yet to be decoded and cut."""
        crops = Crops()
        for raw, (picture, box, flip) in zip(images, self._choices(batch, images), strict=True):
            image = np.frombuffer(raw, np.uint8) if picture.is_plain_jpeg else picture.pixels()
            crops.append(Crop(torch.tensor(image), box, flip))
        return crops

    def _choices(self, batch: MicroBatch, images: list[bytes]) -> Iterator[tuple[Picture, augment.Box, bool]]:
        stream = draws.stream_seed(self._seed, "augment", batch.epoch)
        numbers = draws.uniform(stream, batch.samples, 1 + augment.CROP_DRAWS).tolist()
        for raw, (mirror, *crop) in zip(images, numbers, strict=True):
            picture = Picture(raw, upright=self._upright)
            if self._augmented:
                box = augment.random_box(picture.height, picture.width, crop)
            else:
                box = augment.centre_box(picture.height, picture.width, crop_fraction(self._settings))
            yield picture, box, self._augmented and self._settings.flip and mirror < 0.5


class SmallImages:
    """Images are brought to one size and kept decoded, as far as they fit; a batch is augmented at once."""

    def __init__(self, settings: Image, size: int, seed: int, samples: int, *, augmented: bool, upright: bool) -> None:
        self._upright = upright
        self._settings = settings
        self._size = size
        self._seed = seed
        self._augmented = augmented
        room = min(samples, _DECODED_CACHE_BYTES // (size * size * 3))
        self._decoded = np.empty((room, size, size, 3), np.uint8)
        self._known = np.zeros(room, bool)

    def __call__(self, batch: MicroBatch, images: list[bytes]) -> Pixels:
        plain = np.stack(list(map(self._plain, batch.samples.tolist(), images)))
        if not self._augmented:
            return plain
        numbers = draws.uniform(draws.stream_seed(self._seed, "augment", batch.epoch), batch.samples, 3)
        return augment.shift_and_flip(plain, numbers, self._settings.shift, flip=self._settings.flip)

    def _plain(self, sample: int, raw: bytes) -> Pixels:
        has_room = sample < len(self._known)
        if has_room and self._known[sample]:
            return np.asarray(self._decoded[sample])
        picture = Picture(raw, upright=self._upright)
        box = augment.centre_box(picture.height, picture.width, crop_fraction(self._settings))
        pixels = augment.cut(picture, box, self._size, mode=self._settings.interpolation)
        if has_room:
            self._decoded[sample] = pixels
            self._known[sample] = True
        return pixels
