"""The rows on which a user's parts are tried, and the checks that a loss and a step share."""

from __future__ import annotations

import functools
import random
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from sparkdl_sync.config.schema import RunConfig
from sparkdl_sync.console import some
from sparkdl_sync.dataset.loader import labels_of
from sparkdl_sync.dataset.manifest import Manifest
from sparkdl_sync.dataset.reader import SplitReader, taken
from sparkdl_sync.dataset.unlike_rows import ROWS_READ, unlike_rows
from sparkdl_sync.engine.batch import Batch
from sparkdl_sync.engine.buffers import unchanged_buffers
from sparkdl_sync.engine.task import Task
from sparkdl_sync.errors import UsageError
from sparkdl_sync.recipes.custom.loss import in_float32
from sparkdl_sync.recipes.custom.recipe import CustomRecipe
from sparkdl_sync.storage import Location
from sparkdl_sync.tasks.outputs import math_of
from sparkdl_sync.tasks.spec import OwnParts, TaskSpec
from sparkdl_sync.tasks.supervised import metric_value

_FEW_ROWS = 4
_MANY_ROWS = 64
# The sample is larger where a row costs little.
_SAMPLE_ROWS = {"light": 61, "heavy": 7}
_MOST_LIGHT_PARAMETERS = 10**6
_SEED = 0
# One worker holds the outputs of a whole validation, for a user's metrics.
MOST_OUTPUT_BYTES = 2**30


class Fault(NamedTuple):
    """A reason why the result would be wrong."""

    text: str
    name: str | None = None  # by which a user may allow it


# A text is a warning.
Finding = Fault | str


class Probe(ABC):
    """Holds the first rows of the training split, and the task as far as it is understood."""

    def __init__(self, config: RunConfig, spec: TaskSpec, dataset: Location, manifest: Manifest) -> None:
        self.config = config
        self.spec = spec
        self.task = CustomRecipe().task(config, spec, torch.device("cpu"))
        self.val_rows = manifest.splits["val"].rows
        split = manifest.splits["train"]
        reader = SplitReader(dataset, manifest, "train", self.task.loader.columns)
        self.rows_read = min(ROWS_READ, split.group_rows[0])
        self._rows = reader.rows_at(range(self.rows_read))
        self.rows = min(_MANY_ROWS, self.rows_read)
        self.count = min(_FEW_ROWS, self.rows)
        self.sample = unlike_rows(self._rows, _SAMPLE_ROWS["light" if self._is_light else "heavy"])
        self.number = 0  # of every batch

    @property
    def _is_light(self) -> bool:
        sized = [each for each in self.parts.model.parameters() if not nn.parameter.is_lazy(each)]
        is_small = sum(map(Tensor.numel, sized)) <= _MOST_LIGHT_PARAMETERS
        return is_small and self.task.loader.is_light

    @property
    def parts(self) -> OwnParts:
        assert self.spec.own is not None
        return self.spec.own

    def note(self, **found: Any) -> None:
        """Put what was found out into the spec."""
        self.spec = replace(self.spec, **found)
        self.task = CustomRecipe().task(self.config, self.spec, torch.device("cpu"))

    def plain_task(self, **use: Any) -> Task:
        """Give the task without blending its rows, and with any changes to how its loss is used."""
        config = self.config.model_copy(update={"mixup": 0, "cutmix": 0})
        spec = replace(self.spec, loss_use=replace(self.spec.loss_use, **use))
        return CustomRecipe().task(config, spec, torch.device("cpu"))

    @abstractmethod
    def first_pass(self) -> None:
        """Apply the user's own model, so that its lazy layers take their shapes and draw their weights."""

    @abstractmethod
    def examine(self) -> Iterator[Finding]:
        """Find out, on copies, how the parts are to be called and what the model gives."""

    def model(self, *, training: bool) -> nn.Module:
        """Give the model in the mode that a worker would."""
        return self.task.in_mode(self.parts.model, training=training)

    def some(self, numbers: Sequence[int], *, training: bool = False) -> Batch:
        """Load some of the rows."""
        rows = taken(self._rows, numbers)
        inputs = self.task.loader.inputs.loaded(rows, np.array(numbers), training=training)
        targets = self.task.loader.targets.loaded(rows, np.array(numbers), training=training)
        return Batch(inputs, targets, len(numbers), _SEED, self.number)

    def plain_batch(self, numbers: Sequence[int]) -> Batch:
        """Finish some rows as for validation, and without their weights."""
        batch = self.task.finish(self.some(numbers), training=False)
        return replace(batch, targets=labels_of(batch.targets))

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


def metric_values(probe: Probe, outputs: Tensor, rows: slice = slice(None)) -> Iterator[tuple[str, Tensor]]:
    """Call a user's metrics on many labels, or on some of those. The outputs are repeated to match."""
    if not probe.parts.metrics:
        return
    labels = probe.many_labels()
    repeated = outputs[torch.arange(len(labels)) % len(outputs)]
    targets = math_of(probe.spec.outputs).targets(repeated, labels)
    for name, metric in probe.parts.metrics.items():
        yield (
            name,
            attempt(f"The metric {name} fails", functools.partial(metric_value, metric, repeated[rows], targets[rows])),
        )


def try_metrics(probe: Probe, outputs: Tensor) -> Iterator[Finding]:
    """Call a user's metrics. If the validation split is too large for them, they must be means over its rows."""
    whole = dict(metric_values(probe, outputs))
    if not whole or probe.val_rows * (outputs[0].nbytes + probe.many_labels()[0].nbytes) <= MOST_OUTPUT_BYTES:
        return
    probe.note(whole_metrics=False)
    rows = len(probe.many_labels())
    cut = rows // 3
    first, second = (dict(metric_values(probe, outputs, part)) for part in (slice(cut), slice(cut, None)))
    if others := [
        name for name in whole if not whole[name].isclose(first[name].lerp(second[name], 1 - cut / rows), 1e-4)
    ]:
        yield Fault(
            f"The metric {some(others)} is no mean over rows, and the outputs for all {probe.val_rows:,} validation "
            "rows would take over 1 GB. Give a smaller val_data, or use a built-in metric."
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


def next_draws() -> tuple[float, float, float]:
    return random.random(), np.random.random(), torch.rand(()).item()


def attempt(what: str, action: Callable[[], Any]) -> Any:
    """Run a user's code, and turn what it raises into a UsageError that begins with `what`."""
    try:
        return action()
    except UsageError:
        raise
    except Exception as error:
        raise UsageError(f"{what}: {type(error).__name__}: {error}") from error
