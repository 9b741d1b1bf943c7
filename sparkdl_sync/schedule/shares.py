"""Deals a step's micro-batches to the workers, so that a faster worker gets more of them.

Every worker hears the same paces and runs this code, so all arrive at the same deal with no further exchange.
"""

from __future__ import annotations

import statistics
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

# A pace is the median over so many steps, so that a pause of one or two changes nothing.
_STEPS_COMPARED = 5
# A deal must shorten a step by this much. Less is within the noise of equal workers.
_LEAST_GAIN = 0.05


@dataclass(frozen=True)
class Deal:
    """Micro-batch j belongs to the worker `owners[j % len(owners)]`. A lane thus stays with one worker."""

    owners: tuple[int, ...]

    @classmethod
    def even(cls, lanes: int, workers: int) -> Deal:
        return cls(tuple(lane % workers for lane in range(lanes)))

    def share(self, micro_batches: range, rank: int) -> list[int]:
        """List the micro-batches that one worker computes. There may be none."""
        return [j for j in micro_batches if self.owners[j % len(self.owners)] == rank]

    def with_counts(self, counts: Sequence[int]) -> Deal:
        """Give each worker so many lanes, and move as few as possible."""
        wanted = list(counts)
        owners = list(self.owners)
        given_up = []
        for lane, owner in enumerate(owners):
            wanted[owner] -= 1
            if wanted[owner] < 0:
                given_up.append(lane)
        takers = [rank for rank, more in enumerate(wanted) for _ in range(more)]
        for lane, rank in zip(given_up, takers, strict=True):
            owners[lane] = rank
        return Deal(tuple(owners))


def balanced(counts: Sequence[int], paces: Sequence[float]) -> list[int]:
    """Move lanes from the worker that finishes last, for as long as another would finish them sooner.

    A pace is the seconds for one micro-batch. Every worker keeps a lane, or its recovery would never show.
    """
    counts = list(counts)
    ranks = range(len(counts))
    while True:
        giver = max(ranks, key=lambda rank: counts[rank] * paces[rank])
        taker = min(ranks, key=lambda rank: (counts[rank] + 1) * paces[rank])
        if counts[giver] == 1 or (counts[taker] + 1) * paces[taker] >= counts[giver] * paces[giver]:
            return counts
        counts[giver] -= 1
        counts[taker] += 1


class Dealer:
    """Follows the workers' paces.

    A new deal wastes what was read ahead, which is taken to cost half a step and `change_seconds`. So the deal
    changes once keeping it has cost as much.
    """

    def __init__(self, lanes: int, per_step: int, workers: int, change_seconds: float) -> None:
        self.deal = Deal.even(lanes, workers)
        self._counts = [self.deal.owners.count(rank) for rank in range(workers)]
        self._turns = per_step / lanes  # of each lane in a step
        self._has_choice = 1 < workers < lanes
        self._change_seconds = change_seconds
        self._recent: deque[Sequence[float]] = deque(maxlen=_STEPS_COMPARED)
        self._lost_seconds = 0.0

    def see(self, paces: Sequence[float]) -> None:
        """Take each worker's pace in one step. It is 0 while that is not known."""
        if not (self._has_choice and paces and all(paces)):
            return
        self._recent.append(paces)
        if len(self._recent) < _STEPS_COMPARED:
            return
        medians = list(map(statistics.median, zip(*self._recent, strict=True)))
        counts = balanced(self._counts, medians)
        present = self._step_seconds(self._counts, medians)
        gain = present - self._step_seconds(counts, medians)
        self._lost_seconds = self._lost_seconds + gain if gain > _LEAST_GAIN * present else 0
        if self._lost_seconds > present / 2 + self._change_seconds:
            self.deal = self.deal.with_counts(counts)
            self._counts = counts
            self._recent.clear()
            self._lost_seconds = 0

    def _step_seconds(self, counts: Sequence[int], paces: Sequence[float]) -> float:
        return self._turns * max(count * pace for count, pace in zip(counts, paces, strict=True))
