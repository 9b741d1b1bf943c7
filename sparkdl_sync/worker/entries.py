"""The entry points of a worker process: one for each kind of job."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import warnings
from collections.abc import Iterator
from typing import Any

import torch

from sparkdl_sync.config.schema import RunConfig
from sparkdl_sync.engine import device, evaluation
from sparkdl_sync.engine.comm import network
from sparkdl_sync.engine.comm.collective import Collective
from sparkdl_sync.engine.comm.join import join, meet_sites_demand, protection_of
from sparkdl_sync.engine.comm.placement import Placement
from sparkdl_sync.engine.feed import Feed
from sparkdl_sync.engine.heartbeat import Heartbeat
from sparkdl_sync.engine.loop import Trainer
from sparkdl_sync.engine.sharding.choice import chosen_shards, footprint_of
from sparkdl_sync.engine.sharding.shards import Shards
from sparkdl_sync.engine.state import TrainState, start_alike
from sparkdl_sync.engine.worker import Worker
from sparkdl_sync.errors import SparkdlError
from sparkdl_sync.formats.model_files import has_model
from sparkdl_sync.images.decode import UnreadableImageError
from sparkdl_sync.recipes.recipe import Recipe
from sparkdl_sync.runs.messages import Notice, Send, TrafficKnown, WorkerJoined, WriteRequest
from sparkdl_sync.runs.working_folder import WorkingFolder
from sparkdl_sync.serving import large_models
from sparkdl_sync.serving.comparison import compare
from sparkdl_sync.serving.export import build_model, export_model
from sparkdl_sync.serving.review import review
from sparkdl_sync.storage.retries import retrying
from sparkdl_sync.tasks.balance import start_at_shares
from sparkdl_sync.tasks.measured import goals_of
from sparkdl_sync.tasks.standing import standing_of
from sparkdl_sync.torch_private import before_each_process_group
from sparkdl_sync.worker.host_memory import give_back_large_tensors, host_memory
from sparkdl_sync.worker.jobs import DoctorJob, EvaluationJob, FunctionJob, TrainingJob


def train(job: TrainingJob, placement: Placement, send: Send) -> dict[str, Any]:
    """Train a run to its end, and give the `metrics` and the `standing` of the weights to export."""
    heartbeat = Heartbeat()
    heartbeat.start(placement, send)
    with (
        in_gang(job.config, job.recipe, placement, send, heartbeat) as worker,
        retrying(job.config.recovery.storage_seconds, functools.partial(_notify, send)),
    ):
        try:
            outcome = _train(job, worker, placement)
        except OSError as error:
            raise job.run.explain(error) from error
        send(heartbeat.beat())
        return outcome


def _train(job: TrainingJob, worker: Worker, placement: Placement) -> dict[str, Any]:
    """The model is exported unless it has collapsed or misses a requirement. An earlier one then stays as it is."""
    config = job.config
    task, feeds, exported_weights = job.recipe.set_up(job, worker)

    def shards_for(model: torch.nn.Module) -> Shards:
        memory = job.memory or host_memory(placement.rank_info.local_size)
        return chosen_shards(footprint_of(model, config, job.spec.obstacle_to_sharding), memory, worker)

    give_back_large_tensors(True)
    state = TrainState(config, task, worker.processor, shards_for)
    if (worker.is_first or state.shards.lends_weights) and not job.checkpoint:
        with worker.heartbeat.checkpointing():
            job.recipe.initialise(state.model, job, worker)
        if config.starts_at_shares and job.spec.class_rows:
            known = job.start_weights.classes if job.start_weights else ()
            start_at_shares(state.model, job.spec, job.spec.classes if known is None else known)
    start_alike(state, job.checkpoint, worker)
    give_back_large_tensors(state.shards.lends_weights)
    judge = functools.partial(standing_of, job.spec.outputs)
    trainer = Trainer(config, task, state, feeds, job.run.checkpoints, worker, judge)
    validation = trainer.run()
    standing = trainer.standing(validation)
    if worker.is_first and config.keeps_best:
        goal = task.goal[0].name
        worker.notify(f"The best weights by val_{goal} are those of step {state.progress.step:,}.")
    verdict = None
    if job.rival:
        verdict = compare(job, job.recipe, exported_weights(state.weights()), job.rival, worker)
        if verdict.has_passed:
            worker.notify(f"It is no worse: {verdict.text}.")
    shortfall = verdict.text if verdict and not verdict.has_passed else None

    with state.shards.lending(), worker.heartbeat.checkpointing():
        if worker.is_first:
            worker.send(WriteRequest())
            unmet = goals_of(config, job.spec).unmet(state.progress.metrics)
            has_passed = not (standing.has_collapsed or unmet or shortfall)
            content = review(job.dataset, job.manifest, job.spec.outputs, validation, state.progress.step)
            if content and (has_passed or not has_model(job.run.model)):
                importance = job.recipe.importance(state.result.model, task, job, worker)
                job.run.review_file.write_json(content | {"importance": importance})
            if has_passed:
                weights = exported_weights(state.weights())
                export_model(job.run.model, job.recipe, config, job.spec, weights, state.progress)
    return {"metrics": state.progress.metrics, "standing": list(standing), "shortfall": shortfall}


def evaluate(job: EvaluationJob, placement: Placement, send: Send) -> dict[str, float]:
    """Measure an exported model on a split."""
    config = job.config
    exported = large_models.whole(job.model)
    recipe = exported.recipe
    with in_gang(config, recipe, placement, send, Heartbeat()) as worker:
        task = recipe.task(config, job.spec, worker.processor.device, job.label_map)
        feed = Feed(job.dataset, job.manifest, job.split, task.loader, config, worker.processor, training=False)
        model = build_model(exported).to(worker.processor.device)
        if recipe.channels_last:
            model.to(memory_format=torch.channels_last)
        return evaluation.evaluate(task, model, feed, config.micro_batch, worker).named(job.split)


def call(job: FunctionJob, placement: Placement, send: Send) -> Any:
    """Call a user's function, with the back end initialised."""
    rank = placement.rank_info.rank
    if rank == 0:
        with network.listen(placement.address, placement.ports) as probe:
            placement.rendezvous.put("master", f"{placement.address} {probe.getsockname()[1]}".encode())
    # With these, a function can also start a torch.distributed group of its own.
    os.environ["MASTER_ADDR"], os.environ["MASTER_PORT"] = placement.rendezvous.get("master").decode().split()
    with joined(placement, job.backend, send):
        _suit_existing_scripts(placement, job.restarts)
        with contextlib.ExitStack() as stack:
            if job.run:
                stack.enter_context(WorkingFolder(job.run).entered(rank, functools.partial(_notify, send)))
            return job.function(*job.args, **job.kwargs)


