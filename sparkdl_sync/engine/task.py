"""What the engine needs to know about a problem. A task is put together from a model, a loader and a step."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from torch import Tensor, nn

from sparkdl_sync.dataset.loader import Loader
from sparkdl_sync.engine.batch import Batch
from sparkdl_sync.engine.by_part import layers_by_part
from sparkdl_sync.engine.randomness import seed_generators


class Loss(NamedTuple):
    total: Tensor  # over a batch
    weight: Tensor | None = None  # what the total is divided by, where that is not the number of rows
    logs: Tensor | None = None  # for each value that the step names, a sum over the rows and their number


class Step(ABC):
    """Applies a model to a batch, and says how far off it is."""

    weighs_rows = False  # whether its loss may have a weight
    logged: Sequence[str] = ()  # the names of its logs in training
    validated: Sequence[str] = ()  # and in validation

    def draw(self, batch: Batch) -> Batch:
        """Make any draws for a training batch that cannot be in a CUDA graph."""
        return batch

    @abstractmethod
    def __call__(self, model: nn.Module, batch: Batch) -> Loss:
        """Sum the training loss over a finished batch."""

    def validate(self, model: nn.Module, batch: Batch) -> tuple[Any, Loss]:
        """Give the outputs that the metrics take, and the loss of an evaluation."""
        return None, self(model, batch)

    def validated_whole(self, model: nn.Module, gather: Callable[[Tensor], list[Tensor]]) -> dict[str, float]:
        """End an evaluation with any values that the model has added up itself. `gather` gives each worker's tensor."""
        return {}


class Metric(NamedTuple):
    name: str
    higher_is_better: bool = False


class Measurement(NamedTuple):
    """What is found in one batch of an evaluation."""

    means: Mapping[str, tuple[Tensor, Tensor | int]]  # for each, a sum and what that is divided by
    counts: Tensor | None = None  # in float64, and so coarse that their sums are exact
    kept: Mapping[str, Tensor] = {}  # Each has a row for each sample.


class Metrics:
    """What is measured besides a step's loss and logs. This base measures nothing more."""

    means: Sequence[str] = ()  # the metrics that are means over the rows
    count_shape: Sequence[int] = (0,)  # of the counts that are summed over a split
    kept: Sequence[str] = ()  # what one worker gathers from every row of a split
    summaries: Sequence[str] = ()  # the metrics that are computed from that
    sampled: Sequence[str] = ()  # what is gathered from a split's first rows, for a report

    def measure(self, outputs: Any, batch: Batch) -> Measurement:
        """Measure one batch of an evaluation."""
        return Measurement({})

    def derive(self, means: Mapping[str, float], counts: Tensor) -> Mapping[str, float]:
        """Give further metrics that follow from the means and the counts of a whole split."""
        return {}

    def summarise(self, kept: Mapping[str, Tensor]) -> Mapping[str, Tensor | float]:
        """Compute the `summaries` from what was kept of a whole split."""
        return {}


def call_model(model: nn.Module, inputs: Any) -> Any:
    """Call a model with a dict's items as keywords, or else with one argument."""
    return model(**inputs) if isinstance(inputs, Mapping) else model(inputs)


@dataclass(frozen=True)
class Task:
    """All that is particular to one problem.

    Attributes:
        make_model: Gives a new model, initialised from torch's global generator.
        make_optimizer: Gives its optimizer. The schedule scales each group's rate as it scales lr.base.
        goal: The best checkpoint goes by the first of these metrics, and then by the next.
        is_static: Whether the code is known to run the same kernels on every full micro-batch, to use every
            parameter, and to draw only from torch. Such a task can be replayed from a CUDA graph.
        micro_batches_in_a_pass: How many may be merged. More than one needs a model that treats each row by itself,
            but for the layers that `layers_by_part` knows.
        kept_in_eval: The names of the submodules that stay in evaluation mode during training.
        derived_buffers: The names of the buffers that a training pass computes from the weights alone.
    """

    make_model: Callable[[], nn.Module]
    make_optimizer: Callable[[nn.Module], Any]
    loader: Loader
    step: Step
    metrics: Metrics = field(default_factory=Metrics)
    goal: Sequence[Metric] = (Metric("loss"),)
    is_static: bool = False
    micro_batches_in_a_pass: int = 1
    kept_in_eval: Collection[str] = ()
    derived_buffers: Collection[str] = ()

    def in_mode(self, model: nn.Module, *, training: bool) -> nn.Module:
        """Put a model into the mode for training or for evaluation, and give it back."""
        model.train(training)
        for name in self.kept_in_eval:
            model.get_submodule(name).training = False  # Its eval() would reach children that do train.
        return model

    def stage(self, batch: Batch) -> Batch:
        """Do the work on a training batch that cannot be in a CUDA graph."""
        return self.step.draw(replace(batch, inputs=self.loader.inputs.stage(batch.inputs)))

    def finish(self, batch: Batch, *, training: bool) -> Batch:
        """Give a batch the inputs that the model takes, and its targets."""
        if not self.is_static:
            seed_generators(batch.seed)
        inputs = self.loader.inputs.finish(batch.inputs, training=training)
        return replace(batch, inputs=inputs, targets=self.loader.targets.finish(batch.targets, training=training))

    def loss(self, model: nn.Module, batch: Batch) -> Loss:
        """Sum the loss over a staged batch."""
        finished = self.finish(batch, training=True)
        with layers_by_part(model, batch.parts):
            return self.step(model, finished)

    def rehearse(self, model: nn.Module, batch: Batch) -> None:
        """Run a training pass on a copy of an evaluation's batch, for what it does to the model's buffers."""
        self.step(model, self.finish(batch.map(Tensor.clone), training=False))

    def measure(self, model: nn.Module, batch: Batch) -> Measurement:
        """Apply the model to one batch of an evaluation."""
        finished = self.finish(batch, training=False)
        outputs, (total, weight, logs) = self.step.validate(model, finished)
        measured = self.metrics.measure(outputs, finished)
        means = {**measured.means, "loss": (total, batch.size if weight is None else weight)}
        if logs is not None:
            means |= {name: (pair[0], pair[1]) for name, pair in zip(self.step.validated, logs, strict=True)}
        return measured._replace(means=means)
