"""Says what is about to be trained, and warns of what may surprise."""

from __future__ import annotations

from sparkdl_sync.console import count, say
from sparkdl_sync.plan import order, schedule
from sparkdl_sync.plan.steps import Geometry
from sparkdl_sync.train.jobs import TrainingJob


def announce(job: TrainingJob, geometry: Geometry, workers: int | None) -> None:
    config, total = job.config, geometry.total_steps(job.config.epochs, job.config.max_steps)
    what = (
        count(geometry.samples, "row")
        if job.manifest.table
        else f"{count(geometry.samples, 'image')} at {config.image.size} pixels"
    )
    model = "your model" if config.is_custom else config.model
    if job.manifest.foreign:
        say(f"The data is {job.manifest.source}; {count(job.manifest.splits['val'].rows, 'row')} of it validate.")
    say(
        f"Training {'the last layer of ' * (config.finetune.mode == 'head')}{model} on {what}: "
        f"{count(total, 'step')} of {config.batch_size}, peak learning rate {schedule.peak_rate(config):.4g}"
        + (", until the batch grows." if config.growth.enabled else ".")
    )
    if config.batch_size > geometry.samples:
        say("Warning: batch_size is larger than the training split, so an epoch is one short step. Lower it.")
    if config.local_steps > 1:
        say("With local_steps, the result depends on the number of workers.")
    if job.checkpoint:
        say(f"Resuming from the checkpoint of step {job.checkpoint.step:,}.")
    window_mb = order.window_bytes(job.manifest.splits["train"].group_bytes, geometry.lanes, workers or 1) / 2**20
    if window_mb >= 256:
        budget = config.loader.memory_mb
        spill = f"; past loader.memory_mb={budget}, on local disk" if window_mb > budget else ""
        say(f"Each worker holds up to {window_mb:,.0f} MB of row groups{spill}.")
