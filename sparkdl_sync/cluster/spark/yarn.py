"""Asks YARN's ResourceManager whether a job can ever fit. Spark would wait, or fail far from the user."""

from __future__ import annotations

import http.client
import json
import urllib.request
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from sparkdl_sync.cluster.spark.resources import Executor, Settings, amounts, is_on
from sparkdl_sync.console import count, say
from sparkdl_sync.errors import did_you_mean

GPU = "yarn.io/gpu"
CHECK = "spark.sparkdl.checkCapacity"
# An autoscaler leaves the nodes that it has taken away in these states.
_RETIRED = "DECOMMISSIONING,DECOMMISSIONED,SHUTDOWN"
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

    def holds(self, executor: Executor, *, counts_cores: bool = True) -> int:
        """Count the executors that fit in this amount."""
        needs = Amount(executor.gpus, executor.cores if counts_cores else 0, executor.memory_mb)
        return min(have // need for have, need in zip(self, needs, strict=True) if need)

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
    container_memory_mb: int | None = None
    counts_cores: bool = True  # The default resource calculator gives out more cores than a node has.
    may_grow: bool = False
    parents_of_new_queues: Sequence[str] = ()  # by name and by path

    def may_have_queue(self, queue: str) -> bool:
        """Tell whether a queue exists, or may be made when a job is submitted to it."""
        # Placement rules may send a job from the default queue to another, and put a bare name under any parent.
        if not self.queues or queue in self.queues or queue == "default":
            return True
        return any("." not in queue or queue.startswith(f"{parent}.") for parent in self.parents_of_new_queues)

    def cores_for(self, gpus: int) -> int | None:
        """Give the most cores that an executor with so many GPUs can take, and leave enough for the other GPUs."""
        shares = [node.cores * gpus // node.gpus for node in self.nodes if node.gpus >= gpus]
        return min(filter(None, [*shares, self.container_cores]), default=None)


def is_checked(settings: Settings) -> bool:
    """Tell whether a job is to be held against the cluster's present capacity."""
    return is_on(settings, CHECK, default=True)


def read_capacity(hadoop: Settings) -> Capacity | None:
    """Ask the ResourceManager. The result is None if none answers without a login."""
    for address in _addresses(hadoop):
        try:
            nodes = (_get(address, f"nodes?states=RUNNING,{_RETIRED}")["nodes"] or {}).get("node", [])
            return _capacity(nodes, _get(address, "scheduler")["scheduler"]["schedulerInfo"])
        except (OSError, http.client.HTTPException, ValueError, KeyError):
            continue
    return None


def problems(capacity: Capacity, settings: Settings, executors: int) -> Iterator[str]:
    """Yield the reasons why so many executors can never run. Where nodes come and go, a shortage is only mentioned."""
    executor = Executor.of(settings)
    queue = settings.get("spark.yarn.queue", "default")
    shortage = _shortage(capacity, executor, executors, queue)
    if shortage and not capacity.may_grow:
        yield f"{shortage} If the cluster grows on demand, set {CHECK}=false."
    elif excess := _over_container_limit(capacity, executor):
        yield excess
    elif shortage:
        say(f"{shortage} The job is submitted all the same, because this cluster's nodes come and go.")
    if not capacity.may_have_queue(queue):
        names = sorted(name for name in capacity.queues if "." not in name)
        yield f"YARN has no queue '{queue}'.{did_you_mean(queue, names)} Its queues are: {', '.join(names[:20])}."


def _shortage(capacity: Capacity, executor: Executor, executors: int, queue: str) -> str | None:
    """Say why the nodes that run now are too few or too small, if they are."""
    if not capacity.nodes:
        return "YARN has no running NodeManager."
    if executor.gpus and not any(node.gpus for node in capacity.nodes):
        return (
            f"No node offers {GPU}. Turn on yarn.nodemanager.resource-plugins on the GPU nodes, "
            "or train on CPUs with --gpus-per-worker 0."
        )
    large_enough = [node for node in capacity.nodes if node.holds(executor)]
    if not large_enough:
        largest = max(capacity.nodes)
        short = next(name for name in Amount._fields if getattr(largest, name) < getattr(executor, name))
        return f"An executor needs {executor}, and the largest node has {largest}. {_ask_for_less(short)}."
    gang = f"The job needs {count(executors, 'executor')} with {executor} each"
    room = sum(node.holds(executor, counts_cores=capacity.counts_cores) for node in large_enough)
    if room < executors:
        return f"{gang}, and the whole cluster has room for {room}. Use --workers {room * executor.tasks} or fewer."
    quota = capacity.queues.get(queue)
    if quota is not None and (room := quota.holds(executor, counts_cores=capacity.counts_cores)) < executors:
        fewer = f"--workers {room * executor.tasks} or fewer" if room else "smaller workers"
        return f"{gang}, and the queue {queue} allows a user {quota}. Use {fewer}, or another --queue."
    return None


def _over_container_limit(capacity: Capacity, executor: Executor) -> str | None:
    """Say which of the ResourceManager's limits on one container an executor exceeds, if any."""
    limits = {"cores": (capacity.container_cores, "vcores"), "memory_mb": (capacity.container_memory_mb, "mb")}
    for name, (limit, unit) in limits.items():
        if limit is not None and getattr(executor, name) > limit:
            return (
                f"An executor needs {executor}, and yarn.scheduler.maximum-allocation-{unit} is {limit}. "
                f"{_ask_for_less(name)}, or have an administrator raise that limit."
            )
    return None


def _ask_for_less(resource: str) -> str:
    return f"Lower {_FLAGS[resource]} or --workers-per-executor ({_SETTINGS[resource]})"


def free_now(capacity: Capacity | None) -> str:
    """Give a sentence on what is free, with a leading space, or an empty string."""
    if capacity is None or not capacity.free:
        return ""
    return f" The cluster has {Amount(*map(sum, zip(*capacity.free, strict=True)))} free."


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


def _capacity(nodes: Sequence[Mapping[str, Any]], scheduler: Mapping[str, Any]) -> Capacity:
    running = [node for node in nodes if node["state"] == "RUNNING"]
    queues = list(_queues(scheduler))
    leaves = [queue for queue in queues if "userLimitFactor" in queue]
    container = scheduler.get("maximumAllocation", {})
    return Capacity(
        nodes=[_amount(node["totalResource"]) for node in running],
        free=[_amount(node["availableResource"]) for node in running],
        queues={name: _user_quota(leaf) for leaf in leaves for name in _names(leaf)},
        container_cores=container.get("vCores") or None,
        container_memory_mb=container.get("memory") or None,
        # The reply does not name the resource calculator. One that counts only memory gives this limit a single core.
        counts_cores=any(leaf.get("AMResourceLimit", {}).get("vCores", 0) > 1 for leaf in leaves),
        may_grow=not running or len(running) < len(nodes),
        parents_of_new_queues=[name for queue in queues if _makes_queues(queue) for name in _names(queue)],
    )


def _queues(queue: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    """Yield a queue of the capacity scheduler, and all those under it."""
    yield queue
    for child in (queue.get("queues") or {}).get("queue", []):
        yield from _queues(child)


def _names(queue: Mapping[str, Any]) -> tuple[str, ...]:
    path = queue.get("queuePath", queue["queueName"])
    return queue["queueName"], path, path.removeprefix("root.")


def _makes_queues(queue: Mapping[str, Any]) -> bool:
    """Tell whether a queue gets children on their first use. Hadoop 3.1 and 3.2 have only the first field."""
    return bool(queue.get("autoCreateChildQueueEnabled")) or queue.get("autoCreationEligibility", "off") != "off"


def _user_quota(queue: Mapping[str, Any]) -> Amount | None:
    """Give the most that one user gets in a queue. Its figures cover the default partition, so labels void them."""
    if "maxEffectiveCapacity" not in queue or len(queue["capacities"]["queueCapacitiesByPartition"]) != 1:
        return None
    factor = queue["userLimitFactor"]
    pairs = zip(_amount(queue["maxEffectiveCapacity"]), _amount(queue["minEffectiveCapacity"]), strict=True)
    return Amount(*(min(most, int(share * factor)) if factor > 0 and share else most for most, share in pairs))
