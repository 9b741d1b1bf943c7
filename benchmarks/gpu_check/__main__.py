"""Runs the GPU tests and the GPU benchmark within ten minutes, and writes each result to one file as it comes."""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import platform
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks.gpu_check import results, wheels
from benchmarks.run import NO_TIME, table
from sparkdl_sync.orphans import die_with_parent

_SECONDS = 570
# The tests leave the benchmark this long.
_BENCHMARK_SECONDS = 270
# A test that hangs then frees its process for the others.
_TEST_SECONDS = 180
# The benchmark begins no measurement this close to the end.
_MEASUREMENT_SECONDS = 45
# A CPU with few cores needs longer for the same tests.
_CPU_FACTOR = 3
# The other sides show where the time goes, and are measured as far as the time allows.
_MAIN_SIDES = ("ours", "baseline", "synthetic")
_VERSIONS = """
import json, os, pandas, pytest, timm, torch, torchvision, xdist, hypothesis, pytest_timeout
import sparkdl_sync.cluster.launch.gang, sparkdl_sync.worker.entries
print(json.dumps({"torch": torch.__version__, "cuda": torch.version.cuda, "cores": len(os.sched_getaffinity(0))}))
"""


class Check:
    def __init__(self, device: str, scratch: Path, file: Path) -> None:
        self._device = device
        self._scratch = scratch
        self._file = file
        self._factor = _CPU_FACTOR if device == "cpu" else 1
        self._deadline = time.monotonic() + self._factor * _SECONDS
        paths = [str(scratch / "packages"), str(wheels.ROOT), os.environ.get("PYTHONPATH")]
        self._environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(filter(None, paths)),
            "PYTHONUNBUFFERED": "1",
            # What a stopped step leaves behind is then removed with the rest.
            "TMPDIR": str(scratch),
            "HF_HUB_OFFLINE": "1",
            "GPU_CHECK_DEVICE": device,
        }

    def machine(self) -> dict[str, Any]:
        """Install the gathered wheels, and describe the machine. It exits if a package is still missing."""
        carried = wheels.install(self._scratch / "packages", platform.machine())
        done = subprocess.run([sys.executable, "-c", _VERSIONS], env=self._environment, capture_output=True, text=True)
        if done.returncode:
            version = ".".join(platform.python_version_tuple()[:2])
            _refuse(
                f"{sys.executable} cannot run the check: {done.stderr.strip().splitlines()[-1]}\n"
                "It needs torch, torchvision, timm, pandas, pyarrow and pytest. For the smaller packages, run "
                f"`make gpu-wheels GPU_PYTHON={version}` on a machine with a network, and bring .gpu-wheels along."
            )
        return {"python": platform.python_version(), **json.loads(done.stdout.splitlines()[-1]), "wheels": carried}

    def tests(self, cores: int, seconds_to_leave: int) -> int | None:
        processes = min(max(cores // 3, 2), 6)
        # Each process takes one test at a time, so the plugin's order holds.
        words = ["pytest", "tests/gpu", f"-n{processes}", "--dist=load", "--maxschedchunk=1", "--tb=short", "-q"]
        words += ["-p", "no:cacheprovider", "-p", "benchmarks.gpu_check.testing", f"--results={self._file}"]
        words += [f"--timeout={self._factor * _TEST_SECONDS}"]
        return self._run(words, self._seconds_left() - self._factor * seconds_to_leave)

    def benchmark(self) -> int | None:
        left = self._seconds_left()
        name = "gpu" if self._device == "cuda" else "gpu-rehearsal"
        return self._run(["benchmarks.gpu_check.timing", name, str(left - _MEASUREMENT_SECONDS), str(self._file)], left)

    def _seconds_left(self) -> float:
        return self._deadline - time.monotonic()

    def _run(self, words: list[str], seconds: float) -> int | None:
        """Run a module, and give its exit code. When the time is up it is killed, and has none."""
        process = subprocess.Popen(
            [sys.executable, "-m", *words],
            cwd=wheels.ROOT,
            env=self._environment,
            stdout=sys.stderr,
            start_new_session=True,
            preexec_fn=die_with_parent,
        )
        try:
            return process.wait(seconds)
        except subprocess.TimeoutExpired:
            return None
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def _gpus() -> list[str]:
    query = ["nvidia-smi", "--query-gpu=name,memory.total,driver_version", "--format=csv,noheader"]
    try:
        return subprocess.run(query, capture_output=True, text=True, timeout=30, check=True).stdout.splitlines()
    except (OSError, subprocess.SubprocessError):
        return []


def _refuse(message: str) -> None:
    print(message, file=sys.stderr)
    raise SystemExit(2)


def is_ok(result: dict[str, Any]) -> bool:
    """The tests must end. The benchmark may run out of time once it has measured its main sides."""
    codes = result["exit_codes"]
    if codes.get("tests", 0) != 0 or codes.get("benchmark"):
        return False
    if "benchmark" not in result:
        return "benchmark" not in codes
    return all(error == NO_TIME and side not in _MAIN_SIDES for side, error in result["benchmark"]["errors"].items())


def _summary(result: dict[str, Any]) -> list[str]:
    lines = [
        f"The time for the {part} ran out." if code is None else f"Exit code of the {part}: {code}."
        for part, code in result["exit_codes"].items()
        if code != 0
    ]
    if tests := result.get("tests"):
        lines.append(f"Tests: {', '.join(f'{len(names)} {outcome}' for outcome, names in tests.items())}.")
        lines += [f"  {outcome}: {name}" for outcome in ("failed", "skipped") for name in tests[outcome]]
        if tests["unfinished"]:
            lines.append("  To give the tests all of the time, add --only tests, or ONLY=tests with make.")
    if benchmark := result.get("benchmark"):
        lines += table(benchmark)
        if result["device"] != "cuda":
            lines.append("These are a CPU's figures, at a smaller size.")
    return lines


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu rehearses the check")
    parser.add_argument("--out", type=Path, default=Path(), help="the folder for the result")
    parser.add_argument("--only", choices=["tests", "benchmark"], help="give all of the time to one part")
    options = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that what it started is ended too.
    started = time.monotonic()
    gpus = _gpus()
    if options.device == "cuda" and not gpus:
        _refuse("There is no GPU here: nvidia-smi shows none. To rehearse on the CPU: make gpu-check DEVICE=cpu")
    options.out.mkdir(parents=True, exist_ok=True)
    file = options.out.resolve() / time.strftime("gpu-check-%Y%m%d-%H%M%S.json")
    # The workers of a part that was killed may still be writing there.
    with tempfile.TemporaryDirectory(prefix="gpu-check-", ignore_cleanup_errors=True) as scratch:
        check = Check(options.device, Path(scratch), file)
        machine: dict[str, Any] = {"gpus": gpus} | check.machine()
        results.update(file, ok=False, device=options.device, machine=machine)
        codes = {}
        if options.only != "benchmark":
            codes["tests"] = check.tests(machine["cores"], 0 if options.only else _BENCHMARK_SECONDS)
        if options.only != "tests":
            codes["benchmark"] = check.benchmark()
        result = results.read(file) | {"exit_codes": codes, "seconds": round(time.monotonic() - started)}
        result["ok"] = is_ok(result)
        results.update(file, **result)
        print(*_summary(result), f"The whole result is in {file}. It took {result['seconds']} s.", sep="\n", flush=True)
    raise SystemExit(0 if result["ok"] else 1)


if __name__ == "__main__":
    main()
