"""Races between streams, as torch's CUDA sanitizer sees them."""

import os
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torchvision

from sparkdl_sync.engine.comm import horovod_ring
from sparkdl_sync.engine.comm.certificates import Certificate
from sparkdl_sync.engine.comm.collective import Background
from sparkdl_sync.engine.comm.compression import Bucket, Float16, PowerSgd
from sparkdl_sync.engine.comm.placement import Placement, Rendezvous
from sparkdl_sync.images import device_decoding
from sparkdl_sync.images.augment import Box
from sparkdl_sync.runs.traffic import Site
from sparkdl_sync.schedule.ranks import assign_ranks
from sparkdl_sync.worker.entries import tune_horovod
from tests.engine.simulated_gpu.pretend import Stream, Streams
from tests.images import encoded, pixels


@pytest.fixture
def streams():
    streams = Streams()
    with streams.installed():
        yield streams


class PretendHorovod:
    """NCCL's sums, ordered as in Horovod 0.28.1's gpu_operations.cc and torch/mpi_ops_v2.cc."""

    Sum = None

    def __init__(self, streams):
        self._streams, self._nccl = streams, Stream(streams)

    def init(self, process_sets):
        self._is_asynchronous = int(os.environ.get("HOROVOD_ENABLE_ASYNC_COMPLETION", "0")) > 0

    def allreduce_async_(self, tensor, name, op):
        self._nccl.wait_stream(self._streams.current())
        self._streams.launch(self._nccl, "ncclAllReduce", writes=[tensor])
        if self._is_asynchronous:
            # The callback runs on a thread of Horovod's, whose current stream is the default one.
            self._streams.default.wait_stream(self._nccl)

    def poll(self, handle):
        return True

    def synchronize(self, handle):
        if not self._is_asynchronous:
            self._nccl.synchronize()


@pytest.fixture
def ring(streams, monkeypatch):
    """Of two workers on GPUs, at a site that has turned asynchronous completion on."""
    monkeypatch.setattr(os, "environ", {"HOROVOD_ENABLE_ASYNC_COMPLETION": "1"} | os.environ)
    monkeypatch.setattr(horovod_ring, "hvd", PretendHorovod(streams))
    tune_horovod()
    first = assign_ranks(["a", "b"])[0]
    placement = Placement(
        first, Rendezvous("", 0, ""), "", "lo", range(1), 1, ("GPU-0",), True, Certificate(b""), Site()
    )
    return horovod_ring.HorovodRing(placement)


@pytest.mark.parametrize("compressor", [Float16, lambda ring: PowerSgd(ring, {}, 4, 0, exact=False)])
def test_compression_reads_a_sum_only_after_nccl_has_written_it(streams, ring, compressor):
    flat = torch.randn(64 * 64 + 3)
    bucket = Bucket("bucket", flat, {"weight": flat[:-3].view(64, 64)}, flat[-3:])
    Background(cuda=True).start(lambda: compressor(ring).sum(bucket)).wait()
    streams.launch(streams.default, "update", reads=[flat])
    assert streams.races == []


def test_the_backward_pass_does_not_queue_behind_a_sum_in_flight(streams, ring):
    """A kernel that the sanitizer finds unordered with the sum is free to run beside it."""
    bucket = torch.ones(4)
    pending = ring.start_sum(bucket, "bucket")
    streams.launch(streams.default, "backward", reads=[bucket])
    pending.wait()
    streams.launch(streams.default, "update", reads=[bucket])
    assert streams.races == ["backward"]


def test_nvjpeg_never_writes_memory_that_a_queued_kernel_still_needs(streams, monkeypatch):
    nvjpeg, blocks = Stream(streams), {}

    def block_of(stream):
        """The caching allocator gives a stream's freed block straight back to that stream."""
        return blocks.setdefault(stream, torch.from_numpy(np.zeros((3, 16, 16), np.uint8)))

    def decode_jpeg(files, mode, device):
        block = block_of(streams.current())
        streams.launch(nvjpeg, "nvjpegDecode", writes=[block])
        streams.current().wait_stream(nvjpeg)
        return [block]

    monkeypatch.setattr(torchvision.io, "decode_jpeg", decode_jpeg)
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda *_: None)
    decoding = Stream(streams)
    monkeypatch.setattr(device_decoding, "_decoding_stream", lambda: decoding, raising=False)
    file = torch.frombuffer(bytearray(encoded(pixels(0), "JPEG")), dtype=torch.uint8)
    crops = device_decoding.Crops([device_decoding.Crop(file, Box(0, 0, 16, 16), False)])
    for _ in range(3):
        images = crops.cut((8, 8), "bilinear", SimpleNamespace(type="cuda"))
        streams.launch(streams.default, "backward", reads=[images], writes=[block_of(streams.default)])
    assert streams.races == []
