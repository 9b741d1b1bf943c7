"""Puts a model, its preprocessing and the meaning of its outputs into one module that can be traced."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import islice
from typing import Any

import numpy as np
import PIL.Image
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from sparkdl_sync.dataset.manifest import Table
from sparkdl_sync.dataset.typed import PROBLEM, Feature, Typed
from sparkdl_sync.engine.task import call_model
from sparkdl_sync.formats.model_card import Exported
from sparkdl_sync.images.decode import decode_image
from sparkdl_sync.recipes.build import build_outputs, forward_of
from sparkdl_sync.serving.export import build_model, spec_of
from sparkdl_sync.serving.portable import onnx_images, onnx_inputs
from sparkdl_sync.tasks.card_columns import scored_columns
from sparkdl_sync.tasks.outputs import main_output
from sparkdl_sync.tasks.tables.typed_encoder import arrange


class Graph(nn.Module):
    """Takes a tensor for each of its `ports`, and gives each row's values. `example` is a row that can be scored."""

    def __init__(self, exported: Exported, example: Any) -> None:
        super().__init__()
        self._exported = exported
        self._spec = spec = spec_of(exported)
        self._typed = scored_columns(exported.card) or _as_typed(spec.table)
        self._outputs = build_outputs(spec, torch.device("cpu"))
        # Grouping texts by their length cannot be traced.
        self._forward = call_model if spec.domain == "text" else forward_of(spec)
        self._transform: Callable[..., Any] | None = spec.own.transform if spec.own else None
        self.has_images = self._typed.has_images
        self.model = build_model(exported)
        inputs = [self._input(feature, example) for feature in self._typed.features]
        self.inputs: Any = nn.ModuleList(inputs)
        self.ports = [port for each in inputs for port in each.ports]

    def feed(self, rows: Sequence[Any]) -> list[NDArray[Any]]:
        """Give what a user would feed to the ports, for rows that a scorer takes."""
        features = zip(self._typed.features, self.inputs, strict=True)
        return [array for feature, own in features for array in own.feed([self._cell(row, feature) for row in rows])]

    def forward(self, *tensors: Tensor) -> Tensor:
        remaining = iter(tensors)
        inputs = arrange(self._typed, self._spec.call, [own(*islice(remaining, len(own.ports))) for own in self.inputs])
        if self._transform and not self.has_images:
            inputs = self._transform(inputs)
        return self._outputs.predict(main_output(self._forward(self.model, inputs)))

    def _input(self, feature: Feature, example: Any) -> onnx_inputs.Input:
        features = self._typed.features
        is_shared = sum(each.column == feature.column for each in features) > 1
        name = feature.name if is_shared else feature.column
        name = f"{name}_to_{feature.packed[-1]}" if feature.packed else name
        file = self._exported.files[feature.file] if feature.file else None
        if feature.kind == "image" and self._transform:
            return onnx_images.Transformed(name, self._transformed, self._cell(example, feature))
        if feature.kind == "image":
            return onnx_images.Pixels(name, self._exported.card["preprocessing"])
        if feature.kind == "text" and file:
            is_only_text = sum(each.kind == "text" for each in features) == 1
            return onnx_inputs.Tokens("" if is_only_text else f"{name}_", feature, file)
        if feature.kind == "sparse":
            return onnx_inputs.SparseVectors(name, feature)
        return onnx_inputs.Ranks(name, feature) if feature.quantiles else onnx_inputs.Numbers(name, feature, file)

    def _transformed(self, image: bytes) -> Tensor:
        assert self._transform is not None
        return torch.as_tensor(self._transform(PIL.Image.fromarray(decode_image(image))))

    def _cell(self, row: Any, feature: Feature) -> Any:
        if isinstance(row, np.ndarray):
            return row if feature.shape else row[self._typed.features.index(feature)]
        if not isinstance(row, dict):
            return row
        assert row[PROBLEM] is None
        cells = [row[field.name] for field in feature.fields()]
        return cells if feature.kind == "sparse" else cells[0]


def _as_typed(table: Table | None) -> Typed:
    """Describe a model of images, or of rows of float32. The latter knows its columns' widths only if each is 1."""
    if table is None:
        image = Feature(name="image", column="image", stored="image", kind="image", type="binary")
        return Typed(layout="single", features=(image,))
    shapes: dict[str, tuple[int, ...]] = dict.fromkeys(table.features, ())
    if len(shapes) != table.width:
        shapes = {table.features[0] if len(shapes) == 1 else "features": (table.width,)}
    features = (
        Feature(name=name, column=name, stored=name, kind="numbers", type="float32", shape=shape)
        for name, shape in shapes.items()
    )
    return Typed(layout="joined", features=tuple(features))
