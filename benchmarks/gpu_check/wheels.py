"""Gathers the small packages that a bare GPU machine may lack, and installs them there for one check."""

from __future__ import annotations

import argparse
import importlib.util
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
FOLDER = ROOT / ".gpu-wheels"
# The machine itself must have torch, torchvision, timm, numpy, pandas, pyarrow, Pillow, safetensors and pytest.
# Without transformers or Lightning, their tests are skipped.
_PACKAGES = (
    "annotated-types braceexpand cffi charset-normalizer cloudpickle cryptography execnet hypothesis jinja2 markupsafe "
    "joblib psutil pycparser pydantic pydantic-core pytest-timeout pytest-xdist pyyaml simplejpeg sortedcontainers "
    "tqdm typing-extensions typing-inspection"
).split()
# A machine that has these has the releases that suit its transformers.
_SPARES = ["accelerate", "peft"]
_C_LIBRARIES = ("manylinux_2_28", "manylinux_2_27", "manylinux_2_17", "manylinux2014", "manylinux2010")


def gather(python: str, processor: str) -> Path:
    """Download the locked versions, into a folder for that Python."""
    folder = FOLDER / f"python{python}-{processor}"
    target = ["--python-version", python, *(f"--platform={name}_{processor}" for name in _C_LIBRARIES)]
    locked = ["--constraint", str(ROOT / "requirements" / "main.txt")]
    for outdated in folder.glob("*.whl"):
        outdated.unlink()
    _pip("download", "--no-deps", "--only-binary=:all:", *target, *locked, "--dest", str(folder), *_PACKAGES, *_SPARES)
    return folder


def install(target: Path, processor: str) -> list[str]:
    """Install the wheels that were gathered for this Python, if there are any, and give their names."""
    folder = FOLDER / f"python{sys.version_info.major}.{sys.version_info.minor}-{processor}"
    present = [name for name in _SPARES if importlib.util.find_spec(name)]
    wheels = [wheel for wheel in sorted(folder.glob("*.whl")) if wheel.name.partition("-")[0] not in present]
    if wheels:
        _pip("install", "--no-index", "--no-deps", "--target", str(target), *map(str, wheels))
    return [wheel.name for wheel in wheels]


def _pip(*words: str) -> None:
    quiet = ["--quiet", "--disable-pip-version-check"]
    if subprocess.call([sys.executable, "-m", "pip", *words, *quiet], stdout=sys.stderr):
        raise SystemExit(f"pip {words[0]} failed in {sys.executable}; its message is above.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", default="3.12", help="the GPU machine's version of Python")
    parser.add_argument("--processor", default="x86_64", help="or aarch64")
    options = parser.parse_args()
    folder = gather(options.python, options.processor)
    megabytes = sum(wheel.stat().st_size for wheel in folder.iterdir()) / 1e6
    print(f"{folder} has {megabytes:.1f} MB of wheels. Copy it to the GPU machine with the checkout.")


if __name__ == "__main__":
    main()
