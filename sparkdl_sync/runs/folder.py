"""The files of a run."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from sparkdl_sync.config import yaml_text
from sparkdl_sync.config.resolve import validate
from sparkdl_sync.config.schema import RunConfig, flatten
from sparkdl_sync.errors import SparkdlError, UsageError
from sparkdl_sync.runs.checkpoints import Checkpoints
from sparkdl_sync.storage import Location
from sparkdl_sync.storage.patience import is_full
from sparkdl_sync.storage.versions import read_versioned

FORMAT_VERSION = 1


@dataclass(frozen=True)
class RunFolder:
    root: Location

    @property
    def status_file(self) -> Location:
        return self.root / "status.json"

    @property
    def events_file(self) -> Location:
        return self.root / "events.jsonl"

    @property
    def leases(self) -> Location:
        return self.root / ".lease"

    @property
    def model(self) -> Location:
        return self.root / "model"

    @property
    def data(self) -> Location:
        """What the run made for itself: a dataset from folders or a DataFrame, fetched weights, features."""
        return self.root / ".data"

    @property
    def review_file(self) -> Location:
        return self.root / "review.json"

    @property
    def checkpoints(self) -> Checkpoints:
        return Checkpoints(self.root / "checkpoints")

    def is_started(self) -> bool:
        return self.status_file.exists()

    def require_started(self) -> None:
        if not self.root.exists():
            raise UsageError(f"There is no run at {self.root}.{self.root.suggestion()}")
        if not self.is_started():
            raise UsageError(f"{self.root} has no status.json. Give the folder that was train's --run.")

    def require_usable(self) -> None:
        """Refuse a path that holds something other than a run."""
        if self.root.exists() and not self.root.is_dir():
            raise UsageError(f"{self.root} is a file. Give a new folder for the run.")
        ours = (self.root / "run.json").exists()
        if not ours and any(not entry.name.startswith(".") for entry in self.root.list()):
            raise UsageError(f"{self.root} holds other files and is not a run. Give a new or empty folder.")

    @contextlib.contextmanager
    def removed_if_unused(self) -> Iterator[None]:
        """Leave no new folder behind if a run is refused before it starts."""
        existed = self.root.exists()
        try:
            yield
        except UsageError:
            if not existed and [entry.name for entry in self.root.list()] == [self.leases.name]:
                self.root.remove()
            raise

    def explain(self, error: OSError) -> SparkdlError:
        """For a storage error that waiting did not cure."""
        if is_full(error):
            return SparkdlError(
                f"A disk or quota is full ({error}). What was written in {self.root} is intact. "
                "Make room, or lower checkpoint.keep, and repeat the command."
            )
        return SparkdlError(f"Storage failed: {error}\nRepeat the command once it works; see recovery.storage_seconds.")

    def status(self) -> dict[str, Any]:
        return read_versioned(self.status_file, FORMAT_VERSION)

    def config(self) -> RunConfig:
        read_versioned(self.root / "run.json", FORMAT_VERSION)
        file = self.root / "config.yaml"
        tree = yaml_text.parse(file.read(), str(file))
        if not isinstance(tree, dict):
            raise UsageError(f"{file} is damaged: it holds no settings. Restore it from a copy.")
        return validate(flatten(tree))
