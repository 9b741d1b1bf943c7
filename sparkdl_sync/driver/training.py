"""The driver's side of training: plan it, try a user's parts, lease the run, and hand it to the attempts."""

from __future__ import annotations

import threading
import time
from collections.abc import Collection
from dataclasses import replace

from sparkdl_sync.cluster.launch.launcher import Request
from sparkdl_sync.config.resolve import validate
from sparkdl_sync.config.schema import RunConfig, flatten
from sparkdl_sync.console import say
from sparkdl_sync.dataset import versions
from sparkdl_sync.dataset.manifest import read_manifest
from sparkdl_sync.driver import gate, given_tables
from sparkdl_sync.driver.announcement import announce
from sparkdl_sync.driver.attempts import Driver
from sparkdl_sync.driver.gangs import GangSource
from sparkdl_sync.driver.training_plan import (
    TrainingPlan,
    check_workers,
    is_finished,
    memory_need,
    plan_training,
    with_footprint,
)
from sparkdl_sync.errors import UsageError
from sparkdl_sync.formats import model_card
from sparkdl_sync.recipes.registry import recipe_of
from sparkdl_sync.recipes.task_spec import task_spec
from sparkdl_sync.report import tracking
from sparkdl_sync.runs import identity, lease
from sparkdl_sync.runs.folder import RunFolder
from sparkdl_sync.storage import Location
from sparkdl_sync.storage.retries import retrying
from sparkdl_sync.tasks.spec import OwnParts, TaskSpec
from sparkdl_sync.worker.jobs import TrainingJob

# A user's code draws from the global generators, so runs side by side take turns to try theirs.
running_users_code = threading.RLock()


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
    _say_version(plan)
    config = plan.config
    recipe = plan.recipe
    definition = plan.definition
    finished = plan.finished
    if parts or not finished:
        spec = _spec_of(plan, parts)
        if spec.one_pass_reason:
            config = _in_one_pass(config, spec.one_pass_reason, max(workers or 1, min_workers or 1))
            plan = plan_training(config, dataset, run, workers, min_workers, parts)
        definition = definition.joined(spec.training)
        finished = is_finished(folder, config, plan.manifest, definition)
    if finished or folder.checkpoints.steps():
        for notice in identity.notices(folder, definition):
            say(notice)
    if not finished:
        request = plan.request
        if request.footprint and spec.obstacle_to_sharding:
            request = with_footprint(request, replace(request.footprint, obstacle=spec.obstacle_to_sharding))
        rival = gate.rival_of(config, spec, plan.manifest.schema, folder)
        fetch_weights(plan)
        versions.note_reader(plan.dataset, plan.manifest, run)
        with (
            folder.writing(),
            lease.hold(folder.leases) as held,
            retrying(config.recovery.storage_seconds, say),
        ):
            # Another driver may have come and gone.
            if not is_finished(folder, config, plan.manifest, definition):
                checkpoint = folder.checkpoints.newest(say)
                with recipe.for_workers(spec, folder) as (recipe, spec):
                    job = TrainingJob(
                        config, plan.dataset, plan.manifest, spec, folder, plan.start_weights, recipe, checkpoint, rival
                    )
                    announce(job, plan.geometry, workers, given)
                    Driver(job, plan.geometry, definition, held, started).run(gangs, request)
                card = model_card.read_card(folder.model)
                model_card.say_carried(folder.model, card.carried_columns(card.schema))
                return
    say(f"{run} is already finished; nothing to do.")


def _say_version(plan: TrainingPlan) -> None:
    if not plan.manifest.foreign and (newest := read_manifest(plan.dataset).version) != plan.manifest.version:
        say(
            f"This run keeps version {plan.manifest.version} of {plan.dataset}, which it began on. "
            f"For version {newest}, give a new run folder."
        )


def _spec_of(plan: TrainingPlan, parts: OwnParts | None) -> TaskSpec:
    try:
        with running_users_code:
            return task_spec(plan.recipe, plan.config, plan.dataset, plan.manifest, parts, plan.folder)
    except UsageError as error:
        if parts and error.__cause__ and identity.has_begun(plan.folder):
            others = f"{plan.folder.root} holds a run with a model, loss, step and transform that did not fail."
            raise UsageError(f"{error}\n{others}") from error.__cause__
        raise


def _in_one_pass(config: RunConfig, reason: str, workers: int) -> RunConfig:
    """Make each step one micro-batch, for a loss that needs all of its rows at once."""
    if workers > 1:
        raise UsageError(f"{reason} One pass has work for one worker, so leave workers= out for that.")
    say(f"{reason} Using micro_batch={config.batch_size}, on one worker.")
    return validate(flatten(config.model_dump()) | {"micro_batch": config.batch_size, "lanes": 1})


def fetch_weights(plan: TrainingPlan) -> None:
    """Copy a pretrained model's weights into the run."""
    if plan.start_weights:
        with plan.folder.writing():
            plan.recipe.fetch_weights(plan.config, plan.start_weights)


def request_for_table(
    config: RunConfig,
    table: Location | str,
    run: Location,
    workers: int | None,
    min_workers: int | None,
    *,
    fetch: bool,
) -> Request:
    """Check, without Spark, a training on a table that is yet to be read. With `fetch`, the run gets its model."""
    given_tables.check_table(table)
    folder = RunFolder(run)
    folder.require_usable()
    check_workers(config, config.lane_count, workers, min_workers)
    gate.earlier_run(config, folder)
    tracking.require_packages(config)
    recipe = recipe_of(config)
    request = Request(workers, config.lane_count, config.device, memory_need(recipe, config), min_workers)
    if not (fetch and recipe.files):
        return with_footprint(request, recipe.footprint(config, {}, None))
    with folder.writing():
        request = with_footprint(request, recipe.footprint(config, recipe.fetch_files(config, folder.data), None))
        if weights := recipe.start_weights(config, folder):
            recipe.fetch_weights(config, weights)
    return request
