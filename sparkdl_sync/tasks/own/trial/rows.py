"""Tries a user's model, loss, metrics and transforms on a few rows of the data."""

from __future__ import annotations

import copy
import functools
import random
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sparkdl_sync.config.schema import RunConfig
from sparkdl_sync.data.dataset.manifest import Manifest
from sparkdl_sync.data.dataset.reader import Rows, SplitReader
from sparkdl_sync.engine.buffer_slots import unchanged_buffers
from sparkdl_sync.engine.task import Batch
from sparkdl_sync.errors import UsageError
from sparkdl_sync.schedule.order import MicroBatch
from sparkdl_sync.storage import Location
from sparkdl_sync.tasks.inputs import kept_randomness, seed_generators
from sparkdl_sync.tasks.own.custom import CustomTask, metric_value, name_of
from sparkdl_sync.tasks.own.outputs import main_output
from sparkdl_sync.tasks.own.signature import scoring_code
from sparkdl_sync.tasks.own.trial.loss import ignored_label, loss_use, loss_warnings
from sparkdl_sync.tasks.own.trial.optimizer import optimizer_warnings
from sparkdl_sync.tasks.own.trial.state import state_warnings
from sparkdl_sync.tasks.subject import Kind, LossUse, Parts, Subject

# The model sees the few, and the loss and the metrics see made-up outputs for the many.
_FEW_ROWS = 4
_MANY_ROWS = 64
# Every worker holds the outputs of a whole validation, for a user's metrics.
MOST_OUTPUT_BYTES = 2**30


