"""Identifies a user's model, and what trains it."""

from __future__ import annotations

from typing import Any

from torch import nn

from sparkdl_sync.recipes.custom.describing import describe
from sparkdl_sync.runs.definition import Definition
from sparkdl_sync.tasks.spec import OwnParts

KEPT_IN_EVAL = "the parts in evaluation mode"


def definition_of(parts: OwnParts) -> Definition:
    """Describe all that a user gave to `fit`."""
    others = {name: getattr(parts, name) for name in ("loss", "optimizer", "transform", "val_transform", "step")}
    others[KEPT_IN_EVAL] = list(parts.kept_in_eval)
    others["metrics"] = sorted(parts.metrics)
    others |= {f"the metric {name}": metric for name, metric in parts.metrics.items()}
    return describe(parts.model, others)


def scoring_code(model: nn.Module, transform: Any) -> dict[str, str]:
    """Digest each of the user's functions that a prediction depends on."""
    return describe(model, {"transform": transform}).code
