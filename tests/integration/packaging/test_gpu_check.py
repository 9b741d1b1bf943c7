import contextlib
import os
import shutil
import signal
import subprocess
import sys

import pytest

from benchmarks.gpu_check import results, timing
from benchmarks.gpu_check.__main__ import is_ok
from benchmarks.speed.contest import Contest
from tests.support import ROOT, wait_until

TESTS = """
import time, pytest

@pytest.mark.parametrize("case", [1, 2])
def test_passes(case): pass

def test_fails(): assert "this" == "that"

def test_lacks_a_library(): pytest.importorskip("no_such_library")

def test_hangs(): time.sleep(600)
"""


def test_without_a_gpu_the_check_says_so_before_it_needs_any_package(tmp_path):
    (tmp_path / "python").write_text(f'#!/bin/sh\nexec "{sys.executable}" -S "$@"\n')
    (tmp_path / "python").chmod(0o755)
    line = [shutil.which("make"), "gpu-check", "PYTHON=python", f"OUT={tmp_path}"]
    done = subprocess.run(line, cwd=ROOT, env={"PATH": os.fspath(tmp_path)}, capture_output=True, text=True)
    assert done.returncode == 2
    assert done.stderr.startswith("There is no GPU here")
    assert list(tmp_path.glob("*.json")) == []


def test_a_kill_leaves_the_tests_that_ended_and_names_the_others(tmp_path):
    (tmp_path / "test_some.py").write_text(TESTS)
    file = tmp_path / "result.json"
    results.update(file, device="cpu")
    line = [sys.executable, "-m", "pytest", "-n1", "-p", "benchmarks.gpu_check.testing", f"--results={file}"]
    variables = os.environ | {"PYTHONPATH": str(ROOT)}
    with subprocess.Popen(line, cwd=tmp_path, env=variables, start_new_session=True) as process:
        try:
            wait_until(lambda: results.read(file).get("tests", {}).get("skipped"))
        finally:
            os.killpg(process.pid, signal.SIGKILL)
    result = results.read(file)
    assert result["device"] == "cpu"
    assert {outcome: [name.partition("::")[2] for name in names] for outcome, names in result["tests"].items()} == {
        "passed": ["test_passes[1]"],
        "failed": ["test_fails"],
        "skipped": ["test_lacks_a_library"],
        "unfinished": ["test_hangs", "test_passes[2]"],
    }
    assert "'this' == 'that'" in result["tests"]["failed"]["test_some.py::test_fails"]


@pytest.mark.parametrize(("ends_at", "is_enough"), [("synthetic", False), ("further", True)])
def test_each_measurement_is_written_before_the_next_and_only_the_main_ones_must_have_time(
    ends_at, is_enough, tmp_path, monkeypatch
):
    def killed():
        raise SystemExit

    sides = {"ours": lambda: 6, "baseline": lambda: 3, "synthetic": lambda: 8, "further": lambda: 1} | {ends_at: killed}
    monkeypatch.setattr("benchmarks.speed.gpu.on_gpu", lambda _: contextlib.nullcontext(Contest("images/s", sides)))
    with pytest.raises(SystemExit):
        timing.record("gpu", 60, tmp_path / "result.json")
    result = results.read(tmp_path / "result.json")
    assert result["benchmark"]["ratio"] == 2
    assert is_ok(result | {"exit_codes": {"tests": 0, "benchmark": None}}) == is_enough
    assert not is_ok(result | {"exit_codes": {"tests": None, "benchmark": None}})
