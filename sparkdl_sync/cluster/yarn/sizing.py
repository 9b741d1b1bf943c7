"""Turns a size in workers into Spark's settings for executors and tasks."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path

from sparkdl_sync.arithmetic import ceil_div
from sparkdl_sync.cluster.spark.installation import read_properties
from sparkdl_sync.cluster.spark.resources import Executor, Settings, megabytes, number, task_cores
from sparkdl_sync.cluster.spark.yarn import Capacity
from sparkdl_sync.console import count, say
from sparkdl_sync.errors import UsageError, did_you_mean
from sparkdl_sync.resources import shipped


@dataclass(frozen=True)
class JobSize:
    """How many workers a job has, and what each gets. What is None comes from the profile."""

    workers: int
    workers_per_executor: int | None = None
    gpus_per_worker: int | None = None
    cores_per_worker: int | None = None
    memory_per_worker: str | None = None


def built_in_profiles() -> dict[str, Path]:
    """Give the file of each shipped profile, by name."""
    return {file.stem: file for file in sorted((shipped("conf") / "profiles").glob("*.conf"))}


def read_profile(name: str) -> dict[str, str]:
    """Read the Spark settings of a built-in profile or of a file."""
    built_in = built_in_profiles()
    file = built_in.get(name, Path(name).expanduser())
    if not file.is_file():
        raise UsageError(
            f"There is no profile '{name}'.{did_you_mean(name, built_in)} Give a file or one of: {', '.join(built_in)}."
        )
    settings = read_properties(file)
    if stray := [key for key in settings if not key.startswith("spark.")]:
        raise UsageError(f"{file}: '{stray[0]}' is not a Spark setting. Write a profile like spark-defaults.conf.")
    return settings


def sized(profile: Settings, size: JobSize, least_memory_mb: int) -> dict[str, str]:
    """Resize a profile. Unless `size` sets it, a worker's memory is at least `least_memory_mb`."""
    executor = Executor.of(profile)
    tasks = max(1, executor.tasks)
    together = size.workers_per_executor or tasks
    cores = size.cores_per_worker or task_cores(profile)
    gpus = size.gpus_per_worker
    if gpus is None:
        gpus = int(number(profile, "spark.task.resource.gpu.amount", 0))
    memory = max(executor.overhead_mb // tasks, least_memory_mb)
    if size.memory_per_worker:
        memory = megabytes(size.memory_per_worker)
    settings = dict(profile) | {
        "spark.executor.instances": str(ceil_div(size.workers, together)),
        "spark.executor.cores": str(cores * together),
        "spark.task.cpus": str(cores),
        "spark.executor.memoryOverhead": f"{memory * together}m",
    }
    if not gpus:
        return {name: value for name, value in settings.items() if ".resource.gpu." not in name}
    settings["spark.executor.resource.gpu.amount"] = str(gpus * together)
    settings["spark.task.resource.gpu.amount"] = str(gpus)
    return settings


def with_cores_that_fit(profile: Settings, size: JobSize, capacity: Capacity | None) -> JobSize:
    """Lower the profile's cores where the nodes have fewer for each GPU, and say so."""
    executor = Executor.of(sized(profile, size, 0))
    most = capacity.cores_for(executor.gpus) if capacity else None
    if most is None or most >= executor.cores:
        return size
    cores = max(most // executor.tasks, 1)
    say(
        f"Each worker gets {count(cores, 'core')}, because YARN offers no more for its GPU. A fast GPU needs "
        f"{task_cores(profile)} to decode its photographs; the run's report shows if it waits for data."
    )
    return replace(size, cores_per_worker=cores)
