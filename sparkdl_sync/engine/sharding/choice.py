"""Chooses how much a gang shards, from its model and its memory."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import nn

from sparkdl_sync.config.schema import RunConfig
from sparkdl_sync.engine.comm.collective import gathered
from sparkdl_sync.engine.optim.lazy_rows import sparse_tables
from sparkdl_sync.engine.sharding.shards import AllShards, OptimizerShards, Shards, shardable
from sparkdl_sync.engine.worker import Worker
from sparkdl_sync.runs.messages import Sharded
from sparkdl_sync.schedule.footprint import Footprint, Memory


def footprint_of(model: nn.Module, config: RunConfig, obstacle: str | None = None) -> Footprint:
    """Measure a model, which may be on the meta device. `obstacle` names an optimizer that cannot be sharded."""
    owned = set(shardable(model).values())

    def sizes(parameters: Iterable[nn.Parameter], *, is_trained: bool) -> tuple[int, ...]:
        return tuple(each.nbytes for each in parameters if each.requires_grad == is_trained)

    common = [each for each in model.parameters() if each not in owned and not nn.parameter.is_lazy(each)]
    if sum(table.nbytes for table in sparse_tables(model)) > sum(each.nbytes for each in owned):
        obstacle = "a model that is mostly embeddings with sparse=True, which every worker keeps whole"
    return Footprint(
        config,
        trained=sizes(owned, is_trained=True),
        frozen=sizes(owned, is_trained=False),
        common_trained=sum(sizes(common, is_trained=True)),
        common_frozen=sum(sizes(common, is_trained=False)),
        obstacle=obstacle,
    )


def memory_of(config: RunConfig, of_host: Memory, worker: Worker) -> Memory:
    """Give that of the worker that has least. `of_host` is this one's share of its host."""
    processor = worker.processor
    if config.device_memory_mb:
        return Memory(config.device_memory_mb, processor.is_cuda)
    own = Memory(torch.cuda.get_device_properties(0).total_memory // 2**20, True) if processor.is_cuda else of_host
    return own._replace(mb=min(map(int, gathered(worker.collective, b"%d" % own.mb, processor.device, "memory"))))


def chosen_shards(footprint: Footprint, of_host: Memory, worker: Worker) -> Shards:
    """Choose a level, and say so. It raises if the state does not fit."""
    config = footprint.config
    workers = worker.collective.size
    memory = memory_of(config, of_host, worker)
    level = footprint.level(memory, workers)
    if worker.is_first:
        own_mb = footprint.state_mb(level, workers, is_gpu=memory.is_gpu)
        worker.send(Sharded(footprint.fewest_workers(memory) or workers, own_mb))
        if level != "none":
            worker.notify(footprint.announcement(level, memory, workers))
    if level == "all":
        return AllShards(worker, config)
    return OptimizerShards(worker) if level == "optimizer" else Shards(worker)
