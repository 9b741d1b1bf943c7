"""Reads the labels and the weights of stored rows."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow.compute as pc
import torch
from torch import Tensor

from sparkdl_sync.dataset.reader import Rows, fixed_rows
from sparkdl_sync.dataset.typed import LABEL, WEIGHT, Typed
from sparkdl_sync.tasks.spec import OutputKind, TaskSpec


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
    """`label_map` turns a dataset of images' labels into indices of the spec's classes, where the two differ."""
    if typed := spec.typed:
        return lambda rows: _typed_targets(rows, typed, spec.output_kind, len(spec.classes))
    if spec.table:
        return lambda rows: _from_bytes(rows[LABEL], spec.output_kind)
    indices = label_map or range(len(spec.classes))
    return lambda rows: torch.tensor([indices[label] for label in rows[LABEL]])


def plain_label_reader(spec: TaskSpec, label_map: Sequence[int] = ()) -> Callable[[Rows], Tensor]:
    """Read labels as a user's step gets them: a class as its index, and numbers in their own type and shape."""
    is_class = spec.label is None or spec.label.kind == "class" or (spec.table is not None and spec.named_labels)
    read = target_reader(replace(spec, output_kind="classes" if is_class else "unexplained"), label_map)
    return lambda rows: labels_of(read(rows))


def _from_bytes(stored: Any, kind: OutputKind) -> Tensor:
    """Read the labels of a table of numbers, which are stored as the bytes of float64 arrays."""
    values = torch.from_numpy(fixed_rows(stored, np.float64))
    return values[:, 0].long() if kind in ("classes", "binary") else values.float()


def _typed_targets(rows: Rows, typed: Typed, kind: OutputKind, classes: int) -> Targets:
    labels = _typed_labels(rows[LABEL], typed, kind, classes)
    if not typed.weight:
        return labels
    return Weighted(labels, torch.tensor(rows[WEIGHT].to_numpy() / typed.mean_weight, dtype=torch.float32))


def _typed_labels(stored: Any, typed: Typed, kind: OutputKind, classes: int) -> Tensor:
    label = typed.label
    assert label is not None
    if label.kind == "tags":
        flags = np.zeros((len(stored), classes), np.float32)
        flags[np.repeat(np.arange(len(stored)), pc.list_value_length(stored)), stored.flatten().to_numpy()] = 1
        return torch.from_numpy(flags)
    values = torch.tensor((stored.flatten() if label.shape else stored).to_numpy())
    if kind in ("classes", "binary"):
        return values.long()
    if kind == "unexplained":
        return values.view(len(stored), *label.shape).to(torch.int64 if label.is_integer else torch.float32)
    # A label that will be scaled keeps all its digits until then.
    return values.view(len(stored), -1) if label.means else values.view(len(stored), -1).float()
