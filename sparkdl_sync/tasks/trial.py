"""Tries a user's parts on a few rows, on the driver, so that a mistake costs no launch."""

from __future__ import annotations

import copy
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import nn

from sparkdl_sync.config.schema import RunConfig
from sparkdl_sync.data.manifest import Manifest
from sparkdl_sync.data.reader import SplitReader
from sparkdl_sync.errors import UsageError
from sparkdl_sync.plan import draws
from sparkdl_sync.plan.order import MicroBatch
from sparkdl_sync.storage import Location
from sparkdl_sync.tasks.custom import CustomTask, name_of
from sparkdl_sync.tasks.inputs import kept_randomness
from sparkdl_sync.tasks.subject import Kind, Parts, Subject


def built(model: nn.Module | Callable[[], nn.Module], seed: int) -> nn.Module:
    """A copy of a module, or a factory's module, whose first weights then follow from the seed."""
    with kept_randomness():
        torch.default_generator.manual_seed(draws.stream_seed(seed, "weights"))
        module = copy.deepcopy(model) if isinstance(model, nn.Module) else model()
    if not isinstance(module, nn.Module):
        raise UsageError(f"The model's factory returned a {type(module).__name__}, not a torch.nn.Module.")
    if not any(parameter.requires_grad for parameter in module.parameters()):
        raise UsageError("The model has no parameter to train. Unfreeze at least one.")
    if odd := [name for name, p in module.named_parameters() if p.requires_grad and p.dtype != torch.float32]:
        raise UsageError(
            f"The parameter {odd[0]} is not float32. Call .float(), and set precision for mixed precision."
        )
    module.zero_grad()
    return module.cpu()


def own_rate(parts: Parts) -> float | None:
    if parts.optimizer is None:
        return None
    optimizer = parts.optimizer(copy.deepcopy(parts.model).parameters())
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise UsageError("optimizer must make an optimizer, as does: lambda p: torch.optim.AdamW(p, lr=1e-3)")
    return float(optimizer.param_groups[0]["lr"])


def tried(config: RunConfig, parts: Parts, dataset: Location, manifest: Manifest) -> Subject:
    """The model's width says whether it classifies, which a label's type cannot: Spark ML's are all doubles."""
    subject, split, cpu = replace(Subject.of(manifest), parts=parts), manifest.splits["train"], torch.device("cpu")
    task = CustomTask(config, subject, cpu)
    first = MicroBatch(0, 0, 0, np.arange(min(4, split.group_rows[0])), (0,))
    rows = SplitReader(manifest.folder(dataset, "train"), split, task.columns, 2**30, foreign=manifest.foreign).rows(
        first
    )
    what = f"{manifest.table.width} features ({', '.join(manifest.table.features)})" if manifest.table else "images"
    with kept_randomness(), torch.no_grad():
        # Lazy layers take their shapes, and draw their weights, here.
        outputs = _attempt(
            f"The model fails on {what}",
            lambda: task.outputs(parts.model.eval(), task.collate(0, training=False)(first, rows)),
        )
        if outputs.ndim not in (1, 2) or len(outputs) != len(first.samples):
            raise UsageError(
                f"The model gives the shape {tuple(outputs.shape)} for {len(first.samples)} rows. "
                "Give one row of outputs for each."
            )
        subject = _for_width(subject, outputs[0].numel(), name_of(parts.loss))
        task, model = CustomTask(config, subject, cpu), copy.deepcopy(parts.model)
        _attempt(
            "The loss or a metric fails", lambda: task.measure(model, task.collate(0, training=False)(first, rows))
        )
        collate = task.collate(0, training=True)
        _attempt("Training fails", lambda: task.loss(model.train(), task.stage(collate(first, rows))))
    return subject


def _for_width(subject: Subject, width: int, loss: str) -> Subject:
    table, classes = subject.table, subject.classes
    kind: Kind = "classes" if width > 1 else "binary"
    if table and not classes:
        is_binary = width == 1 and re.search("BCE|binary", loss) and table.whole_labels
        if width == table.label_width and not is_binary:
            kind = "regression"
        elif table.label_width > 1 or not table.whole_labels:
            raise UsageError(f"The model has {width} outputs, and the label {table.label} needs {table.label_width}.")
        elif not 0 <= table.label_range[0] <= table.label_range[1] < max(width, 2):
            raise UsageError(
                f"The label {table.label} runs from {table.label_range[0]:g} to {table.label_range[1]:g}, and the "
                f"model has {width} outputs. Number the classes from 0, or give it one output for regression."
            )
        else:
            classes = list(map(str, range(max(width, 2))))
    elif len(classes) != max(width, 2):
        raise UsageError(f"The model has {width} outputs, and the data has {len(classes)} classes. Give it as many.")
    assert subject.parts is not None
    return replace(subject, classes=classes, parts=replace(subject.parts, kind=kind))


def _attempt(what: str, action: Callable[[], Any]) -> Any:
    try:
        return action()
    except UsageError:
        raise
    except Exception as error:
        raise UsageError(f"{what}: {type(error).__name__}: {error}") from error
