"""Turns stored images into a model's input, through the `image` settings or a user's transform."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import PIL.Image
import torch
from numpy.typing import NDArray
from torch import Tensor

from sparkdl_sync.columns.encoder import Decoding, Encoder, Load, Loading, OnnxInput, Port, Rows
from sparkdl_sync.images.decode import decode_image
from sparkdl_sync.images.device_decoding import Crops
from sparkdl_sync.images.pipelines import Photos, SmallImages
from sparkdl_sync.images.traced import TracedCrop

# On a CPU, scoring takes few enough images that a layer's outputs stay in its cache.
_PIXELS_AT_ONCE = {"cpu": 8 * 224**2, "cuda": 64 * 224**2}
_MOST_IMAGES_AT_ONCE = 64
# A CPU converts and normalises so many values at a time, which stay in its cache between the two.
_CACHED_VALUES = 2**18


class _Pictures(list[PIL.Image.Image]):
    """Decoded images that await a user's transform."""


class ImageEncoder(Encoder):
    """Images reach the device as bytes, and are normalised there. A user's transform takes one PIL image."""

    def __init__(self, stored: str, loading: Loading, *, upright: bool) -> None:
        self.columns = (stored,)
        self._settings = settings = loading.image
        self._transforms = transforms = loading.transforms
        self._device = device = loading.device
        self._upright = upright
        self._channels_last = loading.channels_last
        self._seed = loading.seed
        self._micro_batch = loading.micro_batch
        self._size = settings.shape
        # These span a whole row of pixels, because a kernel that broadcasts three values is six times slower.
        mean = torch.tensor(settings.mean, device=device).repeat(self._size[1])
        std = torch.tensor(settings.std, device=device).repeat(self._size[1])
        self._offset = -mean / std
        self._factor = 1 / (255 * std)
        self.is_light = settings.pipeline == "small" and transforms.evaluation is None
        pixels = math.prod(self._size)
        self.sample_bytes = 3 * pixels
        self.rows_at_once = min(max(_PIXELS_AT_ONCE.get(device.type, 0) // pixels, 1), _MOST_IMAGES_AT_ONCE)

    def loader(self, samples: int, *, training: bool) -> Load:
        (stored,) = self.columns
        if self._transforms.of(training=training):
            return lambda planned, rows: _Pictures(map(self._picture, rows[stored]))
        if self._settings.pipeline == "small":
            small = SmallImages(self._settings, self._seed, samples, training=training, upright=self._upright)
            return lambda planned, rows: torch.from_numpy(small(planned, rows[stored]))
        photos = Photos(self._settings, self._seed, training=training, upright=self._upright)
        if training and self._settings.decoder == "device":
            return lambda planned, rows: photos.for_device(planned, rows[stored])
        return lambda planned, rows: torch.from_numpy(photos(planned, rows[stored]))

    def decoding(self, *, training: bool) -> Decoding | None:
        """Photographs are worth other processes. Small images are decoded once, and then cost next to nothing."""
        is_on_device = training and self._settings.decoder == "device"
        if self._transforms.of(training=training) or self._settings.pipeline != "photo" or is_on_device:
            return None
        photos = Photos(self._settings, self._seed, training=training, upright=self._upright)
        return Decoding(self.columns[0], photos, (self._micro_batch, *self._size, 3))

    def stage(self, inputs: Any) -> Any:
        """Decode and crop what was left for the device to decode."""
        if isinstance(inputs, Crops):
            return inputs.cut(self._size, self._settings.interpolation, self._device)
        return inputs

    def finish(self, inputs: Any, *, training: bool) -> Tensor:
        if transform := self._transforms.of(training=training):
            with torch.autocast("cpu", enabled=False):
                return torch.stack([torch.as_tensor(transform(picture)) for picture in inputs]).to(self._device)
        pixels: Tensor = inputs.to(self._device)
        rows = pixels.new_empty(pixels.flatten(2).shape, dtype=torch.float32)
        at_once = max(1, _CACHED_VALUES // self.sample_bytes) if pixels.is_cpu else len(pixels)
        for some, given in zip(rows.split(at_once), pixels.flatten(2).split(at_once), strict=True):
            torch.addcmul(self._offset, some.copy_(given), self._factor, out=some)
        # Permuting N x H x W x C gives channels_last with no copy.
        images = rows.view(pixels.shape).permute(0, 3, 1, 2)
        return images if self._channels_last else images.contiguous()

    def onnx_input(self, name: str, example: Rows) -> OnnxInput:
        """Take decoded pixels; or what a user's transform has made of them, because that cannot be traced."""
        (stored,) = self.columns

        def pixels(rows: Rows) -> list[NDArray[Any]]:
            return [np.stack([np.asarray(self._picture(image)) for image in rows[stored]])]

        def transformed(rows: Rows) -> list[NDArray[Any]]:
            return [self.finish(map(self._picture, rows[stored]), training=False).numpy()]

        if self._transforms.evaluation is None:
            port = Port(name, "uint8", ("rows", f"{name}_height", f"{name}_width", 3))
            return OnnxInput([port], pixels, TracedCrop(self._settings))
        (made,) = transformed(example)
        return OnnxInput([Port(name, made.dtype.name, ("rows", *made.shape[1:]))], transformed, lambda values: values)

    def _picture(self, stored: bytes) -> PIL.Image.Image:
        return PIL.Image.fromarray(decode_image(stored, exif_orientation=self._upright))
