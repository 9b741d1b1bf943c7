"""The checks of a task's GPU, with stand-ins for nvidia-smi, the driver's library and torch."""

import contextlib
import dataclasses
import os
import re
import subprocess
from types import SimpleNamespace

import pytest
import torch

from deploy.local_launcher import LocalLauncher
from deploy.sparkless import Call
from sparkdl_sync.cluster.launch import hardware, peer_access, preflight, probe, supervisor
from sparkdl_sync.cluster.launch.control import Cleared
from sparkdl_sync.cluster.launch.gang import run_gang
from sparkdl_sync.cluster.launch.gpu_support import obstacle
from sparkdl_sync.engine.comm import cuda_report
from sparkdl_sync.errors import UsageError
from sparkdl_sync.runs.messages import Notice
from tests.cluster.launch import workers
from tests.cluster.launch.messages import findings
from tests.support import require

# What PyPI's torch 2.16.0 and 2.7.1 report.
CUDA_13 = {"torch_cuda": "13.2", "architectures": "sm_75 sm_80 sm_86 sm_90 sm_100 sm_120".split()}
CUDA_12 = {"torch_cuda": "12.6", "architectures": "sm_50 sm_60 sm_70 sm_75 sm_80 sm_86 sm_90".split()}
CAPABILITIES = {"K80": [3, 7], "P100": [6, 0], "V100": [7, 0], "T4": [7, 5], "L4": [8, 9], "H100": [9, 0]}
CAPABILITIES |= {"B200": [10, 0], "B300": [10, 3], "RTX 5090": [12, 0]}
PIP = "pip install torch==2.7.1 torchvision==0.22.1"
TORCH = """
from types import SimpleNamespace as Names
with open({log!r}, "a") as log:
    log.write("imported\\n")
print("A library's greeting")
version = Names(cuda="13.2")
import sys
sys.modules["sparkdl_sync.torch_private"] = Names(compiled_architectures=lambda: ["sm_75", "sm_90"])
cuda = Names(get_device_properties=lambda index: {device})
"""


def report(build, gpu, driver="13.2"):
    return build | {"driver_cuda": driver, "name": gpu, "capability": CAPABILITIES[gpu]}


def only(architecture):
    return CUDA_13 | {"architectures": [architecture]}


def on_gpu(host, gpu, **fields):
    """Give the findings of a task that is to compute on a GPU."""
    usual = {"cuda_report": report(CUDA_13, "H100"), "visible_gpus": [gpu]}
    return findings(host, [gpu], **usual | fields)


@pytest.fixture
def nvidia_smi(tmp_path, monkeypatch):
    """Give a function that sets the body of the shell script that stands in for nvidia-smi."""

    def install(body):
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / "nvidia-smi").chmod(0o755)

    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setattr(probe, "_good_reports", {})
    return install


@pytest.fixture
def torch_with(tmp_path, monkeypatch):
    """Give a function that sets the GPU of a stand-in torch, and returns the file that logs its imports."""

    def install(device):
        (tmp_path / "torch.py").write_text(TORCH.format(log=str(tmp_path / "imports"), device=device))
        return tmp_path / "imports"

    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(probe, "_good_reports", {})
    return install


def run_on(gpus, messages):
    """Give the values of NCCL_P2P_DISABLE and NCCL_DEBUG in a worker on each GPU."""
    launcher = LocalLauncher(len(gpus), "cpu")
    pairs = zip(launcher._resources, gpus, strict=True)
    launcher._resources = [dataclasses.replace(resources, gpus=(gpu,), cuda=True) for resources, gpu in pairs]
    names = ["NCCL_P2P_DISABLE", "NCCL_DEBUG"]
    return run_gang(launcher, Call(workers.read_environment, names), messages.append)


