"""How Horovod's build is chosen and prepared. Nothing is compiled here."""

import os
import sysconfig
from pathlib import Path

import pytest
import torch

from sparkdl_sync.cli.parser import parse
from sparkdl_sync.cluster.provision import cuda_toolkit, horovod_build, horovod_patches
from sparkdl_sync.cluster.provision.cuda_toolkit import TorchCuda
from sparkdl_sync.cluster.provision.horovod_build import Nccl, choose_nccl
from sparkdl_sync.errors import SparkdlError, UsageError

CUDA = TorchCuda("13.2", (80, 90, 120), Path("/packages"))
GLOO_BUILD = "0.28.1+torch2.16.0.gloo.r2"


@pytest.fixture
def no_toolkit(monkeypatch):
    monkeypatch.setattr(cuda_toolkit, "system_home", lambda: None)


@pytest.fixture
def toolkit(tmp_path, monkeypatch):
    """Return a function that gives the machine an nvcc, which answers in the real one's words."""

    def install(release, codes="sm_80 sm_90 sm_120"):
        nvcc = tmp_path / "bin/nvcc"
        nvcc.parent.mkdir()
        version = f"Cuda compilation tools, release {release}, V{release}.86"
        nvcc.write_text(f'#!/bin/sh\nif [ "$1" = --version ]; then echo {version}; else echo {codes}; fi\n')
        nvcc.chmod(0o755)
        monkeypatch.setenv("CUDA_HOME", os.fspath(tmp_path))
        return tmp_path

    return install


def test_torchs_files_give_the_cuda_and_the_gpus_that_torch_reports():
    cuda = cuda_toolkit.torch_cuda(Path(sysconfig.get_path("platlib")))
    if torch.version.cuda is None:
        assert cuda is None
        return
    assert cuda.version == torch.version.cuda
    assert [f"sm_{number}" for number in cuda.architectures] == torch._C._cuda_getArchFlags().split()


def test_nccl_is_refused_for_a_torch_without_cuda(tmp_path):
    (tmp_path / "torch").mkdir()
    (tmp_path / "torch/version.py").write_text("__version__ = '2.16.0+cpu'\ncuda: Optional[str] = None\n")
    with pytest.raises(UsageError, match="built with CUDA"):
        choose_nccl(cuda_toolkit.torch_cuda(tmp_path), None, print, asked=True)


def test_the_nccl_option_reaches_the_build(monkeypatch):
    calls = []
    monkeypatch.setattr(horovod_build, "install", lambda say, **options: calls.append(options))
    arguments = parse(["install-horovod", "--nccl"])
    arguments.command.execute(arguments)
    assert calls == [{"force": False, "nccl": True}]


def test_without_a_toolkit_the_compiler_is_fetched_only_on_request(no_toolkit):
    assert choose_nccl(CUDA, GLOO_BUILD, print, asked=False) is None
    assert choose_nccl(CUDA, GLOO_BUILD, print, asked=True) == Nccl(CUDA, toolkit=None)
    assert cuda_toolkit.requirement(CUDA) == "cuda-toolkit[nvcc,cudart,cccl]==13.2.*"


def test_cuda_12_has_no_packaged_compiler():
    with pytest.raises(UsageError, match=r"Install a CUDA 12\.6 toolkit, and set CUDA_HOME"):
        cuda_toolkit.requirement(TorchCuda("12.6", (90,), Path("/packages")))


def test_a_toolkit_of_torchs_major_version_is_used(toolkit):
    home = toolkit("13.0")
    assert choose_nccl(CUDA, None, print, asked=False) == Nccl(CUDA, home)


@pytest.mark.parametrize(
    ("release", "codes", "reason"),
    [
        ("12.8", "sm_80 sm_90 sm_120", "is CUDA 12.8, but torch was built with CUDA 13.2"),
        ("13.0", "sm_80 sm_90", "sm_120"),
    ],
)
def test_a_toolkit_that_does_not_suit_torch_is_named_and_not_used(release, codes, reason, toolkit):
    toolkit(release, codes)
    said = []
    assert choose_nccl(CUDA, None, said.append, asked=False) is None
    assert choose_nccl(CUDA, None, said.append, asked=True) == Nccl(CUDA, toolkit=None)
    assert [reason in line for line in said] == [True, True]
    assert "install-horovod --nccl" in said[0]


