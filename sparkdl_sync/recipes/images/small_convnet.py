"""A shallow network that learns quickly with Muon, for images of 28 to 64 pixels.

This file needs only torch, and is copied beside the weights that it loads:

    model = SmallConvNet(classes=10, size=28)  # model.json has both
    model.load_state_dict(safetensors.torch.load_file("model.safetensors"))
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from torch import Tensor, nn
from torch.nn.functional import gelu, max_pool2d, relu

# A large batch has few steps, in which the running statistics must keep up with the weights.
_MOMENTUM = 0.4


class SmallConvNet(nn.Module):
    def __init__(self, classes: int, size: int | Sequence[int]) -> None:
        super().__init__()
        sides = (size, size) if isinstance(size, int) else size
        self.conv1 = nn.Conv2d(3, 16, 3, 1, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(16, momentum=_MOMENTUM)
        self.conv2 = nn.Conv2d(16, 32, 3, 1, 1, bias=False)
        self.bn2 = nn.BatchNorm2d(32, momentum=_MOMENTUM)
        # Without padding, this layer does half the work at 28 pixels. Only tiny images need it.
        pooled = [side // 4 for side in sides]
        padding = 0 if min(pooled) > 3 else 1
        self.conv3 = nn.Conv2d(32, 48, 3, 1, padding, bias=False)
        self.bn3 = nn.BatchNorm2d(48, momentum=_MOMENTUM)
        # This layer holds most of the weights, and takes little of the time.
        self.hidden = nn.Linear(48 * math.prod(side + 2 * padding - 2 for side in pooled), 128, bias=False)
        # Batch norm would fail here when an epoch ends on a single image.
        self.norm = nn.LayerNorm(128)
        self.fc = nn.Linear(128, classes)
        nn.init.normal_(self.fc.weight, std=0.01)
        nn.init.zeros_(self.fc.bias)

    def forward(self, x: Tensor) -> Tensor:
        x = relu(self.bn1(max_pool2d(self.conv1(x), 2)))
        x = relu(self.bn2(max_pool2d(self.conv2(x), 2)))
        x = relu(self.bn3(self.conv3(x)))
        features = gelu(self.norm(self.hidden(x.flatten(1))))
        logits: Tensor = self.fc(features)
        return logits