@pytest.mark.parametrize(
    ("found", "words"),
    [
        (report(CUDA_13, "T4"), None),
        (report(CUDA_13, "L4", driver="13.0"), None),
        (report(CUDA_13, "B300"), None),
        (report(CUDA_12, "P100", driver="12.0"), None),
        (report(CUDA_12, "V100"), None),
        (report(only("compute_90"), "RTX 5090"), None),
        (report(only("sm_90a"), "H100"), None),
        (report(only("sm_100f"), "B300"), None),
        (report(CUDA_13, "V100"), rf"no kernels for the V100 \(compute capability 7\.0\).*{PIP}"),
        (report(CUDA_13, "K80"), "Use a newer GPU"),
        (report(CUDA_12, "B200"), "Install a newer torch"),
        (report(only("sm_100a"), "B300"), "no kernels"),
        (report(only("compute_100f"), "RTX 5090"), "no kernels"),
        (report(only("compute_90"), "T4"), "no kernels"),
        (report(only("compute_90"), "B200", driver="13.0"), "only PTX.*driver for CUDA 13.2"),
        (CUDA_13 | {"driver_cuda": None, "error": ""}, f"no NVIDIA driver.*580.*525.*{PIP}"),
        (CUDA_12 | {"driver_cuda": "11.4", "error": ""}, "too old.*driver 525 or newer, or set device=cpu"),
        (CUDA_13 | {"driver_cuda": "13.0", "error": "No CUDA GPUs are available"}, "torch says: No CUDA GPUs"),
        ({"torch_cuda": None, "driver_cuda": "13.0", "error": ""}, "built without CUDA"),
    ],
)
def test_a_gpu_is_judged_by_nvidias_rules_of_compatibility(found, words):
    assert re.search(words, obstacle(found)) if words else obstacle(found) is None


def test_an_old_driver_is_refused_before_the_gang_is_cleared(torch_with, tmp_path, monkeypatch):
    require("cc")
    source = "int cuDriverGetVersion(int *version) { *version = 12040; return 0; }"
    subprocess.run(["cc", "-shared", "-xc", "-", "-o", tmp_path / "libcuda.so.1"], input=source, text=True, check=True)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))
    torch_with("1 / 0")
    messages = []
    with pytest.raises(UsageError, match=rf"given GPU-a, .* supports CUDA 12\.4, .* for CUDA 13\.2.*580.*{PIP}"):
        run_on(["GPU-a"], messages)
    assert messages == []


def test_a_torch_that_does_not_load_is_refused_with_its_error(torch_with):
    torch_with("(")
    with pytest.raises(UsageError, match="Asking torch about it failed: SyntaxError"):
        run_on(["GPU-a"], [])


def test_isolated_workers_get_defaults_that_the_user_can_override(torch_with, monkeypatch):
    imports = torch_with("Names(name='H100', major=9, minor=0)")
    real_probe = supervisor.probe

    @contextlib.contextmanager
    def isolated_probe(*arguments):
        with real_probe(*arguments) as found:
            yield dataclasses.replace(found, visible_gpus=found.gpus)

    monkeypatch.setattr(supervisor, "probe", isolated_probe)
    monkeypatch.delenv("NCCL_P2P_DISABLE", raising=False)
    monkeypatch.delenv("NCCL_DEBUG", raising=False)
    messages = []
    assert run_on(["GPU-a", "GPU-b"], messages) == [["1", "WARN"]] * 2
    monkeypatch.setenv("NCCL_P2P_DISABLE", "0")
    monkeypatch.setenv("NCCL_DEBUG", "INFO")
    assert run_on(["GPU-a", "GPU-b"], messages) == [["0", "INFO"]] * 2
    assert [type(message) for message in messages] == [Cleared, Notice, Cleared]
    assert len(imports.read_text().split()) == 2, "the second gang asks torch nothing"


