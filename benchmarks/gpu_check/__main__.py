"""Runs the GPU tests and the GPU benchmark within ten minutes, and writes one JSON result."""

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
from xml.etree import ElementTree

from benchmarks.gpu_check import wheels
from benchmarks.run import table

_SECONDS = 570
_TESTS_SECONDS = 240
# The benchmark begins no measurement this close to the end.
_MEASUREMENT_SECONDS = 45
# A CPU with few cores needs longer for the same tests.
_CPU_FACTOR = 3
_AIMS = "The aims are 1.2 for ours / baseline, and 0.95 for ours / synthetic."
_VERSIONS = """
import json, os, pandas, pytest, timm, torch, torchvision, xdist, hypothesis, pytest_timeout
import sparkdl_sync.worker.entries
print(json.dumps({"torch": torch.__version__, "cuda": torch.version.cuda, "cores": len(os.sched_getaffinity(0))}))
"""


class Check:
    def __init__(self, device: str, scratch: Path) -> None:
        self._device = device
        self._scratch = scratch
        self._factor = _CPU_FACTOR if device == "cpu" else 1
        self._deadline = time.monotonic() + self._factor * _SECONDS
        paths = [str(scratch / "packages"), str(wheels.ROOT), os.environ.get("PYTHONPATH")]
        self._environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(filter(None, paths)),
            "PYTHONUNBUFFERED": "1",
            # What a stopped step leaves behind is then removed with the rest.
            "TMPDIR": str(scratch),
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

    def tests(self, cores: int) -> dict[str, Any]:
        report = self._scratch / "tests.xml"
        processes = min(max(cores // 3, 2), 5)
        words = ["-m", "pytest", "tests/gpu", f"-n{processes}", "--dist=worksteal", "--tb=short", "-q"]
        code, _ = self._run([*words, "-p", "no:cacheprovider", f"--junitxml={report}"], self._factor * _TESTS_SECONDS)
        result: dict[str, Any] = {"exit_code": code, "passed": {}, "failed": {}, "skipped": {}}
        for case in ElementTree.parse(report).iter("testcase") if report.exists() else ():
            if not (name := case.get("name")):  # It was running when the time ran out.
                continue
            if faults := [*case.findall("failure"), *case.findall("error")]:
                result["failed"][name] = (faults[0].text or "")[-3000:]
            elif (skipped := case.find("skipped")) is not None:
                result["skipped"][name] = skipped.get("message")
            else:
                result["passed"][name] = f"{float(case.attrib['time']):.1f} s"
        return result

    def benchmark(self) -> dict[str, Any]:
        left = self._deadline - time.monotonic()
        name = "gpu" if self._device == "cuda" else "gpu-rehearsal"
        code, output = self._run(
            ["benchmarks/run.py", name, "--json", f"--seconds={left - _MEASUREMENT_SECONDS}"], left
        )
        if not output:
            return {"errors": {name: f"It ended with the code {code} and no result; the output says why."}}
        result: dict[str, Any] = json.loads(output.splitlines()[-1])
        return result

    def _run(self, words: list[str], seconds: float) -> tuple[int, str]:
        """Run Python, and give its exit code and any JSON. When the time is up, it is interrupted and then killed."""
        with tempfile.TemporaryFile("w+") as output:
            process = subprocess.Popen(
                [sys.executable, *words],
                cwd=wheels.ROOT,
                env=self._environment,
                stdout=output if "--json" in words else sys.stderr,
                start_new_session=True,
            )
            try:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(seconds)
                process.send_signal(signal.SIGINT)
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(10)
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
            output.seek(0)
            return process.wait(), output.read()


def _gpus() -> list[str]:
    query = ["nvidia-smi", "--query-gpu=name,memory.total,driver_version", "--format=csv,noheader"]
    try:
        return subprocess.run(query, capture_output=True, text=True, timeout=30, check=True).stdout.splitlines()
    except (OSError, subprocess.SubprocessError):
        return []


def _refuse(message: str) -> None:
    print(message, file=sys.stderr)
    raise SystemExit(2)


def _summary(result: dict[str, Any]) -> list[str]:
    tests = result["tests"]
    benchmark = result["benchmark"]
    lines = [f"Tests: {len(tests['passed'])} passed, {len(tests['failed'])} failed, {len(tests['skipped'])} skipped."]
    lines += [f"  failed: {name}" for name in tests["failed"]]
    if tests["exit_code"] and not tests["failed"]:
        lines.append(f"  pytest did not finish: its exit code is {tests['exit_code']}.")
    lines += table(benchmark) if "medians" in benchmark else benchmark["errors"].values()
    return [*lines, _AIMS if result["device"] == "cuda" else "These are a CPU's figures, at a smaller size."]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu rehearses the check")
    parser.add_argument("--out", type=Path, default=Path(), help="the folder for the result")
    options = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that what it started is ended too.
    started = time.monotonic()
    gpus = _gpus()
    if options.device == "cuda" and not gpus:
        _refuse("There is no GPU here: nvidia-smi shows none. To rehearse on the CPU: make gpu-check DEVICE=cpu")
    options.out.mkdir(parents=True, exist_ok=True)
    file = options.out / time.strftime("gpu-check-%Y%m%d-%H%M%S.json")
    with tempfile.TemporaryDirectory(prefix="gpu-check-") as scratch:
        check = Check(options.device, Path(scratch))
        result: dict[str, Any] = {"device": options.device, "machine": {"gpus": gpus} | check.machine()}
        result["tests"] = check.tests(result["machine"]["cores"])
        file.write_text(json.dumps(result, indent=2))  # In case the machine is taken away.
        result["benchmark"] = check.benchmark()
    result["seconds"] = round(time.monotonic() - started)
    result["ok"] = result["tests"]["exit_code"] == 0 and not result["benchmark"]["errors"]
    file.write_text(json.dumps(result, indent=2))
    print(*_summary(result), f"The whole result is in {file}. It took {result['seconds']} s.", sep="\n")
    raise SystemExit(0 if result["ok"] else 1)


if __name__ == "__main__":
    main()
