"""Puts a model, its preprocessing and the meaning of its outputs into one module that can be traced."""

from __future__ import annotations

from collections import Counter
from itertools import islice
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from sparkdl_sync.columns.column import Cells
from sparkdl_sync.dataset.loader import InputEncoder
from sparkdl_sync.formats.model_card import Exported
from sparkdl_sync.serving.export import build_model, loading_of, spec_of
from sparkdl_sync.tasks.outputs import main_output, math_of


class Graph(nn.Module):
    """Takes a tensor for each of its `ports`, and gives each row's values. `example` has a row that can be scored."""

    def __init__(self, exported: Exported, example: Cells) -> None:
        super().__init__()
        cpu = torch.device("cpu")
        spec = spec_of(exported)
        loading = loading_of(exported, cpu)
        self._schema = schema = exported.card.inputs
        self._loader = InputEncoder(schema, spec.call, loading)
        self._math = math_of(exported.card.outputs)
        self._forward = exported.recipe.traced_forward(spec)
        self._transform = None if schema.image else loading.transforms.evaluation
        self.model = build_model(exported)
        uses = Counter(feature.source for feature in schema.features)
        rows, _ = schema.read(example)
        self._inputs = [
            feature.onnx_input(feature.name if uses[feature.source] > 1 else feature.source, loading, rows)
            for feature in schema.features
        ]
        # The exporter finds buffers only in modules that are registered.
        self.traces = nn.ModuleList(each.trace for each in self._inputs if isinstance(each.trace, nn.Module))
        self.ports = [port for each in self._inputs for port in each.ports]

    def feed(self, cells: Cells) -> list[NDArray[Any]]:
        """Give what a user would feed to the ports."""
        rows, _ = self._schema.read(cells)
        return [array for each in self._inputs for array in each.feed(rows)]

    def forward(self, *tensors: Tensor) -> Tensor:
        remaining = iter(tensors)
        inputs = self._loader.arranged([each.trace(*islice(remaining, len(each.ports))) for each in self._inputs])
        if self._transform:
            inputs = self._transform(inputs)
        return self._math.predict(main_output(self._forward(self.model, inputs)))
