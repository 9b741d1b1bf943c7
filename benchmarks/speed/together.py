"""Seconds for two commands on one machine, at once and one after the other."""

from __future__ import annotations

import contextlib
import functools
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import sparkdl_sync as sds
from benchmarks.speed.contest import Contest, garment_files


@contextlib.contextmanager
def contest(folder: Path) -> Iterator[Contest]:
    """Each command has one worker with a thread for every core, or else the default number of workers."""
    data = sds.prepare(garment_files(folder / "idx", 12_800), folder / "data")

    def command(options: Sequence[str]) -> None:
        with tempfile.TemporaryDirectory() as run:
            words = ["train", "small-images", "--data", data.path, "--run", run, *options, "epochs=3", "device=cpu"]
            subprocess.run([sys.executable, "-m", "sparkdl_sync", *words], check=True)

    def both(at_once: int, *options: str) -> float:
        started = time.perf_counter()
        with ThreadPoolExecutor(at_once) as pool:
            list(pool.map(command, [options] * 2))
        return time.perf_counter() - started

    by_default = {"at once, by default": functools.partial(both, 2), "in turn, by default": functools.partial(both, 1)}
    sides = {"ours": lambda: both(2, "--workers", "1"), "baseline": lambda: both(1, "--workers", "1")} | by_default
    yield Contest("s", sides, [("at once, by default", "in turn, by default")], rounds=2, once=list(by_default))
