"""Crops, resizes and normalises decoded pixels in operations that can be traced for ONNX."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from sparkdl_sync.config.schema import Image

# torch resizes bytes with weights that are whole numbers of 16 bits, with at most this many after the point.
_MOST_FRACTION_BITS = 22


class TracedCrop(nn.Module):
    """Takes upright RGB images of any one size.

    ONNX's own Resize rounds otherwise than the kernel that training used, which moves probabilities in their third
    digit. So each axis is multiplied by a matrix of that kernel's weights.
    """

    def __init__(self, settings: Image) -> None:
        super().__init__()
        self._size = settings.shape
        self._crops = settings.centre_crop
        self._is_cubic = settings.interpolation == "bicubic"
        self.fraction = nn.Buffer(torch.tensor(settings.centre_fraction, dtype=torch.float64))
        self.units = nn.Buffer(2.0 ** torch.arange(_MOST_FRACTION_BITS + 1, dtype=torch.float64))
        self.mean = nn.Buffer(torch.tensor(settings.mean).view(3, 1, 1))
        self.std = nn.Buffer(torch.tensor(settings.std).view(3, 1, 1))

    def forward(self, images: Tensor) -> Tensor:
        rows, columns = (torch.arange(length).double() for length in images.shape[1:3])
        height, width = self._box(rows[-1] + 1, columns[-1] + 1)
        planes = images.permute(0, 3, 1, 2).double()
        narrowed = self._resized(planes, columns, width, self._size[1])
        resized = self._resized(narrowed.transpose(2, 3), rows, height, self._size[0]).transpose(2, 3)
        return ((resized.float() / 255 - self.mean) / self.std).contiguous()

    def _box(self, height: Tensor, width: Tensor) -> list[Tensor]:
        """Give the sides of the central box, as `View.plain_box` does."""
        if not self._crops:
            return [height, width]
        down, across = self._size
        largest = (torch.minimum(height, width * down / across), torch.minimum(width, height * across / down))
        return [(side * self.fraction).round().clamp(min=1) for side in largest]

    def _resized(self, planes: Tensor, places: Tensor, side: Tensor, size: int) -> Tensor:
        """Resize the central `side` pixels of the last axis, whose indices are `places`."""
        within = (places - ((places[-1] + 1 - side) / 2).floor()).unsqueeze(1)
        scale = side / size
        centres = (torch.arange(size).double() + 0.5) * scale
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
