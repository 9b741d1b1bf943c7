"""A worker's memory on its host: how much it may take, and whether it keeps what it has freed."""

from __future__ import annotations

import contextlib
import ctypes
import os
import resource
from collections.abc import Iterator
from pathlib import Path

import psutil

from sparkdl_sync.schedule.footprint import Memory

# By a line's controllers in /proc/self/cgroup: where its groups are, and the file of a group's limit.
_LIMITS = {"": ("/sys/fs/cgroup", "memory.max"), "memory": ("/sys/fs/cgroup/memory", "memory.limit_in_bytes")}
# glibc's names for mallopt.
_M_MMAP_THRESHOLD = -3
_M_MMAP_MAX = -4
_LARGE_BYTES = 2**21


def host_memory(workers_on_host: int) -> Memory:
    """Give an equal share of the machine or of its container, within this process's own limit."""
    share = min([psutil.virtual_memory().total, *_container_limits()]) // workers_on_host
    own_limit, _ = resource.getrlimit(resource.RLIMIT_DATA)
    least = share if own_limit == resource.RLIM_INFINITY else min(share, own_limit)
    return Memory(least // 2**20, is_gpu=False, is_share=least == share)


def give_back_large_tensors(is_on: bool) -> None:
    """On CPUs a worker's heap keeps all that is freed. That is quicker, but leaves holes among large tensors."""
    if "mmap_max=0" in os.environ.get("GLIBC_TUNABLES", ""):
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, _LARGE_BYTES)
        mallopt(_M_MMAP_MAX, 2**16 if is_on else 0)


def _container_limits() -> Iterator[int]:
    groups = Path("/proc/self/cgroup")
    for line in groups.read_text().splitlines() if groups.exists() else ():
        _, controllers, group = line.split(":", 2)
        if controllers in _LIMITS:
            root, name = _LIMITS[controllers]
            for folder in (Path(group), *Path(group).parents):
                with contextlib.suppress(OSError, ValueError):  # A group without a limit has "max".
                    yield int(Path(f"{root}{folder}", name).read_text())
