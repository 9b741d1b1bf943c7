import pytest
import timm
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from sparkdl_sync.tasks.images.inference import streamlined
from sparkdl_sync.tasks.images.winograd import Winograd


class Branching(nn.Sequential):
    """torch.fx cannot trace this, and a packed convolution cannot stand in for one whose weights are read."""

    def forward(self, x):
        return super().forward(x) * self[0].weight.sum() if x.sum() != 0 else x


@pytest.mark.parametrize("name", ["test_resnet", "test_efficientnet", "test_vit", "branching"])
def test_a_streamlined_model_gives_the_plain_ones_outputs(name):
    torch.manual_seed(0)
    model = Branching(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4)) if name == "branching" else timm.create_model(name)
    images = torch.randn(3, 3, 160, 160)
    with torch.no_grad():
        model(images)  # So that the running statistics are not trivial.
        expected, quick = model.eval()(images), streamlined(model, images[:1])
        torch.testing.assert_close(quick(images), expected, rtol=1e-3, atol=1e-4)
    if name == "test_resnet":
        assert not any(isinstance(module, (nn.BatchNorm2d, nn.Conv2d)) for module in quick.modules())


@settings(max_examples=40)
@given(st.integers(1, 3), st.integers(1, 11), st.integers(1, 11), st.booleans())
def test_winograds_method_equals_torchs_convolution_at_any_size(count, height, width, bias):
    torch.manual_seed(0)
    layer, images = nn.Conv2d(5, 7, 3, padding=1, bias=bias), torch.randn(count, 5, height, width)
    with torch.no_grad():
        torch.testing.assert_close(Winograd(layer)(images), layer(images), rtol=0, atol=5e-5)