@pytest.mark.parametrize("installed", ["0.28.1+torch2.16.0.nccl.cuda13.2.r2", "0.28.1+torch2.16.0.nccl.r2"])
def test_an_nccl_build_is_never_replaced_by_a_gloo_one(installed, no_toolkit):
    assert choose_nccl(CUDA, installed, print, asked=False) == Nccl(CUDA, toolkit=None)


def test_the_tag_names_torch_and_for_nccl_its_cuda():
    assert horovod_build.build_tag("2.16.0", None) == "torch2.16.0.gloo.tls.r3"
    assert horovod_build.build_tag("2.16.0+cpu", None) == "torch2.16.0.cpu.gloo.tls.r3"
    assert horovod_build.build_tag("2.16.0", "13.2") == "torch2.16.0.nccl.cuda13.2.tls.r3"


def test_kernels_are_compiled_for_torchs_gpus(tmp_path, monkeypatch):
    monkeypatch.delenv("HOROVOD_BUILD_CUDA_CC_LIST", raising=False)
    assert horovod_build.nccl_environment(CUDA, tmp_path, tmp_path)["HOROVOD_BUILD_CUDA_CC_LIST"] == "80,90,120"


def test_each_torch_gets_its_own_standard_of_cpp():
    assert horovod_patches.for_every_build("2.13.1+cpu")[0].new == "set(CMAKE_CXX_STANDARD 17)"
    assert horovod_patches.for_every_build("2.14.0")[0].new == "set(CMAKE_CXX_STANDARD 20)"


def test_an_nccl_build_opens_the_driver_by_its_versioned_name(tmp_path):
    (tmp_path / "CMakeLists.txt").write_text("project(horovod CXX)\n")
    file = tmp_path / "horovod/torch/cuda_util.cc"
    file.parent.mkdir(parents=True)
    file.write_text('  cudalib = dlopen("libcuda.so", RTLD_LAZY);\n')
    horovod_patches.apply(horovod_patches.for_nccl(["$ORIGIN/a", "$ORIGIN/b"]), tmp_path)
    assert file.read_text() == '  cudalib = dlopen("libcuda.so.1", RTLD_LAZY);\n'
    assert 'set(CMAKE_INSTALL_RPATH "$ORIGIN/a;$ORIGIN/b")' in (tmp_path / "CMakeLists.txt").read_text()


def test_a_gloo_build_ignores_a_toolkit_that_torch_finds(tmp_path):
    file = tmp_path / "cmake/Modules/FindPytorch.cmake"
    file.parent.mkdir(parents=True)
    file.write_text("True if ((torch.version.cuda is not None) and (CUDA_HOME is not None)) else False")
    horovod_patches.apply(horovod_patches.for_gloo(), tmp_path)
    assert eval(file.read_text(), {"torch": torch, "CUDA_HOME": "/usr/local/cuda"}) is False


def test_a_compiler_that_finds_no_openssl_is_refused_before_the_build(tmp_path, monkeypatch):
    compiler = tmp_path / "c++"
    compiler.write_text('#!/bin/sh\nexec c++ -nostdinc "$@"\n')
    compiler.chmod(0o755)
    monkeypatch.setenv("CXX", os.fspath(compiler))
    monkeypatch.delenv("CONDA_PREFIX", raising=False)
    with pytest.raises(UsageError, match=r"needs OpenSSL's headers \(package libssl-dev"):
        horovod_build._require_toolchain()


def test_a_patch_whose_text_is_missing_is_an_error(tmp_path):
    (tmp_path / "setup.py").write_text("something else")
    with pytest.raises(SparkdlError, match=r"setup\.py cannot be patched, because it lacks the text 'old'"):
        horovod_patches.apply([horovod_patches.Patch("setup.py", "old", "new")], tmp_path)


def test_a_build_for_other_gpus_is_not_taken_from_the_cache(monkeypatch):
    tags = set()
    for capabilities in ("", "80", "80,90"):
        monkeypatch.setenv("HOROVOD_BUILD_CUDA_CC_LIST", capabilities)
        tags.add(horovod_build.build_tag("2.16.0", "13.2"))
    assert len(tags) == 3
