"""`balance`, with which every class counts the same while the probabilities stay those of the data.

The weighted loss is taken of the logits less the log of each class's share, so the model itself learns logits with the
shares in them. A prediction divides them out again, as Spark's `thresholds` do. Only functions import torch.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from sparkdl_sync.columns.number_label import NumberLabel
from sparkdl_sync.dataset.manifest import Manifest
from sparkdl_sync.storage import Location
from sparkdl_sync.tasks.spec import TaskSpec

if TYPE_CHECKING:
    from torch import nn

# A split is in random order, so its first rows are a sample.
_MOST_ROWS_COUNTED = 1_000_000


def balanced(spec: TaskSpec, dataset: Location, manifest: Manifest) -> TaskSpec:
    """Give the outputs their thresholds, if each row has one class and some are rarer than others."""
    label = spec.schema.label
    if isinstance(label, NumberLabel) and spec.outputs.predict_index:
        spec = replace(spec, class_rows=_class_rows(label, len(spec.classes), dataset, manifest))
    if len(set(spec.class_rows)) < 2:
        return spec
    return replace(spec, outputs=spec.outputs.changed(thresholds=_shares(spec.class_rows)))


def start_at_shares(model: nn.Module, spec: TaskSpec, known_classes: Collection[str]) -> None:
    """Add the log of each class's share to the last bias, which a short run would take too long to learn.

    `known_classes` have theirs from the weights that the run starts from.
    """
    import torch

    if not spec.outputs.predict_index:
        return
    shifts = torch.tensor(_shares(spec.class_rows)).log()
    shifts = (shifts - shifts.mean()) * torch.tensor([name not in known_classes for name in spec.classes])
    if known_classes:  # A new class starts as their mean, and must not take all their rows.
        shifts = shifts.clamp(max=0)
    shifts = shifts if spec.outputs.take_softmax else shifts.diff()
    biases = [
        parameter
        for name, parameter in model.named_parameters()
        if name.endswith("bias") and parameter.requires_grad and parameter.shape[-1:] == shifts.shape
    ]
    if biases:
        biases[-1].detach().add_(shifts.to(biases[-1]))


def _shares(class_rows: Sequence[int]) -> tuple[float, ...]:
    """A class that no row has gets the highest, or the least probability would make it the prediction."""
    rows = [each or max(class_rows) for each in class_rows]
    return tuple(each / sum(rows) for each in rows)


def _class_rows(label: NumberLabel, classes: int, dataset: Location, manifest: Manifest) -> list[int]:
    """A dataset does not count numbers by class, since only the model says that they are classes."""
    from sparkdl_sync.dataset.reader import SplitReader

    first = range(min(manifest.splits["train"].rows, _MOST_ROWS_COUNTED))
    numbers = label.matrix(SplitReader(dataset, manifest, "train", [label.stored]).rows_at(first)[label.stored])
    return [int(np.count_nonzero(numbers == index)) for index in range(classes)]
