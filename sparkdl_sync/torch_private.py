"""Every private name of torch that the package uses. When a new release of torch breaks something, look here first."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch._C._distributed_c10d import Store as Store
from torch.nn.utils import parametrize
from torch.utils import _pytree as pytree

# Each of these works on a list of tensors, and is one kernel on a GPU.
foreach_add = torch._foreach_add
foreach_add_ = torch._foreach_add_
foreach_addcmul_ = torch._foreach_addcmul_
foreach_div = torch._foreach_div
foreach_div_ = torch._foreach_div_
foreach_lerp_ = torch._foreach_lerp_
foreach_mul_ = torch._foreach_mul_
foreach_sqrt_ = torch._foreach_sqrt_
foreach_sub_ = torch._foreach_sub_


def norms(tensors: list[Tensor]) -> Tensor:
    """Give the Euclidean norm of each tensor, in one vector."""
    return torch.stack(torch._foreach_norm(tensors))


def map_tensors(function: Callable[[Tensor], Tensor], nest: Any) -> Any:
    """Apply a function to each tensor in a nest, and keep the tuples, lists and dicts around them."""
    if isinstance(nest, Tensor):
        return function(nest)
    return pytree.tree_map_only(Tensor, function, nest)


def tensors_in(nest: Any) -> list[Tensor]:
    """List the tensors in a nest, in a fixed order."""
    if isinstance(nest, Tensor):
        return [nest]
    return [leaf for leaf in pytree.tree_leaves(nest) if isinstance(leaf, Tensor)]


def members_of(module: nn.Module) -> dict[str, Any]:
    """Give a module's own children, parameters and buffers, with those that are shared or None."""
    return {**module._modules, **module._parameters, **module._buffers}


def hooks_of(module: nn.Module) -> list[Callable[..., Any]]:
    """Give the hooks of a module's forward and backward passes."""
    kinds = (module._forward_pre_hooks, module._forward_hooks, module._backward_pre_hooks, module._backward_hooks)
    return [hook for hooks in kinds for hook in hooks.values()]


def has_gradient_hooks(parameter: Tensor) -> bool:
    return bool(parameter._backward_hooks or parameter._post_accumulate_grad_hooks)


def blank_parametrized(plain: type[nn.Module], tensor_names: Sequence[str]) -> nn.Module:
    """Make a parametrized layer with no state. The public way would initialise its tensors."""
    layer = plain.__new__(plain)
    parametrize._inject_new_class(layer)
    for name in tensor_names:
        parametrize._inject_property(layer, name)
    return layer


def set_recompile_limit(limit: int) -> None:
    """Say how many variants of one function torch.compile may keep."""
    from torch import _dynamo  # Slow to import.

    _dynamo.config.cache_size_limit = limit


def stop_allocating_to(pool: tuple[int, int]) -> None:
    """Tell the allocator that the capture of a CUDA graph is over. Releases after 2.11 know that already."""
    # The first name is that of torch 2.8 and later.
    for name in ("_cuda_endAllocateToPool", "_cuda_endAllocateCurrentStreamToPool"):
        with contextlib.suppress(AttributeError, RuntimeError):
            getattr(torch._C, name)(0, pool)


def compiled_architectures() -> list[str]:
    """List the GPUs that torch has kernels for. The public function gives none when CUDA cannot start."""
    return (torch._C._cuda_getArchFlags() or "").split()


def before_each_process_group(check: Callable[[], object]) -> None:
    """Have `check` called before torch makes a process group, under whatever name a program imported its maker."""
    c10d: Any = torch.distributed.distributed_c10d
    make_group = c10d._new_process_group_helper

    def checked(*args: Any, **kwargs: Any) -> Any:
        check()
        return make_group(*args, **kwargs)

    c10d._new_process_group_helper = checked
