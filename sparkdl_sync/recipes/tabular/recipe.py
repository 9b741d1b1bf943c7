"""The recipe `tabular`: TabM on a table as it is."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from sparkdl_sync.columns.schema import Schema
from sparkdl_sync.config.schema import RunConfig
from sparkdl_sync.recipes.features import Features
from sparkdl_sync.recipes.recipe import Architecture, Recipe
from sparkdl_sync.recipes.selection import Selection
from sparkdl_sync.recipes.tabular.columns import table_features
from sparkdl_sync.tasks.spec import TaskSpec

if TYPE_CHECKING:
    import torch
    from torch import Tensor, nn

    from sparkdl_sync.engine.task import Task


class TabularRecipe(Recipe):
    kind = "table"
    description = "the recipe tabular"
    own_settings = ("data.categories",)
    trusts_model = True

    def features(self, config: RunConfig, selection: Selection) -> Features:
        return Features("table", *table_features(selection, config.data.categories))

    def takes(self, schema: Schema) -> bool:
        return schema.layout == "table"

    def make_model(self, architecture: Architecture, spec: TaskSpec) -> nn.Module:
        from sparkdl_sync.recipes.tabular.tabm import TabM

        return TabM.for_table(spec.schema, spec.output_count, is_softmax=spec.outputs.take_softmax)

    def task(self, config: RunConfig, spec: TaskSpec, device: torch.device, label_map: Sequence[int] = ()) -> Task:
        return super().task(config, replace(spec, has_members=True), device, label_map)

    def embedder(self, model: nn.Module, spec: TaskSpec, layer: str | None) -> Callable[[Any], Tensor]:
        """The last layer is no module, and each member of the ensemble gives it an input."""
        from sparkdl_sync.recipes.embeddings import Embedder

        watched = "body" if layer is None else layer
        return Embedder(model, self.forward(spec), watched, has_members=watched.startswith("body"))
