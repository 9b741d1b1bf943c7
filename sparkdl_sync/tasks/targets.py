"""Reads the labels and the weights of stored rows."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from sparkdl_sync.columns import arrays
from sparkdl_sync.columns.classes import TagsColumn
from sparkdl_sync.columns.encoder import Rows
from sparkdl_sync.columns.number_label import NumberLabel
from sparkdl_sync.columns.schema import LABEL, WEIGHT
from sparkdl_sync.formats.model_card import OutputKind
from sparkdl_sync.tasks.spec import TaskSpec


class Weighted(NamedTuple):
    """The targets of rows that have weights. The mean weight in the training split is about 1."""

    labels: Tensor
    weights: Tensor


Targets = Tensor | Weighted
ReadTargets = Callable[[Rows], Targets]


def labels_of(targets: Targets) -> Tensor:
    """Give the labels, whether or not they have weights."""
    return targets.labels if isinstance(targets, Weighted) else targets


def target_reader(spec: TaskSpec, label_map: Sequence[int] = ()) -> ReadTargets:
    """`label_map` turns a dataset's classes into indices of the spec's, where the two differ."""
    weight = spec.schema.weight

    def read(rows: Rows) -> Targets:
        labels = _labels(rows[LABEL], spec, spec.output_kind, label_map)
        if weight is None:
            return labels
        return Weighted(labels, torch.tensor(rows[WEIGHT].to_numpy() / weight.mean, dtype=torch.float32))

    return read


def plain_label_reader(spec: TaskSpec, label_map: Sequence[int] = ()) -> Callable[[Rows], Tensor]:
    """Read labels as a user's step gets them: a class as its index, and numbers in their own type and shape."""
    return lambda rows: _labels(rows[LABEL], spec, "unexplained", label_map)


def _labels(stored: Any, spec: TaskSpec, kind: OutputKind, label_map: Sequence[int]) -> Tensor:
    label = spec.schema.label
    if isinstance(label, TagsColumn):
        flags = np.zeros((len(stored), len(label.classes)), np.float32)
        flags[arrays.owners_of(arrays.lengths_of(stored)), stored.flatten().to_numpy()] = 1
        return torch.from_numpy(flags)
    if not isinstance(label, NumberLabel):
        return torch.from_numpy(np.take(label_map, stored) if label_map else np.array(stored))
    values = torch.tensor(label.matrix(stored))
    if kind in ("classes", "binary"):
        return values[:, 0].long()
    if kind == "unexplained":
        shaped = values.view(len(stored), *(length or 1 for length in label.shape))
        return shaped.to(torch.float32 if label.own_type == "float32" else torch.int64)
    # A label that will be scaled keeps all its digits until then.
    return values if label.means else values.float()
