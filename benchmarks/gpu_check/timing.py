"""Runs a benchmark for the check, and records each measurement as it ends. It takes NAME SECONDS FILE."""

from __future__ import annotations

import sys
from pathlib import Path

from benchmarks.gpu_check import results
from benchmarks.run import measure


def record(name: str, seconds: float, file: Path) -> None:
    measure(name, None, seconds, others=True, on_result=lambda result: results.update(file, benchmark=result))


if __name__ == "__main__":
    record(sys.argv[1], float(sys.argv[2]), Path(sys.argv[3]))
