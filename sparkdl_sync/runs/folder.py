"""The files of a run."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from sparkdl_sync.config.resolve import validate
from sparkdl_sync.config.schema import SOURCE_FILES, RunConfig
from sparkdl_sync.console import some
from sparkdl_sync.errors import SparkdlError, UsageError
from sparkdl_sync.formats import model_files
from sparkdl_sync.formats.migrations import runs, statuses
from sparkdl_sync.runs import lease
from sparkdl_sync.runs.checkpoints import Checkpoints
from sparkdl_sync.storage import Location
from sparkdl_sync.storage.full_disk import is_full
from sparkdl_sync.storage.replacing import Output, json_with, require_replaceable

_is_run_file = json_with("fingerprint")
_IDENTITY = Output("a record of the run", json_with())
_STATUS = Output("a status", json_with("attempts"))
_REVIEW = Output("a review", json_with("confusion"))
_CARD = Output("a model card", json_with("architecture"))
_MODEL_FILES = (model_files.WEIGHTS, *SOURCE_FILES.values())
_ENCODING_FILES = ("vocabulary-", "tokenizer-", "transformer.json")


class RunFolder:
    """Knows where each file of a run lies, and whether a folder may be used for a run."""

    def __init__(self, root: Location) -> None:
        self.root = root
        self.status_file = root / "status.json"
        self.events_file = root / "events.jsonl"
        self.review_file = root / "review.json"
        self.leases = root / ".lease"
        self.model = root / "model"
        self.data = root / ".data"  # what the run made for itself: a dataset, fetched weights, features
        self.checkpoints = Checkpoints(root / "checkpoints")

    def is_started(self) -> bool:
        """Tell whether some attempt has begun here."""
        return self.status_file.exists()

    def require_started(self) -> None:
        """Refuse a folder in which no attempt has begun."""
        if not self.root.exists():
            raise UsageError(f"There is no run at {self.root}.{self.root.suggestion()}")
        if not self.is_started():
            raise UsageError(f"{self.root} has no status.json. Give the folder that was train's --run.")

    def require_usable(self) -> None:
        """Refuse a path at which training would replace anything that it did not write.

        A user may keep other files in a run, and hidden ones in the folder for a new run. Those are left alone.
        """
        if self.root.exists() and not self.root.is_dir():
            raise UsageError(f"{self.root} is a file. Give a new folder for the run.")
        entries = {entry.name: entry for entry in self.root.list()}
        is_run = "run.json" in entries and not entries["run.json"].is_dir and _is_run_file(self.root / "run.json")
        if is_run:
            self._require_own_results()
        elif others := [name for name in entries if not name.startswith(".") or name == ".events"]:
            self._require_undamaged()
            raise UsageError(
                f"{self.root} holds other files ({some(others)}) and is not a run. Give a new or empty folder."
            )
        elif self.leases.name in entries:
            require_replaceable(self.leases, lease.LEASES)
        for folder in (self.leases, self.data, self.model, self.checkpoints.folder):
            if folder.name in entries and not entries[folder.name].is_dir:
                raise UsageError(f"{folder} is a file, and the run needs a folder of that name. Move it away.")

    def _require_undamaged(self) -> None:
        """Tell a run whose run.json is damaged from a folder that never was a run."""
        if (self.root / "run.json").exists() and self.is_started() and json_with("total_steps")(self.status_file):
            runs.read(self.root)

    def _require_own_results(self) -> None:
        """Check the files that the rest of the run would write."""
        status = self.status() if self.is_started() else {}
        require_replaceable(self.root / "identity.json", _IDENTITY)
        require_replaceable(self.status_file, _STATUS)
        require_replaceable(self.review_file, _REVIEW)
        require_replaceable(self.model / model_files.CARD, _CARD)
        # The card is written last, so an export that was cut short has none.
        has_ended = bool(status) and status["step"] >= status["total_steps"]
        has_exported = has_ended or self.review_file.exists() or (self.model / model_files.CARD).exists()
        encoding = self.model / "encoding"
        listed = encoding.list() if encoding.is_dir() else []
        of_encoding = [f"encoding/{file.name}" for file in listed if file.name.startswith(_ENCODING_FILES)]
        for name in (*_MODEL_FILES, *of_encoding):
            require_replaceable(self.model / name, Output("a model", lambda _: has_exported))

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        """Give the block in which to write a run, or anything in `data`. A refusal leaves no new folder behind.

        A new run is private as a whole, since its model, its report and its errors all show values of rows. Its owner
        may open it later. `data` is then still private.
        """
        is_new = not self.root.exists()
        had_data = self.data.exists()
        if not (self.root / "run.json").exists():
            self.root.make_private_folder()
        self.data.make_private_folder()
        try:
            try:
                yield
            finally:
                with contextlib.suppress(OSError):  # How the block ended matters more.
                    if not had_data and not self.data.list():
                        self.data.remove()
        except UsageError:
            if is_new and {entry.name for entry in self.root.list()} <= {self.leases.name}:
                self.root.remove()
            raise

    def explain(self, error: OSError) -> SparkdlError:
        """Give the error to show for a failure of storage that waiting did not cure."""
        if is_full(error):
            return SparkdlError(
                f"A disk or quota is full ({error}). What was written in {self.root} is intact. "
                "Make room, or lower checkpoint.keep, and repeat the command."
            )
        return SparkdlError(f"Storage failed: {error}\nRepeat the command once it works; see recovery.storage_seconds.")

    def status(self) -> dict[str, Any]:
        """Read status.json."""
        return statuses.read(self.status_file)

    def config(self) -> RunConfig:
        """Read the settings that the run was last given."""
        if (self.root / "program.json").exists():
            raise UsageError(f"{self.root} is the run of a script, which has only a status, logs/ and work/.")
        return validate(runs.settings(self.root))
