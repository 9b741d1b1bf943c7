"""Lists the files of relocatable copies of this Python, with its libraries and packages, and of this machine's Java.

Nodes need no Python of their own, only a C library at least as new as this machine's.
"""

from __future__ import annotations

import fnmatch
import json
import os
import re
import site
import subprocess
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Mapping, Sequence
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from sparkdl_sync.cluster.provision import headers
from sparkdl_sync.cluster.provision.memo import remembered, stamp
from sparkdl_sync.console import say
from sparkdl_sync.errors import UsageError
from sparkdl_sync.resources import PACKAGE, shipped

_PYTHON = f"python{sys.version_info.major}.{sys.version_info.minor}"
_PACKAGES = f"lib/{_PYTHON}/site-packages"
# Spark ships its own pyspark, and the rest are tools for development.
_LEFT_OUT = (
    "pyspark py4j pip uv ruff mypy librt ast-serialize pytest pytest-* execnet hypothesis import-linter grimp "
    "types-* cmake jupyter* notebook ipykernel ipython jedi debugpy"
).split()
# torch.compile needs triton only for GPUs.
_LEFT_OUT_FOR_CPUS = [*_LEFT_OUT, "triton"]
_UNUSED_FILES = re.compile(
    r"\.(a|pyi)$|^nvidia/.*\.bc$"
    r"|^pyspark/"  # Spark's own logs may lie there, beside the files that its RECORD lists.
    r"|^(torch|pyarrow|nvidia/[^/]+)/include/"  # Those of torch's headers that its compiler needs are added back.
    r"|^(pandas|numpy|scipy|sympy|pyarrow|networkx)/(.*/)?tests/"
    r"|^triton/backends/(amd/lib|nvidia/lib/cupti[^/]*)/"  # These serve AMD's GPUs and triton's own profiler.
)
_UNUSED_STDLIB = re.compile(
    r"^((site|dist)-packages|test|idlelib|tkinter|turtledemo|ensurepip|lib2to3|config-[^/]*)/"
    r"|\.opt-\d\.pyc$|_tkinter|sitecustomize"
)
# These must be the node's own, to match its loader and its drivers.
_SYSTEM_LIBRARY = re.compile(r"lib(c|m|dl|rt|util|pthread|resolv|nsl|gcc_s|stdc\+\+)\.so")
_LAUNCHER = f"""#!/bin/sh
root=$(cd "$(dirname "$0")/.." && pwd -P)
export LD_LIBRARY_PATH="$root/lib/native${{LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}}" PYTHONNOUSERSITE=1
unset PYTHONHOME
# triton keeps its cache in the home folder, which a YARN container often cannot write.
[ -w "$HOME" ] || export TRITON_HOME="${{TRITON_HOME:-$PWD}}"
exec "$root/bin/{_PYTHON}" "$@"
"""
# A distribution's Python may look for packages in another folder.
_SITE = f"""import os, site, sys
_packages = os.path.join(sys.prefix, "{_PACKAGES}")
if _packages not in sys.path:
    site.addsitedir(_packages)
"""
_TORCH_LIBRARY = re.compile(r"(torch|torchvision|nvidia)[/.].*\.so")
_MAPPED = "import torch, torchvision; print(open('/proc/self/maps').read())"
# Of a Java development kit, only the launcher, its libraries and its settings are needed.
_UNUSED_JAVA = re.compile(r"^(?!(bin|lib|conf)/|release$)|^bin/(?!java$|$)|^lib/(src\.zip|ct\.sym|jfr/)|_nocoops")
# Those that a program with no windows loads.
_CORE_JAVA_LIBRARY = re.compile(r"lib/(server/libjvm|lib(jli|java|zip|net|nio|jimage))\.so")


