"""The data order: which samples make up micro-batch j of an epoch.

A sample is a row's index in its split. Nothing here knows how many workers there are. Stored runs
resume through this code, so its output and its constants must never change.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sparkdl_sync.arithmetic import ceil_div
from sparkdl_sync.schedule import draws
from sparkdl_sync.schedule.steps import Geometry

WINDOW_ROW_GROUPS = 4
SHUFFLE_WHOLE_BYTES = 256 * 2**20


@dataclass(frozen=True)
class MicroBatch:
    """The samples of one numbered micro-batch, and the lane that it belongs to."""

    epoch: int
    number: int
    lane: int
    samples: NDArray[np.int64]
    # The row groups that the lane goes on drawing from; a reader may drop the lane's others.
    window: range | tuple[int, ...]
    parts: tuple[MicroBatch, ...] = ()  # if it was merged from several


class _Window(NamedTuple):
    begin: int
    samples: NDArray[np.int64]
    row_groups: tuple[int, ...]


class EpochOrder:
    """The order of one epoch's samples.

    Row groups are permuted and laid end to end. Each lane takes a span of them, which is shuffled in windows.
    Only one window a lane is ever held, so the cost does not grow with the number of samples.
    With `whole`, which suits a split that every worker can hold, all samples are shuffled at once.
    """

    def __init__(self, geometry: Geometry, group_rows: Sequence[int], seed: int, epoch: int, *, whole: bool) -> None:
        self._geometry = geometry
        self._epoch = epoch
        self._stream = draws.stream_seed(seed, "samples", epoch)
        rows = np.asarray(group_rows, np.int64)
        self._groups = draws.shuffled(draws.stream_seed(seed, "row groups", epoch), np.arange(len(rows)))
        self._first_sample = (np.cumsum(rows) - rows)[self._groups]
        self._edges = np.concatenate([[0], np.cumsum(rows[self._groups])])
        self._spans = np.concatenate([[0], np.cumsum(_lane_sizes(geometry))])
        self._windows: dict[int, _Window] = {}
        self._whole = draws.shuffled(self._stream, np.arange(geometry.samples)) if whole else None

    def micro_batch(self, number: int) -> MicroBatch:
        """Give the epoch's micro-batch with this number."""
        size = self._geometry.micro_batch
        turn, lane = divmod(number, self._geometry.lanes)
        if self._whole is not None:
            samples = self._whole[number * size : (number + 1) * size]
            return MicroBatch(self._epoch, number, lane, samples, range(len(self._groups)))
        position = int(self._spans[lane]) + turn * size
        end = min(position + size, int(self._spans[lane + 1]))
        parts = []
        while position < end:
            window = self._window(lane, position)
            parts.append(window.samples[position - window.begin : end - window.begin])
            position += len(parts[-1])
        return MicroBatch(self._epoch, number, lane, np.concatenate(parts), window.row_groups)

    def _window(self, lane: int, position: int) -> _Window:
        held = self._windows.get(lane)
        if held is not None and 0 <= position - held.begin < len(held.samples):
            return held
        span_begin, span_end = self._spans[lane : lane + 2]
        first, current = np.searchsorted(self._edges, [span_begin, position], "right") - 1
        low = current - (current - first) % WINDOW_ROW_GROUPS
        high = min(low + WINDOW_ROW_GROUPS, len(self._groups))
        positions = np.arange(max(self._edges[low], span_begin), min(self._edges[high], span_end))
        slots = np.searchsorted(self._edges, positions, "right") - 1
        samples = draws.shuffled(self._stream, self._first_sample[slots] + positions - self._edges[slots])
        row_groups = tuple(self._groups[slots[0] : slots[-1] + 1].tolist())
        self._windows[lane] = _Window(int(positions[0]), samples, row_groups)
        return self._windows[lane]


def _lane_sizes(geometry: Geometry) -> NDArray[np.int64]:
    count = geometry.micro_batches
    lanes = geometry.lanes
    size = geometry.micro_batch
    sizes = (count - np.arange(lanes) + lanes - 1) // lanes * size
    sizes[(count - 1) % lanes] -= count * size - geometry.samples
    return sizes


def shuffled_whole(group_bytes: Sequence[int]) -> bool:
    """Tell whether a split is small enough to be shuffled whole."""
    return sum(group_bytes) <= SHUFFLE_WHOLE_BYTES


def window_bytes(group_bytes: Sequence[int], lanes: int, workers: int) -> int:
    """Give the most stored bytes that one worker's windows hold at a time."""
    if shuffled_whole(group_bytes):
        return sum(group_bytes)
    return min(sum(group_bytes), ceil_div(lanes, workers) * WINDOW_ROW_GROUPS * max(group_bytes))


def evaluation_share(group_rows: Sequence[int], size: int, rank: int, workers: int) -> Iterator[MicroBatch]:
    """Yield one worker's part of a split, in stored order. The batches are the same for any number of workers."""
    ends = np.cumsum(group_rows)
    total = int(ends[-1])
    count = ceil_div(total, size)
    for number in range(count * rank // workers, count * (rank + 1) // workers):
        samples = np.arange(number * size, min((number + 1) * size, total))
        yield MicroBatch(0, number, 0, samples, (int(np.searchsorted(ends, samples[-1], "right")),))
