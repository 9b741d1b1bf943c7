"""The rows on which a user's parts are tried, and the checks that a loss and a step share."""

from __future__ import annotations

import functools
import random
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from sparkdl_sync.config.schema import RunConfig
from sparkdl_sync.console import some
from sparkdl_sync.dataset.loader import labels_of
from sparkdl_sync.dataset.manifest import Manifest
from sparkdl_sync.dataset.reader import SplitReader
from sparkdl_sync.engine.batch import Batch
from sparkdl_sync.engine.buffers import unchanged_buffers
from sparkdl_sync.engine.randomness import seed_generators
from sparkdl_sync.errors import UsageError
from sparkdl_sync.recipes.custom.loss import in_float32
from sparkdl_sync.recipes.custom.recipe import CustomRecipe
from sparkdl_sync.recipes.custom.trial.meaning import outputs_of
from sparkdl_sync.schedule.order import MicroBatch
from sparkdl_sync.storage import Location
from sparkdl_sync.tasks.outputs import math_of
from sparkdl_sync.tasks.spec import OwnParts, TaskSpec
from sparkdl_sync.tasks.supervised import metric_value

# The model sees the few, and the loss and the metrics see made-up outputs for the many.
_FEW_ROWS = 4
_MANY_ROWS = 64
_SEED = 0
# One worker holds the outputs of a whole validation, for a user's metrics.
MOST_OUTPUT_BYTES = 2**30


