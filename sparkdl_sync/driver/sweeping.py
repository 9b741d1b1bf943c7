"""Trains every run of a sweep that is not finished, side by side, and tabulates them."""

from __future__ import annotations

import contextlib
import json
import queue
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace

from sparkdl_sync.cluster.launch.launcher import Launcher, Request
from sparkdl_sync.config.schema import RunConfig
from sparkdl_sync.config.sweep import Case
from sparkdl_sync.console import count, one_line, say, speaker
from sparkdl_sync.driver.gangs import GangSource
from sparkdl_sync.driver.stopping import Signals
from sparkdl_sync.driver.training import TrainingPlan, plan_training, train
from sparkdl_sync.errors import RunStoppedError, SparkdlError, UsageError
from sparkdl_sync.report import sweep as view
from sparkdl_sync.runs import lease
from sparkdl_sync.runs.folder import RunFolder
from sparkdl_sync.storage import Location
from sparkdl_sync.storage.replacing import require_replaceable

_POLL_SECONDS = 0.3


@dataclass(frozen=True)
class Member:
    name: str
    config: RunConfig
    folder: RunFolder
    plan: TrainingPlan


def unfinished(cases: Sequence[Case], dataset: Location, out: Location, workers: int) -> list[Member]:
    """Every run is checked before any starts. First seeds come first, so that a part of a sweep shows every case."""
    if out.exists() and (not out.is_dir() or RunFolder(out).is_started()):
        raise UsageError(f"{out} is a file or a single run. Give a folder for the sweep's runs.")
    for name, output in view.OUTPUTS.items():
        require_replaceable(out / name, output)
    members = []
    for configs in zip(*(case.configs for case in cases), strict=True):
        for case, config in zip(cases, configs, strict=True):
            folder = view.folder_of(out, case, config)
            name = f"{one_line(case.name)}, seed {config.seed}"
            try:
                plan = plan_training(config, dataset, folder.root, min(workers, config.lane_count), None)
            except UsageError as error:
                raise UsageError(f"In the run '{name}': {error}") from None
            if not plan.finished and not (view.has_diverged(folder) and folder.config() == plan.config):
                members.append(Member(name, config, folder, plan))
    return members


def sweep(
    cases: Sequence[Case], dataset: Location, out: Location, workers: int, parallel: int | None, gangs: GangSource
) -> tuple[list[view.Row], BaseException | None]:
    """The table, and why it is incomplete if it is. A run that diverges is a result, and no failure."""
    errors: list[BaseException] = []
    if members := unfinished(cases, dataset, out, workers):
        # One large gang is asked for and never launched. That starts Spark for all, and tells how much room there is.
        most = workers * min(parallel or len(members), len(members))
        whole = replace(
            members[0].plan.request, workers=most if parallel else None, most=most, least=workers, fill=True
        )
        with gangs(whole) as launcher:
            bays = max(1, launcher.workers // workers)
            say(f"Training {count(len(members), 'run')}, {bays} at a time, on up to {count(workers, 'worker')} each.")
            errors = _ParallelRuns(members, dataset, gangs, bays).run(lambda: launcher.room() // workers)
    rows = view.rows(cases, out)
    files = {"sweep.json": json.dumps(view.facts(rows), indent=1)} | view.files(rows, out.name)
    for name, text in files.items():
        require_replaceable(out / name, view.OUTPUTS[name]).write(text.encode(errors="replace"))
    return rows, min(errors, key=lambda error: isinstance(error, RunStoppedError), default=None)


class _ParallelRuns:
    """A thread for each gang that fits. Each takes the next run that is waiting."""

    def __init__(self, members: Sequence[Member], dataset: Location, gangs: GangSource, bays: int) -> None:
        self._dataset = dataset
        self._gangs = gangs
        self._bays = bays
        self._waiting: queue.SimpleQueue[Member] = queue.SimpleQueue()
        for member in members:
            self._waiting.put(member)
        self._running: dict[int, Member] = {}
        self._errors: list[BaseException] = []
        self._signals = Signals()

    def run(self, room: Callable[[], int]) -> list[BaseException]:
        """`room` says how many gangs fit now. A cluster's executors may come long after the first."""
        with self._signals.caught():
            threads = list(map(self._open, range(self._bays)))
            while not self._signals.first and any(thread.is_alive() for thread in threads):
                if not self._waiting.empty() and room() > len(threads):
                    threads.append(self._open(len(threads)))
                    say(f"There is now room for {len(threads)} runs at a time.")
                time.sleep(_POLL_SECONDS)
            if self._signals.first:
                say("Stopping each run at a checkpoint.")
                self._errors.append(RunStoppedError("Stopped. Repeat the command to carry on."))
            while any(thread.is_alive() for thread in threads):
                self._ask_to_stop()
                time.sleep(_POLL_SECONDS)
        return self._errors

    def _open(self, bay: int) -> threading.Thread:
        """It is a daemon, so that a second Ctrl-C need not wait for it."""
        thread = threading.Thread(target=self._work, args=[bay], name="sweep", daemon=True)
        thread.start()
        return thread

    def _ask_to_stop(self) -> None:
        for member in list(self._running.values()):
            with contextlib.suppress(OSError):  # It is asked again.
                if member.folder.leases.exists() and (holder := lease.holder(member.folder.leases)):
                    lease.request_stop(member.folder.leases, holder)

    def _work(self, bay: int) -> None:
        try:
            while not self._signals.first:
                self._train(self._waiting.get_nowait(), bay)
        except queue.Empty:
            pass
        except Exception as error:
            self._errors.append(error)

    def _train(self, member: Member, bay: int) -> None:
        def gangs(request: Request) -> AbstractContextManager[Launcher]:
            if self._signals.first:
                raise RunStoppedError("The sweep was stopped.")
            return self._gangs(replace(request, bay=(bay, max(bay + 1, self._bays))))

        self._running[bay] = member
        speaker.set(f"[{member.name}] ")
        try:
            train(member.config, self._dataset, member.folder.root, member.plan.request.workers, gangs)
        except SparkdlError as error:
            say(str(error))
            if not view.has_diverged(member.folder):
                self._errors.append(error)
        finally:
            del self._running[bay]
