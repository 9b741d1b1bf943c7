"""The driver's side of training: check, lease the run, launch the gang, record what happens."""

from __future__ import annotations

import numbers
import time
from collections.abc import Collection
from dataclasses import dataclass

from sparkdl_sync.api.results import Run
from sparkdl_sync.arithmetic import ceil_div
from sparkdl_sync.cluster.launch.launcher import Request
from sparkdl_sync.config.resolve import validate
from sparkdl_sync.config.schema import RunConfig, flatten
from sparkdl_sync.console import count, say
from sparkdl_sync.data.dataset.manifest import Manifest, require_files
from sparkdl_sync.data.dataset.opening import open_dataset
from sparkdl_sync.driver.announcement import announce
from sparkdl_sync.driver.attempts import Driver
from sparkdl_sync.driver.gangs import GangSource, check_request
from sparkdl_sync.errors import RequirementError, UsageError
from sparkdl_sync.runs import events, identity, lease, model_card, start_weights
from sparkdl_sync.runs.definition import Definition
from sparkdl_sync.runs.folder import RunFolder
from sparkdl_sync.schedule import memory
from sparkdl_sync.schedule.steps import Geometry
from sparkdl_sync.storage import Location, locate
from sparkdl_sync.storage.retries import retrying
from sparkdl_sync.tasks.subject import Parts, Subject
from sparkdl_sync.worker.jobs import TrainingJob

_MOST_EPOCHS = 100


@dataclass(frozen=True)
class TrainingPlan:
    config: RunConfig
    dataset: Location
    manifest: Manifest
    geometry: Geometry
    request: Request
    finished: bool
    definition: Definition
    start_weights: start_weights.StartWeights | None
    weights_source: Location | None  # the file that a fine-tuning run copies, if it still needs one


def plan_training(
    config: RunConfig,
    dataset: Location,
    run: Location,
    workers: int | None,
    min_workers: int | None,
    parts: Parts | None = None,
) -> TrainingPlan:
    """All that can be known without Spark. Nothing is written."""
    folder = RunFolder(run)
    given = dataset
    dataset, manifest = open_dataset(given, config.data)
    if manifest.foreign:
        from sparkdl_sync.data.dataset.foreign import require_mixed

        require_mixed(given, manifest)
    config = completed_config(config, manifest)
    split = manifest.splits["train"]
    geometry = Geometry.of(config, split.rows)
    _check_sizes(config, geometry, workers)
    _check_least(min_workers, workers or geometry.lanes)
    require_files(dataset, manifest)
    folder.require_usable()
    definition = _definition(config, parts)
    finished = _is_finished(folder, config, manifest, geometry, definition)
    if not finished:
        run.require_writable()
        lease.require_free(folder.leases)

    weights, source = (None, None) if finished else _starting_weights(config, folder)

    def memory_mb(cores: int, cuda: bool) -> int:
        """The fewer the workers, the more row groups each holds."""
        return memory.worker_mb(config, split.group_bytes, split.rows, min_workers or 1, cores, cuda=cuda)

    request = Request(workers, geometry.lanes, config.device, memory_mb, min_workers)
    return TrainingPlan(config, dataset, manifest, geometry, request, finished, definition, weights, source)


def train(
    config: RunConfig,
    dataset: Location,
    run: Location,
    workers: int | None,
    gangs: GangSource,
    min_workers: int | None = None,
    parts: Parts | None = None,
    given: Collection[str] = (),
) -> Run:
    """Train a run to its end. `given` names the settings that the user chose."""
    started = time.monotonic()
    folder = RunFolder(run)
    plan = plan_training(config, dataset, run, workers, min_workers, parts)
    config = plan.config
    manifest = plan.manifest
    geometry = plan.geometry
    if plan.finished or folder.checkpoints.steps():
        for notice in identity.notices(folder, plan.definition):
            say(notice)
    if not plan.finished:
        subject = _subject(plan, parts)
        _require_measured(config, subject)
        definition = plan.definition.without_changing_values(_definition(config, parts)) if parts else plan.definition
        fetch_weights(plan)
        with (
            folder.removed_if_unused(),
            lease.hold(folder.leases) as held,
            retrying(config.recovery.storage_seconds, say),
        ):
            # Another driver may have come and gone.
            if not _is_finished(folder, config, manifest, geometry, definition):
                job = TrainingJob(
                    config, plan.dataset, manifest, subject, folder, folder.checkpoints.newest(say), plan.start_weights
                )
                announce(job, geometry, workers, given)
                Driver(job, geometry, definition, held, started).run(gangs, plan.request)
                return Run(str(run))
    say(f"{run} is already finished; nothing to do.")
    return Run(str(run))


def fetch_weights(plan: TrainingPlan) -> None:
    """Copy a pretrained model's weights into the run. Until the first checkpoint, a file of them is read anew."""
    if not plan.config.is_pretrained or plan.start_weights is None:
        return
    source = plan.weights_source
    if not plan.start_weights.file.exists() or (source and source.exists()):
        from sparkdl_sync.tasks.images import pretrained

        pretrained.fetch(plan.config.model, source, plan.start_weights.file)


