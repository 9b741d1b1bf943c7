"""Crops, resizing and flips. All randomness comes in as numbers drawn for each sample."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional

from sparkdl_sync.images.decode import Picture, Pixels

_CROP_TRIES = 10
CROP_DRAWS = 2 * _CROP_TRIES + 2
_MIN_AREA = 0.08
_MAX_ASPECT = 4 / 3


class Box(NamedTuple):
    """A rectangle within an image, in pixels."""

    top: int
    left: int
    height: int
    width: int


def random_box(height: int, width: int, draws: list[float]) -> Box:
    """Choose a crop of 8 to 100% of the area, with sides between 3:4 and 4:3. It takes CROP_DRAWS draws."""
    for attempt in range(_CROP_TRIES):
        area = height * width * (_MIN_AREA + (1 - _MIN_AREA) * draws[2 * attempt])
        aspect = _MAX_ASPECT ** (2 * draws[2 * attempt + 1] - 1)
        h = round(math.sqrt(area / aspect))
        w = round(math.sqrt(area * aspect))
        if 0 < h <= height and 0 < w <= width:
            return Box(int(draws[-2] * (height - h + 1)), int(draws[-1] * (width - w + 1)), h, w)
    h = min(height, round(width * _MAX_ASPECT))
    w = min(width, round(height * _MAX_ASPECT))
    return Box((height - h) // 2, (width - w) // 2, h, w)


def centre_box(height: int, width: int, fraction: float) -> Box:
    """Give the central square, whose side is a fraction of the shorter side."""
    side = max(1, round(min(height, width) * fraction))
    return Box((height - side) // 2, (width - side) // 2, side, side)


def cut(picture: Picture, box: Box, size: int, *, flip: bool = False, mode: str = "bilinear") -> Pixels:
    """Give a box of a picture, resized to size x size with an antialiased filter."""
    # Keeping twice the target size leaves the filter, not the JPEG decoder, to decide the result.
    shrink = min(box.height, box.width) / (2 * size)
    if shrink >= 2:
        pixels = picture.pixels(shrink)
        down = pixels.shape[0] / picture.height
    else:
        pixels = picture.top(box.top + box.height)
        down = 1
    across = pixels.shape[1] / picture.width
    rows = slice(round(box.top * down), round((box.top + box.height) * down))
    columns = slice(round(box.left * across), round((box.left + box.width) * across))
    region = pixels[rows, columns]
    if region.shape[:2] != (size, size):
        # torch's vectorised uint8 kernel wants a dense, channels-last image.
        planes = torch.from_numpy(np.ascontiguousarray(region)).unsqueeze(0).permute(0, 3, 1, 2)
        resized = functional.interpolate(planes, (size, size), mode=mode, antialias=True)
        region = resized.permute(0, 2, 3, 1)[0].numpy()
    # torch reverses three-byte pixels many times quicker than numpy does.
    return torch.from_numpy(np.ascontiguousarray(region)).flip(1).numpy() if flip else region


def shift_and_flip(images: Pixels, draws: NDArray[np.float64], shift: int, *, flip: bool) -> Pixels:
    """Move each square image by up to `shift` pixels over black, and mirror half, in one gather.

    `draws` has three columns: down, across and mirror.
    """
    count, size = images.shape[:2]
    side = size + 2 * shift
    padded = np.zeros((count, side, side, 3), np.uint8)
    padded[:, shift : shift + size, shift : shift + size] = images
    offsets = (draws[:, :2] * (2 * shift + 1)).astype(np.intp)
    line = np.arange(size)
    rows = np.arange(count)[:, None] * side + offsets[:, :1] + line
    columns = offsets[:, 1:] + np.where(flip & (draws[:, 2:] < 0.5), line[::-1], line)
    shifted: Pixels = padded.reshape(-1, 3).take(rows[:, :, None] * side + columns[:, None, :], axis=0)
    return shifted