def examine(job: DoctorJob, placement: Placement, send: Send) -> str:
    """Sum over the ring on the worker's own device, and name that device."""
    with joined(placement, job.backend, send) as collective:
        ones = torch.ones(2**20, device="cuda" if placement.cuda else "cpu")
        collective.start_sum(ones, "examine").wait()
        if not bool((ones == collective.size).all()):
            host = placement.rank_info.host
            raise SparkdlError(f"A sum over {collective.name} came out wrong on {host}. Try backend=torch.")
        return torch.cuda.get_device_name() if placement.cuda else "cpu"


@contextlib.contextmanager
def in_gang(
    config: RunConfig, recipe: Recipe, placement: Placement, send: Send, heartbeat: Heartbeat
) -> Iterator[Worker]:
    """Set this process up for a run's settings, and join the other workers."""
    tune_horovod()
    warnings.filterwarnings("ignore", module="PIL")
    # A CPU is many times slower on numbers below 1e-38, which confident outputs and idle units soon give.
    # Threads that start later inherit this. It changes results, so an exact run does without.
    torch.set_flush_denormal(not config.exact)
    processor = device.claim(config, placement, keeps_float32=recipe.keeps_float32)
    heartbeat.reach_exchange()
    with joined(placement, config.backend, send, shared_memory=config.exchange.shared_memory) as collective:
        try:
            yield Worker(processor, collective, heartbeat, send)
        except UnreadableImageError as error:
            # Skipping it would change the step. Only a dataset that we did not write has not been checked.
            raise SparkdlError(
                f"An image cannot be read: {error}. `sparkdl-sync prepare` names and skips such ones."
            ) from None


@contextlib.contextmanager
def joined(placement: Placement, backend: str, send: Send, *, shared_memory: bool = False) -> Iterator[Collective]:
    """Join the gang's collective for the length of the block, and tell the driver."""
    device.require_gpu(placement)
    collective = join(placement, backend, functools.partial(_notify, send), shared_memory=shared_memory)
    if collective.rank == 0:
        send(TrafficKnown(placement.site.spark, rendezvous="encrypted", gradients=protection_of(collective, placement)))
    send(
        WorkerJoined(
            rank=collective.rank,
            backend=collective.name,
            gpu=",".join(placement.gpus) or None,
            host=placement.rank_info.host,
            pid=os.getpid(),
            device="cuda" if placement.cuda else "cpu",
        )
    )
    yield collective
    # After an error the ring must stay up until the cause is reported, ahead of the peers' errors.
    collective.close()


def tune_horovod() -> None:
    """Choose Horovod's settings for our own sums. A user's function keeps Horovod's defaults."""
    # The buckets are flat already; Horovod's fusion would only copy them.
    os.environ.setdefault("HOROVOD_FUSION_THRESHOLD", "0")
    # With this on, a sum counts as done before NCCL has written it, and only the default stream waits.
    # Compression would read it too early from its own stream, and the backward pass would queue behind it.
    os.environ["HOROVOD_ENABLE_ASYNC_COMPLETION"] = "0"


def _notify(send: Send, text: str) -> None:
    send(Notice(text))


def _suit_existing_scripts(placement: Placement, restarts: int) -> None:
    """Scripts join a group themselves, and pick a GPU by local rank, where a worker here sees only its own."""
    rank_info = placement.rank_info
    # Lightning and accelerate know torchrun by these, and then start no processes of their own.
    of_torchrun = {
        "GROUP_RANK": rank_info.leaders.index(rank_info.rank - rank_info.local_rank),
        "GROUP_WORLD_SIZE": len(rank_info.leaders),
        "TORCHELASTIC_RUN_ID": "sparkdl-sync",
        "TORCHELASTIC_RESTART_COUNT": restarts,
    }
    os.environ.update({name: str(value) for name, value in of_torchrun.items()})
    # The working folder is about to change.
    sys.path[:] = map(os.path.abspath, sys.path)
    if torch.distributed.is_initialized():
        torch.distributed.init_process_group = lambda *_, **__: None
    else:
        # Horovod's ring may be encrypted, but a group of torch's would not be.
        before_each_process_group(lambda: meet_sites_demand("torch", placement))
    if placement.cuda:
        os.environ["LOCAL_RANK"] = "0"
        set_device = torch.cuda.set_device
        torch.cuda.set_device = lambda device: set_device(device if torch.cuda.device_count() > 1 else 0)