def _starting_weights(config: RunConfig, run: RunFolder) -> tuple[start_weights.StartWeights | None, Location | None]:
    """Give the weights that workers start from, and the file that those are to be copied from."""
    if not config.init_from and not config.is_pretrained:
        return None, None
    has_checkpoint = run.checkpoints.newest(lambda _: None) is not None
    if not config.is_pretrained:
        return (None if has_checkpoint else start_weights.find(str(config.init_from), config.model)), None
    copy = start_weights.pretrained_copy(config, run)
    if has_checkpoint and copy.exists():
        return start_weights.StartWeights(copy, ()), None
    if config.init_from:
        found = start_weights.find(config.init_from, config.model)
        return start_weights.StartWeights(copy, found.classes), found.file
    return start_weights.StartWeights(copy, ()), locate(config.finetune.weights) if config.finetune.weights else None


def _definition(config: RunConfig, parts: Parts | None) -> Definition:
    definition = Definition()
    if parts is not None:
        from sparkdl_sync.tasks.own.signature import definition_of

        definition = definition_of(parts)
    return definition.model_copy(update={"values": definition.values | start_weights.checksums(config)})


def _subject(plan: TrainingPlan, parts: Parts | None) -> Subject:
    if parts is None:
        if plan.config.is_custom:
            raise UsageError("This recipe is for a model of your own. Give the model to sds.fit, in Python.")
        return Subject.of(plan.manifest)
    from sparkdl_sync.tasks.own import trial

    return trial.tried(plan.config, parts, plan.dataset, plan.manifest)


def _require_measured(config: RunConfig, subject: Subject) -> None:
    """Refuse a requirement that would fail at the end of training only because nothing measures it."""
    names = ["top1", "top5"]
    if parts := subject.parts:
        names = [*(["mae", "mse"] if parts.kind == "regression" else ["top1"]), *parts.metrics]
    measured = ["train_loss", "val_loss", "val_count", *(f"val_{name}" for name in names)]
    for name in config.require.model_dump(exclude_none=True):
        if name not in measured:
            raise UsageError(f"require.{name} can never be met, because this run measures only {', '.join(measured)}.")


def completed_config(config: RunConfig, manifest: Manifest) -> RunConfig:
    """Fill in the settings that follow from others, or from the data."""
    small = config.image.pipeline == "small" or (config.is_custom and manifest.typical_side <= 64)
    completed: dict[str, object] = {"lanes": config.lane_count}
    completed["image.size"] = config.image.size or (min(max(manifest.typical_side, 8), 64) if small else 224)
    if config.is_custom and small and "pipeline" not in config.image.model_fields_set:
        completed["image.pipeline"] = "small"
    if config.is_pretrained:
        from sparkdl_sync.tasks.images import pretrained

        completed |= pretrained.preprocessing(config)
    if config.min_steps:
        steps = Geometry.of(config, manifest.splits["train"].rows).steps_per_epoch
        completed |= {
            "epochs": max(config.epochs, min(_MOST_EPOCHS, ceil_div(config.min_steps, steps))),
            "min_steps": None,
        }
    for name, path in (("init_from", config.init_from), ("finetune.weights", config.finetune.weights)):
        completed[name] = path and str(locate(path))
    return validate(flatten(config.model_dump()) | completed)


def _check_least(least: int | None, most: int) -> None:
    if least is not None and (not isinstance(least, numbers.Integral) or not 1 <= least <= most):
        raise UsageError(f"--min-workers is {least!r}; use a whole number from 1 to the most workers, {most}.")


def _check_sizes(config: RunConfig, geometry: Geometry, workers: int | None) -> None:
    check_request(workers, config.backend)
    if workers is not None and workers > geometry.lanes:
        whole = geometry.lanes == config.batch_size // config.micro_batch
        limit = f"batch_size={config.batch_size} in micro-batches of {config.micro_batch}" if whole else "This run"
        fix = f"batch_size={workers * config.micro_batch}" if whole else f"lanes={workers}"
        raise UsageError(
            f"{limit} has work for {count(geometry.lanes, 'worker')}, not {workers}. "
            f"Use --workers {geometry.lanes}, or start a run with {fix}."
        )


def _is_finished(
    folder: RunFolder, config: RunConfig, manifest: Manifest, geometry: Geometry, definition: Definition
) -> bool:
    """Whether nothing is left to do. It raises if the run's work so far is not this command's."""
    if not folder.is_started():
        return False
    status = folder.status()
    finished = status["state"] == "succeeded"
    step = max([*folder.checkpoints.steps(), status["step"] if finished else 0])
    if step == 0:
        return False  # Nothing is lost by starting again with other settings.
    if config.growth.enabled:
        geometry = geometry.grown(events.growth(folder.events_file, step))
    fingerprints = {manifest.fingerprint, manifest.former_fingerprint}
    identity.require_same_result(folder, config, fingerprints, definition, geometry.epochs_after(step))
    total = geometry.total_steps(config.epochs, config.max_steps)
    if step > total:
        raise UsageError(
            f"{folder.root} has reached step {step}, and these settings end at step {total}. "
            "Raise epochs or max_steps, or give a new run folder."
        )
    finished = finished and step == total and model_card.has_model(folder.model)
    if finished and (unmet := config.require.unmet(status["metrics"])):
        raise RequirementError(f"{folder.root} is finished, but {'; '.join(unmet)}.")
    return finished
