"""A 3 x 3 convolution in a quarter of the multiplications: F(4 x 4, 3 x 3) of Lavin and Gray, arXiv 1509.09308.

torch's CPU kernels multiply every weight out. This is for scoring only, and agrees with them to about five digits.
"""

from __future__ import annotations

import torch
from torch import Tensor, nn
from torch.nn import functional

from sparkdl_sync.arithmetic import ceil_div

# Polynomials are multiplied at these points and at infinity.
_POINTS = (0, 1, -1, 2, -2)
# With fewer channels, the transforms cost more than they save.
_LEAST_CHANNELS = 128


def _evaluation(terms: int) -> Tensor:
    rows = [[point**power for power in range(terms)] for point in _POINTS]
    return torch.tensor([*rows, [0] * (terms - 1) + [1]], dtype=torch.float64)


def _on_both_sides(matrix: Tensor) -> Tensor:
    return torch.kron(matrix.contiguous(), matrix.contiguous())


def suits(layer: nn.Conv2d) -> bool:
    plain = (layer.kernel_size, layer.stride, layer.padding, layer.dilation) == ((3, 3), (1, 1), (1, 1), (1, 1))
    return plain and layer.groups == 1 and min(layer.in_channels, layer.out_channels) >= _LEAST_CHANNELS


class Winograd(nn.Module):
    def __init__(self, layer: nn.Conv2d) -> None:
        super().__init__()
        kernels = layer.weight.detach().permute(2, 3, 1, 0).reshape(9, -1)
        self._weights = (_on_both_sides(_evaluation(3)).float() @ kernels).view(36, layer.in_channels, -1)
        self._inward = _on_both_sides(_evaluation(6).inverse().T).float()
        self._outward = _on_both_sides(_evaluation(4).T).float()
        self._bias = layer.bias

    def forward(self, inputs: Tensor) -> Tensor:
        count, channels, height, width = inputs.shape
        down = ceil_div(height, 4)
        across = ceil_div(width, 4)
        padded = functional.pad(inputs.permute(0, 2, 3, 1), (0, 0, 1, 4 * across + 1 - width, 1, 4 * down + 1 - height))
        tiles = padded.unfold(1, 6, 4).unfold(2, 6, 4).permute(4, 5, 0, 1, 2, 3).reshape(36, -1)
        products = torch.bmm((self._inward @ tiles).view(36, -1, channels), self._weights)
        if self._bias is not None:
            products[7] += self._bias  # At the point (1, 1), which counts once in every output.
        blocks = (self._outward @ products.view(36, -1)).view(4, 4, count, down, across, -1)
        outputs = blocks.permute(2, 3, 0, 4, 1, 5).reshape(count, 4 * down, 4 * across, -1)
        return outputs[:, :height, :width].contiguous().permute(0, 3, 1, 2)
