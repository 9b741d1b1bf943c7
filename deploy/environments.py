"""Further Python environments for tests and benchmarks, each from its lock in requirements/."""

from __future__ import annotations

import fcntl
import subprocess
import sys
import sysconfig
import zlib
from pathlib import Path


def other_python(name: str) -> Path:
    """Its interpreter. It is built on first use."""
    Path(sys.prefix, "others").mkdir(exist_ok=True)
    requirements = Path(__file__).resolve().parents[1] / "requirements" / f"{name}.txt"
    folder = Path(sys.prefix, "others", f"{name}-{zlib.crc32(requirements.read_bytes()):08x}")
    with Path(sys.prefix, "others", f"{name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "ready").exists():
            _build(folder, requirements)
    return folder / "bin" / "python"


def _build(folder: Path, requirements: Path) -> None:
    uv = Path(sys.executable).parent / "uv"
    subprocess.run([uv, "venv", "--quiet", "--clear", "--python", sys.executable, folder], check=True)
    install = ["pip", "install", "--quiet", "--compile-bytecode", "--no-deps"]
    subprocess.run([uv, *install, "--python", folder, "-r", requirements], check=True)
    # What is not in its lock, such as torch, Horovod and this package, is borrowed from this environment.
    borrowed = f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})\n"
    (next(folder.glob("lib/*/site-packages")) / "borrowed.pth").write_text(borrowed)
    (folder / "ready").touch()
