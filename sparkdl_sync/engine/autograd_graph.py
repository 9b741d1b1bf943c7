"""Reads from a loss's graph which parameters will get their whole gradient at once."""

from __future__ import annotations

from torch import Tensor
from torch.autograd.function import BackwardCFunction, Function

from sparkdl_sync.torch_private import function_of

# A compiled block is a function in Python too, but one that only runs its kernels.
_COMPILED = "CompiledFunctionBackward"


class WithoutPasses(Function):
    """An autograd function that is known to run no backward pass that reaches a parameter."""


def reached_once(loss: Tensor) -> set[Tensor]:
    """Give the leaves to which the backward pass of a loss will add a gradient just once.

    One pass adds up all the uses of a leaf before it writes. But an autograd function in Python may run passes of
    its own, as a reentrant checkpoint does, and the graph does not show which leaves those reach. Then none is sure.
    """
    leaves: set[Tensor] = set()
    waiting = [loss.grad_fn] if loss.grad_fn else []
    seen = set(waiting)
    while waiting:
        node = waiting.pop()
        if isinstance(node, BackwardCFunction):
            if node.name() != _COMPILED and not issubclass(function_of(node), WithoutPasses):
                return set()
        elif hasattr(node, "variable"):
            leaves.add(node.variable)
        for earlier, _ in node.next_functions:
            if earlier is not None and earlier not in seen:
                seen.add(earlier)
                waiting.append(earlier)
    return leaves
