"""Lists the C and C++ headers that torch.compile needs on a node."""

from __future__ import annotations

import os
import re
from pathlib import Path

_INCLUDE = re.compile(rb'#\s*include\s*[<"]([\w./-]+)[>"]')
# These parts of torch's compiler write the C++ of CPU kernels. Its C++ wrappers are off unless asked for.
_KERNEL_WRITERS = (
    "cpu_vec_isa.py",
    "codegen/cpp.py",
    "codegen/cpp_prefix.h",
    "codegen/cpp_*template.py",
    "codegen/cpp_micro_gemm.py",
)


def of_python(include: Path, multiarch: str | None) -> dict[str, Path]:
    """Return Python's headers by their names within the folder `include`, or nothing if it has none."""
    found = {str(file.relative_to(include)): file for file in include.rglob("*.h")}
    if multiarch:
        # Debian's pyconfig.h only includes the real one, which lies in a folder for the processor.
        real = include.parent / multiarch / include.name / "pyconfig.h"
        if real.exists():
            found["pyconfig.h"] = real
    return found


def of_torch(torch: Path) -> dict[str, Path]:
    """Return the headers that compiled CPU kernels can include, by their names within torch's `include` folder.

    torch has thousands of others, and YARN is slow to unpack small files. Every `#include` is followed,
    whatever `#if` it stands under, so the result serves any processor.
    """
    include = torch / "include"
    pending = [file for pattern in _KERNEL_WRITERS for file in (torch / "_inductor").glob(pattern)]
    found: dict[str, Path] = {}
    while pending:
        for header in _included_by(pending.pop(), include):
            name = str(header.relative_to(include))
            if name not in found:
                found[name] = header
                pending.append(header)
    return found


def _included_by(file: Path, include: Path) -> list[Path]:
    """List the headers within the folder `include` that `file` names, beside itself or from the top."""
    headers = []
    for name in _INCLUDE.findall(file.read_bytes()):
        for folder in (file.parent, include):
            header = Path(os.path.normpath(folder / name.decode()))
            if header.is_file() and header.is_relative_to(include):
                headers.append(header)
    return headers
