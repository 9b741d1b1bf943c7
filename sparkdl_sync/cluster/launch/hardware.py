"""The cores and GPUs that a task may use."""

from __future__ import annotations

import os
import socket
import subprocess
from collections.abc import Sequence

from sparkdl_sync.errors import UsageError


def host_cores() -> int:
    """Count the cores that this process may run on, within any limit that its container has."""
    import joblib  # Slow to import.

    return int(joblib.cpu_count())


def host_gpus() -> list[str]:
    """List the GPUs that this process may use, as CUDA_VISIBLE_DEVICES names them. CUDA is not started."""
    present = gpu_uuids()
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None or not present:
        return present
    return [name for name in visible.split(",") if name not in ("", "-1")]


def identify_gpus(addresses: Sequence[str]) -> tuple[str, ...]:
    """Turn Spark's addresses into UUIDs, because under isolation every container's first GPU has the index 0."""
    present = gpu_uuids() if any(address.isdecimal() for address in addresses) else []
    return tuple(present[int(a)] if a.isdecimal() and int(a) < len(present) else a for a in addresses)


def cuda_index(address: str) -> int:
    """Give the number by which CUDA in this process knows the GPU at one of Spark's addresses.

    CUDA reads CUDA_VISIBLE_DEVICES once, and a later task of this process may get another GPU. So the variable is
    left naming them all, and by UUID, because CUDA's indices need not be nvidia-smi's.
    """
    (own,) = identify_gpus([address])
    allowed = os.environ.get("CUDA_VISIBLE_DEVICES")
    if allowed is not None:
        visible = list(identify_gpus([name.strip() for name in allowed.split(",")]))
    elif own.isdecimal():
        return int(own)  # nvidia-smi gave no UUID, so CUDA's own numbering must serve.
    else:
        visible = gpu_uuids()
        if own not in visible:
            visible.append(own)
    for index, name in enumerate(visible):
        # CUDA also takes the start of a UUID.
        if name == own or (name.startswith("GPU-") and own.startswith(name)):
            os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(visible)
            return index
    raise UsageError(
        f"Spark gave the task on {socket.gethostname()} the GPU {address}, which is not among "
        f"CUDA_VISIBLE_DEVICES={allowed!r} there. Unset that variable on the executors, "
        "or have Spark's discovery script list only the GPUs that it names."
    )


def gpu_uuids() -> list[str]:
    """List the GPUs that nvidia-smi shows here. A device cgroup hides some, and CUDA_VISIBLE_DEVICES does not."""
    return [row[0] for row in _query_gpus("uuid")]


def in_mig_mode(gpus: Sequence[str]) -> list[str]:
    """List those of `gpus` that are in MIG mode, or are slices of a GPU that is."""
    split = {row[0] for row in _query_gpus("uuid,mig.mode.current") if row[1:] == ["Enabled"]}
    uuids = identify_gpus(gpus)
    return [gpu for gpu, uuid in zip(gpus, uuids, strict=True) if uuid in split or gpu.startswith("MIG-")]


def _query_gpus(fields: str) -> list[list[str]]:
    """Give nvidia-smi's row of values for each GPU, or no rows if it fails."""
    command = ["nvidia-smi", f"--query-gpu={fields}", "--format=csv,noheader"]
    try:
        output = subprocess.run(command, capture_output=True, text=True, timeout=60, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return []
    return [[value.strip() for value in line.split(",")] for line in output.splitlines() if line.strip()]


def deal_gpus(device: str, gpus: Sequence[str], workers: int) -> list[tuple[str, ...]]:
    """Give each worker one GPU or none, on a single machine where no scheduler assigns them."""
    if device == "cpu" or (device == "auto" and not gpus):
        return [()] * workers
    if not gpus:
        raise UsageError("device=cuda, but nvidia-smi shows no GPU on this machine. Set device=cpu.")
    if workers > len(gpus):
        raise UsageError(
            f"{workers} workers need a GPU each, and this machine has {len(gpus)}. "
            f"Use --workers {len(gpus)}, or set device=cpu."
        )
    return [(gpu,) for gpu in gpus[:workers]]
