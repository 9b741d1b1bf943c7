"""Computes a pretrained model's features once for each image, so that its last layer can be trained alone."""

from __future__ import annotations

import hashlib
import json
import time
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from sparkdl_sync.config.schema import RunConfig
from sparkdl_sync.dataset.loader import Weighted
from sparkdl_sync.dataset.manifest import Manifest
from sparkdl_sync.dataset.reader import SplitReader
from sparkdl_sync.engine.feed import Feed
from sparkdl_sync.engine.task import Task
from sparkdl_sync.engine.worker import Worker
from sparkdl_sync.errors import UsageError
from sparkdl_sync.runs.messages import ComputingFeatures
from sparkdl_sync.schedule.order import MicroBatch, evaluation_share
from sparkdl_sync.storage import Location
from sparkdl_sync.torch_private import tensors_in

MAX_BYTES = 2**30
_REPORT_SECONDS = 0.5


class FeatureExtractor:
    """`task` is that of the whole model, and `model` has its pretrained weights."""

    def __init__(
        self, config: RunConfig, dataset: Location, manifest: Manifest, task: Task, model: Any, worker: Worker
    ) -> None:
        self._config = config
        self._dataset = dataset
        self._manifest = manifest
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
        if split.rows * views * width * 4 > MAX_BYTES:
            raise UsageError(f"The features of {split.rows:,} images would take over 1 GB. Set finetune.mode=full.")
        features = torch.zeros(split.rows, views, width, device=processor.device)
        targets = [
            one.new_zeros(split.rows, *one.shape[1:], device=processor.device) for one in self._first_targets(name)
        ]
        feed = Feed(self._dataset, self._manifest, name, self._task, self._config, processor, training=False)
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
        return tensors_in(encoder.loader(0, training=False)(MicroBatch(0, 0, 0, np.arange(1), ()), rows))

    def _report(self, images: int) -> None:
        self._done += images * self._worker.collective.size
        self._worker.heartbeat.count_batch()
        if self._worker.is_first and time.monotonic() - self._reported > _REPORT_SECONDS:
            self._reported = time.monotonic()
            total = self._manifest.splits["train"].rows + self._manifest.splits["val"].rows
            self._worker.send(ComputingFeatures(self._done, total))
