"""The processor that a worker computes on, and the precision it uses."""

from __future__ import annotations

import os
from dataclasses import dataclass

import torch

from sparkdl_sync.config.schema import RunConfig
from sparkdl_sync.dataset.loading.processes.client import LoaderProcesses
from sparkdl_sync.engine.comm.placement import Placement
from sparkdl_sync.errors import UsageError
from sparkdl_sync.schedule.loading import decoding_processes


@dataclass(frozen=True)
class Processor:
    """A GPU or some cores, and how a worker computes and loads on them."""

    device: torch.device
    precision: torch.dtype
    loader_threads: int
    loader_processes: LoaderProcesses | None = None
    uses_graphs: bool = False

    @property
    def is_cuda(self) -> bool:
        return self.device.type == "cuda"

    def autocast(self) -> torch.autocast:
        """Compute in the chosen precision within the block."""
        return torch.autocast(self.device.type, self.precision, enabled=self.precision != torch.float32)

    def seed(self, seed: int) -> None:
        """Seed torch's generators for the CPU and for this GPU."""
        torch.default_generator.manual_seed(seed)
        if self.is_cuda:
            torch.cuda.manual_seed(seed)


def full_precision(device_type: str) -> torch.autocast:
    """Leave mixed precision within the block. Of a user's code, only the model runs in it."""
    return torch.autocast(device_type, enabled=False)


def claim(config: RunConfig, placement: Placement, *, keeps_float32: bool = False) -> Processor:
    """Set this process up for its GPU or its cores."""
    require_gpu(placement)
    return set_up(config, placement.cores, cuda=placement.cuda, keeps_float32=keeps_float32)


def set_up(config: RunConfig, cores: int, *, cuda: bool, keeps_float32: bool = False) -> Processor:
    """Apply the settings that hold for a whole process, before its first kernel runs. `keeps_float32` is a recipe's."""
    if config.exact:
        # cuBLAS reads this when it starts.
        os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
        # The compiler would otherwise choose the order of a reduction by timing, in each process.
        os.environ["TORCHINDUCTOR_DETERMINISTIC"] = "1"
        torch.set_deterministic_debug_mode("error")  # use_deterministic_algorithms would import the compiler.
    # The number of threads decides the order of a kernel's sums.
    torch.set_num_threads(1 if config.exact or cuda else cores)
    if cuda:
        torch.backends.cudnn.benchmark = not config.exact
        # By default cuDNN rounds a float32 convolution's inputs to three digits.
        torch.backends.cudnn.allow_tf32 = False
    processes = decoding_processes(config.loader, cores, cuda=cuda)
    return Processor(
        device=torch.device("cuda:0" if cuda else "cpu"),
        precision=_precision(config, may_mix=cuda and not keeps_float32),
        loader_threads=config.loader.threads or (cores if cuda else max(1, cores // 2)),
        loader_processes=LoaderProcesses(processes) if processes else None,
        uses_graphs=cuda and config.cuda_graph,
    )


def require_gpu(placement: Placement) -> None:
    """Raise if torch cannot use the GPU that this worker was given."""
    if placement.cuda and not torch.cuda.is_available():
        raise UsageError(
            f"The worker on {placement.rank_info.host} was given {placement.gpus[0]}, "
            f"but torch {torch.__version__} cannot use it. "
            "Install a torch build that matches the node's NVIDIA driver, or set device=cpu."
        )


def _precision(config: RunConfig, *, may_mix: bool) -> torch.dtype:
    if config.precision != "auto":
        return {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}[config.precision]
    if not may_mix or config.exact:
        return torch.float32
    # Tensor cores came with compute capability 7, and bfloat16 with 8.
    major = torch.cuda.get_device_capability()[0]
    if major == 7 and not config.needs_plain_gradients:
        return torch.float16
    return torch.bfloat16 if major >= 8 else torch.float32
