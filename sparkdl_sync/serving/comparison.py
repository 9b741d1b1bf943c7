"""Measures a new model beside an earlier one, on the same validation rows, for `require.no_worse_than`.

The earlier model reads the rows by its own rules. The noise of the difference is estimated from disjoint parts of the
rows, which suits any metric, a user's own too.
"""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, nn

from sparkdl_sync.arithmetic import ceil_div
from sparkdl_sync.columns import arrays
from sparkdl_sync.columns.classes import ClassColumn
from sparkdl_sync.columns.encoder import Rows
from sparkdl_sync.columns.schema import LABEL
from sparkdl_sync.config.schema import RunConfig
from sparkdl_sync.dataset.manifest import DataFile, RowGroup, Split
from sparkdl_sync.dataset.reader import SplitReader
from sparkdl_sync.engine.batch import Batch
from sparkdl_sync.engine.evaluation import Evaluation, evaluate
from sparkdl_sync.engine.task import Metric, Task
from sparkdl_sync.engine.worker import Worker
from sparkdl_sync.formats.model_card import Exported
from sparkdl_sync.formats.outputs import Outputs
from sparkdl_sync.recipes.recipe import Recipe, Training
from sparkdl_sync.schedule import draws
from sparkdl_sync.schedule.order import MicroBatch
from sparkdl_sync.serving import large_models
from sparkdl_sync.serving.export import build_model
from sparkdl_sync.tasks.spec import TaskSpec
from sparkdl_sync.tasks.standing import standing_of

_PARTS = 20
_MOST_ROWS = 200_000
# A model that is just as good fails once in so many comparisons.
_FALSE_ALARMS = 0.01
# A model that was only a little above chance shows wrong labels by how much accuracy it loses.
_LEAST_FALL = 0.15
_ERRORS_OF_A_FALL = 4


@dataclass(frozen=True)
class Rival:
    """The earlier model, with a task that reads today's columns and measures today's metrics."""

    path: str
    model: Exported | large_models.InStorage
    config: RunConfig
    spec: TaskSpec
    had_learned: bool  # on its own validation rows
    accuracy: float  # likewise, or 0


class Verdict(NamedTuple):
    has_passed: bool
    text: str
    is_tie: bool = False  # The difference is within the noise.


