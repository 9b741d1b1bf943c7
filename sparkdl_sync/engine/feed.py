"""Turns a split and an order of micro-batches into a stream of batches on the device."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Protocol

import torch
from torch import Tensor

from sparkdl_sync.config.schema import Loader
from sparkdl_sync.console import say
from sparkdl_sync.data.dataset.manifest import Manifest, Split
from sparkdl_sync.data.dataset.reader import Rows, SplitReader
from sparkdl_sync.data.images.decode import UnreadableImageError
from sparkdl_sync.data.loading.prefetch import Prefetcher
from sparkdl_sync.data.loading.processes.client import Ring
from sparkdl_sync.data.loading.processes.messages import Source
from sparkdl_sync.engine import transfer
from sparkdl_sync.engine.device import Processor
from sparkdl_sync.engine.task import Batch, Collate, Task
from sparkdl_sync.errors import SparkdlError
from sparkdl_sync.schedule import loading
from sparkdl_sync.schedule.order import MicroBatch
from sparkdl_sync.storage import Location, retries


class Batches(Protocol):
    split: Split

    def batches(self, order: Iterable[MicroBatch]) -> Generator[Batch, None, None]:
        """Yield the batches of an order. Whoever needs one after taking the next must copy it."""


class Feed:
    """It decodes in the processor's loader processes if it has any and the task allows, and otherwise in threads."""

    def __init__(
        self,
        dataset: Location,
        manifest: Manifest,
        name: str,
        task: Task,
        processor: Processor,
        loader: Loader,
        *,
        training: bool,
    ) -> None:
        self.split = manifest.splits[name]
        self._transfer = transfer.Transfer() if processor.is_cuda else None
        open_reader = functools.partial(
            SplitReader,
            manifest.folder(dataset, name),
            self.split,
            task.columns,
            memory_bytes=loader.memory_mb * 2**20,
            cache_bytes=loader.cache_mb * 2**20 if training else 0,
            foreign=manifest.foreign,
        )
        budget = loader.prefetch_mb * 2**20
        processes = processor.loader_processes
        decoding = task.decoding(training=training)
        self._host: _InProcesses | _InThreads
        if processes and decoding:
            slots = loading.ring_slots(loader, math.prod(decoding.shape), processes.count)
            ring = processes.open_ring(Source(open_reader, decoding, budget, retries.limit()), slots)
            self._host = _InProcesses(ring, task, cuda=processor.is_cuda)
        else:
            collate = task.collate(self.split.rows, training=training)
            self._host = _InThreads(open_reader(), collate, task.sample_bytes, processor, budget)
        self.uses_processes = isinstance(self._host, _InProcesses)

    def batches(self, order: Iterable[MicroBatch]) -> Generator[Batch, None, None]:
        if self._transfer:
            self._transfer.finish()  # The last pass may still be copying from the ring.
        try:
            with contextlib.closing(self._host.batches(order)) as batches:
                yield from map(self._transfer.to_device, batches) if self._transfer else batches
        except UnreadableImageError as error:
            # Skipping it here would change the step. Only a foreign dataset has not been checked.
            raise SparkdlError(
                f"An image cannot be read: {error}. `sparkdl-sync prepare` names and skips such ones."
            ) from None


class _InProcesses:
    def __init__(self, ring: Ring, task: Task, *, cuda: bool) -> None:
        self._ring = ring
        self._task = task
        self._cuda = cuda
        if cuda and not transfer.pin(ring.slots):
            say("CUDA would not pin the loader's shared memory, so each batch is copied once more.")

    def batches(self, order: Iterable[MicroBatch]) -> Generator[Batch, None, None]:
        for planned, pixels, others in self._ring.batches(order, kept=loading.BATCHES_IN_TRANSIT):
            batch = self._task.assemble(planned, torch.from_numpy(pixels), others)
            yield _pinned(batch) if self._cuda else batch


class _InThreads:
    def __init__(
        self, reader: SplitReader, collate: Collate, sample_bytes: int, processor: Processor, budget: int
    ) -> None:
        self._reader = reader
        self._collate = collate
        self._sample_bytes = sample_bytes
        self._processor = processor
        self._budget = budget

    def batches(self, order: Iterable[MicroBatch]) -> Generator[Batch, None, None]:
        with contextlib.closing(Prefetcher(self._jobs(order), self._processor.loader_threads, self._budget)) as made:
            yield from made

    def _jobs(self, order: Iterable[MicroBatch]) -> Iterator[tuple[int, Callable[[], Batch]]]:
        for batch in order:
            rows = self._reader.rows(batch)
            stored = sum(len(value) for column in rows.values() for value in column if isinstance(value, bytes))
            size = max(stored + len(batch.samples) * self._sample_bytes, self._budget // loading.MOST_BATCHES_AHEAD)
            yield size, functools.partial(self._make, batch, rows)

    def _make(self, planned: MicroBatch, rows: Rows) -> Batch:
        batch = self._collate(planned, rows)
        return _pinned(batch) if self._processor.is_cuda else batch


def _pinned(batch: Batch) -> Batch:
    """Copy a batch's tensors to pinned memory. One that lies there already, as a ring's does, is not copied."""
    return tuple(x.pin_memory() if isinstance(x, Tensor) else x for x in batch)
