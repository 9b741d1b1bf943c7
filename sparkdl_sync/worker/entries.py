"""The entry points of a worker process: one for each kind of job."""

from __future__ import annotations

import contextlib
import functools
import os
import warnings
from collections.abc import Iterator
from typing import Any

import torch

from sparkdl_sync.engine import device
from sparkdl_sync.engine.comm import network
from sparkdl_sync.engine.comm.collective import Collective
from sparkdl_sync.engine.comm.join import join
from sparkdl_sync.engine.comm.placement import Placement
from sparkdl_sync.engine.evaluation import Evaluator
from sparkdl_sync.engine.feed import Batches, Feed
from sparkdl_sync.engine.heartbeat import Heartbeat
from sparkdl_sync.engine.loop import Trainer
from sparkdl_sync.engine.task import Task
from sparkdl_sync.errors import SparkdlError
from sparkdl_sync.runs.messages import (
    Notice,
    Send,
    WorkerJoined,
)
from sparkdl_sync.storage.retries import retrying
from sparkdl_sync.tasks.export import build_model, subject_of
from sparkdl_sync.tasks.images.features import on_features
from sparkdl_sync.tasks.images.models import channels_last
from sparkdl_sync.tasks.own.custom import task_for
from sparkdl_sync.worker.jobs import EvaluationJob, FunctionJob, TrainingJob

_FLOAT32_NOTICE = "Your model computes in float32. On a GPU, precision=bfloat16 is usually much faster for images."


def train(job: TrainingJob, placement: Placement, emit: Send) -> dict[str, float]:
    tune_horovod()
    warnings.filterwarnings("ignore", module="PIL")
    heartbeat = Heartbeat()
    heartbeat.start(placement, emit)
    processor = device.claim(job.config, placement)

    def say(text: str) -> None:
        emit(Notice(text))

    heartbeat.reach_exchange()
    with (
        joined(placement, job.config.backend, emit, shared_memory=job.config.exchange.shared_memory) as collective,
        retrying(job.config.recovery.storage_seconds, say),
    ):
        try:
            task: Task
            feeds: tuple[Batches, Batches]
            if job.config.finetune.mode == "head":
                task, trained, held_out = on_features(job, collective, processor, heartbeat, emit)
                feeds = trained, held_out
            else:
                task = task_for(job.config, job.subject, processor.device)
                feed = functools.partial(
                    Feed, job.dataset, job.manifest, task=task, processor=processor, loader=job.config.loader
                )
                feeds = feed("train", training=True), feed("val", training=False)
            if _is_slow_by_default(job, processor):
                emit(Notice(_FLOAT32_NOTICE, once=True))
            metrics = Trainer(job, task, feeds, collective, processor, heartbeat, emit).run()
            emit(heartbeat.event())
            return metrics
        except OSError as error:
            raise job.run.explain(error) from error


def _is_slow_by_default(job: TrainingJob, processor: device.Processor) -> bool:
    config = job.config
    is_own_image_model = config.is_custom and not job.manifest.table
    return processor.is_cuda and is_own_image_model and config.precision == "auto" and not config.exact


def tune_horovod() -> None:
    """Choose Horovod's settings for our own sums. A user's function keeps Horovod's defaults."""
    # The buckets are flat already; Horovod's fusion would only copy them.
    os.environ.setdefault("HOROVOD_FUSION_THRESHOLD", "0")
    # With this on, a sum counts as done before NCCL has written it, and only the default stream waits.
    # Compression would read it too early from its own stream, and the backward pass would queue behind it.
    os.environ["HOROVOD_ENABLE_ASYNC_COMPLETION"] = "0"


def evaluate(job: EvaluationJob, placement: Placement, emit: Send) -> dict[str, float] | None:
    warnings.filterwarnings("ignore", module="PIL")
    config = job.config
    processor = device.claim(job.config, placement)
    with joined(placement, config.backend, emit) as collective:
        task = task_for(config, subject_of(job.model), processor.device, job.label_map)
        feed = Feed(job.dataset, job.manifest, job.split, task, processor, config.loader, training=False)
        evaluator = Evaluator(task, feed, config.micro_batch, collective, processor, emit)
        model = build_model(job.model).to(processor.device)
        return evaluator.measure(model if config.is_custom else channels_last(model), job.split, Heartbeat())


def call(job: FunctionJob, placement: Placement, emit: Send) -> Any:
    if placement.rank_info.rank == 0:
        with network.listen(placement.address, placement.ports) as probe:
            placement.rendezvous.put("master", f"{placement.address} {probe.getsockname()[1]}".encode())
    # With these, a function can also start a torch.distributed group of its own.
    os.environ["MASTER_ADDR"], os.environ["MASTER_PORT"] = placement.rendezvous.get("master").decode().split()
    with joined(placement, job.backend, emit):
        _suit_existing_scripts(placement)
        return job.function(*job.args, **job.kwargs)


def _suit_existing_scripts(placement: Placement) -> None:
    """They join a group themselves, and pick a GPU by local rank, where a worker here sees only its own."""
    if torch.distributed.is_initialized():
        torch.distributed.init_process_group = lambda *_, **__: None
    if placement.cuda:
        os.environ["LOCAL_RANK"] = "0"
        set_device = torch.cuda.set_device
        torch.cuda.set_device = lambda device: set_device(device if torch.cuda.device_count() > 1 else 0)


def examine(backend: str, placement: Placement, emit: Send) -> str:
    """Sum over the ring on the worker's own device, and name that device."""
    with joined(placement, backend, emit) as collective:
        ones = torch.ones(2**20, device="cuda" if placement.cuda else "cpu")
        collective.start_sum(ones, "examine").wait()
        if not bool((ones == collective.size).all()):
            raise SparkdlError(
                f"A sum over {collective.name} came out wrong on {placement.rank_info.host}. Try backend=torch."
            )
        return torch.cuda.get_device_name() if placement.cuda else "cpu"


@contextlib.contextmanager
def joined(placement: Placement, backend: str, emit: Send, *, shared_memory: bool = False) -> Iterator[Collective]:
    device.require_gpu(placement)
    collective = join(placement, backend, lambda text: emit(Notice(text)), shared_memory=shared_memory)
    gpu = ",".join(placement.gpus) or None
    where = "cuda" if placement.cuda else "cpu"
    emit(
        WorkerJoined(
            rank=collective.rank,
            backend=collective.name,
            gpu=gpu,
            host=placement.rank_info.host,
            pid=os.getpid(),
            device=where,
        )
    )
    yield collective
    # Not after an error: the ring must stay up until the cause is reported, ahead of the peers' errors.
    collective.close()
