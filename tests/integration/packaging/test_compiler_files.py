"""The packed environment holds what torch.compile needs on a node."""

import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from sparkdl_sync.cluster.provision import environment, headers

PACKAGES = Path(sysconfig.get_path("platlib"))
PACKED = f"lib/python3.{sys.version_info.minor}/site-packages"
TRITON_NEEDS = [
    "triton/_C/libtriton.so",
    "triton/backends/nvidia/bin/ptxas",
    "triton/backends/nvidia/driver.c",
    "triton/backends/nvidia/include/cuda.h",
    "triton/backends/nvidia/lib/libdevice.10.bc",
]


def members_of(packages, folder, *, gpu):
    """List the archive of an environment that has only the named packages."""
    for package in packages:
        for entry in [PACKAGES / package, *PACKAGES.glob(f"{package}-*.dist-info")]:
            (folder / entry.name).symlink_to(entry)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("site.getsitepackages", lambda: [os.fspath(folder)])
        patch.syspath_prepend(folder)
        return environment.members(gpu=gpu)


@pytest.fixture(scope="module")
def cpu_members(tmp_path_factory):
    return members_of(["torch", "triton"], tmp_path_factory.mktemp("packages"), gpu=False)


@pytest.fixture(scope="module")
def unpacked(cpu_members, tmp_path_factory):
    """The interpreter and the headers, in the archive's layout."""
    root = tmp_path_factory.mktemp("unpacked")
    for name, member in cpu_members.items():
        if "__pycache__" in name or (name.startswith(PACKED) and "/torch/include/" not in name):
            continue
        file = root / name
        file.parent.mkdir(parents=True, exist_ok=True)
        if name.startswith("lib/") and isinstance(member, Path) and "/include/" not in name:
            file.symlink_to(member)
        else:
            file.write_bytes(member if isinstance(member, bytes) else member.read_bytes())
            file.chmod(0o755)
    return root


def printed(root, code, **options):
    return subprocess.check_output([root / "bin/python", "-c", code], text=True, **options).strip()


@pytest.mark.skipif(not (PACKAGES / "triton").exists(), reason="this torch has no triton")
def test_only_the_archive_for_gpus_has_triton(cpu_members, tmp_path):
    gpu_members = members_of(["triton"], tmp_path, gpu=True)
    assert [name for name in TRITON_NEEDS if f"{PACKED}/{name}" not in gpu_members] == []
    assert [name for name in cpu_members if name.startswith(f"{PACKED}/triton")] == []


def test_a_compiler_finds_every_header_of_a_cpu_kernel_in_the_archive(unpacked):
    python_headers = Path(printed(unpacked, "import sysconfig; print(sysconfig.get_path('include'))"))
    assert python_headers.is_relative_to(unpacked)
    folders = [f"-I{python_headers}", f"-I{unpacked / PACKED}/torch/include"]
    source = "#include <Python.h>\n#include <torch/csrc/inductor/cpp_prefix.h>\n"
    line = ["g++", "-std=c++20", "-DCPU_CAPABILITY_AVX2", "-M", *folders, "-x", "c++", "-"]
    done = subprocess.run(line, input=source, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert f"{python_headers}/Python.h" in done.stdout


def test_most_of_torchs_headers_stay_out(cpu_members):
    packed = [name for name in cpu_members if "/torch/include/" in name]
    assert 0 < len(packed) < 1000


def test_debians_pyconfig_is_replaced_by_the_one_that_it_includes(tmp_path):
    for folder in ("python3.11", "x86_64-linux-gnu/python3.11"):
        (tmp_path / folder).mkdir(parents=True)
        (tmp_path / folder / "pyconfig.h").touch()
    found = headers.of_python(tmp_path / "python3.11", "x86_64-linux-gnu")
    assert found == {"pyconfig.h": tmp_path / "x86_64-linux-gnu/python3.11/pyconfig.h"}


def test_without_a_home_triton_keeps_its_cache_in_the_working_folder(unpacked, tmp_path):
    code = "import os; print(os.environ.get('TRITON_HOME'))"
    homeless = {"PATH": os.defpath, "HOME": os.fspath(tmp_path / "absent")}
    assert printed(unpacked, code, env=homeless, cwd=tmp_path) == os.fspath(tmp_path)
    assert printed(unpacked, code, env=homeless | {"HOME": os.fspath(tmp_path)}) == "None"


def test_the_templates_of_the_pages_are_packed(cpu_members):
    assert f"{PACKED}/sparkdl_sync/report/templates/report.html" in cpu_members
