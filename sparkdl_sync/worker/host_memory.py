"""Finds how much memory a worker on CPUs may take, where the driver does not know."""

from __future__ import annotations

import contextlib
import resource
from collections.abc import Iterator
from pathlib import Path

import psutil

from sparkdl_sync.schedule.footprint import Memory

# By a line's controllers in /proc/self/cgroup: where its groups are, and the file of a group's limit.
_LIMITS = {"": ("/sys/fs/cgroup", "memory.max"), "memory": ("/sys/fs/cgroup/memory", "memory.limit_in_bytes")}


def host_memory(workers_on_host: int) -> Memory:
    """Give an equal share of the machine or of its container, within this process's own limit."""
    share = min([psutil.virtual_memory().total, *_container_limits()]) // workers_on_host
    own_limit, _ = resource.getrlimit(resource.RLIMIT_DATA)
    return Memory((share if own_limit == resource.RLIM_INFINITY else min(share, own_limit)) // 2**20, is_gpu=False)


def _container_limits() -> Iterator[int]:
    groups = Path("/proc/self/cgroup")
    for line in groups.read_text().splitlines() if groups.exists() else ():
        _, controllers, group = line.split(":", 2)
        if controllers in _LIMITS:
            root, name = _LIMITS[controllers]
            for folder in (Path(group), *Path(group).parents):
                with contextlib.suppress(OSError, ValueError):  # A group without a limit has "max".
                    yield int(Path(f"{root}{folder}", name).read_text())
