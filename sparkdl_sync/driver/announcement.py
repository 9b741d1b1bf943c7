"""Says what is about to be trained, and warns of what may surprise."""

from __future__ import annotations

from collections.abc import Collection, Iterator

from sparkdl_sync.config import metric_names
from sparkdl_sync.config.idle import Circumstances, idle_settings
from sparkdl_sync.console import count, one_line, say
from sparkdl_sync.dataset.writing import groups, image_split
from sparkdl_sync.formats.outputs import Outputs
from sparkdl_sync.schedule import order, rates
from sparkdl_sync.schedule.steps import Geometry
from sparkdl_sync.tasks.measured import goals_of, own_metrics
from sparkdl_sync.worker.jobs import TrainingJob


def announce(job: TrainingJob, geometry: Geometry, workers: int | None, given_settings: Collection[str]) -> None:
    """`given_settings` are those that the user chose, and did not just take from a built-in recipe."""
    config = job.config
    total = geometry.total_steps(config.epochs, config.max_steps)
    if job.manifest.foreign:
        say(f"The data is {job.manifest.source}; {count(job.manifest.splits['val'].rows, 'row')} of it validate.")
        if job.manifest.group:
            say(groups.announcement(job.manifest.group, image_split.OTHERWISE))
    say(
        f"Training {job.recipe.title(config)} on {_samples(job, geometry)}: "
        f"{count(total, 'step')} of {config.batch_size}, peak learning rate {rates.peak_rate(config):.4g}"
        + (", until the batch grows." if config.growth.enabled else ".")
    )
    for remark in job.recipe.remarks(job):
        say(remark)
    say_positive(job.spec.outputs)
    if config.best_metric and metric_names.short_name(config.best_metric) in own_metrics(job.spec):
        end = "highest" if goals_of(config, job.spec).higher_is_better(config.best_metric) else "lowest"
        say(f"The weights with the {end} {config.best_metric} will be exported.")
    for warning in _warnings(job, geometry, given_settings):
        say(f"Warning: {warning}")
    if config.updates == "hogwild":
        say("With updates=hogwild, the result depends on the number of workers and on their timing.")
    elif config.local_steps > 1:
        say("With local_steps, the result depends on the number of workers.")
    if job.checkpoint:
        say(f"Resuming from the checkpoint of step {job.checkpoint.step:,}.")
    window_mb = order.window_bytes(job.manifest.splits["train"].group_bytes, geometry.lanes, workers or 1) / 2**20
    if window_mb >= 256:
        budget = config.loader.memory_mb
        spill = f"; past loader.memory_mb={budget}, on local disk" if window_mb > budget else ""
        say(f"Each worker holds up to {window_mb:,.0f} MB of row groups{spill}.")


def say_positive(outputs: Outputs) -> None:
    """Name the positive class, if there is one."""
    if outputs.positive_class is not None:
        say(f"The positive class, which precision, recall and F1 are about, is {one_line(outputs.positive_class)}.")


def _samples(job: TrainingJob, geometry: Geometry) -> str:
    if job.spec.schema.unit == "row":
        return count(geometry.samples, "row")
    images = count(geometry.samples, "image")
    shape = job.spec.input_shape or (3, *job.config.image.shape)
    if len(shape) == 3 and shape[1] == shape[2]:
        return f"{images} at {shape[1]} pixels"
    return f"{images} of the shape {' x '.join(map(str, shape))}"


def _warnings(job: TrainingJob, geometry: Geometry, given_settings: Collection[str]) -> Iterator[str]:
    config = job.config
    if config.batch_size > geometry.samples:
        yield "batch_size is larger than the training split, so an epoch is one short step. Lower it."
    known = Circumstances(
        peak_rate=rates.peak_rate(config, config.largest_batch),
        is_table=job.spec.schema.image is None,
        is_prepared=job.manifest.foreign is None and job.dataset.parent != job.run.data,
        has_named_classes=bool(job.spec.class_rows),
        predicts_classes=bool(job.spec.classes) or job.spec.outputs.are_positions,
        has_begun=job.checkpoint is not None,
    )
    yield from idle_settings(config, given_settings, known, job.recipe.idle_settings(config, job.spec))
    yield from job.spec.warnings