def members(*, gpu: bool, exclude: Sequence[str] = ()) -> dict[str, Path | bytes]:
    """Return the archive's files by name.

    Without `gpu`, triton is left out, and only those NVIDIA libraries are kept that torch cannot be imported without.
    """
    if sys.platform != "linux":
        raise UsageError("An environment for a Linux cluster must be packed on Linux, such as on an edge node.")
    if Path(sys.prefix, "conda-meta").exists():
        raise UsageError("This is a conda environment. Pack it with conda-pack, and give the result as --archive.")
    packages = dict(_packages(_LEFT_OUT if gpu else _LEFT_OUT_FOR_CPUS, exclude))
    if "torch/version.py" in packages:
        torch = packages["torch/version.py"].parent
        packages |= {f"torch/include/{name}": file for name, file in headers.of_torch(torch).items()}
    if not gpu and any(name.startswith("nvidia/") for name in packages):
        libraries = sorted(stamp(file) for name, file in packages.items() if _TORCH_LIBRARY.match(name))
        key = libraries, os.environ.get("LD_LIBRARY_PATH")
        mapped = remembered("libraries", key, _mapped_libraries).splitlines()
        packages = {
            name: file for name, file in packages.items() if not name.startswith("nvidia/") or file.name in mapped
        }
    in_archive = {f"{_PACKAGES}/{name}": file for name, file in packages.items()}
    return _interpreter() | _horovods_openssl(packages) | in_archive


def _horovods_openssl(packages: Mapping[str, Path]) -> dict[str, Path | bytes]:
    """Return the OpenSSL that Horovod was built with. A node may lack it, and Python may have its own built in."""
    binaries = [file for name, file in packages.items() if name.startswith("horovod/") and file.suffix == ".so"]
    linked = _linked_libraries(binaries)
    return {f"lib/native/{name}": file for name, file in linked if name.startswith(("libssl.", "libcrypto."))}


def _interpreter() -> dict[str, Path | bytes]:
    executable = Path(sys.executable).resolve()
    stdlib = Path(sysconfig.get_path("stdlib"))
    home = f"{sys.platlibdir}/{_PYTHON}"
    library = {f"{home}/{name}": file for name, file in _walk(stdlib, _UNUSED_STDLIB)}
    binaries = [executable, *(file for file in library.values() if file.suffix == ".so")]
    found: dict[str, Path | bytes] = {f"bin/{_PYTHON}": executable, "bin/python": _LAUNCHER.encode(), **library}
    found[f"{home}/sitecustomize.py"] = _SITE.encode()
    # Both of torch.compile's back ends build extension modules, and ask sysconfig where these headers are.
    python_headers = headers.of_python(Path(sysconfig.get_path("include")), sysconfig.get_config_var("MULTIARCH"))
    found |= {f"include/{_PYTHON}{sys.abiflags}/{name}": file for name, file in python_headers.items()}
    return found | {f"lib/native/{name}": file for name, file in _linked_libraries(binaries)}


def _linked_libraries(binaries: Iterable[Path]) -> Iterator[tuple[str, Path]]:
    """Yield the name and file of each shared library that the binaries need, apart from those that every node has."""
    listing = subprocess.run(["ldd", *binaries], capture_output=True, text=True, check=False).stdout
    for name, path in re.findall(r"^\s+([^/\s]+) => (/.*) \(0x", listing, re.MULTILINE):
        if not _SYSTEM_LIBRARY.match(name):
            yield name, Path(path)


def _packages(left_out: Sequence[str], exclude: Sequence[str]) -> Iterator[tuple[str, Path]]:
    known = [*site.getsitepackages(), site.getusersitepackages()]
    roots = [folder for folder in dict.fromkeys(sys.path) if folder in known]
    dropped = set(_dropped_files(list(metadata.distributions(path=roots)), left_out, exclude))
    for root in reversed(roots):  # The earlier folder wins, as it does on import.
        for name, file in _walk(Path(root), _UNUSED_FILES):
            if re.sub(r"__pycache__/([^/.]+)\..*", r"\1.py", name) not in dropped:
                yield name, file
    # This package is taken from where it runs, which covers an editable install.
    for name, folder in {"": PACKAGE, "conf/": shipped("conf"), "jobs/": shipped("jobs")}.items():
        yield from ((f"sparkdl_sync/{name}{inner}", file) for inner, file in _walk(folder, _UNUSED_FILES))


