"""Decodes and crops JPEGs on the training device, for hosts with too few cores to feed their GPUs."""

from __future__ import annotations

import functools
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from sparkdl_sync.images.augment import Box, Size


class Crop(NamedTuple):
    """An image, and the part of it that is to be cut out."""

    image: Tensor  # a JPEG's bytes, or the pixels of an image that needed our own decoder, H x W x 3
    box: Box
    flip: bool


class Crops(list[Crop]):
    """A micro-batch of images that are yet to be decoded and cut."""

    def cut(self, size: Size, mode: str, device: torch.device) -> Tensor:
        """Give the crops as N x height x width x 3, from 0 to 255."""
        if device.type != "cuda":
            return self._cut(size, mode, device)
        # nvJPEG writes its outputs without waiting for the stream that they were allocated on, where a queued kernel
        # may still need that memory. So they come from a stream that has been drained, and that does nothing else.
        decoding = _decoding_stream()
        decoding.synchronize()
        with torch.cuda.stream(decoding):
            images = self._cut(size, mode, device)
        computing = torch.cuda.current_stream()
        computing.wait_stream(decoding)
        images.record_stream(computing)
        return images

    def _cut(self, size: Size, mode: str, device: torch.device) -> Tensor:
        from torchvision.io import ImageReadMode, decode_jpeg

        encoded = [crop.image for crop in self if crop.image.ndim == 1]
        decoded = iter(decode_jpeg(encoded, ImageReadMode.RGB, device) if encoded else ())
        results = []
        for image, (top, left, height, width), flip in self:
            planes = next(decoded) if image.ndim == 1 else image.to(device, non_blocking=True).permute(2, 0, 1)
            region = planes[None, :, top : top + height, left : left + width].float()
            resized = functional.interpolate(region, size, mode=mode, antialias=True)[0]
            results.append((resized.flip(2) if flip else resized).permute(1, 2, 0))
        return torch.stack(results).clamp_(0, 255)


@functools.cache
def _decoding_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()