class Probe(ABC):
    """Holds the first rows of the training split, and the task as far as it is understood."""

    def __init__(self, config: RunConfig, spec: TaskSpec, dataset: Location, manifest: Manifest) -> None:
        self.config = config
        self.spec = spec
        self.task = CustomRecipe().task(config, spec, torch.device("cpu"))
        self.val_rows = manifest.splits["val"].rows
        split = manifest.splits["train"]
        reader = SplitReader(dataset, manifest, "train", self.task.loader.columns)
        self.rows = min(_MANY_ROWS, split.group_rows[0])
        self._rows = reader.rows_at(range(self.rows))
        self.count = min(_FEW_ROWS, self.rows)

    @property
    def parts(self) -> OwnParts:
        assert self.spec.own is not None
        return self.spec.own

    def note(self, **found: Any) -> None:
        """Put what was found out into the spec."""
        self.spec = replace(self.spec, **found)
        self.task = CustomRecipe().task(self.config, self.spec, torch.device("cpu"))

    def note_outputs(self, shape: Sequence[int], loss: str | None, ignored: int | None) -> None:
        """Note what the model gives, from the shape of one row's outputs."""
        outputs = outputs_of(self.spec, shape, loss, ignored, self.config.image.shape)
        schema = self.spec.schema
        if schema.label and outputs.are_positions:
            schema = schema.changed(label=schema.label.for_classes(outputs.position_classes))
        self.note(outputs=outputs, schema=schema)

    @abstractmethod
    def first_pass(self) -> None:
        """Apply the user's own model, so that its lazy layers take their shapes and draw their weights."""

    @abstractmethod
    def examine(self) -> Iterator[str]:
        """Find out, on copies, how the parts are to be called and what the model gives. Yield any warnings."""

    def model(self, *, training: bool) -> nn.Module:
        """Give the model in the mode that a worker would."""
        return self.task.in_mode(self.parts.model, training=training)

    def some(self, numbers: range, *, training: bool = False) -> Batch:
        """Load some of the rows."""
        rows = {name: column[numbers.start : numbers.stop] for name, column in self._rows.items()}
        planned = MicroBatch(0, 0, 0, np.array(numbers), ())
        inputs = self.task.loader.inputs.loader(0, training=training)(planned, rows)
        targets = self.task.loader.targets.loader(0, training=training)(planned, rows)
        return Batch(inputs, targets, len(numbers), _SEED)

    def batch(self, *, training: bool) -> Batch:
        batch = self.some(range(self.count), training=training)
        return self.task.stage(batch) if training else batch

    def finished(self, *, training: bool) -> Batch:
        return self.task.finish(self.batch(training=training), training=training)

    def inputs(self, *, training: bool) -> Any:
        return self.finished(training=training).inputs

    def labels(self, batch: Batch) -> Tensor:
        """Give the labels of a batch that was loaded for validation."""
        return labels_of(self.task.loader.targets.finish(batch.targets, training=False))

    def returned(self, *, training: bool) -> Any:
        model = self.model(training=training)
        with unchanged_buffers(model):
            return in_float32(CustomRecipe().forward(self.spec)(model, self.inputs(training=training)))

    def many_labels(self) -> Tensor:
        """Give labels in sorted order. They hold every class, since a metric such as AUC needs that."""
        if not self.spec.outputs.predict_index:
            stored = self.labels(self.some(range(self.rows)))
            return stored[stored.reshape(len(stored), -1)[:, 0].argsort()]
        classes = len(self.spec.classes)
        count = max(_MANY_ROWS, min(classes, 2**24 // classes))
        return torch.arange(count) * classes // count


def try_metrics(probe: Probe, outputs: Tensor) -> Iterator[str]:
    """Call a user's metrics, and warn if the validation split is too large for them."""
    labels = probe.many_labels()
    repeated = outputs[torch.arange(len(labels)) % len(outputs)]
    targets = math_of(probe.spec.outputs).targets(repeated, labels)
    for name, metric in probe.parts.metrics.items():
        attempt(f"The metric {name} fails", functools.partial(metric_value, metric, repeated, targets))
    if probe.parts.metrics and probe.val_rows * (repeated[0].nbytes + targets[0].nbytes) > MOST_OUTPUT_BYTES:
        probe.note(whole_metrics=False)
        yield (
            f"The outputs for {probe.val_rows:,} validation rows would take over 1 GB, so your metrics are averaged "
            "over micro-batches. That is wrong for one such as AUC, which needs a smaller validation split."
        )


def validation_warnings(probe: Probe) -> Iterator[str]:
    """Name what is random in validation.

    A transform that may leave these few rows alone still draws a random number to decide that.
    """
    seed_generators(_SEED)
    untouched = _next_draws()
    inputs = probe.inputs(training=False)
    if _next_draws() != untouched:
        name = "val_transform" if probe.parts.val_transform else "transform"
        yield (
            f"The {name} draws random numbers, and is used for validation and scoring, so those will be random too. "
            "Give a val_transform that draws none."
        )
        return
    if probe.parts.step:  # Its model may have no forward method.
        return
    seed_generators(_SEED + 1)
    with unchanged_buffers(probe.parts.model):
        CustomRecipe().forward(probe.spec)(probe.parts.model.eval(), inputs)
    drawn = _next_draws()
    seed_generators(_SEED + 1)
    if drawn != _next_draws():
        yield (
            "The model draws random numbers in evaluation mode, so validation and scoring will be random too. "
            "Unless that is meant, pass training=self.training to functional dropout."
        )


def alignment_warnings(config: RunConfig, spec: TaskSpec) -> Iterator[str]:
    """Warn if images are moved while a map of their pixels is not."""
    if not config.image.augment or (spec.own and spec.own.transform):
        return
    if maps := [each.source for each in spec.schema.maps(config.image.shape) if not each.is_map]:
        yield (
            f"The images are cropped, shifted and flipped at random, and {some(maps)} is not. If it describes their "
            "pixels, declare it with sds.Mask, or set image.augment=false."
        )


def _next_draws() -> tuple[float, float, float]:
    return random.random(), np.random.random(), torch.rand(()).item()


def attempt(what: str, action: Callable[[], Any]) -> Any:
    """Run a user's code, and turn what it raises into a UsageError that begins with `what`."""
    try:
        return action()
    except UsageError:
        raise
    except Exception as error:
        raise UsageError(f"{what}: {type(error).__name__}: {error}") from error
