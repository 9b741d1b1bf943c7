"""A train command on a local cluster, and real faults to do to it. The chaos run and the tests share them."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import psutil

from sparkdl_sync.cluster.spark.installation import spark_home

PATIENCE_SECONDS = 180


class Victim:
    """Every process that is harmed here descends from the command that `start` ran."""

    def __init__(self, words: Sequence[object], run: Path, log: Path) -> None:
        self._words = [*map(str, words), "--run", str(run)]
        self.run = run
        self.log = log
        self._family: set[psutil.Process] = set()

    def start(self, workers: int, *more: object) -> None:
        line = [sys.executable, "-m", "sparkdl_sync", "train", *self._words, "--workers", *map(str, [workers, *more])]
        variables = os.environ | {"SPARK_HOME": str(spark_home()), "SPARK_WORKER_DIR": str(self.log.parent / "work")}
        with self.log.open("ab") as log:
            self.driver = subprocess.Popen(line, stdout=log, stderr=log, env=variables, start_new_session=True)

    def status(self) -> dict[str, Any]:
        file = self.run / "status.json"
        return dict(json.loads(file.read_text())) if file.exists() else {"attempts": 0}

    def wait_for(self, condition: Callable[[], object]) -> None:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not condition():
            if self.driver.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"The run did not get on:\n{self.log.read_text()[-5000:]}")
            time.sleep(0.02)
        self._family.update(psutil.Process(self.driver.pid).children(recursive=True))

    def wait_for_step(self, attempts: int) -> None:
        """Until an attempt after so many has taken a step."""
        first: dict[int, int] = {}

        def has_stepped() -> object:
            status = self.status()
            return status["attempts"] > attempts and status["step"] > first.setdefault(
                status["attempts"], status["step"]
            )

        self.wait_for(has_stepped)

    def worker(self, rank: int) -> psutil.Process:
        workers = self.status()["workers"]
        return self._own(workers[rank % len(workers)]["pid"])

    def kill_worker(self, rank: int) -> None:
        self.worker(rank).kill()

    def freeze_worker(self, rank: int) -> None:
        self.worker(rank).suspend()

    def kill_task(self, rank: int) -> None:
        self._own(self.worker(rank).ppid()).kill()

    def kill_executor(self, rank: int) -> None:
        """On a plain local master, that is the driver's own JVM."""
        self._own(next(parent for parent in self.worker(rank).parents() if parent.name() == "java").pid).kill()

    def kill_driver(self) -> None:
        self.driver.kill()
        self.driver.wait()

    def kill_during_checkpoint(self) -> None:
        writer = self.worker(0)
        folder = self.run / "checkpoints"
        earlier = set(folder.glob(".*.partial"))
        deadline = time.monotonic() + PATIENCE_SECONDS
        while time.monotonic() < deadline:
            if set(folder.glob(".*.partial")) - earlier:
                writer.suspend()
                if set(folder.glob(".*.partial")) - earlier:
                    writer.kill()
                    return
                writer.resume()
        raise RuntimeError("No checkpoint was seen being written.")

    def corrupt_newest_checkpoint(self) -> None:
        """Flip one bit of it, behind a frozen writer, and then kill the writer."""
        writer = self.worker(0)
        writer.suspend()
        file = max((self.run / "checkpoints").glob("step-*.json")).with_suffix(".safetensors")
        data = bytearray(file.read_bytes())
        data[-1] ^= 1
        file.write_bytes(data)
        writer.kill()

    def terminate(self) -> int:
        """As schedulers do it: to the whole process group."""
        os.killpg(self.driver.pid, signal.SIGTERM)
        return self.driver.wait(PATIENCE_SECONDS)

    def survivors(self, seconds: float) -> list[psutil.Process]:
        """Those of the processes that were ever seen which do not end within a time."""
        deadline = time.monotonic() + seconds
        while (alive := list(filter(_is_alive, self._family))) and time.monotonic() < deadline:
            time.sleep(0.1)
        return alive

    def close(self) -> None:
        self.driver.kill()
        self.driver.wait()
        for process in self.survivors(10):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()

    def _own(self, pid: int) -> psutil.Process:
        process = psutil.Process(pid)
        if self.driver.pid not in (parent.pid for parent in process.parents()):
            raise psutil.NoSuchProcess(pid)
        return process


def _is_alive(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False
