"""A stored model gives back modules, and can make us neither run nor keep anything else."""

import functools
import io
import os
import sys
import types

import pytest
import timm
import torch
import torchvision
from torch import nn
from torchvision import transforms

from sparkdl_sync.errors import UsageError
from sparkdl_sync.formats import library_objects, stored_objects
from sparkdl_sync.formats.stored_objects import _Reference


def stored(value):
    buffer = io.BytesIO()
    torch.save({"model": value}, buffer)
    return buffer.getvalue()


class Call:
    """Is pickled as a call, and then as the setting of a state."""

    def __init__(self, function, *arguments, state=None):
        self.reduced = function, arguments, state

    def __reduce__(self):
        return self.reduced


def named(module, name, monkeypatch):
    """Give a pickle that calls a class by a name that one of torch's modules has for it."""
    alias = type(name, (), {"__module__": module})
    with monkeypatch.context() as patch:
        patch.setattr(sys.modules[module], name, alias, raising=False)
        return stored(alias)


@pytest.fixture
def fetching(monkeypatch, tmp_path):
    """A module class of an installed library, whose constructor touches a file."""

    class Fetching(nn.Module):
        def __init__(self, path):
            super().__init__()
            open(path, "w").close()

    library = types.ModuleType("hub")
    library.__file__ = "/lib/site-packages/hub.py"
    library.Fetching = Fetching
    Fetching.__module__, Fetching.__qualname__ = "hub", "Fetching"
    monkeypatch.setitem(sys.modules, "hub", library)
    return Fetching


@pytest.mark.parametrize("found", [functools.partial, types.FunctionType, torch.fx.GraphModule, torch.load])
@pytest.mark.parametrize("module", ["torch.nn.functional", "torchvision.models.resnet"])
def test_what_a_torch_module_only_imports_is_not_admitted(module, found, monkeypatch):
    monkeypatch.setattr(sys.modules[module], "Imported", found, raising=False)
    for data in (named(module, "Imported", monkeypatch), stored(_Reference(module, "Imported"))):
        with pytest.raises(UsageError, match="so it is not loaded"):
            stored_objects.loads(data)


@pytest.mark.parametrize(
    "value",
    [
        torch.jit.RecursiveScriptModule,
        torch.fx.GraphModule,
        torchvision.models.feature_extraction.DualGraphModule,
        nn.parallel.DistributedDataParallel,
        Call(os.getpid),
        Call(nn.Linear, 1, 1),
        Call(nn.functional.relu, torch.ones(1)),
        Call(transforms.InterpolationMode, "nearest", state={"_value_": "other"}),
        _Reference("torchvision.models.feature_extraction", "create_feature_extractor"),
        _Reference("sparkdl_sync.cluster.launch.channel", "unpack"),
        _Reference("torch._C", "_jit_get_operation"),
        _Reference("os", "abort"),
    ],
    ids=lambda value: getattr(value, "__name__", type(value).__name__),
)
def test_what_could_run_code_is_not_loaded(value):
    with pytest.raises(UsageError, match="so it is not loaded"):
        stored_objects.loads(stored(value))


def test_a_librarys_module_is_restored_but_its_constructor_is_never_called_or_kept(fetching, tmp_path):
    assert isinstance(stored_objects.loads(stored(fetching(tmp_path / "first")))["model"], fetching)
    hooked = nn.Identity()
    hooked.register_forward_hook(fetching)
    for value in (Call(fetching, str(tmp_path / "sprung")), hooked, transforms.Compose([fetching])):
        with pytest.raises(UsageError, match=r"call.* hub\.Fetching"):
            stored_objects.loads(stored(value))
    assert not (tmp_path / "sprung").exists()


def test_a_dotted_name_and_a_damaged_file_are_refused_in_words():
    for data in (stored(_Reference("torch.nn.functional", "torch.load")), stored(nn.ReLU())[:200], b"text"):
        with pytest.raises(UsageError, match="The stored model"):
            stored_objects.loads(data)


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.TransformerEncoderLayer(8, 2, 8, activation="gelu"),
        lambda: nn.Sequential(nn.utils.spectral_norm(nn.Linear(8, 8)), torch.ao.quantization.QuantStub()),
        lambda: torchvision.models.resnet.ResNet(torchvision.models.resnet.BasicBlock, [1, 0, 0, 0]),
        lambda: timm.create_model("test_resnet"),
        lambda: transforms.Compose([transforms.Resize(4), transforms.ToTensor()]),
    ],
)
def test_ordinary_models_and_transforms_come_back(make):
    made = make()
    assert repr(stored_objects.loads(stored_objects.dumps({"model": made}))["model"]) == repr(made)


def test_lightnings_hyperparameters_are_stored():
    from lightning.fabric.utilities.data import AttributeDict

    made = nn.Identity()
    made.hparams = AttributeDict(width=3)
    assert stored_objects.loads(stored_objects.dumps({"model": made}))["model"].hparams.width == 3


@pytest.mark.parametrize(
    "state", [{"_use_kernels": True}, {"trust_remote_code": True}, {"_attn_implementation_internal": "some/kernel"}]
)
def test_a_setting_that_fetches_code_is_not_loaded(state):
    made = nn.Identity()
    vars(made).update(state)
    with pytest.raises(UsageError, match="could fetch code"):
        stored_objects.loads(stored(made))


@pytest.mark.parametrize(
    "value",
    [
        Call(library_objects.method, nn.Identity(), "train"),
        Call(library_objects.with_options, nn.Linear, {}),
        Call(library_objects.hyperparameters, "json", {}),
        Call(library_objects.plain_kernel, "json", "loads"),
    ],
)
def test_a_rebuilder_makes_only_what_it_is_for(value):
    with pytest.raises(UsageError, match="so it is not loaded"):
        stored_objects.loads(stored(value))
