"""Files of tensors against the safetensors library, and deferred tensors against plain ones."""

import gc
import subprocess
import sys
import weakref

import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from sparkdl_sync.engine import tensor_files
from sparkdl_sync.engine.deferred import Deferred, Source, real
from sparkdl_sync.storage import locate

KINDS = [torch.float32, torch.float64, torch.bfloat16, torch.float16, torch.int64, torch.int32, torch.uint8, torch.bool]
TENSORS = st.builds(
    lambda shape, kind: (torch.arange(torch.Size(shape).numel()) % 7).view(shape).to(kind),
    st.lists(st.integers(0, 3), max_size=3),
    st.sampled_from(KINDS),
)


@given(st.dictionaries(st.text('ab/.é"\\ ', min_size=1), TENSORS, max_size=5))
def test_a_file_has_the_librarys_bytes_and_is_read_back(tensors):
    content = b"".join(tensor_files.pieces(tensors))
    assert content == safetensors.torch.save(tensors)
    torch.testing.assert_close({name: real(each) for name, each in tensor_files.parsed(content).items()}, tensors)


def test_a_large_file_is_read_in_pieces_and_any_layout_is_written(tmp_path, monkeypatch):
    monkeypatch.setattr(tensor_files, "SMALL_BYTES", 0)
    monkeypatch.setattr(tensor_files, "_PIECE_BYTES", 7)
    given = {"turned": torch.randn(3, 5).T, "same": torch.ones(()).expand(4)}
    file = locate(tmp_path / "file")
    assert tensor_files.write(file, given) == file.sha256()
    torch.testing.assert_close(safetensors.torch.load(file.read()), given)
    torch.testing.assert_close({name: real(each) for name, each in tensor_files.read(file).items()}, given)


def test_a_small_state_is_loaded_without_torchs_slow_imports():
    script = """if True:
        import sys, torch
        from sparkdl_sync.engine import tensor_files
        model = torch.nn.Linear(2, 2)
        model.load_state_dict(tensor_files.parsed(b"".join(tensor_files.pieces(model.state_dict()))))
        print("sympy" in sys.modules)
    """
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False\n"


def test_a_file_that_is_cut_anywhere_is_damaged():
    content = safetensors.torch.save({"a": torch.ones(3), "b": torch.ones(2)})
    for length in range(len(content)):
        with pytest.raises(tensor_files.DamagedError):
            tensor_files.parsed(content[:length])


class Copies(Source):
    name = "copies"

    def __init__(self, values):
        self.values = values
        self.given = []

    def read(self):
        copy = self.values.clone()
        self.given.append(weakref.ref(copy.untyped_storage()))
        return copy


@pytest.mark.parametrize("precision", [torch.float32, torch.bfloat16])
def test_a_forward_pass_keeps_no_deferred_weight_and_the_gradient_is_the_same(precision):
    values, rows = torch.randn(4, 4), torch.randn(2, 4, requires_grad=True)
    source = Copies(values)
    gradients = []
    for weight in (nn.Parameter(values), nn.Parameter(Deferred.of(source, values, values.device))):
        with torch.autocast("cpu", precision, enabled=precision != torch.float32):
            total = (nn.functional.linear(nn.functional.linear(rows, weight), weight) @ weight.chunk(2)[1].T).sum()
        gc.collect()
        assert not any(reference() for reference in source.given)
        gradients.append(torch.autograd.grad(total, [rows, weight]))
    assert len(source.given) == 6
    torch.testing.assert_close(*gradients, rtol=0, atol=0)
