"""identity.json, which tells what a user's code computes, and the starting weights.

Version 1 has no results. Its digests of bytecode are not read, but its numbers and its weights are still compared.
"""

from __future__ import annotations

import inspect
from typing import TYPE_CHECKING

from sparkdl_sync.errors import UsageError
from sparkdl_sync.formats.computation import digest
from sparkdl_sync.formats.migrations.versions import Content, read_versioned
from sparkdl_sync.storage import Location

if TYPE_CHECKING:
    from sparkdl_sync.tasks.spec import OwnParts

VERSION = 2


def read(file: Location) -> Content:
    return read_versioned(file, VERSION, {1: _without_texts})


def _without_texts(content: Content) -> Content:
    """Version 1 stored strings as they were, cannot tell them from numbers, and may not mention a step."""
    values = content.get("values", {})
    if not isinstance(values, dict):
        return content  # It is damaged, which its reader reports.
    digests = {name: digest(text) for name, text in values.items() if isinstance(text, str) and text != "None"}
    return content | {"values": {"step": "None"} | values | digests}


def require_same_kinds(file: Location, parts: OwnParts) -> None:
    """Refuse a part of another kind than version 1 noted, such as a loss where there was none."""
    values = read(file).get("values") if file.exists() else None
    for name in ("loss", "step", "optimizer", "transform", "val_transform"):
        stored = values.get(name) if isinstance(values, dict) else None
        part = getattr(parts, name)
        if inspect.isroutine(part) or isinstance(part, type):
            kinds = [part.__name__, "a function", "LightningStep"]
        else:
            kinds = ["None" if part is None else type(part).__name__]
        if stored not in (None, *kinds, *map(digest, kinds)):
            raise UsageError(
                f"{file.parent} holds a run with another {name}. "
                "Repeat the first command to resume it, or give a new run folder."
            )
