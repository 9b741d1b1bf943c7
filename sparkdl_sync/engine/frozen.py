"""Keeps the frozen parameters of a mostly frozen model out of its checkpoints. They are stored once."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from sparkdl_sync.engine.deferred import held

_WORDS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class ChangingWeights:
    """The part of a model's state dict that training may change.

    A user's code may still write to a frozen parameter, as to a teacher that follows its student. From then on
    that parameter counts as changing.
    """

    def __init__(self, model: nn.Module, *, may_set_apart: bool) -> None:
        self._model = model
        self._checksums: dict[str, int] = {}  # of the parameters that are set apart
        self._may_set_apart = may_set_apart
        self.set_frozen_apart()

    def set_frozen_apart(self) -> None:
        """Take note of the frozen parameters as they are now, if they are most of the model."""
        frozen = {parameter for parameter in self._model.parameters() if not parameter.requires_grad}
        is_most = 2 * sum(each.nbytes for each in frozen) > sum(each.nbytes for each in self._model.parameters())
        named = self._model.state_dict(keep_vars=True) if is_most and self._may_set_apart else {}
        self._checksums = {name: _checksum(tensor) for name, tensor in named.items() if tensor in frozen}

    def frozen(self) -> dict[str, Tensor]:
        """Give this worker's parameters that are set apart. One that has several names is given once."""
        named = self._model.state_dict(keep_vars=True)
        first_names = {named[name]: name for name in reversed(self._checksums)}
        return {name: own for tensor, name in first_names.items() if (own := held(tensor)) is not None}

    def held_names(self) -> list[str]:
        """Name the tensors of the model's state dict that this worker keeps."""
        return [name for name, tensor in self._model.state_dict().items() if held(tensor) is not None]

    def state_dict(self) -> dict[str, Tensor]:
        """Give all but the parameters that are set apart and still unchanged."""
        named = self._model.state_dict()
        self._checksums = {name: known for name, known in self._checksums.items() if _checksum(named[name]) == known}
        return {name: tensor for name, tensor in named.items() if name not in self._checksums}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """Load what `state_dict` gave. The model must already have the other parameters, which stay apart."""
        others = {name: tensor for name, tensor in self._model.state_dict().items() if name not in state}
        self._model.load_state_dict(others | dict(state))
        self._checksums = {name: _checksum(tensor) for name, tensor in others.items()}


def _checksum(tensor: Tensor) -> int:
    """Add up a tensor's bits as whole numbers, on its own device. Another worker's tensor has 0."""
    if (own := held(tensor)) is None:
        return 0
    word = _WORDS[min(tensor.element_size(), 8)]
    return int(own.detach().reshape(-1).view(word).sum(dtype=word))
