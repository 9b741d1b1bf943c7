"""Lets a user's large model travel without its parameters. Spark would hold them in the driver's small heap."""

from __future__ import annotations

import torch
from torch import nn

from sparkdl_sync.engine import tensor_files
from sparkdl_sync.engine.copying import copied
from sparkdl_sync.storage import Location

LARGE_BYTES = 64 * 2**20


def is_large(model: nn.Module) -> bool:
    """Tell whether a model's parameters should not travel through Spark."""
    return sum(parameter.nbytes for parameter in _plain_parameters(model).values()) > LARGE_BYTES


def hollowed(model: nn.Module) -> nn.Module:
    """Copy a large model with zeros for parameters, which take no room."""
    if not is_large(model):
        return model
    plain = [each for each in _plain_parameters(model).values() if each.numel() > 1]
    zeros = {each: nn.Parameter(each.new_zeros(()).expand(each.shape), each.requires_grad) for each in plain}
    return copied(model, zeros)


def with_room(model: nn.Module) -> nn.Module:
    """Copy a model. A hollowed one gets parameters that take memory only once they are loaded."""
    hollow = [each for each in model.parameters() if _is_hollow(each)]
    return copied(model, {each: nn.Parameter(each.new_empty(each.shape), each.requires_grad) for each in hollow})


def _is_hollow(parameter: nn.Parameter) -> bool:
    return type(parameter) is nn.Parameter and parameter.numel() > 1 and not any(parameter.stride())


def save_parameters(model: nn.Module, file: Location) -> None:
    """Write what `hollowed` leaves out."""
    tensor_files.write(file, _plain_parameters(model))


@torch.no_grad()
def load_parameters(model: nn.Module, file: Location) -> None:
    """Fill in a copy of a hollowed model."""
    for name, values in tensor_files.read(file).items():
        model.get_parameter(name).copy_(values)


def _plain_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    """A parameter of another class or memory layout would not come back as it was."""
    named = model.named_parameters()
    return {name: each for name, each in named if type(each) is nn.Parameter and each.is_contiguous()}