@pytest.mark.parametrize(
    ("gang", "disabled"),
    [
        ([on_gpu("a", "GPU-1"), on_gpu("b", "GPU-2"), on_gpu("b", "GPU-3")], True),
        ([on_gpu("a", "GPU-1"), on_gpu("b", "GPU-2")], False),
        ([on_gpu("a", gpu, visible_gpus=["GPU-1", "GPU-2"]) for gpu in ("GPU-1", "GPU-2")], False),
        ([on_gpu("a", gpu, visible_gpus=["GPU-1", "GPU-2"]) for gpu in ("0", "1")], False),
        ([on_gpu("a", gpu, cuda_report=None) for gpu in ("GPU-1", "GPU-2")], False),
    ],
)
def test_p2p_is_disabled_only_where_a_peers_gpu_is_hidden(gang, disabled):
    assert peer_access.must_disable(gang) is disabled


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (
            lambda rank: {"gpu": f"GPU-{rank}", "cuda_report": report(CUDA_13, "V100")},
            "on node0 was given GPU-0, .* V100",
        ),
        (lambda rank: {"gpu": f"GPU-{rank // 8}", "mig_gpus": [f"GPU-{rank // 8}"]}, "GPU-0, .* MIG is not supported"),
        (lambda rank: {"gpu": f"GPU-{rank // 8}"}, "the same GPU, GPU-0 on node0"),
    ],
)
def test_a_fault_of_hundreds_of_workers_takes_one_line(fault, words):
    (problem,) = preflight.problems([on_gpu(f"node{rank // 8}", **fault(rank)) for rank in range(256)])
    assert re.search(f"{words}.* The same goes for 2.. more workers", problem)
    assert len(problem) < 600


def test_mig_mode_is_found_by_uuid_by_index_and_by_a_slices_name(nvidia_smi):
    modes = r"GPU-a, Disabled\nGPU-b, Enabled\nGPU-c, [N/A]\n"
    nvidia_smi(rf"case $1 in *mig.mode.current) printf '{modes}';; *) printf 'GPU-a\nGPU-b\nGPU-c\n';; esac")
    assert hardware.in_mig_mode(["GPU-a", "GPU-b", "GPU-c", "0", "1", "MIG-x"]) == ["GPU-b", "1", "MIG-x"]
    nvidia_smi("echo GPU-a")
    assert hardware.in_mig_mode(["GPU-a"]) == []


@pytest.fixture
def scoring_device(nvidia_smi, monkeypatch):
    """Give a function from CUDA_VISIBLE_DEVICES and Spark's address to a scoring task's device."""
    scoring = pytest.importorskip("sparkdl_sync.cluster.spark.scoring")
    nvidia_smi(r"printf 'GPU-aa\nGPU-bb\nGPU-cc\n'")

    def device(visible, address):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible or "")
        if visible is None:
            monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
        task = SimpleNamespace(cpus=lambda: 1, resources=lambda: {"gpu": SimpleNamespace(addresses=[address])})
        monkeypatch.setattr(scoring.TaskContext, "get", lambda: task)
        return scoring.task_processor()[0]

    return device


@pytest.mark.parametrize(
    ("visible", "address", "device"),
    [
        (None, "GPU-cc", "cuda:2"),
        ("0,1,2", "GPU-bb", "cuda:1"),
        ("1,2", "2", "cuda:1"),
        ("2,0", "GPU-aa", "cuda:1"),
        ("GPU-c,GPU-b", "GPU-bb", "cuda:1"),
    ],
)
def test_a_scoring_task_uses_the_gpu_that_spark_gave_it(scoring_device, visible, address, device):
    assert scoring_device(visible, address) == device
    assert scoring_device(os.environ["CUDA_VISIBLE_DEVICES"], address) == device


@pytest.mark.parametrize("visible", ["0,1", "", "-1"])
def test_a_scoring_task_whose_gpu_is_hidden_takes_no_other(scoring_device, visible):
    with pytest.raises(UsageError, match="GPU-cc, which is not among CUDA_VISIBLE_DEVICES"):
        scoring_device(visible, "GPU-cc")


def test_the_report_of_the_real_torch_lists_the_architectures_that_it_was_built_for():
    built_for = re.findall(r"code=(sm_\d+)", torch.__config__.show())
    assert set(built_for) <= set(cuda_report.report()["architectures"])
    assert bool(built_for) == bool(torch.version.cuda)
