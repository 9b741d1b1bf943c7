"""Builds Horovod against the installed torch, and caches the wheel.

Horovod's last release forces C++14, which current torch's headers reject, so `pip install horovod`
fails. The source release is patched before it is built.
"""

from __future__ import annotations

import hashlib
import importlib.util
import os
import platform
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from sparkdl_sync.cluster.provision import cuda_toolkit, horovod_patches
from sparkdl_sync.cluster.provision.cuda_toolkit import TorchCuda
from sparkdl_sync.engine.comm.certificates import HOROVOD_TLS_TAG
from sparkdl_sync.errors import SparkdlError, UsageError
from sparkdl_sync.resources import cache_folder

VERSION = "0.28.1"
_SOURCE_SHA256 = "92a43f5a94c43907a56805bad15f19700c62ffc83b7ca483f9e104e229f67ef0"
# Raise this when a patch or a build flag changes, so that cached wheels are built again.
_REVISION = 3
_BUILD_TOOLS = ("setuptools>=70.1", "cmake>=3.18,<5")


@dataclass(frozen=True)
class Nccl:
    """Describes an NCCL build: the CUDA that it must match, and the toolkit that compiles it."""

    cuda: TorchCuda
    toolkit: Path | None  # None if NVIDIA's packaged compiler is to be fetched


def install(say: Callable[[str], None], *, force: bool = False, nccl: bool = False) -> None:
    """Make `horovod.torch` importable in this environment, building it only when needed."""
    torch = metadata.distribution("torch")
    cuda = cuda_toolkit.torch_cuda(Path(str(torch.locate_file(""))))
    installed = _installed_version()
    with_nccl = choose_nccl(cuda, installed, say, asked=nccl)
    tag = build_tag(torch.version, with_nccl.cuda.version if with_nccl else None)
    name = f"Horovod {VERSION} with NCCL" if with_nccl else f"Horovod {VERSION}"
    if not force and installed == f"{VERSION}+{tag}":
        say(f"{name} is already built for this torch.")
        return
    if importlib.util.find_spec("pip") is None:
        raise UsageError(f"This environment has no pip. Add it with: {sys.executable} -m ensurepip")
    folder = cache_folder() / "horovod" / f"{sysconfig.get_config_var('SOABI')}-{'-'.join(platform.libc_ver())}-{tag}"
    folder.mkdir(parents=True, exist_ok=True)
    log = folder / "build.log"
    wheel = None if force else next(folder.glob("horovod-*.whl"), None)
    if wheel is None:
        _require_toolchain()
        say(f"Building {name}; this takes a few minutes, once. Log: {log}")
        log.unlink(missing_ok=True)
        wheel = _build(folder, tag, with_nccl, log)
    _pip(["install", "--no-deps", "--force-reinstall", str(wheel)], log)
    built = "nccl_built" if with_nccl else "gloo_built"
    _run([sys.executable, "-c", f"import horovod.torch as hvd; assert hvd.{built}()"], log)
    say(f"Installed {name} from {wheel}")


def choose_nccl(
    cuda: TorchCuda | None, installed: str | None, say: Callable[[str], None], *, asked: bool
) -> Nccl | None:
    """Decide whether to build with NCCL, and with which toolkit. Return None for a Gloo build.

    NCCL is chosen if it is asked for, if the `installed` version of Horovod has it, or if this machine has
    a toolkit that suits torch.
    """
    if cuda is None and asked:
        raise UsageError("--nccl needs a torch that was built with CUDA, and this one was not. Install one that was.")
    if cuda is None:
        return None
    wanted = asked or ".nccl." in (installed or "")
    toolkit = cuda_toolkit.system_home()
    if toolkit is None:
        return Nccl(cuda, None) if wanted else None
    problem = cuda_toolkit.mismatch(toolkit, cuda)
    if problem is None:
        return Nccl(cuda, toolkit)
    if wanted:
        say(f"{problem}, so it is not used.")
        return Nccl(cuda, None)
    say(f"Warning: {problem}, so Horovod gets no NCCL. For NCCL, run: sparkdl-sync install-horovod --nccl")
    return None


