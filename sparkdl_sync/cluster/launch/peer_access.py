"""Decides whether NCCL may link a host's GPUs directly (P2P).

NCCL chooses P2P from the host's topology, even where a device cgroup forbids a worker to open its peer's GPU.
The first collective then fails.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Sequence

from sparkdl_sync.cluster.launch.control import Findings

DISABLE_P2P = "NCCL_P2P_DISABLE"
NOTICE = (
    f"Workers that share a host cannot see each other's GPUs, so {DISABLE_P2P}=1 is their default, and their sums "
    "go through host memory. For NVLink or direct PCIe, give one executor all of a node's GPUs, "
    "with --profile gpu-node-8 or --workers-per-executor."
)


def must_disable(findings: Sequence[Findings]) -> bool:
    """Tell whether some worker cannot see a peer's GPU, unless the user has set P2P for every worker."""
    by_host = defaultdict(list)
    for found in findings:
        if found.cuda_report is not None:
            by_host[found.host].append(found)
    if all(found.sets_p2p for workers in by_host.values() for found in workers):
        return False
    pairs = (pair for workers in by_host.values() for pair in itertools.permutations(workers, 2))
    return any(_is_hidden(owner, peer) for owner, peer in pairs)


def _is_hidden(owner: Findings, peer: Findings) -> bool:
    """Tell whether nvidia-smi shows a worker's GPU to that worker, but not to its peer."""
    return any(gpu in owner.visible_gpus and gpu not in peer.visible_gpus for gpu in owner.gpus)
