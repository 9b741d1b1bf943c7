from types import SimpleNamespace

import pytest
import torch

from sparkdl_sync import torch_private

OLDER, NEWER = "_cuda_endAllocateCurrentStreamToPool", "_cuda_endAllocateToPool"


@pytest.mark.parametrize("name", [OLDER, NEWER])
def test_the_allocator_hears_of_a_refused_capture_in_every_release_of_torch(name, monkeypatch):
    calls = []
    extension = SimpleNamespace(**{name: lambda *arguments: calls.append(arguments)})
    monkeypatch.setattr(torch_private, "torch", SimpleNamespace(_C=extension))
    torch_private.stop_allocating_to((0, 7))
    assert calls == [(0, (0, 7))]


def test_this_release_of_torch_has_one_of_those_names():
    assert hasattr(torch._C, OLDER) or hasattr(torch._C, NEWER) or not torch.backends.cuda.is_built()
