"""Crops, resizing and flips. All randomness comes in as numbers drawn for each sample."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from torch.nn import functional

from sparkdl_sync.images.decode import Picture, Pixels

_CROP_TRIES = 10
CROP_DRAWS = 2 * _CROP_TRIES + 2
_MIN_AREA = 0.08
_MAX_ASPECT = 4 / 3
# A height and a width, in pixels.
Size = tuple[int, int]


class Box(NamedTuple):
    """A rectangle within an image, in pixels."""

    top: int
    left: int
    height: int
    width: int


def random_box(height: int, width: int, draws: list[float], aspect: float = 1) -> Box:
    """Choose 8 to 100% of the area, with 3/4 to 4/3 of `aspect` as its width over its height, from CROP_DRAWS draws."""
    for attempt in range(_CROP_TRIES):
        area = height * width * (_MIN_AREA + (1 - _MIN_AREA) * draws[2 * attempt])
        drawn = aspect * _MAX_ASPECT ** (2 * draws[2 * attempt + 1] - 1)
        h = round(math.sqrt(area / drawn))
        w = round(math.sqrt(area * drawn))
        if 0 < h <= height and 0 < w <= width:
            return Box(int(draws[-2] * (height - h + 1)), int(draws[-1] * (width - w + 1)), h, w)
    h = min(height, round(width * _MAX_ASPECT / aspect))
    w = min(width, round(height * _MAX_ASPECT * aspect))
    return Box((height - h) // 2, (width - w) // 2, h, w)


def centre_box(height: int, width: int, fraction: float, size: Size) -> Box:
    """Give the central box whose sides are a fraction of those of the largest with the aspect of `size`."""
    h = max(1, round(min(height, width * size[0] / size[1]) * fraction))
    w = max(1, round(min(width, height * size[1] / size[0]) * fraction))
    return Box((height - h) // 2, (width - w) // 2, h, w)


def cut(picture: Picture, box: Box, size: Size, *, flip: bool = False, mode: str = "bilinear") -> Pixels:
    """Give a box of a picture, resized with an antialiased filter."""
    # Keeping twice the target size leaves the filter, not the JPEG decoder, to decide the result.
    shrink = min(box.height / size[0], box.width / size[1]) / 2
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
    if region.shape[:2] != size:
        # torch's vectorised uint8 kernel wants a dense, channels-last image.
        planes = torch.from_numpy(np.ascontiguousarray(region)[None].transpose(0, 3, 1, 2))
        resized = functional.interpolate(planes, size, mode=mode, antialias=True)
        region = resized.numpy()[0].transpose(1, 2, 0)
    # torch reverses three-byte pixels many times quicker than numpy does.
    return torch.from_numpy(np.ascontiguousarray(region)).flip(1).numpy() if flip else region


def cut_nearest(values: NDArray[Any], image_size: Size, box: Box, size: Size, *, flip: bool) -> NDArray[Any]:
    """Give the values at the centres of the pixels that `cut` gives. They cover the image, at any resolution."""

    def places(axis: int, start: int, length: int) -> NDArray[np.intp]:
        # Whole numbers keep a centre that lies on an edge from being rounded either way.
        centres = 2 * size[axis] * start + (2 * np.arange(size[axis]) + 1) * length
        return np.asarray(centres * values.shape[axis] // (2 * size[axis] * image_size[axis]))

    columns = places(1, box.left, box.width)
    return values.take(places(0, box.top, box.height), 0).take(columns[::-1] if flip else columns, 1)


def shift_and_flip(images: NDArray[Any], draws: NDArray[np.float64], shift: int, *, flip: bool) -> NDArray[Any]:
    """Move each image by up to `shift` pixels over black, and mirror half.

    `draws` has three columns: down, across and mirror.
    """
    count, height, width, channels = images.shape
    padded = np.zeros((count, height + 2 * shift, width + 2 * shift, channels), images.dtype)
    padded[:, shift : shift + height, shift : shift + width] = images
    down, across = (draws[:, :2] * (2 * shift + 1)).astype(np.intp).T
    windows = sliding_window_view(padded, (height, width, channels), (1, 2, 3))
    moved: NDArray[Any] = windows[np.arange(count), down, across, 0]
    if flip:
        mirrored = draws[:, 2] < 0.5
        moved[mirrored] = torch.from_numpy(moved[mirrored]).flip(2).numpy()
    return moved
