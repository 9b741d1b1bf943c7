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
    firsts = dict(zip(sizes, accumulate(sizes.values(), initial=0), strict=False))
    leaders = tuple(firsts.values())
    placed: Counter[str] = Counter()
    ranks = []
    for host in hosts:
        local = placed[host]
        placed[host] += 1
        rank = firsts[host] + local
        crossed = [other for other, size in sizes.items() if size > local]
        ranks.append(RankInfo(host, rank, len(hosts), local, sizes[host], crossed.index(host), len(crossed), leaders))
    return ranks
