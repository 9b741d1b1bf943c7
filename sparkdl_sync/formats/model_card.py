"""model.json: what an exported model is, and how to feed it. Written last, it marks a whole export."""

from __future__ import annotations

import functools
import hashlib
import json
from dataclasses import dataclass, field
from typing import Any

from sparkdl_sync.errors import UsageError
from sparkdl_sync.formats.migrations.versions import read_versioned
from sparkdl_sync.storage import Location

FORMAT_VERSION = 1
# Only a model that an earlier release would misread has this version.
TYPED_VERSION = 2
CARD = "model.json"
WEIGHTS = "model.safetensors"
OBJECTS = "module.pt"
# Our ONNX files are recognised by this.
ONNX_PRODUCER = "sparkdl-sync"
# How the `error` of a scored row begins if the fault arose in a user's model or transform.
MODEL_RAISED = "The model or its transform raised "


@dataclass(frozen=True)
class Exported:
    """A model as a plain value, which can travel to executors and outlive its run."""

    card: dict[str, Any]
    weights: bytes = field(repr=False)
    # For a user's own: its "model", untrained, and its "transform".
    objects: dict[str, Any] = field(default_factory=dict, repr=False)
    # Its vocabularies and tokenizers, by their names in the folder `encoding`.
    files: dict[str, bytes] = field(default_factory=dict, repr=False)

    @functools.cached_property
    def key(self) -> str:
        return hashlib.sha256(json.dumps(self.card).encode() + self.weights).hexdigest()


def write_card(folder: Location, content: dict[str, Any]) -> None:
    """Write a model's card, after its other files."""
    (folder / CARD).write_json({"format_version": FORMAT_VERSION, **content})


def has_model(folder: Location) -> bool:
    """Tell whether a folder holds a whole export."""
    return (folder / CARD).exists() and (folder / WEIGHTS).exists()


def read_card(folder: Location) -> dict[str, Any]:
    """Read the card of a whole export."""
    if not has_model(folder):
        raise UsageError(f"{folder.parent} has no exported model. Repeat its train command to finish it.")
    return read_versioned(folder / CARD, TYPED_VERSION)
