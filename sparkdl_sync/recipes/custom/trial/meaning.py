"""Tells what a user's model learns, from the shape of its outputs, the label and the name of the loss.

A label's type cannot say: Spark ML's are all doubles.
"""

from __future__ import annotations

import math
import re
from collections.abc import Sequence

from torch import nn

from sparkdl_sync.columns.classes import TagsColumn
from sparkdl_sync.columns.column import Column
from sparkdl_sync.columns.number_label import NumberLabel
from sparkdl_sync.errors import UsageError
from sparkdl_sync.formats.outputs import OutputKind, Outputs, numbered
from sparkdl_sync.tasks.spec import TaskSpec

# These take probabilities, where the others take logits.
_PROBABILITY_LOSSES = ("BCELoss", "binary_cross_entropy")


def outputs_of(
    spec: TaskSpec, shape: Sequence[int], loss: str | None, ignored: int | None, size: tuple[int, int]
) -> Outputs:
    """Say what a model gives. `shape` is that of one row's outputs, and `size` that of an image."""
    found = spec.outputs.changed(form="probabilities" if loss in _PROBABILITY_LOSSES else "values")
    width = math.prod(shape)
    label = spec.schema.label
    if label and label.is_map:
        _require_map(label, shape, size)
        _require_ignored(label, loss, ignored)
        return _of_positions(found.changed(ignored=label.ignored), shape[0] if len(shape) == 3 else 1)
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
    if kind == "positions":
        return _of_positions(found, shape[0])
    has_classes = kind in ("classes", "binary", "distribution") or (kind == "labels" and len(shape) == 1)
    return found.changed(kind=kind, classes=numbered(max(width, 2)) if has_classes else ())


def _of_positions(found: Outputs, channels: int) -> Outputs:
    return found.changed(kind="positions", classes=(), position_classes=max(2, channels), has_one_channel=channels == 1)


def _require_map(label: Column, shape: Sequence[int], size: tuple[int, int]) -> None:
    if tuple(shape[-2:]) != size or len(shape) > 3:
        raise UsageError(
            f"The model gives {' x '.join(map(str, shape or [1]))} outputs for a row, and {label.source} needs "
            f"classes x {size[0]} x {size[1]}. Put the classes first, or resize with functional.interpolate."
        )


def _require_ignored(label: Column, loss: str | None, ignored: int | None) -> None:
    """Refuse a loss that is known to take the label's ignored value for a class."""
    is_known = ignored is not None or bool(loss and (hasattr(nn, loss) or hasattr(nn.functional, loss)))
    if is_known and label.ignored not in (None, ignored):
        raise UsageError(
            f"The loss does not leave out the value {label.ignored} of {label.source}. "
            f"Give it ignore_index={label.ignored}, or leave loss= out."
        )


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
