"""Trains a pretrained model's last layer alone, on features that are computed once."""

from __future__ import annotations

import hashlib
import json
import time
from collections.abc import Generator, Iterable
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn
from torch.nn import functional

from sparkdl_sync.data.dataset.manifest import Split
from sparkdl_sync.engine.comm.collective import Collective
from sparkdl_sync.engine.device import Processor
from sparkdl_sync.engine.feed import Feed
from sparkdl_sync.engine.heartbeat import Heartbeat
from sparkdl_sync.engine.optim import built_in
from sparkdl_sync.engine.task import Batch
from sparkdl_sync.errors import UsageError
from sparkdl_sync.runs.messages import (
    ComputingFeatures,
    Send,
)
from sparkdl_sync.schedule import draws
from sparkdl_sync.schedule.order import MicroBatch, evaluation_share
from sparkdl_sync.tasks.adoption import adopt
from sparkdl_sync.tasks.images.classification import ImageClassification
from sparkdl_sync.tasks.inputs import full_precision
from sparkdl_sync.worker.jobs import TrainingJob

MAX_BYTES = 2**30


class Head(nn.Module):
    """A linear layer on standardised features, which makes one learning rate suit every model."""

    def __init__(self, features: Tensor, classes: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(classes, features.shape[-1]))
        self.bias = nn.Parameter(torch.zeros(classes))
        rows = features.flatten(0, 1).double().numpy()  # numpy's sums do not depend on the number of threads.
        self.mean = nn.Parameter(torch.tensor(rows.mean(0)).float(), requires_grad=False)
        self.scale = nn.Parameter(torch.tensor(rows.std(0) + rows.std(0).mean() + 1e-6).float(), requires_grad=False)

    @torch.no_grad()
    def start_from(self, weight: Tensor, bias: Tensor) -> None:
        """Become the layer that has this weight and bias on features as they come."""
        self.weight.copy_(weight * self.scale)
        self.bias.copy_(bias + (weight.double() * self.mean).sum(1))

    def forward(self, features: Tensor) -> Tensor:
        return functional.linear(features, *folded(dict(self.named_parameters())))


