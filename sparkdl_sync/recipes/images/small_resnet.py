"""A residual network of two blocks, for images of 28 to 64 pixels.

This file needs only torch, and is copied beside the weights that it loads:

    model = SmallResNet(classes=10, size=28)  # model.json has both
    model.load_state_dict(safetensors.torch.load_file("model.safetensors"))
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from torch import Tensor, nn
from torch.nn.functional import avg_pool2d, max_pool2d, relu


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(outputs)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False)
        self.bn2 = nn.BatchNorm2d(outputs)
        self.shortcut: nn.Module = nn.Identity()
        if stride > 1 or inputs != outputs:
            self.shortcut = nn.Sequential(nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs))

    def forward(self, x: Tensor) -> Tensor:
        residual = self.bn2(self.conv2(relu(self.bn1(self.conv1(x)), inplace=True)))
        return relu(residual + self.shortcut(x), inplace=True)


class SmallResNet(nn.Module):
    def __init__(self, classes: int, size: int | Sequence[int]) -> None:
        super().__init__()
        sides = (size, size) if isinstance(size, int) else size
        self.conv1 = nn.Conv2d(3, 24, 3, 1, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(24)
        self.blocks = nn.Sequential(Block(24, 24, 1), Block(24, 48, 2))
        # A coarse grid of features learns in far fewer epochs than their global average does.
        self.fc = nn.Linear(48 * math.prod(math.ceil(side // 2 / 4) for side in sides), classes)

    def forward(self, x: Tensor) -> Tensor:
        features = self.blocks(relu(self.bn1(max_pool2d(self.conv1(x), 2)), inplace=True))
        logits: Tensor = self.fc(avg_pool2d(features, 2, ceil_mode=True).flatten(1))
        return logits
