import pytest
import timm
import torch
from torch import nn

from sparkdl_sync.recipes.images.models import with_batch_norms_folded


class Branching(nn.Sequential):
    """torch.fx cannot trace this."""

    def forward(self, x):
        return super().forward(x) * self[0].weight.sum() if x.sum() != 0 else x


@pytest.mark.parametrize("name", ["test_resnet", "test_efficientnet", "test_vit", "branching"])
def test_a_model_with_folded_batch_norms_gives_the_plain_ones_outputs(name):
    torch.manual_seed(0)
    model = Branching(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4)) if name == "branching" else timm.create_model(name)
    images = torch.randn(3, 3, 160, 160)
    with torch.no_grad():
        model(images)  # So that the running statistics are not trivial.
        expected, quick = model.eval()(images), with_batch_norms_folded(model, (160, 160))
        torch.testing.assert_close(quick(images), expected, rtol=1e-3, atol=1e-4)
    if name == "test_resnet":
        assert not any(isinstance(module, nn.BatchNorm2d) for module in quick.modules())
