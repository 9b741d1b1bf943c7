"""Trains a pretrained model's last layer alone, on features that are computed once."""

from __future__ import annotations

import hashlib
import json
import time
from collections.abc import Generator, Iterable
from dataclasses import replace
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn
from torch.nn import functional

from sparkdl_sync.config.schema import RunConfig
from sparkdl_sync.dataset.loader import Loader, Targets, Weighted
from sparkdl_sync.dataset.manifest import Manifest, Split
from sparkdl_sync.dataset.reader import SplitReader
from sparkdl_sync.engine.batch import Batch
from sparkdl_sync.engine.device import full_precision
from sparkdl_sync.engine.feed import Feed, Feeds
from sparkdl_sync.engine.task import Task
from sparkdl_sync.engine.worker import Worker
from sparkdl_sync.errors import UsageError
from sparkdl_sync.recipes.images.models import head_of
from sparkdl_sync.recipes.recipe import Training
from sparkdl_sync.runs.messages import ComputingFeatures
from sparkdl_sync.runs.start_weights import StartWeights
from sparkdl_sync.schedule import draws
from sparkdl_sync.schedule.order import MicroBatch, evaluation_share
from sparkdl_sync.storage import Location
from sparkdl_sync.tasks.adoption import adopt
from sparkdl_sync.tasks.spec import TaskSpec
from sparkdl_sync.torch_private import map_tensors, tensors_in

_MAX_FEATURE_BYTES = 2**30
_REPORT_SECONDS = 0.5


class LastLayer:
    """A whole model with its pretrained weights, of which only the last layer is trained."""

    def __init__(self, config: RunConfig, task: Task, weights: StartWeights, spec: TaskSpec) -> None:
        self._config = config
        self._task = task
        self.model: Any = task.make_model()
        layer = self.model.get_classifier()  # type: ignore[operator]
        if not isinstance(layer, nn.Linear):
            raise UsageError(f"The last layer of {config.model} is not one linear layer. Set finetune.mode=full.")
        for parameter in layer.parameters():
            nn.init.zeros_(parameter)  # A class that the starting weights lack begins at zero.
        self._name = head_of(self.model)
        adopt(self.model, weights, spec, self._name)
        self._weights = {name: tensor.contiguous() for name, tensor in self.model.state_dict().items()}

    def on_features(self, features: dict[str, Tensor], manifest: Manifest, device: torch.device) -> tuple[Task, Feeds]:
        """Give the task of the layer alone, and its feeds. The whole model is let go."""
        self.model = None
        weight = self._weights[f"{self._name}.weight"]
        bias = self._weights[f"{self._name}.bias"]

        def feed(name: str) -> _FeatureFeed:
            labels = features[f"{name} labels"]
            weights = features.get(f"{name} weights")
            targets = labels if weights is None else Weighted(labels, weights)
            return _FeatureFeed(manifest.splits[name], features[name], targets, self._config.seed, device)

        task = replace(self._task, make_model=lambda: _Head(features["train"], weight, bias), loader=Loader())
        return task, Feeds(feed("train"), feed("val"))

    def whole_weights(self, trained: dict[str, Tensor]) -> dict[str, Tensor]:
        """Give the whole model's state dict, with the trained layer in it."""
        weight, bias = _folded(trained)
        return self._weights | {f"{self._name}.weight": weight, f"{self._name}.bias": bias}


class _Head(nn.Module):
    """A linear layer on standardised features, which makes one learning rate suit every model.

    It starts as the layer that has `weight` and `bias` on features as they come.
    """

    def __init__(self, features: Tensor, weight: Tensor, bias: Tensor) -> None:
        super().__init__()
        rows = features.flatten(0, 1).double().numpy()  # numpy's sums do not depend on the number of threads.
        mean = torch.tensor(rows.mean(0)).float()
        scale = torch.tensor(rows.std(0) + rows.std(0).mean() + 1e-6).float()
        self.weight = nn.Parameter(weight * scale)
        self.bias = nn.Parameter(bias + (weight.double() * mean).sum(1).float())
        self.mean = nn.Parameter(mean, requires_grad=False)
        self.scale = nn.Parameter(scale, requires_grad=False)

    def forward(self, features: Tensor) -> Tensor:
        with full_precision(features.device.type):
            return functional.linear(features, *_folded(dict(self.named_parameters())))


