"""Applies torch.compile to a model, one block at a time.

The gradients of a compiled graph all appear at the end of its backward pass. Were the model one graph, no bucket
could travel before the whole pass was done.
"""

from __future__ import annotations

import os
import shutil
import socket
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn

from sparkdl_sync import torch_private
from sparkdl_sync.errors import UsageError

_CONTAINERS = (nn.Sequential, nn.ModuleList)
# Blocks of one class share this limit, and each shape of theirs counts against it.
_MOST_VARIANTS = 128


def compile_by_block(model: nn.Module, micro_batch: int) -> None:
    """Compile the model's blocks. Only full training micro-batches run compiled, so all is compiled in one step."""

    def choose_stance(module: nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        is_usual = module.training and len(torch_private.tensors_in((arguments, keywords))[0]) == micro_batch
        torch.compiler.set_stance("default" if is_usual else "force_eager")

    _require_tools(cuda=next(model.parameters()).is_cuda)
    torch_private.set_recompile_limit(_MOST_VARIANTS)
    model.register_forward_pre_hook(choose_stance, with_kwargs=True)
    for block in list(_blocks(model)) or [model]:
        # With dynamic shapes, the kernels would depend on which shapes this worker happened to see before.
        block.forward = torch.compile(block.forward, dynamic=False)


def _require_tools(*, cuda: bool) -> None:
    """On a GPU, triton builds a small C module. On a CPU, the kernels themselves are C++."""
    variable, usual = ("CC", ["gcc", "clang"]) if cuda else ("CXX", ["g++"])
    compilers = [os.environ[variable]] if variable in os.environ else usual
    missing = []
    if not any(map(shutil.which, compilers)):
        missing.append(f"the compiler {compilers[0]}")
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        missing.append("Python's headers (the package python3-dev, where the environment is built or packed)")
    if missing:
        raise UsageError(
            f"compile=true needs {' and '.join(missing)}, which {socket.gethostname()} lacks. "
            "Install what is missing, or leave compile out."
        )


def _blocks(module: nn.Module) -> Iterator[nn.Module]:
    """Yield the outermost modules that stand in a sequence and have layers of their own, such as residual blocks."""
    for child in module.children():
        has_layers = next(child.children(), None) is not None
        if isinstance(module, _CONTAINERS) and has_layers and not isinstance(child, _CONTAINERS):
            yield child
        else:
            yield from _blocks(child)
