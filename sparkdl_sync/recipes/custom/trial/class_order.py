"""Puts the classes in the order of a model's outputs."""

from __future__ import annotations

import re

from torch import nn

from sparkdl_sync.columns.classes import ClassColumn
from sparkdl_sync.config.schema import RunConfig
from sparkdl_sync.console import some
from sparkdl_sync.errors import UsageError
from sparkdl_sync.formats.outputs import numbered
from sparkdl_sync.tasks.positive import positive_class
from sparkdl_sync.tasks.spec import TaskSpec


def in_models_order(spec: TaskSpec, model: nn.Module, width: int) -> TaskSpec:
    """Give the label the classes of a Hugging Face model's `id2label`, in the data's spelling."""
    label = spec.schema.label
    theirs = _named_outputs(model, width)
    if not theirs or not isinstance(label, ClassColumn) or spec.keeps_former_defaults:
        return spec
    loosely = {name.strip().casefold(): index for index, name in enumerate(theirs)}
    places = [theirs.index(name) if name in theirs else loosely.get(name.strip().casefold()) for name in label.classes]
    if None in places and label.classes == numbered(width):
        return spec  # The label holds the indices themselves.
    found = [place for place in places if place is not None]
    if len(set(found)) < len(places):
        raise UsageError(
            f"The model's outputs are called {some(theirs)}, and the classes of {label.source} are "
            f"{some(label.classes)}. Say which output is which, as in "
            f"model.config.id2label = {dict(enumerate(label.classes[:3]))}."
        )
    spelt = dict(zip(found, label.classes, strict=True))
    return spec.with_classes([spelt.get(index, name) for index, name in enumerate(theirs)])


def with_positive_last(config: RunConfig, spec: TaskSpec) -> TaskSpec:
    """Let a model's only output stand for the positive class, as `pos_weight` and a user's metrics take it to.

    An order that comes from an earlier run stays.
    """
    is_open = isinstance(spec.schema.label, ClassColumn) and not (spec.label_map or spec.keeps_former_defaults)
    if spec.outputs.kind == "binary" and is_open and positive_class(config, spec) == spec.classes[0]:
        return spec.with_classes(spec.classes[::-1])
    return spec


def _named_outputs(model: nn.Module, width: int) -> list[str]:
    """A bare encoder keeps the config of the classifier that it was loaded from, but has no `num_labels` itself."""
    for module in model.modules():
        names = getattr(getattr(module, "config", None), "id2label", None)
        has_head = module is model or hasattr(module, "num_labels")
        if has_head and isinstance(names, dict) and len(names) == width > 1:
            ordered = [str(name) for _, name in sorted(names.items(), key=lambda pair: int(pair[0]))]
            return [] if all(re.fullmatch(r"LABEL_\d+", name) for name in ordered) else ordered
    return []
