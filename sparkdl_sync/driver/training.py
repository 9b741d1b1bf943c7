"""The driver's side of training: plan it, try a user's parts, lease the run, and hand it to the attempts."""

from __future__ import annotations

import time
from collections.abc import Collection

from sparkdl_sync.config.schema import RunConfig
from sparkdl_sync.console import say
from sparkdl_sync.driver.announcement import announce
from sparkdl_sync.driver.attempts import Driver
from sparkdl_sync.driver.gangs import GangSource
from sparkdl_sync.driver.training_plan import TrainingPlan, definition_of, is_finished, plan_training
from sparkdl_sync.errors import UsageError
from sparkdl_sync.runs import identity, lease
from sparkdl_sync.runs.folder import RunFolder
from sparkdl_sync.storage import Location
from sparkdl_sync.storage.retries import retrying
from sparkdl_sync.tasks.spec import OwnParts, TaskSpec
from sparkdl_sync.worker.jobs import TrainingJob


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
        spec = _spec(plan, parts)
        _require_measured(config, spec)
        definition = plan.definition
        if parts:
            definition = definition.without_changing_values(definition_of(config, parts))
        fetch_weights(plan)
        with (
            folder.removed_if_unused(),
            lease.hold(folder.leases) as held,
            retrying(config.recovery.storage_seconds, say),
        ):
            # Another driver may have come and gone.
            if not is_finished(folder, config, plan.manifest, definition):
                checkpoint = folder.checkpoints.newest(say)
                job = TrainingJob(config, plan.dataset, plan.manifest, spec, folder, checkpoint, plan.start_weights)
                announce(job, plan.geometry, workers, given)
                Driver(job, plan.geometry, definition, held, started).run(gangs, plan.request)
                return
    say(f"{run} is already finished; nothing to do.")


def fetch_weights(plan: TrainingPlan) -> None:
    """Copy a pretrained model's weights into the run. Until the first checkpoint, a file of them is read anew."""
    weights = plan.start_weights
    if not plan.config.is_pretrained or weights is None:
        return
    if not weights.file.exists() or (weights.source and weights.source.exists()):
        from sparkdl_sync.tasks.images import pretrained

        pretrained.fetch(plan.config.model, weights.source, weights.file)


def _spec(plan: TrainingPlan, parts: OwnParts | None) -> TaskSpec:
    if parts is None:
        if plan.config.is_custom:
            raise UsageError("This recipe is for a model of your own. Give the model to sds.fit, in Python.")
        return TaskSpec.of(plan.manifest)
    from sparkdl_sync.tasks.own import trial

    return trial.tried(plan.config, parts, plan.dataset, plan.manifest)


def _require_measured(config: RunConfig, spec: TaskSpec) -> None:
    """Refuse a requirement that would fail at the end of training only because nothing measures it."""
    names = ["top1", "top5"]
    if spec.own:
        names = ["mae", "mse"] if spec.output_kind == "regression" else ["top1"]
        names += spec.own.metrics
    measured = ["train_loss", "val_loss", "val_count", *(f"val_{name}" for name in names)]
    for name in config.require.model_dump(exclude_none=True):
        if name not in measured:
            raise UsageError(f"require.{name} can never be met, because this run measures only {', '.join(measured)}.")
