"""Every private name of torch that the package uses. When a new release of torch breaks something, look here first."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch._C._distributed_c10d import Store as Store
from torch.nn.utils import parametrize
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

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
# These are for inference, and leave autocast to the operations that they call.
_AUTOCAST_WITHIN = (
    torch.ops.aten._transformer_encoder_layer_fwd.default,
    torch.ops.aten._native_multi_head_attention.default,
)


def norms(tensors: list[Tensor], dtype: torch.dtype | None = None) -> Tensor:
    """Give the Euclidean norm of each tensor, in one vector."""
    return torch.stack(torch._foreach_norm(tensors, dtype=dtype))


class Dispatching(Tensor):
    """A tensor whose operations, beneath autograd and autocast, go to its `dispatch`."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def without_memory(cls, like: Tensor, device: torch.device) -> Self:
        made: Any = Tensor._make_wrapper_subclass(cls, like.shape, like.stride(), dtype=like.dtype, device=device)
        return made  # type: ignore[no-any-return]

    @classmethod
    def dispatch(cls, operation: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        raise NotImplementedError

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        with torch.overrides.enable_reentrant_dispatch() if func in _AUTOCAST_WITHIN else contextlib.nullcontext():
            return cls.dispatch(func, args, kwargs or {})


def undrawn_matrices() -> contextlib.AbstractContextManager[Any]:
    """Within the block, matrices are not filled at random. They stay as they were allocated, in untouched pages."""
    return _UndrawnMatrices()  # type: ignore[no-untyped-call]


class _UndrawnMatrices(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_draw = func in (torch.ops.aten.normal_.default, torch.ops.aten.uniform_.default)
        return args[0] if is_draw and args[0].ndim > 1 else func(*args, **kwargs or {})


def written_by(operation: Any, arguments: Sequence[Any], options: Mapping[str, Any]) -> list[Tensor]:
    """List the tensors that a dispatched operation changes in place."""
    if not operation._schema.is_mutable:
        return []
    declared = operation._schema.arguments
    given = dict(zip((each.name for each in declared), arguments, strict=False)) | dict(options)
    return tensors_in([given.get(each.name) for each in declared if each.alias_info and each.alias_info.is_write])


def function_of(node: Any) -> type:
    """Give the autograd function that made a node of a graph."""
    return node._forward_cls  # type: ignore[no-any-return]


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
