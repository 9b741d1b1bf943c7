"""One worker's part in a training job: build the task, start, train, and export."""

from __future__ import annotations

from sparkdl_sync.engine.loop import Trainer
from sparkdl_sync.engine.state import TrainState, start_alike
from sparkdl_sync.engine.worker import Worker
from sparkdl_sync.runs.messages import WriteRequest
from sparkdl_sync.serving.export import export_model
from sparkdl_sync.serving.review import review
from sparkdl_sync.worker.jobs import TrainingJob


def train(job: TrainingJob, worker: Worker) -> dict[str, float]:
    """Train to the end, export the model if it meets the requirements, and give its metrics."""
    config = job.config
    task, feeds, exported_weights = job.recipe.set_up(job, worker)
    state = TrainState(config, task, worker.processor)
    if worker.is_first and not job.checkpoint:
        job.recipe.initialise(state.model, job, worker)
    start_alike(state, job.checkpoint, worker)
    evaluation = Trainer(config, task, state, feeds, job.run.checkpoints, worker).run()
    if worker.is_first and config.keeps_best:
        goal = task.goal[0].name
        worker.notify(f"The best weights by val_{goal} are those of step {state.progress.step:,}.")

    if worker.is_first:
        with worker.heartbeat.checkpointing():
            worker.send(WriteRequest())
            if content := review(job.dataset, job.manifest, job.spec.outputs, evaluation, state.progress.step):
                job.run.review_file.write_json(content)
            if not config.require.unmet(state.progress.metrics):
                weights = exported_weights(state.weights())
                export_model(job.run.model, job.recipe, config, job.spec, weights, state.progress)
    return state.progress.metrics
