"""The built-in architectures and timm's. Our residual networks are initialised as in Goyal et al."""

from __future__ import annotations

import contextlib
import math

import torch
from torch import nn

from sparkdl_sync.recipes.images.small_convnet import SmallConvNet
from sparkdl_sync.recipes.images.small_resnet import SmallResNet


def channels_last(model: nn.Module) -> nn.Module:
    """Put the channels of a model's filters last in memory."""
    model.to(memory_format=torch.channels_last)
    return model


def head_of(model: nn.Module) -> str:
    """Name the last layer of a built-in or a timm model."""
    if not hasattr(model, "get_classifier"):
        return "fc"
    classifier = model.get_classifier()  # type: ignore[operator]
    return next((name for name, module in model.named_modules() if module is classifier), "head")


def build(architecture: str, library: str, classes: int, size: int | tuple[int, int]) -> nn.Module:
    """Make a model with new weights."""
    model: nn.Module
    if library == "timm":
        import timm

        # A stored name must never lead timm to a hub or a folder.
        model = timm.create_model(architecture.rpartition(":")[2], pretrained=False, num_classes=classes)
        return model
    if architecture == "small-convnet":
        return SmallConvNet(classes, size)
    if architecture == "small-resnet":
        model = SmallResNet(classes, size)
    else:
        import torchvision  # Slow to import, and the small model does without it.

        model = torchvision.models.get_model(architecture, weights=None, num_classes=classes)
    _initialise(model)
    return model


def _initialise(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, nn.Conv2d):
            nn.init.kaiming_normal_(module.weight, mode="fan_out", nonlinearity="relu")
        elif isinstance(module, nn.Linear):
            nn.init.normal_(module.weight, std=0.01)
            nn.init.zeros_(module.bias)
        # A zero scale in a residual block's last batch norm makes the block start as its shortcut.
        last = getattr(module, "bn3", None) or getattr(module, "bn2", None)
        if last is not None:
            nn.init.zeros_(last.weight)


@torch.no_grad()
def with_batch_norms_folded(model: nn.Module, size: tuple[int, int]) -> nn.Module:
    """Fold each batch norm into the convolution before it, which is quicker and changes only the rounding.

    A model that cannot be traced rightly stays as it is.
    """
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
