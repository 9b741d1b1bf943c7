"""Turns a split and an order of micro-batches into a stream of batches on the device."""

from __future__ import annotations

import contextlib
import functools
import math
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sparkdl_sync.columns.encoder import Rows
from sparkdl_sync.config.schema import RunConfig
from sparkdl_sync.console import say
from sparkdl_sync.dataset.loader import Loader
from sparkdl_sync.dataset.loading.prefetch import Prefetcher
from sparkdl_sync.dataset.loading.processes.client import Ring
from sparkdl_sync.dataset.loading.processes.server import Source
from sparkdl_sync.dataset.manifest import Manifest, Split
from sparkdl_sync.dataset.reader import SplitReader, stored_bytes
from sparkdl_sync.engine.batch import Batch, Part
from sparkdl_sync.engine.device import Processor
from sparkdl_sync.engine.task import Task
from sparkdl_sync.schedule import draws, loading
from sparkdl_sync.schedule.order import MicroBatch, shuffled_whole
from sparkdl_sync.storage import Location, retries

_MB = 2**20
_ROWS_LOADED_AT_ONCE = 4096
# CUDA must never keep an address pinned that has been unmapped, so these last as long as the process.
_pinned: list[NDArray[np.uint8]] = []


class Batches(Protocol):
    """A source of one split's batches."""

    split: Split

    def batches(self, order: Iterable[MicroBatch]) -> Generator[Batch, None, None]:
        """Yield the batches of an order. Whoever needs one after taking the next must copy it."""


class Feeds(NamedTuple):
    train: Batches
    validation: Batches


