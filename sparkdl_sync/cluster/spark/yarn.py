"""Asks YARN's ResourceManager whether a job can ever fit. Spark would wait, or fail far from the user."""

from __future__ import annotations

import http.client
import json
import urllib.request
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from sparkdl_sync.cluster.spark.resources import Executor, Settings, amounts
from sparkdl_sync.console import count
from sparkdl_sync.errors import did_you_mean

GPU = "yarn.io/gpu"
_FLAGS = {"gpus": "--gpus-per-worker", "cores": "--cores-per-worker", "memory_mb": "--memory-per-worker"}
_SETTINGS = {
    "gpus": "spark.executor.resource.gpu.amount",
    "cores": "spark.executor.cores",
    "memory_mb": "spark.executor.memoryOverhead",
}


class Amount(NamedTuple):
    """An amount of GPUs, cores and memory."""

    gpus: int
    cores: int
    memory_mb: int

    def holds(self, executor: Executor) -> int:
        """Count the executors that fit in this amount."""
        return min(have // need for have, need in zip(self, _need(executor), strict=True) if need)

    def __str__(self) -> str:
        return amounts(*self)


@dataclass(frozen=True)
class Capacity:
    """What a cluster has: each node's size, what is free on it, and the limits on a job."""

    nodes: Sequence[Amount]
    free: Sequence[Amount]
    # The most that one user gets in each leaf queue, by name and by path. None where it is not known.
    queues: Mapping[str, Amount | None]
    container_cores: int | None = None  # the most that one container may have, if that is known

    def cores_for(self, gpus: int) -> int | None:
        """Give the most cores that an executor with so many GPUs can take, and leave enough for the other GPUs."""
        shares = [node.cores * gpus // node.gpus for node in self.nodes if node.gpus >= gpus]
        return min(filter(None, [*shares, self.container_cores]), default=None)


def read_capacity(hadoop: Settings) -> Capacity | None:
    """Ask the ResourceManager. The result is None if none answers without a login."""
    for address in _addresses(hadoop):
        try:
            nodes = (_get(address, "nodes?states=RUNNING")["nodes"] or {}).get("node", [])
            scheduler = _get(address, "scheduler")["scheduler"]["schedulerInfo"]
            return Capacity(
                nodes=[_amount(node["totalResource"]) for node in nodes],
                free=[_amount(node["availableResource"]) for node in nodes],
                queues=dict(_leaf_queues(scheduler)),
                container_cores=_container_cores(scheduler),
            )
        except (OSError, http.client.HTTPException, ValueError, KeyError):
            continue
    return None


def problems(capacity: Capacity, settings: Settings, executors: int) -> Iterator[str]:
    """Yield the reasons why so many executors can never run."""
    executor = Executor.of(settings)
    queue = settings.get("spark.yarn.queue", "default")
    gang = f"The job needs {count(executors, 'executor')} with {executor} each"
    room = sum(node.holds(executor) for node in capacity.nodes)
    if not capacity.nodes:
        yield "YARN has no running NodeManager. Ask the cluster's administrator."
    elif executor.gpus and not any(node.gpus for node in capacity.nodes):
        yield (
            f"No node offers {GPU}. Turn on yarn.nodemanager.resource-plugins on the GPU nodes, "
            "or train on CPUs with --gpus-per-worker 0."
        )
    elif room == 0:
        largest = max(capacity.nodes)
        short = next(name for name in Amount._fields if getattr(largest, name) < getattr(executor, name))
        yield (
            f"An executor needs {executor}, and the largest node has {largest}. "
            f"Lower {_FLAGS[short]} or --workers-per-executor ({_SETTINGS[short]})."
        )
    elif room < executors:
        yield f"{gang}, and the whole cluster has room for {room}. Use --workers {room * executor.tasks} or fewer."
    elif (quota := capacity.queues.get(queue)) is not None and quota.holds(executor) < executors:
        most = quota.holds(executor) * executor.tasks
        fewer = f"--workers {most} or fewer" if most else "smaller workers"
        yield f"{gang}, and the queue {queue} allows a user {quota}. Use {fewer}, or another --queue."
    # Placement rules may send a job from the default queue to another.
    if capacity.queues and queue not in capacity.queues and queue != "default":
        names = sorted(name for name in capacity.queues if "." not in name)
        yield f"YARN has no queue '{queue}'.{did_you_mean(queue, names)} Its queues are: {', '.join(names[:20])}."


def free_now(capacity: Capacity | None) -> str:
    """Give a sentence on what is free, with a leading space, or an empty string."""
    if capacity is None or not capacity.free:
        return ""
    return f" The cluster has {Amount(*map(sum, zip(*capacity.free, strict=True)))} free."


def _need(executor: Executor) -> Amount:
    return Amount(executor.gpus, executor.cores, executor.memory_mb)


def _addresses(hadoop: Settings) -> Iterator[str]:
    if hadoop.get("yarn.http.policy") == "HTTPS_ONLY":
        scheme = "https"
        key = "webapp.https.address"
        port = 8090
    else:
        scheme = "http"
        key = "webapp.address"
        port = 8088
    ids = [name.strip() for name in hadoop.get("yarn.resourcemanager.ha.rm-ids", "").split(",") if name.strip()]
    for suffix in [f".{name}" for name in ids] or [""]:
        host = hadoop.get(f"yarn.resourcemanager.hostname{suffix}")
        if address := hadoop.get(f"yarn.resourcemanager.{key}{suffix}") or (host and f"{host}:{port}"):
            yield f"{scheme}://{address}"


def _get(address: str, path: str) -> Any:
    request = urllib.request.Request(f"{address}/ws/v1/cluster/{path}", headers={"Accept": "application/json"})
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=5) as reply:
        return json.load(reply)


def _amount(resource: Mapping[str, Any]) -> Amount:
    others = resource.get("resourceInformations", {}).get("resourceInformation", [])
    gpus = next((other["value"] for other in others if other["name"] == GPU), 0)
    return Amount(gpus, resource["vCores"], resource["memory"])


def _container_cores(scheduler: Mapping[str, Any]) -> int | None:
    """Read yarn.scheduler.maximum-allocation-vcores, which the capacity scheduler shows for its root queue."""
    return scheduler.get("maximumAllocation", {}).get("vCores") or None


def _leaf_queues(queue: Mapping[str, Any]) -> Iterator[tuple[str, Amount | None]]:
    """Yield each name of the capacity scheduler's leaf queues, with its quota for one user."""
    for child in (queue.get("queues") or {}).get("queue", []):
        yield from _leaf_queues(child)
    if "userLimitFactor" in queue:
        path = queue.get("queuePath", queue["queueName"])
        for name in (queue["queueName"], path, path.removeprefix("root.")):
            yield name, _user_quota(queue)


def _user_quota(queue: Mapping[str, Any]) -> Amount | None:
    """Give the most that one user gets in a queue. Its figures cover the default partition, so labels void them."""
    if "maxEffectiveCapacity" not in queue or len(queue["capacities"]["queueCapacitiesByPartition"]) != 1:
        return None
    factor = queue["userLimitFactor"]
    pairs = zip(_amount(queue["maxEffectiveCapacity"]), _amount(queue["minEffectiveCapacity"]), strict=True)
    return Amount(*(min(most, int(share * factor)) if factor > 0 and share else most for most, share in pairs))
