import os
import shutil
import subprocess
import sys

from tests.support import ROOT


def test_without_a_gpu_the_check_says_so_before_it_needs_any_package(tmp_path):
    (tmp_path / "python").write_text(f'#!/bin/sh\nexec "{sys.executable}" -S "$@"\n')
    (tmp_path / "python").chmod(0o755)
    line = [shutil.which("make"), "gpu-check", "PYTHON=python", f"OUT={tmp_path}"]
    done = subprocess.run(line, cwd=ROOT, env={"PATH": os.fspath(tmp_path)}, capture_output=True, text=True)
    assert done.returncode == 2
    assert done.stderr.startswith("There is no GPU here")
    assert list(tmp_path.glob("*.json")) == []
