"""Photographs that are decoded in other processes."""

import contextlib
import dataclasses
import itertools
import threading
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from sparkdl_sync.config.resolve import resolve
from sparkdl_sync.dataset.loading.processes.client import LoaderProcesses
from sparkdl_sync.dataset.manifest import read_manifest
from sparkdl_sync.engine.device import Processor
from sparkdl_sync.engine.feed import Feed
from sparkdl_sync.schedule.loading import BATCHES_IN_TRANSIT, decoding_processes
from sparkdl_sync.schedule.order import EpochOrder
from sparkdl_sync.schedule.steps import Geometry
from sparkdl_sync.storage import locate
from sparkdl_sync.tasks.spec import TaskSpec
from tests.recipes.tasks import build_task

# A ring of eight slots, which an epoch goes round three times.
CONFIG = resolve("imagenet-1h", {"image.size": 80, "batch_size": 8, "micro_batch": 8, "loader.prefetch_mb": 1})
THREADS = Processor(torch.device("cpu"), torch.float32, 2)


@pytest.fixture(scope="module")
def processes():
    with contextlib.closing(LoaderProcesses(3)) as processes:
        yield dataclasses.replace(THREADS, loader_processes=processes)


def feed_of(dataset, processor, *, training=True):
    manifest = read_manifest(locate(dataset))
    task = build_task(CONFIG, TaskSpec.of(manifest), THREADS.device)
    return Feed(locate(dataset), manifest, "train", task.loader, CONFIG, processor, training=training)


def epoch_of(feed, epoch=0):
    order = EpochOrder(Geometry(211, 8, 8, 1), feed.split.group_rows, 0, epoch, whole=False)
    return [order.micro_batch(number) for number in range(27)]


def copies(batches):
    return [(batch.inputs.clone(), batch.targets, batch.seed) for batch in batches]


@pytest.mark.parametrize("training", [True, False])
def test_batches_equal_those_from_threads_wherever_a_pass_begins_and_is_left(dataset, processes, training):
    ours, threads = (feed_of(dataset, processor, training=training) for processor in (processes, THREADS))
    assert (ours.uses_processes, threads.uses_processes) == (True, False)
    order = epoch_of(ours) + epoch_of(ours, 1)
    expected = copies(threads.batches(order))

    @settings(max_examples=10)
    @given(st.integers(0, 54), st.integers(0, 54))
    def check(start, count):
        taken = copies(itertools.islice(ours.batches(order[start:]), count))
        torch.testing.assert_close(taken, expected[start : start + count], rtol=0, atol=0)

    check()


class LateGpu:
    """A GPU that makes each copy as late as CUDA allows: when the host waits for it."""

    def __init__(self):
        self.queued, self.done = [], 0

    def copy(self, tensor):
        self.queued.append((tensor, torch.empty_like(tensor)))
        return self.queued[-1][1]

    def run(self, end=None):
        for source, target in self.queued[self.done : end]:
            target.copy_(source)
            self.done += 1

    def record_event(self, _):
        end = len(self.queued)
        return mock.Mock(synchronize=lambda: self.run(end))


def test_a_slot_is_not_reused_before_the_gpu_has_copied_it(dataset, processes, monkeypatch):
    gpu, runtime = LateGpu(), mock.Mock(**{"cudaHostRegister.return_value": 0})
    stream = mock.Mock(record_event=gpu.record_event, synchronize=gpu.run)
    for name, value in {"Stream": stream, "current_stream": stream, "cudart": runtime, "Event": None}.items():
        monkeypatch.setattr(torch.cuda, name, mock.Mock(return_value=value))
    monkeypatch.setattr(torch.cuda, "stream", contextlib.nullcontext)
    monkeypatch.setattr(torch.Tensor, "cuda", lambda tensor, non_blocking: gpu.copy(tensor))
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor)
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda *_: None)
    feed = feed_of(dataset, dataclasses.replace(processes, device=torch.device("cuda:0")))
    order, taken = epoch_of(feed), []
    for batch in itertools.chain(feed.batches(order[:20]), feed.batches(order[20:])):
        taken.append(batch)
        assert len(gpu.queued) - gpu.done <= 2 * BATCHES_IN_TRANSIT
        threading.Event().wait(0.02)  # The decoders fill every slot that they have been given.
    gpu.run()
    torch.testing.assert_close(copies(taken), copies(feed_of(dataset, THREADS).batches(order)), rtol=0, atol=0)
    address, size, _ = runtime.cudaHostRegister.call_args.args
    assert all(address <= images.data_ptr() <= address + size - images.nbytes for images, _ in gpu.queued[::2])


@pytest.mark.parametrize(
    ("loader", "cores", "cuda", "expected"),
    [({}, 8, True, 7), ({}, 1, True, 1), ({}, 128, True, 16), ({}, 8, False, 0), ({"threads": 3}, 8, True, 0)],
)
def test_by_default_only_a_gpus_worker_decodes_in_processes(loader, cores, cuda, expected):
    assert decoding_processes(resolve("imagenet-1h", {"loader": loader}).loader, cores, cuda=cuda) == expected
