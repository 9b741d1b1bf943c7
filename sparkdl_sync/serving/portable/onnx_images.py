"""The input of an ONNX graph for images: it crops, resizes and normalises decoded pixels."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from sparkdl_sync.images.decode import decode_image
from sparkdl_sync.serving.portable.onnx_inputs import Input, Port

# torch resizes bytes with weights that are whole numbers of 16 bits, with at most this many after the point.
_MOST_FRACTION_BITS = 22


class Pixels(Input):
    """Takes upright RGB images of any one size.

    ONNX's own Resize rounds otherwise than the kernel that training used, which moves probabilities in their third
    digit. So each axis is multiplied by a matrix of that kernel's weights.
    """

    def __init__(self, name: str, preprocessing: Mapping[str, Any]) -> None:
        super().__init__()
        self.ports = [Port(name, "uint8", ("rows", f"{name}_height", f"{name}_width", 3))]
        self._size = preprocessing["size"]
        self._is_cubic = preprocessing["interpolation"] == "bicubic"
        self.fraction = nn.Buffer(torch.tensor(preprocessing["centre_crop_fraction"], dtype=torch.float64))
        self.units = nn.Buffer(2.0 ** torch.arange(_MOST_FRACTION_BITS + 1, dtype=torch.float64))
        self.mean = nn.Buffer(torch.tensor(preprocessing["mean"]).view(3, 1, 1))
        self.std = nn.Buffer(torch.tensor(preprocessing["std"]).view(3, 1, 1))

    def feed(self, cells: Sequence[Any]) -> list[NDArray[Any]]:
        return [np.stack(list(map(decode_image, cells)))]

    def forward(self, images: Tensor) -> Tensor:
        rows, columns = (torch.arange(length).double() for length in images.shape[1:3])
        side = ((torch.minimum(rows[-1], columns[-1]) + 1) * self.fraction).round().clamp(min=1)
        planes = images.permute(0, 3, 1, 2).double()
        narrowed = self._resized(planes, columns, side)
        square = self._resized(narrowed.transpose(2, 3), rows, side).transpose(2, 3)
        return ((square.float() / 255 - self.mean) / self.std).contiguous()

    def _resized(self, planes: Tensor, places: Tensor, side: Tensor) -> Tensor:
        """Resize the central `side` pixels of the last axis, whose indices are `places`."""
        within = (places - ((places[-1] + 1 - side) / 2).floor()).unsqueeze(1)
        scale = side / self._size
        centres = (torch.arange(self._size).double() + 0.5) * scale
        weights = self._filter(((within + 0.5 - centres) / scale.clamp(min=1)).abs())
        weights = weights * ((within >= 0) & (within < side))
        weights = weights / weights.sum(0)
        fits = (0.5 + weights.max() * self.units).floor() < 2**15
        unit = (self.units * fits).max()
        whole = weights.sign() * (weights.abs() * unit + 0.5).floor()
        return (planes @ whole / unit + 0.5).floor().clamp(0, 255)

    def _filter(self, distance: Tensor) -> Tensor:
        if not self._is_cubic:
            return (1 - distance).clamp(min=0)
        near = (1.5 * distance - 2.5) * distance * distance + 1
        far = ((-0.5 * distance + 2.5) * distance - 4) * distance + 2
        return near * (distance < 1) + far * ((distance >= 1) & (distance < 2))


class Transformed(Input):
    """Takes what a user's transform has made of an image. That works on PIL images, and so cannot be traced."""

    def __init__(self, name: str, transform: Callable[[bytes], Tensor], example: bytes) -> None:
        super().__init__()
        self._transform = transform
        made = transform(example).numpy()
        self.ports = [Port(name, made.dtype.name, ("rows", *made.shape))]

    def feed(self, cells: Sequence[Any]) -> list[NDArray[Any]]:
        return [torch.stack(list(map(self._transform, cells))).numpy()]

    def forward(self, values: Tensor) -> Tensor:
        return values
