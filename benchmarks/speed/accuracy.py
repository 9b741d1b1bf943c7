"""Seconds of a whole `train` command on all of Fashion-MNIST, with the start of Python, Spark and the workers."""

from __future__ import annotations

import contextlib
import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import sparkdl_sync as sds
from benchmarks.speed.contest import Contest

TARGET = 0.92


def fashion_mnist() -> Path:
    folder = Path(os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist"))
    if not folder.is_dir():
        raise SystemExit("Install Debian's dataset-fashion-mnist, or set FASHION_MNIST to a folder of its IDX files.")
    return folder


@contextlib.contextmanager
def contest(folder: Path) -> Iterator[Contest]:
    """Each round has another seed. A run of ours that misses the target is an error, and has no time."""
    data = folder / "data"
    sds.prepare(fashion_mnist(), data)
    accuracies: dict[str, list[float]] = {"fast-images": [], "small-images": []}

    def side(recipe: str, least: float = 0) -> float:
        seed = len(accuracies[recipe])
        words = [recipe, f"seed={seed}", "device=cpu", f"require.val_top1={least}", "--workers", "2", "--json"]
        words[1:1] = ["image.flip=true"] if recipe == "small-images" else []  # Mirrored garments serve it better.
        places = ["--data", str(data), "--run", str(folder / f"{recipe}-{seed}")]
        started = time.perf_counter()
        printed = subprocess.check_output([sys.executable, "-m", "sparkdl_sync", "train", *words, *places])
        seconds = time.perf_counter() - started
        accuracies[recipe].append(json.loads(printed)["metrics"]["val_top1"])
        return seconds

    sides = {"ours": lambda: side("fast-images", TARGET), "baseline": lambda: side("small-images")}
    yield Contest("s", sides, details={"val_top1": accuracies})
