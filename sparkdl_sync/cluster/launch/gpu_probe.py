"""What a task that is to compute on a GPU finds out about it, before its worker starts."""

from __future__ import annotations

import json
import subprocess
import sys
from collections.abc import Mapping

from sparkdl_sync.cluster.launch import gpu_support
from sparkdl_sync.cluster.launch.gpu_support import Report

# Importing torch from a cold network disk can take minutes. The other tasks wait for twice as long.
_REPORT_SECONDS = 300
# By CUDA_VISIBLE_DEVICES. Spark reuses a task's Python process, so a relaunch need not import torch again.
_good_reports: dict[str, Report] = {}


def cuda_report(environment: Mapping[str, str]) -> Report:
    """Give torch's report on the GPU of a worker with this environment.

    A bad report is not remembered, because the fault may be mended.
    """
    devices = environment["CUDA_VISIBLE_DEVICES"]
    if devices in _good_reports:
        return _good_reports[devices]
    report = _ask_torch(environment)
    if gpu_support.obstacle(report) is None:
        _good_reports[devices] = report
    return report


def _ask_torch(environment: Mapping[str, str]) -> Report:
    """Run the reporting program. If it gives no report, the result holds only an error."""
    try:
        process = subprocess.run(
            [sys.executable, "-m", "sparkdl_sync.engine.comm.cuda_report"],
            env=environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=_REPORT_SECONDS,
        )
    except subprocess.TimeoutExpired:
        return {"error": f"there was no answer within {_REPORT_SECONDS} s."}
    # Libraries may print lines of their own.
    for line in process.stdout.splitlines():
        if line.startswith('{"torch_cuda":'):
            return dict(json.loads(line))
    last_words = process.stderr.strip().rpartition("\n")[2]
    return {"error": last_words or f"Python exited with code {process.returncode}."}
