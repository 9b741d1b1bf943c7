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

from sparkdl_sync.cluster.launch.launcher import Launcher, MachineShare, Request
from sparkdl_sync.config.schema import RunConfig
from sparkdl_sync.config.sweep import Case
from sparkdl_sync.console import count, one_line, say, speaker
from sparkdl_sync.driver.gangs import GangSource
from sparkdl_sync.driver.stopping import Signals
from sparkdl_sync.driver.training import train
from sparkdl_sync.driver.training_plan import TrainingPlan, completed_config, plan_training
from sparkdl_sync.errors import RunStoppedError, SparkdlError, UsageError
from sparkdl_sync.formats.migrations.runs import ignored
from sparkdl_sync.formats.outputs import Outputs
from sparkdl_sync.report import sweep as view
from sparkdl_sync.runs import lease
from sparkdl_sync.runs.folder import RunFolder
from sparkdl_sync.storage import Location
from sparkdl_sync.storage.replacing import require_replaceable, write_unless_refused

_POLL_SECONDS = 0.3


@dataclass(frozen=True)
class SweepRun:
    """One case of a sweep with one seed."""

    name: str
    config: RunConfig
    folder: RunFolder
    plan: TrainingPlan


def unfinished(cases: Sequence[Case], dataset: Location, out: Location, workers: int) -> list[SweepRun]:
    """Check every run of a sweep, and list those that are still to be trained.

    First seeds come first, so that a part of a sweep shows every case.
    """
    if out.exists() and (not out.is_dir() or RunFolder(out).is_started()):
        raise UsageError(f"{out} is a file or a single run. Give a folder for the sweep's runs.")
    for name, output in view.OUTPUTS.items():
        require_replaceable(out / name, output)
    runs = []
    for configs in zip(*(case.configs for case in cases), strict=True):
        for case, config in zip(cases, configs, strict=True):
            folder = view.folder_of(out, case, config)
            name = f"{one_line(case.name)}, seed {config.seed}"
            try:
                plan = plan_training(config, dataset, folder.root, min(workers, config.lane_count), None)
            except UsageError as error:
                raise UsageError(f"In the run '{name}': {error}") from None
            if not Outputs.for_label(plan.manifest.schema.label).classes:
                raise UsageError(f"A sweep compares error rates, and {dataset} has no classes. Train each case itself.")
            if not plan.finished and not _would_break_down_again(config, plan):
                runs.append(SweepRun(name, config, folder, plan))
    return runs


def _would_break_down_again(config: RunConfig, plan: TrainingPlan) -> bool:
    """Tell whether a run has diverged or collapsed under these settings, with the defaults that it had then."""
    if not view.breakdown(plan.folder):
        return False
    stored = plan.folder.config()
    begun = stored if "newer defaults" in ignored(plan.folder.root) else None
    return stored == completed_config(plan.recipe, config, plan.manifest, begun)


def sweep(
    cases: Sequence[Case], dataset: Location, out: Location, workers: int, parallel: int | None, gangs: GangSource
) -> tuple[list[view.Row], BaseException | None]:
    """Train a sweep and write its files. Give the table, and the error that left it incomplete, if any.

    A run that diverges or collapses is a result, and no failure.
    """
    errors: list[BaseException] = []
    if runs := unfinished(cases, dataset, out, workers):
        # One large gang is asked for and never launched. That starts Spark for all, and tells how much room there is.
        most = workers * min(parallel or len(runs), len(runs))
        whole = replace(runs[0].plan.request, workers=most if parallel else None, most=most, least=workers, fill=True)
        with gangs(whole) as launcher:
            at_once = max(1, launcher.workers // workers)
            say(f"Training {count(len(runs), 'run')}, {at_once} at a time, on up to {count(workers, 'worker')} each.")
            errors = _ParallelRuns(runs, dataset, gangs, at_once).train_all(lambda: launcher.room() // workers)
    rows = view.rows(cases, out)
    files = {"sweep.json": json.dumps(view.facts(rows), indent=1)} | view.files(rows, out.name)
    for name, text in files.items():
        write_unless_refused(out / name, view.OUTPUTS[name], text.encode(errors="replace"))
    failures = [error for error in errors if not isinstance(error, RunStoppedError)]
    return rows, next(iter(failures or errors), None)


class _ParallelRuns:
    """Trains runs in a thread for each gang that fits. Each thread takes the next run that is waiting."""

    def __init__(self, runs: Sequence[SweepRun], dataset: Location, gangs: GangSource, at_once: int) -> None:
        self._dataset = dataset
        self._gangs = gangs
        self._at_once = at_once
        self._waiting: queue.SimpleQueue[SweepRun] = queue.SimpleQueue()
        for run in runs:
            self._waiting.put(run)
        self._running: dict[int, SweepRun] = {}
        self._errors: list[BaseException] = []
        self._signals = Signals()

    def train_all(self, room: Callable[[], int]) -> list[BaseException]:
        """Train until no run is left or a signal comes, and give the errors.

        `room` says how many gangs fit now. A cluster's executors may come long after the first.
        """
        with self._signals.caught():
            threads = list(map(self._start_thread, range(self._at_once)))
            while not self._signals.first and any(thread.is_alive() for thread in threads):
                if not self._waiting.empty() and room() > len(threads):
                    threads.append(self._start_thread(len(threads)))
                    say(f"There is now room for {len(threads)} runs at a time.")
                time.sleep(_POLL_SECONDS)
            if self._signals.first:
                say("Stopping each run at a checkpoint.")
                self._errors.append(RunStoppedError("Stopped. Repeat the command to carry on."))
            while any(thread.is_alive() for thread in threads):
                self._ask_to_stop()
                time.sleep(_POLL_SECONDS)
        return self._errors

    def _start_thread(self, index: int) -> threading.Thread:
        """Start a thread that trains runs. It is a daemon, so that a second Ctrl-C need not wait for it."""
        thread = threading.Thread(target=self._work, args=[index], name="sweep", daemon=True)
        thread.start()
        return thread

    def _ask_to_stop(self) -> None:
        for run in list(self._running.values()):
            with contextlib.suppress(OSError):  # It is asked again.
                if run.folder.leases.exists() and (holder := lease.holder(run.folder.leases)):
                    lease.request_stop(run.folder.leases, holder)

    def _work(self, index: int) -> None:
        try:
            while not self._signals.first:
                self._train(self._waiting.get_nowait(), index)
        except queue.Empty:
            pass
        except Exception as error:
            self._errors.append(error)

    def _train(self, run: SweepRun, index: int) -> None:
        def gangs(request: Request) -> AbstractContextManager[Launcher]:
            if self._signals.first:
                raise RunStoppedError("The sweep was stopped.")
            share = MachineShare(index, count=max(index + 1, self._at_once))
            return self._gangs(replace(request, share=share))

        self._running[index] = run
        speaker.set(f"[{run.name}] ")
        try:
            train(run.config, self._dataset, run.folder.root, run.plan.request.workers, gangs)
        except SparkdlError as error:
            say(str(error))
            if not view.breakdown(run.folder):
                self._errors.append(error)
        finally:
            del self._running[index]
