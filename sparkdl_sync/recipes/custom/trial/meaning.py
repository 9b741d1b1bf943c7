"""Tells what a user's model learns, from the shape of its outputs, the label and the name of the loss.

A label's type cannot say: Spark ML's are all doubles.
"""

from __future__ import annotations

import math
import re
from collections.abc import Sequence

from torch import nn

from sparkdl_sync.columns.classes import TagsColumn
from sparkdl_sync.columns.number_label import NumberLabel
from sparkdl_sync.errors import UsageError
from sparkdl_sync.formats.outputs import OutputKind, Outputs, numbered
from sparkdl_sync.tasks.spec import TaskSpec

# These take probabilities, where the others take logits.
_PROBABILITY_LOSSES = ("BCELoss", "binary_cross_entropy")


def outputs_of(spec: TaskSpec, shape: Sequence[int], loss: str | None, ignored: int | None) -> Outputs:
    """Say what a model gives. `shape` is that of one row's outputs."""
    found = spec.outputs.changed(are_probabilities=loss in _PROBABILITY_LOSSES)
    width = math.prod(shape)
    label = spec.schema.label
    if not isinstance(label, NumberLabel):
        classes = spec.schema.classes
        has_tags = isinstance(label, TagsColumn)
        if len(shape) > 1 or len(classes) != (width if has_tags else max(width, 2)):
            outputs = " x ".join(map(str, shape or [1]))
            raise UsageError(
                f"The model has {outputs} outputs, and the data has {len(classes)} classes. Give it as many."
            )
        return found.changed(kind="labels" if has_tags else _kind_of_class(width), classes=classes)

    # With a list of features and no loss, a label as wide as the outputs has always been a regression.
    goes_by_label = spec.schema.layout != "joined"
    try:
        kind = _kind_of_numbers(label, shape, loss, ignored, goes_by_label=goes_by_label)
    except UsageError:
        # torch's own losses are known not to take such outputs.
        if not (goes_by_label and loss) or hasattr(nn, loss) or hasattr(nn.functional, loss):
            raise
        kind = "unexplained"
    has_classes = kind in ("classes", "binary", "distribution") or (kind == "labels" and len(shape) == 1)
    return found.changed(kind=kind, classes=numbered(max(width, 2)) if has_classes else ())


def _kind_of_class(width: int) -> OutputKind:
    return "classes" if width > 1 else "binary"


def _kind_of_numbers(
    label: NumberLabel, shape: Sequence[int], loss: str | None, ignored: int | None, *, goes_by_label: bool
) -> OutputKind:
    width = math.prod(shape)
    is_binary_loss = bool(re.search("BCE|binary", loss or ""))
    is_softmax_loss = not is_binary_loss and bool(re.search("CrossEntropy|cross_entropy", loss or ""))
    is_default = goes_by_label and loss is None
    if width == label.width > 1:
        is_row = len(shape) == 1
        if is_row and ((is_softmax_loss and label.is_within_0_and_1) or (is_default and label.is_one_hot)):
            return "distribution"
        return "labels" if label.is_flags and (is_binary_loss or is_default) else "regression"
    if width == label.width and not (is_binary_loss and label.is_whole):
        return "regression"

    has_positions = len(shape) > 1 and math.prod(shape[1:]) == label.width
    if not label.is_whole or not (has_positions or (label.width == 1 and len(shape) < 2)):
        raise UsageError(f"The model has {width} outputs, and the label {label.source} needs {label.width}.")
    classes = shape[0] if has_positions else width
    if not all(0 <= end < max(classes, 2) or end == ignored for end in label.range):
        raise UsageError(
            f"The label {label.source} runs from {label.range[0]:g} to {label.range[1]:g}, and the "
            f"model has {classes} outputs. Number the classes from 0, or give it one output for regression."
        )
    return "positions" if has_positions else _kind_of_class(width)
