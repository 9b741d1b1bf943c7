"""Trains a pretrained model's last layer alone, on features that are computed once."""

from __future__ import annotations

from collections.abc import Generator, Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from sparkdl_sync.config.schema import RunConfig
from sparkdl_sync.dataset.loader import Loader, Targets, Weighted
from sparkdl_sync.dataset.manifest import Manifest, Split
from sparkdl_sync.engine.batch import Batch
from sparkdl_sync.engine.device import full_precision
from sparkdl_sync.engine.feed import Feeds
from sparkdl_sync.engine.task import Task
from sparkdl_sync.errors import UsageError
from sparkdl_sync.recipes.images.models import head_of
from sparkdl_sync.runs.start_weights import StartWeights
from sparkdl_sync.schedule import draws
from sparkdl_sync.schedule.order import MicroBatch
from sparkdl_sync.tasks.adoption import adopt
from sparkdl_sync.torch_private import map_tensors


class LastLayer:
    """A whole model with its pretrained weights, of which only the last layer is trained."""

    def __init__(self, config: RunConfig, task: Task, weights: StartWeights, classes: Sequence[str]) -> None:
        self._config = config
        self._task = task
        self.model: Any = task.make_model()
        layer = self.model.get_classifier()  # type: ignore[operator]
        if not isinstance(layer, nn.Linear):
            raise UsageError(f"The last layer of {config.model} is not one linear layer. Set finetune.mode=full.")
        for parameter in layer.parameters():
            nn.init.zeros_(parameter)  # A class that the starting weights lack begins at zero.
        self._name = head_of(self.model)
        adopt(self.model, weights, classes, self._name)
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
