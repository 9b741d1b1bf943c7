"""Turns stored images into a model's input, through the `image` settings or a user's transform."""

from __future__ import annotations

import io
from collections.abc import Sequence
from typing import Any

import numpy as np
import PIL.Image
import torch
from torch import Tensor

from sparkdl_sync.config.schema import Image
from sparkdl_sync.dataset.loading.processes.messages import Decoding
from sparkdl_sync.engine.device import full_precision
from sparkdl_sync.engine.task import Load
from sparkdl_sync.images.decode import UnreadableImageError, decode_image
from sparkdl_sync.images.device_decoding import Crops
from sparkdl_sync.images.pipelines import Photos, SmallImages, centre_crop, crop_fraction, size_of
from sparkdl_sync.tasks.encoding import ExportableEncoder, Transforms, UnusableRowError

# On a CPU, scoring takes few enough images that a layer's outputs stay in its cache.
_PIXELS_AT_ONCE = {"cpu": 8 * 224**2, "cuda": 64 * 224**2}
_MOST_IMAGES_AT_ONCE = 64
# A CPU converts and normalises so many values at a time, which stay in its cache between the two.
_CACHED_VALUES = 2**18


class _Pictures(list[PIL.Image.Image]):
    """Decoded images that await a user's transform."""


class ImageEncoder(ExportableEncoder):
    """Images reach the device as bytes, and are normalised there. A user's transform takes one PIL image.

    `seed` and `micro_batch` matter only in training. `channels_last` is quicker, and a user's `.view()` fails on it.
    """

    columns = ("image",)
    gains_from_threads = True

    def __init__(
        self,
        settings: Image,
        transforms: Transforms,
        device: torch.device,
        *,
        upright: bool,
        channels_last: bool,
        seed: int = 0,
        micro_batch: int = 1,
    ) -> None:
        self._settings = settings
        self._transforms = transforms
        self._device = device
        self._upright = upright
        self._channels_last = channels_last
        self._seed = seed
        self._micro_batch = micro_batch
        self._size = size_of(settings)
        # These span a whole row of pixels, because a kernel that broadcasts three values is six times slower.
        mean = torch.tensor(settings.mean, device=device).repeat(self._size)
        std = torch.tensor(settings.std, device=device).repeat(self._size)
        self._offset = -mean / std
        self._factor = 1 / (255 * std)
        self.is_light = settings.pipeline == "small" and transforms.evaluation is None
        self.sample_bytes = 3 * self._size**2
        self.rows_at_once = min(max(_PIXELS_AT_ONCE.get(device.type, 0) // self._size**2, 1), _MOST_IMAGES_AT_ONCE)

    @classmethod
    def from_card(
        cls, preprocessing: dict[str, Any], transforms: Transforms, device: torch.device, *, channels_last: bool
    ) -> ImageEncoder:
        """Rebuild the encoder of an exported model."""
        same = {key: preprocessing[key] for key in ("size", "interpolation", "mean", "std")}
        settings = Image(crop_fraction=preprocessing["centre_crop_fraction"], **same)
        upright = preprocessing.get("exif_orientation", True)
        return cls(settings, transforms, device, upright=upright, channels_last=channels_last)

    def describe(self) -> dict[str, Any]:
        return {
            "exif_orientation": self._upright,
            "transform": self._transforms.evaluation is not None,
            "centre_crop_fraction": crop_fraction(self._settings),
            "size": self._size,
            "interpolation": self._settings.interpolation,
            "mean": self._settings.mean,
            "std": self._settings.std,
        }

    def loader(self, samples: int, *, training: bool) -> Load:
        if self._transforms.of(training=training):
            return lambda planned, rows: _Pictures(map(self._picture, rows["image"]))
        if self._settings.pipeline == "small":
            small = SmallImages(self._settings, self._seed, samples, training=training, upright=self._upright)
            return lambda planned, rows: torch.from_numpy(small(planned, rows["image"]))
        photos = Photos(self._settings, self._seed, training=training, upright=self._upright)
        if training and self._settings.decoder == "device":
            return lambda planned, rows: photos.for_device(planned, rows["image"])
        return lambda planned, rows: torch.from_numpy(photos(planned, rows["image"]))

    def decoding(self, *, training: bool) -> Decoding | None:
        """Photographs are worth other processes. Small images are decoded once, and then cost next to nothing."""
        is_on_device = training and self._settings.decoder == "device"
        if self._transforms.of(training=training) or self._settings.pipeline != "photo" or is_on_device:
            return None
        photos = Photos(self._settings, self._seed, training=training, upright=self._upright)
        return Decoding("image", photos, (self._micro_batch, self._size, self._size, 3))

    def stage(self, inputs: Any) -> Any:
        """Decode and crop what was left for the device to decode."""
        if isinstance(inputs, Crops):
            return inputs.cut(self._size, self._settings.interpolation, self._device)
        return inputs

    def finish(self, inputs: Any, *, training: bool) -> Tensor:
        if transform := self._transforms.of(training=training):
            with full_precision("cpu"):
                return torch.stack([torch.as_tensor(transform(picture)) for picture in inputs]).to(self._device)
        pixels: Tensor = inputs.to(self._device)
        rows = pixels.new_empty(pixels.flatten(2).shape, dtype=torch.float32)
        at_once = max(1, _CACHED_VALUES // self.sample_bytes) if pixels.is_cpu else len(pixels)
        for some, given in zip(rows.split(at_once), pixels.flatten(2).split(at_once), strict=True):
            torch.addcmul(self._offset, some.copy_(given), self._factor, out=some)
        # Permuting N x H x W x C gives channels_last with no copy.
        images = rows.view(pixels.shape).permute(0, 3, 1, 2)
        return images if self._channels_last else images.contiguous()

    def load_row(self, value: Any) -> Any:
        if value is None:
            raise UnusableRowError("the image is null")
        try:
            if self._transforms.evaluation:
                return self._picture(bytes(value))
            return centre_crop(bytes(value), self._settings, upright=self._upright)
        except UnreadableImageError as error:
            raise UnusableRowError(str(error)) from None

    def join_rows(self, loaded: Sequence[Any]) -> Any:
        return _Pictures(loaded) if self._transforms.evaluation else torch.from_numpy(np.stack(loaded))

    def made_up_rows(self) -> list[Any]:
        buffer = io.BytesIO()
        PIL.Image.new("RGB", (self._size, self._size), "grey").save(buffer, "PNG")
        return [self.load_row(buffer.getvalue())]

    def _picture(self, stored: bytes) -> PIL.Image.Image:
        return PIL.Image.fromarray(decode_image(stored, exif_orientation=self._upright))