def _dropped_files(
    distributions: Sequence[metadata.Distribution], left_out: Sequence[str], exclude: Sequence[str]
) -> Iterator[str]:
    by_name = {canonicalize_name(d.name or ""): d for d in distributions}
    usual = {name for name in by_name if any(fnmatch.fnmatch(name, pattern) for pattern in left_out)}
    # A tool stays if one of the user's own packages needs it.
    needed = {need for name in by_name.keys() - usual - {"sparkdl-sync", "torch"} for need in _needs(by_name[name])}
    needed -= {"pyspark", "py4j"}
    unwanted = (usual - needed) | set(map(canonicalize_name, exclude))
    editable = {canonicalize_name(d.name or "") for d in distributions if _is_editable(d)}
    for name in sorted(editable - unwanted - {"sparkdl-sync"}):
        say(f"{name} is an editable install, and is left out. If the job imports it, ship it with --py-files.")
    # Every copy of an editable package goes. One that it hides here would otherwise run on the cluster in its place.
    for distribution in distributions:
        if canonicalize_name(distribution.name or "") in unwanted | editable:
            yield from (line.rsplit(",", 2)[0] for line in (distribution.read_text("RECORD") or "").splitlines())


def _is_editable(distribution: metadata.Distribution) -> bool:
    return bool(json.loads(distribution.read_text("direct_url.json") or "{}").get("dir_info", {}).get("editable"))


def _needs(distribution: metadata.Distribution) -> Iterator[str]:
    for text in distribution.requires or []:
        try:
            requirement = Requirement(text)
        except ValueError:
            continue
        if requirement.marker is None or requirement.marker.evaluate({"extra": ""}):
            yield canonicalize_name(requirement.name)


def _mapped_libraries() -> str:
    """List the names of the files that importing torch loads, one on each line."""
    done = subprocess.run([sys.executable, "-c", _MAPPED], capture_output=True, text=True, check=False)
    if done.returncode:
        raise UsageError(f"torch does not import here, so it would not on the cluster:\n{done.stderr[-1000:]}")
    return "\n".join({line.rpartition("/")[2] for line in done.stdout.splitlines() if "/" in line})


def _walk(root: Path, unused: re.Pattern[str]) -> Iterator[tuple[str, Path]]:
    """Yield the relative name and the path of each file under a folder, following links."""
    for folder, folders, names in os.walk(root, followlinks=True):
        prefix = "" if folder == str(root) else f"{os.path.relpath(folder, root)}/"
        folders[:] = [name for name in folders if not unused.search(f"{prefix}{name}/")]
        for name in names:
            if not unused.search(prefix + name) and os.path.isfile(path := os.path.join(folder, name)):
                yield prefix + name, Path(path)


def java_members(java: str) -> dict[str, Path | bytes]:
    """Return by name the files of a java program's runtime, for nodes whose own is too old for Spark."""
    files = dict(_walk(_java_home(java), _UNUSED_JAVA))
    core = [file for name, file in files.items() if _CORE_JAVA_LIBRARY.fullmatch(name)]
    own = {file.name for file in files.values()}
    system = {f"lib/{name}": file for name, file in _linked_libraries(core) if name not in own}
    return {**system, **files}


def _java_home(java: str) -> Path:
    """Find a java program's runtime. The program is asked if it is only a script that starts another."""
    home = Path(java).resolve().parents[1]
    if not (home / "lib" / "modules").exists():
        shown = subprocess.run([java, "-XshowSettings:properties", "-version"], capture_output=True, text=True).stderr
        if match := re.search(r"java\.home = (.*)", shown):
            home = Path(match[1])
    if not (home / "lib" / "modules").exists():
        raise UsageError(f"{java} is not part of Java 17 or newer, which Spark needs. Point JAVA_HOME at one that is.")
    return home
