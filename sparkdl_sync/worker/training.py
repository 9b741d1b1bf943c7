"""One worker's part in a training job: build the task, start, train, and export."""

from __future__ import annotations

from torch import nn

from sparkdl_sync.console import some
from sparkdl_sync.engine.feed import dataset_feeds
from sparkdl_sync.engine.loop import Trainer
from sparkdl_sync.engine.start import start_alike
from sparkdl_sync.engine.state import TrainState
from sparkdl_sync.engine.task import Task
from sparkdl_sync.engine.worker import Worker
from sparkdl_sync.recipes.build import build_task
from sparkdl_sync.recipes.images import models
from sparkdl_sync.recipes.images.features import FeatureExtractor
from sparkdl_sync.recipes.images.last_layer import LastLayer
from sparkdl_sync.recipes.text import model as text_model
from sparkdl_sync.runs.messages import WriteRequest
from sparkdl_sync.runs.start_weights import StartWeights
from sparkdl_sync.serving import large_models
from sparkdl_sync.serving.export import export_model
from sparkdl_sync.serving.review import review
from sparkdl_sync.tasks.adoption import adopt
from sparkdl_sync.worker.jobs import TrainingJob


def train(job: TrainingJob, worker: Worker) -> dict[str, float]:
    """Train to the end, export the model if it meets the requirements, and give its metrics."""
    config = job.config
    _notify_if_slow(job, worker)
    task = build_task(config, job.spec, worker.processor.device)
    last_layer = None
    if config.finetune.mode == "head":
        assert job.start_weights is not None
        last_layer = LastLayer(config, task, job.start_weights, job.spec.classes)
        features = FeatureExtractor(config, job.dataset, job.manifest, task, last_layer.model, worker).features(
            job.run.data, job.start_weights.file
        )
        task, feeds = last_layer.on_features(features, job.manifest, worker.processor.device)
    else:
        feeds = dataset_feeds(job.dataset, job.manifest, task, config, worker.processor)

    state = TrainState(config, task, worker.processor)
    if worker.is_first and job.own_parameters and not job.checkpoint:
        large_models.load_parameters(state.model, job.own_parameters)
    if worker.is_first and job.start_weights and not job.checkpoint and not last_layer:
        _load_start_weights(job, job.start_weights, state.model, worker)
    start_alike(state, job.checkpoint, worker)
    evaluation = Trainer(config, task, state, feeds, job.run.checkpoints, worker).run()
    if worker.is_first and config.keeps_best:
        worker.notify(f"The best weights by {_goal(task)} are those of step {state.progress.step:,}.")

    if worker.is_first:
        with worker.heartbeat.checkpointing():
            worker.send(WriteRequest())
            if content := review(job.dataset, job.manifest, job.spec, evaluation.kept, state.progress.step):
                job.run.review_file.write_json(content)
            if not config.require.unmet(state.progress.metrics):
                weights = last_layer.whole_weights(state.weights()) if last_layer else state.weights()
                export_model(job.run.model, config, job.spec, weights, state.progress)
    return state.progress.metrics


def _goal(task: Task) -> str:
    return f"val_{task.objective.goal[0].name}"


def _load_start_weights(job: TrainingJob, weights: StartWeights, model: nn.Module, worker: Worker) -> None:
    classes = job.spec.classes
    if job.config.domain == "text" and not job.config.init_from:
        text_model.load_encoder(model, weights.file)
        return
    kept = adopt(model, weights, classes, models.head_of(model) if job.spec.domain == "images" else "")
    if not job.config.init_from:
        return
    new = [name for name in classes if name not in kept]
    if not new:
        worker.notify(f"Starting from {job.config.init_from}.")
    elif kept:
        worker.notify(f"Starting from {job.config.init_from}, with new weights for {some(new)}.")
    else:
        worker.notify(f"Starting from {job.config.init_from}, with a new last layer.")


def _notify_if_slow(job: TrainingJob, worker: Worker) -> None:
    is_own_image_model = job.spec.own and job.spec.schema.is_one_image
    if worker.processor.is_cuda and is_own_image_model and job.config.precision == "auto" and not job.config.exact:
        worker.notify("Your model computes in float32. On a GPU, precision=bfloat16 is usually much faster for images.")
