"""Everything about a training that can be checked and decided without Spark. Nothing here writes."""

from __future__ import annotations

import numbers
from dataclasses import dataclass

from sparkdl_sync.arithmetic import ceil_div
from sparkdl_sync.cluster.launch.launcher import Request
from sparkdl_sync.config.resolve import validate
from sparkdl_sync.config.schema import RunConfig, flatten
from sparkdl_sync.console import count
from sparkdl_sync.dataset.manifest import Manifest, require_files
from sparkdl_sync.dataset.opening import open_dataset
from sparkdl_sync.driver.gangs import check_request
from sparkdl_sync.errors import RequirementError, UsageError
from sparkdl_sync.formats import model_files
from sparkdl_sync.runs import events, identity, lease, start_weights
from sparkdl_sync.runs.definition import Definition
from sparkdl_sync.runs.folder import RunFolder
from sparkdl_sync.runs.start_weights import StartWeights
from sparkdl_sync.schedule import memory
from sparkdl_sync.schedule.steps import Geometry
from sparkdl_sync.storage import Location, locate
from sparkdl_sync.tasks.spec import OwnParts

_MOST_EPOCHS = 100
_LARGEST_SMALL_IMAGE = 64


@dataclass(frozen=True)
class TrainingPlan:
    """A training that has passed its checks."""

    folder: RunFolder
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
    root, manifest = open_dataset(dataset, config.data)
    if manifest.foreign:
        from sparkdl_sync.dataset.foreign import require_mixed

        require_mixed(dataset, manifest)
    config = completed_config(config, manifest)
    split = manifest.splits["train"]
    geometry = Geometry.of(config, split.rows)
    check_workers(config, geometry.lanes, workers, min_workers)
    require_files(root, manifest)
    folder.require_usable()
    definition = definition_of(config, parts)
    finished = is_finished(folder, config, manifest, definition)
    weights = None
    if not finished:
        run.require_writable()
        lease.require_free(folder.leases)
        weights = start_weights.for_run(config, folder)

    def memory_mb(cores: int, cuda: bool) -> int:
        # The fewer the workers, the more row groups each holds.
        return memory.worker_mb(config, split.group_bytes, split.rows, min_workers or 1, cores, cuda=cuda)

    request = Request(workers, geometry.lanes, config.device, memory_mb, min_workers)
    return TrainingPlan(folder, config, root, manifest, geometry, request, finished, definition, weights)


def completed_config(config: RunConfig, manifest: Manifest) -> RunConfig:
    """Fill in the settings that follow from others, or from the data."""
    completed: dict[str, object] = {"lanes": config.lane_count, "image.size": config.image.size or 224}
    typical_side = manifest.schema.image.sides[1] if manifest.schema.image else 0
    takes_any_images = config.is_custom or config.domain != "images"
    if config.image.pipeline == "small" or (takes_any_images and typical_side <= _LARGEST_SMALL_IMAGE):
        completed["image.size"] = config.image.size or min(max(typical_side, 8), _LARGEST_SMALL_IMAGE)
        if "pipeline" not in config.image.model_fields_set:
            completed["image.pipeline"] = "small"
    if config.is_pretrained:
        from sparkdl_sync.recipes.images import pretrained

        completed |= pretrained.preprocessing(config)
    if config.min_steps:
        steps_per_epoch = Geometry.of(config, manifest.splits["train"].rows).steps_per_epoch
        needed = min(_MOST_EPOCHS, ceil_div(config.min_steps, steps_per_epoch))
        completed |= {"epochs": max(config.epochs, needed), "min_steps": None}
    for name, path in (("init_from", config.init_from), ("finetune.weights", config.finetune.weights)):
        completed[name] = path and str(locate(path))
    return validate(flatten(config.model_dump()) | completed)


def definition_of(config: RunConfig, parts: OwnParts | None) -> Definition:
    """Describe a user's parts as they are now, and the files of weights that the settings name."""
    definition = Definition()
    if parts is not None:
        from sparkdl_sync.recipes.custom import signature

        definition = signature.definition_of(parts)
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
    identity.require_same_result(folder, config, manifest, definition, geometry.epochs_after(step))
    total = geometry.total_steps(config.epochs, config.max_steps)
    if step > total:
        raise UsageError(
            f"{folder.root} has reached step {step}, and these settings end at step {total}. "
            "Raise epochs or max_steps, or give a new run folder."
        )
    finished = has_succeeded and (step == total or status["stopped_early"]) and model_files.has_model(folder.model)
    if finished and (unmet := config.require.unmet(status["metrics"])):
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
