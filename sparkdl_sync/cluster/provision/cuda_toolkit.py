"""Finds or fetches a CUDA toolkit that suits the installed torch, without importing torch."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

from sparkdl_sync.errors import UsageError

# NVIDIA's nvcc packages for earlier releases hold only the assembler, ptxas.
_FIRST_PACKAGED_MAJOR = 13


@dataclass(frozen=True)
class TorchCuda:
    """Describes the CUDA that a torch was built with."""

    version: str  # such as "13.2"
    architectures: tuple[int, ...]  # such as 90 for sm_90; empty if torch does not say
    packages: Path  # the folder that holds torch and NVIDIA's libraries

    @property
    def major(self) -> int:
        """Return the major version, within which CUDA's libraries are compatible."""
        return int(self.version.partition(".")[0])


def torch_cuda(packages: Path) -> TorchCuda | None:
    """Read which CUDA the torch in `packages` was built with. Return None if it has no CUDA."""
    facts = (packages / "torch/version.py").read_text()
    version = re.search(r"^cuda\b.*= ['\"](\d+\.\d+)", facts, re.MULTILINE)
    if version is None:
        return None
    settings = packages / "torch/include/ATen/cuda/CUDAConfig.h"
    architectures = _architectures(settings.read_text()) if settings.exists() else ()
    return TorchCuda(version[1], architectures, packages)


def system_home() -> Path | None:
    """Return the folder of this machine's own toolkit, if it has one."""
    homes = []
    if named := os.environ.get("CUDA_HOME"):
        homes.append(Path(named))
    if on_path := shutil.which("nvcc"):
        homes.append(Path(on_path).resolve().parents[1])
    homes.append(Path("/usr/local/cuda"))
    return next((home for home in homes if (home / "bin/nvcc").exists()), None)


def mismatch(home: Path, cuda: TorchCuda) -> str | None:
    """Say why the toolkit in `home` cannot build for this torch. Return None if it can."""
    nvcc = home / "bin/nvcc"
    release = re.search(r"release ((\d+)\.\d+)", _output(nvcc, "--version"))
    if release is None:
        return f"{nvcc} does not tell its version"
    if int(release[2]) != cuda.major:
        return f"{nvcc} is CUDA {release[1]}, but torch was built with CUDA {cuda.version}"
    supported = _architectures(_output(nvcc, "--list-gpu-code"))
    lacking = [f"sm_{number}" for number in cuda.architectures if number not in supported]
    if lacking:
        return f"{nvcc} is CUDA {release[1]}, which cannot compile for torch's {', '.join(lacking)}"
    return None


def requirement(cuda: TorchCuda) -> str:
    """Return the pip requirement for NVIDIA's packaged compiler, in torch's version of CUDA."""
    if cuda.major < _FIRST_PACKAGED_MAJOR:
        raise UsageError(
            f"torch was built with CUDA {cuda.version}, and NVIDIA packages nvcc for pip only from CUDA "
            f"{_FIRST_PACKAGED_MAJOR} on. Install a CUDA {cuda.version} toolkit, and set CUDA_HOME to its folder."
        )
    return f"cuda-toolkit[nvcc,cudart,cccl]=={cuda.version}.*"


def complete_packaged(target: Path, cuda: TorchCuda) -> Path:
    """Make the packages that pip put in `target` usable as a toolkit, and return the toolkit's folder."""
    home = target / f"nvidia/cu{cuda.major}"
    # A wheel cannot hold links, so it lacks the unversioned name that the linker looks for.
    (home / "lib/libcudart.so").symlink_to(f"libcudart.so.{cuda.major}")
    # The nvcc of some releases looks for its libraries in lib64, where a system's toolkit has them.
    (home / "lib64").symlink_to("lib")
    return home


def _architectures(text: str) -> tuple[int, ...]:
    return tuple(sorted({int(number) for number in re.findall(r"\bsm_(\d+)", text)}))


def _output(nvcc: Path, option: str) -> str:
    try:
        return subprocess.run([nvcc, option], capture_output=True, text=True, check=False).stdout
    except OSError:
        return ""
