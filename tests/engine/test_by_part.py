import copy

import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from sparkdl_sync.engine.batch import Part
from sparkdl_sync.engine.by_part import layers_by_part
from tests import inline
from tests.support import train_locally


@settings(max_examples=20)
@given(st.lists(st.integers(1, 5), min_size=2, max_size=4))
def test_one_pass_gives_the_gradient_and_the_mean_statistics_of_a_pass_for_each_part(sizes):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(2, 3, 1, bias=False), nn.BatchNorm2d(3, momentum=0.3), nn.Tanh())
    images = torch.randn(sum(sizes), 2, 3, 3)
    twins = [copy.deepcopy(model) for _ in sizes]
    for twin, part in zip(twins, images.split(sizes), strict=True):
        twin(part).sum().backward()
    with layers_by_part(model, [Part(size, 0) for size in sizes]):
        model(images).sum().backward()
    torch.testing.assert_close(model[0].weight.grad, sum(twin[0].weight.grad for twin in twins), atol=1e-4, rtol=1e-4)
    for name in ("running_mean", "running_var"):
        mean = sum(getattr(twin[1], name) * size for twin, size in zip(twins, sizes, strict=True)) / sum(sizes)
        torch.testing.assert_close(getattr(model[1], name), mean)


def test_small_images_in_merged_passes_train_as_an_exact_run_does_up_to_rounding(dataset, tmp_path):
    usual = {"batch_size": 40, "micro_batch": 8, "max_steps": 6, "lr.base": 0.003, "gangs": inline.in_this_process}
    merged, separate = (train_locally(dataset, tmp_path / str(on), 1, exact=on, **usual) for on in (False, True))
    torch.testing.assert_close(merged.model.state_dict(), separate.model.state_dict(), atol=1e-4, rtol=1e-3)