class Feed:
    """Reads a dataset's split. It decodes in the processor's loader processes, in threads, or as a batch is needed."""

    def __init__(
        self,
        dataset: Location,
        manifest: Manifest,
        split: str,
        loader: Loader,
        config: RunConfig,
        processor: Processor,
        *,
        training: bool,
    ) -> None:
        self.split = manifest.splits[split]
        self._sample_bytes = loader.sample_bytes
        self._load_targets = loader.targets.loader(self.split.rows, training=training)
        self._seed = config.seed
        self._processor = processor
        self._budget = config.loader.prefetch_mb * _MB
        self._transfer = Transfer() if processor.is_cuda else None
        open_reader = functools.partial(
            SplitReader,
            dataset,
            manifest,
            split,
            loader.columns,
            memory_bytes=config.loader.memory_mb * _MB,
            cache_bytes=config.loader.cache_mb * _MB if training else 0,
        )
        processes = processor.loader_processes
        decoding = loader.decoding(training=training)
        self._ring: Ring | None = None
        if processes and decoding:
            slots = loading.ring_slots(config.loader, math.prod(decoding.shape), processes.count)
            self._ring = processes.open_ring(Source(open_reader, decoding, self._budget, retries.limit()), slots)
            if processor.is_cuda and not _pin(self._ring.slots):
                say("CUDA would not pin the loader's shared memory, so each batch is copied once more.")
        else:
            self._reader = open_reader()
            self._reading = threading.Lock()  # The thread of an order that was given up may be in its last read.
            self._load = loader.inputs.loader(self.split.rows, training=training)
        self.uses_processes = self._ring is not None
        # Threads would only take turns with the training for its core and for the interpreter.
        is_read_once = shuffled_whole(self.split.group_bytes)
        self._is_direct = loader.is_light and is_read_once and processor.loader_threads == 1 and not processor.is_cuda

    def batches(self, order: Iterable[MicroBatch]) -> Generator[Batch, None, None]:
        """Yield the batches of an order. Whoever needs one after taking the next must copy it."""
        if self._transfer:
            self._transfer.finish()  # The last pass may still be copying from the ring.
        if self._ring:
            on_host = self._from_processes(self._ring, order)
        else:
            on_host = self._directly(order) if self._is_direct else self._from_threads(order)
        with contextlib.closing(on_host):
            yield from map(self._transfer.to_device, on_host) if self._transfer else on_host

    def _from_processes(self, ring: Ring, order: Iterable[MicroBatch]) -> Generator[Batch, None, None]:
        for planned, decoded, rows in ring.batches(order, kept=loading.BATCHES_IN_TRANSIT):
            yield self._batch(planned, torch.from_numpy(decoded), rows)

    def _from_threads(self, order: Iterable[MicroBatch]) -> Generator[Batch, None, None]:
        with contextlib.closing(Prefetcher(self._jobs(order), self._processor.loader_threads, self._budget)) as made:
            yield from made

    def _directly(self, order: Iterable[MicroBatch]) -> Generator[Batch, None, None]:
        """Load a run of batches at a time, while the loader's code is in the processor's cache.

        The runs go by rows, so that the workers load in the same steps and do not wait for one another in turn.
        """
        loaded = []
        rows = 0
        for planned in order:
            loaded.append(self._loaded_batch(planned, self._reader.rows(planned)))
            rows += len(planned.samples)
            if rows >= _ROWS_LOADED_AT_ONCE:
                yield from loaded
                loaded.clear()
                rows %= _ROWS_LOADED_AT_ONCE
        yield from loaded

    def _jobs(self, order: Iterable[MicroBatch]) -> Iterator[tuple[int, Callable[[], Batch]]]:
        """Yield, for each micro-batch, the memory that it will take and a function that makes it."""
        for planned in order:
            with self._reading:
                rows = self._reader.rows(planned)
            loaded = len(planned.samples) * self._sample_bytes
            size = max(stored_bytes(rows) + loaded, self._budget // loading.MOST_BATCHES_AHEAD)
            yield size, functools.partial(self._loaded_batch, planned, rows)

    def _loaded_batch(self, planned: MicroBatch, rows: Rows) -> Batch:
        return self._batch(planned, self._load(planned, rows), rows)

    def _batch(self, planned: MicroBatch, inputs: Any, rows: Rows) -> Batch:
        parts = tuple(Part(len(part.samples), self._seed_of(part)) for part in planned.parts)
        targets = self._load_targets(planned, rows)
        batch = Batch(
            inputs, targets, len(planned.samples), self._seed_of(planned), planned.number, parts, planned=planned
        )
        # A tensor that lies in pinned memory already, as a ring's does, is not copied.
        return batch.map(Tensor.pin_memory) if self._processor.is_cuda else batch

    def _seed_of(self, planned: MicroBatch) -> int:
        return draws.transform_seed(self._seed, planned.epoch, planned.number)


def dataset_feeds(dataset: Location, manifest: Manifest, task: Task, config: RunConfig, processor: Processor) -> Feeds:
    """Open a dataset's splits for training."""
    return Feeds(
        Feed(dataset, manifest, "train", task.loader, config, processor, training=True),
        Feed(dataset, manifest, "val", task.loader, config, processor, training=False),
    )


class Transfer:
    """Moves batches to a GPU on a stream of its own, while it computes on the batch before.

    When `to_device` returns, all but the last BATCHES_IN_TRANSIT have arrived.
    """

    def __init__(self) -> None:
        self._copies = torch.cuda.Stream()
        self._arrivals: deque[torch.cuda.Event] = deque()

    def to_device(self, batch: Batch) -> Batch:
        """Start to copy a batch, and make the computing stream wait for it."""
        computing = torch.cuda.current_stream()
        with torch.cuda.stream(self._copies):
            moved = batch.map(lambda tensor: tensor.cuda(non_blocking=True))
        computing.wait_stream(self._copies)
        for tensor in moved.tensors():
            tensor.record_stream(computing)
        # A blocking event lets the host sleep, which leaves its core to a decoder.
        self._arrivals.append(computing.record_event(torch.cuda.Event(blocking=True)))
        if len(self._arrivals) > loading.BATCHES_IN_TRANSIT:
            self._arrivals.popleft().synchronize()
        return moved

    def finish(self) -> None:
        """Wait until no copy still reads the host's memory."""
        self._copies.synchronize()


def _pin(memory: NDArray[np.uint8]) -> bool:
    """Let the GPU copy straight from this memory, and say whether CUDA agreed."""
    # CUDA keeps a failure as the thread's last error, which would fail that thread's next kernel.
    with ThreadPoolExecutor(1) as thread:
        status = thread.submit(torch.cuda.cudart().cudaHostRegister, memory.ctypes.data, memory.nbytes, 0).result()
    _pinned.append(memory)
    return int(status) == 0
