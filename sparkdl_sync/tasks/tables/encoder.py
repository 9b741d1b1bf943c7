"""Turns rows of numbers into one float32 tensor."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sparkdl_sync.dataset.manifest import Table
from sparkdl_sync.dataset.reader import Rows, fixed_rows
from sparkdl_sync.engine.device import full_precision
from sparkdl_sync.engine.task import Load
from sparkdl_sync.schedule.order import MicroBatch
from sparkdl_sync.tasks.encoding import ExportableEncoder, Transforms, UnusableRowError


@dataclass(frozen=True)
class _OnHost:
    """Keeps numbers on the CPU until a user's transform has run, because that may hold tensors there."""

    values: Tensor


class NumberEncoder(ExportableEncoder):
    """A user's transform takes a whole batch."""

    columns = ("features",)
    rows_at_once = 1024
    is_light = True

    def __init__(self, table: Table, transforms: Transforms, device: torch.device, *, takes_integers: bool) -> None:
        self._takes_integers = takes_integers
        self._table = table
        self._transforms = transforms
        self._device = device
        self.sample_bytes = 4 * table.width

    def describe(self) -> dict[str, Any]:
        return {"transform": self._transforms.evaluation is not None}

    def loader(self, samples: int, *, training: bool) -> Load:
        def load(planned: MicroBatch, rows: Rows) -> Tensor | _OnHost:
            return self._loaded(torch.from_numpy(fixed_rows(rows["features"], np.float32)), training=training)

        return load

    def finish(self, inputs: Any, *, training: bool) -> Tensor:
        if transform := self._transforms.of(training=training):
            with full_precision("cpu"):
                inputs = transform(inputs.values)
        return torch.as_tensor(inputs).to(self._device, torch.int64 if self._takes_integers else None)

    def load_row(self, value: Any) -> Tensor:
        if value is None:
            raise UnusableRowError("a feature is null")
        numbers = np.array(value, np.float32)
        if numbers.shape != (self._table.width,):
            raise UnusableRowError(f"it has {numbers.size} features, and the model takes {self._table.width}")
        if not np.isfinite(numbers).all():
            raise UnusableRowError("a feature is null or not finite")
        if self._takes_integers and (numbers % 1).any():
            raise UnusableRowError("a feature is not a whole number")
        return torch.from_numpy(numbers)

    def join_rows(self, loaded: Sequence[Tensor]) -> Tensor | _OnHost:
        return self._loaded(torch.stack(list(loaded)), training=False)

    def made_up_rows(self) -> list[Tensor]:
        return [torch.zeros(self._table.width), torch.ones(self._table.width)]

    def _loaded(self, values: Tensor, *, training: bool) -> Tensor | _OnHost:
        return _OnHost(values) if self._transforms.of(training=training) else values
