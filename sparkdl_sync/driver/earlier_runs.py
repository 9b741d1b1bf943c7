"""Decides which run `latest:FOLDER` means. A run that has begun keeps the one that it began with."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from sparkdl_sync.config.schema import flatten
from sparkdl_sync.console import say
from sparkdl_sync.runs import listing
from sparkdl_sync.runs.folder import RunFolder
from sparkdl_sync.storage import Location, locate

LATEST = "latest:"
# The settings that name another run, and what happens without one.
_WITHOUT = {"init_from": "this one starts anew", "require.no_worse_than": "this one is compared with none"}


def resolved(settings: Mapping[str, Any], run: RunFolder) -> dict[str, str | None]:
    """Give the path, or None, for each of the dotted settings that asks for the latest run."""
    meant: dict[str, str | None] = {}
    for name, otherwise in _WITHOUT.items():
        value = settings.get(name, "")
        if isinstance(value, str) and value.startswith(LATEST):
            folder = locate(value.removeprefix(LATEST))
            found = _latest_for(run, name, folder)
            meant[name] = str(found) if found else None
            absent = f"No earlier run below {folder} has a model, so {otherwise}."
            say(f"{name} is {found}." if found else absent + ("" if folder.exists() else folder.suggestion()))
        elif value is None and name in settings:
            say(f"{name} is None, so {otherwise}.")
    return meant


def _latest_for(run: RunFolder, setting: str, folder: Location) -> Location | None:
    if not run.is_started():
        return listing.latest(folder)
    begun_with = flatten(run.config().model_dump())[setting]
    if begun_with and folder.contains(locate(begun_with)):
        return locate(begun_with)
    return listing.latest(folder, listing.started_at(run, run.status()))
