"""Turns rows of typed columns into a model's inputs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sparkdl_sync.dataset.typed import PROBLEM, Feature, Typed
from sparkdl_sync.engine.device import full_precision
from sparkdl_sync.engine.task import Load
from sparkdl_sync.images.encoder import ImageEncoder
from sparkdl_sync.tasks.encoding import ExportableEncoder, Transforms, UnusableRowError
from sparkdl_sync.tasks.spec import ModelCall
from sparkdl_sync.tasks.tables import features
from sparkdl_sync.tasks.tables.features import FeatureEncoder, Padded
from sparkdl_sync.torch_private import map_tensors

_ROWS_AT_ONCE = 256
_TEXTS_AT_ONCE = 32
# A sparse vector that a list of features makes dense takes this much, at most, in a batch of scoring.
_DENSE_VALUES_AT_ONCE = 2**23


@dataclass(frozen=True)
class _OnHost:
    """Keeps the features on the CPU until a user's transform has run, because that may hold tensors there."""

    loaded: list[Any]


class TypedEncoder(ExportableEncoder):
    """A user's transform goes to `images` if there are any, and otherwise takes all of a batch's inputs."""

    def __init__(
        self,
        typed: Typed,
        files: Mapping[str, bytes],
        call: ModelCall,
        transforms: Transforms,
        images: ImageEncoder | None,
        device: torch.device,
    ) -> None:
        self._typed = typed
        self._call = call
        self._images = images
        self._transforms = Transforms() if images else transforms
        self._device = device
        self._encoders = [_encoder_for(feature, files, images) for feature in typed.features]
        self.columns = [field.name for encoder in self._encoders for field in encoder.fields]
        self.sample_bytes = images.sample_bytes if images else 0
        self.is_light = images is None or images.is_light
        self.gains_from_threads = images is not None
        has_text = any(feature.kind == "text" for feature in typed.features)
        widest = max(feature.width for feature in typed.features)
        self.rows_at_once = min(
            images.rows_at_once if images else _ROWS_AT_ONCE,
            _TEXTS_AT_ONCE if has_text else _ROWS_AT_ONCE,
            max(1, _DENSE_VALUES_AT_ONCE // widest),
        )

    def describe(self) -> dict[str, Any]:
        return self._images.describe() if self._images else {"transform": self._transforms.evaluation is not None}

    def loader(self, samples: int, *, training: bool) -> Load:
        loaders = [encoder.loader(samples, training=training) for encoder in self._encoders]
        return lambda planned, rows: self._held([load(planned, rows) for load in loaders], training=training)

    def finish(self, inputs: Any, *, training: bool) -> Any:
        transform = self._transforms.of(training=training)
        loaded = inputs.loaded if transform else inputs
        finished = [encoder.finish(own, training=training) for encoder, own in zip(self._encoders, loaded, strict=True)]
        arranged = arrange(self._typed, self._call, finished)
        if transform:
            with full_precision("cpu"):
                arranged = transform(arranged)
        return map_tensors(lambda tensor: tensor.to(self._device), arranged)

    def load_row(self, value: Mapping[str, Any]) -> list[Any]:
        if value[PROBLEM]:
            raise UnusableRowError(value[PROBLEM])
        loaded = [encoder.load_cells(value) for encoder in self._encoders]
        if self._call.takes_integers and any((np.asarray(cells[-1], float) % 1).any() for cells in loaded):
            raise UnusableRowError("a feature is not a whole number")
        return loaded

    def join_rows(self, loaded: Sequence[list[Any]]) -> Any:
        by_feature = zip(self._encoders, zip(*loaded, strict=True), strict=True)
        return self._held([encoder.join(cells) for encoder, cells in by_feature], training=False)

    def made_up_rows(self) -> list[Any]:
        return [[encoder.made_up() for encoder in self._encoders]]

    def _held(self, loaded: list[Any], *, training: bool) -> list[Any] | _OnHost:
        return _OnHost(loaded) if self._transforms.of(training=training) else loaded


def arrange(typed: Typed, call: ModelCall, finished: list[Any]) -> Any:
    """Put the features together as the model takes them."""
    described = typed.features
    values = [own.values if isinstance(own, Padded) else own for own in finished]
    if typed.layout == "table":
        ranks = [own for own, feature in zip(values, described, strict=True) if feature.kind != "category"]
        ids = [own for own, feature in zip(finished, described, strict=True) if feature.kind == "category"]
        return {"ranks": torch.cat(ranks, 1) if ranks else None, "categories": ids}
    if typed.layout == "joined":
        return _joined(values, torch.int64 if call.takes_integers else torch.float32)
    if typed.layout == "single" or (call.is_positional and call.taken is None):
        return values[0]
    named = {feature.name: own for feature, own in zip(described, values, strict=True)}
    for feature, own in zip(described, finished, strict=True):
        if feature.name in call.masks:
            named[f"{feature.name}_mask"] = own.mask
    return named


def _joined(values: list[Tensor], dtype: torch.dtype) -> Tensor:
    """Join features end to end. One nested array alone keeps its shape."""
    dense = [(own.to_dense() if own.is_sparse else own).to(dtype) for own in values]
    if len(dense) == 1 and dense[0].ndim > 1:
        return dense[0]
    return torch.cat([own.reshape(own.shape[0], -1) for own in dense], 1)


def _encoder_for(feature: Feature, files: Mapping[str, bytes], images: ImageEncoder | None) -> FeatureEncoder:
    if feature.quantiles:
        return features.Ranks(feature)
    match feature.kind:
        case "category":
            return features.Categories(feature, files[str(feature.file)])
        case "text":
            return features.Texts(feature, files[str(feature.file)])
        case "image":
            assert images is not None
            return features.Images(feature, images)
        case "sparse":
            return features.SparseVectors(feature)
        case _:
            return features.Numbers(feature)