class _Probe:
    """Holds the first rows of the training split, and the user's parts as far as they are understood."""

    def __init__(self, config: RunConfig, parts: Parts, dataset: Location, manifest: Manifest) -> None:
        self._config = config
        # A loss or a model may fail on the main output alone, or on all of them. That is found out later.
        self.subject = replace(Subject.of(manifest), parts=replace(parts, loss_use=LossUse(takes_all_outputs=True)))
        split = manifest.splits["train"]
        reader = SplitReader(
            manifest.folder(dataset, "train"), split, self.task.columns, 2**30, foreign=manifest.foreign
        )
        self._rows: Rows = reader.rows(_first(min(_MANY_ROWS, split.group_rows[0])))
        self.count = min(_FEW_ROWS, split.group_rows[0])

    @property
    def parts(self) -> Parts:
        assert self.subject.parts is not None
        return self.subject.parts

    @property
    def task(self) -> CustomTask:
        return CustomTask(self._config, self.subject, torch.device("cpu"))

    def change(self, **parts: Any) -> None:
        self.subject = replace(self.subject, parts=replace(self.parts, **parts))

    def batch(self, *, training: bool) -> Batch:
        few = {name: column[: self.count] for name, column in self._rows.items()}
        batch = self.task.collate(0, training=training)(_first(self.count), few)
        return self.task.stage(batch) if training else batch

    def inputs(self, *, training: bool) -> Tensor:
        return self.task.model_inputs(self.batch(training=training), training=training)

    def returned(self, *, training: bool) -> Any:
        model = self.parts.model.train(training)
        with unchanged_buffers(model):
            return self.task.forward(model, self.inputs(training=training))

    def many_labels(self) -> Tensor:
        """Give labels in sorted order. They hold every class, since a metric such as AUC needs that."""
        if self.parts.kind == "regression":
            stored = self.task.labels(self._rows["label"])
            return stored[stored[:, 0].argsort()]
        classes = len(self.subject.classes)
        count = max(_MANY_ROWS, min(classes, 2**24 // classes))
        return torch.arange(count) * classes // count


def tried(config: RunConfig, parts: Parts, dataset: Location, manifest: Manifest) -> Subject:
    """Give the subject of a run with these parts, with what was found out about them and what to warn of."""
    probe = _Probe(config, parts, dataset, manifest)
    what = f"{manifest.table.width} features ({', '.join(manifest.table.features)})" if manifest.table else "images"
    with kept_randomness(), torch.no_grad():
        # Lazy layers take their shapes, and draw their weights, here. All else is tried on copies.
        evaluated = _attempt(f"The model fails on {what}", lambda: probe.returned(training=False))
        probe.change(model=copy.deepcopy(parts.model), loss=copy.deepcopy(parts.loss))
        trained = _attempt("Training fails", lambda: probe.returned(training=True))
        _understand(probe, evaluated, trained)
        warnings = [
            *_try_metrics(probe, main_output(evaluated), manifest.splits["val"].rows),
            *_validation_warnings(probe),
            *_attempt("Training fails", lambda: list(_training_warnings(probe))),
            *loss_warnings(config, probe.subject, trained, probe.many_labels()),
            *optimizer_warnings(parts),
        ]
        input_shape = tuple(probe.inputs(training=True).shape[1:])
    probe.change(model=parts.model, loss=parts.loss)
    code = scoring_code(parts.model, parts.val_transform or parts.transform)
    return replace(probe.subject, input_shape=input_shape, warnings=tuple(warnings), code=code)


def _understand(probe: _Probe, evaluated: Any, trained: Any) -> None:
    """Find out what is learnt, and how the loss is called."""
    outputs = main_output(evaluated)
    if outputs.ndim not in (1, 2) or len(outputs) != probe.count:
        raise UsageError(
            f"The model gives the shape {tuple(outputs.shape)} for {probe.count} rows. Give each row its outputs."
        )
    ignored = ignored_label(probe.parts.loss, trained)
    probe.subject = _for_width(probe.subject, outputs[0].numel(), name_of(probe.parts.loss), ignored)
    targets = probe.task.targets(outputs, probe.batch(training=False)[1])
    probe.change(loss_use=loss_use(probe.parts, [evaluated, trained], targets, ignored))
    batch = probe.batch(training=False)
    _attempt("The loss fails in validation", lambda: probe.task.measure(probe.parts.model.eval(), batch))


def _try_metrics(probe: _Probe, outputs: Tensor, val_rows: int) -> Iterator[str]:
    labels = probe.many_labels()
    repeated = outputs.float()[torch.arange(len(labels)) % len(outputs)]
    targets = probe.task.targets(repeated, labels)
    for name, metric in probe.parts.metrics.items():
        _attempt(f"The metric {name} fails", functools.partial(metric_value, metric, repeated, targets))
    if probe.parts.metrics and val_rows * (repeated[0].nbytes + targets[0].nbytes) > MOST_OUTPUT_BYTES:
        probe.change(whole_metrics=False)
        yield (
            f"The outputs for {val_rows:,} validation rows would take over 1 GB, so your metrics are averaged over "
            "micro-batches. That is wrong for one such as AUC, which needs a smaller validation split."
        )


def _validation_warnings(probe: _Probe) -> Iterator[str]:
    """A transform that may leave these few rows alone still draws a random number to decide that."""
    batch = probe.batch(training=False)
    seed_generators(batch[2])
    untouched = _next_draws()
    inputs = probe.task.model_inputs(batch, training=False)
    if _next_draws() != untouched:
        name = "val_transform" if probe.parts.val_transform else "transform"
        yield (
            f"The {name} draws random numbers, and is used for validation and scoring, so those will be random too. "
            "Give a val_transform that draws none."
        )
        return
    seed_generators(batch[2] + 1)
    with unchanged_buffers(probe.parts.model):
        probe.task.forward(probe.parts.model.eval(), inputs)
    drawn = _next_draws()
    seed_generators(batch[2] + 1)
    if drawn != _next_draws():
        yield (
            "The model draws random numbers in evaluation mode, so validation and scoring will be random too. "
            "Unless that is meant, pass training=self.training to functional dropout."
        )


def _training_warnings(probe: _Probe) -> Iterator[str]:
    task = probe.task
    model = probe.parts.model.train()
    if hasattr(model, "training_step") and hasattr(model, "configure_optimizers"):
        yield (
            f"Only the forward method of {type(model).__name__} is used, and not Lightning's training_step, "
            "validation_step or configure_optimizers. Give their work as loss=, metrics= and optimizer=."
        )
    yield from state_warnings(probe.parts, lambda: task.loss(model, probe.batch(training=True)).total)


def _first(count: int) -> MicroBatch:
    return MicroBatch(0, 0, 0, np.arange(count), (0,))


def _next_draws() -> tuple[float, float, float]:
    return random.random(), np.random.random(), torch.rand(()).item()


def _for_width(subject: Subject, width: int, loss: str, ignored: int | None) -> Subject:
    """The model's width says whether it classifies, which a label's type cannot: Spark ML's are all doubles."""
    table = subject.table
    classes = subject.classes
    kind: Kind = "classes" if width > 1 else "binary"
    if table and not classes:
        is_binary = width == 1 and re.search("BCE|binary", loss) and table.whole_labels
        if width == table.label_width and not is_binary:
            kind = "regression"
        elif table.label_width > 1 or not table.whole_labels:
            raise UsageError(f"The model has {width} outputs, and the label {table.label} needs {table.label_width}.")
        elif not all(0 <= label < max(width, 2) or label == ignored for label in table.label_range):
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
