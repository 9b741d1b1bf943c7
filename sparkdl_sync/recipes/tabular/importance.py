"""Measures each column's importance: how much the validation loss rises when its values are shuffled among the rows."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from sparkdl_sync.columns.schema import Schema
from sparkdl_sync.dataset.reader import SplitReader
from sparkdl_sync.engine.batch import Batch
from sparkdl_sync.engine.task import Task
from sparkdl_sync.engine.worker import Worker
from sparkdl_sync.recipes.recipe import Training
from sparkdl_sync.recipes.tabular.columns import rank_count, ranks_by_source
from sparkdl_sync.schedule import draws
from sparkdl_sync.torch_private import map_tensors

# The work is that of the rows, times the square of the model's inputs.
MOST_INPUTS = 300
_MOST_ROWS = 4096
_MOST_ROWS_TIMES_INPUTS = 2**16


@torch.no_grad()
def importance(model: nn.Module, task: Task, training: Training, worker: Worker) -> dict[str, float]:
    """Give the columns in the order of their importance. The rows of a small split are shuffled several times."""
    schema = training.spec.schema
    inputs = rank_count(schema) + len(schema.sizes)
    if inputs > MOST_INPUTS:
        return {}
    samples = np.arange(min(_MOST_ROWS, _MOST_ROWS_TIMES_INPUTS // inputs)) % training.manifest.splits["val"].rows
    rows = SplitReader(training.dataset, training.manifest, "val", task.loader.columns).rows_at(samples.tolist())
    loaded = [each.loaded(rows, samples) for each in (task.loader.inputs, task.loader.targets)]
    device = worker.processor.device
    batch = Batch(loaded[0], loaded[1], len(samples), 0).map(lambda tensor: tensor.to(device))
    batch = task.finish(batch, training=False)
    order = draws.shuffled(draws.stream_seed("importance"), np.arange(len(samples)))

    def loss(given: Any) -> float:
        _, (total, weight, _) = task.step.validate(model.eval(), replace(batch, inputs=given))
        return float(total / (batch.size if weight is None else weight))

    usual = loss(batch.inputs)
    shuffled = _shuffled(schema, batch.inputs, torch.from_numpy(order).to(device))
    rises = {name: loss(given) - usual for name, given in shuffled}
    return dict(sorted(rises.items(), key=lambda pair: -pair[1])) if np.isfinite(usual) else {}


def _shuffled(schema: Schema, inputs: dict[str, Any], order: Tensor) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield each column's name, and the model's inputs with that column in another order."""
    start = 0
    for source, count in ranks_by_source(schema):
        ranks = inputs["ranks"].clone()
        ranks[:, start : start + count] = inputs["ranks"][order, start : start + count]
        start += count
        yield source, inputs | {"ranks": ranks}
    for index, feature in enumerate(each for each in schema.features if each.kind == "category"):
        categories = list(inputs["categories"])
        categories[index] = map_tensors(lambda ids: ids[order], categories[index])
        yield feature.source, inputs | {"categories": categories}
