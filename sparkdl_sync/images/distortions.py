"""RandAugment (Cubuk et al., arXiv 1909.13719) and random erasing (Zhong et al., arXiv 1708.04896).

The operations are torchvision's. Its own transforms draw from torch's global generator, which threads share, so
the choices come in here as numbers drawn for each sample.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sparkdl_sync.config.schema import Image
from sparkdl_sync.schedule import draws
from sparkdl_sync.schedule.order import MicroBatch

_OPERATIONS = 2
# So many of the operations come first, which move pixels and change no value.
_GEOMETRIC = 6
_GREATEST_MAGNITUDE = 30
_ERASING_DRAWS = 5
_ERASED_AREA = (0.02, 0.33)
_ERASED_ASPECT = 3.3


def distorted(
    images: NDArray[Any], batch: MicroBatch, settings: Image, seed: int, *, only_moves: bool = False
) -> NDArray[Any]:
    """Apply the distortions that the settings ask for, in place. A map of an image takes `only_moves`."""
    if settings.randaugment:
        numbers = draws.uniform(draws.stream_seed(seed, "randaugment", batch.epoch), batch.samples, 2 * _OPERATIONS)
        for image, own in zip(images, numbers, strict=True):
            _rand_augment(image, own.reshape(-1, 2), settings.randaugment / _GREATEST_MAGNITUDE, only_moves)
    if settings.erase and not only_moves:
        numbers = draws.uniform(draws.stream_seed(seed, "erase", batch.epoch), batch.samples, _ERASING_DRAWS)
        for image, (chance, *box) in zip(images, numbers.tolist(), strict=True):
            if chance < settings.erase:
                image[erased_box(settings.shape, box)] = np.round(np.multiply(settings.mean, 255))
    return images


def erased_box(size: tuple[int, int], numbers: Sequence[float]) -> tuple[slice, slice]:
    """Give the rows and the columns of a rectangle within an image, from four draws."""
    of_area, of_aspect, down, across = numbers
    least, most = _ERASED_AREA
    area = math.prod(size) * (least + (most - least) * of_area)
    aspect = _ERASED_ASPECT ** (2 * of_aspect - 1)
    height = min(size[0], max(1, round(math.sqrt(area * aspect))))
    width = min(size[1], max(1, round(math.sqrt(area * (1 / aspect)))))
    top = int(down * (size[0] - height + 1))
    left = int(across * (size[1] - width + 1))
    return slice(top, top + height), slice(left, left + width)


def _rand_augment(image: NDArray[Any], choices: NDArray[np.float64], strength: float, only_moves: bool) -> None:
    """Each choice is a draw for the operation, and one for its direction."""
    planes = torch.from_numpy(image).permute(2, 0, 1).contiguous()
    operations = _operations()
    for which, direction in choices:
        number = int(which * len(operations))
        if number < _GEOMETRIC or not only_moves:
            planes = operations[number](planes, strength if direction < 0.5 else -strength)
    image[:] = planes.permute(1, 2, 0).numpy()


@functools.cache
def _operations() -> list[Callable[[Tensor, float], Tensor]]:
    """List the paper's 14, with torchvision's ranges. Each takes a strength from -1 to 1."""
    from torchvision.transforms.v2 import functional as f  # Slow to import.

    def moved(x: Tensor, shift: Sequence[float] = (0, 0), shear: Sequence[float] = (0, 0)) -> Tensor:
        pixels = [int(150 / 331 * side * part) for side, part in zip((x.shape[2], x.shape[1]), shift, strict=True)]
        degrees = [math.degrees(math.atan(0.3 * part)) for part in shear]
        return torch.as_tensor(f.affine(x, 0, pixels, 1, degrees, center=[0, 0]))

    return [
        lambda x, _: x,
        lambda x, strength: moved(x, shear=(strength, 0)),
        lambda x, strength: moved(x, shear=(0, strength)),
        lambda x, strength: moved(x, shift=(strength, 0)),
        lambda x, strength: moved(x, shift=(0, strength)),
        lambda x, strength: f.rotate(x, 30 * strength),
        lambda x, strength: f.adjust_brightness(x, 1 + 0.9 * strength),
        lambda x, strength: f.adjust_saturation(x, 1 + 0.9 * strength),
        lambda x, strength: f.adjust_contrast(x, 1 + 0.9 * strength),
        lambda x, strength: f.adjust_sharpness(x, 1 + 0.9 * strength),
        lambda x, strength: f.posterize(x, 8 - round(4 * abs(strength))),
        lambda x, strength: f.solarize(x, 255 * (1 - abs(strength))),
        lambda x, _: f.autocontrast(x),
        lambda x, _: f.equalize(x),
    ]
