"""compile=true, with AOTAutograd's back end, which makes the same graphs as the default one and needs no compiler."""

import functools

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from sparkdl_sync.engine.device import Processor
from sparkdl_sync.errors import UsageError
from tests.steps import Steps

CPU = Processor(torch.device("cpu"), torch.float32, 1)


@pytest.fixture
def compiler(monkeypatch):
    backend = CompileCounterWithBackend("aot_eager")
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=backend))
    yield backend
    torch.compiler.set_stance("default")
    torch.compiler.reset()


def test_a_compiled_model_learns_the_same_sends_during_its_backward_pass_and_compiles_only_once(compiler):
    compiled, eager = Steps(CPU, {"compile": True}), Steps(CPU)
    compiled.take(1)
    assert compiler.frame_count == 2  # The model has two blocks.

    def note_backward(block, inputs, outputs):
        outputs.register_hook(lambda _: compiled.log.append("first block"))

    compiled.log.clear()
    with compiled.state.model.blocks[0].register_forward_hook(note_backward):
        compiled.take(1)
    assert compiled.log[:2] == ["first block", "bucket.0"]
    assert "first block" in compiled.log[2:]

    compiled.take(1)  # It ends on a short micro-batch.
    compiled.state.model.eval()(torch.ones(4, 3, 8, 8))
    assert compiler.frame_count == 2
    eager.take(3)
    torch.testing.assert_close(compiled.state.save().tensors, eager.state.save().tensors)


def test_a_node_without_a_compiler_is_named(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CXX", raising=False)
    with pytest.raises(UsageError, match=r"compile=true needs the compiler g\+\+, which \S+ lacks"):
        Steps(CPU, {"compile": True})
