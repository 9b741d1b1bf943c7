"""status.json, which has gained keys within version 1."""

from __future__ import annotations

from sparkdl_sync.errors import DivergedError, SparkdlError
from sparkdl_sync.formats.migrations.versions import Content, read_versioned
from sparkdl_sync.storage import Location

VERSION = 1


def read(file: Location) -> Content:
    """Read a run's status."""
    return read_versioned(file, VERSION, {1: _with_later_keys})


def _with_later_keys(status: Content) -> Content:
    kind = None
    if error := status.get("error"):
        has_diverged = error.startswith(("The loss became", "The weights are not finite"))
        kind = DivergedError.kind if has_diverged else SparkdlError.kind
    return {"traffic": {}, "warnings": {}, "stopped_early": False, "error_kind": kind} | status
