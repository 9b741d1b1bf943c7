"""status.json, which has gained keys within version 1."""

from __future__ import annotations

from sparkdl_sync.errors import DivergedError, SparkdlError, UsageError
from sparkdl_sync.formats.migrations.versions import Content, read_versioned
from sparkdl_sync.formats.model_files import CARD, has_model
from sparkdl_sync.storage import Location

VERSION = 1


def read(file: Location) -> Content:
    """Read a run's status."""
    status = read_versioned(file, VERSION, {1: _with_later_keys})
    if "model_step" in status:
        return status
    # Its metrics were the latest, even where the model was an earlier one.
    latest = {"model_step": None, "latest_metrics": status.get("metrics", {}), "positive": None}
    return status | latest | of_model(file.parent / "model")


def of_model(folder: Location) -> Content:
    """Give the keys of a status that describe an exported model. Every version of the card has these fields."""
    if not has_model(folder):
        return {}
    try:
        card = (folder / CARD).read_json()
        return {"metrics": card["metrics"], "model_step": card["step"]}
    except (UsageError, KeyError):
        return {}  # A damaged model is not served, and its reader says so.


def _with_later_keys(status: Content) -> Content:
    kind = None
    if error := status.get("error"):
        has_diverged = error.startswith(("The loss became", "The weights are not finite"))
        kind = DivergedError.kind if has_diverged else SparkdlError.kind
    return {"traffic": {}, "warnings": {}, "stopped_early": False, "error_kind": kind} | status
