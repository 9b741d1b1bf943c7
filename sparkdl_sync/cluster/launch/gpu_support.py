"""Judges whether a build of torch can compute on a GPU, from what sparkdl_sync.engine.comm.cuda_report prints."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

Report = Mapping[str, Any]
Version = tuple[int, ...]

# The oldest NVIDIA driver for each major version of CUDA. It also runs the later minor versions.
_OLDEST_DRIVER = {11: 450, 12: 525, 13: 580}
_CUDA_12_BUILD = "a CUDA 12 build (`pip install torch==2.7.1 torchvision==0.22.1`)"
_CUDA_12_OLDEST_GPU = (5, 0)
_ARCHITECTURE = re.compile(r"(?P<kind>sm|compute)_(?P<major>\d+)(?P<minor>\d)(?P<suffix>[af]?)")


def obstacle(report: Report) -> str | None:
    """Say why torch cannot use the GPU and what to do about it, or give None if it can."""
    return _why_no_device(report) if "error" in report else _why_no_kernels(report)


def _why_no_device(report: Report) -> str:
    """Explain why torch could not open the GPU."""
    if "torch_cuda" not in report:
        return f"Asking torch about it failed: {report['error']}\nMend the node's torch or driver, or set device=cpu."
    if report["torch_cuda"] is None:
        return f"That torch is built without CUDA. Install PyPI's torch for Linux, {_CUDA_12_BUILD}, or set device=cpu."
    needed = _version(report["torch_cuda"])[0]
    if report["driver_cuda"] is None:
        return f"The node has no NVIDIA driver: libcuda.so.1 does not load. {_driver_fix(needed)}"
    if _version(report["driver_cuda"])[0] < needed:
        return (
            f"The NVIDIA driver is too old: it supports CUDA {report['driver_cuda']}, "
            f"and torch is built for CUDA {report['torch_cuda']}. {_driver_fix(needed)}"
        )
    return f"torch says: {report['error']}\nCheck that nvidia-smi shows this GPU in a container, or set device=cpu."


def _driver_fix(cuda_major: int) -> str:
    """Name the driver that a major version of CUDA needs, and the way to do with an older one."""
    if cuda_major in _OLDEST_DRIVER:
        fix = f"Install driver {_OLDEST_DRIVER[cuda_major]} or newer"
    else:
        fix = f"Install a driver for CUDA {cuda_major}"
    if cuda_major > 12:
        fix += f", or use driver {_OLDEST_DRIVER[12]} or newer with {_CUDA_12_BUILD}"
    return f"{fix}, or set device=cpu."


def _why_no_kernels(report: Report) -> str | None:
    """Explain why none of torch's kernels runs on the GPU, or give None if some do."""
    capability = tuple(report["capability"])
    built = [match for name in report["architectures"] if (match := _ARCHITECTURE.fullmatch(name))]
    fitting = {architecture["kind"] for architecture in built if _fits(architecture, capability)}
    if not built or "sm" in fitting:
        return None
    gpu = f"{report['name']} (compute capability {capability[0]}.{capability[1]})"
    if "compute" in fitting:
        return _why_no_ptx(report, gpu)
    if capability < _CUDA_12_OLDEST_GPU:
        fix = "Use a newer GPU"
    elif capability < min(map(_capability, built)):
        fix = f"Install {_CUDA_12_BUILD}"
    else:
        fix = "Install a newer torch that has them"
    return f"It has no kernels for the {gpu}, only for {', '.join(report['architectures'])}. {fix}, or set device=cpu."


def _why_no_ptx(report: Report, gpu: str) -> str | None:
    """Explain why the driver cannot compile torch's PTX, or give None. It knows none newer than its own CUDA."""
    if report["driver_cuda"] is None or _version(report["driver_cuda"]) >= _version(report["torch_cuda"]):
        return None
    return (
        f"It has only PTX for the {gpu}, which a driver for CUDA {report['driver_cuda']} cannot compile. "
        f"Install a driver for CUDA {report['torch_cuda']} or newer, or set device=cpu."
    )


def _fits(architecture: re.Match[str], capability: Version) -> bool:
    """Tell whether code for an architecture, such as sm_80 or compute_90, runs on a GPU.

    A binary (sm) runs on the later GPUs of its own major version, and PTX (compute) on all later GPUs.
    The suffix "a" confines either to one capability, and "f" to one major version.
    """
    target = _capability(architecture)
    if architecture["suffix"] == "a":
        return capability == target
    if architecture["kind"] == "compute" and not architecture["suffix"]:
        return capability >= target
    return capability >= target and capability[0] == target[0]


def _capability(architecture: re.Match[str]) -> Version:
    return int(architecture["major"]), int(architecture["minor"])


def _version(text: str) -> Version:
    return tuple(int(part) for part in text.split(".")[:2])