def _folded(head: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
    """Give the weight and bias of the same layer on features as they come."""
    weight = head["weight"] / head["scale"]
    return weight, head["bias"] - weight @ head["mean"]


class _FeatureFeed:
    """`features` has a row for each sample, and in it one for each view. An epoch draws one view of each sample."""

    def __init__(self, split: Split, features: Tensor, targets: Targets, seed: int, device: torch.device) -> None:
        self.split = split
        self._features = features
        self._targets = targets
        self._seed = seed
        self._device = device

    def batches(self, order: Iterable[MicroBatch]) -> Generator[Batch, None, None]:
        for planned in order:
            chance = draws.uniform(draws.stream_seed(self._seed, "augment", planned.epoch), planned.samples, 1)[:, 0]
            views = (chance * self._features.shape[1]).astype(int)
            features = self._features[planned.samples, views].to(self._device)
            seed = draws.transform_seed(self._seed, planned.epoch, planned.number)
            yield Batch(features, self._targets_of(planned), len(features), seed)

    def _targets_of(self, planned: MicroBatch) -> Any:
        return map_tensors(lambda whole: whole[planned.samples].to(self._device), self._targets)


class FeatureExtractor:
    """Computes each image's features. `task` is that of the whole model, and `model` has its pretrained weights."""

    def __init__(self, training: Training, task: Task, model: Any, worker: Worker) -> None:
        self._config = training.config
        self._dataset = training.dataset
        self._manifest = training.manifest
        self._task = task
        self._model = model
        self._worker = worker
        self._done = 0
        self._reported = 0.0

    def features(self, folder: Location, weights: Location) -> dict[str, Tensor]:
        """Give each split's features, "SPLIT labels" and any "SPLIT weights". `folder` keeps them for a relaunch."""
        config = self._config
        weights_digest = hashlib.sha256(weights.read()).hexdigest()
        made_of = [
            self._manifest.fingerprint,
            weights_digest,
            config.image.model_dump(),
            config.exact,
            config.precision,
        ]
        file = folder / f"features-{hashlib.sha256(json.dumps(made_of).encode()).hexdigest()[:16]}.safetensors"
        is_kept = torch.tensor([int(self._worker.is_first and file.exists())], device=self._worker.processor.device)
        self._worker.collective.broadcast(is_kept, "features kept")
        if is_kept:
            return safetensors.torch.load(file.read())
        self._model.to(self._worker.processor.device).eval()
        features = self._of_split("train", mirrored=config.image.augment and config.image.flip)
        features |= self._of_split("val", mirrored=False)
        if self._worker.is_first:
            file.write(safetensors.torch.save(features))
        return features

    def _of_split(self, name: str, *, mirrored: bool) -> dict[str, Tensor]:
        """A sample has one row of features, and with `mirrored` a second for its mirror image."""
        collective = self._worker.collective
        processor = self._worker.processor
        split = self._manifest.splits[name]
        views = 2 if mirrored else 1
        width = self._model.get_classifier().in_features
        if split.rows * views * width * 4 > _MAX_FEATURE_BYTES:
            raise UsageError(f"The features of {split.rows:,} images would take over 1 GB. Set finetune.mode=full.")
        features = torch.zeros(split.rows, views, width, device=processor.device)
        targets = [
            one.new_zeros(split.rows, *one.shape[1:], device=processor.device) for one in self._first_targets(name)
        ]
        feed = Feed(self._dataset, self._manifest, name, self._task.loader, self._config, processor, training=False)
        share = list(evaluation_share(split.group_rows, self._config.micro_batch, collective.rank, collective.size))
        with torch.no_grad(), processor.autocast():
            for planned, batch in zip(share, feed.batches(share), strict=True):
                rows = slice(planned.samples[0], planned.samples[-1] + 1)
                finished = self._task.finish(batch, training=False)
                images = finished.inputs
                for view, pixels in enumerate([images, images.flip(3)] if mirrored else [images]):
                    body_outputs = self._model.forward_features(pixels)
                    features[rows, view] = self._model.forward_head(body_outputs, pre_logits=True)
                for whole, part in zip(targets, tensors_in(finished.targets), strict=True):
                    whole[rows] = part
                self._report(batch.size)
        # Rows that other workers computed are zero here, so a sum gathers them.
        self._worker.heartbeat.reach_exchange()
        collective.start_sum(features, f"{name} features").wait()
        named = {f"{name} {kind}": whole for kind, whole in zip(Weighted._fields, targets, strict=False)}
        for key, whole in named.items():
            collective.start_sum(whole, key).wait()
        return {key: tensor.cpu() for key, tensor in ({name: features} | named).items()}

    def _first_targets(self, name: str) -> list[Tensor]:
        """Give one row's label and any weight, for their shapes. A worker may have no row of its own."""
        encoder = self._task.loader.targets
        rows = SplitReader(self._dataset, self._manifest, name, encoder.columns).rows_at([0])
        return tensors_in(encoder.loaded(rows, np.arange(1)))

    def _report(self, images: int) -> None:
        self._done += images * self._worker.collective.size
        self._worker.heartbeat.count_batch()
        if self._worker.is_first and time.monotonic() - self._reported > _REPORT_SECONDS:
            self._reported = time.monotonic()
            total = self._manifest.splits["train"].rows + self._manifest.splits["val"].rows
            self._worker.send(ComputingFeatures(self._done, total))