def folded(head: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
    """The weight and bias of the same layer on features as they come."""
    weight = head["weight"] / head["scale"]
    return weight, head["bias"] - weight @ head["mean"]


class HeadTask(ImageClassification):
    def __init__(
        self, job: TrainingJob, processor: Processor, body: dict[str, Tensor], head: str, features: Tensor
    ) -> None:
        super().__init__(job.config, job.subject, processor.device)
        self._body = body
        self._layer = head
        self._features = features

    def build_model(self) -> nn.Module:
        head = Head(self._features, len(self.subject.classes))
        head.start_from(self._body[f"{self._layer}.weight"], self._body[f"{self._layer}.bias"])
        return head

    def build_optimizer(self, model: nn.Module) -> Any:
        return built_in.build(model, self.config)

    def model_inputs(self, batch: Batch, *, training: bool) -> Tensor:
        features: Tensor = batch[0]
        return features

    def forward(self, model: nn.Module, inputs: Tensor) -> Tensor:
        with full_precision(inputs.device.type):
            logits: Tensor = model(inputs)
        return logits

    def export_files(self, weights: dict[str, Tensor]) -> dict[str, bytes]:
        weight, bias = folded(weights)
        return super().export_files(self._body | {f"{self._layer}.weight": weight, f"{self._layer}.bias": bias})


class FeatureFeed:
    """`features` has a row for each sample, and in it one for each view."""

    def __init__(self, split: Split, features: Tensor, labels: Tensor, seed: int, device: torch.device) -> None:
        self.split = split
        self._features = features
        self._labels = labels
        self._seed = seed
        self._device = device

    def batches(self, order: Iterable[MicroBatch]) -> Generator[Batch, None, None]:
        for batch in order:
            chance = draws.uniform(draws.stream_seed(self._seed, "augment", batch.epoch), batch.samples, 1)[:, 0]
            views = (chance * self._features.shape[1]).astype(int)
            features = self._features[batch.samples, views]
            labels = self._labels[batch.samples]
            yield (
                features.to(self._device),
                labels.to(self._device),
                draws.transform_seed(self._seed, batch.epoch, batch.number),
            )


def on_features(
    job: TrainingJob, collective: Collective, processor: Processor, heartbeat: Heartbeat, emit: Send
) -> tuple[HeadTask, FeatureFeed, FeatureFeed]:
    """They are kept in the run, so that a relaunch does not compute them again."""
    config = job.config
    task = ImageClassification(job.config, job.subject, processor.device)
    model = task.build_model()
    if not isinstance(model.get_classifier(), nn.Linear):  # type: ignore[operator]
        raise UsageError(f"The last layer of {config.model} is not one linear layer. Set finetune.mode=full.")
    assert job.start_weights is not None
    for parameter in model.get_classifier().parameters():  # type: ignore[operator]
        nn.init.zeros_(parameter)  # A class that the starting weights lack begins at zero.
    adopt(model, job.start_weights, job.subject.classes, task.head)
    body = {name: tensor.contiguous() for name, tensor in model.state_dict().items()}
    identity = [
        job.manifest.fingerprint,
        hashlib.sha256(job.start_weights.file.read()).hexdigest(),
        config.image.model_dump(),
        config.exact,
        config.precision,
    ]
    file = job.run.data / f"features-{hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:16]}.safetensors"
    is_kept = torch.tensor([int(collective.rank == 0 and file.exists())], device=processor.device)
    collective.broadcast(is_kept, "features kept")
    if is_kept:
        kept = safetensors.torch.load(file.read())
    else:
        model.to(processor.device).eval()
        extractor = _Extractor(job, task, model, collective, processor, heartbeat, emit)
        kept = extractor.of("train", mirrored=config.image.augment and config.image.flip) | extractor.of(
            "val", mirrored=False
        )
        if collective.rank == 0:
            file.write(safetensors.torch.save(kept))
    train, val = (
        FeatureFeed(job.manifest.splits[name], kept[name], kept[f"{name} labels"], config.seed, processor.device)
        for name in ("train", "val")
    )
    return HeadTask(job, processor, body, task.head, kept["train"]), train, val


class _Extractor:
    def __init__(
        self,
        job: TrainingJob,
        task: ImageClassification,
        model: Any,
        collective: Collective,
        processor: Processor,
        heartbeat: Heartbeat,
        emit: Send,
    ) -> None:
        self._job = job
        self._task = task
        self._model = model
        self._collective = collective
        self._processor = processor
        self._heartbeat = heartbeat
        self._emit = emit
        self._done = 0

    def of(self, name: str, *, mirrored: bool) -> dict[str, Tensor]:
        job = self._job
        collective = self._collective
        processor = self._processor
        model = self._model
        split = job.manifest.splits[name]
        width = model.get_classifier().in_features
        if split.rows * (1 + mirrored) * width * 4 > MAX_BYTES:
            raise UsageError(f"The features of {split.rows:,} images would take over 1 GB. Set finetune.mode=full.")
        features = torch.zeros(split.rows, 1 + mirrored, width, device=processor.device)
        labels = torch.zeros(split.rows, dtype=torch.int64, device=processor.device)
        feed = Feed(job.dataset, job.manifest, name, self._task, processor, job.config.loader, training=False)
        share = list(evaluation_share(split.group_rows, job.config.micro_batch, collective.rank, collective.size))
        reported = 0.0
        total = job.manifest.splits["train"].rows + job.manifest.splits["val"].rows
        with torch.no_grad(), processor.autocast():
            for planned, batch in zip(share, feed.batches(share), strict=True):
                rows = slice(planned.samples[0], planned.samples[-1] + 1)
                images = self._task.inputs.finish(batch[0], 0, training=False)
                for view, pixels in enumerate([images, images.flip(3)] if mirrored else [images]):
                    features[rows, view] = model.forward_head(model.forward_features(pixels), pre_logits=True)
                labels[rows] = batch[1]
                self._done += len(images) * collective.size
                self._heartbeat.move()
                if collective.rank == 0 and time.monotonic() - reported > 0.5:
                    reported = time.monotonic()
                    self._emit(ComputingFeatures(done=self._done, total=total))
        self._heartbeat.reach_exchange()
        for tensor, what in ((features, "features"), (labels, "labels")):
            collective.start_sum(tensor, f"{name} {what}").wait()
        return {name: features.cpu(), f"{name} labels": labels.cpu()}
