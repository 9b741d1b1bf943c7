"""Finds out whether one pass over several micro-batches gives what a pass for each would."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from sparkdl_sync.engine.autograd_graph import reached_once
from sparkdl_sync.engine.batch import Batch, Part
from sparkdl_sync.engine.buffers import unchanged_buffers
from sparkdl_sync.engine.by_part import dropouts
from sparkdl_sync.engine.optim.built_in import BATCH_NORMS
from sparkdl_sync.engine.optim.lazy_rows import sparse_tables
from sparkdl_sync.engine.task import Task
from sparkdl_sync.recipes.custom.trial.probe import Probe

# Past this many rows a pass is no quicker for each, and its activations leave the processor's cache.
_MOST_ROWS = 1024
_MOST_ACTIVATION_BYTES = 16 * 2**20
# The trial holds two gradients. Beside a larger model's own work, a pass's overhead is nothing.
_MOST_GRADIENT_BYTES = 64 * 2**20
_LEAST_ROWS_TRIED = 8
_TOLERANCE = 1e-5


class _Pass(NamedTuple):
    """What a pass gave."""

    values: list[Tensor]  # its loss in training and in validation, its weight, and its gradients
    kept_bytes: int  # for the backward pass


def merged_rows(probe: Probe) -> int:
    """Give the most rows that one pass may take, or 0 if each micro-batch needs its own."""
    model = probe.parts.model
    if probe.rows < _LEAST_ROWS_TRIED or not _may_merge(probe):
        return 0
    cut = probe.rows // 3
    parts = [replace(probe.some(rows), seed=seed) for seed, rows in enumerate([range(cut), range(cut, probe.rows)])]
    whole = replace(probe.some(range(probe.rows)), parts=tuple(Part(part.size, part.seed) for part in parts))
    buffers = [buffer.clone() for buffer in model.buffers()]
    try:
        with torch.enable_grad(), unchanged_buffers(model):
            together, first, second = (_passed(probe.task, model, batch) for batch in (whole, *parts))
            changes_buffers = not all(map(torch.equal, buffers, model.buffers()))
    except Exception:  # It counts on the size of its batches.
        return 0
    if changes_buffers or not all(map(_is_sum, together.values, first.values, second.values)):
        return 0
    # The parameters are kept too, however many rows there are.
    row_bytes = (together.kept_bytes - second.kept_bytes) / cut
    return int(min(_MOST_ROWS, _MOST_ACTIVATION_BYTES / max(row_bytes, 1)))


def _may_merge(probe: Probe) -> bool:
    """A transform or padding may depend on the batch in ways that a few rows do not show."""
    features = probe.spec.schema.features
    is_plain = all(each.kind not in ("image", "text") and not each.is_ragged for each in features)
    model = probe.parts.model
    sparse = set(sparse_tables(model))
    return (
        is_plain
        and probe.parts.scoring_transform is None
        and not any(isinstance(layer, BATCH_NORMS) for layer in model.modules())
        and sum(p.nbytes for p in model.parameters() if p.requires_grad and p not in sparse) <= _MOST_GRADIENT_BYTES
    )


def _passed(task: Task, model: nn.Module, batch: Batch) -> _Pass:
    kept = []

    def keep(tensor: Tensor) -> Tensor:
        kept.append(0 if tensor.is_sparse else tensor.nbytes)
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        total, weight, _ = task.loss(task.in_mode(model, training=True), task.stage(batch))
    if dropouts(model) and not reached_once(total):
        raise ValueError("A checkpoint would compute its part again, and drop other values.")
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    gradients = torch.autograd.grad(total, trained, allow_unused=True)
    validated, _ = task.measure(model.eval(), batch).means["loss"]
    values = [total, validated, weight, *gradients]
    return _Pass([torch.zeros(()) if value is None else value.detach() for value in values], sum(kept))


def _is_sum(together: Tensor, first: Tensor, second: Tensor) -> bool:
    return _norm(together - (first + second)) <= _TOLERANCE * (_norm(first) + _norm(second))


def _norm(tensor: Tensor) -> float:
    return float((tensor.coalesce().values() if tensor.is_sparse else tensor).double().norm())
