"""How the time and memory of `prepare` grow with the number of images. Each executor is a process of its own."""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import subprocess
import sys
import tarfile
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np
import psutil
import simplejpeg

from sparkdl_sync.cluster.spark.installation import spark_home

CLASSES = 100
# Each kind of process, by a word in its command line.
ROLES = {"pyspark.daemon": "executor_python_mb", "ExecutorBackend": "executor_jvm_mb", "SparkSubmit": "driver_jvm_mb"}


def make_source(folder: Path, images: int, layout: str) -> None:
    """Distinct JPEGs of 32 pixels, in a folder or a tar for each class."""
    random = np.random.default_rng(0)
    pictures = [simplejpeg.encode_jpeg(random.integers(0, 256, (32, 32, 3), np.uint8), 50) for _ in range(1000)]
    folder.mkdir()
    for label in range(CLASSES):
        files = {f"{n}.jpg": pictures[n % 1000] + b"%d" % n for n in range(label, images, CLASSES)}
        if layout == "folders":
            (folder / f"c{label}").mkdir()
            for name, content in files.items():
                (folder / f"c{label}" / name).write_bytes(content)
            continue
        with (folder / f"c{label}.tar").open("wb") as tar:
            for name, content in files.items():
                member = tarfile.TarInfo(name)
                member.size = len(content)
                tar.write(member.tobuf() + content + bytes(-len(content) % 512))
            tar.write(bytes(1024))


def role(process: psutil.Process) -> str | None:
    line = " ".join(process.cmdline())
    return next((name for word, name in ROLES.items() if word in line), None)


def peaks_of(words: list[str], folder: Path) -> dict[str, float]:
    """Run a command in a folder, and give its seconds and the peak memory of each kind of process."""
    line = [sys.executable, "-m", "sparkdl_sync", *words, "--master", "local-cluster[2,1,1024]"]
    variables = os.environ | {"SPARK_HOME": str(spark_home()), "SPARK_WORKER_DIR": str(folder / "work")}
    peaks: Counter[str] = Counter()
    started = time.monotonic()
    driver = subprocess.Popen(line, cwd=folder, env=variables)
    while driver.poll() is None:
        with contextlib.suppress(psutil.Error):
            own = psutil.Process(driver.pid)
            for kind, process in [("driver_mb", own), *((role(p), p) for p in own.children(recursive=True))]:
                if kind:
                    peaks[kind] = max(peaks[kind], process.memory_info().rss >> 20)
        time.sleep(0.25)
    if driver.returncode:
        raise SystemExit(driver.returncode)
    return {"seconds": round(time.monotonic() - started, 1), **peaks}


def measure(images: int, layout: str) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as name:
        make_source(Path(name, "source"), images, layout)
        return {"images": images, **peaks_of(["prepare", "source", "data"], Path(name))}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layout", choices=["folders", "tars"], default="tars")
    parser.add_argument("--images", type=int, nargs="+", default=[1000, 100_000, 1_000_000])
    options = parser.parse_args()
    for images in options.images:
        print(json.dumps(measure(images, options.layout)), flush=True)


if __name__ == "__main__":
    main()
