"""Everything about a training that can be checked and decided without Spark. Nothing here writes."""

from __future__ import annotations

import numbers
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from sparkdl_sync.arithmetic import ceil_div
from sparkdl_sync.cluster.launch.launcher import Request
from sparkdl_sync.columns.schema import Schema
from sparkdl_sync.config.resolve import validate
from sparkdl_sync.config.schema import RunConfig, flatten
from sparkdl_sync.console import count
from sparkdl_sync.dataset.manifest import Manifest, require_files
from sparkdl_sync.dataset.opening import open_dataset
from sparkdl_sync.driver import gate, own_copies
from sparkdl_sync.driver.gangs import check_request
from sparkdl_sync.errors import RequirementError, UsageError
from sparkdl_sync.formats import encoding_files, model_files
from sparkdl_sync.formats.migrations import runs
from sparkdl_sync.recipes import init_from
from sparkdl_sync.recipes.recipe import Recipe
from sparkdl_sync.recipes.registry import recipe_of
from sparkdl_sync.report import tracking
from sparkdl_sync.runs import events, identity, lease, start_weights
from sparkdl_sync.runs.definition import Definition
from sparkdl_sync.runs.folder import RunFolder
from sparkdl_sync.runs.goals import Goals
from sparkdl_sync.runs.start_weights import StartWeights
from sparkdl_sync.schedule import memory
from sparkdl_sync.schedule.footprint import Footprint
from sparkdl_sync.schedule.steps import Geometry
from sparkdl_sync.storage import Location, locate
from sparkdl_sync.tasks.spec import OwnParts

_MOST_EPOCHS = 100


@dataclass(frozen=True)
class TrainingPlan:
    """A training that has passed its checks."""

    folder: RunFolder
    recipe: Recipe
    config: RunConfig
    dataset: Location
    manifest: Manifest
    geometry: Geometry
    request: Request
    finished: bool
    definition: Definition
    start_weights: StartWeights | None


def plan_training(
    config: RunConfig,
    dataset: Location,
    run: Location,
    workers: int | None,
    min_workers: int | None,
    parts: OwnParts | None = None,
) -> TrainingPlan:
    """Check the settings, the data and the run folder, and work out what to ask of the cluster."""
    folder = RunFolder(run)
    recipe = recipe_of(config)
    root, manifest = open_dataset(dataset, config.data, folder)
    if manifest.foreign:
        from sparkdl_sync.dataset.foreign import require_mixed

        require_mixed(dataset, manifest)
    folder.require_usable()
    if manifest.schema.is_image_classes and len(manifest.classes) == 1 and not identity.has_begun(folder):
        raise UsageError(
            f"The only class of {dataset} is {manifest.classes[0]}, so there is nothing to learn. "
            "Give data with two classes or more, such as a folder for each."
        )
    begun = folder.config() if identity.keeps_former_defaults(folder) else None
    config = completed_config(recipe, init_from.with_preprocessing(config, folder, parts), manifest, begun)
    geometry = Geometry.of(config, manifest.splits["train"].rows)
    check_workers(config, geometry.lanes, workers, min_workers)
    definition = definition_of(recipe, config, parts)
    finished = is_finished(folder, config, manifest, definition)
    weights = None
    if not finished:
        require_files(root, manifest)
        gate.earlier_run(config, folder)
        tracking.require_packages(config)
        run.require_writable()
        lease.require_free(folder.leases)
        weights = recipe.start_weights(config, folder)
    # The fewer the workers, the more row groups each holds.
    memory_mb = memory_need(recipe, config, manifest, min_workers or 1)
    request = Request(workers, geometry.lanes, config.device, memory_mb, min_workers)
    if not finished:
        files = encoding_files.read(manifest.encoding_root(root), recipe.files) if recipe.takes(manifest.schema) else {}
        request = with_footprint(request, recipe.footprint(config, files, parts))
    return TrainingPlan(folder, recipe, config, root, manifest, geometry, request, finished, definition, weights)


def with_footprint(request: Request, footprint: Footprint | None) -> Request:
    """Add a model's size to a request, and check it for a GPU, if there may be one. A CPU would keep more."""
    request = replace(request, footprint=footprint)
    request.require_fit(cuda=request.device != "cpu")
    return request


def memory_need(
    recipe: Recipe, config: RunConfig, manifest: Manifest | None = None, workers: int = 1
) -> Callable[[int, bool], int]:
    """Give a worker's memory in MB, by its cores and whether it has a GPU. A table has no manifest until it is read."""

    def memory_mb(cores: int, cuda: bool) -> int:
        model_mb = round(recipe.model_mb(config, cuda=cuda))
        if manifest is None:
            return model_mb + memory.table_worker_mb(config, cuda=cuda)
        split = manifest.splits["train"]
        return model_mb + memory.worker_mb(config, split.group_bytes, split.rows, workers, cores, cuda=cuda)

    return memory_mb