def compare(training: Training, recipe: Recipe, weights: dict[str, Tensor], rival: Rival, worker: Worker) -> Verdict:
    """Every worker takes part, and only the first one's verdict counts."""
    device = worker.processor.device
    task = recipe.task(training.config, training.spec, device)
    model = task.make_model()
    model.load_state_dict(weights)
    exported = large_models.whole(rival.model)
    schema = training.manifest.schema

    def translated(rows: Rows) -> Rows:
        return rival.spec.schema.read(schema.cells_of(rows))[0]

    ours = _Contestant(training, task, model.to(device), lambda rows: rows, worker)
    their_task = exported.recipe.task(rival.config, rival.spec, device)
    theirs = _Contestant(training, their_task, build_model(exported).to(device), translated, worker)
    split = training.manifest.splits["val"]
    numbers = np.arange(0, split.rows, ceil_div(split.rows, _MOST_ROWS))
    known = _known_rows(training, rival.spec, numbers)
    if len(known) < 2:
        return Verdict(False, f"{rival.path} knows the classes of {len(known)} validation rows, too few to compare")
    parts = [numbers, *np.array_split(numbers, max(2, min(_PARTS, len(numbers) // 2)))]
    parts = [part for part in parts if np.isin(part, known).any()]
    measured = [(ours.measure(part), theirs.measure(np.intersect1d(part, known))) for part in parts]
    fall = rival.accuracy - measured[0][1].metrics.get("top1", 1)
    has_fallen = fall > max(_LEAST_FALL, _ERRORS_OF_A_FALL * 0.5 / math.sqrt(len(known)))
    if (rival.had_learned or has_fallen) and standing_of(rival.spec.outputs, measured[0][1]).chance:
        return Verdict(
            False,
            f"{rival.path} had learned, and is no better than chance on these validation rows, so their labels are in "
            "doubt. Mend them, or if they are right leave require.no_worse_than out once. Use a new run folder",
        )
    if len(known) < len(numbers):
        # It is wrong on every row of a class that it lacks, and its loss there would be infinite.
        known_shares = [np.isin(part, known).mean() for part in parts]
        values = [
            [new.metrics["top1"], share * old.metrics["top1"]]
            for (new, old), share in zip(measured, known_shares, strict=True)
        ]
        return verdict_of(values, Metric("top1", higher_is_better=True), rival.path, len(numbers))
    # With rare classes, a model that has learned nothing is as accurate as any. The loss then breaks the tie.
    has_one_loss = training.spec.has_own_loss == rival.spec.has_own_loss
    for goal in task.goal if has_one_loss else task.goal[:1]:
        metric = _shared_metric(goal, training.spec.outputs, rival.spec.outputs)
        our_unit, their_unit = (_unit(metric, spec.outputs) for spec in (training.spec, rival.spec))
        values = [[new.metrics[metric.name] * our_unit, old.metrics[metric.name] * their_unit] for new, old in measured]
        shown = metric if our_unit == 1 else metric._replace(name=f"{metric.name}, in the label's units,")
        if not (verdict := verdict_of(values, shown, rival.path, len(numbers))).is_tie:
            break
    return verdict


def verdict_of(values: list[list[float]], metric: Metric, other: str, rows: int) -> Verdict:
    """Judge pairs of ours and theirs: first on all the rows, and then on each of their parts."""
    sign = 1 if metric.higher_is_better else -1
    shortfall, *of_parts = (sign * (theirs - ours) for ours, theirs in values)
    of_parts = list(filter(math.isfinite, of_parts))  # A part may lack a class that the metric needs.
    noise = 0.0
    if len(of_parts) > 1:
        from scipy.special import stdtrit  # Slow to import.

        errors = float(stdtrit(len(of_parts) - 1, 1 - _FALSE_ALARMS))
        noise = errors * statistics.stdev(of_parts) / math.sqrt(len(of_parts))
    ours, theirs = values[0]
    text = f"val_{metric.name} is {ours:.4g}, and {other} has {theirs:.4g} on the same {rows:,} rows"
    return Verdict(shortfall <= noise, f"{text}, whose noise is {noise:.2g}", abs(shortfall) <= noise)


def _shared_metric(goal: Metric, ours: Outputs, theirs: Outputs) -> Metric:
    """Two regressions with different losses are compared by their squared errors."""
    have_one_loss = (ours.power, ours.quantile) == (theirs.power, theirs.quantile)
    return Metric("mse") if goal.name == "loss" and not have_one_loss else goal


def _unit(metric: Metric, outputs: Outputs) -> float:
    """A regression's loss is in a scale of the model's own. Give what turns it into the label's."""
    if metric.name != "loss" or not (outputs.means and outputs.deviations):
        return 1
    if outputs.power:
        return statistics.fmean(mean ** (2 - outputs.power) for mean in outputs.means)
    return statistics.fmean(deviation ** (1 if outputs.quantile else 2) for deviation in outputs.deviations)


def _known_rows(training: Training, theirs: TaskSpec, numbers: NDArray[np.int64]) -> NDArray[np.int64]:
    """Keep the validation rows whose classes the earlier model has."""
    label = training.manifest.schema.label
    if not theirs.outputs.classes or label is None:
        return numbers
    reader = SplitReader(training.dataset, training.manifest, "val", [LABEL])
    labels = reader.rows_at(numbers.tolist())[LABEL]
    if not isinstance(label, ClassColumn):
        is_index = theirs.outputs.predict_index
        return numbers[np.asarray(labels) < len(theirs.classes)] if is_index else numbers
    known = set(map(label.key, theirs.classes))
    is_new = np.array([label.key(name) not in known for name in label.classes])
    if arrays.is_list(labels.type):
        owners = arrays.owners_of(arrays.lengths_of(labels))
        return np.delete(numbers, owners[is_new[np.asarray(labels.flatten())]])
    return np.delete(numbers, is_new[np.asarray(labels)])


class _Contestant:
    """Measures a model on some of the validation rows, as if those were a split."""

    def __init__(
        self, training: Training, task: Task, model: nn.Module, translated: Callable[[Rows], Rows], worker: Worker
    ) -> None:
        manifest = training.manifest
        self._reader = SplitReader(training.dataset, manifest, "val", manifest.schema.arrow_schema().names)
        self._ends = np.cumsum(manifest.splits["val"].group_rows)
        self._size = training.config.micro_batch
        self._task = task
        self._model = model
        self._translated = translated
        self._worker = worker

    def measure(self, numbers: NDArray[np.int64]) -> Evaluation:
        self._numbers = numbers
        file = DataFile(name="", size=0, row_groups=(RowGroup(rows=len(numbers), bytes=0),))
        self.split = Split(rows=len(numbers), class_rows=(), files=(file,))
        return evaluate(self._task, self._model, self, self._size, self._worker)

    def batches(self, order: Iterable[MicroBatch]) -> Generator[Batch, None, None]:
        loader = self._task.loader
        loads = [encoder.loader(0, training=False) for encoder in (loader.inputs, loader.targets)]
        for planned in order:
            samples = self._numbers[planned.samples]
            stored = replace(planned, samples=samples, window=(int(np.searchsorted(self._ends, samples[-1], "right")),))
            rows = self._translated(self._reader.rows(stored))
            inputs, targets = (load(planned, rows) for load in loads)
            batch = Batch(inputs, targets, len(samples), draws.transform_seed(0, 0, planned.number))
            yield batch.map(lambda tensor: tensor.to(self._worker.processor.device))
