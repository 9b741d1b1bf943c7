"""Turns the stored rows of a micro-batch into a whole batch. Scoring uses the part that makes the inputs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sparkdl_sync.columns.category import CategoryColumn
from sparkdl_sync.columns.encoder import Decoding, Encoder, Load, Loading, Padded, Rows, Transforms
from sparkdl_sync.columns.schema import Schema
from sparkdl_sync.formats.model_card import ModelCall
from sparkdl_sync.torch_private import map_tensors


@dataclass(frozen=True)
class Loader:
    """The encoders of a batch. Each gets the same planned micro-batch, and so can draw what the other draws."""

    inputs: Encoder = field(default_factory=Encoder)
    targets: Encoder = field(default_factory=Encoder)

    @classmethod
    def of(cls, schema: Schema, call: ModelCall, loading: Loading) -> Loader:
        """Join the encoders of all a schema's columns."""
        targets = schema.label.encoder(loading) if schema.label else Encoder()
        if schema.weight:
            targets = _WeightedEncoder(targets, schema.weight.encoder(loading))
        return cls(InputEncoder(schema, call, loading), targets)

    @property
    def columns(self) -> list[str]:
        """The stored columns that it reads."""
        return list(dict.fromkeys([*self.inputs.columns, *self.targets.columns]))

    @property
    def is_light(self) -> bool:
        return self.inputs.is_light and self.targets.is_light

    @property
    def sample_bytes(self) -> int:
        return self.inputs.sample_bytes + self.targets.sample_bytes

    def decoding(self, *, training: bool) -> Decoding | None:
        """Other processes make only the inputs. Targets that take long would then hold up the training's thread."""
        return self.inputs.decoding(training=training) if self.targets.is_light else None


class Weighted(NamedTuple):
    """The targets of rows that have weights. The mean weight in the training split is about 1."""

    labels: Tensor
    weights: Tensor


Targets = Tensor | Weighted


def labels_of(targets: Targets) -> Tensor:
    """Give the labels, whether or not they have weights."""
    return targets.labels if isinstance(targets, Weighted) else targets


def by_name(schema: Schema, inputs: Any) -> dict[str, Any]:
    """Give a batch's finished inputs as a user's own code gets them. Joined columns are called `features`."""
    first, *others = schema.features
    name = "features" if others or len(first.sources) > 1 else first.name
    return dict(inputs) if isinstance(inputs, Mapping) else {name: inputs}


class _WeightedEncoder(Encoder):
    def __init__(self, label: Encoder, weight: Encoder) -> None:
        self._label = label
        self._weight = weight
        self.columns = [*label.columns, *weight.columns]
        self.sample_bytes = label.sample_bytes
        self.is_light = label.is_light

    def loader(self, samples: int, *, training: bool) -> Load:
        load = self._label.loader(samples, training=training)
        return lambda planned, rows: Weighted(load(planned, rows), self._weight.collate(rows))

    def finish(self, inputs: Weighted, *, training: bool) -> Weighted:
        return Weighted(self._label.finish(inputs.labels, training=training), inputs.weights)


@dataclass(frozen=True)
class _OnHost:
    """Keeps the features on the CPU until a user's transform has run, because that may hold tensors there."""

    loaded: Any


class InputEncoder(Encoder):
    """Joins the features' encoders. A user's transform goes to any images, or else takes all the inputs."""

    def __init__(self, schema: Schema, call: ModelCall, loading: Loading) -> None:
        self._schema = schema
        self._call = call
        self._device = loading.device
        self._transforms = Transforms() if schema.image else loading.transforms
        own = loading if schema.image else replace(loading, transforms=Transforms())
        self._encoders = [feature.encoder(own) for feature in schema.features]
        self.columns = [name for encoder in self._encoders for name in encoder.columns]
        self.sample_bytes = sum(encoder.sample_bytes for encoder in self._encoders)
        self.is_light = all(encoder.is_light for encoder in self._encoders)
        self.rows_at_once = min(encoder.rows_at_once for encoder in self._encoders)

    def loader(self, samples: int, *, training: bool) -> Load:
        loads = [encoder.loader(samples, training=training) for encoder in self._encoders]

        def load(planned: Any, rows: Rows) -> Any:
            loaded = self._nest([each(planned, rows) for each in loads])
            return _OnHost(loaded) if self._transforms.of(training=training) else loaded

        return load

    def decoding(self, *, training: bool) -> Decoding | None:
        return self._encoders[0].decoding(training=training) if len(self._encoders) == 1 else None

    def stage(self, inputs: Any) -> Any:
        if isinstance(inputs, _OnHost):
            return inputs
        return self._nest([encoder.stage(own) for encoder, own in self._by_encoder(inputs)])

    def finish(self, inputs: Any, *, training: bool) -> Any:
        transform = self._transforms.of(training=training)
        loaded = self._by_encoder(inputs.loaded if transform else inputs)
        arranged = self.arranged([encoder.finish(own, training=training) for encoder, own in loaded])
        if transform:
            with torch.autocast("cpu", enabled=False):
                arranged = transform(arranged)
            arranged = torch.as_tensor(arranged) if isinstance(arranged, np.ndarray) else arranged
        return map_tensors(lambda tensor: tensor.to(self._device), arranged)

    def lengths(self, rows: Rows) -> list[NDArray[np.int64]]:
        return [lengths for encoder in self._encoders for lengths in encoder.lengths(rows)]

    def arranged(self, finished: Sequence[Any]) -> Any:
        """Put the features together as the model takes them."""
        schema = self._schema
        call = self._call
        values = [own.values if isinstance(own, Padded) else own for own in finished]
        if schema.layout == "joined":
            return _joined(values, torch.int64 if call.takes_integers else torch.float32)
        if schema.layout == "single" or (call.is_positional and call.taken is None):
            return values[0]
        pairs = list(zip(schema.features, finished, strict=True))
        if schema.layout == "table":
            ranks = [own for feature, own in pairs if not isinstance(feature, CategoryColumn)]
            ids = [own for feature, own in pairs if isinstance(feature, CategoryColumn)]
            return {"ranks": torch.cat(ranks, 1) if ranks else None, "categories": ids}
        named = {feature.name: own for feature, own in zip(schema.features, values, strict=True)}
        return named | {f"{feature.name}_mask": _mask_of(own) for feature, own in pairs if feature.name in call.masks}

    def _nest(self, by_feature: list[Any]) -> Any:
        """The only feature stays as it is, which is how other processes give it."""
        return by_feature if len(self._encoders) > 1 else by_feature[0]

    def _by_encoder(self, nest: Any) -> zip[tuple[Encoder, Any]]:
        return zip(self._encoders, nest if len(self._encoders) > 1 else [nest], strict=True)


def _mask_of(steps: Tensor | Padded) -> Tensor:
    return steps.mask if isinstance(steps, Padded) else steps.new_ones(steps.shape[:2], dtype=torch.bool)


def _joined(values: list[Tensor], dtype: torch.dtype) -> Tensor:
    """Join features end to end. One nested array alone keeps its shape."""
    dense = [(own.to_dense() if own.is_sparse else own).to(dtype) for own in values]
    if len(dense) == 1 and dense[0].ndim > 1:
        return dense[0]
    return torch.cat([own.reshape(own.shape[0], -1) for own in dense], 1)
