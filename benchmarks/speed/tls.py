"""What TLS costs on Horovod's ring between two network namespaces: for a step of ResNet-50, and for its sum alone."""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

from benchmarks.speed import allreduce
from benchmarks.speed.contest import Contest, garment_files, require_namespaces, steps_a_second
from deploy.namespaces import Network, SpreadLauncher
from deploy.sparkless import Call, write_dataset
from sparkdl_sync.cluster.launch.channel import pack, unpack
from sparkdl_sync.cluster.launch.gang import run_gang
from sparkdl_sync.cluster.launch.supervisor import GangSpec
from sparkdl_sync.config.resolve import resolve
from sparkdl_sync.driver.training import train
from sparkdl_sync.engine.comm.placement import Placement
from sparkdl_sync.runs.messages import Send
from sparkdl_sync.storage import locate
from sparkdl_sync.worker.jobs import Job

STEPS = 8
SETTINGS = {"model": "resnet50", "image.size": 224, "batch_size": 32, "micro_batch": 16, "backend": "horovod"}


class ClearLauncher(SpreadLauncher):
    """Its workers give Horovod no certificate, which the product never does."""

    def launch(self, spec: GangSpec) -> dict[int, str | None]:
        job = unpack(spec.job)
        in_clear = Call(_without_certificate, job)
        object.__setattr__(in_clear, "returns_json", job.returns_json)
        return super().launch(replace(spec, job=pack(in_clear)))


def _without_certificate(job: Job, placement: Placement, send: Send) -> Any:
    with mock.patch("sparkdl_sync.engine.comm.horovod_ring.HOROVOD_PEM_FILE", "UNUSED_PEM_FILE"):
        return job.execute(placement, send)


@contextlib.contextmanager
def contest(folder: Path) -> Iterator[Contest]:
    require_namespaces()
    data = write_dataset(garment_files(folder / "idx", 32 * (STEPS + 1), val=2), folder / "data")
    config = resolve("small-images", SETTINGS | {"device": "cpu", "max_steps": STEPS + 1})

    def steps(launcher: SpreadLauncher) -> float:
        with network.on(1), tempfile.TemporaryDirectory() as run:
            train(config, locate(data), locate(run), 2, lambda _: contextlib.nullcontext(launcher))
            return steps_a_second(Path(run), 2, last=STEPS)

    def sums(launcher: SpreadLauncher) -> float:
        with network.on(1):
            return 1000 / float(max(run_gang(launcher, Call(allreduce.worker, ("horovod", False)), lambda _: None)))

    with Network() as network:
        encrypted = SpreadLauncher(network, [2, 3])
        clear = ClearLauncher(network, [2, 3])
        sides = {
            "ours": lambda: steps(encrypted),
            "baseline": lambda: steps(clear),
            "the sum alone": lambda: sums(encrypted),
            "the sum alone, in clear": lambda: sums(clear),
        }
        yield Contest("steps/s", sides, [("the sum alone", "the sum alone, in clear")])
