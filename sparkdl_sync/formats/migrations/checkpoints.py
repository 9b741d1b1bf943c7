"""A checkpoint's marker. Version 1 had no score, and did not describe its tensors. Version 2 had no parts."""

from __future__ import annotations

import json
from typing import Any

from sparkdl_sync.formats.migrations.versions import Content, read_versioned
from sparkdl_sync.storage import Location

VERSION = 3


def read(file: Location) -> Content:
    """Read a marker, without opening its tensors."""
    return read_versioned(file, VERSION, {1: _with_score, 2: _with_lists})


def values_of(marker: Content, tensors: Location) -> Content:
    """Give all that a marker says, once its tensors have been found whole."""
    values: Content = marker["values"]
    if marker["format_version"] > 1:
        return values
    with tensors.open() as stream:
        header = json.loads(stream.read(int.from_bytes(stream.read(8), "little")))

    def under(prefix: str) -> Content:
        names = (name for name in header if name.startswith(prefix))
        return {name.removeprefix(prefix): {"tensor": name, "on_cpu": True} for name in names}

    weights = under("model/")
    plain = {path: _described(value) for path, value in values["optimizer"].items()}
    parts = {
        "model": _dict(weights),
        "optimizer": _optimizer(under("optimizer/") | plain, list(weights)),
        "scaler": _described(values["scaler"]),
        "compression": _dict(under("compression/")),
    }
    return {name: value for name, value in values.items() if name not in parts} | {"parts": parts}


def _with_score(marker: Content) -> Content:
    metrics = marker["values"]["metrics"]
    score = [sign * metrics[name] for name, sign in (("val_top1", 1), ("val_loss", -1)) if name in metrics]
    return marker | {"values": marker["values"] | {"score": score, "epoch_logged": {}}}


def _with_lists(marker: Content) -> Content:
    return marker | {"tensors": [marker["sha256"]], "frozen": [marker["frozen"]] if "frozen" in marker else []}


def _optimizer(entries: Content, weights: list[str]) -> Content:
    """Version 1 had each entry under PARAMETER/KEY, and nothing of the groups."""
    states: dict[str, Content] = {name: {} for name in weights}
    for path, entry in entries.items():
        name, _, key = path.rpartition("/")
        states.setdefault(name, {})[key] = entry
    numbered = {number: _dict(state) for number, state in enumerate(states.values()) if state}
    state_dict = {"state": _dict(numbered), "param_groups": None}
    return _dict({"state_dict": _dict(state_dict), "parameters": {"list": list(states)}})


def _described(value: Any) -> Any:
    """Describe a JSON value as engine/nests.py does."""
    if isinstance(value, dict):
        return _dict({key: _described(item) for key, item in value.items()})
    return {"list": list(map(_described, value))} if isinstance(value, list) else value


def _dict(described: dict[Any, Any]) -> Content:
    return {"dict": [[key, item] for key, item in described.items()]}
