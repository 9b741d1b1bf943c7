"""Copies a run's events to its trackers while it trains. Each has a thread, so none can fail or hold up the run."""

from __future__ import annotations

import contextlib
import functools
import os
import tempfile
import threading
import time
from collections import deque
from collections.abc import Iterator
from typing import Any

from sparkdl_sync.config.schema import RunConfig
from sparkdl_sync.console import one_line, say
from sparkdl_sync.errors import UsageError
from sparkdl_sync.report import trackers
from sparkdl_sync.runs.events import StoredEvent, read_events
from sparkdl_sync.runs.folder import RunFolder
from sparkdl_sync.runs.recorder import Recorder
from sparkdl_sync.storage import locate

_ROUND_SECONDS = 1.0
_RETRY_SECONDS = 15.0
_UPLOAD_SECONDS = 30.0
# How long the end of a run waits for its trackers.
_LAST_SECONDS = 10.0
# Older events are in storage by the time that a tracker needs them.
_MOST_WAITING = 100_000


def require_packages(config: RunConfig) -> None:
    """Refuse a tracker that could never work."""
    for name in config.track:
        trackers.require(name)
    if "mlflow" in config.track and "CONTAINER_ID" in os.environ and not os.getenv("MLFLOW_TRACKING_URI"):
        raise UsageError(
            "MLflow would write in this YARN container, which is deleted afterwards. Give its server's address with "
            "--conf spark.yarn.appMasterEnv.MLFLOW_TRACKING_URI=http://HOST:PORT."
        )


@contextlib.contextmanager
def following(folder: RunFolder, config: RunConfig, recorder: Recorder) -> Iterator[None]:
    """Copy what is recorded within the block, and all that earlier attempts have stored."""
    ended = threading.Event()
    followers = [_Follower(name, folder, recorder, ended) for name in dict.fromkeys(config.track)]
    try:
        yield
    finally:
        ended.set()
        deadline = time.monotonic() + _LAST_SECONDS
        for follower in followers:
            follower.thread.join(max(0, deadline - time.monotonic()))
            if recorder.has_begun and not follower.is_complete:
                command = f"sparkdl-sync report {folder.root} --{follower.name} PLACE"
                say(f"{follower.name} lacks part of this run. Add it with: {command}")


class _Follower:
    def __init__(self, name: str, folder: RunFolder, recorder: Recorder, ended: threading.Event) -> None:
        self.name = name
        self.is_complete = False
        self._folder = folder
        self._recorder = recorder
        self._ended = ended
        self._waiting: deque[StoredEvent] = deque(maxlen=_MOST_WAITING)
        recorder.listeners.append(self._waiting.append)
        self.thread = threading.Thread(target=self._keep_trying, name=name, daemon=True)
        self.thread.start()

    def _keep_trying(self) -> None:
        has_failed = False
        while not self.is_complete:
            is_last_try = self._ended.is_set()
            try:
                with tempfile.TemporaryDirectory(prefix="sparkdl-sync-logs-") as scratch:
                    self._follow(scratch)
            except Exception as error:  # A tracker's library may raise anything.
                if not has_failed:
                    say(f"{self.name} does not answer, and the run goes on without it: {one_line(str(error))[:300]}")
                has_failed = True
                self._ended.wait(_RETRY_SECONDS)
            if is_last_try:
                return

    @functools.cached_property
    def _client(self) -> Any:
        return trackers.mlflow_client(None) if self.name == "mlflow" else None

    def _follow(self, scratch: str) -> None:
        client = self._client
        # A run is known by its first event.
        while not self._folder.is_started() or not self._recorder.has_begun:
            if self._ended.wait(_ROUND_SECONDS) and not self._recorder.has_begun:
                return
        stored = self._folder.root / "tensorboard"
        logs = stored if stored.is_local else locate(scratch)
        copy = trackers.MlflowCopy(self._folder, client) if client else trackers.TensorBoardCopy(self._folder, logs)
        copy.add(read_events(self._folder.events_file))
        uploaded_at = 0.0
        is_over = False
        while not is_over:
            is_over = self._ended.wait(_ROUND_SECONDS)
            copy.add([self._waiting.popleft() for _ in range(len(self._waiting))])
            if not client and logs != stored and (is_over or time.monotonic() - uploaded_at > _UPLOAD_SECONDS):
                (file,) = logs.list()
                (stored / "events.out.tfevents.0.sparkdl-sync").write((logs / file.name).read())
                uploaded_at = time.monotonic()
        copy.end(self._recorder.status)
        self.is_complete = True