def build_tag(torch_version: str, cuda_version: str | None) -> str:
    """Return the wheel's local version, which names everything in the environment that the binary depends on.

    A Gloo build has no `cuda_version`.
    """
    kind = f"nccl.cuda{cuda_version}" if cuda_version else "gloo"
    chosen = [os.environ.get(name) for name in ("HOROVOD_BUILD_CUDA_CC_LIST", "HOROVOD_NCCL_HOME")]
    if cuda_version and any(chosen):
        kind += f".own{hashlib.sha256(ascii(chosen).encode()).hexdigest()[:8]}"
    return f"torch{torch_version.replace('+', '.')}.{kind}.{HOROVOD_TLS_TAG}.r{_REVISION}".lower()


def _build(folder: Path, tag: str, nccl: Nccl | None, log: Path) -> Path:
    """Build a wheel in a temporary folder, and put it in `folder` once it is whole."""
    with tempfile.TemporaryDirectory(prefix="horovod-build-") as scratch_name:
        scratch = Path(scratch_name)
        tools = scratch / "tools"
        env = _build_environment(tools)
        patches = horovod_patches.for_every_build(metadata.version("torch"))
        if nccl:
            toolkit = nccl.toolkit or _fetch_toolkit(nccl.cuda, scratch, log)
            env |= nccl_environment(nccl.cuda, toolkit, scratch)
            patches += horovod_patches.for_nccl(_library_folders(nccl.cuda))
        else:
            patches += horovod_patches.for_gloo()
        _pip(["install", "--target", str(tools), *_BUILD_TOOLS], log)
        source = _fetch_source(scratch, env, log)
        horovod_patches.apply(patches, source)
        env["HOROVOD_LOCAL_VERSION"] = tag
        _pip(["wheel", "-v", "--no-deps", "--no-build-isolation", "-w", scratch_name, str(source)], log, env)
        built = next(scratch.glob("horovod-*.whl"))
        partial = folder / f".{os.getpid()}.partial"
        shutil.copyfile(built, partial)
        return partial.replace(folder / built.name)


def _fetch_toolkit(cuda: TorchCuda, scratch: Path, log: Path) -> Path:
    target = scratch / "cuda"
    _pip(["install", "--target", str(target), cuda_toolkit.requirement(cuda)], log)
    return cuda_toolkit.complete_packaged(target, cuda)


def _fetch_source(scratch: Path, env: Mapping[str, str], log: Path) -> Path:
    options = ["--no-deps", "--no-binary", "horovod", "--no-build-isolation", "-d", str(scratch)]
    _pip(["download", *options, f"horovod=={VERSION}"], log, env)
    archive = scratch / f"horovod-{VERSION}.tar.gz"
    if hashlib.sha256(archive.read_bytes()).hexdigest() != _SOURCE_SHA256:
        raise SparkdlError(f"{archive.name} is not Horovod's published release. Check pip's index settings.")
    with tarfile.open(archive) as tar:
        tar.extraction_filter = getattr(tarfile, "data_filter", None)
        tar.extractall(scratch)
    return scratch / f"horovod-{VERSION}"


def _build_environment(tools: Path) -> dict[str, str]:
    return {
        "MAKEFLAGS": f"-j{min(os.cpu_count() or 1, 16)}",
        **os.environ,
        "PYTHONPATH": os.pathsep.join(filter(None, [str(tools), os.environ.get("PYTHONPATH")])),
        "HOROVOD_CMAKE": str(tools / "cmake" / "data" / "bin" / "cmake"),
        # cmake 4 refuses the minimum version that Horovod's bundled libraries declare.
        "CMAKE_POLICY_VERSION_MINIMUM": "3.5",
        "HOROVOD_WITH_PYTORCH": "1",
        "HOROVOD_WITH_GLOO": "1",
        "HOROVOD_WITHOUT_MPI": "1",
        "HOROVOD_WITHOUT_TENSORFLOW": "1",
        "HOROVOD_WITHOUT_MXNET": "1",
    }


