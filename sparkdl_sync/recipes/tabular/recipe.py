"""The recipe `tabular`: TabM on a table as it is."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from sparkdl_sync.columns.column import Column
from sparkdl_sync.columns.number_label import NumberLabel
from sparkdl_sync.columns.profile import Profile
from sparkdl_sync.columns.schema import Schema
from sparkdl_sync.config.idle import Reasons
from sparkdl_sync.config.schema import RunConfig, Tabular
from sparkdl_sync.dataset.manifest import Manifest
from sparkdl_sync.errors import UsageError
from sparkdl_sync.recipes.features import Features
from sparkdl_sync.recipes.recipe import Architecture, Recipe, Training
from sparkdl_sync.recipes.selection import Selection
from sparkdl_sync.recipes.tabular.columns import rank_count, table_features
from sparkdl_sync.storage import Location
from sparkdl_sync.tasks.spec import TaskSpec

if TYPE_CHECKING:
    import torch
    from torch import Tensor, nn

    from sparkdl_sync.engine.task import Task
    from sparkdl_sync.engine.worker import Worker

_MANY_ROWS = 10_000
_MOST_AVERAGED_BATCHES = 50
# An average touches every embedding in every step.
_MOST_AVERAGED_EMBEDDINGS = 100_000
# With so many, filling their bins would take most of a pass.
_MANY_NUMBERS = 64
_BINS_OF_MANY_NUMBERS = 32
_MOST_ROWS_IN_A_PASS = 512
_MOST_BINS_IN_A_PASS = 2**22


class TabularRecipe(Recipe):
    kind = "table"
    description = "the recipe tabular"
    own_settings = ("data.categories", "tabular.")
    trusts_model = True

    def completed(self, config: RunConfig, schema: Schema) -> dict[str, Any]:
        completed = super().completed(config, schema)
        if "adamw_lr" not in config.optimizer.model_fields_set:
            completed["optimizer.adamw_lr"] = config.lr.base
        if "bins" not in config.tabular.model_fields_set and rank_count(schema) > _MANY_NUMBERS:
            completed["tabular.bins"] = _BINS_OF_MANY_NUMBERS
        return completed

    def batch_size(self, config: RunConfig, rows: int) -> int:
        """A large table has steps enough, and a larger batch spends less on each."""
        is_open = "batch_size" not in config.model_fields_set
        return 2 * config.batch_size if is_open and rows >= _MANY_ROWS else config.batch_size

    def ema(self, config: RunConfig, schema: Schema, samples: int) -> float | None:
        """The average spans at most a tenth of the run, or it would hold the untrained weights."""
        may_average = config.local_steps == 1 and sum(schema.sizes.values()) <= _MOST_AVERAGED_EMBEDDINGS
        if "ema" in config.model_fields_set or not may_average:
            return config.ema
        batches = min(_MOST_AVERAGED_BATCHES, samples // (10 * config.lr.base_batch))
        return 1 - 1 / batches if batches > 1 else None

    def idle_settings(self, config: RunConfig, spec: TaskSpec) -> Reasons:
        reasons = dict(super().idle_settings(config, spec))
        for name, loss in (("tabular.power", "tweedie"), ("tabular.quantile", "quantile")):
            if config.tabular.loss != loss:
                reasons[name] = f"tabular.loss is not {loss}"
        return reasons

    def label(self, config: RunConfig, source: str, profile: Profile) -> Column:
        """Few counts would otherwise be taken for classes."""
        if config.tabular.loss != "auto" and config.data.task == "auto":
            config = config.model_copy(update={"data": config.data.model_copy(update={"task": "regression"})})
        return super().label(config, source, profile)

    def features(self, config: RunConfig, selection: Selection) -> Features:
        return Features("table", *table_features(selection, config.data.categories))

    def takes(self, schema: Schema) -> bool:
        return schema.layout == "table"

    def tried(self, config: RunConfig, spec: TaskSpec, dataset: Location, manifest: Manifest) -> TaskSpec:
        spec = super().tried(config, spec, dataset, manifest)
        return spec if config.tabular.loss == "auto" else _with_loss(config.tabular, spec)

    def make_model(self, architecture: Architecture, spec: TaskSpec) -> nn.Module:
        from sparkdl_sync.recipes.tabular.tabm import TabM

        assert architecture.tabular is not None
        return TabM(spec.schema, spec.outputs, spec.output_count, architecture.tabular)

    def task(self, config: RunConfig, spec: TaskSpec, device: torch.device, label_map: Sequence[int] = ()) -> Task:
        from sparkdl_sync.engine.optim import built_in

        # Dropout draws for all the members at once, so a merged pass would get other masks.
        may_merge = config.may_merge and not config.tabular.dropout
        rows = min(_MOST_ROWS_IN_A_PASS, _MOST_BINS_IN_A_PASS // max(1, rank_count(spec.schema) * config.tabular.bins))
        return replace(
            super().task(config, replace(spec, has_members=True), device, label_map),
            make_optimizer=lambda model: built_in.build(model, config, ends_in_layer=spec.keeps_former_defaults),
            micro_batches_in_a_pass=max(1, rows // config.micro_batch) if may_merge else 1,
        )

    def importance(self, model: nn.Module, task: Task, training: Training, worker: Worker) -> dict[str, float]:
        from sparkdl_sync.recipes.tabular.importance import importance

        return importance(model, task, training, worker)

    def embedder(self, model: nn.Module, spec: TaskSpec, layer: str | None) -> Callable[[Any], Tensor]:
        """The last layer is no module, and each member of the ensemble gives it an input."""
        from sparkdl_sync.recipes.embeddings import Embedder

        watched = "body" if layer is None else layer
        return Embedder(model, self.forward(spec), watched, has_members=watched.startswith("body"))


def _with_loss(settings: Tabular, spec: TaskSpec) -> TaskSpec:
    """Say what a regression predicts, if its label suits the loss."""
    label = spec.schema.label
    asked = f"tabular.loss={settings.loss}"
    if not (isinstance(label, NumberLabel) and spec.outputs.are_numbers):
        raise UsageError(f"{asked} is for a label of numbers, and this one is read as classes. Leave one of them out.")
    if settings.loss == "quantile":
        return replace(spec, outputs=spec.outputs.changed(quantile=settings.quantile))
    if label.range[0] < 0 or min(label.means or [0]) <= 0:
        raise UsageError(
            f"{asked} is for counts or amounts that are never negative and not always 0, and {label.source} runs from "
            f"{label.range[0]:g} to {label.range[1]:g}. Mend the label, or leave the loss out."
        )
    return replace(spec, outputs=spec.outputs.changed(power=1 if settings.loss == "poisson" else settings.power))
