"""What to tell the user about the errors that have a known fix."""

from __future__ import annotations

import re

from sparkdl_sync.engine.comm.network import INTERFACE

_GPU_MEMORY = re.compile(r"^OutOfMemoryError|(CUDA|Cuda failure).*out of memory|CU(BLAS|DNN)_STATUS_ALLOC_FAILED")
_HOST_MEMORY = re.compile(r"^\w*MemoryError|can(not|'t) allocate memory|std::bad_alloc", re.IGNORECASE)
_NONDETERMINISTIC = re.compile(r"^RuntimeError: (?P<operation>.+?) does not have a deterministic implementation")
_TWO_DEVICES = "Expected all tensors to be on the same device"

MORE_HOST_MEMORY = (
    "Raise --memory-per-worker (spark.executor.memoryOverhead), or lower loader.memory_mb or loader.prefetch_mb, "
    "or on CPUs start a run with a smaller micro_batch."
)
CHECK_NCCL = (
    "Look at NCCL's warnings in the workers' output; NCCL_DEBUG=INFO gives more. The usual causes are GPUs on one "
    "host that cannot open each other (try NCCL_P2P_DISABLE=1), too small a /dev/shm (try NCCL_SHM_DISABLE=1), "
    f"and the wrong network (set {INTERFACE}, or try NCCL_IB_DISABLE=1). "
    "On a cluster, set a variable with --conf spark.executorEnv.NAME=VALUE."
)
_LESS_GPU_MEMORY = (
    "First try cuda_graph=false, which frees some and does not change the result. A smaller micro_batch or "
    "image.size frees more, and batch_size can stay. Either defines another result, and so needs a new run folder; "
    "init_from can carry the weights over."
)


def is_out_of_gpu_memory(summary: str) -> bool:
    """Tell whether an exception says that a GPU's memory ran out."""
    return bool(_GPU_MEMORY.search(summary))


def for_exception(summary: str, *, own_loop: bool) -> str | None:
    """Say what a worker did and how to mend it, in words that follow its name, or give None for an unknown error.

    With `own_loop` the worker ran a user's function, to which a run's settings do not apply.
    """
    if is_out_of_gpu_memory(summary):
        fix = "Use smaller batches or a smaller model." if own_loop else _LESS_GPU_MEMORY
        return f"ran out of GPU memory. {fix}"
    if _HOST_MEMORY.search(summary):
        return f"ran out of host memory. {MORE_HOST_MEMORY}"
    if match := _NONDETERMINISTIC.search(summary):
        demand = "torch.use_deterministic_algorithms(True)" if own_loop else "exact=true (in a new run folder)"
        return (
            f"called {match['operation']}, for which torch has no deterministic implementation. "
            f"Replace the layer that uses it, drop {demand}, or set device=cpu, where most operations have one."
        )
    if _TWO_DEVICES in summary:
        return (
            "mixed tensors from two devices. Register a tensor that a model keeps as a buffer (register_buffer), "
            "so that it moves with the model. In a loss, move it with .to(outputs.device)."
        )
    return None
