"""The driver's side of training: plan it, try a user's parts, lease the run, and hand it to the attempts."""

from __future__ import annotations

import contextlib
import re
import time
import uuid
from collections.abc import Collection, Iterator
from dataclasses import replace

from sparkdl_sync.cluster.launch.launcher import Request
from sparkdl_sync.config.schema import RunConfig
from sparkdl_sync.console import say
from sparkdl_sync.driver import given_tables
from sparkdl_sync.driver.announcement import announce
from sparkdl_sync.driver.attempts import Driver
from sparkdl_sync.driver.gangs import GangSource
from sparkdl_sync.driver.task_spec import task_spec
from sparkdl_sync.driver.training_plan import TrainingPlan, check_workers, definition_of, is_finished, plan_training
from sparkdl_sync.formats import model_card
from sparkdl_sync.formats.encoding_files import TRANSFORMER
from sparkdl_sync.runs import identity, lease, start_weights
from sparkdl_sync.runs.folder import RunFolder
from sparkdl_sync.schedule import memory
from sparkdl_sync.storage import Location
from sparkdl_sync.storage.retries import retrying
from sparkdl_sync.tasks.spec import OwnParts, TaskSpec
from sparkdl_sync.worker.jobs import TrainingJob

_FIRST_PARAMETERS = re.compile(r"first-parameters-[0-9a-f]{8}\.safetensors")


def train(
    config: RunConfig,
    dataset: Location,
    run: Location,
    workers: int | None,
    gangs: GangSource,
    min_workers: int | None = None,
    parts: OwnParts | None = None,
    given: Collection[str] = (),
) -> None:
    """Train a run to its end. `given` names the settings that the user chose."""
    started = time.monotonic()
    folder = RunFolder(run)
    plan = plan_training(config, dataset, run, workers, min_workers, parts)
    config = plan.config
    if plan.finished or folder.checkpoints.steps():
        for notice in identity.notices(folder, plan.definition):
            say(notice)
    if not plan.finished:
        spec = task_spec(config, plan.dataset, plan.manifest, parts)
        definition = plan.definition
        if parts:
            definition = definition.without_changing_values(definition_of(config, parts))
        fetch_weights(plan)
        if spec.domain == "text":
            spec = _with_packing_decided(spec, folder)
        with (
            folder.writing(),
            lease.hold(folder.leases) as held,
            retrying(config.recovery.storage_seconds, say),
        ):
            # Another driver may have come and gone.
            if not is_finished(folder, config, plan.manifest, definition):
                checkpoint = folder.checkpoints.newest(say)
                job = TrainingJob(config, plan.dataset, plan.manifest, spec, folder, checkpoint, plan.start_weights)
                announce(job, plan.geometry, workers, given)
                with _without_large_parameters(job) as light_job:
                    Driver(light_job, plan.geometry, definition, held, started).run(gangs, plan.request)
                card = model_card.read_card(folder.model)
                model_card.say_carried(folder.model, card.carried_columns(card.schema))
                return
    say(f"{run} is already finished; nothing to do.")


@contextlib.contextmanager
def _without_large_parameters(job: TrainingJob) -> Iterator[TrainingJob]:
    """Keep the first parameters of a user's large model in the run, for the length of the block."""
    parts = job.spec.own
    if parts is None:
        yield job
        return
    from sparkdl_sync.serving import large_models

    if not large_models.is_large(parts.model):
        yield job
        return
    for left in job.run.data.list():
        if _FIRST_PARAMETERS.fullmatch(left.name):  # A driver that was killed has left it.
            (job.run.data / left.name).remove()
    file = job.run.data / f"first-parameters-{uuid.uuid4().hex[:8]}.safetensors"
    large_models.save_parameters(parts.model, file)
    spec = replace(job.spec, own=replace(parts, model=large_models.hollowed(parts.model)))
    try:
        yield replace(job, spec=spec, own_parameters=file)
    finally:
        with contextlib.suppress(OSError):  # How the run ended matters more.
            file.remove()


def _with_packing_decided(spec: TaskSpec, folder: RunFolder) -> TaskSpec:
    from sparkdl_sync.recipes.text.model import packs_texts

    return replace(
        spec, packs_texts=packs_texts(spec.files[TRANSFORMER], spec.files[spec.schema.files[0]], folder.data)
    )


def fetch_weights(plan: TrainingPlan) -> None:
    """Copy a pretrained model's weights into the run. Until the first checkpoint, a file of them is read anew."""
    weights = plan.start_weights
    if plan.config.domain == "text" and weights and not weights.file.exists():
        from sparkdl_sync.recipes.text.pretrained import fetch_weights as fetch_encoder

        with plan.folder.writing():
            fetch_encoder(plan.config.model, weights.file)
    if not plan.config.is_pretrained or weights is None:
        return
    if not weights.file.exists() or (weights.source and weights.source.exists()):
        from sparkdl_sync.recipes.images import pretrained

        with plan.folder.writing():
            pretrained.fetch(plan.config.model, weights.source, weights.file)


def request_for_table(
    config: RunConfig, table: Location, run: Location, workers: int | None, min_workers: int | None, *, fetch: bool
) -> Request:
    """Check, without Spark, a training on a table that is yet to be read. With `fetch`, the run gets its text model."""
    given_tables.require_table(table)
    folder = RunFolder(run)
    folder.require_usable()
    check_workers(config, config.lane_count, workers, min_workers)
    if fetch and config.domain == "text":
        from sparkdl_sync.recipes.text import pretrained

        with folder.writing():
            pretrained.tokenizer(config.model, config.text.max_tokens, folder.data)
            pretrained.architecture(config.model, folder.data)
            weights = start_weights.for_run(config, folder)
            if weights and not weights.file.exists():
                pretrained.fetch_weights(config.model, weights.file)

    def memory_mb(cores: int, cuda: bool) -> int:
        return memory.table_worker_mb(config, cuda=cuda)

    return Request(workers, config.lane_count, config.device, memory_mb, min_workers)
