"""Makes our own copy of a user's model, in a form that can travel to the workers."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from sparkdl_sync.console import some
from sparkdl_sync.engine.copying import copied
from sparkdl_sync.engine.randomness import kept_randomness, seed_generators
from sparkdl_sync.errors import UsageError
from sparkdl_sync.schedule import draws
from sparkdl_sync.torch_private import blank_parametrized, has_gradient_hooks


def made(model: nn.Module | Callable[..., nn.Module], seed: int, sizes: Mapping[str, int] | None = None) -> nn.Module:
    """Give a module, or call a factory, whose first weights then follow from the seed."""
    with kept_randomness():
        seed_generators(draws.stream_seed(seed, "weights"))
        given = model if isinstance(model, nn.Module) else _called(model, sizes or {})
    if not isinstance(given, nn.Module):
        raise UsageError(f"The model's factory returned a {type(given).__name__}, not a torch.nn.Module.")
    return given


def own_copy(given: nn.Module, *, refuses_hooks: bool = False) -> nn.Module:
    """Copy a user's module, and refuse one that cannot be trained or stored."""
    if refuses_hooks and (hooked := [name for name, each in given.named_parameters() if has_gradient_hooks(each)]):
        raise UsageError(
            f"The parameter {some(hooked)} has a hook on its gradient, which no copy of the model keeps. Do that in "
            "forward instead: torch.where(is_trained, weight, weight.detach()) freezes a part of a weight."
        )
    module = copied(given)
    if not any(parameter.requires_grad for parameter in module.parameters()):
        raise UsageError("The model has no parameter to train. Unfreeze at least one.")
    if odd := [name for name, p in module.named_parameters() if p.requires_grad and p.dtype != torch.float32]:
        raise UsageError(
            f"The parameter {odd[0]} is not float32. Call .float(), and set precision for mixed precision."
        )
    for name, value in module.state_dict(keep_vars=True).items():
        if not isinstance(value, Tensor):
            raise UsageError(
                f"The model's state dict holds a {type(value).__name__} as {name}, and only tensors are stored. "
                "Keep that state in a buffer."
            )
    for layer in module.modules():
        if parametrize.is_parametrized(layer):
            _allow_pickling(layer)
        _turn_off_hub_kernels(layer)
    module.zero_grad()
    return module.cpu()


def takes_sizes(model: object) -> bool:
    """Tell whether a factory needs `sizes`, and so can be called only once the data has been read."""
    if isinstance(model, nn.Module) or not callable(model):
        return False
    parameter = inspect.signature(model).parameters.get("sizes")
    return parameter is not None and parameter.default is parameter.empty


def _called(factory: Callable[..., nn.Module], sizes: Mapping[str, int]) -> nn.Module:
    if not takes_sizes(factory):
        return factory()
    try:
        return factory(sizes=dict(sizes))
    except KeyError as error:
        raise UsageError(
            f"The model's factory asks for sizes[{error}], and there are sizes for: {some(list(sizes)) or 'nothing'}. "
            "They go by the keys of a dict of features, for categories, text, whole numbers and sparse vectors."
        ) from None


def _turn_off_hub_kernels(layer: Any) -> None:
    """On a GPU, transformers would fetch kernels from its hub at each change of mode: code that no trial has run."""
    # The class is asked, because a wrapper such as PEFT's passes on reading an attribute but not setting it.
    if hasattr(type(layer), "use_kernels") and layer.use_kernels:
        layer.use_kernels = False


def _allow_pickling(layer: Any) -> None:
    """torch makes a class for each parametrized layer, which refuses pickling. Ours is made again when it arrives."""
    refusing = type(layer)
    plain = parametrize.type_before_parametrizations(layer)

    def reduce(self: Any, _: int) -> tuple[Any, ...]:
        return blank_parametrized, (plain, list(self.parametrizations)), vars(self)

    layer.__class__ = type(refusing.__name__, refusing.__bases__, {**vars(refusing), "__reduce_ex__": reduce})
