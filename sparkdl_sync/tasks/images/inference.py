"""Makes a trained convolutional network quicker to apply. Its outputs change only by rounding."""

from __future__ import annotations

import contextlib
import copy

import torch
from torch import Tensor, nn

from sparkdl_sync.tasks.images import models, winograd


def streamlined(model: nn.Module, example: Tensor) -> nn.Module:
    """Each step rests on a part of torch that may change, or may not suit the model, and so is tried on `example`."""
    model = models.channels_last(model)
    with torch.no_grad():
        expected = model(example)
        for change in (_fold_batch_norms, *([_pack_weights] if example.device.type == "cpu" else [])):
            with contextlib.suppress(Exception):
                changed = change(model)
                if (changed(example) - expected).norm() <= 1e-3 * expected.norm():
                    model = changed
    return model


def _fold_batch_norms(model: nn.Module) -> nn.Module:
    from torch.fx.experimental.optimization import fuse

    return models.channels_last(fuse(model))


def _pack_weights(model: nn.Module) -> nn.Module:
    model = copy.deepcopy(model)
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if type(child) is nn.Conv2d and child.padding_mode == "zeros":
                setattr(parent, name, winograd.Winograd(child) if winograd.suits(child) else _PackedConvolution(child))
    return model


class _PackedConvolution(nn.Module):
    """oneDNN would otherwise put the weights in its own order again for every batch."""

    def __init__(self, layer: nn.Conv2d) -> None:
        super().__init__()
        self._shape = layer.padding, layer.stride, layer.dilation, layer.groups
        self._plain = layer.weight
        self._bias = layer.bias
        self._packed: Tensor | None = None

    def forward(self, inputs: Tensor) -> Tensor:
        if self._packed is None:
            self._packed = torch.ops.mkldnn._reorder_convolution_weight(self._plain, *self._shape, inputs.shape)
        inputs = inputs.contiguous(memory_format=torch.channels_last)
        outputs: Tensor = torch.ops.mkldnn._convolution_pointwise(
            inputs, self._packed, self._bias, *self._shape, "none", [], ""
        )
        return outputs
