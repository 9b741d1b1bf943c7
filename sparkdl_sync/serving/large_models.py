"""Lets large weights reach executors through storage. Spark would hold them in the driver's small heap."""

from __future__ import annotations

import copy
from dataclasses import dataclass, field
from typing import Any

import safetensors.torch
import torch
from torch import nn

from sparkdl_sync.errors import UsageError
from sparkdl_sync.formats import encoding_files, model_files
from sparkdl_sync.formats.model_card import Exported, ModelCard
from sparkdl_sync.storage import Location

LARGE_BYTES = 64 * 2**20
# Up to this size, a DataFrame of predictions does not depend on the run's folder.
LARGE_EXPORT_BYTES = 256 * 2**20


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


@dataclass(frozen=True)
class InStorage:
    """Stands for an exported model, whose weights an executor reads for itself."""

    folder: Location
    key: str
    card: ModelCard
    objects: dict[str, Any] = field(repr=False)

    def read(self) -> Exported:
        """Read the model, which must still be the one that the driver saw."""
        files = encoding_files.read_checked(self.folder, self.card.files)
        exported = Exported(self.card, (self.folder / model_files.WEIGHTS).read(), self.objects, files)
        if exported.key != self.key:
            raise UsageError(f"The model in {self.folder} has changed since it was loaded. Load the run again.")
        return exported


def for_executors(exported: Exported, folder: Location | None) -> Exported | InStorage:
    """Give what to send in place of a model. `folder` holds the model, and is None unless executors can read it."""
    if folder is None or len(exported.weights) + sum(map(len, exported.files.values())) <= LARGE_EXPORT_BYTES:
        return exported
    return InStorage(folder, exported.key, exported.card, exported.objects)


def whole(sent: Exported | InStorage) -> Exported:
    """Give the model for what `for_executors` sent."""
    return sent.read() if isinstance(sent, InStorage) else sent
