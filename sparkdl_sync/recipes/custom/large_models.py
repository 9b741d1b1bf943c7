"""Lets a user's large model travel without its parameters. Spark would hold them in the driver's small heap."""

from __future__ import annotations

import copy

import safetensors.torch
import torch
from torch import nn

from sparkdl_sync.storage import Location

LARGE_BYTES = 64 * 2**20


def is_large(model: nn.Module) -> bool:
    """Tell whether a model's parameters should not travel through Spark."""
    return sum(parameter.nbytes for parameter in _plain_parameters(model).values()) > LARGE_BYTES


def hollowed(model: nn.Module) -> nn.Module:
    """Copy a large model with zeros for parameters, which take no room until the model is copied again."""
    if not is_large(model):
        return model
    zeros = {}
    for parameter in _plain_parameters(model).values():
        zeros[id(parameter)] = nn.Parameter(parameter.new_zeros(()).expand(parameter.shape), parameter.requires_grad)
    return copy.deepcopy(model, zeros)


def save_parameters(model: nn.Module, file: Location) -> None:
    """Write what `hollowed` leaves out."""
    file.write(safetensors.torch.save({name: each.detach().clone() for name, each in _plain_parameters(model).items()}))


@torch.no_grad()
def load_parameters(model: nn.Module, file: Location) -> None:
    """Fill in a copy of a hollowed model."""
    for name, values in safetensors.torch.load(file.read()).items():
        model.get_parameter(name).copy_(values)


def _plain_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    """A parameter of another class or memory layout would not come back as it was."""
    named = model.named_parameters()
    return {name: each for name, each in named if type(each) is nn.Parameter and each.is_contiguous()}