def completed_config(
    recipe: Recipe, config: RunConfig, manifest: Manifest, begun: RunConfig | None = None
) -> RunConfig:
    """Fill in the settings that follow from others, or from the data. `begun` has those of a run of 0.1.0."""
    completed = {"lanes": config.lane_count} | recipe.completed(config, manifest.schema)
    completed |= whole_image_settings(config, manifest.schema, completed.get("image.size"), begun)
    rows = manifest.splits["train"].rows
    completed["batch_size"] = config.batch_size if begun else recipe.batch_size(config, rows)
    steps_per_epoch = ceil_div(rows, completed["batch_size"])
    epochs = max(config.epochs, min(_MOST_EPOCHS, ceil_div(config.min_steps or 0, steps_per_epoch)))
    completed |= {"epochs": epochs, "min_steps": None, "ema": recipe.ema(config, manifest.schema, epochs * rows)}
    if begun:
        completed |= runs.former_defaults(config, begun)
    settings = flatten(config.model_dump())
    for name in ("init_from", "finetune.weights", "require.no_worse_than"):
        completed[name] = settings[name] and str(locate(settings[name]))
    return validate(settings | completed)


def whole_image_settings(
    config: RunConfig, schema: Schema, size: Any, begun: RunConfig | None = None
) -> dict[str, Any]:
    """Beside a map, show every pixel and leave it in its place. A run that began with centre crops keeps to them."""
    if not schema.maps(config.image.model_copy(update={"size": size or config.image.size}).shape):
        return {}
    whole = {"augment": False, "centre_crop": (config.image.crop_fraction or 1) < 1}
    usual = begun.image.model_dump(include=set(whole)) if begun and begun.image.centre_crop else whole
    return {f"image.{key}": value for key, value in usual.items() if key not in config.image.model_fields_set}


def definition_of(recipe: Recipe, config: RunConfig, parts: OwnParts | None) -> Definition:
    """Describe a user's parts as far as that needs no trial, and the files of weights that the settings name."""
    definition = recipe.definition(parts)
    return definition.model_copy(update={"values": definition.values | start_weights.checksums(config)})


def is_finished(folder: RunFolder, config: RunConfig, manifest: Manifest, definition: Definition) -> bool:
    """Tell whether nothing is left to do. It raises if the run's work so far is not this command's."""
    if not folder.is_started():
        return False
    status = folder.status()
    has_succeeded = status["state"] == "succeeded"
    step = max([*folder.checkpoints.steps(), status["step"] if has_succeeded else 0])
    if step == 0:
        return False  # Nothing is lost by starting again with other settings.
    geometry = Geometry.of(config, manifest.splits["train"].rows)
    if config.growth.enabled:
        geometry = geometry.grown(events.growth(folder.events_file, step))
    try:
        identity.require_same_result(folder, config, manifest, definition, geometry.epochs_after(step))
    except UsageError as error:
        copy = own_copies.recorded_copy(folder)
        if copy is None or runs.was_trained_on(runs.read(folder.root), manifest):
            raise
        raise UsageError(f"{error}\n{own_copies.way_to_finish(copy)}") from None
    total = geometry.total_steps(config.epochs, config.max_steps)
    if step > total:
        raise UsageError(
            f"{folder.root} has reached step {step}, and these settings end at step {total}. "
            "Raise epochs or max_steps, or give a new run folder."
        )
    finished = has_succeeded and (step == total or status["stopped_early"]) and model_files.has_model(folder.model)
    finished = finished and config.named_metrics.keys() <= status["metrics"].keys()  # A new one must be measured.
    finished = finished and config.require.no_worse_than in (None, folder.config().require.no_worse_than)
    goals = Goals(config, identity.keeps_former_defaults(folder))
    if finished and (unmet := goals.unmet(status["metrics"])):
        raise RequirementError(f"{folder.root} is finished, but {'; '.join(unmet)}.")
    return finished


def check_workers(config: RunConfig, lanes: int, workers: int | None, least: int | None) -> None:
    """Refuse more workers than a step has work for."""
    check_request(workers, config.backend)
    if workers is not None and workers > lanes:
        limit = "This run"
        fix = f"lanes={workers}"
        if lanes == config.batch_size // config.micro_batch:
            limit = f"batch_size={config.batch_size} in micro-batches of {config.micro_batch}"
            fix = f"batch_size={workers * config.micro_batch}"
        raise UsageError(
            f"{limit} has work for {count(lanes, 'worker')}, not {workers}. "
            f"Use --workers {lanes}, or start a run with {fix}."
        )
    most = workers or lanes
    if least is not None and (not isinstance(least, numbers.Integral) or not 1 <= least <= most):
        raise UsageError(f"--min-workers is {least!r}; use a whole number from 1 to the most workers, {most}.")
