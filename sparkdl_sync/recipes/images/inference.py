"""Makes a trained convolutional network quicker to apply. Its outputs change only by rounding."""

from __future__ import annotations

import contextlib
import math

import torch
from torch import nn

from sparkdl_sync.recipes.images.models import channels_last


@torch.no_grad()
def with_batch_norms_folded(model: nn.Module, size: tuple[int, int]) -> nn.Module:
    """Fold each batch norm into the convolution before it. A model that cannot be traced rightly stays as it is."""
    from torch.fx.experimental.optimization import fuse

    model = channels_last(model)
    values = torch.linspace(-2, 2, math.prod(size) * 3, device=next(model.parameters()).device)
    example = values.view(1, *size, 3).permute(0, 3, 1, 2)
    expected = model(example)
    with contextlib.suppress(Exception):  # Tracing fails in many ways.
        folded = channels_last(fuse(model))
        if (folded(example) - expected).norm() <= 1e-3 * expected.norm():
            return folded
    return model