def nccl_environment(cuda: TorchCuda, toolkit: Path, scratch: Path) -> dict[str, str]:
    """Return the variables for an NCCL build. It uses torch's own NCCL, unless HOROVOD_NCCL_HOME names another."""
    env = {
        "CUDA_HOME": str(toolkit),
        "HOROVOD_CUDA_HOME": str(toolkit),
        "HOROVOD_GPU_OPERATIONS": "NCCL",
        "HOROVOD_NCCL_LINK": "SHARED",
    }
    if cuda.architectures and "HOROVOD_BUILD_CUDA_CC_LIST" not in os.environ:
        # Horovod would otherwise compile for every GPU that nvcc knows, also those on which torch cannot run.
        env["HOROVOD_BUILD_CUDA_CC_LIST"] = ",".join(map(str, cuda.architectures))
    nccl = cuda.packages / "nvidia/nccl"
    if "HOROVOD_NCCL_HOME" not in os.environ and (nccl / "lib/libnccl.so.2").exists():
        # pip's NCCL lacks the unversioned name that the linker looks for.
        (scratch / "libnccl.so").symlink_to(nccl / "lib/libnccl.so.2")
        env["HOROVOD_NCCL_INCLUDE"] = str(nccl / "include")
        env["HOROVOD_NCCL_LIB"] = str(scratch)
    return env


def _library_folders(cuda: TorchCuda) -> list[str]:
    """List where the built library finds torch, NCCL and the CUDA runtime, wherever the environment is moved."""
    runtime = f"cu{cuda.major}" if cuda.major >= 13 else "cuda_runtime"
    packages = ["torch", "nvidia/nccl", f"nvidia/{runtime}"]
    folders = [f"$ORIGIN/../../{package}/lib" for package in packages]
    if own_nccl := os.environ.get("HOROVOD_NCCL_HOME"):
        folders.append(f"{own_nccl}/lib")
    return folders


def _require_toolchain() -> None:
    missing = []
    compiler = next(filter(None, map(shutil.which, (os.environ.get("CXX", "c++"), "g++", "clang++"))), None)
    if compiler is None:
        missing.append("a C++ compiler (package g++ or gcc-c++)")
    elif not _finds_openssl(compiler):
        missing.append("OpenSSL's headers (package libssl-dev or openssl-devel, or a folder in OPENSSL_ROOT_DIR)")
    if not shutil.which("make"):
        missing.append("make")
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        missing.append("Python's headers (package python3-dev or python3-devel)")
    if missing:
        raise UsageError(
            f"Building Horovod needs {' and '.join(missing)}. "
            "Install what is missing, or train without Horovod: backend=torch."
        )


def _finds_openssl(compiler: str) -> bool:
    """Tell whether OpenSSL's headers are where CMake will look for them."""
    roots = filter(None, map(os.environ.get, ("OPENSSL_ROOT_DIR", "CONDA_PREFIX")))
    command = [compiler, *(f"-I{root}/include" for root in roots), "-E", "-x", "c++", "-"]
    return subprocess.run(command, input=b"#include <openssl/ssl.h>", capture_output=True, check=False).returncode == 0


def _installed_version() -> str | None:
    try:
        return metadata.version("horovod")
    except metadata.PackageNotFoundError:
        return None


def _pip(arguments: Sequence[str], log: Path, env: Mapping[str, str] | None = None) -> None:
    _run([sys.executable, "-m", "pip", *arguments], log, env)


def _run(command: Sequence[str], log: Path, env: Mapping[str, str] | None = None) -> None:
    with log.open("ab") as output:
        code = subprocess.call(command, env=env, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
    if code:
        tail = "\n".join(log.read_text(errors="replace").splitlines()[-30:])
        raise SparkdlError(
            f"Installing Horovod failed:\n{tail}\n\nThe whole log is {log}. "
            "Training also works without Horovod: backend=torch."
        )
