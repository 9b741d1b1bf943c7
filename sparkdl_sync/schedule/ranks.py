"""Gives each task of a gang its rank."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate


@dataclass(frozen=True)
class RankInfo:
    """A worker's place: in the gang, on its host, and among those with its local rank on other hosts."""

    host: str
    rank: int
    size: int
    local_rank: int
    local_size: int
    cross_rank: int
    cross_size: int
    leaders: tuple[int, ...]  # the first rank of each host


def assign_ranks(hosts: Sequence[str]) -> list[RankInfo]:
    """Give each task its ranks, from each task's host. Horovod needs a host's ranks to be consecutive."""
    sizes = Counter(hosts)
    by_rank = sorted(range(len(hosts)), key=lambda task: (hosts.index(hosts[task]), task))
    placed: Counter[str] = Counter()
    crossed: Counter[int] = Counter()
    result = {}
    leaders = tuple(accumulate(sizes.values(), initial=0))[:-1]
    for rank, task in enumerate(by_rank):
        host = hosts[task]
        local = placed[host]
        cross_size = len([size for size in sizes.values() if size > local])
        result[task] = RankInfo(host, rank, len(hosts), local, sizes[host], crossed[local], cross_size, leaders)
        placed[host] += 1
        crossed[local] += 1
    return [result[task] for task in range(len(hosts))]
