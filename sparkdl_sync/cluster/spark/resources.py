"""What a job's Spark settings ask of the cluster."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass

from sparkdl_sync.console import count
from sparkdl_sync.errors import UsageError

Settings = Mapping[str, str]
STAND_INS = "spark.sparkdl.standInGpus"
WAIT = "spark.sparkdl.waitSeconds"
TASK_GPUS = "spark.task.resource.gpu.amount"
EXECUTOR_GPUS = "spark.executor.resource.gpu.amount"
DISCOVERY = "spark.executor.resource.gpu.discoveryScript"
DISCOVERY_SCRIPT = "discover-gpus.sh"
# A worker is given this much more memory than it is estimated to need.
MEMORY_MARGIN = 1.25
_MB = {"b": 1 / 1024**2, "k": 1 / 1024, "m": 1, "g": 1024, "t": 1024**2}


@dataclass(frozen=True)
class Executor:
    """The size of one executor, and how many tasks it runs at once."""

    cores: int
    gpus: int
    heap_mb: int
    overhead_mb: int
    tasks: int

    @classmethod
    def of(cls, settings: Settings) -> Executor:
        """Read the size from Spark's settings, with Spark's defaults."""
        cores = int(number(settings, "spark.executor.cores", 1))
        gpus = int(number(settings, EXECUTOR_GPUS, 0))
        heap = megabytes(settings.get("spark.executor.memory", "1g"))
        usual = max(384, int(heap * number(settings, "spark.executor.memoryOverheadFactor", 0.1)))
        overhead = megabytes(settings.get("spark.executor.memoryOverhead", str(usual)))
        tasks = int(cores / (number(settings, "spark.task.cpus", 1) or 1))
        if task_gpus := number(settings, TASK_GPUS, 0):
            tasks = min(tasks, int(gpus / task_gpus))
        return cls(cores, gpus, heap, overhead, tasks)

    @property
    def memory_mb(self) -> int:
        """The memory of the whole container."""
        return self.heap_mb + self.overhead_mb

    def __str__(self) -> str:
        return amounts(self.gpus, self.cores, self.memory_mb)


def amounts(gpus: int, cores: int, memory_mb: int) -> str:
    """Put a size into words."""
    return f"{count(gpus, 'GPU')}, {count(cores, 'core')} and {memory_mb / 1024:.3g} GB"


def is_local(master: str | None) -> bool:
    """Tell whether a master runs its tasks in the driver's own JVM."""
    return (master or "local").partition("[")[0] == "local"


def is_on(settings: Settings, name: str, *, default: bool = False) -> bool:
    """Tell whether a setting is true."""
    return settings[name].strip().lower() == "true" if name in settings else default


def is_dynamic(settings: Settings) -> bool:
    """Tell whether executors come and go with the tasks. Spark then refuses barrier tasks."""
    return is_on(settings, "spark.dynamicAllocation.enabled") and not is_local(settings.get("spark.master"))


def computes_on_gpus(settings: Settings, device: str) -> bool:
    """Tell whether workers with this `device` setting will use GPUs."""
    asked = number(settings, TASK_GPUS, 0) > 0
    return device == "cuda" or (device == "auto" and asked and not is_on(settings, STAND_INS))


def task_cores(settings: Settings) -> int:
    """Give the number of cores that each task has."""
    return int(number(settings, "spark.task.cpus", 1))


def wait_seconds(settings: Settings) -> float:
    """Give how long to wait for executors."""
    return number(settings, WAIT, 600)


def number(settings: Settings, name: str, default: float) -> float:
    """Read a numeric setting."""
    try:
        return float(settings.get(name, default))
    except ValueError:
        raise UsageError(f"{name} is '{settings[name]}'; use a number.") from None


def megabytes(size: str) -> int:
    """Read a size of memory, such as 8g. A bare number is in megabytes, as it is to Spark."""
    match = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*(?:([kmgt])i?b?|(b))?\s*", size.lower())
    if match is None:
        raise UsageError(f"'{size}' is not a size of memory. Write it like 8g or 512m.")
    return int(float(match[1]) * _MB[match[2] or match[3] or "m"])
