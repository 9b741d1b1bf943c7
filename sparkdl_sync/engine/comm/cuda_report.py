"""A program that prints, as one line of JSON, what torch and the NVIDIA driver say about the first visible GPU.

A task runs it in a process of its own, because a task must neither import torch nor start CUDA.
"""

from __future__ import annotations

import ctypes
import json
from typing import Any

import torch

from sparkdl_sync.errors import first_line
from sparkdl_sync.torch_private import compiled_architectures


def report() -> dict[str, Any]:
    """Describe torch's build and the driver, and give either the GPU's name and capability or torch's error."""
    architectures = compiled_architectures() if torch.version.cuda else []
    build = {"torch_cuda": torch.version.cuda, "driver_cuda": _driver_cuda(), "architectures": architectures}
    try:
        device = torch.cuda.get_device_properties(0)
    except Exception as error:  # Its class depends on the build and on the fault.
        return build | {"error": first_line(error)}
    return build | {"name": device.name, "capability": [device.major, device.minor]}


def _driver_cuda() -> str | None:
    """Give the newest CUDA version that the driver supports, or None if there is no driver.

    The library is asked, and not nvidia-smi, so that a forward-compatibility package counts.
    """
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    version = ctypes.c_int()
    if driver.cuDriverGetVersion(ctypes.byref(version)) != 0:
        return None
    return f"{version.value // 1000}.{version.value % 1000 // 10}"


if __name__ == "__main__":
    print(json.dumps(report()))
