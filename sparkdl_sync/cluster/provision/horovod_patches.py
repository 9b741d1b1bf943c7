"""The changes that make Horovod's source release build, work with current torch, and encrypt its ring."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from packaging.version import Version

from sparkdl_sync.engine.comm.certificates import HOROVOD_PEM_FILE
from sparkdl_sync.errors import SparkdlError

_CONTEXT = "horovod/common/gloo/gloo_context.cc"
_TRANSPORT = "third_party/gloo/gloo/transport/tcp"
_CREATE_DEVICE = f"""#include "gloo/transport/tcp/tls/device.h"
static const auto CreateDevice = [](const attr& where) {{
  const char* pem = std::getenv("{HOROVOD_PEM_FILE}");
  return pem ? gloo::transport::tcp::tls::CreateDevice(where, pem, pem, pem, "")
             : gloo::transport::tcp::CreateDevice(where);
}};"""


@dataclass(frozen=True)
class Patch:
    """Replaces every occurrence of a text in one file of the source, or with None the whole file."""

    file: str
    old: str | None
    new: str


def apply(patches: Iterable[Patch], source: Path) -> None:
    """Make the changes in the folder `source`, and refuse one whose old text is not there."""
    for patch in patches:
        file = source / patch.file
        text = file.read_text(encoding="utf-8")
        old = text if patch.old is None else patch.old
        if old not in text:
            raise SparkdlError(
                f"Horovod's {patch.file} cannot be patched, because it lacks the text {patch.old!r}. "
                "This is a fault in sparkdl-sync: report it, and meanwhile train with backend=torch."
            )
        file.write_text(text.replace(old, patch.new), encoding="utf-8")


def for_every_build(torch_version: str) -> list[Patch]:
    """Return the patches that both the Gloo build and the NCCL build need."""
    standard = 20 if Version(torch_version).release >= (2, 14) else 17
    old_standard = "set(CMAKE_CXX_STANDARD 14)"
    new_standard = f"set(CMAKE_CXX_STANDARD {standard})"
    return [
        # Both files must agree, or linking fails on a symbol that Gloo then defines twice.
        Patch("CMakeLists.txt", old_standard, new_standard),
        Patch("horovod/torch/CMakeLists.txt", old_standard, new_standard),
        # Python 3.12 has no distutils.
        Patch(
            "horovod/torch/CMakeLists.txt",
            "from distutils.sysconfig import get_python_inc; print(get_python_inc())",
            "import sysconfig; print(sysconfig.get_path('include'))",
        ),
        # A process set, the global one too, ignores HOROVOD_GLOO_IFACE and binds whatever the host's name
        # resolves to, which is often loopback.
        Patch(
            _CONTEXT,
            "  global_ctx = global_context.ctx;",
            "  device_attr.iface = global_context.gloo_iface_;\n  dev = CreateDevice(device_attr);\n"
            "  global_ctx = global_context.ctx;",
        ),
        # Debug symbols slow the build and make up most of the library's size.
        Patch("setup.py", "else 'RelWithDebInfo'", "else 'Release'"),
        # The torch extension uses none of these, and setuptools would fetch them past pip's settings.
        Patch("setup.py", "setup_requires=require_list if is_build_action() else []", "setup_requires=[]"),
        Patch("setup.py", "require_list.append('cffi>=1.4.0')", "pass"),
        *_for_tls(),
    ]


def _for_tls() -> list[Patch]:
    """Return the patches by which Gloo uses TLS, wherever it is given a certificate."""
    listening = "changeState(LISTENING);\n  device_->registerDescriptor(fd_, {}, this);"
    waiting = "bool useTimeout) {\n"
    accepting = "  if (state_ == LISTENING) device_->registerDescriptor(fd_, EPOLLIN, this);\n"
    return [
        Patch("third_party/gloo/CMakeLists.txt", "USE_TCP_OPENSSL_LINK_DEFAULT OFF", "USE_TCP_OPENSSL_LINK_DEFAULT ON"),
        Patch("third_party/gloo/gloo/CMakeLists.txt", "OpenSSL 1.1 REQUIRED EXACT", "OpenSSL 1.1.1 REQUIRED"),
        Patch(_CONTEXT, "constexpr auto CreateDevice = gloo::transport::tcp::CreateDevice;", _CREATE_DEVICE),
        Patch(f"{_TRANSPORT}/tls/pair.h", None, Path(__file__).with_name("gloo_tls_pair.h").read_text("utf-8")),
        Patch(f"{_TRANSPORT}/tls/pair.cc", None, ""),
        # A pair accepts no connection before it waits for its peer. One with TLS then chooses among the callers.
        Patch(f"{_TRANSPORT}/pair.cc", listening.format("EPOLLIN"), listening.format("0")),
        Patch(f"{_TRANSPORT}/pair.cc", waiting, waiting + accepting),
    ]


def for_gloo() -> list[Patch]:
    """Return the patches that keep CUDA out of a Gloo build."""
    # Horovod compiles against any toolkit that torch finds, whatever its version, even when NCCL is not asked for.
    return [Patch("cmake/Modules/FindPytorch.cmake", "(CUDA_HOME is not None)", "False")]


def for_nccl(library_folders: Sequence[str]) -> list[Patch]:
    """Return the patches for an NCCL build that looks for its shared libraries in `library_folders`."""
    project = "project(horovod CXX)"
    run_path = f'set(CMAKE_BUILD_WITH_INSTALL_RPATH ON)\nset(CMAKE_INSTALL_RPATH "{";".join(library_folders)}")'
    return [
        # A node with only the driver may lack the unversioned name, which comes with development packages.
        Patch("horovod/torch/cuda_util.cc", "libcuda.so", "libcuda.so.1"),
        # The library would otherwise search the build's temporary folder, which any user of a node can create.
        Patch("CMakeLists.txt", project, f"{project}\n{run_path}"),
    ]
