"""Finds the runs and the datasets below a folder."""

from __future__ import annotations

import contextlib
import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from sparkdl_sync.console import say
from sparkdl_sync.errors import CollapsedError, DivergedError, RequirementError, UsageError
from sparkdl_sync.formats import model_files
from sparkdl_sync.runs.events import read_events
from sparkdl_sync.runs.folder import RunFolder
from sparkdl_sync.storage import Location

SEARCH = "search.json"
_DEEPEST = 6
_REMOTE_THREADS = 16
# A run that has ended so would end so again.
_FINAL_ERRORS = (RequirementError.kind, CollapsedError.kind, DivergedError.kind)


class Listed(NamedTuple):
    folder: RunFolder
    status: dict[str, Any]
    started: float

    @property
    def is_over(self) -> bool:
        """Whether repeating its command would train no further."""
        return self.status["state"] == "succeeded" or self.status["error_kind"] in _FINAL_ERRORS


@dataclass
class Below:
    runs: list[Listed] = field(default_factory=list)  # the last to have begun comes first
    datasets: list[Location] = field(default_factory=list)
    searches: dict[Location, str | None] = field(default_factory=dict)  # each with the name of its winner

    def has_lost(self, run: Listed) -> bool:
        """Tell whether a run is a search's trial, and not its winner."""
        root = run.folder.root
        return self.searches.get(root.parent, root.name) != root.name


def below(folder: Location) -> Below:
    """Search a folder, which may be a run itself. Hidden folders, and those within a run or a dataset, are left out."""
    found = Below()
    seen: set[Location] = set()

    def look(place: Location) -> list[Location]:
        with contextlib.suppress(PermissionError, FileNotFoundError):
            entries = {entry.name: entry for entry in place.list()}
            if "status.json" in entries and not {"run.json", "program.json"}.isdisjoint(entries):
                found.runs.extend(filter(None, [_listed(RunFolder(place))]))
                return []
            if "_manifest.json" in entries:
                found.datasets.append(place)
                return []
            if SEARCH in entries:
                with contextlib.suppress(UsageError, ValueError, KeyError, TypeError):  # It may be another program's.
                    content = (place / SEARCH).read_json()
                    found.searches[place] = content["definition"] and content["best"]
            return [place / name for name, entry in entries.items() if entry.is_dir and not name.startswith(".")]
        return []

    level = [folder] if folder.is_dir() else []
    with ThreadPoolExecutor(1 if folder.is_local else _REMOTE_THREADS) as pool:
        for _ in range(_DEEPEST):
            # A link may lead to a folder that is there under its own name too.
            fresh = {real: place for place in level if (real := place.resolved()) not in seen}
            seen.update(fresh)
            level = [inner for folders in pool.map(look, fresh.values()) for inner in folders]
    found.runs.sort(key=lambda run: (run.started, str(run.folder.root)), reverse=True)
    return found


def _listed(folder: RunFolder) -> Listed | None:
    try:
        status = folder.status()
    except UsageError as error:
        say(f"Passed over {folder.root}: {error}")
        return None
    return Listed(folder, status, started_at(folder, status))


def started_at(folder: RunFolder, status: dict[str, Any]) -> float:
    """Give the time at which a run's first attempt began."""
    return float(status.get("started") or next(read_events(folder.events_file), {}).get("time") or status["updated"])


def latest(folder: Location, ended_by: float = math.inf) -> Location | None:
    """Give the newest run that has a model and met its requirements. Of a search, only the winner counts."""
    if folder.exists() and not folder.is_dir():
        raise UsageError(f"{folder} is a file. Give the folder that holds the runs.")
    found = below(folder)
    for run in found.runs:
        root = run.folder.root
        has_passed = run.status["model_step"] is not None and run.status["error_kind"] != RequirementError.kind
        if (
            has_passed
            and not found.has_lost(run)
            and run.status["updated"] <= ended_by
            and model_files.has_model(run.folder.model)
        ):
            return root
    return None
